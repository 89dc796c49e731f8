//! What connections cost, and what happens when the process runs short. Each test counts in a child.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use rucx_test::node::await_events;
use rucx_test::{Child, assert_says, host, usage, wait};
use rustix::process::Resource;
use ucs::Status;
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
fn an_endpoint_with_no_traffic_costs_no_descriptor_and_under_640_bytes() {
    const COUNT: usize = 2000;
    Child::spawn((), |(), _| {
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
        assert_eq!(usage::descriptors(), descriptors);
        let each = usage::rss().saturating_sub(rss) / (2 * COUNT);
        assert!(each < 640, "{each} bytes each");
    })
    .join();
}

#[test]
fn a_hundred_peers_cost_four_descriptors_and_each_ones_death_wakes_a_sleeper() {
    Child::spawn((), |(), _| {
        let mut node = sleepy();
        // Each child's channel is one.
        let descriptors = usage::descriptors() + 100;
        let mut peers = Vec::from_iter((0..100).map(|_| {
            node.spawn(|address, parent| {
                let _node = open().join(&address);
                parent.recv::<()>();
            })
        }));
        assert!(usage::descriptors() <= descriptors + 4);
        for position in [99, 0, 50] {
            let (mut child, ep) = peers.remove(position);
            child.kill();
            let killed = std::time::Instant::now();
            assert_says(&node.failure(ep), &[&format!("process {} has exited", child.pid())]);
            assert!(killed.elapsed().as_secs() < 5, "it takes a quarter of a second on a quiet machine");
        }
        assert!(node.ended.is_empty());
    })
    .join();
}

#[test]
fn peers_meet_with_no_descriptor_to_spare() {
    let mut child = Child::spawn((), |(), parent| {
        let mut node = sleepy();
        host::limit(Resource::Nofile, 64);
        let _hoard: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
        parent.send(&node.iface.address());
        let ep = node.accept();
        (0..100).for_each(|seed| node.expect(ep, seed, 8));
        let ep = node.connect(&parent.recv::<Vec<u8>>(), b"").unwrap();
        node.send(ep, 2, 8);
    });
    let (mut node, ep) = open().join(&child.recv::<Vec<u8>>());
    (0..100).for_each(|seed| node.send(ep, seed, 8));
    let mut other = open();
    child.send(&other.iface.address());
    let ep = other.accept();
    other.expect(ep, 2, 8);
    child.join();
}

#[test]
fn out_of_address_space_each_side_fails_only_its_new_connection_and_names_the_limit() {
    let (mut known, mut new) = (sleepy(), sleepy());
    let mut child = Child::spawn((known.iface.address(), new.iface.address()), |(known, new), parent| {
        let (mut node, ep) = open().join(&known);
        host::limit(Resource::As, host::size("VmSize") + (1 << 20));
        assert_says(&node.connect(&new, b"").unwrap_err(), &["ulimit -v"]);
        parent.send(&node.iface.address());
        parent.recv::<()>();
        let refused = node.accept();
        node.expect(refused, 1, 8);
        assert_says(&node.failure(refused), &["ulimit -v"]);
        // It has no room for a ring either.
        (0..1000).for_each(|seed| node.send(ep, seed, 1000));
        parent.recv::<()>();
    });
    let ep = new.connect(&child.recv::<Vec<u8>>(), b"").unwrap();
    new.send(ep, 1, 8);
    child.send(&());
    let error = new.failure(ep);
    assert_eq!(error.status(), Status::Rejected);
    assert_says(&error, &["ulimit -v"]);
    let ep = known.accept();
    (0..1000).for_each(|seed| known.expect(ep, seed, 1000));
    child.send(&());
    child.join();
}

