//! RoCE ports whose Ethernet addresses the kernel is slow to find, or never finds, on the fake.

use std::net::Ipv4Addr;
use std::time::Duration;

use rstest::rstest;
use rucx_test::{Child, Node, assert_says, wait};
use ucs::Status;
use uct::Iface;
use uct::ib::fake::{Card, Gid, Neighbour};

use crate::rig::{CONNECTIONS, DATAGRAMS, RcNode, Strict, open_on};

/// How many lookups a port has under way for the connections that it starts.
const THREADS: u8 = 16;

/// An address that a UDP socket can be bound to.
fn ip(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(127, 0, 0, host)
}

/// A transport, and what carries its handshakes.
#[derive(Clone, Copy)]
enum Kind {
    Datagrams,
    Connections,
    /// On a card that has no address handles.
    ConnectionsOverUdp,
}

use Kind::*;

/// Its timeout is longer than a test may take.
fn node(fabric: &Strict, kind: Kind, host: u8) -> Node {
    let (make, transport): (fn(&str, Ipv4Addr) -> Card, _) = match kind {
        Datagrams => (Card::roce, DATAGRAMS),
        Connections => (Card::roce, CONNECTIONS),
        ConnectionsOverUdp => (Card::qedr, CONNECTIONS),
    };
    open_on(
        fabric.domain(make(&format!("card{host}"), ip(host)), &[]),
        transport,
        0,
        Duration::from_secs(1000),
    )
}

/// With `late` at 1 it is the server that waits for the kernel, and with 2 the client.
#[rstest]
fn a_neighbour_that_is_late_holds_up_no_other_connection(
    #[values(Datagrams, Connections, ConnectionsOverUdp)] kind: Kind,
    #[values(1, 2)] late: u8,
) {
    let fabric = Strict::default();
    let [mut client, mut server, mut other] = [1, 2, 3].map(|host| node(&fabric, kind, host));
    let searches = || fabric.searches(ip(late).into());
    let before = searches();
    fabric.set_neighbour(ip(late).into(), Neighbour::Late);
    let ep = client.connect(&server.iface.address(), b"").unwrap();
    wait::until("the search", || searches() > before);
    if late == 1 { &mut server } else { &mut client }.link(&mut other);
    fabric.set_neighbour(ip(late).into(), Neighbour::Answers);
    client.send(ep, 1, 8);
    let accepted = server.accept();
    server.expect(accepted, 1, 8);
}

#[rstest]
fn a_neighbour_that_is_not_found_ends_its_connection_and_is_looked_for_again(
    #[values(Datagrams, Connections, ConnectionsOverUdp)] kind: Kind,
) {
    let fabric = Strict::default();
    let [mut client, mut server] = [1, 2].map(|host| node(&fabric, kind, host));
    fabric.set_neighbour(ip(2).into(), Neighbour::Absent);
    let ep = client.connect(&server.iface.address(), b"").unwrap();
    let error = client.failure(ep);
    assert_eq!(error.status(), Status::Unreachable);
    assert_says(&error, &["card1:1 has no route to GID 127.0.0.2"]);
    fabric.set_neighbour(ip(2).into(), Neighbour::Answers);
    client.link(&mut server);
}

/// Peers whose late neighbours have taken all of a client's threads for connecting.
struct Jam<'a>(&'a Strict, Vec<Node>);

impl<'a> Jam<'a> {
    fn hosts() -> impl Iterator<Item = u8> {
        100..100 + THREADS
    }

    fn new(fabric: &'a Strict, kind: Kind, client: &mut Node) -> Self {
        let occupy = |host| {
            let (peer, ip) = (node(fabric, kind, host), ip(host).into());
            let before = fabric.searches(ip);
            fabric.set_neighbour(ip, Neighbour::Late);
            client.connect(&peer.iface.address(), b"").unwrap();
            wait::until("the search", || fabric.searches(ip) > before);
            peer
        };
        Self(fabric, Self::hosts().map(occupy).collect())
    }

