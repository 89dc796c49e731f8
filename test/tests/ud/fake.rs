//! Unequal ports, small devices, links that flap and cards that fail.

use std::thread;
use std::time::Duration;

use rstest::rstest;
use rucx_test::{Node, assert_says, wait};
use ucs::Status;
use ucs::config::Table;
use ucs::mem::Span;
use uct::ib::Options;
use uct::ib::fake::{Card, Fabric};
use uct::{Arm, Ep, Iface, IfaceParams, Local, Post, Transport};

use crate::rig::*;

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
    let _ = (start_send(&mut wide, wide_ep, 1, wide_max), start_send(&mut narrow, narrow_ep, 2, narrow_max));
    narrow.expect(narrow_ep, 1, wide_max);
    wide.expect(wide_ep, 2, narrow_max);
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
    (0..200).for_each(|seed| _ = start_send(&mut client, ep, seed, 2000));
    (0..200).for_each(|seed| server.expect(peer, seed, 2000));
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
            ["work_requests", "doorbells", "probes", "acks"].map(|name| node.counter(name));
        (requests - probes - acks, doorbells)
    };
    let before = cost(&client);
    assert_eq!(start_send(&mut client, ep, 0, 8), Post::Done);
    assert_eq!(cost(&client).0, before.0 + 1);
    (1..30).for_each(|seed| assert_eq!(start_send(&mut client, ep, seed, 8), Post::InFlight));
    client.get("completions", |node| node.in_flight.is_empty().then_some(()));
    let after = cost(&client);
    // Two of each, unless this thread was off the CPU for so long that the background thread rang.
    assert!(after.0 <= before.0 + 8 && after.1 <= before.1 + 8, "{before:?}, then {after:?}");
    (0..30).for_each(|seed| server.expect(peer, seed, 8));
}

#[test]
fn the_rest_of_a_shared_packet_keeps_its_reader_awake_and_is_dropped_by_a_close() {
    let fabric = Fabric::new();
    let (mut client, mut server) = (plug(&fabric, card(1)), plug(&fabric, card(2)));
    let (ep, peer) = link(&mut client, &mut server);
    (0..30).for_each(|seed| _ = start_send(&mut client, ep, seed, 8));
    client.get("completions", |node| node.in_flight.is_empty().then_some(()));
    wait::until("some messages", || server.step() && server.unread(peer) == 10);
    assert_eq!(server.iface.arm().unwrap(), Arm::Busy);
    server.close(peer);
    assert!(server.end(peer).is_none());
    assert_eq!(server.unread(peer), 10);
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
    assert_eq!([&client, &first].map(|node| node.counter("address_handles")), [2, 1]);
    drop((client, first, second, far));
    assert_eq!((fabric.objects(), fabric.violations()), (0, vec![]));
}

#[test]
fn lost_sends_are_repaired_though_their_sender_polls_no_more() {
    let fabric = Fabric::new();
    let mut client = try_plug(&fabric, card(1), &[("UD_DROP_RATE", "0.3")]).unwrap();
    let mut server = plug(&fabric, card(2));
    let (ep, peer) = link(&mut client, &mut server);
    (0..60).for_each(|seed| _ = start_send(&mut client, ep, seed, 1000));
    wait::until("a retransmission", || client.counter("retransmits") > 0);
    (0..60).for_each(|seed| server.expect(peer, seed, 1000));
    assert!(client.counter("dropped_on_purpose") > 0);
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
    (0..20).for_each(|seed| _ = start_send(&mut client, ep, seed, 500));
    thread::sleep(TIMEOUT / 15);
    fabric.set_port("fake1", 1, true);
    (0..20).for_each(|seed| server.expect(peer, seed, 500));

    fabric.set_port("fake1", 1, false);
    let _ = start_send(&mut client, ep, 20, 8);
    let (here, there) = (client.failure(ep), silence(&mut server, peer));
    assert_eq!([here.status(), there.status()], [Status::PeerTimeout; 2]);
    let host = ucs::sys::host::name();
    assert!(here.to_string().starts_with(&format!("fake1:1 to {host} (LID 2, queue pair ")), "{here}");
    assert!(here.to_string().ends_with("likely cause: the local port is down"), "{here}");
    assert!(there.to_string().contains("the network drops its packets"), "{there}");

    fabric.set_port("fake1", 1, true);
    assert_eq!(server.failure(peer).status(), Status::ConnectionReset);
    let (ep, peer) = link(&mut client, &mut server);
    let _ = start_send(&mut client, ep, 7, 8);
    server.expect(peer, 7, 8);
}

