//! Links that go silent, flap or lead nowhere.
//!
//! RC and UD lose a link between two Soft-RoCE devices, and lose a port on the fake of verbs.

use std::time::Instant;

use rstest::rstest;
use rucx_test::cable::Cable;
use rucx_test::netns::Namespace;
use rucx_test::{Channel, Child, assert_says, pattern, wait};
use ucp::raw::{CloseMode, EndpointId, Engine, Posted};
use ucp::{Status, Transport};
use uct::ib::fake::Fabric;
use uct::sim::Network;

use crate::MIB;
use crate::peers::{IMPATIENT, SLACK, TIMEOUT};
use crate::rig::{A, B, Buffer, Node, Rig};

/// Posts on one endpoint whose link is dead and leaves another idle but watched. Both have to fail in time.
fn assert_both_fail(node: &mut Node, [busy, idle]: [EndpointId; 2]) {
    node.engine.watch_peer(idle);
    let (start, mut short, mut long) = (Instant::now(), Buffer::room(8), Buffer::room(MIB));
    let sends = [&mut short, &mut long].map(|out| node.engine.tag_send_sync(busy, 1, out.source(), 0));
    node.until("both failures", |node| node.failures.len() == 2);
    assert!(start.elapsed() < TIMEOUT + SLACK);
    assert!([busy, idle].iter().all(|&endpoint| node.engine.endpoint_error(endpoint).is_some()));
    assert!(sends.into_iter().flatten().all(|send| node.outcome(send).unwrap().result.is_err()));
}

fn worker_on(devices: &str) -> Node {
    Node::on(Transport::Tcp, &[IMPATIENT[0], ("NET_DEVICES", devices)])
}

/// Runs `client` in one namespace, with the address of a worker that echoes in the other.
fn across(
    [here, there]: [&Namespace; 2],
    devices: &str,
    client: fn((String, Vec<u8>), &mut Channel),
) -> [Child; 2] {
    let mut server = Child::spawn_in(there, devices.to_owned(), |devices, parent| {
        let mut node = worker_on(&devices);
        parent.send(&node.address());
        node.echo(parent);
    });
    [Child::spawn_in(here, (devices.to_owned(), server.recv()), client), server]
}

#[test]
fn a_link_that_drops_every_packet_fails_its_endpoints() {
    let [here, there] = Namespace::linked();
    let [mut client, _server] = across([&here, &there], "veth0", |(devices, address), parent| {
        let mut node = worker_on(&devices);
        let endpoints = [(); 2].map(|()| node.engine.connect(&address).unwrap());
        endpoints.into_iter().for_each(|endpoint| node.converse(endpoint));
        parent.send(&());
        parent.recv::<()>();
        assert_both_fail(&mut node, endpoints);
        let (_, error) = &node.failures[0];
        assert_eq!(error.status(), Status::PeerTimeout);
        assert_says(error, &["10.1.0.2"]);
    });
    client.recv::<()>();
    there.drop_every_packet();
    client.send(&());
    client.join();
}

#[rstest]
fn a_cable_that_drops_every_packet_fails_its_endpoints(
    #[values(Transport::Rc, Transport::Ud)] transport: Transport,
) {
    let _cable = Cable::new(transport as u8);
    Child::spawn(transport, |transport, _| {
        let (number, on) =
            (transport as u8, |port: &str| Node::on(transport, &[IMPATIENT[0], ("NET_DEVICES", port)]));
        let (mut rig, busy) = Rig::of(Cable::ports(number).map(|port| on(&port)));
        let idle = rig.connect(A, B);
        rig.catch_up(idle);
        Cable::cut(number);
        assert_both_fail(rig.node(A), [busy, idle]);
        for (_, error) in &rig.node(A).failures {
            let address = format!("GID 10.78.{number}.2");
            assert_says(error, &[&Cable::ports(number)[0], &address, "the network drops its packets"]);
        }
    })
    .join();
}

#[rstest]
#[case::connections(Transport::Rc)]
#[case::datagrams(Transport::Ud)]
fn a_fabric_that_loses_the_peers_port_fails_its_endpoints(#[case] transport: Transport) {
    let fabric = Fabric::new();
    let (mut rig, busy) = Rig::of([1, 2].map(|lid| Node::plugged(&fabric, lid, transport, IMPATIENT)));
    let idle = rig.connect(A, B);
    rig.catch_up(idle);
    assert_eq!(rig.node(A).route(idle).0, transport);
    fabric.set_port("fake2", 1, false);
    assert_both_fail(rig.node(A), [busy, idle]);
    assert_eq!(fabric.violations(), [""; 0]);
}

