//! Unequal ports, small devices, links that flap and cards that fail.

use std::thread;

use rstest::rstest;
use rucx_test::wait;
use ucs::Status;
use ucs::config::Table;
use uct::ib::Options;
use uct::ib::fake::{Card, Fabric};
use uct::{Arm, Iface, Post};

use crate::node::Node;
use crate::talk::*;

fn card(lid: u16) -> Card {
    Card::infiniband(&format!("fake{lid}"), lid)
}

fn try_plug(fabric: &Fabric, card: Card, settings: &[(&str, &str)]) -> ucs::Result<Node> {
    let mut options = Options::default();
    settings.iter().try_for_each(|(name, value)| options.set(name, value))?;
    try_open(fabric.host(&[card], &options)?.remove(0))
}

fn plug(fabric: &Fabric, card: Card) -> Node {
    try_plug(fabric, card, &[]).unwrap()
}

#[rstest]
fn the_longest_message_of_each_side_crosses_unequal_mtus(#[values(256, 512, 2048)] mtu: usize) {
    let (fabric, mut narrow) = (Fabric::new(), card(2));
    narrow.ports[0].mtu = mtu;
    let (mut wide, mut narrow) = (plug(&fabric, card(1)), plug(&fabric, narrow));
    let (wide_ep, narrow_ep) = link(&mut wide, &mut narrow);
    let (wide_max, narrow_max) = (wide.iface.caps().max_send, narrow.iface.caps().max_send);
    assert!(wide_max > narrow_max && narrow_max > 3500);
    let _ = (send(&mut wide, wide_ep, 1, wide_max), send(&mut narrow, narrow_ep, 2, narrow_max));
    expect(&mut narrow, narrow_ep, 1, wide_max);
    expect(&mut wide, wide_ep, 2, narrow_max);
    assert_eq!(fabric.violations(), [""; 0]);
}

#[test]
fn a_device_with_short_queues_and_no_inline_sends_loses_packets_and_no_message() {
    let fabric = Fabric::new();
    let small = |lid| {
        let mut card = card(lid);
        (card.max_qp_wr, card.max_cqe, card.max_inline) = (40, 80, 0);
        card
    };
    let (mut client, mut server) = (plug(&fabric, small(1)), plug(&fabric, small(2)));
    let (ep, peer) = link(&mut client, &mut server);
    (0..200).for_each(|seed| _ = send(&mut client, ep, seed, 2000));
    (0..200).for_each(|seed| expect(&mut server, peer, seed, 2000));
    assert_eq!(fabric.violations(), [""; 0]);
}

#[test]
fn a_lone_send_is_done_at_once_and_a_burst_shares_a_packet() {
    let fabric = Fabric::new();
    let mut client = try_plug(&fabric, card(1), &[("UD_MIN_ACK_WAIT", "1s")]).unwrap();
    let mut server = plug(&fabric, card(2));
    let (ep, peer) = link(&mut client, &mut server);
    client.round();
    let cost = |node: &Node| {
        let [requests, doorbells, probes, acks] =
            ["work_requests", "doorbells", "probes", "acks"].map(|name| counter(node, name));
        (requests - probes - acks, doorbells)
    };
    let before = cost(&client);
    assert_eq!(send(&mut client, ep, 0, 8), Post::Done);
    assert_eq!(cost(&client).0, before.0 + 1);
    (1..30).for_each(|seed| assert_eq!(send(&mut client, ep, seed, 8), Post::InFlight));
    poll(&mut client, "completions", |node| node.in_flight.is_empty().then_some(()));
    let after = cost(&client);
    // Two of each, unless this thread was off the CPU for so long that the background thread rang.
    assert!(after.0 <= before.0 + 8 && after.1 <= before.1 + 8, "{before:?}, then {after:?}");
    (0..30).for_each(|seed| expect(&mut server, peer, seed, 8));
}

