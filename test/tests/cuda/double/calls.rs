//! How many copies and handles a transfer takes, and when the copies are under way.

use rstest::rstest;
use rucx_test::cuda::Kind::*;
use rucx_test::cuda::{self, count};
use rucx_test::{cu, pattern, wait};
use ucp::raw::CloseMode;
use ucp::{Context, MapOptions, Protocol};

use crate::rig::{Node, Way, alone, in_pair};

const LEN: usize = 8 << 20;
/// The fragments of such a message.
const FRAGMENTS: u64 = 16;

fn ipc_counts() -> [u64; 4] {
    ["cuIpcGetMemHandle", "cuIpcOpenMemHandle_v2", "cuMemcpyAsync", "copies between devices"].map(count)
}

#[rstest]
fn a_repeated_message_by_ipc_opens_no_handle_and_makes_one_copy(#[values(Way::Shm, Way::TcpIpc)] way: Way) {
    in_pair(way, |side| {
        let buffer = side.room(&[Device], LEN);
        for round in 1..=3 {
            if side.is_first() {
                buffer.write(&pattern::bytes(round, LEN));
                side.send(&buffer).unwrap();
                assert_eq!((ipc_counts(), side.sent_by(Protocol::CudaIpc)), ([1, 0, 0, 0], round));
            } else {
                side.receive(&buffer).unwrap();
                assert_eq!(ipc_counts(), [0, 1, round, round]);
            }
            pattern::check(round, LEN, &buffer.read());
        }
    });
}

#[test]
fn a_repeated_access_by_ipc_opens_no_handle_makes_one_copy_and_needs_nothing_of_the_owner() {
    in_pair(Way::Shm, |side| {
        let buffer = side.pattern(&[Device], side.is_first().into(), LEN);
        let region = (!side.is_first()).then(|| side.map(&buffer, MapOptions::new()));
        if let Some(key) = side.share(region.as_ref()) {
            side.run(|engine, to| engine.put(to, &key, 0, buffer.source(), 0)).and(side.flush()).unwrap();
            side.child.as_ref().unwrap().stop();
            for round in 1..=3 {
                side.run(|engine, to| engine.get(to, &key, 0, buffer.sink(), 0)).unwrap();
                side.run(|engine, to| engine.put(to, &key, 0, buffer.source(), 0)).and(side.flush()).unwrap();
                assert_eq!(ipc_counts(), [0, 1, 1 + 2 * round, 1 + 2 * round]);
            }
            side.child.as_ref().unwrap().resume();
        }
        side.meet();
        pattern::check(1, LEN, &buffer.read());
    });
}

#[test]
fn a_handle_is_closed_when_its_address_is_reused_and_when_it_has_gone_unused() {
    in_pair(Way::Shm, |side| {
        for seed in 1..=3 {
            let buffer = side.pattern(&[Device], seed * u64::from(side.is_first()), LEN);
            if side.is_first() { side.send(&buffer) } else { side.receive(&buffer) }.unwrap();
            pattern::check(seed, LEN, &buffer.read());
            if !side.is_first() {
                assert_eq!(["copies between devices", "cuIpcOpenMemHandle_v2"].map(count), [seed; 2]);
                assert!(count("open handles") <= 1);
            }
        }
        wait::until("the last handle to be closed", || count("open handles") == 0);
    });
}

/// Both workers are in one process, so that one can see what each has under way at the same moment.
#[rstest]
fn a_staged_message_has_its_copies_in_flight_while_its_bytes_are_on_the_wire(
    #[values(Way::ShmStaged, Way::Tcp)] way: Way,
) {
    rucx_test::Child::spawn(way == Way::Tcp, |is_tcp, _| {
        cuda::start();
        let config =
            || if is_tcp { Way::Tcp } else { Way::ShmStaged }.config().with("STAND_IN", "n").unwrap();
        let [mut a, mut b] =
            [(); 2].map(|()| Node::new(Context::builder().config(config()).build().unwrap()));
        a.connect(&b.address());
        let (data, room) = (a.pattern(&[Device], 1, LEN), b.room(&[Device], LEN));
        let (send, receive) = (a.post_send(&data), b.post_receive(&room));
        let mut overlapping = std::collections::BTreeSet::new();
        wait::until("the transfer", || {
            _ = (a.turn(), b.turn());
            let [read, written, in_flight] =
                ["copies to host", "copies to device", "copies in flight"].map(count);
            if read < FRAGMENTS && in_flight >= 2 {
                overlapping.insert(written);
            }
            a.outcome(send).and(b.outcome(receive)).is_some()
        });
        assert_eq!((a.outcome(send), b.outcome(receive)), (Some(Ok(())), Some(Ok(()))));
        assert!(
            overlapping.len() as u64 >= FRAGMENTS / 4,
            "copies overlapped only after {overlapping:?} fragments"
        );
        let counts = ["copies to host", "copies to device", "pageable copies", "copies in flight"].map(count);
        assert_eq!(counts, [FRAGMENTS, FRAGMENTS, 0, 0]);
        pattern::check(1, LEN, &room.read());
    })
    .join();
}

