//! Posts on one connection: the limits and states that [`Ep`] speaks of are checked here.
#![allow(unsafe_code)]

use ucs::Status;

use super::desk::Desk;
use super::frame::{MAX_FRAME, MAX_SEND};
use super::handshake::{Mail, Switchboard};
use super::table::{Connection, Table};
use crate::{Caps, Ep, EpId, Local, Post, Token};

pub(crate) struct TcpEp<'a> {
    pub(super) table: &'a mut Table,
    pub(super) desk: &'a mut Desk,
    pub(super) switchboard: &'a Switchboard,
    pub(super) id: EpId,
}

impl TcpEp<'_> {
    /// The answer of a connection that is not open.
    #[cold]
    fn refuse(&mut self) -> Result<Post, Status> {
        match self.table.slots.get_mut(self.id.0) {
            Some(Connection::Calling(call)) => {
                call.owes_writable = true;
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
        if self.desk.is_armed
            && !(self.desk.held.is_empty() && self.desk.notes.is_empty() && self.desk.flushing.is_empty())
        {
            self.desk.is_armed = false;
            self.switchboard.mailbox.post(Mail::Nudge);
        }
    }
}

impl Ep for TcpEp<'_> {
    #[inline]
    fn send(
        &mut self,
        max_len: usize,
        token: Token,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<Post, Status> {
        if max_len > MAX_SEND {
            return Err(Status::InvalidParam);
        }
        let Some(stream) = self.table.stream(self.id) else { return self.refuse() };
        let post = stream.sender.send(&stream.wire, self.desk, max_len, token, pack);
        stream.touch(self.desk);
        Ok(self.desk.count(token, post))
    }

    unsafe fn send_zcopy(&mut self, header: &[u8], payload: Local<'_>, token: Token) -> Result<Post, Status> {
        if header.len() > Caps::MAX_HEADER || payload.span.len() > MAX_FRAME - header.len() {
            return Err(Status::InvalidParam);
        }
        let Some(stream) = self.table.stream(self.id) else { return self.refuse() };
        // SAFETY: the caller's promise.
        let post = unsafe { stream.sender.send_zcopy(&stream.wire, self.desk, header, payload, token) };
        stream.touch(self.desk);
        Ok(self.desk.count(token, post))
    }

    unsafe fn receive_rest(&mut self, target: Local<'_>, token: Token) -> Result<Post, Status> {
        let stream = self.table.stream(self.id).ok_or(Status::NotConnected)?;
        // SAFETY: the caller's promise.
        let post = unsafe { stream.receiver.receive_rest(&stream.wire, self.desk, target, token) };
        stream.touch(self.desk);
        post.map(|post| self.desk.count(token, post))
    }

    fn flush(&mut self, token: Token) -> Result<Post, Status> {
        let Some(stream) = self.table.stream(self.id) else { return self.refuse() };
        let post = stream.flush(self.desk, token);
        Ok(self.desk.count(token, post))
    }

    fn close(&mut self) {
        self.table.close(self.desk, self.id);
    }
}
