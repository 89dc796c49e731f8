//! Making, choosing and closing endpoints.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use ucp::raw::{CloseMode, EndpointId};
use ucp::{Status, Transport};

use crate::rig::{A, B, Buffer, Fabric, Node, Rig};
use crate::{between_workers, everywhere};

fn rig_of(settings: [&[(&str, &str)]; 2]) -> Rig {
    let mut rig = Rig::new(Fabric::Loopback, &[]);
    rig.nodes = settings.map(|settings| Node::on(Transport::Tcp, settings)).into();
    rig
}

fn transport(rig: &mut Rig, node: usize, endpoint: EndpointId) -> Transport {
    rig.engine(node).endpoint_info(endpoint).unwrap().route.unwrap().0
}

#[test]
fn the_best_transport_that_reaches_the_peer_is_chosen() {
    let mut rig = rig_of([&[("TLS", "self,sm,tcp")]; 2]);
    let network_only = rig.engine(B).address(true).unwrap();
    let endpoints = [rig.connect(A, A), rig.connect(A, B), rig.engine(A).connect(&network_only).unwrap()];
    assert_eq!(
        endpoints.map(|it| transport(&mut rig, A, it)),
        [Transport::Loopback, Transport::Shm, Transport::Tcp]
    );
    endpoints[1..].iter().for_each(|&endpoint| rig.catch_up(endpoint));
}

#[test]
fn guest_datagrams_are_preferred_once_there_are_many_endpoints() {
    let mut rig = Rig::new(Fabric::Rc, &[("TLS", "rc,ud"), ("RC_VERBS_MAX_NUM_EPS", "2")]);
    let endpoints = [(); 3].map(|()| rig.connect(A, B));
    assert_eq!(endpoints.map(|it| transport(&mut rig, A, it)), [Transport::Rc, Transport::Rc, Transport::Ud]);
    endpoints.into_iter().for_each(|endpoint| rig.catch_up(endpoint));
}

#[test]
fn an_unreachable_peer_is_explained_for_each_transport() {
    let mut rig = rig_of([&[("TLS", "sm")], &[("TLS", "tcp")]]);
    let address = rig.node(B).address();
    let error = rig.engine(A).connect(&address).unwrap_err();
    assert_eq!((error.status(), rig.engine(A).load().endpoints), (Status::Unreachable, 0));
    let message = error.to_string();
    assert!(message.starts_with("cannot reach worker "), "{message}");
    assert!(
        message.contains("shm       the peer has none")
            && message.contains("tcp       left out by UCX_TLS=sm"),
        "{message}"
    );
}

#[test]
fn an_engine_that_is_shut_down_cancels_all_and_connects_no_more() {
    let (mut rig, endpoint) = Rig::connected(Fabric::Shm, &[]);
    let (mut out, mut room) = (Buffer::pattern(1, 8), Buffer::room(8));
    let send = rig.engine(A).tag_send_sync(endpoint, 1, out.source(), 0).unwrap();
    let receive = rig.engine(A).tag_receive(1, !0, room.sink(), 0);
    rig.engine(A).shut_down();
    assert_eq!([send, receive].map(|posted| rig.wait(A, posted).result), [Err(Status::Canceled); 2]);
    let address = rig.node(B).address();
    assert_eq!(rig.engine(A).connect(&address).unwrap_err().status(), Status::Unreachable);
}

#[apply(between_workers)]
fn crossing_connects_keep_each_direction_in_order(fabric: Fabric) {
    let (mut rig, near) = Rig::connected(fabric, &[]);
    let ends = [near, rig.connect(B, A)];
    for round in 0..40 {
        let mut outs: Vec<_> =
            (0..6).map(|index| Buffer::pattern(round + index, [8, 40_000][index as usize / 2 % 2])).collect();
        let sends: Vec<_> = (0..6)
            .map(|index| rig.engine(index % 2).tag_send(ends[index % 2], 1, outs[index].source(), 0))
            .collect();
        for (index, out) in outs.iter().enumerate() {
            let mut room = Buffer::room(out.bytes().len());
            let receive = rig.engine(index + 1).tag_receive(1, !0, room.sink(), 0);
            assert_eq!(rig.finish(index + 1, Ok(receive)).endpoint, ends[(index + 1) % 2]);
            assert!(room.bytes() == out.bytes());
        }
        sends.into_iter().enumerate().for_each(|(index, send)| _ = rig.finish(index, send));
    }
    assert!(rig.nodes.iter().all(|node| node.failures.is_empty() && node.engine.load().endpoints == 1));
}

