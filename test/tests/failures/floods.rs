//! More messages than a receiver may hold, or a sender has buffers for.

use std::time::Duration;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::transport::is_emulated;
use rucx_test::{Child, host, pattern, usage, wait};
use rustix::process::Resource;
use ucp::Transport;
use ucp::raw::{EndpointId, Posted, Span};

use crate::drive::{sink, source};
use crate::rig::{A, B, Buffer, Node, Rig};
use crate::{KIB, MIB, on_each_transport};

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

    /// Sends it to `child` once that is ready, then runs `posted`, and sees both through.
    fn pour(
        &self,
        transport: Transport,
        mut child: Child,
        posted: impl FnOnce(&mut Node, EndpointId, &mut Child),
    ) {
        let mut node = Node::on(transport, &[]);
        let endpoint = node.meet(&mut child);
        node.send(endpoint, 0, 8);
        node.hear::<()>(&mut child);
        let sends = self.post(&mut node, endpoint);
        posted(&mut node, endpoint, &mut child);
        sends.into_iter().for_each(|send| _ = node.finish(Ok(send)));
        child.send(&());
        child.join();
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
    let child = Child::spawn((transport, flood.count, budget), |(transport, count, budget), parent| {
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
    flood.pour(transport, child, |node, endpoint, _| node.send(endpoint, Flood::END, 8));
}

#[apply(on_each_transport)]
fn a_flood_loses_nothing_at_a_receiver_that_is_near_its_address_space_limit(transport: Transport) {
    let flood = Flood::new(if is_emulated(transport) { 4 * KIB } else { 32 * KIB });
    let child = Child::spawn((transport, flood.count), |(transport, count), parent| {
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
    flood.pour(transport, child, |_, _, child| child.send(&()));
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
