//! What connections cost, and what happens when the process runs short. Each test counts in a child.

use std::fs;

use rucx_test::netns::Namespace;
use rucx_test::node::await_events;
use rucx_test::{Child, Node, host, usage, wait};
use rustix::process::Resource;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use ucs::config::Table;
use uct::{AnyIface, Ep, Event, Iface, Post};

use crate::rig::{ShmNode, open, sleepy};

#[test]
fn sixty_thousand_connections_leave_nothing_behind() {
    const AT_ONCE: usize = 100;
    fn churn(connector: &mut AnyIface, acceptor: &mut AnyIface) {
        let address = acceptor.address();
        for _ in 0..AT_ONCE {
            let ep = connector.connect(&address, b"").unwrap();
            connector.ep(ep).close();
        }
        for iface in [connector, acceptor] {
            await_events(iface, AT_ONCE, |event| matches!(event, Event::Ended { .. }));
        }
    }
    let mut child = Child::spawn((), |(), parent| {
        let (mut connector, mut acceptor) = (open().iface, open().iface);
        (0..10).for_each(|_| churn(&mut connector, &mut acceptor));
        let (descriptors, mappings, rss) = (usage::descriptors(), usage::mappings(), usage::rss());
        for _ in 0..60 {
            (0..1000 / AT_ONCE).for_each(|_| churn(&mut connector, &mut acceptor));
            parent.send(&());
        }
        assert_eq!((usage::descriptors(), usage::mappings()), (descriptors, mappings));
        assert!(usage::rss() < rss + 4 * 60_000, "grew from {rss} to {}", usage::rss());
    });
    (0..60).for_each(|_| child.recv::<()>());
    child.join();
}

#[test]
fn an_endpoint_with_no_traffic_costs_one_descriptor_and_under_400_bytes() {
    const COUNT: usize = 2000;
    Child::spawn((), |(), _| {
        host::allow_many_descriptors();
        let (mut connector, mut acceptor) = (open().iface, open().iface);
        let mut connect = |count| {
            for _ in 0..count {
                connector.connect(&acceptor.address(), b"").unwrap();
                await_events(&mut acceptor, 1, |event| matches!(event, Event::Accepted { .. }));
            }
            for _ in 0..1000 {
                while connector.poll().is_some() || acceptor.poll().is_some() {}
            }
        };
        connect(10);
        let (descriptors, rss) = (usage::descriptors(), usage::rss());
        connect(COUNT);
        assert_eq!(usage::descriptors() - descriptors, 2 * COUNT);
        let each = usage::rss().saturating_sub(rss) / (2 * COUNT);
        assert!(each < 400, "{each} bytes each");
    })
    .join();
}

#[test]
fn a_connection_has_no_name_in_any_file_system() {
    let mut node = open();
    let (mut child, ep) = node.spawn(|address, parent| {
        let (mut node, ep) = open().join(&address);
        node.send(ep, 0, 8);
        parent.recv::<()>();
    });
    node.expect(ep, 0, 8);
    let maps = fs::read_to_string(format!("/proc/{}/maps", child.pid())).unwrap();
    let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
    assert!(matches!(shared[..], [only] if only.ends_with("/memfd:rucx-rings (deleted)")), "{shared:?}");
    let sockets = || fs::read_to_string("/proc/net/unix").unwrap();
    let abstract_name = format!("@rucx-shm-{}-", child.pid());
    wait::until("the name to be listed", || sockets().contains(&abstract_name));
    child.kill();
    wait::until("the name to go", || !sockets().contains(&abstract_name));
}

#[test]
fn a_receiver_that_is_out_of_descriptors_loses_nothing() {
    // With none to spare it cannot accept, and with one it cannot receive the shared memory.
    for spare in [0, 1] {
        let mut child = Child::spawn(spare, |spare: usize, parent| {
            let mut node = open();
            host::limit(Resource::Nofile, 64);
            let mut hoard: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
            hoard.truncate(hoard.len() - spare);
            parent.send(&node.iface.address());
            node.get("a retry to be planned", |node| node.iface.deadline());
            assert!(node.accepted.is_empty());
            parent.recv::<()>();
            drop(hoard);
            let ep = node.accept();
            node.expect(ep, 1, 8);
        });
        let (mut node, ep) = open().join(&child.recv::<Vec<u8>>());
        node.send(ep, 1, 8);
        drop(node);
        child.send(&());
        child.join();
    }
}

/// Connects until a connection has to wait, and shows that it comes up once the acceptor has polled.
fn connect_until_one_waits(acceptor: &mut Node) {
    let (mut connector, address) = (open(), acceptor.iface.address());
    let mut earlier = 0;
    let waiting = loop {
        let ep = connector.connect(&address, b"").unwrap();
        if connector.iface.deadline().is_some() {
            break ep;
        }
        connector.close(ep);
        connector.end(ep);
        earlier += 1;
    };
    assert_eq!(connector.try_send(waiting, 1, 8), Post::Full);
    acceptor.get("the earlier ones", |node| (node.ended.len() == earlier).then_some(()));
    acceptor.accepted.clear();
    connector.send(waiting, 1, 8);
    let ep = acceptor.accept();
    acceptor.expect(ep, 1, 8);
}

#[test]
fn a_full_backlog_makes_a_connection_wait() {
    Child::spawn_in(&Namespace::new(), (), |(), _| {
        // The setting belongs to the namespace.
        fs::write("/proc/sys/net/core/somaxconn", "8").unwrap();
        connect_until_one_waits(&mut open());
    })
    .join();
}

#[test]
fn too_many_descriptors_in_flight_make_a_connection_wait() {
    Child::spawn((), |(), _| {
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_RESOURCE);
        set_capabilities(None, sets).unwrap();
        host::limit(Resource::Nofile, 200);
        connect_until_one_waits(&mut open());
    })
    .join();
}

#[test]
fn a_ring_size_outside_the_limits_is_an_error_that_gives_them() {
    let error = uct::shm::Options::default().set("SHM_RING_SIZE", "4k").unwrap_err().to_string();
    assert!(error.contains("SHM_RING_SIZE") && error.contains("from 64K to 1G"), "{error}");
}

#[test]
fn closing_frees_the_descriptor_with_no_poll() {
    Child::spawn((), |(), _| {
        let (mut connector, acceptor) = (open(), open());
        let descriptors = usage::descriptors();
        let ep = connector.connect(&acceptor.iface.address(), b"").unwrap();
        assert_eq!(connector.try_send(ep, 1, 8), Post::Done);
        connector.close(ep);
        assert_eq!(usage::descriptors(), descriptors);
    })
    .join();
}

#[test]
fn past_256_connections_to_one_process_a_send_waits_until_that_has_accepted() {
    Child::spawn((), |(), _| {
        host::allow_many_descriptors();
        let (mut connector, mut acceptor) = (sleepy(), open());
        let eps = [(); 257].map(|()| connector.connect(&acceptor.iface.address(), b"").unwrap());
        assert_eq!([eps[255], eps[256]].map(|ep| connector.try_send(ep, 1, 8)), [Post::Done, Post::Full]);
        acceptor.get("them all", |node| (node.accepted.len() == eps.len()).then_some(()));
        connector.send(eps[256], 2, 8);
        acceptor.expect(acceptor.accepted[255].0, 1, 8);
        acceptor.expect(acceptor.accepted[256].0, 2, 8);
    })
    .join();
}