#[apply(between_workers)]
fn complete_sends_arrive_though_their_worker_is_destroyed_at_once(fabric: Fabric) {
    let (mut rig, endpoint) = Rig::connected(fabric, &[]);
    let mut outs: Vec<_> = (0..10).map(|seed| Buffer::pattern(seed, 500)).collect();
    let sends: Vec<_> =
        outs.iter_mut().map(|out| rig.engine(A).tag_send(endpoint, 1, out.source(), 0).unwrap()).collect();
    let mut sender = rig.nodes.remove(A);
    rucx_test::wait::until("the sends", || {
        sender.turn();
        sends.iter().all(|&send| sender.outcome(send).is_some_and(|it| it.result.is_ok()))
    });
    drop(sender);
    for seed in 0..10 {
        let mut room = Buffer::room(500);
        let receive = rig.engine(B).tag_receive(1, !0, room.sink(), 0);
        rig.finish(B, Ok(receive));
        pattern::check(seed, 500, room.bytes());
    }
}

#[apply(between_workers)]
fn closing_one_end_leaves_the_other_working(fabric: Fabric, #[values(true, false)] closes_unused: bool) {
    let (mut rig, near) = Rig::connected(fabric, &[]);
    let far = rig.connect(B, A);
    if closes_unused {
        _ = rig.engine(B).close(far, CloseMode::Flush, 0).unwrap();
    }
    rig.catch_up(near);
    if !closes_unused {
        let close = rig.engine(B).close(far, CloseMode::Flush, 0);
        rig.finish(B, close);
    }
    rig.until("word of the close", |rig| rig.engine(A).endpoint_info(near).unwrap().peer_closed);
    rig.catch_up(near);
    let close = rig.engine(A).close(near, CloseMode::Flush, 0);
    rig.finish(A, close);
    rig.until("both ends to go", |rig| rig.nodes.iter().all(|node| node.engine.load() == Default::default()));
    assert!(rig.nodes.iter().all(|node| node.failures.is_empty()));
}

#[apply(everywhere)]
fn endpoints_that_are_closed_leave_nothing_behind(
    fabric: Fabric,
    #[values(CloseMode::Flush, CloseMode::Force)] mode: CloseMode,
) {
    let mut rig = Rig::new(fabric, &[]);
    for round in 0..20 {
        let endpoint = rig.connect(A, B);
        if round % 2 == 0 {
            rig.catch_up(endpoint);
        }
        let close = rig.engine(A).close(endpoint, mode, 0);
        rig.finish(A, close);
    }
    rig.until("all to go", |rig| rig.nodes.iter().all(|node| node.engine.load() == Default::default()));
}

#[apply(between_workers)]
fn a_forced_close_cancels_what_waits_and_fails_the_peers_end(fabric: Fabric) {
    let (mut rig, near) = Rig::connected(fabric, &[("RNDV_THRESH", "1000")]);
    let far = rig.connect(B, A);
    let (mut out, mut room) = (Buffer::pattern(1, 100_000), Buffer::room(100_000));
    let ours = rig.engine(A).tag_send(near, 1, out.source(), 0).unwrap();
    let theirs = rig.engine(B).tag_send(far, 2, out.source(), 0).unwrap();
    rig.catch_up(near);
    let close = rig.engine(A).close(near, CloseMode::Force, 0);
    rig.finish(A, close);
    assert_eq!(rig.node(A).outcome(ours).unwrap().result, Err(Status::Canceled));
    let (failed, error) = rig.get("the failure", |rig| rig.node(B).failures.pop());
    assert_eq!((failed, error.status()), (far, Status::ConnectionReset));
    assert_eq!(rig.node(B).outcome(theirs).unwrap().result, Err(Status::ConnectionReset));
    assert_eq!(rig.engine(B).tag_send(far, 2, out.source(), 0), Err(Status::ConnectionReset));
    let stale = rig.engine(B).tag_receive(1, !0, room.sink(), 0);
    assert_eq!(rig.wait(B, stale).result, Err(Status::ConnectionReset));
    let again = rig.connect(A, B);
    rig.catch_up(again);
}

