//! The sending half of a connection.
//!
//! It has a send buffer only while bytes wait. After a write error it fails its posts and takes no more,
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
use super::{SendBuffer, Wire};
use crate::common::Notice;
use crate::tcp::shared::Shared;
use crate::{Local, Post, Token};

/// With this many bytes waiting, a write's fixed cost no longer matters.
const WORTH_A_WRITE: usize = 256 << 10;

#[derive(Default)]
pub(in crate::tcp) struct Sender {
    buffer: Option<Box<SendBuffer>>,
    /// It is there exactly while the connection is in `Shared::flushing`.
    flushes: Option<Box<Flushes>>,
    pace: Pace,
    /// Why a write failed.
    broken: Option<Errno>,
    /// A write has left bytes waiting.
    is_blocked: bool,
    /// The connection is in `Shared::held`.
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
        self.buffer.is_none() && self.broken.is_none()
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
    pub fn reserve(&mut self, wire: &Wire, shared: &mut Shared, len: usize, token: Token) -> bool {
        // It may not wait behind a caller's buffer, which neither a close nor an exit can send.
        if token == Token::NONE
            && self.buffer.as_ref().is_some_and(|buffer| buffer.has_payloads())
            && self.make_room(wire, shared).is_none()
        {
            return false;
        }
        let Some(buffer) = self.room(wire, shared, len) else { return false };
        let has_room = token != Token::NONE || buffer.reserve_mirror(&wire.link, len);
        if !has_room {
            let _ = self.defer(wire, shared);
        }
        has_room
    }

    /// The `len` bytes that have just been [reserved](Self::reserve).
    #[inline]
    pub fn reserved(&mut self, len: usize) -> &mut [u8] {
        self.buffer.as_mut().expect("room that is reserved").room(len)
    }

    /// Gives up those bytes.
    #[cold]
    pub fn unreserve(&mut self, shared: &mut Shared) {
        shared.send_buffers.give(self.buffer.take_if(|buffer| buffer.backlog() == 0));
    }

    /// Sends the first `len` of them.
    #[inline]
    pub fn commit(&mut self, wire: &Wire, shared: &mut Shared, len: usize, token: Token) -> Post {
        self.buffer.as_mut().expect("room that is reserved").push(len);
        let post = self.dispatch(wire, shared, token);
        if token == Token::NONE
            && let Some(buffer) = &mut self.buffer
        {
            buffer.mirror(&wire.link);
        }
        post
    }

    /// # Safety
    /// As for [`Ep::send_zcopy`](crate::Ep::send_zcopy).
    pub unsafe fn send_zcopy(
        &mut self,
        wire: &Wire,
        shared: &mut Shared,
        header: &[u8],
        payload: Local<'_>,
        token: Token,
    ) -> Post {
        let Some(buffer) = self.room(wire, shared, header.len()) else { return Post::Full };
        // SAFETY: the caller keeps the payload readable until the post completes, which is only once it is written or
        // cleared.
        unsafe { buffer.push_zcopy(header, payload) };
        if payload.gate.is_none() {
            return self.dispatch(wire, shared, token);
        }
        // The write may find the gate closed, and then needs a mark to fail.
        buffer.mark(token);
        let _ = self.dispatch(wire, shared, Token::NONE);
        Post::InFlight
    }

    /// Makes room for a flush, and says whether there was memory for that.
    pub fn reserve_flush(&mut self, shared: &mut Shared) -> bool {
        shared.reserve_completion()
            && self.buffer.as_mut().is_none_or(|buffer| buffer.reserve_mark())
            && self.flushes.as_mut().is_none_or(|flushes| flushes.reserve())
    }

    /// Has `token` complete after every earlier send, and once the peer's kernel has them.
    pub fn flush(&mut self, wire: &Wire, shared: &mut Shared, token: Token) {
        match (&mut self.buffer, self.broken) {
            (Some(buffer), _) => buffer.mark_flush(token),
            (None, None) => {
                if self.await_delivery(wire, shared, token) {
                    self.request_ack(wire, shared);
                }
            }
            (None, Some(cause)) => shared.complete(token, Err(wire.link.explain(cause).status())),
        }
    }

    /// Has `token` complete once the peer's kernel has all that was written, and says whether it has to wait.
    #[inline(never)]
    fn await_delivery(&mut self, wire: &Wire, shared: &mut Shared, token: Token) -> bool {
        let end = self.is_in_doubt.then(|| wire.link.undelivered()).flatten();
        self.is_in_doubt = end.is_some();
        if let Some(end) = end {
            let flushes = self.flushes.get_or_insert_with(|| {
                shared.flushing.push(wire.id);
                Box::new(Flushes::new())
            });
            flushes.push(end, token);
        } else {
            self.flushes.iter_mut().for_each(|flushes| flushes.finish(wire, shared, Ok(())));
            shared.complete(token, Ok(()));
        }
        self.is_in_doubt
    }

    /// Spares a flush the peer's delayed acknowledgement, if the peer is polling. Nothing waits to be written.
    #[inline(never)]
    fn request_ack(&mut self, wire: &Wire, shared: &mut Shared) {
        self.buffer = shared.send_buffers.take();
        if let Some(buffer) = &mut self.buffer {
            buffer.push_ack_request();
            self.write(wire, shared);
        }
    }

