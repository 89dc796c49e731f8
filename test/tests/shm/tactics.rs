//! Writing into slots that are ready, on each of the ring's tactics.

use rstest::rstest;
use rucx_test::Node;
use rucx_test::pattern;
use ucs::mem::Span;
use uct::{Ep, EpId, Iface, Post, Slot};

use crate::rig::{MIB, ShmNode, open, open_with};

/// Two interfaces of this thread, and so as near to each other as any can be.
struct Pair {
    sender: Node,
    receiver: Node,
    to: EpId,
    from: EpId,
    /// Whether the receiver sends anything.
    answers: bool,
}

impl Pair {
    fn new(settings: &[(&str, &str)]) -> Self {
        let mut receiver = open_with(settings, |_| {});
        let (sender, to) = open_with(settings, |_| {}).join(&receiver.iface.address());
        Self { from: receiver.accept(), sender, receiver, to, answers: true }
    }

    fn try_send(&mut self, message: &[u8], head_len: usize) -> bool {
        let (head, body) = message.split_at(head_len.min(message.len()));
        let Some(mut slot) = self.sender.iface.ep(self.to).reserve_ready(message.len()) else { return false };
        // SAFETY: the body is a slice, and the two parts of the message are as long as the slot.
        unsafe { slot.write(head.len(), |room| room.copy_from_slice(head), Span::of(body)) };
        assert_eq!(slot.commit(message.len()), Post::Done);
        true
    }

    /// How far apart the shortest messages lie, away from a lap's end.
    fn stride(&mut self) -> usize {
        let mut places = Vec::new();
        while places.len() < 8 {
            places.extend(
                self.sender.iface.ep(self.to).reserve_ready(8).map(|mut it| it.bytes().as_ptr().addr()),
            );
            self.sender.send(self.to, 0, 8);
            self.receiver.expect(self.from, 0, 8);
        }
        let mut strides = Vec::from_iter(places.windows(2).map(|pair| pair[0].abs_diff(pair[1])));
        strides.sort();
        strides[strides.len() / 2]
    }

    /// Passes `total` bytes in bursts of messages of up to `longest`, and gives the share whose slots were ready.
    /// About half of the bursts follow a message from the peer, and so count as replies.
    fn pass(&mut self, total: usize, longest: usize) -> f64 {
        let (mut random, mut passed, mut counts) = (fastrand::Rng::with_seed(1), 0, [0; 2]);
        while passed < total {
            let burst: Vec<_> = (0..random.usize(1..=3))
                .map(|_| (random.u64(..), random.usize(..=longest) >> random.u32(..10)))
                .collect();
            if random.bool() && self.answers {
                self.receiver.send(self.from, 0, 8);
                self.sender.expect(self.to, 0, 8);
            }
            for &(seed, len) in &burst {
                let taken = self.try_send(&pattern::bytes(seed, len), random.usize(..80));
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
fn short_messages_arrive_whole_and_in_order_as_they_start_and_stop_sharing_lines() {
    let mut pair = Pair::new(&[]);
    for answers in [false, true, false] {
        pair.answers = answers;
        assert!(pair.pass(MIB, 100) > 0.9);
        assert_eq!(pair.stride(), if answers { 64 } else { 32 });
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
fn no_slot_is_ready_once_its_endpoint_is_closed() {
    let mut pair = Pair::new(&[]);
    pair.pass(2000, 8);
    assert!(pair.try_send(b"open", 1));
    pair.sender.close(pair.to);
    assert!(!pair.try_send(b"closed", 1));
}

#[test]
fn a_permit_works_until_the_peer_revokes_it_and_outlives_its_interface() {
    let Pair { mut sender, mut receiver, to, from, .. } = Pair::new(&[]);
    let mut permit = sender.iface.ep(to).permit().unwrap();
    assert_eq!(permit.access(|| 7), Some(7));
    assert_eq!(permit.access(|| receiver.iface.ep(from).revoke()), Some(false), "an access is under way");
    assert!(receiver.iface.ep(from).revoke());
    assert_eq!(permit.access(|| 7), None);
    drop((sender, receiver));
    assert_eq!(permit.access(|| 7), None);
}

#[test]
fn a_sleeper_that_closes_during_an_access_has_a_deadline_and_ends_after_it() {
    let mut receiver = open_with(&[], |params| params.wakeup = true);
    let (mut sender, to) = open().join(&receiver.iface.address());
    let (from, mut permit) = (receiver.accept(), sender.iface.ep(to).permit().unwrap());
    let during = permit.access(|| {
        receiver.close(from);
        (0..4).for_each(|_| _ = receiver.round());
        (receiver.ended.is_empty(), receiver.iface.deadline().is_some())
    });
    assert_eq!(during, Some((true, true)));
    assert!(receiver.end(from).is_none());
}
