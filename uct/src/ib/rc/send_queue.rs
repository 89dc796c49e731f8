//! One queue pair's work requests, from when they are chained until they are posted.
//!
//! Every request counts against its own queue and against the interface's total, which the completion queue was
//! sized for. Requests that no signalled one follows hold less than half of anything, so whatever runs short is
//! freed without a further post.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ucs::Status;
use ucs::mem::Span;

use super::exit::SharedQp;
use super::packet::MAX_PACKET;
use super::requests::{Entry, Purpose, RequestTable};
use super::sender::{Class, Sender};
use crate::common::reserve;
use crate::ib::buffers::{Buffer, BufferPool};
use crate::ib::verbs::{Qp, Work};
use crate::{Remote, Token};

/// Marks the id of a send-queue request. Its low half is the request's sequence number.
pub(super) const SEND: u64 = 1 << 63;
/// How many requests an endpoint can have waiting for their completion while the interface is crowded.
const CROWDED_SHARE: usize = 4;

pub(super) struct SendQueue {
    pub shared: Arc<SharedQp>,
    pub requests: RequestTable,
    /// The requests of the last entries, which the device has not seen.
    chain: Vec<Work>,
    /// The unused end of the last request's buffer, while more messages can be packed into it.
    tail: Span,
    /// Copied posts in the chain. They are complete once it has been posted.
    gathered: Vec<Token>,
    /// Posted requests that no signalled one follows.
    unsignalled: u32,
    must_signal: bool,
    must_fence: bool,
}

impl SendQueue {
    pub fn new(shared: Arc<SharedQp>) -> Self {
        let (requests, chain, gathered) = Default::default();
        Self {
            shared,
            requests,
            chain,
            tail: Span::EMPTY,
            gathered,
            unsignalled: 0,
            must_signal: false,
            must_fence: false,
        }
    }

    #[inline]
    pub fn qp(&self) -> &Qp {
        &self.shared.qp
    }

    /// Whether it takes a request. If not, one of its own is certain to be posted or to complete.
    #[inline]
    pub fn has_room(&self, class: Class, sender: &Sender) -> bool {
        let len = self.requests.entries.len();
        (len as u32) < class.share(sender.sizes.send_queue)
            && (len < self.unsignalled as usize + CROWDED_SHARE
                || class == Class::Control
                || !sender.is_crowded())
    }

    /// Whether there is memory for another request, and if it is `chained`, for its place and its completion.
    #[inline]
    pub fn reserve(&mut self, chained: bool, sender: &mut Sender) -> bool {
        reserve(&mut self.requests.entries, 1)
            && (!chained || self.chain.try_reserve(1).is_ok() && sender.reserve_completion())
    }

    /// How many requests wait for [`ring`](Self::ring).
    #[inline]
    pub fn chained(&self) -> usize {
        self.chain.len()
    }

    /// Adds a request to the chain. Both this queue and `sender` have room.
    ///
    /// # Safety
    /// The request's memory is the entry's buffer, or stays as it needs until the entry's token completes.
    #[inline]
    pub unsafe fn push(&mut self, mut work: Work, entry: Entry, sender: &mut Sender) {
        self.enter(&mut work, entry, sender);
        self.tail = Span::EMPTY;
        self.chain.push(work);
    }

    /// Posts a user's send by itself, while nothing is chained. Both this queue and `sender` have room.
    /// After an error its entry stays, as for [`ring`](Self::ring).
    ///
    /// # Safety
    /// Its bytes, of which there are some and no more than the queue pair copies, are readable during the call.
    #[inline]
    pub unsafe fn post_inline(&mut self, mut work: Work, sender: &mut Sender) -> io::Result<()> {
        self.enter(&mut work, Entry { purpose: Purpose::Messages, ..Entry::CONTROL }, sender);
        work.inline_up_to(self.qp().max_inline);
        if self.count_doorbell(1, false, sender) {
            work.signal();
        }
        // SAFETY: the request is inline, and the caller keeps its bytes readable during this call.
        unsafe { self.qp().post(std::slice::from_mut(&mut work)) }
    }

    /// Gives a request the next place in the request table.
    #[inline]
    fn enter(&mut self, work: &mut Work, entry: Entry, sender: &mut Sender) {
        work.set_id(SEND | u64::from(self.requests.end()));
        if std::mem::take(&mut self.must_fence) {
            work.fence();
        }
        match entry.purpose {
            Purpose::Control => {}
            Purpose::Messages => self.shared.has_messages.store(true, Ordering::Relaxed),
            _ => self.shared.has_accesses.store(true, Ordering::Relaxed),
        }
        self.must_signal |= entry.token != Token::NONE;
        self.requests.entries.push_back(entry);
        sender.outstanding += 1;
    }

    /// Adds a send that has no bytes.
    pub fn push_header(&mut self, word: u32, sender: &mut Sender) {
        // SAFETY: it has no memory.
        unsafe { self.push(Work::send(word), Entry::CONTROL, sender) };
    }