#[rstest]
fn a_receive_fails_if_its_sender_has_closed_and_reused_the_buffer_during_the_copy(
    #[values(Way::Shm, Way::TcpIpc)] way: Way,
) {
    in_pair(way, |side| {
        let buffer = side.pattern(&[Device], 1, LEN);
        if side.is_first() {
            let send = side.post_send(&buffer);
            side.meet();
            _ = side.run(|engine, to| engine.close(to, CloseMode::Force, 0));
            assert!(side.wait(send).is_err());
            buffer.write(&pattern::bytes(2, LEN));
            side.meet();
        } else {
            side.await_message();
            cuda::hold(true);
            let receive = side.post_receive(&buffer);
            assert_eq!(count("copies in flight"), 1);
            side.meet_away();
            side.meet_away();
            cuda::hold(false);
            assert!(side.wait(receive).is_err());
        }
    });
}

#[test]
fn an_unmap_waits_for_a_put_that_is_being_copied() {
    in_pair(Way::Tcp, |side| {
        let buffer = side.pattern(&[Device], side.is_first().into(), 1000);
        let region = (!side.is_first()).then(|| side.map(&buffer, MapOptions::new()));
        cuda::hold(!side.is_first());
        if let Some(key) = side.share(region.as_ref()) {
            side.run(|engine, to| engine.put(to, &key, 0, buffer.source(), 0)).unwrap();
        } else {
            side.get("the put", |_| (count("copies in flight") == 1).then_some(()));
            drop(region);
            assert_eq!(count("copies in flight"), 0);
            pattern::check(1, 1000, &buffer.read());
        }
    });
}

fn send_to_self(node: &mut Node, kind: cuda::Kind) {
    let (data, room) = (node.pattern(&[kind], 1, LEN), node.room(&[kind], LEN));
    let receive = node.post_receive(&room);
    node.send(&data).and(node.wait(receive)).unwrap();
    pattern::check(1, LEN, &room.read());
}

fn node_to_self() -> Node {
    let mut node = Node::new(Context::builder().config(Way::Tcp.config()).build().unwrap());
    let address = node.address();
    node.connect(&address);
    node
}

#[test]
fn no_context_is_made_and_all_that_was_made_in_one_goes_with_ours() {
    alone(|(), _| {
        cu!(cuInit(0_u32));
        let mut node = node_to_self();
        send_to_self(&mut node, Host);
        assert_eq!(["contexts", "cuDevicePrimaryCtxRetain"].map(count), [0, 0]);

        let mut own = 0_usize;
        cu!(cuCtxCreate_v2(&raw mut own, 0_u32, 1_i32));
        [Device, Managed, Pooled].into_iter().for_each(|kind| send_to_self(&mut node, kind));
        assert_eq!(["contexts", "cuDevicePrimaryCtxRetain"].map(count), [1, 0]);
        assert_eq!(count("cuCtxPushCurrent_v2"), count("cuCtxPopCurrent_v2"));
        assert!(count("cuCtxSetFlags") == 1 && count("pinned ranges") > 0);
        drop(node);
        wait::until("the streams to go", || ["streams", "events", "pinned ranges"].map(count) == [0; 3]);
    });
}

#[test]
fn a_context_that_the_application_has_reset_is_left_alone_and_its_successor_works() {
    alone(|(), _| {
        let mut node = None;
        for _ in 0..2 {
            cuda::start();
            let node = node.get_or_insert_with(node_to_self);
            [Device, Pooled].into_iter().for_each(|kind| send_to_self(node, kind));
            cu!(cuDevicePrimaryCtxReset_v2(0_i32));
        }
        drop(node);
        assert_eq!(["cuStreamDestroy_v2", "cuEventDestroy_v2", "cuMemHostUnregister"].map(count), [0; 3]);
    });
}
