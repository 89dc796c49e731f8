//! Messages from and into memory that is read-only, replaced, unregistrable or huge.

use std::sync::Arc;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::{Child, assert_says, host, pattern, seccomp};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{self, Advice, MapFlags, MremapFlags};
use rustix::process::Resource;
use rustix::thread::CapabilitySet;
use ucp::raw::{EndpointId, Span};
use ucp::{MapOptions, Protocol, Transport};

use crate::drive::{Settings, sink, source};
use crate::pages::{self, Pages, READ_WRITE};
use crate::rig::{A, B, Buffer, Rig};
use crate::{KIB, MIB, on_each_transport};

/// Long enough to be left in place by every transport that can, with [`IN_PLACE`].
const LONG: usize = 256 * KIB;
const IN_PLACE: Settings<'_> = &[("RNDV_THRESH", "32k"), ("RNDV_SCHEME", "get_zcopy")];

#[apply(on_each_transport)]
fn read_only_pages_arrive_with_no_copy_where_the_transport_can(transport: Transport) {
    let (pages, (mut rig, endpoint)) = (Pages::new(1, 4 * MIB), Rig::on(transport, &[]));
    pages::make_read_only(pages.0);
    for len in [1, 100, 2 * KIB, 8 * KIB, 70_000] {
        rig.deliver(endpoint, source(pages.0.slice(0, len)), 1, len);
    }
    let read = rig.node(A).bytes_sent_by(endpoint, Protocol::RendezvousGet);
    rig.deliver(endpoint, source(pages.0), 1, 4 * MIB);
    assert_eq!(rig.node(A).registrations().failures, 0);
    if transport == Transport::Rc {
        assert_eq!(rig.node(A).bytes_sent_by(endpoint, Protocol::RendezvousGet) - read, 4 * MIB);
    }
}

#[test]
fn guest_a_thousand_sends_of_one_buffer_register_it_once() {
    const LEN: usize = 32 * KIB;
    let ((mut rig, endpoint), out, room) =
        (Rig::on(Transport::Rc, IN_PLACE), Pages::new(1, LEN), Pages::new(2, LEN));
    (0..1000).for_each(|_| rig.transfer(endpoint, source(out.0), sink(room.0)));
    pages::check(1, room.0);
    assert_eq!(rig.node(A).bytes_sent_by(endpoint, Protocol::RendezvousGet), 1000 * LEN);
    assert_eq!([A, B].map(|node| rig.node(node).registrations().registrations), [1, 1]);
}

#[apply(on_each_transport)]
fn part_of_a_registered_buffer_arrives_with_no_new_registration(transport: Transport) {
    let (mut rig, endpoint) = Rig::on(transport, IN_PLACE);
    for (whole, len, with_handle) in [(16, 3, true), (16, 3, false), (2 * LONG, LONG, true)] {
        let region = rig.engine(A).context().map(vec![0; whole], MapOptions::new()).unwrap();
        region.write(1, &pattern::bytes(1, len)).unwrap();
        let (part, before) = (source(region.span().slice(1, len)), rig.node(A).registrations());
        rig.deliver(endpoint, if with_handle { part.in_region(&region) } else { part }, 1, len);
        assert_eq!(rig.node(A).registrations(), before);
    }
}

type Replace = unsafe fn(Span);

