//! Sending through an outlet, on each of the ring's tactics.

use rstest::rstest;
use rucx_test::Node;
use rucx_test::pattern;
use ucs::mem::Span;
use uct::shm::Outlet;
use uct::{Ep, EpId, Iface};

use crate::rig::{MIB, ShmNode, open, open_with};

/// Two interfaces of this thread, and so as near to each other as any can be.
struct Pair {
    sender: Node,
    receiver: Node,
    to: EpId,
    from: EpId,
    outlet: Outlet,
}

impl Pair {
    fn new(settings: &[(&str, &str)]) -> Self {
        let mut receiver = open_with(settings, |_| {});
        let (mut sender, to) = open_with(settings, |_| {}).join(&receiver.iface.address());
        let (from, outlet) = (receiver.accept(), sender.iface.ep(to).outlet().unwrap());
        Self { sender, receiver, to, from, outlet }
    }

    fn try_send(&mut self, message: &[u8], head_len: usize, turn: u32) -> bool {
        let (head, body) = message.split_at(head_len.min(message.len()));
        // SAFETY: the body is a slice, and the interface is this thread's.
        unsafe { self.outlet.send(head.len(), |room| room.copy_from_slice(head), Span::of(body), turn) }
    }

    /// Passes `total` bytes in bursts of messages of up to `longest`, and gives the share that the outlet took.
    fn pass(&mut self, total: usize, longest: usize) -> f64 {
        let (mut random, mut passed, mut counts) = (fastrand::Rng::with_seed(1), 0, [0; 2]);
        while passed < total {
            let burst: Vec<_> = (0..random.usize(1..=3))
                .map(|_| (random.u64(..), random.usize(..=longest) >> random.u32(..10)))
                .collect();
            for &(seed, len) in &burst {
                let taken = self.try_send(&pattern::bytes(seed, len), random.usize(..80), random.u32(..2));
                if !taken {
                    self.sender.send(self.to, seed, len);
                }
                counts[usize::from(taken)] += 1;
                passed += len.max(32);
            }
            burst.into_iter().for_each(|(seed, len)| self.receiver.expect(self.from, seed, len));
        }
        f64::from(counts[1]) / f64::from(counts[0] + counts[1])
    }
}

#[rstest]
fn messages_of_any_shape_arrive_whole_and_in_order_as_laps_grow_and_shrink(
    #[values("y", "n")] bypass: &str,
    #[values("64k", "2m")] ring: &str,
) {
    let mut pair = Pair::new(&[("SHM_BYPASS_CACHE", bypass), ("SHM_RING_SIZE", ring)]);
    for (total, longest) in [(MIB, 100), (12 * MIB, 16 << 10), (5 * MIB, 100), (6 * MIB, 16 << 10)] {
        assert!(pair.pass(total, longest) > 0.9);
    }
}

#[test]
fn only_long_messages_make_a_ring_take_more_memory() {
    let mut pair = Pair::new(&[]);
    pair.pass(2 * MIB, 256);
    assert_eq!(pair.sender.counter("long_rings"), 0);
    let has_grown = (0..200).any(|_| {
        pair.pass(MIB, 16 << 10);
        pair.sender.counter("long_rings") == 1
    });
    assert!(has_grown);
    pair.sender.close(pair.to);
    pair.sender.end(pair.to);
    assert_eq!(pair.sender.counter("long_rings"), 0);
}

#[test]
fn an_outlet_takes_nothing_once_its_endpoint_is_closed_or_its_interface_is_gone() {
    let mut pair = Pair::new(&[]);
    pair.pass(1, 8);
    assert!(pair.try_send(b"open", 1, 0));
    pair.sender.close(pair.to);
    assert!(!pair.try_send(b"closed", 1, 0));

    let mut pair = Pair::new(&[]);
    pair.pass(1, 8);
    pair.sender = open();
    assert!(!pair.try_send(b"gone", 1, 0));
}
