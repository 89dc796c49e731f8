//! What particular cards and their providers lack, refuse or report, on the fake.

use std::fs;
use std::net::Ipv4Addr;

use rstest::rstest;
use rucx_test::{Child, assert_says};
use ucs::Status;
use uct::ib::fake::{Card, CardPort};
use uct::{Iface, Transport};

use crate::rig::{RcNode, Strict};

/// An address that a UDP socket can be bound to.
fn ip(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(127, 0, 0, host)
}

#[rstest]
#[case::mlx5(Card::mlx5("a", CardPort::infiniband(1)), &[Transport::Rc, Transport::Ud], true)]
#[case::bnxt_re(Card::bnxt_re("a", ip(1)), &[Transport::Rc, Transport::Ud], false)]
#[case::irdma(Card::irdma("a", ip(1)), &[Transport::Ud], false)]
#[case::qedr(Card::qedr("a", ip(1)), &[Transport::Rc], true)]
#[case::hns(Card::hns("a", ip(1)), &[Transport::Rc], true)]
fn a_card_offers_only_the_transports_and_atomics_that_it_has(
    #[case] card: Card,
    #[case] transports: &[Transport],
    #[case] has_atomics: bool,
) {
    let fabric = Strict::default();
    let domain = fabric.domain(card, &[]);
    assert_eq!(Vec::from_iter(domain.resources().iter().map(|it| it.transport)), transports);
    assert_eq!(domain.attr().has_atomics, has_atomics);
}

#[test]
fn a_send_queue_that_is_too_large_only_with_its_sges_is_shortened_and_never_overrun() {
    let fabric = Strict::default();
    let node = |name, lid| {
        let mut card = Card::mlx5(name, CardPort::infiniband(lid));
        card.max_send_queue_bytes = 48 * 256;
        fabric.node(card, &[("RC_TX_BURST", "inf")])
    };
    let (mut a, mut b) = (node("a", 1), node("b", 2));
    let (ours, theirs) = a.link(&mut b);
    for seed in 0..300 {
        a.send(ours, seed, 8);
        b.expect(theirs, seed, 8);
    }
}

#[test]
fn messages_of_every_short_length_cross_a_card_that_gives_more_inline_bytes_than_were_asked_for() {
    let fabric = Strict::default();
    for (transport, first) in [(Transport::Rc, 1), (Transport::Ud, 3)] {
        let [mut a, mut b] = [first, first + 1].map(|lid| {
            fabric.node_on(transport, Card::mlx5(&format!("card{lid}"), CardPort::infiniband(lid)))
        });
        let (ours, theirs) = a.link(&mut b);
        for len in 0..320 {
            a.send(ours, len as u64, len);
            b.expect(theirs, len as u64, len);
        }
    }
}

#[test]
fn a_card_without_datagrams_meets_one_with_them_once_that_is_told_to_use_udp() {
    let fabric = Strict::default();
    let mut a = fabric.node(Card::qedr("a", ip(1)), &[]);
    let address = fabric.node(Card::roce("b", ip(2)), &[]).iface.address();
    for error in [a.iface.reach(&address).unwrap_err(), a.connect(&address, b"").unwrap_err()] {
        assert_eq!(error.status(), Status::Unreachable);
        assert_says(&error, &["UCX_RC_HANDSHAKE=udp"]);
    }
    let mut c = fabric.node(Card::roce("c", ip(3)), &[("RC_HANDSHAKE", "udp")]);
    a.link(&mut c);
    c.link(&mut a);
}

#[rstest]
#[case::iwarp(1, "is an iWARP device")]
#[case::usnic(3, "usNIC")]
#[case::efa(4, "EFA")]
fn a_device_of_another_kind_says_why_it_is_left_out(#[case] transport: u32, #[case] why: &str) {
    let mut card = Card::infiniband("rdmap0s6", 1);
    card.transport = transport;
    assert_says(&Strict::default().domains(&[card], &[]).err().unwrap(), &["rdmap0s6", why, "use tcp"]);
}

#[rstest]
#[case::ndr(128, "400 Gb/s")]
#[case::xdr(256, "800 Gb/s")]
fn the_speed_of_four_lanes_is(#[case] speed: u32, #[case] shown: &str) {
    let (fabric, mut card) = (Strict::default(), Card::infiniband("a", 1));
    card.ports[0].speed = speed;
    let details = fabric.domain(card, &[]).attr().details.clone();
    assert!(details[0].1.contains(shown), "{details:?}");
}

#[rstest]
#[case::the_sites("Global tclass=160\n", "auto", 160)]
#[case::the_users_before_the_sites("Global tclass=160\n", "8", 8)]
#[case::the_usual_one_if_the_site_has_only_rules("dst_ip=192.0.2.9/32,tclass=40\n", "auto", 106)]
fn the_traffic_class_is(#[case] file: &str, #[case] setting: &str, #[case] class: u8) {
    let (fabric, mut card) = (Strict::default(), Card::roce("a", ip(1)));
    card.folder = format!("{}/class-{}-{class}", env!("CARGO_TARGET_TMPDIR"), std::process::id()).into();
    fs::create_dir_all(card.folder.join("tc/1")).unwrap();
    fs::write(card.folder.join("tc/1/traffic_class"), file).unwrap();
    let mut a = fabric.node(card.clone(), &[("IB_TRAFFIC_CLASS", setting)]);
    fs::remove_dir_all(card.folder).unwrap();
    let mut b = fabric.node(Card::roce("b", ip(2)), &[]);
    a.link(&mut b);
    assert_eq!(fabric.paths()[0].global, Some((3, class, 255)));
}

#[test]
fn a_provider_without_locks_has_one_thread_in_its_queues_though_peers_connect_while_the_owner_polls() {
    Child::spawn((), |(), _| {
        // SAFETY: no other thread of this process reads the environment yet.
        unsafe { std::env::set_var("MLX5_SINGLE_THREADED", "1") };
        let fabric = Strict::default();
        let (mut a, mut b) = fabric.pair(&[]);
        (0..30).for_each(|_| _ = a.link(&mut b));
    })
    .join();
}
