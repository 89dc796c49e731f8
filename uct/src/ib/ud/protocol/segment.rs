//! What goes in one data packet: a message, a part of one, or several small ones.
//!
//! A packet takes further messages only until it is first sent, so all its copies are the same.
#![allow(unsafe_code)]

use ucs::mem::Span;

use crate::ib::framing::{self, PREFIX};
use crate::ib::ud::device::{Buffer, Ticket};
use crate::ib::ud::wire::{HEADER_LEN, Header, MIN_MTU};
use crate::{Caps, Token};

/// The longest message that shares a packet. It is never cut into parts.
pub(super) const MAX_PACKED: usize = MIN_MTU - HEADER_LEN;

/// The bytes of a message that are kept in the window itself.
pub(super) type Head = [u8; Caps::MAX_HEADER];

pub(super) struct Segment {
    pub head: Head,
    pub head_len: u8,
    pub body: Option<Buffer>,
    /// [`Header::MORE`], [`Header::PACKED`] or neither.
    pub flags: u8,
    /// Further messages can join it.
    pub open: bool,
    /// Its body is not registered, so the device copies it for each transmission.
    pub unregistered: bool,
    pub source: Source,
    pub token: Token,
    pub fate: Fate,
    /// The stamp of its latest transmission.
    pub stamp: u64,
    pub ticket: Ticket,
}

/// Whose memory a message's body is in.
pub(super) enum Source {
    /// Nobody's that this segment answers for. Its token completes when it is first sent.
    None,
    /// This buffer of the pool. Its token completes in the same way.
    Pool(Buffer),
    /// Its own, because the pool was empty. Its token completes in the same way.
    Heap(#[expect(dead_code, reason = "the body points into it")] Vec<u8>),
    /// The caller's. Its token completes when it is acknowledged.
    Caller,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Unknown,
    Lost,
    Arrived,
}

impl Segment {
    #[inline]
    pub fn new(head: Head, head_len: usize, body: Option<Buffer>, source: Source, token: Token) -> Self {
        let (head_len, fate) = (head_len as u8, Fate::Unknown);
        Self {
            head,
            head_len,
            body,
            flags: 0,
            open: false,
            unregistered: false,
            source,
            token,
            fate,
            stamp: 0,
            ticket: 0,
        }
    }

    #[inline]
    fn len(&self) -> usize {
        usize::from(self.head_len) + self.body.map_or(0, |body| body.span.len())
    }

    /// Whether a message of `len` bytes can join it in a packet of `room` bytes.
    #[inline]
    pub fn takes(&self, len: usize, room: usize) -> bool {
        let prefixes = if self.flags == Header::PACKED { PREFIX } else { 2 * PREFIX };
        self.open && len <= MAX_PACKED && self.len() + prefixes + len <= room
    }

    /// The buffer that further messages go in: its own, or else one from `take`.
    #[inline]
    pub fn buffer(&mut self, take: impl FnOnce() -> Option<Buffer>) -> Option<Buffer> {
        if let Source::Pool(buffer) = self.source {
            return Some(buffer);
        }
        take().inspect(|&buffer| self.source = Source::Pool(buffer))
    }

    /// Gives it the form of a packet of several messages, and returns the room behind those that it has.
    ///
    /// # Safety
    /// It [`takes`](Self::takes) another message, and `buffer` is its [`buffer`](Self::buffer).
    #[inline]
    pub unsafe fn pack(&mut self, buffer: Buffer) -> Span {
        // SAFETY: the buffer is this segment's, and the device is not given it while that is open.
        let (bytes, mut used) = (unsafe { buffer.span.as_mut_slice() }, self.len());
        if self.flags != Header::PACKED {
            match self.body {
                None => bytes[PREFIX..][..used].copy_from_slice(&self.head[..used]),
                Some(_) => bytes.copy_within(..used, PREFIX),
            }
            bytes[..PREFIX].copy_from_slice(&framing::prefix(used));
            (self.flags, self.head_len, used) = (Header::PACKED, 0, PREFIX + used);
        }
        self.body = Some(Buffer { span: buffer.span.slice(0, used), ..buffer });
        buffer.span.slice(used, buffer.span.len() - used)
    }

    /// Adds the first `len` bytes of the room that [`pack`](Self::pack) returned.
    #[inline]
    pub fn extend(&mut self, len: usize) {
        let body = self.body.as_mut().expect("a packed segment has a body");
        body.span = Span::new(body.span.as_ptr(), body.span.len() + len);
    }
}
