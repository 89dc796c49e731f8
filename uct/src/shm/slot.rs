//! Room for a message in a ring or in the queue, and how one in a ring is laid out to suit both sides' caches.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use ucs::mem::Copier;
use ucs::mem::cache::{self, LINE};

use super::channel::{Channel, kind};
use super::queue::Claim;
use super::ring::{FEW_LINES, ONE_LINE, record_len};
use super::ring_set::RingSet;
use super::tactics::{BULK, LEAST_UNCACHED, Tactic};
use crate::slot::check_commit;
use crate::{EpId, Post, Slot};

/// How far the processor prefetches past what a program reads.
const PREFETCHED: usize = 16 * LINE;
/// How far ahead a stream's lines are claimed: well clear of that.
const FAR_LEAD: usize = 4 * PREFETCHED;
/// A peer that keeps up with a stream takes some of those lines back, so they are claimed again this far ahead.
const NEAR_LEAD: usize = 6 * LINE;
/// More claims than this at once only wait for each other.
const MOST_CLAIMED: usize = 32 * LINE;

/// Its bytes are in memory that the peer can write, and the peer is [trusted](super#trust) not to.
pub(crate) enum ShmSlot<'a> {
    Ring(RingSlot<'a>),
    Queue(QueueSlot<'a>),
}

impl Slot for ShmSlot<'_> {
    #[inline(always)]
    fn bytes(&mut self) -> &mut [u8] {
        let (Self::Ring(RingSlot { bytes, .. }) | Self::Queue(QueueSlot { bytes, .. })) = *self;
        // SAFETY: the bytes have been reserved through the borrowed channel, and the reader stays out until the commit.
        unsafe { &mut *bytes }
    }

    #[inline(always)]
    fn copier(&self) -> Option<Copier> {
        matches!(self, Self::Ring(slot) if slot.bypasses_cache(slot.bytes.len())).then_some(cache::stream)
    }

    #[inline(always)]
    fn polled_len(&self) -> usize {
        ONE_LINE
    }

    #[inline(always)]
    fn commit(mut self, len: usize) -> Post {
        check_commit(len, self.bytes().len());
        match self {
            Self::Ring(slot) => slot.publish(len),
            Self::Queue(slot) => slot.publish(len),
        }
        Post::Done
    }
}

/// It holds a block of the peer's queue until it is committed or dropped.
pub(crate) struct QueueSlot<'a> {
    channel: &'a mut Channel,
    claim: Claim,
    bytes: *mut [u8],
}

impl<'a> QueueSlot<'a> {
    /// The `len` bytes that `channel` has claimed.
    pub(super) fn new(channel: &'a mut Channel, claim: Claim, len: usize) -> Self {
        let bytes = std::ptr::slice_from_raw_parts_mut(channel.payload(claim, len).as_ptr(), len);
        Self { channel, claim, bytes }
    }

    fn publish(self, len: usize) {
        let mut slot = ManuallyDrop::new(self);
        let claim = slot.claim;
        slot.channel.settle(claim, Some((kind::MESSAGE, len)));
    }
}

impl Drop for QueueSlot<'_> {
    /// The slot's address must not leave this, or every slot would be kept in memory and copied about.
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn give_back(channel: &mut Channel, claim: Claim) {
            channel.settle(claim, None);
        }
        give_back(self.channel, self.claim);
    }
}

pub(crate) struct RingSlot<'a> {
    channel: &'a mut Channel,
    rings: &'a RingSet,
    ep: EpId,
    bytes: *mut [u8],
}

impl<'a> RingSlot<'a> {
    /// `len` bytes of `ep`'s ring, if the last refresh left room for them.
    #[inline]
    pub(super) fn new(channel: &'a mut Channel, rings: &'a RingSet, ep: EpId, len: usize) -> Option<Self> {
        let offset = channel.producer.reserve(len)?;
        let bytes = channel.producer.memory.payload(offset, len);
        Some(Self { channel, rings, ep, bytes })
    }

    #[inline]
    fn bypasses_cache(&self, len: usize) -> bool {
        len >= LEAST_UNCACHED && self.channel.tactics.current == Tactic::Bypass
    }

    /// How much to leave unused after a message of several lines.
    ///
    /// The peer's processor prefetches the lines after those that it reads, and they would have to be taken back from
    /// it. That delays request and reply. In a stream they have been written by then, and the prefetch helps.
    #[inline(always)]
    fn gap_after(&mut self, len: usize) -> usize {
        let (consumed, bypasses_cache) = (
            self.rings.position(self.channel.replies_on.unwrap_or(self.ep)) as u32,
            self.bypasses_cache(len),
        );
        let Channel { tactics, producer, consumed_at_last_send, .. } = &mut *self.channel;
        let is_reply = std::mem::replace(consumed_at_last_send, consumed as u16) != consumed as u16
            && !self.rings.is_in_run();
        let replies = tactics.short_replies;
        tactics.short_replies = if is_reply && len <= FEW_LINES { replies.saturating_add(1) } else { 0 };
        let is_spaced = match tactics.current {
            Tactic::Plain => false,
            Tactic::Spaced => len > FEW_LINES || replies > 0,
            Tactic::Bypass | Tactic::LongLaps => len > BULK && !bypasses_cache,
        };
        if is_reply && is_spaced && producer.reserve(len + PREFETCHED).is_some() { PREFETCHED } else { 0 }
    }

    #[inline(always)]
    fn publish(self, len: usize) {
        if len <= ONE_LINE {
            cache::claim::<FAR_LEAD>(self.bytes.cast());
            cache::claim::<NEAR_LEAD>(self.bytes.cast());
            self.channel.publish(len, 0);
        } else {
            self.publish_lines(len);
        }
    }

    /// Publishes a message of several lines, and starts to fetch lines for those to come.
    #[inline(always)]
    fn publish_lines(mut self, len: usize) {
        let gap = self.gap_after(len);
        self.channel.publish(len, gap);
        let next = self.channel.producer.memory.line(self.channel.producer.offset());
        let lines = record_len(len).min(MOST_CLAIMED) / LINE;
        match (gap > 0, len <= FEW_LINES) {
            _ if self.bypasses_cache(len) => {}
            // The peer keeps fetching the lines that the next reply will fill, so a claim on them would not last.
            (true, true) if self.channel.tactics.current == Tactic::Spaced => {}
            (true, _) => claim::<LINE>(next, lines),
            (false, true) => {
                claim::<FAR_LEAD>(next, lines);
                claim::<NEAR_LEAD>(next, lines);
            }
            (false, false) => claim::<FAR_LEAD>(next, lines),
        }
    }
}

/// Starts to fetch `lines` lines for writing, from `LEAD` bytes past `start`.
#[inline]
fn claim<const LEAD: usize>(start: *const u8, lines: usize) {
    (0..lines).for_each(|line| cache::claim::<LEAD>(start.wrapping_add(line * LINE)));
}
