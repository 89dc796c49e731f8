//! Peers start on the queue, the busy ones are lent rings, and the silent ones give them back.

use std::time::Duration;

use rstest::rstest;
use rucx_test::{Child, Node, pattern, seccomp, wait};
use uct::{Arm, EpId, Iface, Post};

use crate::rig::{ShmNode, open, open_with, sleepy};

/// More messages than it takes to earn a ring.
const BUSY: u64 = 40;

fn rings(node: &Node) -> u64 {
    node.counter("rings_lent") - node.counter("rings_returned")
}

/// A sender, with `count` connections to a receiver.
struct Star {
    sender: Node,
    receiver: Node,
    ends: Vec<(EpId, EpId)>,
}

impl Star {
    fn new(mut receiver: Node, count: usize) -> Self {
        let mut sender = open();
        let connect = |_| (sender.connect(&receiver.iface.address(), b"").unwrap(), receiver.accept());
        Self { ends: (0..count).map(connect).collect(), sender, receiver }
    }

    /// Passes `count` messages on one connection, and says how many of them went through the queue.
    fn pass(&mut self, connection: usize, count: u64) -> u64 {
        let ((from, to), before) = (self.ends[connection], self.receiver.counter("queued_messages"));
        for seed in 0..count {
            self.sender.round();
            self.sender.send(from, seed, 8);
            self.receiver.expect(to, seed, 8);
        }
        self.receiver.counter("queued_messages") - before
    }
}

#[test]
fn peers_that_take_turns_stay_on_the_queue() {
    let mut star = Star::new(open(), 100);
    for turn in 0..5000 {
        assert_eq!(star.pass(turn % 100, 1), 1);
    }
    assert_eq!(star.receiver.counter("rings_lent"), 0);
}

#[test]
fn only_so_many_busy_peers_have_rings_and_those_that_fall_silent_give_them_up() {
    let mut star = Star::new(open_with(&[("SHM_MAX_RINGS", "3")], |_| {}), 5);
    (0..3).for_each(|connection| assert!(star.pass(connection, BUSY) < BUSY));
    assert_eq!(rings(&star.receiver), 3);
    wait::until("a ring to pass to a newly busy peer", || {
        assert!(rings(&star.receiver) <= 3);
        star.pass(4, BUSY) == 0
    });
    wait::until("every ring to be given back", || {
        [&mut star.sender, &mut star.receiver]
            .into_iter()
            .for_each(|node| (0..256).for_each(|_| _ = node.round()));
        rings(&star.receiver) == 0
    });
    assert_eq!(star.pass(0, 1), 1);
}

#[test]
fn with_a_ring_for_everyone_none_is_given_back() {
    let mut star = Star::new(open(), 3);
    (0..3).for_each(|connection| _ = star.pass(connection, BUSY));
    wait::keep(Duration::from_millis(1200), || _ = (star.sender.round(), star.receiver.round()));
    assert_eq!([0, 1, 2].map(|connection| star.pass(connection, 1)), [0; 3]);
}

#[test]
fn order_is_kept_while_a_backlog_spans_the_queue_a_ring_and_the_queue_again() {
    let mut star = Star::new(open_with(&[("SHM_MAX_RINGS", "1")], |_| {}), 2);
    let (from, to) = star.ends[0];
    // The offer is made while earlier messages are still in the queue.
    (0..600).for_each(|seed| assert_eq!(star.sender.try_send(from, seed, 8), Post::Done));
    star.receiver.round();
    (600..900).for_each(|seed| assert_eq!(star.sender.try_send(from, seed, 8), Post::Done));
    (0..900).for_each(|seed| star.receiver.expect(to, seed, 8));
    assert_eq!(star.receiver.counter("queued_messages"), 600);

    // The sender hears of the recall only when it polls, and has filled its ring by then.
    let (mut other, others_ep) = open().join(&star.receiver.iface.address());
    let others_end = star.receiver.accept();
    for _ in 0..4 {
        (0..600).for_each(|seed| other.send(others_ep, seed, 8));
        (0..600).for_each(|seed| star.receiver.expect(others_end, seed, 8));
        std::thread::sleep(Duration::from_millis(110));
    }
    let before = star.receiver.counter("queued_messages");
    (0..500).for_each(|seed| assert_eq!(star.sender.try_send(from, seed, 100), Post::Done));
    star.sender.round();
    (500..510).for_each(|seed| assert_eq!(star.sender.try_send(from, seed, 100), Post::Done));
    (0..510).for_each(|seed| star.receiver.expect(to, seed, 100));
    assert_eq!(star.receiver.counter("queued_messages") - before, 10);
}

