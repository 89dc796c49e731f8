//! Puts, gets and atomic operations that the owner of the memory never allowed.
//!
//! The initiator checks a key before it posts, so each case also runs with a key that was forged to claim more.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::{Channel, Child, pattern, usage, wait};
use ucp::raw::{EndpointId, Span};
use ucp::{Access, AtomicOp, MapOptions, Region, RemoteKey, Status, Transport};

use crate::intruder::{KEY, key_body};
use crate::pages::{self, Pages};
use crate::rig::{A, B, Buffer, Node, Rig};
use crate::{KIB, MIB, on_each_transport};

const LEN: usize = 128 * KIB;

#[derive(Clone, Copy, Debug)]
enum Attempt {
    Put(usize),
    Get(usize),
    Add,
}

const WRITES: [Attempt; 3] = [Attempt::Put(8), Attempt::Put(LEN), Attempt::Add];
const ALL: [Attempt; 5] =
    [Attempt::Put(8), Attempt::Put(LEN), Attempt::Add, Attempt::Get(8), Attempt::Get(LEN)];

/// The region's key, changed to claim every right over twice its length.
fn forged_key(region: &Region) -> Vec<u8> {
    let honest = region.pack_key().unwrap();
    let fields = KEY.open(&honest).unwrap();
    let [context, id, base] = [0, 1, 2].map(|index| u64::from_le_bytes(fields.as_chunks().0[index]));
    let mut body = key_body(context, id, base, 2 * region.len() as u64);
    body.extend(&fields[body.len()..]);
    KEY.close(&body).unwrap()
}

/// The first failure of the post, the operation and the next flush.
fn run(
    rig: &mut Rig,
    to: EndpointId,
    key: &RemoteKey,
    attempt: Attempt,
    offset: usize,
) -> Result<(), Status> {
    let len = if let Attempt::Put(len) | Attempt::Get(len) = attempt { len } else { 0 };
    let (mut bytes, engine, offset) = (Buffer::room(len), rig.engine(A), offset as u64);
    let posted = match attempt {
        Attempt::Put(_) => engine.put(to, key, offset, bytes.source(), 0),
        Attempt::Get(_) => engine.get(to, key, offset, bytes.sink(), 0),
        Attempt::Add => engine.atomic(to, key, offset, AtomicOp::Add(1u64), None, 0),
    }?;
    rig.wait(A, posted).result?;
    let flush = rig.engine(A).flush(to, 0)?;
    rig.wait(A, flush).result
}

/// Each attempt fails, and the target goes on serving. A device that refuses an access breaks the connection.
#[track_caller]
fn assert_refused(rig: &mut Rig, packed: &[u8], attempts: &[Attempt], offset: usize) {
    let mut endpoint = rig.connect(A, B);
    let key = rig.engine(A).unpack_key(endpoint, packed).unwrap();
    for &attempt in attempts {
        assert!(
            run(rig, endpoint, &key, attempt, offset).is_err(),
            "{attempt:?} at {offset} was let through"
        );
        if rig.node(A).route(endpoint).0 == Transport::Rc {
            endpoint = rig.connect(A, B);
        }
        rig.catch_up(endpoint);
    }
}

/// The first `LEN` bytes of `pages`, mapped by the second node.
fn map(rig: &mut Rig, pages: &Pages, options: MapOptions) -> Region {
    // SAFETY: each test drops the region before it changes the pages.
    unsafe { rig.engine(B).context().map_raw(pages.0.slice(0, LEN), options) }.unwrap()
}

#[apply(on_each_transport)]
fn an_access_out_of_range_fails_and_changes_nothing(transport: Transport) {
    let ((mut rig, _), pages) = (Rig::on(transport, &[]), Pages::new(1, 2 * LEN));
    let region = map(&mut rig, &pages, MapOptions::new());
    for key in [region.pack_key().unwrap(), forged_key(&region)] {
        assert_refused(&mut rig, &key, &ALL, LEN);
        assert_refused(&mut rig, &key, &[Attempt::Put(8), Attempt::Get(8)], LEN - 7);
    }
    pages::check(1, pages.0);
}

