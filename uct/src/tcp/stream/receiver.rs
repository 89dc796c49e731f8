//! The receiving half of a connection.
//!
//! It has a buffer only while it is in the middle of something. The socket is not read while the buffer may
//! hold a message, so the end of the stream is seen only after every message before it was delivered.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use rustix::io::Errno;
use smallvec::SmallVec;
use ucs::Status;
use ucs::mem::{Gate, Span, SpanList};

use super::Wire;
use crate::common::Notice;
use crate::tcp::buffer::BUFFER;
use crate::tcp::frame::{Decoder, Frame, MAX_SEND, PREFIX, TooLong};
use crate::tcp::net::MAX_SPANS;
use crate::tcp::shared::Shared;
use crate::{Local, Post, Token};

/// The size of a read while long frames are coming: whatever it takes of one has to be copied again.
const SHORT_READ: usize = 2 << 10;

/// Where the rest of a long frame is going.
struct Placement {
    /// What remains to be filled.
    target: SpanList,
    gate: Option<Arc<Gate>>,
    token: Token,
}

pub(in crate::tcp) struct RecvBuffer {
    decoder: Decoder,
    placement: Option<Placement>,
}

#[derive(Default)]
pub(in crate::tcp) struct Receiver {
    buffer: Option<Box<RecvBuffer>>,
    /// Reads are limited to `SHORT_READ` until this many bytes of short frames have come.
    short_reads_for: u32,
    /// A `Notice::Message` for the connection is in the event queue.
    is_queued: bool,
    /// The last frame's rest is untouched, so `receive_rest` may still take it.
    has_rest: bool,
}

impl Receiver {
    pub fn is_placing(&self) -> bool {
        self.buffer.as_ref().is_some_and(|buffer| buffer.placement.is_some())
    }

    /// Reads once, and says whether anything came.
    #[inline]
    pub fn read(&mut self, wire: &Wire, shared: &mut Shared) -> Result<bool, Errno> {
        if self.is_queued {
            return Ok(false);
        }
        self.has_rest = false;
        self.buffer = self.buffer.take().or_else(|| shared.recv_buffers.take());
        // With no memory, the bytes wait in the socket.
        let Some(buffer) = &mut self.buffer else { return Ok(false) };
        shared.counters.reads += 1;
        let (placed, buffered) = if buffer.placement.is_some() {
            let (placed, buffered, result) = buffer.place(wire)?;
            if let Some((placement, result)) =
                result.and_then(|result| Some((buffer.placement.take()?, result)))
            {
                shared.complete(placement.token, result);
            }
            (placed, buffered)
        } else {
            let limit = if self.short_reads_for > 0 { SHORT_READ + buffer.decoder.rest() } else { BUFFER };
            let len = wire.link.read(buffer.decoder.room(limit))?;
            buffer.decoder.filled(len);
            (0, len)
        };
        self.account(wire, shared, placed, buffered);
        Ok(placed + buffered > 0)
    }

    #[inline]
    fn account(&mut self, wire: &Wire, shared: &mut Shared, placed: usize, buffered: usize) {
        shared.counters.placed_bytes += placed as u64;
        if buffered > 0 {
            self.is_queued = true;
            shared.events.push(Notice::Message(wire.id, ()));
        } else {
            self.tidy(shared);
        }
    }

    /// The next message that has been read. After `None` or a frame with a rest, the notice is used up.
    #[inline]
    pub fn next(&mut self, wire: &Wire, shared: &mut Shared) -> Result<Option<Frame>, TooLong> {
        let frame = self.buffer.as_mut().map_or(Ok(None), |buffer| buffer.next_message(wire))?;
        match &frame {
            Some(Frame { data, rest }) => {
                shared.counters.received += 1;
                let len = data.len() + rest;
                self.short_reads_for = if len > MAX_SEND {
                    SHORT_READ as u32
                } else {
                    self.short_reads_for.saturating_sub((PREFIX + len) as u32)
                };
                self.has_rest = *rest > 0;
                self.is_queued = *rest == 0;
            }
            None => {
                self.is_queued = false;
                self.tidy(shared);
            }
        }
        Ok(frame)
    }

