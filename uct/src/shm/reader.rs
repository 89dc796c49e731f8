//! Taking messages out of one ring, in a way that suits the caches of both sides.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use ucs::mem::cache::{self, LINE};

use super::outlet::Outlet;
use super::ring::{Consumer, FEW_LINES, ONE_LINE, Place, Record};
use super::segment::Ring;
use super::tactics::{BULK, Tactic};
use crate::EpId;

/// The most messages that one ring gives in a round.
pub(super) const BUDGET: u32 = 64;

pub(super) struct Reader {
    pub(super) consumer: Consumer<Ring>,
    pub(super) ep: EpId,
    /// Of the last message.
    last_len: u32,
    /// The longest message whose lines are fetched together with its header.
    most_anticipated: u32,
    /// The position of the first line that has been read and not evicted.
    evicted: u64,
}

impl Reader {
    pub(super) fn new(ep: EpId, consumer: Consumer<Ring>) -> Self {
        Self { consumer, ep, last_len: 0, most_anticipated: BULK as u32, evicted: 0 }
    }

    /// The messages from the one at `front`, each of which takes one from `budget`.
    #[inline(always)]
    pub(super) fn burst<'a>(&'a mut self, front: Place, budget: &'a mut u32) -> Burst<'a> {
        Burst { reader: self, budget, front }
    }

    /// Asks for the lines that a message as long as the last would fill, so that they come with its header
    /// rather than after it.
    #[inline(always)]
    pub(super) fn anticipate(&self) {
        if (ONE_LINE as u32 + 1..=self.most_anticipated).contains(&self.last_len) {
            let first = self.consumer.memory.line(self.consumer.offset());
            for line in 1..=(self.last_len as usize - ONE_LINE).div_ceil(LINE) {
                cache::prefetch(first.wrapping_add(line * LINE));
            }
        }
    }

    /// Does the reader's part in the producer's tactic, before a report. Only with `may_evict` does that include
    /// putting what has been read out of the caches. Long messages are left, since the next will be written round them.
    pub(super) fn cooperate(&mut self, may_evict: bool) {
        let (tactic, position) = (self.consumer.memory.tactic().load(Relaxed), self.consumer.position());
        self.most_anticipated = if tactic == Tactic::Spaced as u64 { FEW_LINES } else { BULK } as u32;
        let from = std::mem::replace(&mut self.evicted, position);
        if may_evict && tactic == Tactic::Bypass as u64 && (self.last_len as usize) < Outlet::LEAST_UNCACHED {
            for offset in self.consumer.lines_since(from) {
                // SAFETY: the line is in the ring, and only an interface that found that it can evict does so.
                unsafe { cache::evict(self.consumer.memory.line(offset)) };
            }
        }
    }
}

/// Messages that wait in one endpoint's ring. Those that are not taken are left for the next poll.
///
/// Their bytes are in memory that the peer can write, and it is [trusted](super#trust) not to.
pub struct Burst<'a> {
    reader: &'a mut Reader,
    budget: &'a mut u32,
    front: Place,
}

impl<'a> Burst<'a> {
    /// Where they came from.
    #[inline(always)]
    pub fn ep(&self) -> EpId {
        self.reader.ep
    }

    /// The oldest of them.
    #[inline(always)]
    pub fn front(&self) -> &'a [u8] {
        // SAFETY: the record is published, and only a later poll gives it back or unmaps it.
        unsafe { &*self.reader.consumer.memory.payload(self.front.offset, self.front.len) }
    }

    /// Whether the oldest is the first that this ring gives in this round. If so, it has most likely come alone,
    /// and looking for another would cost a trip to the producer's cache.
    #[inline(always)]
    pub fn is_fresh(&self) -> bool {
        *self.budget == BUDGET
    }

    /// Takes the oldest.
    #[inline(always)]
    pub fn take(self) -> &'a [u8] {
        self.pass().0.front()
    }

    /// Takes the oldest, once it has been read in place.
    #[inline(always)]
    pub fn pass(self) -> Passed<'a> {
        *self.budget -= 1;
        self.reader.last_len = self.front.len as u32;
        self.reader.consumer.skip(self.front);
        Passed(self)
    }
}

/// A burst whose oldest message has been taken.
pub struct Passed<'a>(Burst<'a>);

impl<'a> Passed<'a> {
    /// The messages after that one, if there are any and this round has room for more.
    #[inline(always)]
    pub fn rest(self) -> Option<Burst<'a>> {
        let consumer = &self.0.reader.consumer;
        match (*self.0.budget > 0 && !consumer.owes_report()).then(|| consumer.peek())?? {
            Record::Message(front) => Some(Burst { front, ..self.0 }),
            Record::Marker(_) | Record::Damaged => None,
        }
    }
}