#[test]
fn an_owner_in_the_middle_of_a_long_round_still_acknowledges() {
    const COUNT: u64 = 1500;
    let fabric = Fabric::new();
    let (mut client, mut server) = (plug(&fabric, card(1)), plug(&fabric, card(2)));
    let (ep, peer) = link(&mut client, &mut server);
    (0..COUNT).for_each(|seed| _ = start_send(&mut client, ep, seed, 8));
    flush(&mut client, ep);
    assert!(server.step());

    let _ = start_send(&mut client, ep, COUNT, 8);
    let (_, token) = client.try_post(ep, |ep, token| ep.flush(token)).unwrap();
    while !client.results.contains_key(&token) {
        assert!(server.step(), "the round is over, and nothing was acknowledged during it");
        thread::sleep(Duration::from_millis(2));
        client.round();
    }
    assert_eq!(client.results[&token], Ok(0));
    (0..=COUNT).for_each(|seed| server.expect(peer, seed, 8));
}

#[test]
fn one_round_takes_all_that_has_arrived() {
    let fabric = Fabric::new();
    let (mut client, mut server) = (plug(&fabric, card(1)), plug(&fabric, card(2)));
    let (ep, peer) = link(&mut client, &mut server);
    for turn in 1..=5 {
        (0..40).for_each(|seed| _ = start_send(&mut client, ep, seed, 300));
        client.get("completions", |node| node.in_flight.is_empty().then_some(()));
        server.round();
        assert_eq!(server.unread(peer), 40 * turn);
        flush_with(&mut client, ep, || _ = server.round());
    }
}

#[test]
fn a_flush_with_nothing_unacknowledged_is_done_without_a_packet() {
    let fabric = Fabric::new();
    let patient = |lid| try_plug(&fabric, card(lid), &[("UD_TIMEOUT", "1000s")]).unwrap();
    let (mut client, mut server) = (patient(1), patient(2));
    let (ep, _) = link(&mut client, &mut server);
    let _ = start_send(&mut client, ep, 0, 8);
    flush(&mut client, ep);
    client.round();
    let before = client.counter("work_requests");
    assert_eq!(client.try_post(ep, |ep, token| ep.flush(token)).unwrap().0, Post::Done);
    assert_eq!(client.counter("work_requests"), before);
}

#[test]
fn a_send_that_the_card_refuses_ends_its_endpoint_and_no_other() {
    let fabric = Fabric::new();
    let (mut client, mut server) = (plug(&fabric, card(1)), plug(&fabric, card(2)));
    let [(doomed, _), (spared, peer)] = [(); 2].map(|()| link(&mut client, &mut server));
    let unregistered = Local::new(Span::of(&[7; 1000]), Some(0xbad));
    // SAFETY: the bytes are static, and the card checks the key before it reads them.
    let (_, token) =
        client.try_post(doomed, |ep, token| unsafe { ep.send_zcopy(b"", unregistered, token) }).unwrap();
    assert_says(&client.failure(doomed), &["fake1:1 to", "local protection error"]);
    assert_eq!(client.results[&token], Err(Status::InvalidAddress));
    let _ = start_send(&mut client, spared, 1, 1000);
    server.expect(peer, 1, 1000);
}