/// The ways to put other pages at the same addresses. All but the last take any mapping.
const REPLACEMENTS: [(&str, Replace); 6] = [
    ("munmap", |span| {
        // SAFETY: the pages are the test's own, and no transfer is running.
        unsafe {
            mm::munmap(span.as_ptr().cast(), span.len()).unwrap();
            let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
            mm::mmap_anonymous(span.as_ptr().cast(), span.len(), READ_WRITE, flags).unwrap();
        }
    }),
    ("MAP_FIXED", |span| {
        let (rights, flags) =
            (READ_WRITE.bits() as i32, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
        // SAFETY: the pages are the test's own, and no transfer is running.
        let start = unsafe { libc::mmap(span.as_ptr().cast(), span.len(), rights, flags, -1, 0) };
        assert_eq!(start.cast(), span.as_ptr());
    }),
    ("a raw mmap", |span| {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the pages are the test's own, and no transfer is running. rustix makes the system call without the C
        // library.
        unsafe { mm::mmap_anonymous(span.as_ptr().cast(), span.len(), READ_WRITE, flags) }.unwrap();
    }),
    ("mremap", |span| {
        let (other, len) = (std::mem::ManuallyDrop::new(Pages::new(0, span.len())), span.len());
        // SAFETY: the pages are the test's own, and no transfer is running.
        unsafe {
            mm::mremap_fixed(other.0.as_ptr().cast(), len, len, MremapFlags::MAYMOVE, span.as_ptr().cast())
        }
        .unwrap();
    }),
    ("MADV_DONTNEED", |span| {
        // SAFETY: the pages are the test's own, and no transfer is running.
        unsafe { mm::madvise(span.as_ptr().cast(), span.len(), Advice::LinuxDontNeed) }.unwrap();
    }),
    ("brk", |span| {
        // SAFETY: the pages are the test's own and end at the break, and no transfer is running.
        unsafe {
            assert_eq!(libc::sbrk(0).addr(), span.end());
            libc::sbrk(-(span.len() as isize));
            assert_eq!(libc::sbrk(span.len() as isize).cast(), span.as_ptr());
        }
    }),
];

/// Whole pages that end at the program break, which `malloc` will have no cause to move.
fn at_the_break(len: usize) -> Span {
    // SAFETY: only the main thread's `malloc` moves the break, and this is that thread.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 * MIB as i32);
        libc::free(std::hint::black_box(libc::malloc(31 * MIB)));
        libc::sbrk(libc::sbrk(0).align_offset(rustix::param::page_size()) as isize);
        Span::new(libc::sbrk(len as isize).cast(), len)
    }
}

/// Replaces a source and a sink in each way, between two pairs of transfers.
fn replace_buffers(rig: &mut Rig, endpoint: EndpointId) {
    let (mapped, heap) = (Pages::untouched(2 * LONG), at_the_break(2 * LONG));
    for (seed, (way, replace)) in (1..).step_by(2).zip(REPLACEMENTS) {
        let both = if way == "brk" { heap } else { mapped.0 };
        let (out, room) = (both.slice(0, LONG), both.slice(LONG, LONG));
        for seed in [seed, seed + 1] {
            pages::fill(seed, out);
            (0..2).for_each(|_| rig.transfer(endpoint, source(out), sink(room)));
            // SAFETY: the transfers are over.
            assert!(unsafe { room.as_slice() } == pattern::bytes(seed, LONG), "old bytes came, with {way}");
            // SAFETY: the transfers are over, and `both` is of the kind that this replacement takes.
            unsafe { replace(both) };
        }
    }
}

#[apply(on_each_transport)]
fn the_new_bytes_arrive_after_buffers_are_replaced(
    transport: Transport,
    #[values(true, false)] watched: bool,
) {
    Child::spawn((transport, watched), |(transport, watched), _| {
        if !watched {
            seccomp::refuse(&[libc::SYS_userfaultfd], libc::EPERM);
        }
        let (mut rig, endpoint) = Rig::on(transport, IN_PLACE);
        replace_buffers(&mut rig, endpoint);
        if transport == Transport::Rc {
            assert_eq!(rig.node(A).bytes_sent_by(endpoint, Protocol::RendezvousGet), 24 * LONG);
            assert_eq!([A, B].map(|node| rig.node(node).registrations().hits > 0), [watched; 2]);
        }
    })
    .join();
}

#[apply(on_each_transport)]
fn a_cached_neighbour_that_is_read_only_or_gone_does_not_get_in_the_way(transport: Transport) {
    let ((mut rig, endpoint), out) = (Rig::on(transport, IN_PLACE), Pages::new(1, LONG));
    for spoil in [pages::make_read_only, pages::take_away] {
        let room = Pages::untouched(2 * LONG);
        rig.transfer(endpoint, source(out.0), sink(room.0.slice(0, LONG)));
        spoil(room.0.slice(0, LONG / 2));
        let overlapping = room.0.slice(LONG / 2, LONG);
        rig.transfer(endpoint, source(out.0), sink(overlapping));
        pages::check(1, overlapping);
    }
    if transport == Transport::Rc {
        assert_eq!(rig.node(A).bytes_sent_by(endpoint, Protocol::RendezvousGet), 4 * LONG);
    }
}

