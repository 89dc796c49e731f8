//! An operation that has started, as a future.
//!
//! It holds the operation's buffer, and hands that to the worker if it goes first. Forgotten, it leaks the buffer,
//! whose bytes then stay valid for good.
//!
//! No field has a destructor or a niche, so that what is over at once costs a few stores and no copy of the whole.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use ucs::Result;

use super::buffer::Erased;
use super::hub::tickets::{Fate, Ticket};
use super::hub::{Hub, callbacks};
use super::post::Started;
use super::report::{Operation, Report, Success};
use crate::raw::{self, EndpointId};
use crate::{Mode, Outcome, Single};

/// An operation that has started, and will give a `T`. See [`Outcome`] for what that is.
///
/// Await it on any executor, [`wait`](Self::wait) for it, hand it to a
/// [`CompletionQueue`](crate::CompletionQueue), or [`detach`](Self::detach) it.
///
/// # Cancel safety
/// Dropping a request [cancels](Self::cancel) it, and the worker drops the buffer after its last use. What could not
/// be taken back goes on unseen, so a message is sent whole or not at all.
///
/// A receive loses nothing by being dropped, as under `select!` or a timeout. A message that it has matched is copied
/// back out of its buffer, and waits in its old place for the next receive; the sender sees it as received. For that,
/// a receive into [`Packed`](crate::Packed) or into too short a buffer holds a copy of its message until it is awaited.
/// Such copies of truncated messages take up to 64 MiB. Past that, the next receive fails with `Truncated` too.
#[doc(alias = "ucs_status_ptr_t", alias = "ucp_request_free")]
#[must_use = "dropping a request cancels it; await it, or call `wait` or `detach`"]
pub struct Request<T: Outcome, M: Mode = Single> {
    /// Initialised until the stage is `Taken`. It is leaked if the worker cannot be reached to take it.
    kept: MaybeUninit<T::Kept>,
    erase: fn(T::Kept) -> Option<Erased>,
    /// Initialised while the stage [needs it](Self::needs_hub).
    hub: MaybeUninit<Hub<M>>,
    room: T::Room,
    stage: Stage,
}

#[derive(Clone, Copy)]
#[repr(usize)]
enum Stage {
    Worked(Success, Operation),
    /// It is pending, or its report waits with its ticket.
    Ticketed(Ticket),
    /// There was no memory for a ticket, so it never started.
    Refused(Operation, EndpointId),
    Taken,
}

impl<T: Outcome, M: Mode> Request<T, M> {
    #[inline(always)]
    pub(super) fn new(
        hub: &Hub<M>,
        (kept, room): (T::Kept, T::Room),
        erase: fn(T::Kept) -> Option<Erased>,
        started: Started,
    ) -> Self {
        let stage = match started {
            Started::Worked(operation, success) => Stage::Worked(success, operation),
            Started::Ticketed(ticket) => Stage::Ticketed(ticket),
            Started::Refused(operation, endpoint) => Stage::Refused(operation, endpoint),
        };
        let hub = if Self::needs_hub(stage) { MaybeUninit::new(hub.clone()) } else { MaybeUninit::uninit() };
        Self { kept: MaybeUninit::new(kept), erase, hub, room, stage }
    }

    /// A receive needs its worker even when it is over, to give its message back.
    #[inline(always)]
    fn needs_hub(stage: Stage) -> bool {
        match stage {
            Stage::Ticketed(_) => true,
            Stage::Worked(..) | Stage::Refused(..) => T::IS_RECEIVE,
            Stage::Taken => false,
        }
    }

    #[inline(always)]
    fn hub(&self) -> &Hub<M> {
        assert!(Self::needs_hub(self.stage));
        // SAFETY: the stage needs it, and so it is initialised.
        unsafe { self.hub.assume_init_ref() }
    }

    /// Whether it worked within its post.
    #[inline(always)]
    pub(super) fn has_worked(&self) -> bool {
        matches!(self.stage, Stage::Worked(..))
    }

    /// Has a receive keep the `active` message from an inbox that it is for, to put that back if it is dropped.
    pub(super) fn hold(&mut self, active: (u64, raw::ActiveMessage)) {
        let stage = self.stage;
        self.stage = self.hub().enter(|state| {
            let ticket = match stage {
                Stage::Ticketed(ticket) => ticket,
                Stage::Worked(success, operation) if state.reserve_ticket() => {
                    state.tickets.issue_over(success.report(operation))
                }
                _ => {
                    callbacks::discard(&mut state.engine, active.1);
                    return stage;
                }
            };
            state.tickets[ticket].active = Some(active);
            Stage::Ticketed(ticket)
        });
    }

