//! The sending half of a connection.
//!
//! It has an outbox only while bytes wait. After a write error it fails its posts and takes no more,
//! but leaves the end of the connection to the receiving half, so that what has arrived is still delivered.
#![allow(unsafe_code)]

use rustix::io::Errno;
use rustix::net::Shutdown;
use ucs::Status;

use super::pace::Pace;
use super::{Outbox, Wire};
use crate::tcp::desk::{Desk, Note};
use crate::{Local, Post, Token};

/// With so many bytes waiting, a write's fixed cost no longer matters.
const WORTH_A_WRITE: usize = 256 << 10;

#[derive(Default)]
pub(in crate::tcp) struct Sender {
    outbox: Option<Box<Outbox>>,
    pace: Pace,
    /// Why a write failed.
    broken: Option<Errno>,
    /// The socket took less than it was offered.
    is_blocked: bool,
    /// The connection is in `Desk::held`.
    is_listed: bool,
    owes_writable: bool,
}

impl Sender {
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub fn is_settled(&self) -> bool {
        self.outbox.is_none() && self.broken.is_none()
    }

    pub fn broken(&self) -> Option<Errno> {
        self.broken
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        wire: &Wire,
        desk: &mut Desk,
        max_len: usize,
        token: Token,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Post {
        let Some(outbox) = self.room(wire, desk, max_len) else { return Post::Full };
        outbox.push(max_len, pack);
        self.dispatch(wire, desk, token)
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

    /// Has `token` complete after every earlier send.
    pub fn flush(&mut self, wire: &Wire, desk: &mut Desk, token: Token) {
        match (&mut self.outbox, self.broken) {
            (Some(outbox), _) => outbox.mark(token),
            (None, None) => desk.complete(token, Ok(())),
            (None, Some(cause)) => desk.complete(token, Err(wire.link.explain(cause).status())),
        }
    }

    #[inline(always)]
    fn room(&mut self, wire: &Wire, desk: &mut Desk, copied: usize) -> Option<&mut Outbox> {
        if !self.outbox.as_ref().is_some_and(|outbox| outbox.fits(copied)) {
            self.make_room(wire, desk)?;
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
        self.outbox = Some(desk.outboxes.take());
        Some(())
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
        if self.is_settled() {
            return Post::Done;
        }
        self.flush(wire, desk, token);
        Post::InFlight
    }

    /// Writes what was held, now that the connection has been taken off `Desk::held`.
    pub fn release(&mut self, wire: &Wire, desk: &mut Desk) {
        self.is_listed = false;
        if !self.is_blocked {
            self.write(wire, desk);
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
            self.abandon(desk, wire.link.explain(cause).status());
            return true;
        }
        while let Some((token, result)) = outbox.completed() {
            desk.complete(token, result);
        }
        let after = outbox.backlog();
        self.is_blocked = after > 0;
        if !self.is_blocked {
            desk.outboxes.give(self.outbox.take());
            if std::mem::take(&mut self.owes_writable) {
                desk.notes.push_back(Note::Writable(wire.id));
            }
        }
        after < before
    }

    /// The waiting bytes that can still be sent after a close.
    pub fn tail(&self) -> Vec<u8> {
        self.outbox.as_ref().map_or_else(Vec::new, |outbox| outbox.tail().to_vec())
    }

    /// Fails every post in flight.
    pub fn abandon(&mut self, desk: &mut Desk, status: Status) {
        self.is_blocked = false;
        if let Some(outbox) = &mut self.outbox {
            outbox.clear().for_each(|token| desk.complete(token, Err(status)));
        }
        desk.outboxes.give(self.outbox.take());
    }
}
