//! A connection that is up: its socket, its two halves, and its place on the radar.
//!
//! Whatever moves bytes ends by telling the radar, so a connection that waits for its socket is always watched.

mod flushes;
mod outbox;
mod pace;
mod receiver;
mod sender;

use std::sync::Arc;

pub(super) use outbox::Outbox;
pub(super) use receiver::Inbox;
use receiver::Receiver;
use rustix::io::Errno;
use sender::Sender;
use ucs::sys::poller::Interest;
use ucs::{Error, Result, Status};

use super::desk::Desk;
use super::net::{Link, linger};
use super::radar::Seat;
use crate::{EpId, Post, Token};

/// What both halves need to know.
pub(super) struct Wire {
    pub id: EpId,
    pub link: Arc<Link>,
}

pub(super) struct Stream {
    pub wire: Wire,
    pub sender: Sender,
    pub receiver: Receiver,
    pub seat: Seat,
    /// Flushes that wait for the receiver's placement.
    flushes: Vec<Token>,
}

impl Stream {
    pub fn new(id: EpId, link: Arc<Link>, desk: &mut Desk) -> Result<Self> {
        let wire = Wire { id, link };
        let seat = desk.radar.add(&wire)?;
        Ok(Self { wire, sender: Sender::default(), receiver: Receiver::default(), seat, flushes: Vec::new() })
    }

    /// Tells the radar that the connection is in use, and what it waits for.
    #[inline(always)]
    pub fn touch(&mut self, desk: &mut Desk) {
        desk.radar.touch(&self.wire, &mut self.seat, self.sender.is_blocked());
    }

    /// Leaves the socket to the radar's epoll set.
    pub fn cool(&mut self, desk: &mut Desk) {
        desk.radar.watch(&self.wire, &mut self.seat, self.sender.is_blocked());
    }

    /// Does what the socket may be `ready` for.
    #[inline]
    pub fn serve(&mut self, desk: &mut Desk, ready: Interest) -> Result<()> {
        let wrote = self.sender.is_blocked()
            && ready.contains(Interest::WRITE)
            && self.sender.write(&self.wire, desk);
        let read = ready.contains(Interest::READ)
            && self.receiver.read(&self.wire, desk).map_err(|cause| self.explain(cause))?;
        if !self.flushes.is_empty() && !self.receiver.is_placing() {
            self.flushes.drain(..).for_each(|token| self.sender.flush(&self.wire, desk, token));
        }
        if wrote || read {
            self.touch(desk);
        }
        Ok(())
    }

    /// A failed write took the socket's error, and left the reader only the end of the stream.
    fn explain(&self, cause: Errno) -> Error {
        self.wire.link.explain(self.sender.broken().unwrap_or(cause))
    }

    /// Has `token` complete after every earlier post, and once the peer's kernel has all that was sent.
    pub fn flush(&mut self, desk: &mut Desk, token: Token) -> Post {
        let is_placing = self.receiver.is_placing();
        // A completion that is still on the desk may be this connection's, and has to come first.
        if !is_placing && !desk.has_completions() && self.sender.is_delivered(&self.wire) {
            return Post::Done;
        }
        if !self.sender.reserve_flush(desk) || (is_placing && self.flushes.try_reserve(1).is_err()) {
            return self.sender.defer(&self.wire, desk);
        }
        if is_placing {
            self.flushes.push(token);
        } else {
            self.sender.flush(&self.wire, desk, token);
        }
        self.touch(desk);
        Post::InFlight
    }

    /// Writes what it can, cancels the rest, and leaves the socket to linger.
    pub fn close(mut self, desk: &mut Desk) {
        self.sender.write(&self.wire, desk);
        self.sender.leave_tail(&self.wire);
        linger(self.abandon(desk, Status::Canceled));
    }

    /// Fails every post in flight with `status`, and gives up the socket.
    pub fn abandon(mut self, desk: &mut Desk, status: Status) -> Arc<Link> {
        self.sender.abandon(&self.wire, desk, status);
        self.receiver.abandon(desk, status);
        self.flushes.into_iter().for_each(|token| desk.complete(token, Err(status)));
        desk.radar.remove(&self.wire, &self.seat);
        self.wire.link
    }
}
