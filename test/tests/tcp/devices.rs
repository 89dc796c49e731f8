//! Which devices, families and ports are used. Each test has network namespaces of its own.

use std::collections::BTreeSet;

use rstest::rstest;
use rucx_test::Node;
use rucx_test::netns::Namespace;
use rucx_test::wait;
use ucs::Status;
use uct::{Distance, Iface};

use crate::rig::{TcpNode, open_on, open_with};

fn open_in(namespace: &Namespace, device: &str, settings: &[(&str, &str)]) -> Node {
    namespace.run(|| open_on(device, wait::DEADLINE, settings)).unwrap()
}

/// The local addresses of the TCP sockets in `state`.
fn sockets(namespace: &Namespace, state: &str) -> BTreeSet<String> {
    let table = namespace.exec("ss", &format!("-Htn state {state}"));
    table.lines().map(|line| line.split_whitespace().nth(2).unwrap().to_string()).collect()
}

fn exchange(here: &Namespace, client: &mut Node, server: &mut Node) {
    let address = server.iface.address();
    let ep = here.run(|| client.establish(&address));
    let _ = client.send_bytes(ep, b"over");
    assert_eq!(server.receive(1), [b"over"]);
}

fn dual_stack() -> [Namespace; 2] {
    let [here, there] = Namespace::linked();
    here.ip("address add fd00::1/64 dev veth0 nodad");
    there.ip("address add fd00::2/64 dev veth0 nodad");
    [here, there]
}

#[test]
fn only_the_selected_device_listens() {
    let [here, there] = dual_stack();
    here.link(&there, "veth1", ["10.2.0.1/24", "10.2.0.2/24"]);
    let _peer = open_in(&here, "veth0", &[("TCP_PORT_RANGE", "7000")]);
    assert_eq!(sockets(&here, "listening"), ["10.1.0.1:7000", "[fd00::1]:7000"].map(String::from).into());
}

#[test]
fn a_device_that_is_down_is_not_offered() {
    let [here, _there] = Namespace::linked();
    here.ip("link set veth0 down");
    let error = here.run(|| open_on("veth0", wait::DEADLINE, &[])).err().unwrap();
    assert_eq!(error.status(), Status::NoDevice);
}

#[rstest]
#[case("inet,inet6", "10.1.0.2:7000")]
#[case("inet6,inet", "[fd00::2]:7000")]
#[case("inet6", "[fd00::2]:7000")]
fn the_clients_preferred_family_is_used(#[case] families: &str, #[case] expected: &str) {
    let [here, there] = dual_stack();
    let mut client = open_in(&here, "veth0", &[("TCP_AF_PRIO", families)]);
    let mut server = open_in(&there, "veth0", &[("TCP_PORT_RANGE", "7000")]);
    assert_eq!(client.iface.reach(&server.iface.address()).unwrap(), Distance::Subnet);
    exchange(&here, &mut client, &mut server);
    assert_eq!(sockets(&there, "established"), [expected.to_string()].into());
}

#[test]
fn the_other_family_is_tried_when_the_first_is_refused() {
    let [here, there] = dual_stack();
    there.exec("nft", "add table ip wall");
    there.exec("nft", "add chain ip wall input { type filter hook input priority 0 ; }");
    there.exec("nft", "add rule ip wall input meta l4proto tcp reject with tcp reset");
    let (mut client, mut server) = (open_in(&here, "veth0", &[]), open_in(&there, "veth0", &[]));
    exchange(&here, &mut client, &mut server);
    assert!(sockets(&there, "established").first().unwrap().starts_with("[fd00::2]"));
}

