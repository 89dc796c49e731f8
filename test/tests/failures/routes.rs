//! Hosts with many devices, and with devices that lead nowhere.

use std::time::Instant;

use rstest::rstest;
use rucx_test::Child;
use rucx_test::netns::Namespace;
use ucp::Transport;

use crate::rig::Node;

/// Its timeout is longer than a test may take, so a route that is given all of it fails the test.
fn patient(heals: bool) -> Node {
    Node::on(
        Transport::Tcp,
        &[("HEAL", if heals { "y" } else { "n" }), ("NET_DEVICES", "all"), ("PEER_TIMEOUT", "1000s")],
    )
}

/// Has a worker in one namespace talk to one in the other, and gives the device that it does so through.
fn device_between(here: &Namespace, there: &Namespace, heals: bool) -> String {
    let mut server = Child::spawn_in(there, heals, |heals, parent| {
        let mut node = patient(heals);
        parent.send(&node.address());
        node.echo(parent);
    });
    let mut client = Child::spawn_in(here, (server.recv::<Vec<u8>>(), heals), |(address, heals), parent| {
        let mut node = patient(heals);
        let endpoint = node.engine.connect(&address).unwrap();
        let start = Instant::now();
        node.converse(endpoint);
        assert!(start.elapsed().as_secs() < 8, "it takes half a second on a quiet machine");
        if heals {
            for _ in 0..2 {
                node.engine.break_lanes(endpoint);
                node.converse(endpoint);
            }
        }
        assert_eq!(node.failures.len(), 0);
        parent.send(&node.route(endpoint).1);
    });
    let device = client.recv();
    client.join();
    server.send(&());
    server.join();
    device
}

/// Adds devices that are up and have nobody behind them. Host `n` has the address `n` on each, in the same subnets.
fn add_dead_ends(namespace: &Namespace, host: usize, count: usize) {
    for number in 0..count {
        namespace.ip(&format!("link add dead{number} up type veth peer name end{number}"));
        namespace.ip(&format!("link set end{number} up"));
        namespace.ip(&format!("address add 172.16.{number}.{host}/24 dev dead{number}"));
    }
    // They are never answered, rather than found to be missing after a few seconds.
    for number in 0..count.min(8) {
        namespace.ip(&format!(
            "neighbour add 172.16.{number}.{} lladdr 02:00:00:00:00:01 dev dead{number}",
            3 - host
        ));
    }
}

#[rstest]
fn bridges_that_look_like_shared_subnets_do_not_keep_a_routed_peer_waiting(
    #[values(1, 70)] count: usize,
    #[values(false, true)] heals: bool,
) {
    let (hosts, router) = ([Namespace::new(), Namespace::new()], Namespace::new());
    router.exec("sysctl", "-qw net.ipv4.ip_forward=1");
    for (host, namespace) in (1..).zip(&hosts) {
        add_dead_ends(namespace, host, count);
        let device = format!("eth{host}");
        namespace.link(&router, &device, [&format!("10.{host}.0.1/24"), &format!("10.{host}.0.254/24")]);
        namespace.ip(&format!("route add default via 10.{host}.0.254"));
    }
    assert_eq!(device_between(&hosts[0], &hosts[1], heals), "eth1");
}

#[test]
fn the_last_of_fifty_devices_is_found_if_only_it_shares_a_subnet_with_the_peer() {
    let (here, there) = (Namespace::new(), Namespace::new());
    add_dead_ends(&there, 2, 50);
    here.link(&there, "last", ["10.1.0.1/24", "10.1.0.2/24"]);
    assert_eq!([device_between(&here, &there, false), device_between(&there, &here, false)], ["last"; 2]);
}

/// The client's address on each of two networks is `.1`, and the server's `.2`.
#[rstest]
fn an_endpoint_can_be_kept_to_the_network_of_its_listener(
    #[values((true, true), (true, false), (false, true))] keeps: (bool, bool),
    #[values(1, 2)] network: u8,
) {
    fn node(keeps: bool) -> Node {
        Node::on(
            Transport::Tcp,
            &[("NET_DEVICES", "all"), ("CM_USE_ALL_DEVICES", if keeps { "n" } else { "y" })],
        )
    }
    let (here, there) = (Namespace::new(), Namespace::new());
    for n in [1, 2] {
        here.link(&there, &format!("net{n}"), [&format!("10.{n}.0.1/24"), &format!("10.{n}.0.2/24")]);
    }
    let mut server = Child::spawn_in(&there, keeps.1, |keeps, parent| {
        let mut node = node(keeps);
        node.engine.listen("0.0.0.0:7000".parse().unwrap()).unwrap();
        parent.send(&());
        let request = node.get("the request", |node| node.requests.pop_front());
        node.engine.accept(request).unwrap();
        node.echo(parent);
    });
    server.recv::<()>();
    let mut client = Child::spawn_in(&here, (keeps.0, network), |(keeps, network), parent| {
        let mut node = node(keeps);
        let endpoint = node.engine.connect_socket(([10, network, 0, 2], 7000).into(), None, 0).unwrap();
        (0..3).for_each(|_| node.converse(endpoint));
        assert_eq!(node.engine.endpoint_info(endpoint).unwrap().rails.len(), 0);
        parent.send(&node.route(endpoint).1);
    });
    assert_eq!(client.recv::<String>(), format!("net{network}"));
    client.join();
    server.send(&());
    server.join();
}
