//! Puts, gets, atomic operations, fences and flushes.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use ucp::raw::EndpointId;
use ucp::{AtomicOp, MapOptions, Protocol, Region, RemoteKey, Status, Word};

use crate::everywhere;
use crate::rig::{A, B, Buffer, Fabric, Node, Rig, Shape};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Heap,
    Allocated,
}

/// A zeroed region of the second node's, and the first node's key to it.
pub fn expose(
    rig: &mut Rig,
    endpoint: EndpointId,
    kind: Kind,
    len: usize,
    options: MapOptions,
) -> (Region, RemoteKey) {
    let context = rig.engine(B).context();
    let region = match kind {
        Kind::Heap => context.map(vec![0; len], options).unwrap(),
        Kind::Allocated => context.allocate(len, options).unwrap(),
    };
    let key = rig.engine(A).unpack_key(endpoint, &region.pack_key().unwrap()).unwrap();
    (region, key)
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

fn flush(rig: &mut Rig, endpoint: EndpointId) {
    let flush = rig.engine(A).flush(endpoint, 0);
    rig.finish(A, flush);
}

#[apply(everywhere)]
fn what_is_put_is_there_after_a_flush_and_can_be_got(
    fabric: Fabric,
    #[values(Kind::Heap, Kind::Allocated)] kind: Kind,
) {
    let (mut rig, endpoint) = Rig::connected(fabric, &[]);
    let (region, key) = expose(&mut rig, endpoint, kind, 1_300_004, MapOptions::new());
    for shape in [Shape::Contiguous, Shape::Scattered, Shape::Device] {
        for len in [0, 1, 8, 3000, 70_000, 1_300_000] {
            region.write(0, &vec![0; region.len()]).unwrap();
            let (mut out, mut room) =
                (Buffer::pattern(len as u64, len).shaped(shape), Buffer::room(len).shaped(shape));
            let put = rig.engine(A).put(endpoint, &key, 3, out.source(), 0).unwrap();
            flush(&mut rig, endpoint);
            assert_eq!(rig.node(A).outcome(put).unwrap().result, Ok(()));
            let bytes = contents(&region);
            pattern::check(len as u64, len, &bytes[3..3 + len]);
            assert_eq!((bytes[2], bytes[3 + len]), (0, 0));
            let get = rig.engine(A).get(endpoint, &key, 3, room.sink(), 0).unwrap();
            let flush = rig.engine(A).flush_all(0);
            rig.finish(A, Ok(flush));
            assert_eq!(rig.node(A).outcome(get).unwrap().result, Ok(()));
            pattern::check(len as u64, len, room.bytes());
        }
        if shape == Shape::Contiguous {
            let path = match fabric {
                Fabric::Rc | Fabric::SimVerbs => Protocol::DeviceAccess,
                Fabric::Loopback | Fabric::Shm if kind == Kind::Allocated => Protocol::DirectAccess,
                _ => Protocol::EmulatedAccess,
            };
            let counters = rig.engine(A).endpoint_info(endpoint).unwrap().counters;
            // Until the owner has been heard to poll.
            let attached = counters.sent_by(Protocol::AttachedAccess).messages;
            assert_eq!(attached > 0, fabric == Fabric::Shm && kind == Kind::Heap);
            assert_eq!((counters.sent_by(path).messages + attached, counters.sent().messages), (10, 10));
        }
    }
}

fn run_each_operation<W: Word + From<u8>>(
    rig: &mut Rig,
    endpoint: EndpointId,
    (region, key): &(Region, RemoteKey),
) {
    let steps = [
        (AtomicOp::Swap(W::from(0b1100)), 0b1100),
        (AtomicOp::Add(W::from(1)), 0b1101),
        (AtomicOp::And(W::from(0b0111)), 0b0101),
        (AtomicOp::Or(W::from(0b0011)), 0b0111),
        (AtomicOp::Xor(W::from(0b1001)), 0b1110),
        (AtomicOp::CompareSwap { expected: W::from(1), new: W::from(2) }, 0b1110),
        (AtomicOp::CompareSwap { expected: W::from(0b1110), new: W::from(0) }, 0),
    ];
    let word = |low: u8| [&[low][..], &vec![0; size_of::<W>() - 1]].concat();
    for fetching in [true, false] {
        let mut before = 0;
        for (op, after) in steps {
            let mut old = Buffer::room(size_of::<W>());
            let posted = rig.engine(A).atomic(endpoint, key, 8, op, fetching.then(|| old.sink()), 0);
            flush(rig, endpoint);
            rig.finish(A, posted);
            assert_eq!(old.bytes() == word(before), fetching);
            assert_eq!(contents(region), [vec![0; 8], word(after), vec![0; 16 - size_of::<W>()]].concat());
            before = after;
        }
    }
    assert_eq!(rig.engine(A).atomic(endpoint, key, 2, steps[0].0, None, 0), Err(Status::InvalidParam));
}

#[apply(everywhere)]
fn each_atomic_operation_does_what_it_says(
    fabric: Fabric,
    #[values(Kind::Heap, Kind::Allocated)] kind: Kind,
) {
    let (mut rig, endpoint) = Rig::connected(fabric, &[]);
    let exposed = expose(&mut rig, endpoint, kind, 24, MapOptions::new());
    run_each_operation::<u32>(&mut rig, endpoint, &exposed);
    run_each_operation::<u64>(&mut rig, endpoint, &exposed);
    assert_eq!(
        rig.engine(A).endpoint_info(endpoint).unwrap().counters.sent_by(Protocol::DeviceAccess).messages,
        0
    );
}

#[rstest]
fn a_device_runs_the_atomics_of_a_region_that_asks_for_it(
    #[values(Fabric::Rc, Fabric::SimVerbs)] fabric: Fabric,
) {
    let (mut rig, endpoint) = Rig::connected(fabric, &[]);
    let exposed = expose(&mut rig, endpoint, Kind::Allocated, 24, MapOptions::new().device_atomics(true));
    run_each_operation::<u64>(&mut rig, endpoint, &exposed);
    assert_eq!(
        rig.engine(A).endpoint_info(endpoint).unwrap().counters.sent_by(Protocol::DeviceAccess).messages,
        28 / 2
    );
    assert_eq!(
        rig.engine(A).atomic(endpoint, &exposed.1, 8, AtomicOp::Add(1u32), None, 0),
        Err(Status::Unsupported)
    );
    assert_eq!(exposed.0.atomic(8, AtomicOp::Add(1u64)).unwrap_err().status(), Status::Unsupported);
}

#[test]
fn guest_a_local_peers_atomics_go_through_the_owners_device_too() {
    let (mut rig, endpoint) = Rig::connected(Fabric::Rc, &[("TLS", "sm,rc")]);
    let exposed = expose(&mut rig, endpoint, Kind::Allocated, 24, MapOptions::new().device_atomics(true));
    run_each_operation::<u64>(&mut rig, endpoint, &exposed);
    let counters = rig.engine(A).endpoint_info(endpoint).unwrap().counters;
    assert_eq!(
        (
            counters.sent_by(Protocol::DirectAccess).messages,
            counters.sent_by(Protocol::EmulatedAccess).messages
        ),
        (0, 14)
    );
    let (_, device) = rig
        .engine(B)
        .transport_counters()
        .into_iter()
        .find(|(it, _)| it.transport == ucp::Transport::Rc)
        .unwrap();
    assert!(device.iter().any(|&(name, count)| name == "work_requests" && count >= 14), "{device:?}");
}

#[test]
fn device_atomics_without_a_device_are_refused() {
    let node = Node::on(ucp::Transport::Shm, &[]);
    let error = node.engine.context().allocate(8, MapOptions::new().device_atomics(true)).unwrap_err();
    assert_eq!(error.status(), Status::Unsupported);
}

#[apply(everywhere)]
fn a_fence_orders_accesses_that_take_different_paths(
    fabric: Fabric,
    #[values(Kind::Heap, Kind::Allocated)] kind: Kind,
) {
    const LEN: usize = 200_000;
    let (mut rig, endpoint) = Rig::connected(fabric, &[]);
    let (region, key) = expose(&mut rig, endpoint, kind, LEN + 8, MapOptions::new());
    for round in 1..=8 {
        let shapes = [Shape::Contiguous, Shape::Scattered];
        let (first, second) = (shapes[round % 2], shapes[round / 2 % 2]);
        let (mut out, mut room) =
            (Buffer::pattern(round as u64, LEN).shaped(first), Buffer::room(LEN).shaped(second));
        let mut zeros = Buffer::of(vec![0; LEN], first);
        let engine = rig.engine(A);
        let put = engine.put(endpoint, &key, 8, out.source(), 0);
        engine.fence();
        let get = engine.get(endpoint, &key, 8, room.sink(), 0);
        engine.fence();
        let wipe = engine.put(endpoint, &key, 8, zeros.source(), 0);
        engine.fence();
        let commit = engine.atomic(endpoint, &key, 0, AtomicOp::Add(1u64), None, 0);
        rig.until("the commit word", |_| region.load(0).unwrap() == round as u64);
        assert!(contents(&region)[8..] == *zeros.bytes());
        [put, get, wipe, commit].into_iter().for_each(|posted| _ = rig.finish(A, posted));
        pattern::check(round as u64, LEN, room.bytes());
    }
}

#[test]
fn a_key_works_only_towards_its_owner() {
    let (mut rig, endpoint) = Rig::connected(Fabric::Shm, &[("TLS", "sm,self")]);
    let (region, key) = expose(&mut rig, endpoint, Kind::Allocated, 8, MapOptions::new());
    let elsewhere = rig.connect(A, A);
    assert_eq!(
        rig.engine(A).unpack_key(elsewhere, &region.pack_key().unwrap()).unwrap_err().status(),
        Status::Unreachable
    );
    assert_eq!(
        rig.engine(A).put(elsewhere, &key, 0, Buffer::pattern(1, 8).source(), 0),
        Err(Status::InvalidParam)
    );
    assert_eq!(contents(&region), [0; 8]);
}