#[test]
fn many_processes_keep_their_order_while_they_compete_for_few_rings() {
    const BURSTS: u64 = 12;
    const BURST: u64 = 500;
    fn len(seed: u64) -> usize {
        [8, 100, 3000, 30_000][(seed % 7 % 4) as usize]
    }
    let mut node = open_with(&[("SHM_MAX_RINGS", "2")], |params| params.wakeup = true);
    let mut peers = Vec::from_iter((0..6).map(|_| {
        let (child, ep) = node.spawn(|address, parent| {
            let (mut node, ep) = sleepy().join(&address);
            parent.recv::<()>();
            for burst in 0..BURSTS {
                (burst * BURST..(burst + 1) * BURST).for_each(|seed| node.send(ep, seed, len(seed)));
                wait::keep(Duration::from_millis(fastrand::u64(..250)), || {
                    node.round();
                    std::thread::sleep(Duration::from_millis(5));
                });
            }
        });
        (child, ep, 0)
    }));
    peers.iter_mut().for_each(|(child, ..)| child.send(&()));
    for _ in 0..6 * BURSTS * BURST {
        let (from, data) = node.get("a message", |node| node.messages.pop_front());
        let (.., seed) = peers.iter_mut().find(|(_, ep, _)| *ep == from).unwrap();
        pattern::check(*seed, len(*seed), &data);
        *seed += 1;
    }
    assert!(node.counter("rings_lent") > 2);
    peers.into_iter().for_each(|(child, ..)| child.join());
}

#[test]
fn a_stopped_peer_keeps_its_ring_until_it_dies_though_its_connection_is_closed() {
    let mut node = open();
    let (mut child, ep) = node.spawn(|address, _| {
        let (mut node, ep) = open().join(&address);
        (0..u64::MAX).for_each(|seed| node.send(ep, seed, 8));
    });
    node.get("a move to a ring", |node| {
        (node.messages.len() as u64 > node.counter("queued_messages")).then_some(())
    });
    child.stop();
    node.close(ep);
    node.end(ep);
    wait::keep(Duration::from_millis(50), || _ = node.round());
    assert_eq!(rings(&node), 1);
    child.kill();
    node.get("the ring", |node| (rings(node) == 0).then_some(()));
}

#[rstest]
fn a_sleeper_is_woken_once_through_the_queue_and_through_a_ring(#[values(0, BUSY)] earlier: u64) {
    let mut star = Star::new(sleepy(), 1);
    star.pass(0, earlier);
    let Star { mut sender, mut receiver, ends } = star;
    receiver.until("nothing to do", |node| {
        node.iface.arm().unwrap() == Arm::Armed && !node.is_readable(Duration::ZERO)
    });
    let wakeups = sender.counter("wakeups");
    (0..3).for_each(|seed| sender.send(ends[0].0, seed, 8));
    assert!(receiver.is_readable(Duration::ZERO));
    assert_eq!(sender.counter("wakeups"), wakeups + 1);
    (0..3).for_each(|seed| receiver.expect(ends[0].1, seed, 8));
}

#[rstest]
fn messages_flow_with_every_socket_call_refused(#[values(false, true)] sleeps: bool) {
    Child::spawn(sleeps, |sleeps, _| {
        let mut star = Star::new(open_with(&[], |params| params.wakeup = sleeps), 1);
        seccomp::refuse(&[libc::SYS_sendto, libc::SYS_sendmsg, libc::SYS_recvmsg], libc::ENOMEM);
        for seed in 0..100 {
            if sleeps {
                star.receiver.until("nothing to do", |node| node.iface.arm().unwrap() == Arm::Armed);
            }
            star.sender.send(star.ends[0].0, seed, 8);
            assert!(!sleeps || star.receiver.is_readable(wait::DEADLINE));
            star.receiver.expect(star.ends[0].1, seed, 8);
        }
        assert_eq!(star.sender.counter("wakeups") > 0, sleeps);
    })
    .join();
}