/// When the flushes and the close are posted.
#[derive(Clone, Copy, PartialEq)]
enum Posting {
    AtOnce,
    EachAfterTheLast,
    AfterTheEnd,
}

/// Completes a send on an endpoint whose link is dead. No flush or close may then say that it has arrived.
fn assert_loss_is_reported(rig: &mut Rig, endpoint: EndpointId, posting: Posting) {
    let mut out = Buffer::pattern(1, 8);
    let send = rig.engine(A).tag_send(endpoint, 1, out.source(), 0);
    rig.finish(A, send);
    if posting == Posting::AfterTheEnd {
        rig.until("the failure", |rig| !rig.node(A).failures.is_empty());
    }
    type Post = fn(&mut Engine, EndpointId) -> Result<Posted, Status>;
    let posts: [Post; 3] = [
        |engine, endpoint| engine.flush(endpoint, 0),
        |engine, _| Ok(engine.flush_all(0)),
        |engine, endpoint| engine.close(endpoint, CloseMode::Flush, 0),
    ];
    let posted = posts.map(|post| {
        let posted = post(rig.engine(A), endpoint)?;
        Ok(if posting == Posting::EachAfterTheLast { Posted::Done(rig.wait(A, posted)) } else { posted })
    });
    let results = posted.map(|posted| posted.and_then(|posted| rig.wait(A, posted).result));
    assert_eq!(results, [Err(Status::PeerTimeout); 3]);
}

#[rstest]
fn flushes_and_a_close_fail_if_a_link_goes_down_with_a_completed_send_on_its_way(
    #[values(Posting::AtOnce, Posting::EachAfterTheLast, Posting::AfterTheEnd)] posting: Posting,
) {
    let hosts = Namespace::linked();
    let nodes = hosts.each_ref().map(|host| host.run(|| worker_on("veth0")));
    hosts[0].run(|| {
        let (mut rig, endpoint) = Rig::of(nodes);
        hosts[1].ip("link set veth0 down");
        assert_loss_is_reported(&mut rig, endpoint, posting);
    });
}

#[rstest]
#[case::connections(Transport::Rc)]
#[case::datagrams(Transport::Ud)]
fn flushes_and_a_close_fail_if_a_port_goes_down_with_a_completed_send_on_its_way(
    #[case] transport: Transport,
    #[values("fake1", "fake2")] card: &str,
    #[values(Posting::AtOnce, Posting::EachAfterTheLast, Posting::AfterTheEnd)] posting: Posting,
) {
    let fabric = Fabric::new();
    let (mut rig, endpoint) = Rig::of([1, 2].map(|lid| Node::plugged(&fabric, lid, transport, IMPATIENT)));
    fabric.set_port(card, 1, false);
    assert_loss_is_reported(&mut rig, endpoint, posting);
}

#[rstest]
fn flushes_and_a_close_fail_if_a_port_goes_down_under_a_queue_pair_on_demand(
    #[values(Posting::AtOnce, Posting::EachAfterTheLast, Posting::AfterTheEnd)] posting: Posting,
) {
    let (fabric, settings) = (Fabric::new(), [IMPATIENT[0], ("RC_MAX_ON_DEMAND", "1")]);
    let (mut rig, endpoint) =
        Rig::of([1, 2].map(|lid| Node::plugged(&fabric, lid, Transport::Ud, &settings)));
    let mut long = Buffer::pattern(1, MIB);
    rig.until("the queue pair", |rig| {
        rig.deliver(endpoint, long.source(), 1, MIB);
        rig.node(A).route(endpoint).0 == Transport::Rc
    });
    rig.catch_up(endpoint);
    fabric.set_port("fake2", 1, false);
    assert_loss_is_reported(&mut rig, endpoint, posting);
}

