//! What is kept for each work request of a queue pair until it is known to be over.
//!
//! Requests finish in order, so one completion retires all before it.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use ucs::Status;
use ucs::mem::{Span, copy};

use super::sender::Sender;
use crate::Token;
use crate::common::reserve;
use crate::ib::buffers::Buffer;

/// What a request is for, and so what its success leads to.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// The transport's own.
    Control,
    /// A user's messages, whose arrival a returned credit proves too.
    Messages,
    /// A put or a get, with nothing more to do.
    Transfer,
    /// A get into the request's buffer, to be copied here.
    CopyTo(Span),
    /// An atomic operation, whose result is in the request's buffer.
    Fetch,
}

/// What is kept for a request until it is over.
pub(super) struct Entry {
    pub purpose: Purpose,
    /// Completed when it is over, or `NONE`.
    pub token: Token,
    pub buffer: Option<Buffer>,
}

impl Entry {
    pub const CONTROL: Self = Self { purpose: Purpose::Control, token: Token::NONE, buffer: None };
}

/// How the posts that are retired after a failure end.
#[derive(Clone, Copy)]
pub(super) struct Failure {
    /// The last one retired.
    pub last: Status,
    /// Those before it, unless they are known to have succeeded.
    pub earlier: Option<Status>,
    /// Flushes.
    pub flush: Status,
}

/// The requests that are not known to be over, and the flushes that wait for them.
#[derive(Default)]
pub(super) struct RequestTable {
    pub entries: VecDeque<Entry>,
    /// The sequence number of the first entry.
    first: u32,
    /// Each completes with the request that has its sequence number.
    #[expect(clippy::box_collection, reason = "it keeps idle endpoints small")]
    flushes: Option<Box<VecDeque<(u32, Token)>>>,
}

impl RequestTable {
    /// The sequence number of the next request.
    #[inline]
    pub fn end(&self) -> u32 {
        self.first.wrapping_add(self.entries.len() as u32)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether something that a user posted may not have reached the peer.
    pub fn has_transfers(&self) -> bool {
        self.entries.iter().any(|entry| !matches!(entry.purpose, Purpose::Control))
    }

    /// Whether a user is waiting for a completion.
    pub fn is_awaited(&self) -> bool {
        self.flushes.as_ref().is_some_and(|flushes| !flushes.is_empty()) || self.has_tokens()
    }

    fn has_tokens(&self) -> bool {
        self.entries.iter().any(|entry| entry.token != Token::NONE)
    }

    /// Whether there is memory for another flush.
    pub fn reserve_flush(&mut self) -> bool {
        reserve(self.flushes.get_or_insert_default(), 1)
    }

    /// Has `token` complete with the last request, of which there is one.
    pub fn add_flush(&mut self, token: Token, sender: &mut Sender) {
        let last = self.end().wrapping_sub(1);
        self.flushes.get_or_insert_default().push_back((last, token));
        sender.riding += 1;
    }

    /// Completes the flushes, now that the peer has shown in another way that it has everything, unless they would
    /// overtake an earlier post's completion.
    pub fn finish_flushes(&mut self, sender: &mut Sender) {
        if !self.has_tokens()
            && let Some(flushes) = &mut self.flushes
        {
            sender.riding -= flushes.len();
            flushes.drain(..).for_each(|(_, token)| _ = sender.events.complete(token, Ok(0)));
        }
    }

    /// Retires the request whose completion is called `id`, and all before it.
    #[inline]
    pub fn retire(&mut self, id: u64, failure: Option<Failure>, sender: &mut Sender) {
        let before = (id as u32).wrapping_sub(self.first) as usize;
        if before >= self.entries.len() {
            return;
        }
        for _ in 0..before {
            self.retire_first(failure.and_then(|failure| Some((failure.earlier?, failure.flush))), sender);
        }
        self.retire_first(failure.map(|failure| (failure.last, failure.flush)), sender);
    }

    /// Fails everything. The queue pair has been destroyed.
    pub fn abandon(&mut self, status: Status, sender: &mut Sender) {
        while !self.is_empty() {
            self.retire_first(Some((status, status)), sender);
        }
    }

    /// `failure` has the status for the request, and that for flushes.
    #[inline]
    fn retire_first(&mut self, failure: Option<(Status, Status)>, sender: &mut Sender) {
        let Some(Entry { purpose, token, buffer }) = self.entries.pop_front() else { return };
        let result = match (failure, purpose, buffer) {
            (Some((status, _)), ..) => Err(status),
            (None, Purpose::CopyTo(target), Some(buffer)) => {
                // SAFETY: the device has filled the buffer, and the target is writable until `token` completes.
                unsafe { copy(buffer.span.as_ptr(), target.as_ptr(), target.len()) };
                Ok(0)
            }
            // SAFETY: the device has put the word at the buffer's start, which is aligned.
            (None, Purpose::Fetch, Some(buffer)) => Ok(unsafe { buffer.span.as_ptr().cast::<u64>().read() }),
            _ => Ok(0),
        };
        sender.events.complete(token, result);
        buffer.into_iter().for_each(|buffer| sender.pool.give(buffer));
        while let Some(flushes) = &mut self.flushes
            && let Some((_, token)) = flushes.pop_front_if(|(sequence, _)| *sequence == self.first)
        {
            sender.riding -= 1;
            sender.events.complete(token, failure.map_or(Ok(0), |(_, status)| Err(status)));
        }
        self.first = self.first.wrapping_add(1);
        sender.outstanding -= 1;
    }
}
