//! Which cards an endpoint takes, on the fake of verbs and made-up sysfs trees.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;

use rstest::rstest;
use rucx_test::netns::Namespace;
use rucx_test::sysfs::Sysfs;
use rucx_test::transport;
use ucp::{Context, EndpointId, Transport};
use ucs::sys::topology::Topology;
use uct::Md;
use uct::ib::fake::{Card, CardPort, Fabric, Gid};
use uct::sim::Network;

use crate::healing::{large_message, raise_rail};
use crate::rig::{A, B, Buffer, Node, Rig, config};

type Settings<'a> = &'a [(&'a str, &'a str)];

const FIRST_SOCKET: Range<usize> = 0..16;
const SECOND_SOCKET: Range<usize> = 48..64;
const ANYWHERE: Range<usize> = 0..64;

fn node(domains: &[Arc<dyn Md>], topology: Topology, settings: Settings<'_>) -> Node {
    let builder = Context::builder().config(config(Transport::Rc, settings)).topology(topology);
    Node::new(&builder.domains(domains.to_vec()).build().unwrap())
}

/// Host `a`, whose cards `a0` and up have the LIDs from 10, or `b`, with those from 20. It also has TCP.
struct Host {
    domains: Vec<Arc<dyn Md>>,
    sysfs: Sysfs,
}

impl Host {
    /// Both hosts, with `count` cards each. `cabling` gives the fabric of a host's card.
    fn pair(count: u8, cabling: impl Fn(usize, u8) -> u8) -> [Self; 2] {
        let fabric = Fabric::new();
        [(A, "a", 10), (B, "b", 20)].map(|(host, prefix, lid)| {
            let card = |slot| {
                let mut card = Card::infiniband(&format!("{prefix}{slot}"), lid + u16::from(slot));
                card.ports[0].fabric = cabling(host, slot);
                card
            };
            let mut domains =
                fabric.host(&Vec::from_iter((0..count).map(card)), &Default::default()).unwrap();
            domains.push(transport::domain(&transport::options(Transport::Tcp)).0);
            Self { domains, sysfs: Sysfs::eight_cards_and_gpus(prefix, 0) }
        })
    }

    fn rank(&self, local_rank: usize, cpus: Range<usize>, settings: Settings<'_>) -> Node {
        node(&self.domains, self.sysfs.seen_by(local_rank, cpus), settings)
    }
}

fn connected(nodes: [Node; 2]) -> (Rig, EndpointId) {
    let mut rig = Rig { nodes: nodes.into(), network: Network::new(7) };
    let near = rig.connect(A, B);
    (rig, near)
}

fn route(rig: &mut Rig, near: EndpointId) -> (Transport, String) {
    rig.engine(A).endpoint_info(near).unwrap().route.unwrap()
}

/// The port that `node` would try first for `peer`.
fn first_choice(mut node: Node, peer: &Node) -> String {
    let endpoint = node.engine.connect(&peer.address()).unwrap();
    node.engine.endpoint_info(endpoint).unwrap().route.unwrap().1
}

/// Where the first lane that an endpoint opens leads.
fn first_target(rig: &mut Rig, near: EndpointId) -> String {
    let mut nothing = Buffer::room(0);
    let send = rig.engine(A).tag_send(near, 9, nothing.source(), 0);
    let target = rig.get("a lane", |rig| rig.engine(A).endpoint_info(near).unwrap().peer_address);
    rig.finish(A, send);
    target
}

/// Sends large messages until an endpoint has `count` ports, and gives those once each has carried a part.
fn ports(rig: &mut Rig, near: EndpointId, count: usize) -> BTreeSet<String> {
    raise_rail(rig, near);
    rig.until("the rails", |rig| rig.engine(A).endpoint_info(near).unwrap().rails.len() + 1 >= count);
    large_message(rig, near, 1 << 20, |_| {});
    let rails = rig.engine(A).endpoint_info(near).unwrap().rails;
    assert!(rails.len() + 1 == count && rails.iter().all(|(_, sent)| sent.bytes > 0), "{rails:?}");
    rails.into_iter().map(|(port, _)| port).chain([route(rig, near).1]).collect()
}

