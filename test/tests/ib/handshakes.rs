//! What carries the handshakes of `rc_verbs`, when it fails, on the fake.

use std::net::Ipv4Addr;

use rucx_test::{assert_says, wait};
use uct::Iface;
use uct::ib::fake::{Card, Neighbour};

use crate::rig::{RcNode, Strict};

#[test]
fn a_datagram_that_cannot_be_sent_is_the_cause_only_for_its_own_peer() {
    let fabric = Strict::default();
    // The last is loopback's broadcast address, which a socket needs leave to send to.
    let ips = [[127, 0, 0, 1], [127, 0, 0, 2], [127, 255, 255, 255]].map(Ipv4Addr::from);
    let [mut client, silent, refused] = ips.map(|ip| fabric.node(Card::qedr(&ip.to_string(), ip), &[]));
    fabric.set_neighbour(ips[0].into(), Neighbour::Absent);
    let [silent, refused] =
        [&silent, &refused].map(|peer| client.connect(&peer.iface.address(), b"").unwrap());
    assert_says(&client.failure(silent), &["no answer"]);
    assert_says(&client.failure(refused), &["cannot send to UDP address 127.255.255.255"]);
}

#[test]
fn a_fatal_event_on_their_queue_pair_stops_no_handshake_and_no_endpoint() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[]);
    let (ours, theirs) = a.link(&mut b);
    assert!(fabric.break_datagram_queue_pair("a"));
    b.link(&mut a);
    a.link(&mut b);
    a.send(ours, 3, 100);
    b.expect(theirs, 3, 100);
}

#[test]
fn a_queue_pair_that_cannot_start_again_is_named_and_is_tried_when_its_port_changes() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[]);
    fabric.refuse_starts("a", true);
    assert!(fabric.break_datagram_queue_pair("a"));
    let ep = a.connect(&b.iface.address(), b"").unwrap();
    assert_says(&a.failure(ep), &["cannot bind a queue pair to its port on a"]);
    fabric.refuse_starts("a", false);
    fabric.set_port("a", 1, true);
    wait::until("the change to be heard of", || fabric.is_quiet());
    b.link(&mut a);
    a.link(&mut b);
}