    /// Frees one thread, which then takes the lookups that wait in their order.
    fn ease(&mut self) {
        self.0.set_neighbour(ip(100).into(), Neighbour::Answers);
        self.1[0].accept();
    }
}

impl Drop for Jam<'_> {
    fn drop(&mut self) {
        Self::hosts().for_each(|host| self.0.set_neighbour(ip(host).into(), Neighbour::Absent));
    }
}

#[rstest]
fn a_lookup_that_nobody_waits_for_any_more_is_never_started(
    #[values(Datagrams, Connections, ConnectionsOverUdp)] kind: Kind,
) {
    let fabric = Strict::default();
    let [mut client, unwanted, mut wanted] = [1, 2, 3].map(|host| node(&fabric, kind, host));
    let (mut jam, before) = (Jam::new(&fabric, kind, &mut client), fabric.searches(ip(2).into()));
    let ep = client.connect(&unwanted.iface.address(), b"").unwrap();
    client.close(ep);
    client.end(ep);
    jam.ease();
    client.link(&mut wanted);
    assert_eq!(fabric.searches(ip(2).into()), before);
}

#[rstest]
fn a_peer_that_connects_does_not_wait_behind_lookups_for_others(
    #[values(Datagrams, Connections, ConnectionsOverUdp)] kind: Kind,
    #[values(false, true)] is_queued_too: bool,
) {
    let fabric = Strict::default();
    let [mut busy, mut peer] = [1, 2].map(|host| node(&fabric, kind, host));
    let _jam = Jam::new(&fabric, kind, &mut busy);
    if is_queued_too {
        busy.connect(&peer.iface.address(), b"").unwrap();
    }
    let ep = peer.connect(&busy.iface.address(), b"").unwrap();
    peer.send(ep, 1, 8);
    let accepted = busy.accept();
    busy.expect(accepted, 1, 8);
}

/// Their repeats would fill the backlog of 4,096 datagrams. They keep the background thread busy, so it is a process's own.
#[test]
fn thousands_of_requests_that_wait_for_a_route_leave_room_in_the_backlog() {
    Child::spawn((), |(), _| {
        let fabric = Strict::default();
        let [mut client, late, mut other] = [1, 2, 3].map(|host| node(&fabric, Connections, host));
        fabric.set_neighbour(ip(2).into(), Neighbour::Late);
        let eps = Vec::from_iter((0..2000).map(|_| client.connect(&late.iface.address(), b"").unwrap()));
        (0..3).for_each(|_| _ = client.link(&mut other));
        fabric.set_neighbour(ip(2).into(), Neighbour::Absent);
        eps.into_iter().for_each(|ep| assert_says(&client.failure(ep), &["has no route"]));
    })
    .join();
}

#[test]
fn a_gid_that_cannot_be_sent_from_is_passed_over() {
    let (fabric, mut card) = (Strict::default(), Card::roce("a", ip(1)));
    card.ports[0].gids.push(Gid::RoceV2(ip(2).into()));
    fabric.set_neighbour(ip(1).into(), Neighbour::Absent);
    assert_says(&fabric.domain(card, &[]).attr().details[0].1, &["GID 127.0.0.2, GID index 4"]);
}

#[test]
fn a_port_with_only_such_gids_is_left_out_unless_one_is_named() {
    let (fabric, mut card) = (Strict::default(), Card::roce("a", ip(1)));
    card.ports[0].gids = vec![Gid::Empty, Gid::RoceV2(ip(1).into())];
    fabric.set_neighbour(ip(1).into(), Neighbour::Absent);
    let error = fabric.domains(&[card.clone()], &[]).err().unwrap();
    assert_says(&error, &["a:1 has no GID that can be sent from", "127.0.0.1, at UCX_IB_GID_INDEX=1"]);
    assert_says(&fabric.domain(card, &[("IB_GID_INDEX", "1")]).attr().details[0].1, &["GID index 1"]);
}
