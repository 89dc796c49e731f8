//! The sending half of a connection.
//!
//! It has an outbox only while bytes wait. After a write error it fails its posts and takes no more,
//! but leaves the end of the connection to the receiving half, so that what has arrived is still delivered.
//!
//! A send with no token counts as complete once it is taken, so if it has to wait, it is mirrored for an exit.
#![allow(unsafe_code)]

use std::mem;
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::Shutdown;
use ucs::Status;

use super::flushes::Flushes;
use super::pace::Pace;
use super::{Outbox, Wire};
use crate::common::Notice;
use crate::tcp::desk::Desk;
use crate::{Local, Post, Token};

/// With so many bytes waiting, a write's fixed cost no longer matters.
const WORTH_A_WRITE: usize = 256 << 10;

#[derive(Default)]
pub(in crate::tcp) struct Sender {
    outbox: Option<Box<Outbox>>,
    /// It is there exactly while the connection is in `Desk::flushing`.
    flushes: Option<Box<Flushes>>,
    pace: Pace,
    /// Why a write failed.
    broken: Option<Errno>,
    /// The socket took less than it was offered.
    is_blocked: bool,
    /// The connection is in `Desk::held`.
    is_listed: bool,
    owes_writable: bool,
    /// Bytes have been written that the peer's kernel is not known to have.
    is_in_doubt: bool,
}

impl Sender {
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    fn is_settled(&self) -> bool {
        self.outbox.is_none() && self.broken.is_none()
    }

    /// Whether it works, and the peer's kernel has all that was posted.
    pub fn is_delivered(&mut self, wire: &Wire) -> bool {
        let is_idle = self.is_settled() && self.flushes.as_ref().is_none_or(|flushes| flushes.is_empty());
        self.is_in_doubt = self.is_in_doubt && !(is_idle && wire.link.undelivered().is_none());
        is_idle && !self.is_in_doubt
    }

    pub fn broken(&self) -> Option<Errno> {
        self.broken
    }

    /// Makes room for a copied message of `len` bytes. If it cannot, `Writable` or `Ended` follows.
    #[inline]
    pub fn reserve(&mut self, wire: &Wire, desk: &mut Desk, len: usize, token: Token) -> bool {
        // It may not wait behind a caller's buffer, which neither a close nor an exit can send.
        if token == Token::NONE
            && self.outbox.as_ref().is_some_and(|outbox| outbox.has_payloads())
            && self.make_room(wire, desk).is_none()
        {
            return false;
        }
        let Some(outbox) = self.room(wire, desk, len) else { return false };
        let has_room = token != Token::NONE || outbox.reserve_mirror(&wire.link, len);
        if !has_room {
            let _ = self.defer(wire, desk);
        }
        has_room
    }

    /// The `len` bytes that have just been [reserved](Self::reserve).
    #[inline]
    pub fn reserved(&mut self, len: usize) -> &mut [u8] {
        self.outbox.as_mut().expect("room that is reserved").room(len)
    }

    /// Gives up those bytes.
    #[cold]
    pub fn unreserve(&mut self, desk: &mut Desk) {
        desk.outboxes.give(self.outbox.take_if(|outbox| outbox.backlog() == 0));
    }

    /// Sends the first `len` of them.
    #[inline]
    pub fn commit(&mut self, wire: &Wire, desk: &mut Desk, len: usize, token: Token) -> Post {
        self.outbox.as_mut().expect("room that is reserved").push(len);
        let post = self.dispatch(wire, desk, token);
        if token == Token::NONE
            && let Some(outbox) = &mut self.outbox
        {
            outbox.mirror(&wire.link);
        }
        post
    }