    /// Completes the flushes that are over, if it is time to look, and says whether the connection stays in the list.
    pub fn look_at_flushes(&mut self, wire: &Wire, shared: &mut Shared, now: Instant) -> bool {
        if let Some(flushes) = self.flushes.as_mut().filter(|flushes| flushes.next_look <= now) {
            flushes.look(wire, shared, now);
        }
        self.flushes.take_if(|flushes| flushes.is_empty());
        self.flushes.is_some()
    }

    pub fn next_look(&self) -> Option<Instant> {
        self.flushes.as_ref().map(|flushes| flushes.next_look)
    }

    #[inline]
    fn room(&mut self, wire: &Wire, shared: &mut Shared, copied: usize) -> Option<&mut SendBuffer> {
        if !self.buffer.as_ref().is_some_and(|buffer| buffer.fits(copied)) {
            self.make_room(wire, shared)?;
        }
        if !(shared.reserve_completion() && self.buffer.as_mut().is_some_and(|buffer| buffer.reserve_mark()))
        {
            let _ = self.defer(wire, shared);
            return None;
        }
        self.buffer.as_deref_mut()
    }

    fn make_room(&mut self, wire: &Wire, shared: &mut Shared) -> Option<()> {
        if !self.is_blocked {
            self.write(wire, shared);
        }
        if !self.is_settled() {
            self.owes_writable = true;
            return None;
        }
        self.buffer = shared.send_buffers.take();
        Some(())
    }

    /// Refuses a post for want of memory, and has the owner try again after this burst.
    #[cold]
    pub fn defer(&mut self, wire: &Wire, shared: &mut Shared) -> Post {
        self.owes_writable = true;
        if !mem::replace(&mut self.is_listed, true) {
            shared.held.push(wire.id);
        }
        Post::Full
    }

    /// Writes or holds the frame that was just pushed.
    #[inline]
    fn dispatch(&mut self, wire: &Wire, shared: &mut Shared, token: Token) -> Post {
        shared.counters.sent += 1;
        let holds = self.is_blocked
            || self.pace.holds(shared.burst, shared.counters.received > shared.received_before + 1);
        match &mut self.buffer {
            Some(buffer) if self.is_blocked || (holds && buffer.backlog() < WORTH_A_WRITE) => {
                buffer.mark(token);
                if !self.is_listed && !self.is_blocked {
                    self.is_listed = true;
                    shared.held.push(wire.id);
                }
                Post::InFlight
            }
            _ => self.write_now(wire, shared, token),
        }
    }

    fn write_now(&mut self, wire: &Wire, shared: &mut Shared, token: Token) -> Post {
        self.write(wire, shared);
        match (&mut self.buffer, self.broken) {
            (None, None) => return Post::Done,
            (Some(buffer), _) => buffer.mark(token),
            (None, Some(cause)) => shared.complete(token, Err(wire.link.explain(cause).status())),
        }
        Post::InFlight
    }

    /// Writes what was held, now that the connection has been taken off `Shared::held`.
    pub fn release(&mut self, wire: &Wire, shared: &mut Shared) {
        self.is_listed = false;
        if !self.is_blocked {
            self.write(wire, shared);
        }
        if self.is_settled() && mem::take(&mut self.owes_writable) {
            shared.events.push(Notice::Writable(wire.id));
        }
    }

    /// Offers the socket all that waits, and says whether it took any.
    pub fn write(&mut self, wire: &Wire, shared: &mut Shared) -> bool {
        let Some(buffer) = &mut self.buffer else { return false };
        let before = buffer.backlog();
        shared.counters.writes += 1;
        if let Err(cause) = buffer.write(&wire.link) {
            self.broken = Some(cause);
            // Whatever the cause, the receiving half now gets what has arrived and then the end.
            wire.link.shut(Shutdown::Both);
            self.abandon(wire, shared, wire.link.explain(cause).status());
            return true;
        }
        let (after, mut awaits_ack) = (buffer.backlog(), false);
        self.is_in_doubt = true;
        while let Some(mark) = self.buffer.as_mut().and_then(|buffer| buffer.completed()) {
            if mark.is_flush {
                awaits_ack |= self.await_delivery(wire, shared, mark.token);
            } else {
                shared.complete(mark.token, mark.result);
            }
        }
        self.is_blocked = after > 0;
        if !self.is_blocked {
            shared.send_buffers.give(self.buffer.take());
            if mem::take(&mut self.owes_writable) {
                shared.events.push(Notice::Writable(wire.id));
            }
            if awaits_ack {
                self.request_ack(wire, shared);
            }
        }
        after < before
    }

    /// Leaves with the link the waiting bytes that can still be sent after a close.
    pub fn leave_tail(&mut self, wire: &Wire) {
        self.buffer.iter_mut().for_each(|buffer| buffer.mirror(&wire.link));
    }

    /// Fails every post in flight.
    pub fn abandon(&mut self, wire: &Wire, shared: &mut Shared, status: Status) {
        self.flushes.iter_mut().for_each(|flushes| flushes.finish(wire, shared, Err(status)));
        self.is_blocked = false;
        if let Some(buffer) = &mut self.buffer {
            buffer.clear().for_each(|token| shared.complete(token, Err(status)));
        }
        shared.send_buffers.give(self.buffer.take());
    }
}