fn ports_of_a(slots: Range<usize>) -> BTreeSet<String> {
    slots.map(|slot| format!("a{slot}:1")).collect()
}

#[rstest]
#[case::in_blocks(|rank| if rank < 4 { FIRST_SOCKET } else { SECOND_SOCKET })]
#[case::in_turn(|rank| if rank % 2 == 0 { FIRST_SOCKET } else { SECOND_SOCKET })]
#[case::unbound(|_| ANYWHERE)]
fn eight_ranks_take_eight_cards_and_each_one_on_its_own_socket(#[case] cpus: fn(usize) -> Range<usize>) {
    let [a, b] = Host::pair(8, |_, _| 0);
    let (peer, mut taken) = (b.rank(0, ANYWHERE, &[]), BTreeSet::new());
    for rank in 0..8 {
        let port = first_choice(a.rank(rank, cpus(rank), &[]), &peer);
        let near = match cpus(rank) {
            FIRST_SOCKET => 0..4,
            SECOND_SOCKET => 4..8,
            _ => 0..8,
        };
        assert!(ports_of_a(near).contains(&port), "rank {rank} takes {port}");
        taken.insert(port);
    }
    assert_eq!(taken, ports_of_a(0..8));
}

#[test]
fn a_peer_is_reached_on_the_card_that_it_prefers() {
    let [a, b] = Host::pair(8, |_, _| 0);
    let (mut rig, near) = connected([a.rank(0, FIRST_SOCKET, &[]), b.rank(2, SECOND_SOCKET, &[])]);
    rucx_test::assert_says(&first_target(&mut rig, near), &["LID 26"]);
}

#[rstest]
#[case::those_of_its_socket(4, 4..8)]
#[case::all(8, 0..8)]
fn rails_take_the_nearest_cards(#[case] count: usize, #[case] slots: Range<usize>) {
    let [a, b] = Host::pair(8, |_, _| 0);
    let settings = [("MAX_RNDV_RAILS", &count.to_string()[..])];
    let (mut rig, near) =
        connected([a.rank(1, SECOND_SOCKET, &settings), b.rank(0, FIRST_SOCKET, &settings)]);
    assert_eq!(ports(&mut rig, near, count), ports_of_a(slots));
}

#[test]
fn there_can_be_more_rails_than_routes_are_raced() {
    let [a, b] = Host::pair(10, |_, _| 0);
    let (mut rig, near) = connected([a, b].map(|host| host.rank(0, ANYWHERE, &[("MAX_RNDV_RAILS", "16")])));
    assert_eq!(ports(&mut rig, near, 10), ports_of_a(0..10));
}

#[test]
fn eight_cards_leave_datagrams_to_fall_back_on() {
    let [a, b] = Host::pair(8, |_, _| 0);
    let full = b.rank(0, ANYWHERE, &[("RC_VERBS_MAX_NUM_EPS", "0")]);
    let (mut rig, near) = connected([a.rank(0, ANYWHERE, &[]), full]);
    rig.catch_up(near);
    assert_eq!(route(&mut rig, near).0, Transport::Ud);
}

#[test]
fn eight_silent_cards_leave_tcp_to_fall_back_on_with_no_wait_for_their_timeouts() {
    let hosts = Host::pair(8, |host, _| host as u8);
    let (mut rig, near) = connected(hosts.map(|host| host.rank(0, ANYWHERE, &[("PEER_TIMEOUT", "1000s")])));
    rig.catch_up(near);
    assert_eq!(route(&mut rig, near).0, Transport::Tcp);
}

