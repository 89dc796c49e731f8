//! RoCE ports whose Ethernet addresses the kernel is slow to find, or never finds, on the fake.

use std::net::Ipv4Addr;
use std::time::Duration;

use rstest::rstest;
use rucx_test::{Node, assert_says};
use ucs::Status;
use uct::ib::fake::{Card, Gid, Neighbour};
use uct::{Iface, IfaceParams, Transport};

use crate::rig::{RcNode, Strict};

fn ip(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, host)
}

/// Its timeout is longer than a test may take.
fn node(fabric: &Strict, transport: Transport, host: u8) -> Node {
    let md = fabric.domain(Card::roce(&format!("card{host}"), ip(host)), &[]);
    let resource = md.resources().into_iter().find(|resource| resource.transport == transport).unwrap();
    let mut params = IfaceParams::default();
    params.peer_timeout = Duration::from_secs(1000);
    Node::new(md.open_iface(&resource, &params).unwrap(), md)
}

/// With `late` at 1 it is the server that waits for the kernel, and with 2 the client.
#[rstest]
fn a_neighbour_that_is_late_holds_up_no_other_connection(
    #[values(Transport::Rc, Transport::Ud)] transport: Transport,
    #[values(1, 2)] late: u8,
) {
    let fabric = Strict::default();
    let [mut client, mut server, mut other] = [1, 2, 3].map(|host| node(&fabric, transport, host));
    fabric.set_neighbour(ip(late).into(), Neighbour::Late);
    let ep = client.connect(&server.iface.address(), b"").unwrap();
    if late == 1 { &mut server } else { &mut client }.link(&mut other);
    fabric.set_neighbour(ip(late).into(), Neighbour::Answers);
    client.send(ep, 1, 8);
    let accepted = server.accept();
    server.expect(accepted, 1, 8);
}

#[rstest]
fn a_neighbour_that_is_not_found_ends_its_connection_and_is_looked_for_again(
    #[values(Transport::Rc, Transport::Ud)] transport: Transport,
) {
    let fabric = Strict::default();
    let [mut client, mut server] = [1, 2].map(|host| node(&fabric, transport, host));
    fabric.set_neighbour(ip(2).into(), Neighbour::Absent);
    let ep = client.connect(&server.iface.address(), b"").unwrap();
    let error = client.failure(ep);
    assert_eq!(error.status(), Status::Unreachable);
    assert_says(&error, &["card1:1 has no route to GID 192.0.2.2"]);
    fabric.set_neighbour(ip(2).into(), Neighbour::Answers);
    client.link(&mut server);
}

#[test]
fn a_gid_that_cannot_be_sent_from_is_passed_over() {
    let (fabric, mut card) = (Strict::default(), Card::roce("a", ip(1)));
    card.ports[0].gids.push(Gid::RoceV2(ip(2).into()));
    fabric.set_neighbour(ip(1).into(), Neighbour::Absent);
    assert_says(&fabric.domain(card, &[]).attr().details[0].1, &["GID 192.0.2.2, GID index 4"]);
}

#[test]
fn a_port_with_only_such_gids_is_left_out_unless_one_is_named() {
    let (fabric, mut card) = (Strict::default(), Card::roce("a", ip(1)));
    card.ports[0].gids = vec![Gid::Empty, Gid::RoceV2(ip(1).into())];
    fabric.set_neighbour(ip(1).into(), Neighbour::Absent);
    let error = fabric.domains(&[card.clone()], &[]).err().unwrap();
    assert_says(&error, &["a:1 has no GID that can be sent from", "192.0.2.1, at UCX_IB_GID_INDEX=1"]);
    assert_says(&fabric.domain(card, &[("IB_GID_INDEX", "1")]).attr().details[0].1, &["GID index 1"]);
}
