//! What transfers over RC ask of the card: registrations, work requests and doorbells.

use std::ptr;

use rstest::rstest;
use rucx_test::Child;
use rustix::mm::{MapFlags, mmap_anonymous};
use ucp::raw::{EndpointId, Sink, Source, Span};
use ucp::{Access, MapOptions, Region, Transport};
use uct::ib::fake::Fabric;
use uct::sim::Network;

use crate::drive::{Settings, Verbs};
use crate::pages::{Pages, READ_WRITE, check, fill};
use crate::rig::{A, B, Rig};
use crate::{KIB, MIB};

struct Pair {
    rig: Rig,
    endpoint: EndpointId,
    fabric: Fabric,
    room: Pages,
}

impl Pair {
    fn new(verbs: Verbs, settings: Settings<'_>) -> Self {
        let fabric = Fabric::default();
        let nodes = [1, 2].map(|lid| verbs.node(&fabric, lid, Transport::Rc, settings));
        let mut rig = Rig { nodes: nodes.into(), network: Network::new(0) };
        let mut pair = Self { endpoint: rig.connect(A, B), rig, fabric, room: Pages::untouched(4 * MIB) };
        pair.send(0, Pages::untouched(8).0);
        pair
    }

    /// Sends the pattern of `seed` from `span`, and checks what arrives. It gives the sender's registrations, and the
    /// work requests and doorbells of the sender and of the receiver.
    #[track_caller]
    fn send(&mut self, seed: u64, span: Span) -> (u64, [[u64; 2]; 2]) {
        fill(seed, span);
        let (room, before) =
            (self.room.0.slice(0, span.len()), (self.registrations(), [A, B].map(|node| self.posts(node))));
        // SAFETY: both outlive the transfer.
        let (source, sink) = unsafe { (Source::contiguous(span), Sink::contiguous(room)) };
        let receive = self.rig.engine(B).tag_receive(1, !0, sink, 0);
        let send = self.rig.engine(A).tag_send(self.endpoint, 1, source, 0);
        self.rig.finish(B, Ok(receive));
        self.rig.finish(A, send);
        check(seed, room);
        let after = [A, B].map(|node| self.posts(node));
        (
            self.registrations() - before.0,
            [0, 1].map(|end| [0, 1].map(|it| after[end][it] - before.1[end][it])),
        )
    }

    /// The same, for a span that has to go with no registration and no copy.
    #[track_caller]
    fn send_registered(&mut self, seed: u64, span: Span) {
        let (registrations, posts @ [sender, receiver]) = self.send(seed, span);
        assert_eq!(registrations, 0);
        // The sender posts the RTS, and the receiver the read and the FIN. Each may post one message that gives credit back.
        for ([requests, doorbells], least) in [(sender, 1), (receiver, 2)] {
            assert!(
                (least..=least + 1).contains(&requests) && (1..=requests).contains(&doorbells),
                "{posts:?}"
            );
        }
    }

    fn registrations(&mut self) -> u64 {
        self.rig.engine(A).context().domains().iter().map(|(_, counters)| counters.registrations).sum()
    }

    fn posts(&mut self, node: usize) -> [u64; 2] {
        let all = self.rig.engine(node).transport_counters();
        let (_, counters) = all.iter().find(|(resource, _)| resource.transport == Transport::Rc).unwrap();
        ["work_requests", "doorbells"].map(|name| counters.iter().find(|it| it.0 == name).unwrap().1)
    }

    fn map(&mut self, span: Span) -> Region {
        // SAFETY: the pages outlive the region, unless the test is of that.
        unsafe { self.rig.engine(A).context().map_raw(span, MapOptions::new()) }.unwrap()
    }
}

fn map_at(address: *mut u8, len: usize, flags: MapFlags) -> Span {
    // SAFETY: the kernel picks the address, or the pages there are the test's own.
    Span::new(unsafe { mmap_anonymous(address.cast(), len, READ_WRITE, flags) }.unwrap().cast(), len)
}

fn shared(len: usize) -> Pages {
    Pages(map_at(ptr::null_mut(), len, MapFlags::SHARED))
}

#[rstest]
fn sending_again_from_private_memory_is_one_read_and_no_registration(
    #[values(Verbs::fake, Verbs::guest)] verbs: Verbs,
) {
    const LEN: usize = 256 * KIB;
    /// One for each of the two runs.
    static mut ARRAYS: [[u8; LEN]; 2] = [[0; LEN]; 2];
    let (mut pair, pages) = (Pair::new(verbs, &[]), Pages::untouched(LEN));
    let (mut allocated, mut stack) = (vec![0; LEN], [0; LEN]);
    let array = Span::new((&raw mut ARRAYS).cast(), 2 * LEN).slice(verbs as usize * LEN, LEN);
    for span in [pages.0, Span::of_mut(&mut allocated), Span::of_mut(&mut stack), array] {
        assert_eq!(pair.send(1, span).0, 1);
        pair.send_registered(2, span);
    }
}

#[test]
fn an_array_in_the_programs_file_is_copied_since_it_cannot_be_watched() {
    static mut ARRAY: [u8; 256 * KIB] = [1; 256 * KIB];
    assert_eq!(Pair::new(Verbs::fake, &[]).send(1, Span::new((&raw mut ARRAY).cast(), 256 * KIB)).0, 0);
}

#[rstest]
fn shared_memory_is_copied_unless_it_is_long_or_the_librarys(
    #[values(Verbs::fake, Verbs::guest)] verbs: Verbs,
) {
    let (mut pair, pages) = (Pair::new(verbs, &[]), shared(2 * MIB));
    assert_eq!([MIB, MIB, 2 * MIB].map(|len| pair.send(1, pages.0.slice(0, len)).0), [0, 0, 1]);
    let _region = pair.map(pages.0);
    assert_eq!(pair.send(2, pages.0).0, 1, "another process could have replaced its pages");
    let allocated = pair.rig.engine(A).context().allocate(3 * MIB, MapOptions::new()).unwrap();
    assert_eq!(pair.send(3, allocated.span().slice(64, 2 * MIB)).0, 0);
}

