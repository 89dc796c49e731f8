//! Fetching messages that were offered only for want of credit, before any receive has matched them.
//!
//! One keeps its place meanwhile, as a message that is [being given back](super::returns) does, and is then buffered
//! as if it had been sent eagerly.
#![allow(unsafe_code)]

use ucs::Status;
use ucs::mem::{Span, can_allocate};

use super::{Body, Matcher, MessageId};
use crate::data::Cursor;
use crate::engine::ledger::Ledger;
use crate::engine::op::{Op, Then};
use crate::engine::{EndpointId, OpId};
use crate::proto::credit;
use crate::proto::rndv::{self, Exposed};

/// A message on its way into a buffer.
#[derive(Debug)]
pub(crate) struct Prefetch {
    message: MessageId,
    from: EndpointId,
    buffer: Vec<u8>,
}

impl Matcher {
    /// Fetches such messages of `from`'s for as long as `credit` and memory last, and returns the credit that is left.
    pub fn prefetch(&mut self, ledger: &mut Ledger, from: EndpointId, mut credit: usize) -> usize {
        // As much again, for the operations and for whatever else arrives meanwhile.
        if credit == 0 || !can_allocate(credit.saturating_mul(2)) {
            return credit;
        }
        let mut position = 0;
        while let Some((message, len)) = self.unexpected.next_deferred(from, &mut position) {
            if len <= credit && ledger.make_room(from).is_ok() {
                credit -= len;
                self.fetch(ledger, Prefetch { message, from, buffer: vec![0; len] });
            }
        }
        credit
    }

    fn fetch(&mut self, ledger: &mut Ledger, mut prefetch: Prefetch) {
        let offer = self.unexpected.answer(prefetch.message, Body::Returning { waiter: OpId::NONE });
        let (from, len) = (prefetch.from, prefetch.buffer.len());
        ledger.endpoints[from].credit.buffered += credit::price(len);
        // SAFETY: the operation owns the buffer, whose bytes do not move, until it is over.
        let data = unsafe { Cursor::over(Span::of_mut(&mut prefetch.buffer)) };
        let op = ledger.insert(Op::new(0, data), None);
        ledger.bind(op, from);
        let queued = rndv::matched(ledger, op, offer, Exposed::default());
        ledger.ops[op.0].then = Then::Prefetched(Box::new(prefetch));
        ledger.release(op, queued);
    }

    /// Gives a message the bytes that have been fetched for it, or the reason that they could not be.
    pub fn prefetched(&mut self, ledger: &mut Ledger, prefetch: Prefetch, result: Result<(), Status>) {
        let Prefetch { message, from, buffer } = prefetch;
        let len = buffer.len();
        self.refill(ledger, message, (buffer, result), false);
        if let Some((_, _, body)) = self.unexpected.edit(message)
            && let Body::Returned(bytes, Ok(())) = body
        {
            *body = Body::Buffered(std::mem::take(bytes));
        } else {
            credit::released(ledger, from, len);
        }
    }
}
