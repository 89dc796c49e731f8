//! Workers in two processes that sleep on their descriptors.

use std::time::Duration;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::transport::is_emulated;
use rucx_test::{Channel, Child, pattern, usage, wait};
use rustix::event::{PollFd, PollFlags, poll};
use ucp::Transport;
use ucp::raw::{Arm, Posted};

use crate::on_each_transport;
use crate::rig::{Buffer, Node};

/// Makes progress until there is no more, and sleeps for up to `limit`. Says whether it was woken.
fn doze(node: &mut Node, limit: Duration) -> bool {
    if node.turn() || node.engine.arm().unwrap() == Arm::Busy {
        return true;
    }
    let fd = node.engine.fd().unwrap();
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit.try_into().unwrap())) != Ok(0)
}

fn sleep_for(node: &mut Node, posted: Posted) {
    while node.outcome(posted).is_none() {
        let woken = doze(node, wait::DEADLINE / 2);
        assert!(woken || node.outcome(posted).is_some(), "a wake-up was lost");
    }
    node.finish(Ok(posted));
}

fn sleeper((transport, serves): (Transport, bool), parent: &mut Channel) {
    // Timers that watch the peer would also wake a worker whose wake-up was lost.
    let mut node = Node::on(transport, &[("PEER_TIMEOUT", "1000s")]);
    let endpoint = node.meet(parent);
    for round in 0..if is_emulated(transport) { 100 } else { 20_000 } {
        let len = if round % 100 == 0 { 200_000 } else { 8 };
        for sends in [serves, !serves] {
            let mut buffer = if sends { Buffer::pattern(round, len) } else { Buffer::room(len) };
            let posted = match sends {
                true => node.engine.tag_send(endpoint, round, buffer.source(), 0).unwrap(),
                false => node.engine.tag_receive(round, !0, buffer.sink(), 0),
            };
            sleep_for(&mut node, posted);
            pattern::check(round, len, buffer.bytes());
        }
    }
    let quiet = Duration::from_millis(500);
    wait::until("a sleep that nothing interrupts", || {
        let before = usage::cpu_time();
        !doze(&mut node, quiet) && usage::cpu_time() - before < quiet / 20
    });
    parent.send(&());
    parent.recv::<()>();
}

#[apply(on_each_transport)]
fn workers_that_sleep_lose_no_wake_up_and_use_no_processor_while_idle(transport: Transport) {
    let mut children = [true, false].map(|serves| Child::spawn((transport, serves), sleeper));
    let addresses = children.each_mut().map(|child| child.recv::<Vec<u8>>());
    children.iter_mut().rev().zip(&addresses).for_each(|(child, address)| child.send(address));
    children.iter_mut().for_each(|child| child.recv::<()>());
}