    /// # Safety
    /// As for [`Ep::send_zcopy`](crate::Ep::send_zcopy).
    pub unsafe fn send_zcopy(
        &mut self,
        wire: &Wire,
        desk: &mut Desk,
        header: &[u8],
        payload: Local<'_>,
        token: Token,
    ) -> Post {
        let Some(outbox) = self.room(wire, desk, header.len()) else { return Post::Full };
        // SAFETY: the caller's promise. The post completes only once the payload is written or cleared.
        unsafe { outbox.push_zcopy(header, payload) };
        if payload.gate.is_none() {
            return self.dispatch(wire, desk, token);
        }
        // The write may find the gate closed, and then needs a mark to fail.
        outbox.mark(token);
        let _ = self.dispatch(wire, desk, Token::NONE);
        Post::InFlight
    }

    /// Makes room for a flush, and says whether there was memory for that.
    pub fn reserve_flush(&mut self, desk: &mut Desk) -> bool {
        desk.reserve_completion()
            && self.outbox.as_mut().is_none_or(|outbox| outbox.reserve_mark())
            && self.flushes.as_mut().is_none_or(|flushes| flushes.reserve())
    }

    /// Has `token` complete after every earlier send, and once the peer's kernel has them.
    pub fn flush(&mut self, wire: &Wire, desk: &mut Desk, token: Token) {
        match (&mut self.outbox, self.broken) {
            (Some(outbox), _) => outbox.mark_flush(token),
            (None, None) => {
                if self.await_delivery(wire, desk, token) {
                    self.request_ack(wire, desk);
                }
            }
            (None, Some(cause)) => desk.complete(token, Err(wire.link.explain(cause).status())),
        }
    }

    /// Has `token` complete once the peer's kernel has all that was written, and says whether it has to wait.
    #[inline(never)]
    fn await_delivery(&mut self, wire: &Wire, desk: &mut Desk, token: Token) -> bool {
        let end = self.is_in_doubt.then(|| wire.link.undelivered()).flatten();
        self.is_in_doubt = end.is_some();
        if let Some(end) = end {
            let flushes = self.flushes.get_or_insert_with(|| {
                desk.flushing.push(wire.id);
                Box::new(Flushes::new())
            });
            flushes.push(end, token);
        } else {
            self.flushes.iter_mut().for_each(|flushes| flushes.finish(wire, desk, Ok(())));
            desk.complete(token, Ok(()));
        }
        self.is_in_doubt
    }

    /// Spares a flush the peer's delayed acknowledgement, if the peer is polling. Nothing waits to be written.
    #[inline(never)]
    fn request_ack(&mut self, wire: &Wire, desk: &mut Desk) {
        self.outbox = desk.outboxes.take();
        if let Some(outbox) = &mut self.outbox {
            outbox.push_ack_request();
            self.write(wire, desk);
        }
    }

    /// Completes the flushes that are over, if it is time to look, and says whether the connection stays in the list.
    pub fn look_at_flushes(&mut self, wire: &Wire, desk: &mut Desk, now: Instant) -> bool {
        if let Some(flushes) = self.flushes.as_mut().filter(|flushes| flushes.next_look <= now) {
            flushes.look(wire, desk, now);
        }
        self.flushes.take_if(|flushes| flushes.is_empty());
        self.flushes.is_some()
    }

    pub fn next_look(&self) -> Option<Instant> {
        self.flushes.as_ref().map(|flushes| flushes.next_look)
    }

    #[inline(always)]
    fn room(&mut self, wire: &Wire, desk: &mut Desk, copied: usize) -> Option<&mut Outbox> {
        if !self.outbox.as_ref().is_some_and(|outbox| outbox.fits(copied)) {
            self.make_room(wire, desk)?;
        }
        if !(desk.reserve_completion() && self.outbox.as_mut().is_some_and(|outbox| outbox.reserve_mark())) {
            let _ = self.defer(wire, desk);
            return None;
        }
        self.outbox.as_deref_mut()
    }

    fn make_room(&mut self, wire: &Wire, desk: &mut Desk) -> Option<()> {
        if !self.is_blocked {
            self.write(wire, desk);
        }
        if !self.is_settled() {
            self.owes_writable = true;
            return None;
        }
        self.outbox = desk.outboxes.take();
        Some(())
    }