/// Of two workers that connect to each other at once, the one with the higher id leaves its lane for the other's.
#[test]
fn a_flush_fails_if_a_completed_send_is_lost_with_the_lane_that_a_merge_leaves() {
    let (hosts, settings) = (
        Namespace::linked(),
        [IMPATIENT[0], ("NET_DEVICES", "veth0"), ("TCP_PORT_RANGE", "7000"), ("STAND_IN", "n")],
    );
    let mut nodes = hosts.each_ref().map(|host| host.run(|| Node::on(Transport::Tcp, &settings)));
    let addresses = nodes.each_ref().map(Node::address);
    let ends = [A, B].map(|me| nodes[me].engine.connect(&addresses[1 - me]).unwrap());
    let [of_b, of_a] = [A, B].map(|me| nodes[me].engine.endpoint_info(ends[me]).unwrap().peer_id);
    let (high, low) = if of_a > of_b { (A, B) } else { (B, A) };
    hosts[high].run(|| nodes[high].send(ends[high], 1, 8));
    hosts[low].exec("nft", "add table ip wall");
    hosts[low].exec("nft", "add chain ip wall input { type filter hook input priority 0 ; }");
    hosts[low].exec("nft", "add rule ip wall input tcp dport 7000 drop");
    nodes[high].send(ends[high], 2, 8);
    hosts[low].run(|| nodes[low].send(ends[low], 3, 8));

    nodes[high].expect(3, 8);
    (0..100).for_each(|_| _ = nodes[high].turn());

    let mut rig = Rig { nodes: nodes.into(), network: Network::new(0) };
    assert!(rig.engine(high).flush(ends[high], 0).and_then(|flush| rig.wait(high, flush).result).is_err());
}

#[rstest]
fn flushes_and_a_close_fail_if_a_cable_is_cut_with_a_completed_send_on_its_way(
    #[values(Transport::Rc, Transport::Ud)] transport: Transport,
) {
    const FIRST_CABLE: u8 = 20;
    let _cable = Cable::new(FIRST_CABLE + transport as u8);
    Child::spawn(transport, |transport, _| {
        let number = FIRST_CABLE + transport as u8;
        let on = |port: String| Node::on(transport, &[IMPATIENT[0], ("NET_DEVICES", &port)]);
        let (mut rig, endpoint) = Rig::of(Cable::ports(number).map(on));
        Cable::cut(number);
        assert_loss_is_reported(&mut rig, endpoint, Posting::EachAfterTheLast);
    })
    .join();
}

#[test]
fn datagrams_that_are_repeated_after_link_flaps_are_delivered_once() {
    const LEN: usize = 20_000;
    let fabric = Fabric::new();
    let (mut rig, endpoint) = Rig::of([1, 2].map(|lid| Node::plugged(&fabric, lid, Transport::Ud, &[])));
    fabric.lose_datagrams(0.1);
    for round in 0..10 {
        let mut outs: Vec<_> = (0..8).map(|index| Buffer::pattern(round * 8 + index, LEN)).collect();
        let sends: Vec<_> =
            outs.iter_mut().map(|out| rig.engine(A).tag_send(endpoint, 1, out.source(), 0)).collect();
        // The data is there, and its acknowledgements are lost.
        fabric.set_port("fake1", 1, false);
        wait::keep(TIMEOUT / 300, || rig.nodes.iter_mut().for_each(|node| _ = node.turn()));
        fabric.set_port("fake1", 1, true);
        for seed in round * 8..round * 8 + 8 {
            let mut room = Buffer::room(LEN);
            let receive = rig.engine(B).tag_receive(1, !0, room.sink(), 0);
            rig.finish(B, Ok(receive));
            pattern::check(seed, LEN, room.bytes());
        }
        sends.into_iter().for_each(|send| _ = rig.finish(A, send));
    }
    rig.catch_up(endpoint);
    assert!(rig.node(A).counter(Transport::Ud, "retransmits") > 0);
    assert_eq!((rig.engine(B).load().messages, fabric.violations()), (0, Vec::new()));
}

#[test]
fn devices_that_lead_nowhere_are_passed_over_for_one_that_works() {
    let [here, there, ours, theirs] = [(); 4].map(|()| Namespace::new());
    for (host, inside, number) in [(&here, &ours, 1), (&there, &theirs, 2)] {
        // With no route to the peer's; with the same address as the peer's; and only seemingly on its subnet.
        host.link(inside, "eth0", [&format!("10.{number}.0.1/24"), &format!("10.{number}.0.9/24")]);
        host.link(inside, "docker0", ["172.17.0.1/16", "172.17.0.9/16"]);
        host.link(inside, "docker1", [&format!("172.18.0.{number}/16"), "172.18.0.9/16"]);
    }
    here.link(&there, "veth9", ["10.9.0.1/24", "10.9.0.2/24"]);
    let [client, _server] = across([&here, &there], "eth0,docker0,docker1,veth9", |(devices, address), _| {
        let mut node = worker_on(&devices);
        let endpoint = node.engine.connect(&address).unwrap();
        node.converse(endpoint);
        assert_eq!(node.route(endpoint), (Transport::Tcp, "veth9".to_owned()));
    });
    client.join();
}
