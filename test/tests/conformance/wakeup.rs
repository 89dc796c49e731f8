//! Sleeping on an interface's descriptor.

use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::node::{Node, message};
use rucx_test::{pattern, wait};
use ucs::Status;
use uct::{Arm, Caps, EpId, Iface, Post};

use crate::rig::{Rig, Side};
use crate::subject::*;

fn sleepy(subject: Subject) -> Rig {
    let mut rig = Rig::new(subject);
    rig.params.wakeup = true;
    // Otherwise a liveness timer could make up for a lost wake-up.
    rig.params.peer_timeout = wait::DEADLINE * 10;
    rig
}

/// Polls only as an owner that sleeps would, until `attempt` gives a value.
pub fn sleep_until<T>(node: &mut Node, mut attempt: impl FnMut(&mut Node) -> Option<T>) -> T {
    let end = Instant::now() + wait::DEADLINE;
    loop {
        if let Some(value) = attempt(node) {
            return value;
        }
        assert!(Instant::now() < end, "a wake-up was lost");
        if node.iface.arm().unwrap() == Arm::Armed {
            let until = node.iface.deadline().map_or(end, |deadline| deadline.min(end));
            let woken = node.is_readable(until.saturating_duration_since(Instant::now()));
            assert!(woken || until < end, "a wake-up was lost");
        } else {
            thread::yield_now();
        }
        node.round();
    }
}

fn send(node: &mut Node, ep: EpId, seed: u64, len: usize) {
    while node.try_post(ep, message(seed, len)).unwrap().0 == Post::Full {
        sleep_until(node, |node| (!node.log(ep).blocked).then_some(()));
    }
}

fn expect(node: &mut Node, ep: EpId, seed: u64, len: usize) {
    pattern::check(seed, len, &sleep_until(node, |node| node.take_message(ep)));
}

#[apply(every_transport)]
fn arming_needs_an_interface_opened_for_it(subject: Subject) {
    let (mut rig, node) = Rig::single(subject);
    assert_eq!(rig.nodes[node].iface.arm().unwrap_err().status(), Status::Unsupported);
}

#[apply(every_transport)]
fn an_event_that_waits_makes_arming_busy_or_the_descriptor_readable(subject: Subject) {
    let (mut rig, client, server) = sleepy(subject).paired();
    rig.exchange(client, server);
    let tokens = [0, 1, 2].map(|seed| rig.send(client, seed, 8));
    rig.nodes[server.node].paused = subject != Loopback;
    tokens.into_iter().for_each(|token| _ = rig.finish(client, token).unwrap());
    // One event at a time, so that some of the arming is in the middle of a round.
    let node = &mut rig.nodes[server.node];
    wait::until("three messages", || {
        assert!(node.iface.arm().unwrap() == Arm::Busy || node.is_readable(wait::DEADLINE));
        node.step();
        node.unread(server.ep) == 3
    });
}

#[apply(every_transport)]
fn an_idle_interface_arms_and_stays_quiet_on_the_same_descriptor(subject: Subject) {
    let mut rig = sleepy(subject);
    let [from, to] = rig.open_two();
    let descriptor = |node: &Node| node.iface.fd().map(|fd| fd.as_raw_fd());
    let before: Vec<_> = rig.nodes.iter().map(descriptor).collect();
    let (client, server) = rig.link(from, to);
    rig.exchange(client, server);
    for Side { node, .. } in [client, server] {
        assert_eq!(descriptor(&rig.nodes[node]), before[node]);
        assert_eq!(before[node].is_none(), subject == Loopback);
        rig.get("quiet", |rig| {
            let node = &mut rig.nodes[node];
            let armed = node.iface.arm().unwrap() == Arm::Armed;
            (armed && (subject == Loopback || !node.is_readable(Duration::from_millis(20)))).then_some(())
        });
    }
}

#[apply(between_interfaces)]
fn sleepers_miss_no_accept_message_room_or_end(subject: Subject) {
    const ROUND_TRIPS: u64 = 200;
    const FLOOD: u64 = 1500;
    let mut rig = sleepy(subject);
    rig.open_two();
    let [client, server] = &mut rig.nodes[..] else { unreachable!() };
    let address = server.iface.address();
    thread::scope(|scope| {
        scope.spawn(|| {
            let (ep, _) = sleep_until(server, |node| node.accepted.pop_front());
            for seed in 0..ROUND_TRIPS {
                expect(server, ep, seed, 8);
                send(server, ep, seed, 8);
            }
            thread::sleep(Duration::from_millis(50));
            (0..FLOOD).for_each(|seed| expect(server, ep, seed, Caps::MIN_SEND));
            assert!(sleep_until(server, |node| node.ended.remove(&ep)).is_some());
        });
        thread::sleep(Duration::from_millis(10));
        let ep = client.connect(&address, b"").unwrap();
        for seed in 0..ROUND_TRIPS {
            send(client, ep, seed, 8);
            expect(client, ep, seed, 8);
        }
        (0..FLOOD).for_each(|seed| send(client, ep, seed, Caps::MIN_SEND));
        sleep_until(client, |node| node.in_flight.is_empty().then_some(()));
        client.close(ep);
        assert!(sleep_until(client, |node| node.ended.remove(&ep)).is_none());
    });
}