#[test]
fn guest_a_send_from_inside_any_of_100_000_regions_registers_nothing() {
    const COUNT: usize = 100_000;
    let (mut pair, pages) =
        (Pair::new(Verbs::guest, &[("RNDV_THRESH", "256")]), Pages::untouched(COUNT * 512));
    let regions = Vec::from_iter((0..COUNT).map(|index| pair.map(pages.0.slice(index * 512, 500))));
    for (seed, region) in (0..).zip(regions.iter().step_by(997)) {
        pair.send_registered(seed, region.span().slice(100, 400));
    }
    assert_eq!(pair.send(0, pages.0.slice(400, 400)).0, 1, "these bytes lie in two regions");
}

#[rstest]
fn memory_that_is_freed_while_it_is_mapped_does_not_stand_for_its_successor(
    #[values(Verbs::fake, Verbs::guest)] verbs: Verbs,
) {
    let (mut pair, pages) = (Pair::new(verbs, &[]), Pages::new(1, MIB));
    let _forgotten = pair.map(pages.0);
    assert_eq!(pair.send(1, pages.0).0, 0);
    map_at(pages.0.as_ptr(), MIB, MapFlags::PRIVATE | MapFlags::FIXED);
    assert_eq!(pair.send(2, pages.0).0, 1);
}

/// In a process of its own, where no other test's changes reach the journal, which holds 4,096.
#[test]
fn a_region_is_still_found_after_thousands_of_changes_to_other_memory() {
    Child::spawn((), |(), _| {
        let (mut pair, pages, other) =
            (Pair::new(Verbs::fake, &[]), Pages::new(1, MIB), Pages::new(2, 256 * KIB));
        let _region = pair.map(pages.0);
        for seed in 0..10 {
            (0..500).for_each(|_| ucs::rcache::memory_unmapped(other.0.address(), other.0.len()));
            assert_eq!(pair.send(seed, other.0).0, 1);
        }
        pair.send_registered(1, pages.0);
    })
    .join();
}

/// The guest's kernel has free huge pages, and can put a shared file in them.
#[test]
fn guest_an_allocated_region_that_asks_for_huge_pages_is_shared_and_has_them() {
    let context =
        ucp::Context::builder().config(ucp::Config::default().with("TLS", "sm").unwrap()).build().unwrap();
    let region = context.allocate(4 * MIB, MapOptions::new().huge_pages(true)).unwrap();
    let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines =
        smaps.lines().skip_while(|line| !line.starts_with(&format!("{:x}-", region.span().address())));
    let huge = lines.find_map(|line| line.strip_prefix("ShmemPmdMapped:"));
    assert_eq!(huge.map(str::trim), Some("4096 kB"));
}

#[rstest]
fn a_flush_reads_behind_puts_only_if_their_order_is_relaxed(
    #[values(Verbs::fake, Verbs::guest)] verbs: Verbs,
) {
    let mut pair = Pair::new(verbs, &[]);
    let requests = [false, true].map(|is_relaxed| {
        // With no right to read, which the flush must not need.
        let options =
            MapOptions::new().access(Access::REMOTE_WRITE | Access::LOCAL_READ).relaxed_ordering(is_relaxed);
        let (region, data) =
            (pair.rig.engine(B).context().allocate(MIB, options).unwrap(), Pages::new(1, MIB));
        let (to, before) = (pair.endpoint, [A, B].map(|node| pair.posts(node)[0]));
        let key = pair.rig.engine(A).unpack_key(to, &region.pack_key().unwrap()).unwrap();
        // SAFETY: the pages outlive the put.
        let put = pair.rig.engine(A).put(to, &key, 0, unsafe { Source::contiguous(data.0) }, 0);
        let flush = pair.rig.engine(A).flush(to, 0);
        [put, flush].into_iter().for_each(|posted| _ = pair.rig.finish(A, posted));
        check(1, region.span());
        assert_eq!(pair.posts(B)[0], before[1], "the target has taken part");
        pair.posts(A)[0] - before[0]
    });
    assert!(requests[1] > requests[0], "{requests:?}");
}

#[test]
fn a_send_from_a_region_with_no_remote_right_opens_only_its_own_bytes() {
    let mut pair = Pair::new(Verbs::fake, &[]);
    let options = MapOptions::new().access(Access::LOCAL_READ | Access::LOCAL_WRITE);
    let region = pair.rig.engine(A).context().allocate(2 * MIB, options).unwrap();
    let part = region.span().slice(0, MIB);
    assert!(pair.send(1, part).0 == 1 && pair.fabric.regions().iter().any(|it| it.span == part));
}

#[test]
fn a_region_that_can_be_locked_only_once_still_gets_a_key_for_the_card() {
    let (mut pair, pages) = (Pair::new(Verbs::fake, &[]), Pages::untouched(16 * MIB));
    let pinned: usize = pair.fabric.regions().iter().map(|region| region.span.len()).sum();
    pair.fabric.limit_pinned(pinned + 24 * MIB);
    let region = pair.map(pages.0);
    region.pack_key().unwrap();
    let rights =
        Vec::from_iter(pair.fabric.regions().iter().filter(|it| it.span == pages.0).map(|it| it.access));
    assert!(matches!(rights[..], [only] if only.contains(Access::REMOTE_WRITE)), "{rights:?}");
    pair.send(1, pages.0.slice(0, MIB));
}
