//! A connection that is up: its socket, its two halves, and its entry in the epoll set.
//!
//! Whatever moves bytes ends by telling the epoll set, so a connection that waits for its socket is always watched.

mod flushes;
mod pace;
mod receiver;
mod send_buffer;
mod sender;

use std::sync::Arc;

use receiver::Receiver;
pub(super) use receiver::RecvBuffer;
use rustix::io::Errno;
pub(super) use send_buffer::SendBuffer;
use sender::Sender;
use ucs::sys::poller::Interest;
use ucs::{Error, Result, Status};

use super::epoll::Entry;
use super::net::{Link, linger};
use super::shared::Shared;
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
    pub entry: Entry,
    /// Flushes that wait for the receiver's placement.
    flushes: Vec<Token>,
}

impl Stream {
    pub fn new(id: EpId, link: Arc<Link>, shared: &mut Shared) -> Result<Self> {
        let wire = Wire { id, link };
        let entry = shared.epoll.add(&wire)?;
        Ok(Self {
            wire,
            sender: Sender::default(),
            receiver: Receiver::default(),
            entry,
            flushes: Vec::new(),
        })
    }

    /// Tells the epoll set that the connection is in use, and what it waits for.
    #[inline]
    pub fn touch(&mut self, shared: &mut Shared) {
        shared.epoll.touch(&self.wire, &mut self.entry, self.sender.is_blocked());
    }

    /// Leaves the socket to the kernel's watch, so that it is no longer tried each round.
    pub fn cool(&mut self, shared: &mut Shared) {
        shared.epoll.watch(&self.wire, &mut self.entry, self.sender.is_blocked());
    }

    /// Does what the socket may be `ready` for.
    #[inline]
    pub fn serve(&mut self, shared: &mut Shared, ready: Interest) -> Result<()> {
        let wrote = self.sender.is_blocked()
            && ready.contains(Interest::WRITE)
            && self.sender.write(&self.wire, shared);
        let read = ready.contains(Interest::READ)
            && self.receiver.read(&self.wire, shared).map_err(|cause| self.explain(cause))?;
        if !self.flushes.is_empty() && !self.receiver.is_placing() {
            self.flushes.drain(..).for_each(|token| self.sender.flush(&self.wire, shared, token));
        }
        if wrote || read {
            self.touch(shared);
        }
        Ok(())
    }

    /// A failed write took the socket's error, and left the reader only the end of the stream.
    fn explain(&self, cause: Errno) -> Error {
        self.wire.link.explain(self.sender.broken().unwrap_or(cause))
    }

    /// Has `token` complete after every earlier post, and once the peer's kernel has all that was sent.
    pub fn flush(&mut self, shared: &mut Shared, token: Token) -> Post {
        let is_placing = self.receiver.is_placing();
        // A completion that is still in the event queue may be this connection's, and has to come first.
        if !is_placing && !shared.has_completions() && self.sender.is_delivered(&self.wire) {
            return Post::Done;
        }
        if !self.sender.reserve_flush(shared) || (is_placing && self.flushes.try_reserve(1).is_err()) {
            return self.sender.defer(&self.wire, shared);
        }
        if is_placing {
            self.flushes.push(token);
        } else {
            self.sender.flush(&self.wire, shared, token);
        }
        self.touch(shared);
        Post::InFlight
    }

    /// Writes what it can, cancels the rest, and leaves the socket to linger.
    pub fn close(mut self, shared: &mut Shared) {
        self.sender.write(&self.wire, shared);
        self.sender.leave_tail(&self.wire);
        linger(self.abandon(shared, Status::Canceled));
    }

    /// Fails every post in flight with `status`, and gives up the socket.
    pub fn abandon(mut self, shared: &mut Shared, status: Status) -> Arc<Link> {
        self.sender.abandon(&self.wire, shared, status);
        self.receiver.abandon(shared, status);
        self.flushes.into_iter().for_each(|token| shared.complete(token, Err(status)));
        shared.epoll.remove(&self.wire, &self.entry);
        self.wire.link
    }
}