    /// Adds a signalled write of no bytes, which the peer's device acknowledges without telling its owner.
    pub fn push_probe(&mut self, sender: &mut Sender) {
        // SAFETY: it has no memory.
        unsafe { self.push(Work::write(Remote { address: 0, key: 0 }), Entry::CONTROL, sender) };
        self.signal();
    }

    /// Says that the last request sends the first `len` bytes of `buffer`, and that more may join them.
    #[inline]
    pub fn leave_open(&mut self, buffer: Buffer, len: usize) {
        self.tail = buffer.span.slice(len, MAX_PACKET - len);
    }

    /// Where more bytes can join the last request.
    #[inline]
    pub fn tail(&self) -> Span {
        self.tail
    }

    /// Adds the first `len` bytes of the [`tail`](Self::tail) to the last request.
    #[inline]
    pub fn extend(&mut self, len: usize) {
        self.tail = self.tail.slice(len, self.tail.len() - len);
        self.chain.last_mut().expect("only a chained request has a tail").extend(len);
    }

    /// Has `token` complete when the chain is posted. False without memory for that.
    #[inline]
    pub fn gather(&mut self, token: Token, sender: &mut Sender) -> bool {
        let taken = self.gathered.try_reserve(1).is_ok() && sender.reserve_completion();
        if taken {
            self.gathered.push(token);
            sender.riding += 1;
        }
        taken
    }

    /// Has the chain, which is not empty, end with a signalled request.
    pub fn signal(&mut self) {
        self.must_signal = true;
    }

    /// Has `token` complete with the last request, which is in the chain and has no token.
    pub fn complete_with_last(&mut self, token: Token) {
        self.requests.entries.back_mut().expect("a chained request").token = token;
        self.signal();
    }

    /// Holds the next request back until earlier reads and atomic operations are complete.
    pub fn fence(&mut self) {
        (self.must_fence, self.tail) = (true, Span::EMPTY);
    }

    /// Whether the outcome of the last request will be known without another one after it.
    pub fn can_signal_last(&self) -> bool {
        !self.chain.is_empty() || self.unsignalled == 0
    }

    /// Posts the chain with one doorbell. After an error, what was gathered has failed, and the entries stay
    /// until a later request's completion retires them.
    #[inline]
    pub fn ring(&mut self, sender: &mut Sender) -> io::Result<()> {
        let count = self.chain.len();
        if count == 0 {
            return Ok(());
        }
        let first = self.requests.entries.len() - count;
        let mut holds_buffer = false;
        for (work, entry) in self.chain.iter_mut().zip(self.requests.entries.range_mut(first..)) {
            if work.inline_up_to(self.shared.qp.max_inline) {
                // Nothing takes it from the pool before the post below has copied it.
                entry.buffer.take().into_iter().for_each(|buffer| sender.pool.give(buffer));
            }
            holds_buffer |= entry.buffer.is_some();
        }
        if self.count_doorbell(count as u32, holds_buffer, sender) {
            self.chain[count - 1].signal();
        }
        // SAFETY: each request's memory is its entry's buffer, which is kept until it is retired, or was lent to `push`
        // until its token completes.
        let posted = unsafe { self.shared.qp.post(&mut self.chain) };
        self.chain.clear();
        self.tail = Span::EMPTY;
        self.settle_gathered(if posted.is_ok() { Ok(0) } else { Err(Status::Io) }, sender);
        posted
    }

    /// Accounts for a doorbell with `count` requests, and says whether the last has to be signalled.
    #[inline]
    fn count_doorbell(&mut self, count: u32, holds_buffer: bool, sender: &mut Sender) -> bool {
        self.unsignalled += count;
        let signals = std::mem::take(&mut self.must_signal)
            || self.unsignalled >= sender.sizes.send_queue / 2
            || sender.outstanding >= sender.sizes.send_total / 2
            || (holds_buffer && sender.pool.taken() >= BufferPool::GROWTH / 2);
        if signals {
            self.unsignalled = 0;
        }
        sender.counts.count(count.into(), signals);
        signals
    }

    /// Frees the memory of a queue that has no requests.
    pub fn rest(&mut self) {
        if self.requests.is_empty() {
            (self.requests.entries, self.chain, self.gathered) = Default::default();
        }
    }

    /// Forgets the chain, whose entries then wait as after a failed [`ring`](Self::ring).
    pub fn drop_chain(&mut self, status: Status, sender: &mut Sender) {
        self.chain.clear();
        self.tail = Span::EMPTY;
        self.settle_gathered(Err(status), sender);
    }

    #[inline]
    fn settle_gathered(&mut self, result: Result<u64, Status>, sender: &mut Sender) {
        sender.riding -= self.gathered.len();
        self.gathered.drain(..).for_each(|token| _ = sender.events.complete(token, result));
    }
}