#[apply(on_each_transport)]
fn at_the_locked_memory_limit_transfers_evict_and_then_copy_with_one_warning(transport: Transport) {
    let log = host::log_of(&[], transport, |transport, _| {
        ucs::log::init(ucs::log::Level::Warn);
        host::give_up(CapabilitySet::IPC_LOCK);
        let (mut rig, endpoint) = Rig::on(transport, IN_PLACE);
        host::limit(Resource::Memlock, host::size("VmPin") + 3 * MIB);
        let sizes = [MIB, MIB, MIB, MIB, 4 * MIB, 4 * MIB];
        let buffers = sizes.map(|len| (Pages::new(len as u64, len), Pages::untouched(len)));
        for (out, room) in &buffers {
            rig.transfer(endpoint, source(out.0), sink(room.0));
            pages::check(room.0.len() as u64, room.0);
        }
        if transport == Transport::Rc {
            let ([ours, theirs], node) = ([A, B].map(|node| rig.node(node).registrations()), rig.node(A));
            assert!(ours.failures > 0 && ours.evictions + theirs.evictions > 0, "{ours:?} {theirs:?}");
            let sent = [Protocol::RendezvousGet, Protocol::RendezvousCopy]
                .map(|it| node.bytes_sent_by(endpoint, it));
            assert_eq!(sent, [4 * MIB, 8 * MIB]);
        }
    });
    match transport {
        Transport::Shm | Transport::Tcp => assert_eq!(log, ""),
        // Datagrams may be copied anyway, and then nothing is refused.
        Transport::Ud if log.is_empty() => {}
        _ => {
            assert_says(&log, &["ulimit -l"]);
            assert_eq!(log.lines().count(), 1, "{log}");
        }
    }
}

#[apply(on_each_transport)]
fn a_transfer_keeps_memory_alive_whose_handle_is_dropped(transport: Transport) {
    struct Owner(Arc<Pages>);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            (*self.0).as_ref()
        }
    }
    let ((mut rig, endpoint), pages) = (Rig::on(transport, IN_PLACE), Arc::new(Pages::new(1, LONG)));
    let alive = Arc::downgrade(&pages);
    let region = rig.engine(A).context().map_read_only(Owner(pages), MapOptions::new()).unwrap();
    let send = rig.engine(A).tag_send(endpoint, 1, source(region.span()).in_region(&region), 0);
    drop(region);
    rig.catch_up(endpoint);
    assert_eq!(alive.strong_count(), 1);
    let mut room = Buffer::room(LONG);
    let receive = rig.engine(B).tag_receive(1, !0, room.sink(), 0);
    rig.finish(B, Ok(receive));
    rig.finish(A, send);
    pattern::check(1, LONG, room.bytes());
    rig.until("the memory's release", |_| alive.strong_count() == 0);
}

#[rstest]
fn one_message_of_five_gibibytes_arrives(#[values(Transport::Shm, Transport::Tcp)] transport: Transport) {
    const TILE: usize = 8 * MIB;
    const TILES: usize = 640;
    /// The tiles with pages of their own: at each end, and on both sides of 2 GiB and 4 GiB.
    const OWN: [usize; 6] = [0, 255, 256, 511, 512, TILES - 1];
    // All other tiles share their pages, so that the test needs little memory.
    let tiled = || {
        let (pages, file) =
            (Pages::untouched(TILES * TILE), memfd_create("tile", MemfdFlags::CLOEXEC).unwrap());
        ftruncate(&file, TILE as u64).unwrap();
        for tile in (0..TILES).filter(|tile| !OWN.contains(tile)) {
            let (start, flags) =
                (pages.0.slice(tile * TILE, TILE).as_ptr(), MapFlags::SHARED | MapFlags::FIXED);
            // SAFETY: it replaces part of a mapping that is ours and unused.
            unsafe { mm::mmap(start.cast(), TILE, READ_WRITE, flags | MapFlags::POPULATE, &file, 0) }
                .unwrap();
        }
        pages
    };
    let ((mut rig, endpoint), out, room) = (Rig::on(transport, &[]), tiled(), tiled());
    let distinct = || OWN.into_iter().chain([1]);
    distinct().for_each(|tile| pages::fill(tile as u64, out.0.slice(tile * TILE, TILE)));
    rig.transfer(endpoint, source(out.0), sink(room.0));
    distinct().for_each(|tile| pages::check(tile as u64, room.0.slice(tile * TILE, TILE)));
}