#[test]
fn a_connection_waits_while_its_peers_queue_is_full_of_others() {
    let (mut connector, mut acceptor) = (sleepy(), open());
    let mut earlier = 0;
    let waiting = loop {
        let ep = connector.connect(&acceptor.iface.address(), b"").unwrap();
        if !connector.iface.ep(ep).is_connected() {
            break ep;
        }
        connector.close(ep);
        connector.end(ep);
        earlier += 1;
    };
    assert!(earlier > 4000 && connector.iface.deadline().is_some());
    assert_eq!(connector.try_send(waiting, 1, 8), Post::Full);
    acceptor.get("the earlier ones", |node| (node.ended.len() == earlier).then_some(()));
    acceptor.accepted.clear();
    connector.send(waiting, 1, 8);
    let ep = acceptor.accept();
    acceptor.expect(ep, 1, 8);
}

#[test]
fn past_65536_connections_one_is_refused_until_those_of_a_dead_process_have_been_taken_back() {
    const BATCH: usize = 1 << 10;
    let (mut acceptor, mut connector) = (open().iface, open());
    let mut child = Child::spawn(acceptor.address(), |address, parent| {
        let mut iface = open().iface;
        while parent.recv() {
            (0..BATCH).for_each(|_| _ = iface.connect(&address, b"").unwrap());
            parent.send(&());
        }
    });
    let mut accepted = Vec::new();
    while accepted.len() < 1 << 16 {
        child.send(&true);
        child.recv::<()>();
        let all = accepted.len() + BATCH;
        wait::until("the connections", || {
            while let Some(Event::Accepted { ep, .. }) = acceptor.poll() {
                accepted.push(ep);
            }
            accepted.len() == all
        });
    }
    assert_says(&connector.connect(&acceptor.address(), b"").unwrap_err(), &["65536 connections"]);
    // The child never hears of this, and so never lets go.
    accepted.iter().for_each(|&ep| acceptor.ep(ep).close());
    await_events(&mut acceptor, 1 << 16, |event| matches!(event, Event::Ended { .. }));
    child.kill();
    wait::until("a slot", || {
        acceptor.poll().is_none() && connector.connect(&acceptor.address(), b"").is_ok()
    });
}

#[test]
fn an_address_with_the_wrong_secret_leads_nowhere_and_stray_datagrams_do_no_harm() {
    /// An address ends with the socket's name, the secret and one byte of flags.
    const FROM_END: [usize; 2] = [25, 17];
    let seal = uct::seal::Seal { name: "address", magic: *b"sa", version: 2, max_body: 255 };
    let mut node = sleepy();
    let mut body = seal.open(&node.iface.address()).unwrap().to_vec();
    let [name, secret] = FROM_END.map(|from_end| body.len() - from_end);
    body[secret] ^= 1;
    assert_eq!(open().connect(&seal.close(&body).unwrap(), b"").unwrap_err().status(), Status::Unreachable);

    let name = format!(
        "rucx-shm-{}-{:016x}",
        std::process::id(),
        u64::from_le_bytes(*body[name..].first_chunk().unwrap())
    );
    let (stray, to) = (UnixDatagram::unbound().unwrap(), SocketAddr::from_abstract_name(name).unwrap());
    stray.set_nonblocking(true).unwrap();
    assert!((0..).take_while(|_| stray.send_to_addr(b"GET /", &to).is_ok()).count() > 0);
    let (mut peer, ep) = open().join(&node.iface.address());
    peer.send(ep, 1, 8);
    let ep = node.accept();
    node.expect(ep, 1, 8);
    wait::until("quiet", || node.iface.arm().is_ok() && !node.is_readable(Duration::ZERO));
    assert!(node.accepted.is_empty() && node.ended.is_empty());
}

#[test]
fn a_ring_size_outside_the_limits_is_an_error_that_gives_them() {
    let error = uct::shm::Options::default().set("SHM_RING_SIZE", "4k").unwrap_err().to_string();
    assert!(error.contains("SHM_RING_SIZE") && error.contains("from 64K to 1G"), "{error}");
}

#[test]
fn past_256_connections_to_one_process_a_send_waits_until_that_has_accepted() {
    Child::spawn((), |(), _| {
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
