//! The receiving half of a connection.
//!
//! It has a buffer only while it is in the middle of something. The socket is not read while the buffer may
//! hold a message, so the end of the stream is seen only after every message before it was delivered.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use rustix::io::Errno;
use ucs::Status;
use ucs::mem::{Gate, Span};

use super::Wire;
use crate::common::Notice;
use crate::tcp::buffer::BUFFER;
use crate::tcp::desk::Desk;
use crate::tcp::frame::{Decoder, Frame, MAX_SEND, PREFIX, TooLong};
use crate::{Local, Post, Token};

/// The size of a read while long frames are coming: whatever it takes of one has to be copied again.
const SIP: usize = 2 << 10;

/// Where the rest of a long frame is going.
struct Placement {
    /// What remains to be filled.
    target: Span,
    gate: Option<Arc<Gate>>,
    token: Token,
}

pub(in crate::tcp) struct Inbox {
    decoder: Decoder,
    placement: Option<Placement>,
}

#[derive(Default)]
pub(in crate::tcp) struct Receiver {
    inbox: Option<Box<Inbox>>,
    /// Reads are sips until so many bytes of short frames have come.
    wary: u32,
    /// A `Notice::Message` for the connection is in the event queue.
    is_noted: bool,
    /// The last frame's rest is still untouched.
    is_on_offer: bool,
}

impl Receiver {
    pub fn is_placing(&self) -> bool {
        self.inbox.as_ref().is_some_and(|inbox| inbox.placement.is_some())
    }

    /// Reads once, and says whether anything came.
    #[inline]
    pub fn read(&mut self, wire: &Wire, desk: &mut Desk) -> Result<bool, Errno> {
        if self.is_noted {
            return Ok(false);
        }
        self.is_on_offer = false;
        self.inbox = self.inbox.take().or_else(|| desk.inboxes.take());
        // With no memory, the bytes wait in the socket.
        let Some(inbox) = &mut self.inbox else { return Ok(false) };
        desk.counters.reads += 1;
        let (placed, buffered) = if inbox.placement.is_some() {
            let (placed, buffered, result) = inbox.place(wire)?;
            if let Some((placement, result)) =
                result.and_then(|result| Some((inbox.placement.take()?, result)))
            {
                desk.complete(placement.token, result);
            }
            (placed, buffered)
        } else {
            let limit = if self.wary > 0 { SIP + inbox.decoder.rest() } else { BUFFER };
            let len = wire.link.read(inbox.decoder.room(limit))?;
            inbox.decoder.filled(len);
            (0, len)
        };
        self.account(wire, desk, placed, buffered);
        Ok(placed + buffered > 0)
    }

    #[inline]
    fn account(&mut self, wire: &Wire, desk: &mut Desk, placed: usize, buffered: usize) {
        desk.counters.placed_bytes += placed as u64;
        if buffered > 0 {
            self.is_noted = true;
            desk.events.push(Notice::Message(wire.id, ()));
        } else {
            self.tidy(desk);
        }
    }

    /// The next message that has been read. After `None` or a frame with a rest, the notice is used up.
    #[inline]
    pub fn next(&mut self, wire: &Wire, desk: &mut Desk) -> Result<Option<Frame>, TooLong> {
        let frame = self.inbox.as_mut().map_or(Ok(None), |inbox| inbox.next_message(wire))?;
        match &frame {
            Some(Frame { data, rest }) => {
                desk.counters.received += 1;
                let len = data.len() + rest;
                self.wary =
                    if len > MAX_SEND { SIP as u32 } else { self.wary.saturating_sub((PREFIX + len) as u32) };
                self.is_on_offer = *rest > 0;
                self.is_noted = *rest == 0;
            }
            None => {
                self.is_noted = false;
                self.tidy(desk);
            }
        }
        Ok(frame)
    }

    #[inline]
    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        self.inbox.as_ref().map_or(&[], |inbox| inbox.decoder.bytes(range))
    }

    /// # Safety
    /// As for [`Ep::receive_rest`](crate::Ep::receive_rest).
    pub unsafe fn receive_rest(
        &mut self,
        wire: &Wire,
        desk: &mut Desk,
        target: Local<'_>,
        token: Token,
    ) -> Result<Post, Status> {
        let Some(inbox) = self.inbox.as_mut().filter(|inbox| inbox.decoder.rest() > 0) else {
            return Ok(Post::Done);
        };
        if !std::mem::take(&mut self.is_on_offer) {
            return Err(Status::InvalidParam);
        }
        let len = target.span.len().min(inbox.decoder.rest());
        if len == 0 {
            return Ok(Post::Done);
        }
        inbox.placement =
            Some(Placement { target: target.span.slice(0, len), gate: target.gate.cloned(), token });
        desk.counters.reads += 1;
        // If the stream has ended, the next round's read finds that out again.
        let (placed, buffered, result) = inbox.place(wire).unwrap_or_default();
        if let Some(result) = result {
            inbox.placement = None;
            if result.is_err() {
                desk.complete(token, result);
            }
        }
        self.account(wire, desk, placed, buffered);
        Ok(if result == Some(Ok(())) { Post::Done } else { Post::InFlight })
    }

    /// Fails the placement, if there is one, and forgets what was read.
    pub fn abandon(&mut self, desk: &mut Desk, status: Status) {
        if let Some(inbox) = &mut self.inbox {
            inbox.decoder.clear();
            if let Some(placement) = inbox.placement.take() {
                desk.complete(placement.token, Err(status));
            }
        }
        self.tidy(desk);
    }

    #[inline]
    fn tidy(&mut self, desk: &mut Desk) {
        desk.inboxes.give(self.inbox.take_if(|inbox| inbox.decoder.is_idle()));
    }
}

/// The bytes that went to the target and to the buffer, and the placement's result if it is over.
type Placed = (usize, usize, Option<Result<(), Status>>);

impl Inbox {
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

    /// Reads into the placement's target, and with the same call a sip of what follows.
    fn place(&mut self, wire: &Wire) -> Result<Placed, Errno> {
        let Some(Placement { target, gate, .. }) = &mut self.placement else { return Ok(Placed::default()) };
        let pass = gate.as_deref().map(Gate::enter);
        if matches!(pass, Some(None)) {
            return Ok((0, 0, Some(Err(Status::InvalidAddress))));
        }
        // SAFETY: the room is ours, `receive_rest` was promised the target, and its gate is held.
        let len = unsafe { wire.link.read_spans(&[*target, Span::of_mut(self.decoder.room(SIP))]) }?;
        let placed = len.min(target.len());
        *target = target.slice(placed, target.len() - placed);
        self.decoder.placed(placed);
        self.decoder.filled(len - placed);
        Ok((placed, len - placed, target.is_empty().then_some(Ok(()))))
    }
}