#[apply(on_each_transport)]
fn an_access_without_the_right_fails_and_changes_nothing(transport: Transport) {
    let ((mut rig, _), pages) = (Rig::on(transport, &[]), Pages::new(1, LEN));
    let reads = [Attempt::Get(8), Attempt::Get(LEN), Attempt::Add];
    for (right, attempts) in [(Access::REMOTE_READ, WRITES), (Access::REMOTE_WRITE, reads)] {
        let region = map(&mut rig, &pages, MapOptions::new().access(Access::REMOTE.complement() | right));
        for key in [region.pack_key().unwrap(), forged_key(&region)] {
            assert_refused(&mut rig, &key, &attempts, 0);
        }
    }
    pages::check(1, pages.0);
}

#[apply(on_each_transport)]
fn a_put_to_read_only_pages_fails_and_the_target_lives(transport: Transport) {
    let ((mut rig, endpoint), pages) = (Rig::on(transport, &[]), Pages::new(1, LEN));
    pages::make_read_only(pages.0);
    let region = map(&mut rig, &pages, MapOptions::new());
    let honest = region.pack_key().unwrap();
    let key = rig.engine(A).unpack_key(endpoint, &honest).unwrap();
    assert_eq!(run(&mut rig, endpoint, &key, Attempt::Get(LEN), 0), Ok(()));
    for key in [honest, forged_key(&region)] {
        assert_refused(&mut rig, &key, &WRITES, 0);
    }
}

#[apply(on_each_transport)]
fn an_access_after_the_unmap_fails_whether_the_pages_are_kept_or_freed(transport: Transport) {
    let ((mut rig, _), pages) = (Rig::on(transport, &[]), Pages::new(1, LEN));
    let key = map(&mut rig, &pages, MapOptions::new()).pack_key().unwrap();
    assert_refused(&mut rig, &key, &ALL, 0);
    pages::check(1, pages.0);
    pages::take_away(pages.0);
    assert_refused(&mut rig, &key, &ALL, 0);
}

#[apply(on_each_transport)]
fn a_key_that_worked_on_allocated_memory_stops_at_the_unmap(transport: Transport) {
    let (mut rig, _) = Rig::on(transport, &[]);
    for attempt in ALL {
        let endpoint = rig.connect(A, B);
        let region = rig.engine(B).context().allocate(LEN, MapOptions::new()).unwrap();
        let key = rig.engine(A).unpack_key(endpoint, &region.pack_key().unwrap()).unwrap();
        assert_eq!(run(&mut rig, endpoint, &key, attempt, 0), Ok(()));
        drop(region);
        assert!(run(&mut rig, endpoint, &key, attempt, 0).is_err(), "{attempt:?} was let through");
    }
}

/// Puts ones into the parent's region by cross-memory attach until that fails.
fn put_until_refused(len: usize, parent: &mut Channel) {
    let (mut node, mut ones) = (Node::on(Transport::Shm, &[]), vec![1; len]);
    let endpoint = node.meet(parent);
    node.converse(endpoint);
    parent.send(&());
    let key = node.engine.unpack_key(endpoint, &parent.recv::<Vec<u8>>()).unwrap();
    let source = crate::drive::source(Span::of_mut(&mut ones));
    while node.engine.put(endpoint, &key, 0, source, 0).is_ok_and(|put| node.wait(put).result.is_ok()) {}
}