#[rstest]
fn a_listener_leads_to_the_best_transport_and_a_close_reaches_the_peer(
    #[values(Fabric::Shm, Fabric::Tcp, Fabric::Rc, Fabric::Ud)] fabric: Fabric,
) {
    let mut rig = Rig::new(fabric, &[]);
    let (listener, address) = rig.engine(B).listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let near = rig.engine(A).connect_socket(address, None, 42).unwrap();
    let (mut out, mut room) = (Buffer::pattern(1, 3000), Buffer::room(3000));
    let early = rig.engine(A).stream_send(near, out.source(), 0);
    let request = rig.get("the request", |rig| rig.node(B).requests.pop_front());
    assert_eq!((request.listener, request.client_id), (listener, 42));
    let client = request.client_address;
    let far = rig.engine(B).accept(request).unwrap();
    let receive = rig.engine(B).stream_receive(far, room.sink(), usize::MAX, 0);
    rig.finish(B, receive);
    rig.finish(A, early);
    assert_eq!(room.bytes(), out.bytes());
    assert_eq!([transport(&mut rig, A, near), transport(&mut rig, B, far)], [fabric.transport(); 2]);
    assert_eq!(rig.engine(A).endpoint_info(near).unwrap().sockets, Some((client, address)));
    let close = rig.engine(A).close(near, CloseMode::Flush, 0);
    rig.finish(A, close);
    let (failed, error) = rig.get("word of the close", |rig| rig.node(B).failures.pop());
    assert_eq!((failed, error.status()), (far, Status::ConnectionReset));
    assert!(error.to_string().contains("has closed the endpoint"), "{error}");
}

#[rstest]
fn a_client_hears_of_a_server_that_accepts_and_closes_at_once(
    #[values(Fabric::Shm, Fabric::Tcp, Fabric::Rc, Fabric::Ud)] fabric: Fabric,
) {
    for (mode, heal) in [(CloseMode::Force, "n"), (CloseMode::Flush, "n"), (CloseMode::Force, "y")] {
        let mut rig = Rig::new(fabric, &[("HEAL", heal)]);
        let (_, address) = rig.engine(B).listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let near = rig.engine(A).connect_socket(address, None, 0).unwrap();
        let mut room = Buffer::room(8);
        let receive = rig.engine(A).stream_receive(near, room.sink(), 1, 0).unwrap();
        let request = rig.get("the request", |rig| rig.node(B).requests.pop_front());
        let far = rig.engine(B).accept(request).unwrap();
        let close = rig.engine(B).close(far, mode, 0);
        rig.finish(B, close);
        let (failed, error) = rig.get("word of the close", |rig| rig.node(A).failures.pop());
        assert_eq!((failed, error.status()), (near, Status::ConnectionReset), "{error}");
        assert_eq!(rig.wait(A, receive).result, Err(Status::ConnectionReset));
        rig.until("the server to let go", |rig| rig.engine(B).load().endpoints == 0);
    }
}

#[test]
fn a_connection_that_is_rejected_or_unanswered_fails_with_its_sends() {
    let mut rig = Rig::new(Fabric::Shm, &[]);
    let (listener, address) = rig.engine(B).listen("127.0.0.1:0".parse().unwrap()).unwrap();
    for status in [Status::Rejected, Status::NotConnected] {
        let endpoint = rig.engine(A).connect_socket(address, None, 0).unwrap();
        let mut out = Buffer::pattern(1, 8);
        let send = rig.engine(A).tag_send(endpoint, 1, out.source(), 0).unwrap();
        if status == Status::Rejected {
            let request = rig.get("the request", |rig| rig.node(B).requests.pop_front());
            drop(request);
            rig.engine(B).unlisten(listener);
        }
        assert_eq!(rig.wait(A, send).result, Err(status));
        assert_eq!(
            rig.node(A).failures.pop().map(|(failed, error)| (failed, error.status())),
            Some((endpoint, status))
        );
    }
}

#[test]
fn another_worker_can_accept_what_a_listener_heard() {
    let mut rig = Rig::new(Fabric::Shm, &[]);
    rig.nodes.push(Node::on(Transport::Shm, &[]));
    let (_, address) = rig.engine(2).listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = rig.engine(A).connect_socket(address, None, 0).unwrap();
    let request = rig.get("the request", |rig| rig.node(2).requests.pop_front());
    rig.nodes.pop();
    let far = rig.engine(B).accept(request).unwrap();
    rig.catch_up(endpoint);
    assert_eq!(rig.engine(B).endpoint_info(far).unwrap().counters.received().messages, 1);
}
