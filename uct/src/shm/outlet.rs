//! Sending on a connection without going through its interface.
//!
//! The interface and an outlet share the connection's [`Channel`], and take turns at it.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use ucs::mem::cache::{self, LINE};
use ucs::mem::{Copier, Span, copy};

use super::channel::Channel;
use super::ring::{FEW_LINES, ONE_LINE, record_len};
use super::tactics::{BULK, Tactic};

/// How far the processor fetches on past what a program reads.
const RUN_ON: usize = 16 * LINE;
/// How far ahead a stream's lines are claimed: well clear of that.
const LEAD: usize = 4 * RUN_ON;
/// A peer that keeps up with a stream takes some of those lines back, so they are claimed again this far ahead.
const LAST_CALL: usize = 6 * LINE;
/// More claims than this at once only wait for each other.
const MOST_CLAIMED: usize = 32 * LINE;

struct Shared(UnsafeCell<Channel>);

// SAFETY: the interface reaches the channel as if it owned it, and `Outlet::send` promises to keep out of its way.
unsafe impl Sync for Shared {}

/// The interface's hold on a channel.
pub(super) struct Holding(Arc<Shared>);

impl Holding {
    pub(super) fn new(channel: Channel) -> Self {
        Self(Arc::new(Shared(channel.into())))
    }

    pub(super) fn outlet(&self) -> Outlet {
        Outlet(self.0.clone())
    }
}

impl Deref for Holding {
    type Target = Channel;

    #[inline(always)]
    fn deref(&self) -> &Channel {
        // SAFETY: the loan ends within a call on the interface, during which no outlet sends.
        unsafe { &*self.0.0.get() }
    }
}

impl DerefMut for Holding {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Channel {
        // SAFETY: as above, and a channel has one holding.
        unsafe { &mut *self.0.0.get() }
    }
}

/// A short cut into the ring of one endpoint, from [`Ep::outlet`](crate::Ep::outlet).
///
/// It takes nothing once the endpoint is closed or has ended, but keeps the rings' memory until it is dropped.
/// The peer is [trusted](super#trust).
pub struct Outlet(Arc<Shared>);

impl Outlet {
    pub(super) const LEAST_UNCACHED: usize = 6 << 10;

    #[inline(always)]
    pub(super) fn channel(&self) -> *mut Channel {
        self.0.0.get()
    }

    /// What writes a send of `len` bytes on this endpoint faster than a plain copy does just now, if anything.
    ///
    /// # Safety
    /// As for [`send`](Self::send), but for the body.
    #[inline(always)]
    pub unsafe fn copier(&self, len: usize) -> Option<Copier> {
        // SAFETY: the caller's promise.
        unsafe { &*self.0.0.get() }.copier(len)
    }

    /// Stands for a [`send`](crate::Ep::send) that answers `Done`, if the ring is known to have room. Otherwise it
    /// does nothing, and returns false. The message is `head_len` bytes that `write_head` fills, and then `body`.
    /// `turn` is any number that changes when the peer has sent something.
    ///
    /// # Safety
    /// `body` is readable. No call on the interface, or on another of the endpoint's outlets, overlaps this one,
    /// though an event may be held.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        head_len: usize,
        write_head: impl FnOnce(&mut [u8]),
        body: Span,
        turn: u32,
    ) -> bool {
        // SAFETY: the caller's promise.
        let channel = unsafe { &mut *self.0.0.get() };
        let len = head_len.saturating_add(body.len());
        let gap = if len > ONE_LINE { channel.gap_after(len, turn) } else { 0 };
        let Some(offset) = channel.producer.reserve(len.saturating_add(gap)) else { return false };
        let out = channel.producer.memory.payload(offset, len).cast::<u8>();
        // The peer is polling the first line, and would take it back while the others were written.
        let early = if len > ONE_LINE { ONE_LINE.saturating_sub(head_len) } else { body.len() };
        // SAFETY: `reserve` gave us these bytes, and the consumer stays out until `publish`.
        unsafe {
            let (from, to) = (body.as_ptr().wrapping_add(early), out.add(head_len + early));
            if let Some(copier) = channel.copier(len) {
                copier(from, to, body.len() - early);
            } else if len > ONE_LINE {
                copy(from, to, body.len() - early);
            }
            write_head(std::slice::from_raw_parts_mut(out, head_len));
            copy(body.as_ptr(), out.add(head_len), early);
        }
        channel.publish_and_claim(len, gap);
        true
    }
}

impl Channel {
    #[inline(always)]
    fn copier(&self, len: usize) -> Option<Copier> {
        self.bypasses_cache(len).then_some(cache::stream)
    }

    #[inline(always)]
    fn bypasses_cache(&self, len: usize) -> bool {
        len >= Outlet::LEAST_UNCACHED && self.tactics.current == Tactic::Bypass
    }

    /// What to leave unused after a message of several lines.
    ///
    /// The peer's processor fetches the lines that follow those it reads, and they would have to be taken back from
    /// it. That delays a conversation. In a stream they have been written by then, and the fetching helps.
    #[inline(always)]
    fn gap_after(&mut self, len: usize, turn: u32) -> usize {
        let is_conversation = std::mem::replace(&mut self.turn, turn) != turn;
        let remarks = self.tactics.remarks;
        self.tactics.remarks =
            if is_conversation && len <= FEW_LINES { remarks.saturating_add(1) } else { 0 };
        let is_spaced = match self.tactics.current {
            Tactic::Plain => false,
            Tactic::Spaced => len > FEW_LINES || remarks > 0,
            Tactic::Bypass | Tactic::LongLaps => len > BULK && !self.bypasses_cache(len),
        };
        if is_conversation && is_spaced { RUN_ON } else { 0 }
    }

    /// Publishes a message, and starts to fetch lines for those to come.
    #[inline(always)]
    fn publish_and_claim(&mut self, len: usize, gap: usize) {
        let passed = self.producer.memory.line(self.producer.offset());
        if len <= ONE_LINE {
            cache::claim(passed.wrapping_add(LEAD));
            cache::claim(passed.wrapping_add(LAST_CALL));
            return self.publish(len, 0);
        }
        self.publish(len, gap);
        let next = self.producer.memory.line(self.producer.offset());
        let claim = |lead: usize| {
            let offsets = (0..record_len(len).min(MOST_CLAIMED)).step_by(LINE);
            offsets.for_each(|offset| cache::claim(next.wrapping_add(lead + offset)));
        };
        match (gap > 0, len <= FEW_LINES) {
            _ if self.bypasses_cache(len) => {}
            // The peer keeps fetching the lines that the next remark will fill, so a claim on them would not last.
            (true, true) if self.tactics.current == Tactic::Spaced => {}
            (true, _) => claim(LINE),
            (false, true) => [LEAD, LAST_CALL].into_iter().for_each(claim),
            (false, false) => claim(LEAD),
        }
    }
}
