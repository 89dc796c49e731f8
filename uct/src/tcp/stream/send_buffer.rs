//! What a connection has taken and not yet written.
//!
//! Bytes leave in the order in which they were posted, and a post completes only once its last byte has left.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use rustix::io::Errno;
use smallvec::SmallVec;
use ucs::Status;
use ucs::mem::{Gate, Span, SpanList};

use crate::tcp::buffer::{BUFFER, Buffer};
use crate::tcp::frame::{ACK_REQUEST, MAX_PADDING, PREFIX, prefix};
use crate::tcp::net::{Link, MAX_SPANS};
use crate::{Local, Token};

/// The most zero-copy payloads that wait at once.
const MAX_PAYLOADS: usize = 64;
/// What is sent in place of a payload whose gate has closed.
static ZEROS: [u8; 64 << 10] = [0; _];

/// What remains of a zero-copy payload.
struct Payload {
    /// It follows the buffer's bytes up to here.
    after: usize,
    spans: SpanList,
    gate: Option<Arc<Gate>>,
    /// The stream's length at its end.
    end: u64,
}

/// A post that is complete once the stream is `end` bytes long.
pub(super) struct Mark {
    end: u64,
    pub token: Token,
    pub result: Result<(), Status>,
    /// It is a flush, which then has still to wait for the peer's kernel.
    pub is_flush: bool,
}

pub(in crate::tcp) struct SendBuffer {
    /// Prefixes, headers and copied messages. Those in `start..end` are waiting.
    buffer: Buffer,
    start: usize,
    end: usize,
    /// The link's tail is a copy of this many bytes of the buffer.
    mirrored: usize,
    /// The memory for that copy, while there is none.
    spare: Vec<u8>,
    payloads: VecDeque<Payload>,
    marks: VecDeque<Mark>,
    taken: u64,
    written: u64,
}

impl SendBuffer {
    /// `None` if there is no memory for it.
    pub fn new() -> Option<Self> {
        let (buffer, (spare, payloads, marks)) = (Buffer::new()?, Default::default());
        Some(Self { buffer, start: 0, end: 0, mirrored: 0, spare, payloads, marks, taken: 0, written: 0 })
    }

    /// How many bytes are waiting.
    #[inline]
    pub fn backlog(&self) -> usize {
        (self.taken - self.written) as usize
    }

    /// Whether it can take a frame of which `copied` bytes are copied.
    #[inline]
    pub fn fits(&self, copied: usize) -> bool {
        self.end + PREFIX + MAX_PADDING + copied <= BUFFER && self.payloads.len() < MAX_PAYLOADS
    }

    /// Makes room for one more mark, and says whether there was memory for that.
    #[inline]
    pub fn reserve_mark(&mut self) -> bool {
        self.marks.try_reserve(1).is_ok()
    }

    /// The send buffer is empty.
    pub fn push_ack_request(&mut self) {
        self.buffer[..ACK_REQUEST.len()].copy_from_slice(&ACK_REQUEST);
        self.end = ACK_REQUEST.len();
        self.taken += ACK_REQUEST.len() as u64;
    }

    /// Where a copied message of `len` bytes that [fits](Self::fits) goes.
    #[inline]
    pub fn room(&mut self, len: usize) -> &mut [u8] {
        &mut self.buffer[self.end + PREFIX..][..len]
    }

    /// Takes the first `len` bytes of that [room](Self::room) as a message.
    #[inline]
    pub fn push(&mut self, len: usize) {
        self.buffer[self.end..][..PREFIX].copy_from_slice(&prefix(len, 0));
        self.end += PREFIX + len;
        self.taken += (PREFIX + len) as u64;
    }

    /// # Safety
    /// The payload stays readable until it has been written or the send buffer is cleared, or its gate closes.
    pub unsafe fn push_zcopy(&mut self, header: &[u8], payload: Local<'_>) {
        // The kernel starts a write on a fresh page, and copies several times slower on some processors if the
        // payload lands a few bytes further into its page than it came from. So it keeps its place in a line.
        let padding =
            payload.span.address().wrapping_sub(self.backlog() + PREFIX + header.len()) % (MAX_PADDING + 1);
        let (front, spans) = (PREFIX + padding + header.len(), SpanList::from_iter(payload.spans()));
        let (head, body) = self.buffer[self.end..][..front].split_at_mut(PREFIX);
        head.copy_from_slice(&prefix(header.len() + spans.len(), padding));
        body[..padding].fill(0);
        body[padding..].copy_from_slice(header);
        self.end += front;
        self.taken += (front + spans.len()) as u64;
        if !spans.is_empty() {
            let gate = payload.gate.cloned();
            self.payloads.push_back(Payload { after: self.end, spans, gate, end: self.taken });
        }
    }

