//! Endpoints that come and go leave nothing behind.

use std::thread;
use std::time::Duration;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::netns::Namespace;
use rucx_test::transport::is_emulated;
use rucx_test::{Channel, Child, host, usage};
use rustix::process::Resource;
use ucp::Transport;
use ucp::raw::{CloseMode, Span};

use crate::drive::{sink, source};
use crate::rig::{A, B, Node, Rig};
use crate::{KIB, on_each_transport};

/// Makes `count` endpoints, two at a time, sends on each and closes it.
fn churn(rig: &mut Rig, count: usize) {
    let address = rig.node(B).address();
    for _ in 0..count / 2 {
        let endpoints = [(); 2].map(|()| rig.engine(A).connect(&address).unwrap());
        for endpoint in endpoints {
            rig.transfer(endpoint, source(Span::EMPTY), sink(Span::EMPTY));
            let _ = rig.engine(A).close(endpoint, CloseMode::Flush, 0).unwrap();
        }
        rig.until("all to go", |rig| rig.nodes.iter().all(|node| node.engine.load() == Default::default()));
        rig.nodes.iter_mut().for_each(|node| node.completions.clear());
    }
}

#[apply(on_each_transport)]
fn endpoints_that_are_made_and_closed_cost_no_memory_and_no_descriptors(transport: Transport) {
    /// How many, and how large. Each is short enough for a loaded machine to finish within one wait of the parent's.
    fn lots(transport: Transport) -> (usize, usize) {
        if is_emulated(transport) { (10, 2) } else { (120, 500) }
    }
    let body = |transport, parent: &mut Channel| {
        let (mut rig, first) = Rig::on(transport, &[]);
        let descriptors = usage::descriptors();
        let _ = rig.engine(A).close(first, CloseMode::Flush, 0).unwrap();
        let (lots, lot) = lots(transport);
        let mut heap = 0;
        for done in 1..=lots {
            churn(&mut rig, lot);
            // The first tenth warms up.
            if done == lots / 10 {
                heap = host::heap();
            }
            parent.send(&());
        }
        rig.until("the descriptors to close", |_| usage::descriptors() <= descriptors);
        // Under 3 bytes for each endpoint on the host, where the least that `malloc` gives is 32.
        assert!(host::heap() < heap + 128 * KIB, "it grew by {}", host::heap() - heap);
    };
    let mut child = match transport {
        // The ports that wait out their time after a close are then no other test's.
        Transport::Tcp => Child::spawn_in(&Namespace::new(), transport, body),
        _ => Child::spawn(transport, body),
    };
    (0..lots(transport).0).for_each(|_| child.recv::<()>());
    child.join();
}

/// The client makes progress only while an operation is pending, and may not hold a descriptor for each cycle.
#[rstest]
fn a_client_that_connects_sends_and_closes_in_a_quick_loop_does_not_run_out(
    #[values(Transport::Shm, Transport::Tcp)] transport: Transport,
    #[values(false, true)] server_is_late: bool,
) {
    const DESCRIPTORS: usize = 200;
    const CYCLES: u64 = 2 * DESCRIPTORS as u64;
    Child::spawn((transport, server_is_late), |(transport, is_late), _| {
        host::limit(Resource::Nofile, DESCRIPTORS);
        let mut node = Node::on(transport, &[]);
        let client = Child::spawn((transport, node.address()), |(transport, address), _| {
            let mut node = Node::on(transport, &[]);
            for seed in 0..CYCLES {
                let endpoint = node.engine.connect(&address).unwrap();
                node.send(endpoint, seed, 8);
                let closing = node.engine.close(endpoint, CloseMode::Flush, 0);
                node.finish(closing);
            }
        });
        if is_late {
            thread::sleep(Duration::from_secs(1));
        }
        (0..CYCLES).for_each(|seed| node.expect(seed, 8));
        client.join();
    })
    .join();
}

#[rstest]
fn clients_that_connect_send_and_leave_do_not_grow_their_server(
    #[values(Transport::Shm, Transport::Tcp, Transport::Rc, Transport::Ud)] transport: Transport,
) {
    let body = |transport, _: &mut rucx_test::Channel| {
        let (mut rig, _) = Rig::on(transport, &[]);
        let (address, context) = (rig.node(B).address(), rig.engine(A).context().clone());
        // The guest takes a long time to open an interface, so there each worker is many clients in turn.
        let each = if matches!(transport, Transport::Rc | Transport::Ud) { 100 } else { 1 };
        let mut serve = |clients| {
            for _ in 0..clients / each {
                rig.nodes[A] = Node::new(&context);
                for left in (0..each).rev() {
                    let endpoint = rig.engine(A).connect(&address).unwrap();
                    rig.transfer(endpoint, source(Span::EMPTY), sink(Span::EMPTY));
                    if left == 0 {
                        rig.engine(A).shut_down();
                    } else {
                        let close = rig.engine(A).close(endpoint, CloseMode::Flush, 0);
                        rig.finish(A, close);
                    }
                    rig.until("the client to go", |rig| rig.engine(B).load() == Default::default());
                    rig.nodes.iter_mut().for_each(|node| node.completions.clear());
                }
            }
            host::heap()
        };
        let (before, after) = (serve(700), serve(if each == 1 { 1500 } else { 500 }));
        assert!(after < before + 16 * KIB, "it grew by {}", after - before);
    };
    match transport {
        // The threads free each other's blocks, and what `malloc` caches for a thread counts as in use.
        Transport::Rc | Transport::Ud => Child::spawn_with(
            |it| _ = it.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"),
            transport,
            body,
        )
        .join(),
        _ => Child::spawn_in(&Namespace::new(), transport, body).join(),
    }
}