#[test]
fn stopped_peers_that_hold_every_send_buffer_do_not_stop_a_living_one() {
    let fabric = Fabric::new();
    let mut client =
        try_plug(&fabric, card(1), &[("UD_TX_MAX_BUFS", "32"), ("UD_TIMEOUT", "1000s")]).unwrap();
    let (mut cut_off, mut living) = (plug(&fabric, card(2)), plug(&fabric, card(3)));
    let ((hog, _), (ep, peer)) = (link(&mut client, &mut cut_off), link(&mut client, &mut living));
    fabric.set_port("fake2", 1, false);
    (0..32).for_each(|seed| _ = start_send(&mut client, hog, seed, 1000));
    for seed in 0..100 {
        let _ = start_send(&mut client, ep, seed, 4000);
        living.expect(peer, seed, 4000);
    }
    fabric.set_port("fake2", 1, true);
    assert_eq!(fabric.violations(), [""; 0]);
}

#[test]
fn the_timeout_of_ud_overrides_that_of_all_transports() {
    let (fabric, mut options, mut params) = (Fabric::new(), Options::default(), IfaceParams::default());
    options.set("UD_TIMEOUT", "200ms").unwrap();
    params.peer_timeout = wait::DEADLINE * 60;
    let md = fabric.host(&[card(1)], &options).unwrap().remove(0);
    let resource = md.resources().into_iter().find(|resource| resource.transport == Transport::Ud).unwrap();
    let mut client = Node::new(md.open_iface(&resource, &params).unwrap(), md);
    let address = plug(&fabric, card(2)).iface.address();
    let ep = client.connect(&address, b"").unwrap();
    assert_eq!(client.failure(ep).status(), Status::Unreachable);
}

#[test]
fn fatal_events_on_the_queue_pair_lose_no_message_and_no_endpoint() {
    let fabric = Fabric::new();
    let (mut client, mut server) = (plug(&fabric, card(1)), plug(&fabric, card(2)));
    let (ep, peer) = link(&mut client, &mut server);
    for turn in 0..5 {
        let seeds = || 10 * turn..10 * turn + 10;
        // These hold receive buffers of the client while its queue pair starts again.
        seeds().for_each(|seed| _ = start_send(&mut server, peer, seed, 900));
        flush(&mut server, peer);
        wait::until("a message", || client.step());
        wait::until("a working queue pair", || fabric.break_datagram_queue_pair("fake1"));
        seeds().for_each(|seed| _ = start_send(&mut client, ep, seed, 3000));
        seeds().for_each(|seed| server.expect(peer, seed, 3000));
        seeds().for_each(|seed| client.expect(ep, seed, 900));
    }
    link(&mut server, &mut client);
    assert!(client.counter("restarts") >= 5);
    assert_eq!(fabric.violations(), [""; 0]);
}

#[test]
fn a_queue_pair_that_cannot_start_again_ends_its_endpoints() {
    let fabric = Fabric::new();
    let (mut client, mut server) = (plug(&fabric, card(1)), plug(&fabric, card(2)));
    let (ep, _) = link(&mut client, &mut server);
    fabric.refuse_starts("fake1", true);
    assert!(fabric.break_datagram_queue_pair("fake1"));
    assert_says(&client.failure(ep), &["fake1:1 to", "cannot bind a queue pair to its port"]);
    assert_eq!(client.connect(&server.iface.address(), b"").unwrap_err().status(), Status::Io);
}

#[test]
fn a_card_that_fails_ends_its_endpoints_and_refuses_new_ones() {
    let fabric = Fabric::new();
    let (mut client, mut server) = (plug(&fabric, card(1)), plug(&fabric, card(2)));
    let (ep, _) = link(&mut client, &mut server);
    (0..10).for_each(|seed| _ = start_send(&mut client, ep, seed, 3000));
    fabric.break_card("fake1");
    let error = client.failure(ep);
    assert!(error.status() == Status::Io && error.to_string().starts_with("fake1:1 to "), "{error}");
    assert_eq!(client.connect(&server.iface.address(), b"").unwrap_err().status(), Status::Io);
}
