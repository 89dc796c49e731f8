//! Messages that move to another lane, as those of one of two workers do that have connected to each other at once.

use std::time::Duration;

use rstest::rstest;
use rucx_test::{pattern, wait};
use ucp::raw::{EndpointId, Posted};
use ucp::{Context, Status, Transport};
use uct::seal::Seal;
use uct::sim::{Network, Profile};
use uct::{Event, Iface, IfaceParams, Md, Post, Token};

use crate::rig::{A, B, Buffer, Fabric, Node, Rig, config};

/// Each node's unused endpoint to the other. The node with the higher id, which is the one that moves, comes first.
fn crossing(rig: &mut Rig) -> [(usize, EndpointId); 2] {
    let mut ends = [(A, rig.connect(A, B)), (B, rig.connect(B, A))];
    ends.sort_by_key(|&(node, end)| rig.engine(node).endpoint_info(end).unwrap().peer_id);
    ends
}

/// Waits for an operation that has to work, while only its own node makes progress.
fn finish_alone(node: &mut Node, posted: Result<Posted, Status>) {
    wait::until("a completion", || {
        node.turn();
        node.outcome(posted.unwrap()).is_some()
    });
    assert_eq!(node.outcome(posted.unwrap()).unwrap().result, Ok(()));
}

/// Gives every node its turns while `time` passes on the simulated network.
fn run_for(rig: &mut Rig, time: Duration) {
    for _ in 0..100 {
        rig.network.advance(time / 100);
        rig.nodes.iter_mut().for_each(|node| _ = node.turn());
    }
}

/// The seed decides how slow each lane is, and which of the two breaks.
#[test]
fn both_ends_fail_if_a_send_is_lost_with_a_lane_that_the_peer_has_yet_to_adopt() {
    const TRANSIT: Duration = Duration::from_millis(10);
    let mut first = Profile::stream();
    first.transit = TRANSIT;
    let mut second = first.clone();
    second.caps.device = "second".into();
    let mut losses = 0;
    for seed in 0..16 {
        let network = Network::new(seed);
        let devices = [A, B].map(|_| [&first, &second].map(|profile| network.domain(profile.clone())));
        let nodes = devices.clone().map(|[first, second]| {
            let builder = Context::builder().config(config(Transport::Loopback, &[]));
            Node::new(&builder.domains(vec![first, second]).build().unwrap())
        });
        let mut rig = Rig { nodes: nodes.into(), network };
        let ends @ [(high, near), (low, _)] = crossing(&mut rig);
        ends.into_iter().for_each(|(node, end)| rig.engine(node).watch_peer(end));
        for _ in 0..3 {
            rig.network.advance(TRANSIT);
            (0..50).for_each(|_| _ = rig.node(low).turn());
        }

        // It learns all at once that its lane has won and that the peer has one, and is idle.
        (0..50).for_each(|_| _ = rig.node(high).turn());
        let mut out = Buffer::pattern(1, 8);
        let send = rig.engine(high).tag_send(near, 1, out.source(), 0);
        finish_alone(rig.node(high), send);
        rig.network.break_one_link(&devices[A][0], &devices[B][0]);
        run_for(&mut rig, 10 * TRANSIT);
        if rig.engine(low).tag_probe(1, !0, false).is_none() {
            assert_eq!([high, low].map(|node| rig.node(node).failures.len()), [1, 1], "seed {seed}");
            losses += 1;
        }
    }
    assert!(losses > 0);
}

#[rstest]
fn flushed_sends_arrive_though_their_worker_is_gone_before_the_peer_has_seen_its_lane(
    #[values(Fabric::Tcp, Fabric::SimStream)] fabric: Fabric,
) {
    let mut rig = Rig::new(fabric, &[("STAND_IN", "n")]);
    let [(high, near), (low, far)] = crossing(&mut rig);
    let mut outs = [0, 1, 2].map(|seed| Buffer::pattern(seed, 8));
    let send = rig.engine(low).tag_send(far, 2, outs[0].source(), 0);
    finish_alone(rig.node(low), send);
    for out in &mut outs {
        let send = rig.engine(high).tag_send(near, 1, out.source(), 0);
        finish_alone(rig.node(high), send);
        wait::until("the peer's message", || {
            rig.node(high).turn();
            rig.engine(high).load().messages == 1
        });
        (0..100).for_each(|_| _ = rig.node(high).turn());
    }
    let flush = rig.engine(high).flush(near, 0);
    finish_alone(rig.node(high), flush);
    rig.nodes.remove(high);
    for seed in 0..3 {
        let mut room = Buffer::room(8);
        let receive = rig.engine(low).tag_receive(1, !0, room.sink(), 0);
        rig.finish(low, Ok(receive));
        pattern::check(seed, 8, room.bytes());
    }
}

#[test]
fn two_workers_that_connect_to_each_other_at_once_keep_one_connection() {
    let mut rig = Rig::new(Fabric::SimStream, &[]);
    crossing(&mut rig).into_iter().for_each(|(node, end)| rig.engine(node).watch_peer(end));
    rig.until("both lanes", |rig| rig.network.connection_ends() == 4);
    rig.until("one to go", |rig| rig.network.connection_ends() == 2);
    run_for(&mut rig, Duration::from_millis(1));
    assert!(rig.nodes.iter().all(|node| node.failures.is_empty() && node.engine.load().endpoints == 1));
}

/// A bare interface plays the peer. Its first move would be from a lane of its own making, and its second from a queue pair.
#[rstest]
fn an_endpoint_fails_if_its_peer_has_moved_from_a_lane_that_is_not_there(#[values(1, 2)] number: u32) {
    const JOINING: u8 = 20;
    let mut rig = Rig::new(Fabric::SimStream, &[]);
    let domain = rig.network.domain(Profile::stream());
    let mut peer = domain.open_iface(&domain.resources()[0], &IfaceParams::default()).unwrap();
    let address = rig.node(A).address();
    let version = u16::from_le_bytes([address[2], address[3]]);
    let seal = Seal { name: "worker address", magic: *b"rW", version, max_body: 4084 };
    // An address ends with that of its last interface. A greeting starts with an identity, here with no host name.
    let body = seal.open(&address).unwrap();
    let identity = [[1, 1, 1 << 24].map(u64::to_le_bytes).as_flattened(), &[0]].concat();
    let greeting = [&identity[..], &[0; 22]].concat();
    let lane = peer.connect(&body[body.len() - peer.address().len()..], &greeting).unwrap();
    rig.until("the lane", |rig| rig.engine(A).load().endpoints == 1);
    let near = rig.engine(A).connect(&seal.close(&identity).unwrap()).unwrap();

    let joining = [&[JOINING][..], &number.to_le_bytes()].concat();
    rig.until("room", |_| {
        let pack = |room: &mut [u8]| {
            room.copy_from_slice(&joining);
            joining.len()
        };
        peer.ep(lane).send(joining.len(), Token::NONE, pack).unwrap() != Post::Full
    });
    run_for(&mut rig, Duration::from_millis(1));
    let (failed, error) = rig.node(A).failures.pop().expect("a failure");
    assert_eq!((failed, error.status()), (near, Status::Io));
    assert!(error.to_string().contains("the lane that it has moved from has ended"), "{error}");
    rig.until("the peer to hear", |_| matches!(peer.poll(), Some(Event::Ended { .. })));
}
