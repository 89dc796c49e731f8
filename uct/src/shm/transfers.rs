//! One connection's puts, gets, fences and flushes, which take effect in the order posted.
//!
//! No call copies more than a few chunks or waits for the peer. A transfer completes, even with a failure,
//! only once the peer holds none of its chunks or has closed or died.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use ucs::Status;

use super::channel::Channel;
use super::job::{MAX_CHUNK, Share, Transfer};
use super::shared::Shared;
use crate::{Post, Token};

type Outcome = Result<(), Status>;

/// The most operations that one round finishes.
const BATCH: usize = 16;

enum Op {
    Copy(Transfer, Token),
    Flush(Token),
    Fence,
}

pub(super) struct Transfers {
    queue: VecDeque<Op>,
    /// Whether the first in the queue is open as the connection's job, and how it has fared so far.
    job: Option<Outcome>,
    /// What everything fails with, once the connection is ending.
    aborted: Option<Status>,
    fences: usize,
    share: Share,
}

impl Default for Transfers {
    fn default() -> Self {
        Self { queue: VecDeque::new(), job: None, aborted: None, fences: 0, share: Share::HALF }
    }
}

impl Transfers {
    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether messages must wait for transfers.
    pub(super) fn is_fenced(&self) -> bool {
        self.fences > 0
    }

    /// Whether [`advance`](Self::advance) has something to do.
    pub(super) fn is_ready(&self, channel: &Channel) -> bool {
        let claims = channel.words.our_work().job.claims();
        !self.is_idle()
            && (self.job.is_none() || claims.is_open() || !claims.helped || channel.peer.is_none())
    }

    /// Makes room for one more operation, its completion and a fence after it, and says whether there was memory.
    pub(super) fn reserve(&mut self, shared: &mut Shared) -> bool {
        self.queue.try_reserve(2).is_ok() && shared.notices.reserve(BATCH + 1)
    }

    /// # Safety
    /// As for [`Ep::put`](crate::Ep::put) or [`Ep::get`](crate::Ep::get).
    pub(super) unsafe fn post(
        &mut self,
        transfer: Transfer,
        token: Token,
        channel: &mut Channel,
        shared: &mut Shared,
    ) -> Post {
        match self.is_idle().then(|| self.run(transfer, channel, shared)).flatten() {
            Some(Ok(())) => return Post::Done,
            Some(failure) => complete(token, failure, shared),
            None => self.queue.push_back(Op::Copy(transfer, token)),
        }
        Post::InFlight
    }

    /// Queues a flush behind the operations that are in the queue.
    pub(super) fn flush(&mut self, token: Token) -> Post {
        self.queue.push_back(Op::Flush(token));
        Post::InFlight
    }

    /// Queues a fence behind the operations that are in the queue.
    pub(super) fn fence(&mut self) {
        if !matches!(self.queue.back(), Some(Op::Fence)) {
            self.fences += 1;
            self.queue.push_back(Op::Fence);
        }
    }

    /// Starts nothing more, and fails with `status` whatever is not complete.
    pub(super) fn abort(&mut self, status: Status, channel: &Channel) {
        self.aborted.get_or_insert(status);
        if let Some(outcome) = &mut self.job {
            let claims = channel.words.our_work().job.claims();
            if claims.is_open() || claims.helped {
                *outcome = outcome.and(Err(status));
                channel.words.our_work().job.cancel();
            }
        }
    }

    pub(super) fn advance(&mut self, channel: &mut Channel, shared: &mut Shared) {
        for _ in 0..BATCH {
            let unless_aborted = self.aborted.map_or(Ok(()), Err);
            match self.queue.front() {
                None => return,
                Some(Op::Fence) => self.fences -= 1,
                Some(&Op::Flush(token)) => complete(token, unless_aborted, shared),
                Some(&Op::Copy(_, token)) if self.job.is_none() && unless_aborted.is_err() => {
                    complete(token, unless_aborted, shared);
                }
                Some(&Op::Copy(transfer, token)) => {
                    let Some(outcome) = self.run(transfer, channel, shared) else { return };
                    complete(token, outcome, shared);
                }
            }
            self.queue.pop_front();
            // The owner hears of what is complete before the next long copy, since the peer may be waiting.
            let long = matches!(self.queue.front(), Some(Op::Copy(next, _)) if is_job(next, shared));
            if long && self.aborted.is_none() {
                return;
            }
        }
    }

    /// Copies some or all of `transfer`, which is first in line, and gives its outcome once it is over.
    fn run(&mut self, transfer: Transfer, channel: &mut Channel, shared: &mut Shared) -> Option<Outcome> {
        let copy = |chunk: Transfer, channel: &mut Channel, shared: &mut Shared| {
            // SAFETY: the caller of `post` keeps the local bytes, and the peer its own, until the transfer completes.
            unsafe { channel.copy(chunk.way, [chunk.pair()], &mut shared.counters) }
        };
        let mut outcome = match self.job {
            Some(outcome) => outcome,
            None if !is_job(&transfer, shared) => return Some(copy(transfer, channel, shared)),
            None => {
                let first = channel.words.our_work().job.open(transfer, self.share);
                if transfer.len >= shared.settings.split_threshold {
                    channel.invite(transfer.len);
                }
                let outcome = copy(first, channel, shared);
                self.share.adjust(channel.words.our_work().job.claims());
                outcome
            }
        };
        if outcome.is_ok()
            && let Some(chunk) = channel.words.our_work().job.claim_front(transfer)
        {
            outcome = copy(chunk, channel, shared);
        }
        let job = &channel.words.our_work().job;
        if outcome.is_err() {
            job.cancel();
        }
        let claims = job.claims();
        let over = !claims.is_open() && (!claims.helped || channel.peer.is_none());
        self.job = (!over).then_some(outcome);
        over.then_some(outcome)
    }
}

/// Whether `transfer` goes in chunks: to share it, or to keep each call short.
fn is_job(transfer: &Transfer, shared: &Shared) -> bool {
    transfer.len >= shared.settings.split_threshold.clamp(1, 2 * MAX_CHUNK)
}

fn complete(token: Token, outcome: Outcome, shared: &mut Shared) {
    shared.notices.complete(token, outcome.map(|()| 0));
}