    /// Refuses a post for want of memory, and has the owner try again after this burst.
    #[cold]
    pub fn defer(&mut self, wire: &Wire, desk: &mut Desk) -> Post {
        self.owes_writable = true;
        if !mem::replace(&mut self.is_listed, true) {
            desk.held.push(wire.id);
        }
        Post::Full
    }

    /// Writes or holds the frame that was just pushed.
    #[inline(always)]
    fn dispatch(&mut self, wire: &Wire, desk: &mut Desk, token: Token) -> Post {
        desk.counters.sent += 1;
        let holds = self.is_blocked || self.pace.holds(desk.burst);
        match &mut self.outbox {
            Some(outbox) if self.is_blocked || (holds && outbox.backlog() < WORTH_A_WRITE) => {
                outbox.mark(token);
                if !self.is_listed && !self.is_blocked {
                    self.is_listed = true;
                    desk.held.push(wire.id);
                }
                Post::InFlight
            }
            _ => self.write_now(wire, desk, token),
        }
    }

    fn write_now(&mut self, wire: &Wire, desk: &mut Desk, token: Token) -> Post {
        self.write(wire, desk);
        match (&mut self.outbox, self.broken) {
            (None, None) => return Post::Done,
            (Some(outbox), _) => outbox.mark(token),
            (None, Some(cause)) => desk.complete(token, Err(wire.link.explain(cause).status())),
        }
        Post::InFlight
    }

    /// Writes what was held, now that the connection has been taken off `Desk::held`.
    pub fn release(&mut self, wire: &Wire, desk: &mut Desk) {
        self.is_listed = false;
        if !self.is_blocked {
            self.write(wire, desk);
        }
        if self.is_settled() && mem::take(&mut self.owes_writable) {
            desk.events.push(Notice::Writable(wire.id));
        }
    }

    /// Offers the socket all that waits, and says whether it took any.
    pub fn write(&mut self, wire: &Wire, desk: &mut Desk) -> bool {
        let Some(outbox) = &mut self.outbox else { return false };
        let before = outbox.backlog();
        desk.counters.writes += 1;
        if let Err(cause) = outbox.write(&wire.link) {
            self.broken = Some(cause);
            // Whatever the cause, the receiving half now gets what has arrived and then the end.
            wire.link.shut(Shutdown::Both);
            self.abandon(wire, desk, wire.link.explain(cause).status());
            return true;
        }
        let (after, mut awaits_ack) = (outbox.backlog(), false);
        self.is_in_doubt = true;
        while let Some(mark) = self.outbox.as_mut().and_then(|outbox| outbox.completed()) {
            if mark.is_flush {
                awaits_ack |= self.await_delivery(wire, desk, mark.token);
            } else {
                desk.complete(mark.token, mark.result);
            }
        }
        self.is_blocked = after > 0;
        if !self.is_blocked {
            desk.outboxes.give(self.outbox.take());
            if mem::take(&mut self.owes_writable) {
                desk.events.push(Notice::Writable(wire.id));
            }
            if awaits_ack {
                self.request_ack(wire, desk);
            }
        }
        after < before
    }

    /// Leaves with the link the waiting bytes that can still be sent after a close.
    pub fn leave_tail(&mut self, wire: &Wire) {
        self.outbox.iter_mut().for_each(|outbox| outbox.mirror(&wire.link));
    }

    /// Fails every post in flight.
    pub fn abandon(&mut self, wire: &Wire, desk: &mut Desk, status: Status) {
        self.flushes.iter_mut().for_each(|flushes| flushes.finish(wire, desk, Err(status)));
        self.is_blocked = false;
        if let Some(outbox) = &mut self.outbox {
            outbox.clear().for_each(|token| desk.complete(token, Err(status)));
        }
        desk.outboxes.give(self.outbox.take());
    }
}
