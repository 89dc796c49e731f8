//! Ports, LIDs, GIDs, partitions and paths, on the fake.

use std::net::Ipv4Addr;

use rstest::rstest;
use rucx_test::assert_says;
use ucs::Status;
use uct::ib::fake::{Card, CardPort, Gid};
use uct::{Distance, Iface, Transport};

use crate::rig::{RcNode, Settings, Strict, TIMEOUT, open, open_with};

fn ip(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, host)
}

fn card(name: &str, mut port: CardPort, change: impl FnOnce(&mut CardPort)) -> Card {
    change(&mut port);
    Card::new(name, vec![port])
}

#[test]
fn infiniband_goes_by_lid_alone_at_the_service_level_asked_for() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[("IB_SL", "5")]);
    assert_eq!(a.iface.reach(&b.iface.address()).unwrap(), Distance::Subnet);
    assert_eq!(a.iface.reach(&a.iface.address()).unwrap(), Distance::Host);
    a.link(&mut b);
    let paths: Vec<_> =
        fabric.paths().iter().map(|path| (path.lid, path.service_level, path.global)).collect();
    assert_eq!(paths, [(2, 5, None), (1, 5, None)]);
}

#[rstest]
#[case::one_port_requires_it(true, &[])]
#[case::one_end_asks_for_it(false, &[("IB_IS_GLOBAL", "y")])]
fn both_ends_send_a_global_route_header_if(#[case] required: bool, #[case] settings: Settings<'_>) {
    let fabric = Strict::default();
    let mut a = fabric.node(Card::infiniband("a", 1), &[]);
    let mut b =
        fabric.node(card("b", CardPort::infiniband(2), |port| port.requires_grh = required), settings);
    a.link(&mut b);
    assert_eq!(Vec::from_iter(fabric.paths().iter().map(|path| path.global)), [Some((0, 0, 255)); 2]);
}

#[rstest]
#[case::version_2_over_ipv4(&[], (3, 106, 255))]
#[case::version_1(&[("IB_ROCE_VERSION", "1")], (2, 0, 255))]
#[case::the_index_given(&[("IB_GID_INDEX", "1")], (1, 106, 255))]
#[case::the_class_and_hops_given(&[("IB_TRAFFIC_CLASS", "8"), ("IB_HOP_LIMIT", "4")], (3, 8, 4))]
fn roce_uses(#[case] settings: Settings<'_>, #[case] index_class_hops: (u8, u8, u8)) {
    let fabric = Strict::default();
    let mut a = fabric.node(Card::roce("a", ip(1)), settings);
    let mut b = fabric.node(Card::roce("b", ip(2)), settings);
    a.link(&mut b);
    assert_eq!(fabric.paths()[0].global, Some(index_class_hops));
}

#[test]
fn a_routable_gid_is_found_behind_holes_and_link_local_ones() {
    let fabric = Strict::default();
    let table = |port: &mut CardPort| {
        let link_local = Gid::RoceV2(Ipv4Addr::new(169, 254, 0, 1).into());
        port.gids = vec![link_local, Gid::Empty, Gid::Empty, Gid::RoceV2("2001:db8::1".parse().unwrap())];
    };
    let domain = fabric.domain(card("a", CardPort::roce(ip(1)), table), &[]);
    assert!(
        domain.attr().details[0].1.contains("RoCE v2, GID 2001:db8::1, GID index 3"),
        "{:?}",
        domain.attr()
    );
}

#[rstest]
#[case::the_first_with_full_membership(&[], 0x8002)]
#[case::the_one_named(&[("IB_PKEY", "0x3")], 0x8003)]
#[case::the_one_named_whatever_its_top_bit(&[("IB_PKEY", "0x8003")], 0x8003)]
fn the_partition_is(#[case] settings: Settings<'_>, #[case] pkey: u16) {
    let fabric = Strict::default();
    let mut a = fabric.node(
        card("a", CardPort::infiniband(1), |port| port.pkeys = vec![0x7fff, 0, 0x8002, 0x8003]),
        settings,
    );
    let mut b = fabric
        .node(card("b", CardPort::infiniband(2), |port| port.pkeys = vec![0x8002, 3, 0x8003]), settings);
    a.link(&mut b);
    assert_eq!(Vec::from_iter(fabric.paths().iter().map(|path| path.pkey)), [pkey; 2]);
}

