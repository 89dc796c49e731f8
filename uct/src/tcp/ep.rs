//! Posts on one connection: the limits and states that [`Ep`] speaks of are checked here.
#![allow(unsafe_code)]

use ucs::Status;

use super::frame::{MAX_FRAME, MAX_SEND};
use super::handshake::{Handshaker, Mail};
use super::shared::Shared;
use super::table::{Connection, Table};
use crate::slot::check_commit;
use crate::{Caps, Ep, EpId, Local, Post, Slot, Token};

pub(crate) struct TcpEp<'a> {
    pub(super) table: &'a mut Table,
    pub(super) shared: &'a mut Shared,
    pub(super) handshaker: &'a Handshaker,
    pub(super) id: EpId,
}

impl TcpEp<'_> {
    /// The answer of a connection that is not open.
    #[cold]
    fn refuse(&mut self) -> Result<Post, Status> {
        match self.table.slots.get_mut(self.id.0) {
            Some(Connection::Connecting(attempt)) => {
                attempt.owes_writable = true;
                Ok(Post::Full)
            }
            Some(Connection::Failed(_)) => Ok(Post::Full),
            _ => Err(Status::NotConnected),
        }
    }
}

/// A post made after arming may leave work for the next round, and whoever sleeps has to wake for it.
impl Drop for TcpEp<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.shared.is_armed
            && !(self.shared.held.is_empty()
                && self.shared.events.is_empty()
                && self.shared.flushing.is_empty())
        {
            self.shared.is_armed = false;
            self.handshaker.mailbox.post(Mail::Wake);
        }
    }
}

/// Room at the end of an open connection's buffer.
pub(crate) struct TcpSlot<'a> {
    ep: TcpEp<'a>,
    len: usize,
    /// `None` once it has been committed.
    token: Option<Token>,
}

const STAYS_OPEN: &str = "a connection stays open while it has a slot";

impl Slot for TcpSlot<'_> {
    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        self.ep.table.stream(self.ep.id).expect(STAYS_OPEN).sender.reserved(self.len)
    }

    fn commit(mut self, len: usize) -> Post {
        check_commit(len, self.len);
        let (TcpEp { table, shared, id, .. }, token) =
            (&mut self.ep, self.token.take().unwrap_or(Token::NONE));
        let stream = table.stream(*id).expect(STAYS_OPEN);
        let post = stream.sender.commit(&stream.wire, shared, len, token);
        stream.touch(shared);
        shared.count(token, post)
    }
}

impl Drop for TcpSlot<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.token.is_some()
            && let Some(stream) = self.ep.table.stream(self.ep.id)
        {
            stream.sender.unreserve(self.ep.shared);
            stream.touch(self.ep.shared);
        }
    }
}

impl<'a> Ep for TcpEp<'a> {
    type Slot = TcpSlot<'a>;

    #[inline]
    fn reserve(mut self, len: usize, token: Token) -> Result<Option<TcpSlot<'a>>, Status> {
        if len > MAX_SEND {
            return Err(Status::InvalidParam);
        }
        let Some(stream) = self.table.stream(self.id) else { return self.refuse().map(|_| None) };
        if !stream.sender.reserve(&stream.wire, self.shared, len, token) {
            stream.touch(self.shared);
            return Ok(None);
        }
        Ok(Some(TcpSlot { ep: self, len, token: Some(token) }))
    }

    fn is_connected(&mut self) -> bool {
        match self.table.slots.get_mut(self.id.0) {
            Some(Connection::Open(_)) => true,
            Some(Connection::Connecting(attempt)) => {
                attempt.owes_writable = true;
                false
            }
            Some(Connection::Failed(error)) => error.status() != Status::Unreachable,
            Some(Connection::Closed) | None => false,
        }
    }

    unsafe fn send_zcopy(&mut self, header: &[u8], payload: Local<'_>, token: Token) -> Result<Post, Status> {
        let len = payload.spans().fold(header.len(), |len, span| len.saturating_add(span.len()));
        if header.len() > Caps::MAX_HEADER || len > MAX_FRAME {
            return Err(Status::InvalidParam);
        }
        let Some(stream) = self.table.stream(self.id) else { return self.refuse() };
        // SAFETY: the caller keeps the payload readable and unchanged until `token` completes.
        let post = unsafe { stream.sender.send_zcopy(&stream.wire, self.shared, header, payload, token) };
        stream.touch(self.shared);
        Ok(self.shared.count(token, post))
    }

    unsafe fn receive_rest(&mut self, target: Local<'_>, token: Token) -> Result<Post, Status> {
        let stream = self.table.stream(self.id).ok_or(Status::NotConnected)?;
        // SAFETY: the caller keeps the target writable and otherwise untouched until `token` completes.
        let post = unsafe { stream.receiver.receive_rest(&stream.wire, self.shared, target, token) };
        stream.touch(self.shared);
        post.map(|post| self.shared.count(token, post))
    }

    fn flush(&mut self, token: Token) -> Result<Post, Status> {
        let Some(stream) = self.table.stream(self.id) else { return self.refuse() };
        let post = stream.flush(self.shared, token);
        Ok(self.shared.count(token, post))
    }

    fn close(&mut self) {
        self.table.close(self.shared, self.id);
    }
}