#[test]
fn the_rest_of_a_shared_packet_keeps_its_reader_awake_and_is_dropped_by_a_close() {
    let fabric = Fabric::new();
    let (mut client, mut server) = (plug(&fabric, card(1)), plug(&fabric, card(2)));
    let (ep, peer) = link(&mut client, &mut server);
    (0..30).for_each(|seed| _ = send(&mut client, ep, seed, 8));
    poll(&mut client, "completions", |node| node.in_flight.is_empty().then_some(()));
    wait::until("some messages", || server.step() && server.log(peer).messages.len() == 10);
    assert_eq!(server.iface.arm().unwrap(), Arm::Busy);
    server.close(peer);
    assert!(poll(&mut server, "Ended", |node| node.log(peer).ended.clone()).is_none());
    assert_eq!(server.log(peer).messages.len(), 10);
}

#[test]
fn connections_to_one_port_share_an_address_handle_and_nothing_outlives_its_interface() {
    let fabric = Fabric::new();
    let (mut client, mut first) = (plug(&fabric, card(1)), plug(&fabric, card(2)));
    let (mut second, mut far) = (try_open(first.md.clone()).unwrap(), plug(&fabric, card(3)));
    for _ in 0..5 {
        link(&mut client, &mut first);
        link(&mut client, &mut second);
        link(&mut client, &mut far);
    }
    assert_eq!([&client, &first].map(|node| counter(node, "address_handles")), [2, 1]);
    drop((client, first, second, far));
    assert_eq!((fabric.objects(), fabric.violations()), (0, vec![]));
}

#[test]
fn lost_sends_are_repaired_though_their_sender_polls_no_more() {
    let fabric = Fabric::new();
    let mut client = try_plug(&fabric, card(1), &[("UD_DROP_RATE", "0.3")]).unwrap();
    let mut server = plug(&fabric, card(2));
    let (ep, peer) = link(&mut client, &mut server);
    (0..60).for_each(|seed| _ = send(&mut client, ep, seed, 1000));
    wait::until("a retransmission", || counter(&client, "retransmits") > 0);
    (0..60).for_each(|seed| expect(&mut server, peer, seed, 1000));
    assert!(counter(&client, "dropped_on_purpose") > 0);
}

#[rstest]
fn a_drop_rate_that_is_no_share_is_refused_by_name(#[values("1", "5", "-0.1")] rate: &str) {
    let error = try_plug(&Fabric::new(), card(1), &[("UD_DROP_RATE", rate)]).err().unwrap();
    assert!(
        error.status() == Status::InvalidParam && error.to_string().contains("UCX_UD_DROP_RATE"),
        "{error}"
    );
}

#[test]
fn a_link_that_flaps_loses_nothing_and_one_that_stays_down_is_named() {
    let fabric = Fabric::new();
    let (mut client, mut server) = (plug(&fabric, card(1)), plug(&fabric, card(2)));
    let (ep, peer) = link(&mut client, &mut server);
    fabric.set_port("fake1", 1, false);
    (0..20).for_each(|seed| _ = send(&mut client, ep, seed, 500));
    thread::sleep(TIMEOUT / 15);
    fabric.set_port("fake1", 1, true);
    (0..20).for_each(|seed| expect(&mut server, peer, seed, 500));

    fabric.set_port("fake1", 1, false);
    let (here, there) = (failure(&mut client, ep), failure(&mut server, peer));
    assert_eq!([here.status(), there.status()], [Status::PeerTimeout; 2]);
    let host = ucs::sys::host::name();
    assert!(here.to_string().starts_with(&format!("fake1:1 to {host} (LID 2, queue pair ")), "{here}");
    assert!(here.to_string().ends_with("likely cause: the local port is down"), "{here}");
    assert!(there.to_string().contains("the network drops its packets"), "{there}");

    fabric.set_port("fake1", 1, true);
    let (ep, peer) = link(&mut client, &mut server);
    let _ = send(&mut client, ep, 7, 8);
    expect(&mut server, peer, 7, 8);
}

#[test]
fn a_card_that_fails_ends_its_endpoints_and_refuses_new_ones() {
    let fabric = Fabric::new();
    let (mut client, mut server) = (plug(&fabric, card(1)), plug(&fabric, card(2)));
    let (ep, _) = link(&mut client, &mut server);
    (0..10).for_each(|seed| _ = send(&mut client, ep, seed, 3000));
    fabric.break_card("fake1");
    let error = failure(&mut client, ep);
    assert!(error.status() == Status::Io && error.to_string().starts_with("fake1:1 to "), "{error}");
    assert_eq!(client.connect(&server.iface.address(), b"").unwrap_err().status(), Status::Io);
}