#[rstest]
#[case::by_a_port(256, &[], 256)]
#[case::by_a_setting(2048, &[("IB_PATH_MTU", "512")], 512)]
fn a_connection_uses_the_smaller_mtu(
    #[case] mtu: usize,
    #[case] settings: Settings<'_>,
    #[case] used: usize,
) {
    let fabric = Strict::default();
    let mut a = fabric.node(Card::infiniband("a", 1), &[]);
    let mut b = fabric.node(card("b", CardPort::infiniband(2), |port| port.mtu = mtu), settings);
    a.connect(&b.iface.address(), &[7; uct::MAX_GREETING]).unwrap();
    b.accept();
    a.link(&mut b);
    assert_eq!(Vec::from_iter(fabric.paths().iter().map(|path| path.mtu)), [used; 4]);
}

#[test]
fn each_active_port_of_each_device_is_a_resource() {
    let fabric = Strict::default();
    let mut down = CardPort::infiniband(9);
    down.active = false;
    let dual = Card::new("dual", vec![CardPort::roce(ip(1)), down.clone(), CardPort::infiniband(1)]);
    let domains =
        fabric.domains(&[dual, Card::new("idle", vec![down]), Card::infiniband("single", 2)], &[]).unwrap();
    let names = domains
        .iter()
        .flat_map(|domain| domain.resources())
        .filter(|resource| resource.transport == Transport::Rc);
    assert_eq!(Vec::from_iter(names.map(|resource| resource.device)), ["dual:1", "dual:3", "single:1"]);
    let (mut a, mut b) = (open_with(domains[0].clone(), 1, TIMEOUT), open(domains[1].clone()));
    a.link(&mut b);
    assert_eq!(Vec::from_iter(fabric.paths().iter().map(|path| path.port)), [3, 1]);
}

#[rstest]
#[case::down(card("a", CardPort::infiniband(1), |port| port.active = false), &[], "a:1 is down")]
#[case::no_gid(card("a", CardPort::roce(ip(1)), |port| port.gids = vec![Gid::Empty]), &[], "give its network interface an IP address")]
#[case::index(Card::roce("a", ip(1)), &[("IB_GID_INDEX", "9")], "no GID at UCX_IB_GID_INDEX=9")]
#[case::version(card("a", CardPort::roce(ip(1)), |port| port.gids.truncate(1)), &[("IB_ROCE_VERSION", "2")], "no RoCE v2 GID")]
#[case::partition(Card::infiniband("a", 1), &[("IB_PKEY", "0x12")], "UCX_IB_PKEY=0x0012")]
#[case::mtu(Card::roce("a", ip(1)), &[("IB_PATH_MTU", "4096")], "MTU of 1024, below UCX_IB_PATH_MTU=4096")]
#[case::service_level(Card::infiniband("a", 1), &[("IB_SL", "16")], "UCX_IB_SL is 16")]
fn a_port_that_cannot_be_used_says_why(
    #[case] card: Card,
    #[case] settings: Settings<'_>,
    #[case] why: &str,
) {
    let error = Strict::default().domains(&[card], settings).err().unwrap();
    assert_eq!(error.status(), Status::NoDevice);
    assert_says(&error, &[why]);
}

#[test]
fn a_host_without_a_card_says_so() {
    assert_says(&Strict::default().domains(&[], &[]).err().unwrap(), &["no InfiniBand or RoCE device"]);
}

#[rstest]
#[case::link(Card::infiniband("a", 1), Card::roce("b", ip(2)), "uses InfiniBand and the peer's uses RoCE v2")]
#[case::version(Card::roce("a", ip(1)), card("b", CardPort::roce(ip(2)), |port| port.gids.truncate(1)), "RoCE v1")]
#[case::family(Card::roce("a", ip(1)), card("b", CardPort::roce(ip(2)), |port| port.gids.truncate(2)), "different IP versions")]
#[case::subnet(Card::infiniband("a", 1), card("b", CardPort::infiniband(2), |port| port.gids = vec![Gid::InfiniBand(1, 2)]), "another InfiniBand subnet")]
#[case::partition(Card::infiniband("a", 1), card("b", CardPort::infiniband(2), |port| port.pkeys = vec![0x8001]), "different partitions")]
#[case::membership(
    card("a", CardPort::infiniband(1), |port| port.pkeys = vec![1]),
    card("b", CardPort::infiniband(2), |port| port.pkeys = vec![1]),
    "limited members"
)]
fn a_peer_that_no_packet_can_reach_is_refused_at_once(
    #[case] ours: Card,
    #[case] theirs: Card,
    #[case] why: &str,
) {
    let fabric = Strict::default();
    let (mut a, address) = (fabric.node(ours, &[]), fabric.node(theirs, &[]).iface.address());
    for error in [a.iface.reach(&address).unwrap_err(), a.connect(&address, b"").unwrap_err()] {
        assert_eq!(error.status(), Status::Unreachable);
        assert_says(&error, &[why]);
    }
}
