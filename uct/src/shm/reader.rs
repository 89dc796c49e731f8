//! Taking messages out of one ring, in a way that suits the caches of both sides.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use ucs::mem::cache::{self, LINE};

use super::ring::{Consumer, FEW_LINES, ONE_LINE, Place, Record};
use super::ring_memory::Ring;
use super::tactics::{BULK, LEAST_UNCACHED, Tactic};
use crate::{EpId, Event, Messages};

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
    #[inline]
    pub(super) fn run<'a>(&'a mut self, front: Place, budget: &'a mut u32) -> Run<'a> {
        Run { bytes: self.consumer.memory.payload(front.offset, front.len), reader: self, budget, front }
    }

    /// Asks for the lines that a message as long as the last would fill, so that they come with its header
    /// rather than after it.
    #[inline]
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
        if may_evict && tactic == Tactic::Bypass as u64 && (self.last_len as usize) < LEAST_UNCACHED {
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
pub(super) struct Run<'a> {
    reader: &'a mut Reader,
    budget: &'a mut u32,
    front: Place,
    bytes: *const [u8],
}

impl<'a> Run<'a> {
    #[inline]
    fn bytes(&self) -> &'a [u8] {
        // SAFETY: the record is published, and only a later poll gives it back or unmaps it.
        unsafe { &*self.bytes }
    }

    /// Takes the oldest, as an event.
    #[inline]
    pub(super) fn into_event(self) -> Event<'a> {
        let event = Event::Message { ep: self.ep(), data: self.bytes(), rest: 0 };
        let _ = self.consume();
        event
    }
}

impl Messages for Run<'_> {
    #[inline]
    fn ep(&self) -> EpId {
        self.reader.ep
    }

    #[inline]
    fn front(&self) -> &[u8] {
        self.bytes()
    }

    #[inline]
    fn is_first(&self) -> bool {
        *self.budget == BUDGET
    }

    #[inline(always)]
    fn consume(self) -> impl FnOnce() -> Option<Self> {
        *self.budget -= 1;
        self.reader.last_len = self.front.len as u32;
        self.reader.consumer.skip(self.front);
        #[inline(always)]
        move || {
            let consumer = &self.reader.consumer;
            match (*self.budget > 0 && !consumer.owes_report()).then(|| consumer.peek())?? {
                Record::Message(front) => Some(self.reader.run(front, self.budget)),
                Record::Marker(_) | Record::Damaged => None,
            }
        }
    }
}
