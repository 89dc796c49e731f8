//! Floods, churn, sleep and exhausted buffers.

use std::time::Duration;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::netns::Namespace;
use rucx_test::{Channel, Child, pattern, usage, wait};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Resource;
use ucp::Transport;
use ucp::raw::{Arm, CloseMode, EndpointId, Posted, Span};

use crate::drive::{is_emulated, sink, source};
use crate::rig::{A, B, Buffer, Node, Rig};
use crate::{KIB, MIB, host, on_each_transport};

/// Messages of 1 KiB. Each has its number for a tag, and a payload that differs from its neighbours'.
struct Flood {
    count: usize,
    bytes: Vec<u8>,
    /// Room for the receives that are posted together. They need no more memory once it is made.
    rooms: Vec<[u8; KIB]>,
    receives: Vec<Posted>,
}

impl Flood {
    const WINDOW: usize = 256;
    const END: u64 = u64::MAX;

    fn new(count: usize) -> Self {
        let (rooms, receives) = (vec![[1; KIB]; Self::WINDOW], Vec::with_capacity(Self::WINDOW));
        Self { count, bytes: pattern::bytes(1, 5 * KIB), rooms, receives }
    }

    fn payload(&self, index: usize) -> &[u8] {
        &self.bytes[index % 4093..][..KIB]
    }

    fn post(&self, node: &mut Node, to: EndpointId) -> Vec<Posted> {
        let send = |index| node.engine.tag_send(to, index as u64, source(Span::of(self.payload(index))), 0);
        (0..self.count).map(send).collect::<Result<_, _>>().unwrap()
    }

    fn receive(&mut self, node: &mut Node) {
        for first in (0..self.count).step_by(Self::WINDOW) {
            let post = |room: &mut [u8; KIB]| node.engine.tag_receive(0, 0, sink(Span::of_mut(room)), 0);
            self.receives.clear();
            self.receives.extend(self.rooms.iter_mut().map(post));
            for (slot, &receive) in self.receives.iter().enumerate() {
                assert_eq!(node.finish(Ok(receive)).tag, (first + slot) as u64);
                assert!(self.rooms[slot] == self.payload(first + slot));
            }
        }
    }
}

#[apply(on_each_transport)]
fn a_flood_waits_at_its_sender_past_the_budget_and_later_messages_still_match(transport: Transport) {
    let (offered, budget) = if is_emulated(transport) { (MIB / 2, MIB / 4) } else { (256 * MIB, 16 * MIB) };
    let flood = Flood::new(offered / KIB);
    let mut child = Child::spawn((transport, flood.count, budget), |(transport, count, budget), parent| {
        let small = [("UNEXPECTED_BUDGET", "256k")];
        let mut node = Node::on(transport, if is_emulated(transport) { &small } else { &[] });
        let (endpoint, mut flood) = (node.meet(parent), Flood::new(count));
        node.expect(0, 8);
        let before = usage::rss();
        parent.send(&());
        node.expect(Flood::END, 8);
        let growth = usage::rss() - before;
        assert_eq!(node.engine.load().messages, count);
        assert!(
            (budget / 2..=budget).contains(&node.engine.endpoint_info(endpoint).unwrap().unexpected_bytes)
        );
        let transport_buffers = if is_emulated(transport) { 8 * MIB } else { 2 * MIB };
        assert!(growth < (budget + 128 * count + transport_buffers).min(64 * MIB), "it grew by {growth}");
        flood.receive(&mut node);
        node.hear::<()>(parent);
    });
    let mut node = Node::on(transport, &[]);
    let endpoint = node.meet(&mut child);
    node.send(endpoint, 0, 8);
    node.hear::<()>(&mut child);
    let sends = flood.post(&mut node, endpoint);
    node.send(endpoint, Flood::END, 8);
    sends.into_iter().for_each(|send| _ = node.finish(Ok(send)));
    child.send(&());
    child.join();
}

#[apply(on_each_transport)]
fn a_flood_loses_nothing_at_a_receiver_that_is_near_its_address_space_limit(transport: Transport) {
    let flood = Flood::new(if is_emulated(transport) { 4 * KIB } else { 32 * KIB });
    let mut child = Child::spawn((transport, flood.count), |(transport, count), parent| {
        // A thread's own arena is address space that is taken already, and would hide the limit.
        // SAFETY: it only sets a parameter.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
        let (mut node, mut flood) = (Node::on(transport, &[]), Flood::new(count));
        node.meet(parent);
        node.expect(0, 8);
        node.completions.reserve(4 * Flood::WINDOW);
        host::limit(Resource::As, host::size("VmSize") + count * KIB / 8 + MIB);
        parent.send(&());
        node.hear::<()>(parent);
        let mut held = 0;
        while held == 0 || held < node.engine.load().messages {
            held = node.engine.load().messages;
            wait::keep(Duration::from_millis(200), || (0..50).for_each(|_| _ = node.turn()));
        }
        flood.receive(&mut node);
        node.hear::<()>(parent);
    });
    let mut node = Node::on(transport, &[]);
    let endpoint = node.meet(&mut child);
    node.send(endpoint, 0, 8);
    node.hear::<()>(&mut child);
    let sends = flood.post(&mut node, endpoint);
    child.send(&());
    sends.into_iter().for_each(|send| _ = node.finish(Ok(send)));
    child.send(&());
    child.join();
}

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

#[apply(on_each_transport)]
fn receives_go_on_while_the_send_buffers_are_exhausted(transport: Transport) {
    let scarce =
        [("UD_TX_MAX_BUFS", "64"), ("RC_TX_CQ_LEN", "32"), ("TCP_SNDBUF", "64k"), ("TCP_RCVBUF", "64k")];
    let ((mut rig, endpoint), mut flood) = (Rig::on(transport, &scarce), Flood::new(2 * KIB));
    let back = rig.connect(B, A);
    let mut deaf = rig.nodes.remove(B);
    let sends = flood.post(rig.node(A), endpoint);
    let mut out = Buffer::pattern(7, 8);
    let answer = deaf.engine.tag_send(back, 7, out.source(), 0);
    rig.node(A).expect(7, 8);

    // Another peer's long message, for which the receiver has to speak too.
    let mut sender = Node::on(transport, &[("RNDV_THRESH", "32k")]);
    let towards = sender.engine.connect(&rig.node(A).address()).unwrap();
    rig.nodes.insert(A, sender);
    rig.deliver(towards, Buffer::pattern(1, MIB).source(), 1, MIB);
    let mut node = rig.nodes.remove(B);
    assert_eq!(node.outcome(*sends.last().unwrap()), None);

    std::thread::scope(|scope| {
        let sender = scope.spawn(|| sends.into_iter().for_each(|send| _ = node.finish(Ok(send))));
        flood.receive(&mut deaf);
        deaf.finish(answer);
        deaf.until("the sender", |_| sender.is_finished());
    });
}
