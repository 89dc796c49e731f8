//! Addresses, and how a connection starts.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use ucs::Status;
use uct::{Ep, Iface, MAX_GREETING};

use crate::rig::{Rig, Side};
use crate::subject::*;

#[apply(every_transport)]
fn an_address_is_short_steady_and_unlike_any_other(subject: Subject) {
    let mut rig = Rig::new(subject);
    let [first, second] = [rig.open(), rig.open()].map(|node| rig.nodes[node].iface.address());
    assert!(first.len() <= 255);
    assert_eq!(first, rig.nodes[0].iface.address());
    assert!(first.iter().zip(&second).filter(|(one, other)| one != other).count() >= 6, "it holds no secret");
}

#[apply(every_transport)]
fn reach_takes_a_good_address_and_sends_nothing(subject: Subject) {
    let mut rig = Rig::new(subject);
    let [client, server] = rig.open_two();
    rig.nodes[client].iface.reach(&rig.nodes[server].iface.address()).unwrap();
    rig.linger();
    assert!(rig.nodes[server].accepted.is_empty());
}

#[apply(every_transport)]
fn bad_bytes_are_an_error_and_never_a_panic(subject: Subject) {
    let (mut rig, node) = Rig::single(subject);
    let iface = &mut rig.nodes[node].iface;
    let address = iface.address();
    assert_eq!(iface.connect(b"", b"").unwrap_err().status(), Status::InvalidAddress);
    assert_eq!(iface.reach(&address[..3]).unwrap_err().status(), Status::InvalidAddress);
    let cut = (0..address.len()).map(|len| address[..len].to_vec());
    for bytes in cut.chain((0..255).map(|len| pattern::bytes(len as u64, len))) {
        if let Err(error) = iface.reach(&bytes) {
            assert!(matches!(error.status(), Status::InvalidAddress | Status::Unreachable), "{error:?}");
        }
    }
}

#[test]
fn self_reaches_no_other_interface() {
    let mut rig = Rig::new(Loopback);
    let [one, other] = [rig.open(), rig.open()];
    let address = rig.nodes[other].iface.address();
    assert_eq!(rig.nodes[one].iface.reach(&address).unwrap_err().status(), Status::Unreachable);
    assert_eq!(rig.nodes[one].connect(&address, b"").unwrap_err().status(), Status::Unreachable);
}

#[apply(every_transport)]
fn the_greeting_arrives_and_a_longer_one_is_refused(subject: Subject) {
    let mut rig = Rig::new(subject);
    let [from, to] = rig.open_two();
    let address = rig.nodes[to].iface.address();
    rig.nodes[from].connect(&address, &[0; MAX_GREETING + 1]).unwrap_err();
    for len in [0, 1, MAX_GREETING] {
        let client = rig.connect(from, to, &pattern::bytes(7, len));
        let (server, greeting) = rig.accept(to);
        pattern::check(7, len, &greeting);
        rig.exchange(server, client);
    }
}

#[apply(between_interfaces)]
fn connecting_and_sending_do_not_wait_for_the_peer_to_poll(subject: Subject) {
    let mut rig = Rig::new(subject);
    let [from, to] = rig.open_two();
    rig.nodes[to].paused = true;
    let client = rig.connect(from, to, b"early");
    let token = rig.send(client, 1, 64);
    rig.finish(client, token).unwrap();
    rig.run(client, |ep, token| ep.flush(token)).unwrap();

    (rig.nodes[from].paused, rig.nodes[to].paused) = (true, false);
    let (server, greeting) = rig.accept(to);
    assert_eq!(greeting, b"early");
    rig.expect(server, 1, 64);
}

#[apply(every_transport)]
fn two_peers_that_connect_to_each_other_get_two_connections(subject: Subject) {
    let mut rig = Rig::new(subject);
    let nodes = rig.open_two();
    let clients = [0, 1].map(|at| rig.connect(nodes[at], nodes[1 - at], &[at as u8]));
    for (at, client) in clients.into_iter().enumerate() {
        rig.send(client, at as u64, 32);
    }
    for node in nodes {
        let (server, greeting) = rig.accept(node);
        rig.expect(server, greeting[0].into(), 32);
        rig.exchange(server, clients[usize::from(greeting[0])]);
    }
}

#[apply(every_transport)]
fn an_interface_connects_to_itself(subject: Subject) {
    let (mut rig, node) = Rig::single(subject);
    let (client, server) = rig.link(node, node);
    rig.exchange(client, server);
}

#[apply(every_transport)]
fn many_connections_keep_their_messages_apart_and_their_indices_dense(subject: Subject) {
    const COUNT: u8 = 40;
    let mut rig = Rig::new(subject);
    let [from, to] = rig.open_two();
    let clients: Vec<Side> = (0..COUNT).map(|number| rig.connect(from, to, &[number])).collect();
    for (seed, &client) in (0..).zip(&clients) {
        rig.send(client, seed, 200);
    }
    for _ in 0..COUNT {
        let (server, greeting) = rig.accept(to);
        rig.expect(server, greeting[0].into(), 200);
    }
    for node in &rig.nodes {
        assert!(node.logs.keys().all(|ep| ep.index() < 2 * node.logs.len()));
    }
}

#[apply(between_interfaces)]
fn an_interface_that_is_gone_is_unreachable_and_its_successor_is_not(subject: Subject) {
    let mut rig = Rig::impatient(subject);
    let [from, to] = rig.open_two();
    let address = rig.nodes[to].iface.address();
    rig.drop_node(to);
    let error = match rig.nodes[from].connect(&address, b"stale") {
        Ok(ep) => rig.ended(Side { node: from, ep }).expect("an error"),
        Err(error) => error,
    };
    assert_eq!(error.status(), Status::Unreachable, "{error}");

    let client = rig.connect(from, to, b"fresh");
    let (server, greeting) = rig.accept(to);
    assert_eq!(greeting, b"fresh");
    rig.exchange(client, server);
}

/// Asks until the endpoint is connected or has ended, and only again once `Writable` has come.
fn connects(rig: &mut Rig, side: Side) -> bool {
    while !rig.log(side).has_ended {
        if rig.nodes[side.node].iface.ep(side.ep).is_connected() {
            return true;
        }
        rig.log(side).blocked = true;
        rig.get("Writable or Ended", |rig| (!rig.log(side).blocked).then_some(()));
    }
    false
}

#[apply(every_transport)]
fn an_endpoint_becomes_connected_with_no_post_and_an_accepted_one_is_from_the_start(subject: Subject) {
    let mut rig = Rig::new(subject);
    let [from, to] = rig.open_two();
    let client = rig.connect(from, to, b"");
    assert!(connects(&mut rig, client));
    let (server, _) = rig.accept(to);
    assert!(rig.nodes[to].iface.ep(server.ep).is_connected());
    rig.linger();
    assert!(rig.nodes[to].messages.is_empty());
    rig.exchange(client, server);
}

#[apply(between_interfaces)]
fn an_endpoint_to_an_interface_that_is_gone_is_never_connected(subject: Subject) {
    let mut rig = Rig::impatient(subject);
    let [from, to] = rig.open_two();
    let address = rig.nodes[to].iface.address();
    rig.drop_node(to);
    let error = match rig.nodes[from].connect(&address, b"") {
        Ok(ep) => {
            assert!(!connects(&mut rig, Side { node: from, ep }));
            rig.ended(Side { node: from, ep }).expect("an error")
        }
        Err(error) => error,
    };
    assert_eq!(error.status(), Status::Unreachable, "{error}");
}
