//! An operation that has started, as a future.
//!
//! It holds the operation's buffer, and hands that to the worker if it goes first. Forgotten, it leaks the buffer,
//! whose bytes then stay valid for good.

use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use ucs::Result;

use super::buffer::Erased;
use super::hub::Hub;
use super::hub::tickets::{Fate, Ticket};
use super::post::{self, Started};
use super::report::Report;
use crate::{Mode, Outcome, Single};

/// An operation that has started, and will give a `T`. See [`Outcome`] for what that is.
///
/// Await it on any executor, [`wait`](Self::wait) for it, hand it to a
/// [`CompletionQueue`](crate::CompletionQueue), or [`detach`](Self::detach) it.
///
/// # Cancel safety
/// Dropping a request [cancels](Self::cancel) it, and the worker drops the buffer after its last use. What could not
/// be taken back goes on unseen: a message is sent whole or not at all, but one that a receive has already matched
/// is lost. To lose nothing, await `&mut request` in `select!` or under a timeout, then cancel it and await it.
#[doc(alias = "ucs_status_ptr_t", alias = "ucp_request_free")]
#[must_use = "dropping a request cancels it; await it, or call `wait` or `detach`"]
pub struct Request<T: Outcome, M: Mode = Single> {
    /// Leaked, not dropped, if the worker cannot be reached to take it.
    kept: ManuallyDrop<Option<T::Kept>>,
    erase: fn(T::Kept) -> Option<Erased>,
    stage: Stage<M>,
}

enum Stage<M: Mode> {
    Over(Report),
    Pending(Hub<M>, Ticket),
    Taken,
}

impl<T: Outcome, M: Mode> Request<T, M> {
    #[inline(always)]
    pub(super) fn new(
        hub: &Hub<M>,
        kept: T::Kept,
        erase: fn(T::Kept) -> Option<Erased>,
        started: Started,
    ) -> Self {
        let stage = match started {
            Started::Over(report) => Stage::Over(report),
            Started::Pending(ticket) => Stage::Pending(hub.clone(), ticket),
        };
        Self { kept: ManuallyDrop::new(Some(kept)), erase, stage }
    }

    /// Blocks until it is over, making progress meanwhile.
    ///
    /// # Errors
    /// The operation's, or `TimedOut` after the worker's [timeout](crate::Worker::set_timeout).
    #[inline(always)]
    pub fn wait(mut self) -> Result<T, T::Failure> {
        let report = match &self.stage {
            Stage::Pending(hub, ticket) => Some(post::wait(hub, *ticket)),
            _ => None,
        };
        self.finish(report)
    }

    /// Whether it is over, so that waiting for it takes no time. This makes no progress.
    #[doc(alias = "ucp_request_check_status")]
    #[inline]
    pub fn is_finished(&self) -> bool {
        match &self.stage {
            Stage::Pending(hub, ticket) => hub.peek(|state| state.tickets[*ticket].op.is_none()),
            _ => true,
        }
    }

    /// Asks for it to fail with `Canceled`. Its result tells whether it did.
    ///
    /// That works at once for a receive with no message yet, and for a send of which nothing has left. A tagged
    /// send that waits for its receive is taken back when the peer next makes progress, unless it has been matched
    /// by then. Any other operation goes on.
    #[doc(alias = "ucp_request_cancel")]
    pub fn cancel(&self) {
        if let Stage::Pending(hub, ticket) = &self.stage {
            hub.enter(|state| state.cancel(state.tickets[*ticket].op));
        }
    }

    /// Lets it go on unwatched, as the worker makes progress. The worker drops the buffer after its last use.
    ///
    /// # Errors
    /// If it has failed already. Only its [`Scope`](crate::Scope), if it has one, hears of a later failure.
    #[inline(always)]
    pub fn detach(mut self) -> Result<()> {
        let report = self.hand_over(Fate::Detached);
        drop(self.kept.take());
        report.map_or(Ok(()), Report::result)
    }

    /// Leaves it to the completion queue in `fate`, or returns what that needs if it is over already.
    #[inline(always)]
    pub(super) fn enqueue(mut self, worker: u64, fate: Fate) -> Option<(Report, Option<Erased>)> {
        if let Stage::Pending(hub, _) = &self.stage {
            assert!(hub.peek(|state| state.engine.id()) == worker, "the request is another worker's");
        }
        Some((self.hand_over(fate)?, self.kept.take().and_then(self.erase)))
    }

    /// Leaves the operation and its buffer to the worker, or returns its report if it is over.
    #[inline(always)]
    fn hand_over(&mut self, fate: Fate) -> Option<Report> {
        match std::mem::replace(&mut self.stage, Stage::Taken) {
            Stage::Over(report) => Some(report),
            Stage::Pending(hub, ticket) => hub.enter(|state| {
                let report = state.tickets.redeem(ticket);
                if report.is_none() {
                    state.adopt(ticket, fate, self.kept.take().and_then(self.erase));
                }
                report
            }),
            Stage::Taken => None,
        }
    }

    /// Ends it, with the `report` that its ticket was redeemed for if it had one.
    #[inline(always)]
    fn finish(&mut self, report: Option<Report>) -> Result<T, T::Failure> {
        match (std::mem::replace(&mut self.stage, Stage::Taken), report, self.kept.take()) {
            (Stage::Over(report), _, Some(kept)) | (_, Some(report), Some(kept)) => T::finish(kept, report),
            _ => panic!("a request was awaited again after it had given its result"),
        }
    }

    #[inline(never)]
    fn abandon(&mut self) {
        self.hand_over(Fate::Dropped);
        drop(self.kept.take());
    }
}

impl<T: Outcome, M: Mode> Future for Request<T, M> {
    type Output = Result<T, T::Failure>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let report = match self.stage {
            Stage::Pending(ref hub, ticket) => match T::IS_RECEIVE.then(|| hub.sprint(ticket, cx.waker())) {
                Some(Some(report)) => Some(report),
                _ => Some(ready!(hub.poll_ticket(ticket, cx.waker()))),
            },
            _ => None,
        };
        Poll::Ready(self.finish(report))
    }
}

impl<T: Outcome, M: Mode> Unpin for Request<T, M> {}

impl<T: Outcome, M: Mode> Drop for Request<T, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Taken) {
            self.abandon();
        }
    }
}

impl<T: Outcome, M: Mode> fmt::Debug for Request<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("is_finished", &self.is_finished()).finish_non_exhaustive()
    }
}