    /// Has `token` complete once everything taken so far has been written.
    #[inline]
    pub fn mark(&mut self, token: Token) {
        if token != Token::NONE {
            self.marks.push_back(Mark { end: self.taken, token, result: Ok(()), is_flush: false });
        }
    }

    /// The same, for a flush.
    pub fn mark_flush(&mut self, token: Token) {
        self.marks.push_back(Mark { end: self.taken, token, result: Ok(()), is_flush: true });
    }

    /// Writes as much as one system call takes.
    #[inline]
    pub fn write(&mut self, link: &Link) -> Result<(), Errno> {
        if self.mirrored == 0 { self.write_once(link) } else { self.write_mirrored(link) }?;
        if self.backlog() == 0 {
            (self.start, self.end) = (0, 0);
        }
        Ok(())
    }

    #[inline]
    fn write_once(&mut self, link: &Link) -> Result<(), Errno> {
        if self.payloads.is_empty() {
            let len = link.write(&self.buffer[self.start..self.end])?;
            self.start += len;
            self.written += len as u64;
        } else {
            let len = self.write_gathered(link)?;
            self.advance(len);
        }
        Ok(())
    }

    /// Keeps in step with an exit, which may be writing the same bytes on another thread.
    #[inline(never)]
    fn write_mirrored(&mut self, link: &Link) -> Result<(), Errno> {
        let mut tail = link.tail();
        if tail.is_handed_over {
            return Ok(());
        }
        self.advance(tail.written - self.start);
        self.write_once(link)?;
        tail.written = self.start;
        if self.start >= self.mirrored {
            (self.mirrored, self.spare) = (0, mem::take(&mut *tail).bytes);
            self.spare.clear();
        }
        Ok(())
    }

    fn write_gathered(&mut self, link: &Link) -> Result<usize, Errno> {
        let mut spans = SmallVec::<[Span; 2 * MAX_PAYLOADS + 1]>::new();
        let mut passes = SmallVec::<[_; MAX_PAYLOADS]>::new();
        let (mut from, mut to) = (self.start, self.end);
        for payload in &self.payloads {
            spans.push(Span::of(&self.buffer[from..payload.after]));
            from = payload.after;
            match payload.gate.as_deref().map(Gate::enter) {
                Some(None) => {
                    if let Some(mark) = self.marks.iter_mut().find(|mark| mark.end == payload.end) {
                        mark.result = Err(Status::InvalidAddress);
                    }
                    spans.push(Span::of(&ZEROS[..payload.spans.len().min(ZEROS.len())]));
                    to = from;
                    break;
                }
                pass => passes.extend(pass),
            }
            spans.extend_from_slice(payload.spans.spans());
            if spans.len() >= MAX_SPANS {
                break;
            }
        }
        spans.push(Span::of(&self.buffer[from..to]));
        spans.truncate(MAX_SPANS);
        // SAFETY: each span is our own, or a payload that `push_zcopy` was promised and whose gate is held.
        unsafe { link.write_spans(&spans) }
    }

    fn advance(&mut self, mut len: usize) {
        self.written += len as u64;
        while let Some(payload) = self.payloads.front_mut() {
            let copied = len.min(payload.after - self.start);
            self.start += copied;
            len -= copied + payload.spans.advance(len - copied);
            if !payload.spans.is_empty() {
                return;
            }
            self.payloads.pop_front();
        }
        self.start += len;
    }

    /// The next post whose bytes have all been written.
    #[inline]
    pub(super) fn completed(&mut self) -> Option<Mark> {
        self.marks.pop_front_if(|mark| mark.end <= self.written)
    }

    #[inline]
    pub fn has_payloads(&self) -> bool {
        !self.payloads.is_empty()
    }

    /// Makes room to mirror one more message of `len` bytes, and says whether there was memory for that.
    #[inline]
    pub fn reserve_mirror(&mut self, link: &Link, len: usize) -> bool {
        let more = self.end + PREFIX + len - self.mirrored;
        if self.mirrored == 0 { self.spare.try_reserve(more) } else { link.tail().bytes.try_reserve(more) }
            .is_ok()
    }

    /// Copies to the link's tail the waiting bytes that need no caller's buffer: those before the first payload.
    #[inline(never)]
    pub fn mirror(&mut self, link: &Link) {
        let end = self.payloads.front().map_or(self.end, |payload| payload.after);
        if end > self.start {
            let mut tail = link.tail();
            if self.mirrored == 0 {
                (tail.bytes, tail.written) = (mem::take(&mut self.spare), self.start);
            }
            tail.bytes.extend_from_slice(&self.buffer[mem::replace(&mut self.mirrored, end)..end]);
        }
    }

    /// Forgets what is waiting, and gives the posts that will never complete.
    pub fn clear(&mut self) -> impl Iterator<Item = Token> {
        self.payloads.clear();
        (self.start, self.end, self.mirrored, self.written) = (0, 0, 0, self.taken);
        self.marks.drain(..).map(|mark| mark.token)
    }
}
