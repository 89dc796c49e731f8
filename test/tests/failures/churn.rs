//! Endpoints that come and go leave nothing behind.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::netns::Namespace;
use rucx_test::transport::is_emulated;
use rucx_test::{Channel, Child, host, usage};
use ucp::Transport;
use ucp::raw::{CloseMode, Span};

use crate::drive::{sink, source};
use crate::rig::{A, B, Rig};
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
    let body = |transport, parent: &mut Channel| {
        let (mut rig, first) = Rig::on(transport, &[]);
        let descriptors = usage::descriptors();
        let _ = rig.engine(A).close(first, CloseMode::Flush, 0).unwrap();
        let lot = if is_emulated(transport) { 2 } else { 6000 };
        churn(&mut rig, lot);
        let heap = host::heap();
        for _ in 1..10 {
            churn(&mut rig, lot);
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
    (1..10).for_each(|_| child.recv::<()>());
    child.join();
}