#[rstest]
fn an_unmap_waits_for_a_copy_in_flight_or_for_its_processs_death(#[values(false, true)] dies: bool) {
    for _ in 0..4 {
        let (mut node, mut child) = (Node::on(Transport::Shm, &[]), Child::spawn(8 * MIB, put_until_refused));
        node.meet(&mut child);
        node.echo(&mut child);
        let mut memory = vec![0u8; 8 * MIB];
        // SAFETY: the region is dropped before the memory is used again.
        let region =
            unsafe { node.engine.context().map_raw(Span::of_mut(&mut memory), MapOptions::new()) }.unwrap();
        child.send(&region.pack_key().unwrap());
        wait::until("a put", || region.load(0).unwrap() != 0);
        if dies {
            child.stop();
            let unmap = std::thread::spawn(|| drop(region));
            child.kill();
            wait::until("the unmap", || unmap.is_finished());
        } else {
            drop(region);
            memory.fill(0);
            child.join();
            assert!(memory.iter().all(|&byte| byte == 0));
        }
    }
}

#[test]
fn pages_that_the_kernel_will_not_copy_from_are_reached_by_messages() {
    let ((mut rig, endpoint), pages) = (Rig::on(Transport::Shm, &[]), Pages::new(1, LEN));
    let region = map(&mut rig, &pages, MapOptions::new());
    // SAFETY: the pages are the test's. The processor can read whatever it can write.
    assert_eq!(unsafe { libc::mprotect(pages.0.as_ptr().cast(), LEN, libc::PROT_WRITE) }, 0);
    let (key, mut room) =
        (rig.engine(A).unpack_key(endpoint, &region.pack_key().unwrap()).unwrap(), Buffer::room(LEN));
    let get = rig.engine(A).get(endpoint, &key, 0, room.sink(), 0);
    rig.finish(A, get);
    rucx_test::pattern::check(1, LEN, room.bytes());
}

#[test]
fn allocated_regions_hold_no_descriptor_each_and_keep_their_own_bytes() {
    Child::spawn((), |(), _| {
        let (mut rig, endpoint) = Rig::on(Transport::Shm, &[]);
        let allocate = |rig: &mut Rig, seed| {
            let region = rig.engine(B).context().allocate(5000, MapOptions::new()).unwrap();
            let mut bytes = vec![1; 5000];
            region.read(0, &mut bytes).unwrap();
            assert_eq!(bytes, [0; 5000]);
            region.write(0, &pattern::bytes(seed, 5000)).unwrap();
            let key = rig.engine(A).unpack_key(endpoint, &region.pack_key().unwrap()).unwrap();
            (seed, region, key)
        };
        let (_first, descriptors) = (allocate(&mut rig, 0), usage::descriptors());
        let mut regions = Vec::from_iter((0..2000).map(|seed| allocate(&mut rig, seed)));
        regions.retain(|(seed, ..)| seed % 2 == 0);
        regions.extend((2000..2500).map(|seed| allocate(&mut rig, seed)));
        for (seed, _, key) in &regions {
            let mut room = Buffer::room(5000);
            let get = rig.engine(A).get(endpoint, key, 0, room.sink(), 0);
            rig.finish(A, get);
            pattern::check(*seed, 5000, room.bytes());
        }
        assert!(usage::descriptors() <= descriptors + 1);
    })
    .join();
}

/// An unmap gives the pages back, after which a peer's view of them shows zeros.
#[test]
fn a_get_that_races_an_unmap_has_the_regions_bytes_or_fails() {
    let (mut rig, endpoint) = Rig::on(Transport::Shm, &[]);
    for seed in 0..50 {
        let region = rig.engine(B).context().allocate(MIB, MapOptions::new()).unwrap();
        let bytes = pattern::bytes(seed, MIB);
        region.write(0, &bytes).unwrap();
        let key = rig.engine(A).unpack_key(endpoint, &region.pack_key().unwrap()).unwrap();
        let (mut region, mut room) = (Some(region), Buffer::room(MIB));
        std::thread::scope(|scope| {
            while let Ok(get) = rig.engine(A).get(endpoint, &key, 0, room.sink(), 0) {
                if rig.wait(A, get).result.is_err() {
                    break;
                }
                assert!(room.bytes() == bytes);
                region.take().into_iter().for_each(|region| _ = scope.spawn(|| drop(region)));
            }
        });
        assert!(region.is_none());
    }
}
