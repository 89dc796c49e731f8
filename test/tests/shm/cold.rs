//! Idle rings stop being polled, and still deliver.

use std::time::Duration;

use rstest::rstest;
use rucx_test::{Child, Node, seccomp};
use uct::{Arm, EpId, Iface, Post};

use crate::rig::{ShmNode, open, sleepy};

/// More rounds than any ring stays hot for without traffic.
const LONG_IDLE: usize = 10_000;

fn hot_rings(node: &Node) -> u64 {
    node.counter("rings_heated") - node.counter("rings_cooled")
}

/// A sender with `count` connections to `receiver`, each of which has carried a message and then idled.
fn idle_connections(receiver: &mut Node, count: usize) -> (Node, Vec<(EpId, EpId)>) {
    let mut sender = open();
    let connect = |_| {
        let ends = (sender.connect(&receiver.iface.address(), b"").unwrap(), receiver.accept());
        sender.send(ends.0, 0, 8);
        receiver.expect(ends.1, 0, 8);
        ends
    };
    let ends = (0..count).map(connect).collect();
    (0..LONG_IDLE).for_each(|_| _ = receiver.round());
    // The sender has all that was written to its sockets once it has a message that was announced later.
    let (mut last, ep) = open().join(&sender.iface.address());
    last.send(ep, 0, 8);
    let ep = sender.accept();
    sender.expect(ep, 0, 8);
    (0..count).for_each(|_| _ = sender.round());
    (sender, ends)
}

#[test]
fn many_idle_rings_go_cold_and_are_woken_with_no_system_call() {
    let mut receiver = open();
    let (mut sender, ends) = idle_connections(&mut receiver, 100);
    assert_eq!(hot_rings(&receiver), 0);
    let through_sockets = sender.counter("socket_doorbells");
    for (seed, &(from, to)) in (0..).zip(&ends) {
        sender.send(from, seed, 8);
        receiver.round();
        assert_eq!(receiver.messages.len(), 1);
        receiver.expect(to, seed, 8);
    }
    assert_eq!(
        (sender.counter("socket_doorbells"), sender.counter("page_doorbells")),
        (through_sockets, 100)
    );
}

#[test]
fn a_few_idle_rings_stay_hot() {
    let mut receiver = open();
    let _sender = idle_connections(&mut receiver, 3);
    assert_eq!(hot_rings(&receiver), 3);
}

#[test]
fn a_cold_ring_wakes_a_sleeper() {
    let mut receiver = sleepy();
    let (mut sender, ends) = idle_connections(&mut receiver, 20);
    for (from, to) in ends {
        assert_eq!(receiver.iface.arm().unwrap(), Arm::Armed);
        assert!(!receiver.is_readable(Duration::ZERO));
        sender.send(from, 1, 8);
        assert!(receiver.is_readable(Duration::ZERO));
        receiver.expect(to, 1, 8);
    }
    assert_eq!(sender.counter("page_doorbells"), 20);
}

#[test]
fn a_message_is_found_at_any_stage_of_cooling() {
    let mut receiver = open();
    let (mut sender, ends) = idle_connections(&mut receiver, 10);
    for pause in (4000..5200).step_by(37) {
        sender.send(ends[0].0, pause, 8);
        receiver.round();
        assert_eq!(receiver.messages.len(), 1);
        receiver.expect(ends[0].1, pause, 8);
        (0..pause).for_each(|_| _ = receiver.round());
    }
}

#[rstest]
fn messages_flow_after_a_pause_with_every_socket_call_refused(#[values(1, 20)] connections: usize) {
    Child::spawn(connections, |connections, _| {
        let mut receiver = open();
        let (mut sender, ends) = idle_connections(&mut receiver, connections);
        seccomp::refuse(&[libc::SYS_sendto, libc::SYS_sendmsg, libc::SYS_recvmsg], libc::ENOMEM);
        let through_sockets = sender.counter("socket_doorbells");
        for seed in 0..10_000 {
            assert_eq!(sender.try_send(ends[0].0, seed, 8), Post::Done);
            receiver.round();
            assert_eq!(receiver.messages.len(), 1);
            receiver.expect(ends[0].1, seed, 8);
        }
        assert_eq!(sender.counter("socket_doorbells"), through_sockets);
    })
    .join();
}