    /// Blocks until it is over, making progress meanwhile.
    ///
    /// # Errors
    /// The operation's, or `TimedOut` after the worker's [timeout](crate::Worker::set_timeout).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait(mut self) -> Result<T, T::Failure> {
        match self.stage {
            Stage::Worked(success, _) => Ok(T::succeed(self.take_kept(), success)),
            Stage::Ticketed(ticket) => {
                let report = self.hub().wait(ticket);
                self.finish(report)
            }
            Stage::Refused(operation, endpoint) => self.finish(Report::no_memory(operation, endpoint)),
            Stage::Taken => spent(),
        }
    }

    /// Whether it is over, so that waiting for it takes no time. This makes no progress.
    #[doc(alias = "ucp_request_check_status")]
    #[inline]
    pub fn is_finished(&self) -> bool {
        match self.stage {
            Stage::Ticketed(ticket) => self.hub().peek(|state| state.tickets[ticket].op.is_none()),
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
        if let Stage::Ticketed(ticket) = self.stage {
            self.hub().enter(|state| state.cancel(state.tickets[ticket].op));
        }
    }

    /// Lets it go on unwatched, as the worker makes progress. The worker drops the buffer after its last use.
    ///
    /// # Errors
    /// If it has failed already. Only its [`Scope`](crate::Scope), if it has one, hears of a later failure.
    #[inline(always)]
    pub fn detach(mut self) -> Result<()> {
        self.hand_over(Fate::Detached).map_or(Ok(()), |(report, _)| report.result())
    }

    /// Leaves it to the completion queue in `fate`, or returns what that needs if it is over already.
    #[inline(always)]
    pub(super) fn enqueue(mut self, worker: u64, fate: Fate) -> Option<(Report, Option<Erased>)> {
        if let Stage::Ticketed(ticket) = self.stage {
            let fits = self.hub().peek(|state| state.serial == worker || state.tickets[ticket].op.is_none());
            assert!(fits, "the request is another worker's");
        }
        self.hand_over(fate).map(|(report, kept)| (report, (self.erase)(kept)))
    }

    /// Leaves the operation and its buffer to the worker, or returns its report and the buffer if it is over.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn hand_over(&mut self, fate: Fate) -> Option<(Report, T::Kept)> {
        match self.stage {
            Stage::Worked(success, operation) => Some((success.report(operation), self.take_kept())),
            Stage::Refused(operation, endpoint) => {
                Some((Report::no_memory(operation, endpoint), self.take_kept()))
            }
            Stage::Ticketed(ticket) => {
                let (hub, kept) = self.take();
                hub?.enter(|state| match state.redeem(ticket) {
                    Some(report) => Some((report, ManuallyDrop::into_inner(kept))),
                    None => {
                        state.adopt(ticket, fate, (self.erase)(ManuallyDrop::into_inner(kept)));
                        None
                    }
                })
            }
            Stage::Taken => None,
        }
    }

    /// Ends it, with the `report` that its ticket has been redeemed for.
    #[inline(always)]
    fn finish(&mut self, report: Report) -> Result<T, T::Failure> {
        let kept = self.take_kept();
        match report.split() {
            Ok(success) => Ok(T::succeed(kept, success)),
            Err((error, len)) => Err(T::fail(kept, error, len)),
        }
    }

    /// What it holds, once its operation is over and has no ticket any more.
    #[inline(always)]
    fn take_kept(&mut self) -> T::Kept {
        let (hub, kept) = self.take();
        drop(hub);
        ManuallyDrop::into_inner(kept)
    }

    /// Empties it, and returns its worker if it needed that, and what it holds.
    #[inline(always)]
    fn take(&mut self) -> (Option<Hub<M>>, ManuallyDrop<T::Kept>) {
        let stage = std::mem::replace(&mut self.stage, Stage::Taken);
        if let Stage::Taken = stage {
            spent();
        }
        // SAFETY: the stage needed it, and no longer does.
        let hub = Self::needs_hub(stage).then(|| unsafe { self.hub.assume_init_read() });
        // SAFETY: the stage was not `Taken`, and now is.
        (hub, ManuallyDrop::new(unsafe { self.kept.assume_init_read() }))
    }

    #[inline(never)]
    fn abandon(&mut self) {
        let (Some(room), stage) = (T::room(self.room), self.stage) else {
            return drop(self.hand_over(Fate::Dropped));
        };
        let (hub, kept) = self.take();
        let spent = hub.expect("a receive has its worker").enter(|state| {
            let pending = match stage {
                Stage::Ticketed(ticket) => state.give_back_ticketed(ticket, room).map(|fate| (ticket, fate)),
                Stage::Worked(success, operation) => {
                    state.give_back(&success.report(operation), room);
                    None
                }
                Stage::Refused(..) | Stage::Taken => None,
            };
            let kept = ManuallyDrop::into_inner(kept);
            let Some((ticket, fate)) = pending else { return Some(kept) };
            state.adopt(ticket, fate, (self.erase)(kept));
            None
        });
        drop(spent);
    }
}

#[cold]
fn spent() -> ! {
    panic!("a request was awaited again after it had given its result")
}

impl<T: Outcome, M: Mode> Future for Request<T, M> {
    type Output = Result<T, T::Failure>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let success = match self.stage {
            Stage::Worked(success, _) => success,
            Stage::Refused(operation, endpoint) => {
                return Poll::Ready(self.finish(Report::no_memory(operation, endpoint)));
            }
            Stage::Ticketed(ticket) => {
                let hub = self.hub();
                if T::IS_RECEIVE
                    && let Some(success) = hub.sprint(ticket, cx.waker())
                {
                    success
                } else {
                    std::hint::cold_path();
                    match ready!(hub.poll_ticket(ticket, cx.waker())).split() {
                        Ok(success) => success,
                        Err((error, len)) => return Poll::Ready(Err(T::fail(self.take_kept(), error, len))),
                    }
                }
            }
            Stage::Taken => spent(),
        };
        Poll::Ready(Ok(T::succeed(self.take_kept(), success)))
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
