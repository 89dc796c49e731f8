//! Taking messages out of one ring, in a way that suits the caches of both sides.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use ucs::mem::cache::{self, LINE};

use super::outlet::Outlet;
use super::ring::{Consumer, FEW_LINES, ONE_LINE, Place, Record};
use super::segment::Ring;
use crate::EpId;

/// The most messages that one ring gives in a round.
pub(super) const BUDGET: u32 = 64;

pub(super) struct Reader {
    pub(super) consumer: Consumer<Ring>,
    pub(super) ep: EpId,
    /// Of the last message.
    last_len: usize,
    /// The position of the first line that has been read and not evicted.
    evicted: u64,
}

impl Reader {
    pub(super) fn new(ep: EpId, consumer: Consumer<Ring>) -> Self {
        Self { consumer, ep, last_len: 0, evicted: 0 }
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
        if (ONE_LINE + 1..=FEW_LINES).contains(&self.last_len) {
            let first = self.consumer.memory.line(self.consumer.offset());
            for line in 1..=(self.last_len - ONE_LINE).div_ceil(LINE) {
                cache::prefetch(first.wrapping_add(line * LINE));
            }
        }
    }

    /// Puts what has been read out of the caches, if the producer would rather not take it back a line at a
    /// time. Long messages are left, since the next ones will be written round the caches.
    pub(super) fn evict(&mut self) {
        let from = std::mem::replace(&mut self.evicted, self.consumer.position());
        if self.last_len < Outlet::LEAST_UNCACHED && self.consumer.memory.evicts().load(Relaxed) != 0 {
            for offset in self.consumer.lines_since(from) {
                // SAFETY: the line is in the ring, and only an interface that found that it can evict does so.
                unsafe { cache::evict(self.consumer.memory.line(offset)) };
            }
        }
    }
}

/// Messages that wait in one endpoint's ring. Those that are not taken are left for the next poll.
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
    pub fn take(mut self) -> &'a [u8] {
        self.pass();
        self.front()
    }

    /// Takes the oldest, and gives those after it if this round has room for more.
    #[inline(always)]
    pub fn rest(mut self) -> Option<Self> {
        self.pass();
        let consumer = &self.reader.consumer;
        match (*self.budget > 0 && !consumer.owes_report()).then(|| consumer.peek())?? {
            Record::Message(front) => Some(Self { front, ..self }),
            Record::Marker(_) | Record::Damaged => None,
        }
    }

    #[inline(always)]
    fn pass(&mut self) {
        *self.budget -= 1;
        self.reader.last_len = self.front.len;
        self.reader.consumer.skip(self.front);
    }
}