#[test]
fn loopback_works_over_ipv6_and_only_within_its_namespace() {
    let (here, there, six) = (Namespace::new(), Namespace::new(), [("TCP_AF_PRIO", "inet6")]);
    let (mut client, mut server) = (open_in(&here, "lo", &six), open_in(&here, "lo", &six));
    assert_eq!(client.iface.reach(&server.iface.address()).unwrap(), Distance::Host);
    exchange(&here, &mut client, &mut server);
    for (other, why) in [
        (open_in(&there, "lo", &six), "network namespace"),
        (open_in(&here, "lo", &[("TCP_AF_PRIO", "inet")]), "family"),
    ] {
        let error = client.iface.reach(&other.iface.address()).unwrap_err();
        assert!(error.status() == Status::Unreachable && error.to_string().contains(why), "{error}");
    }
}

#[test]
fn another_subnet_is_doubtful_and_unreachable_until_both_sides_have_a_gateway() {
    let (here, there) = (Namespace::new(), Namespace::new());
    here.link(&there, "veth0", ["10.1.0.1/24", "10.2.0.2/24"]);
    let (mut client, server) = (open_in(&here, "veth0", &[]), open_in(&there, "veth0", &[]));
    assert_eq!(client.iface.reach(&server.iface.address()).unwrap(), Distance::Doubtful);
    let address = server.iface.address();
    here.run(|| client.connect(&address, b"")).unwrap();
    assert_eq!(client.next_failure().status(), Status::Unreachable);

    here.ip("route add default via 10.1.0.254");
    there.ip("route add default via 10.2.0.254");
    let (client, server) = (open_in(&here, "veth0", &[]), open_in(&there, "veth0", &[]));
    assert_eq!(client.iface.reach(&server.iface.address()).unwrap(), Distance::Routed);
}

#[rstest]
fn the_one_subnet_in_common_is_found_among_many_addresses(#[values(2, 31)] others: u8) {
    let (here, there) = (Namespace::new(), Namespace::new());
    here.link(&there, "veth0", ["10.10.0.1/24", "10.20.0.2/24"]);
    for (namespace, host) in [(&here, 1), (&there, 2)] {
        (1..others)
            .for_each(|net| _ = namespace.ip(&format!("address add 10.{host}0.{net}.{host}/24 dev veth0")));
        namespace.ip(&format!("address add 10.1.0.{host}/24 dev veth0"));
    }
    let (mut client, mut server) = (open_in(&here, "veth0", &[]), open_in(&there, "veth0", &[]));
    assert_eq!(client.iface.reach(&server.iface.address()).unwrap(), Distance::Subnet);
    exchange(&here, &mut client, &mut server);
}

/// The peer timeout is longer than the test may take.
#[test]
fn the_other_family_is_tried_soon_when_the_first_leads_nowhere() {
    let [here, there] = dual_stack();
    there.exec("nft", "add table ip wall");
    there.exec("nft", "add chain ip wall input { type filter hook input priority 0 ; policy drop ; }");
    let open = |namespace: &Namespace| namespace.run(|| open_on("veth0", 10 * wait::DEADLINE, &[])).unwrap();
    exchange(&here, &mut open(&here), &mut open(&there));
}

#[test]
fn ports_come_from_the_range_until_it_is_used_up() {
    Namespace::new().run(|| {
        let open = || open_on("lo", wait::DEADLINE, &[("TCP_PORT_RANGE", "7000-7001")]);
        let peers = [open().unwrap(), open().unwrap()];
        assert_eq!(peers.each_ref().map(|peer| peer.sockets()[0].port()), [7000, 7001]);
        let error = open().err().unwrap();
        assert!(error.to_string().contains("UCX_TCP_PORT_RANGE=7000-7001"), "{error}");
    });
}

#[test]
fn small_socket_buffers_hold_little() {
    let small = [("TCP_SNDBUF", "32k"), ("TCP_RCVBUF", "32k")];
    let (mut client, mut server) = (open_with(&small), open_with(&small));
    let ep = client.establish(&server.iface.address());
    let count = client.fill(ep);
    assert!((1..16).contains(&count), "{count}");
    server.drain(count);
}