/// The two ranks prefer cards of different fabrics, and no timeout ends within the test.
#[rstest]
fn separate_fabrics_with_one_prefix_carry_the_messages_and_every_rail(#[values(2, 8)] count: u8) {
    let [a, b] = Host::pair(count, |_, slot| slot);
    let settings = [("MAX_RNDV_RAILS", "8"), ("PEER_TIMEOUT", "1000s")];
    let (mut rig, near) = connected([a.rank(0, ANYWHERE, &settings), b.rank(1, ANYWHERE, &settings)]);
    assert_eq!(ports(&mut rig, near, count.into()), ports_of_a(0..count.into()));
    assert_eq!(route(&mut rig, near).0, Transport::Rc);
}

#[test]
fn a_rail_that_stays_silent_gives_way_to_another_card() {
    let hosts = Host::pair(3, |host, slot| u8::from((host, slot) == (A, 1)));
    let (mut rig, near) = connected(hosts.map(|host| host.rank(0, ANYWHERE, &[("PEER_TIMEOUT", "3s")])));
    assert_eq!(ports(&mut rig, near, 2), ["a0:1".into(), "a2:1".into()].into());
}

/// The second host's ports are plugged in the other way round.
#[rstest]
fn each_port_of_a_roce_card_goes_to_the_peers_port_in_its_subnet(#[values(0, 1)] rank: u8) {
    let (fabric, namespaces) = (Fabric::new(), [Namespace::new(), Namespace::new()]);
    for net in 0..2 {
        let addresses = [format!("10.{net}.0.1/24"), format!("10.{net}.0.2/24")];
        namespaces[A].link(&namespaces[B], &format!("net{net}"), [&addresses[A], &addresses[B]]);
    }
    let sysfs = Sysfs::two_sockets();
    let nodes = [(A, "a", [0, 1]), (B, "b", [1, 0])].map(|(host, name, nets)| {
        sysfs.add_card(name, &format!("pci0000:00/0000:00:01.0/0000:0{name}:00.0"), 0);
        let port = |net| {
            let mut port = CardPort::roce(Ipv4Addr::new(10, net, 0, host as u8 + 1));
            port.fabric = net;
            port
        };
        let cards = [Card::new(name, nets.map(port).into())];
        let domains = namespaces[host].run(|| fabric.host(&cards, &Default::default()).unwrap());
        node(&domains, sysfs.seen_by(rank.into(), FIRST_SOCKET), &[("PEER_TIMEOUT", "1000s")])
    });
    let (mut rig, near) = connected(nodes);
    assert_eq!(route(&mut rig, near), (Transport::Rc, format!("a:{}", rank + 1)));
    rucx_test::assert_says(&first_target(&mut rig, near), &[&format!("GID 10.{rank}.0.2")]);
    assert_eq!(ports(&mut rig, near, 2), ["a:1".into(), "a:2".into()].into());
}

/// Its sysfs shows the host's cards too, which it cannot open, and its GID table an address of another container's.
#[rstest]
fn a_container_takes_its_one_virtual_function_however_far_that_is(#[values(-1, 1)] numa_node: i32) {
    let (fabric, container) = (Fabric::new(), Namespace::new());
    let switch = Namespace::new();
    container.link(&switch, "net0", ["10.5.0.1/24", "10.5.0.254/24"]);
    let sysfs = Sysfs::eight_cards_and_gpus("host", 0);
    sysfs.add_card("vf", "pci0000:70/0000:70:01.0/0000:71:00.2", numa_node);
    let mut card = Card::roce("vf", Ipv4Addr::new(10, 9, 0, 1));
    card.ports[0].gids.extend([Gid::Empty, Gid::RoceV2([10, 5, 0, 1].into())]);
    let ours = container.run(|| fabric.host(&[card], &Default::default()).unwrap());
    let theirs = fabric.host(&[Card::roce("peer", Ipv4Addr::new(10, 5, 0, 2))], &Default::default()).unwrap();
    let (mut rig, near) = connected([ours, theirs].map(|it| node(&it, sysfs.seen_by(3, FIRST_SOCKET), &[])));
    rig.catch_up(near);
    assert_eq!(route(&mut rig, near), (Transport::Rc, "vf:1".into()));
    assert_eq!(fabric.paths()[0].global.map(|(index, ..)| index), Some(5));
}