    #[inline]
    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        self.buffer.as_ref().map_or(&[], |buffer| buffer.decoder.bytes(range))
    }

    /// # Safety
    /// As for [`Ep::receive_rest`](crate::Ep::receive_rest).
    pub unsafe fn receive_rest(
        &mut self,
        wire: &Wire,
        shared: &mut Shared,
        target: Local<'_>,
        token: Token,
    ) -> Result<Post, Status> {
        let Some(buffer) = self.buffer.as_mut().filter(|buffer| buffer.decoder.rest() > 0) else {
            return Ok(Post::Done);
        };
        if !std::mem::take(&mut self.has_rest) {
            return Err(Status::InvalidParam);
        }
        let mut left = buffer.decoder.rest();
        let fit = |span: Span| {
            let len = span.len().min(left);
            left -= len;
            span.slice(0, len)
        };
        let room = SpanList::from_iter(target.spans().map(fit));
        if room.is_empty() {
            return Ok(Post::Done);
        }
        buffer.placement = Some(Placement { target: room, gate: target.gate.cloned(), token });
        shared.counters.reads += 1;
        // If the stream has ended, the next round's read finds that out again.
        let (placed, buffered, result) = buffer.place(wire).unwrap_or_default();
        if let Some(result) = result {
            buffer.placement = None;
            if result.is_err() {
                shared.complete(token, result);
            }
        }
        self.account(wire, shared, placed, buffered);
        Ok(if result == Some(Ok(())) { Post::Done } else { Post::InFlight })
    }

    /// Fails the placement, if there is one, and forgets what was read.
    pub fn abandon(&mut self, shared: &mut Shared, status: Status) {
        if let Some(buffer) = &mut self.buffer {
            buffer.decoder.clear();
            if let Some(placement) = buffer.placement.take() {
                shared.complete(placement.token, Err(status));
            }
        }
        self.tidy(shared);
    }

    #[inline]
    fn tidy(&mut self, shared: &mut Shared) {
        shared.recv_buffers.give(self.buffer.take_if(|buffer| buffer.decoder.is_idle()));
    }
}

/// The bytes that went to the target and to the buffer, and the placement's result if it is over.
type Placed = (usize, usize, Option<Result<(), Status>>);

impl RecvBuffer {
    /// `None` if there is no memory for it.
    pub fn new() -> Option<Self> {
        Some(Self { decoder: Decoder::new()?, placement: None })
    }

    #[inline]
    fn next_message(&mut self, wire: &Wire) -> Result<Option<Frame>, TooLong> {
        loop {
            match self.decoder.next()? {
                Some(frame) if self.decoder.is_ack_request(&frame) => wire.link.acknowledge(),
                frame => return Ok(frame),
            }
        }
    }

    /// Reads into the placement's target, and with the same call a little of what follows.
    fn place(&mut self, wire: &Wire) -> Result<Placed, Errno> {
        let Some(Placement { target, gate, .. }) = &mut self.placement else { return Ok(Placed::default()) };
        let pass = gate.as_deref().map(Gate::enter);
        if matches!(pass, Some(None)) {
            return Ok((0, 0, Some(Err(Status::InvalidAddress))));
        }
        let spans = target.spans().iter().copied().chain([Span::of_mut(self.decoder.room(SHORT_READ))]);
        let spans: SmallVec<[_; 2]> = spans.take(MAX_SPANS).collect();
        // SAFETY: the room is ours, `receive_rest` was promised the target, and its gate is held.
        let len = unsafe { wire.link.read_spans(&spans) }?;
        let placed = target.advance(len);
        self.decoder.placed(placed);
        self.decoder.filled(len - placed);
        Ok((placed, len - placed, target.is_empty().then_some(Ok(()))))
    }
}
