//! An operation that has started, as a future.
//!
//! It holds the operation's buffer, and hands that to the worker if it goes first. Forgotten, it leaks the buffer,
//! whose bytes then stay valid for good.
//!
//! No field has a destructor or a niche, so that what is over at once costs a few stores and no copy of the whole.

use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use ucs::Result;

use super::Erased;
use super::post::Started;
use crate::api::outcome::Fails;
use crate::api::report::{Operation, Report, Success};
use crate::api::shared::records::{Disposition, RecordId};
use crate::api::shared::{Shared, callbacks};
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
    /// Initialised while the stage [needs it](Self::needs_shared).
    shared: MaybeUninit<Shared<M>>,
    room: T::Room,
    stage: Stage,
}

#[derive(Clone, Copy)]
#[repr(usize)]
enum Stage {
    Worked(Success, Operation),
    /// It is pending, or its report waits with its record.
    Recorded(RecordId),
    /// There was no memory for a record, so it never started.
    Refused(Operation, EndpointId),
    Taken,
}

impl<T: Outcome, M: Mode> Request<T, M> {
    #[inline(always)]
    pub(in crate::api) fn new(
        shared: &Shared<M>,
        (kept, room): (T::Kept, T::Room),
        erase: fn(T::Kept) -> Option<Erased>,
        started: Started,
    ) -> Self {
        let stage = match started {
            Started::Worked(operation, success) => Stage::Worked(success, operation),
            Started::Recorded(id) => Stage::Recorded(id),
            Started::Refused(operation, endpoint) => Stage::Refused(operation, endpoint),
        };
        let shared =
            if Self::needs_shared(stage) { MaybeUninit::new(shared.clone()) } else { MaybeUninit::uninit() };
        Self { kept: MaybeUninit::new(kept), erase, shared, room, stage }
    }

    /// A receive needs its worker even when it is over, to give its message back.
    #[inline]
    fn needs_shared(stage: Stage) -> bool {
        match stage {
            Stage::Recorded(_) => true,
            Stage::Worked(..) | Stage::Refused(..) => T::IS_RECEIVE,
            Stage::Taken => false,
        }
    }

    #[inline]
    fn shared(&self) -> &Shared<M> {
        assert!(Self::needs_shared(self.stage));
        // SAFETY: the stage needs it, and so it is initialised.
        unsafe { self.shared.assume_init_ref() }
    }

    /// Whether it worked within its post.
    #[inline]
    pub(in crate::api) fn has_worked(&self) -> bool {
        matches!(self.stage, Stage::Worked(..))
    }

    /// Has a receive keep the `active` message from an inbox that it is for, to put that back if it is dropped.
    pub(in crate::api) fn hold(&mut self, active: (u64, raw::ActiveMessage)) {
        let stage = self.stage;
        self.stage = self.shared().enter(|state| {
            let id = match stage {
                Stage::Recorded(id) => id,
                Stage::Worked(success, operation)
                    if let Some(id) = state.insert_over(success.report(operation)) =>
                {
                    id
                }
                _ => {
                    callbacks::discard(&mut state.engine, active.1);
                    return stage;
                }
            };
            state.records[id].active = Some(active);
            Stage::Recorded(id)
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
            Stage::Recorded(id) => {
                let report = self.shared().wait(id);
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
            Stage::Recorded(id) => self.shared().peek(|state| state.records[id].op.is_none()),
            _ => true,
        }
    }

    /// Asks for it to fail with `Canceled`. Its result tells whether it did.
    ///
    /// That works at once for a receive with no message yet, and for a send of which nothing has left. A tagged
    /// send that waits for its receive is taken back when the peer hears of that, unless it has been matched
    /// by then. Any other operation goes on.
    #[doc(alias = "ucp_request_cancel")]
    pub fn cancel(&self) {
        if let Stage::Recorded(id) = self.stage {
            self.shared().enter(|state| state.cancel(state.records[id].op));
        }
    }

    /// Ends it, by breaking its endpoint unless it can be [cancelled](Self::cancel) at once. Nothing uses its buffer after
    /// this, which blocks only while a stopped peer is in the middle of writing there.
    pub fn abort(&self) {
        if let Stage::Recorded(id) = self.stage {
            self.shared().abort(id);
        }
    }

    /// Lets it go on unwatched. The worker drops the buffer after its last use.
    ///
    /// # Errors
    /// If it has failed already. A later failure goes to its [`Scope`](crate::Scope), if it has one, and that of a
    /// one-sided operation to the next flush.
    #[inline]
    pub fn detach(mut self) -> Result<()> {
        self.hand_over(Disposition::Detached).map_or(Ok(()), |(report, _)| report.result())
    }

    /// As [`detach`](Self::detach), but a later failure goes to the next flush whatever the operation is.
    ///
    /// # Errors
    /// If it has failed already.
    pub fn detach_to_flush(self) -> Result<()> {
        if let Stage::Recorded(id) = self.stage {
            self.shared().enter(|state| state.records[id].op.map(|op| state.engine.abandon(op)));
        }
        self.detach()
    }

    /// Leaves it to the completion queue in `disposition`, or returns what that needs if it is over already.
    #[inline]
    pub(in crate::api) fn enqueue(
        mut self,
        worker: u64,
        disposition: Disposition,
    ) -> Option<(Report, Option<Erased>)> {
        if let Stage::Recorded(id) = self.stage {
            let fits = self.shared().peek(|state| state.serial == worker || state.records[id].op.is_none());
            assert!(fits, "the request is another worker's");
        }
        self.hand_over(disposition).map(|(report, kept)| (report, (self.erase)(kept)))
    }

    /// Leaves the operation and its buffer to the worker, or returns its report and the buffer if it is over.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn hand_over(&mut self, disposition: Disposition) -> Option<(Report, T::Kept)> {
        match self.stage {
            Stage::Worked(success, operation) => Some((success.report(operation), self.take_kept())),
            Stage::Refused(operation, endpoint) => {
                Some((Report::no_memory(operation, endpoint), self.take_kept()))
            }
            Stage::Recorded(id) => {
                let (shared, kept) = self.take();
                shared?.enter(|state| match state.take_report(id) {
                    Some(report) => Some((report, ManuallyDrop::into_inner(kept))),
                    None => {
                        state.adopt(id, disposition, (self.erase)(ManuallyDrop::into_inner(kept)));
                        None
                    }
                })
            }
            Stage::Taken => None,
        }
    }

    /// Ends it, with the `report` that has been taken from its record.
    #[inline]
    fn finish(&mut self, report: Report) -> Result<T, T::Failure> {
        let kept = self.take_kept();
        match report.split() {
            Ok(success) => Ok(T::succeed(kept, success)),
            Err((error, len)) => Err(T::Failure::new(kept, error, len)),
        }
    }

    /// What it holds, once its operation is over and has no record any more.
    #[inline(always)]
    fn take_kept(&mut self) -> T::Kept {
        let (shared, kept) = self.take();
        drop(shared);
        ManuallyDrop::into_inner(kept)
    }

    /// Empties it, and returns its worker if it needed that, and what it holds.
    #[inline(always)]
    fn take(&mut self) -> (Option<Shared<M>>, ManuallyDrop<T::Kept>) {
        let stage = std::mem::replace(&mut self.stage, Stage::Taken);
        if let Stage::Taken = stage {
            spent();
        }
        // SAFETY: the stage needed it, and no longer does.
        let shared = Self::needs_shared(stage).then(|| unsafe { self.shared.assume_init_read() });
        // SAFETY: the stage was not `Taken`, and now is.
        (shared, ManuallyDrop::new(unsafe { self.kept.assume_init_read() }))
    }

    #[inline(never)]
    fn abandon(&mut self) {
        let (Some(room), stage) = (T::room(self.room), self.stage) else {
            return drop(self.hand_over(Disposition::Dropped));
        };
        let (shared, kept) = self.take();
        let spent = shared.expect("a receive has its worker").enter(|state| {
            let pending = match stage {
                Stage::Recorded(id) => {
                    state.give_back_recorded(id, room).map(|disposition| (id, disposition))
                }
                Stage::Worked(success, operation) => {
                    state.give_back(&success.report(operation), room);
                    None
                }
                Stage::Refused(..) | Stage::Taken => None,
            };
            let kept = ManuallyDrop::into_inner(kept);
            let Some((id, disposition)) = pending else { return Some(kept) };
            state.adopt(id, disposition, (self.erase)(kept));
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
            Stage::Recorded(id) => {
                let shared = self.shared();
                if T::IS_RECEIVE
                    && let Some(success) = shared.progress_for(id, cx.waker())
                {
                    success
                } else {
                    std::hint::cold_path();
                    match ready!(shared.poll_record(id, cx.waker())).split() {
                        Ok(success) => success,
                        Err((error, len)) => {
                            return Poll::Ready(Err(T::Failure::new(self.take_kept(), error, len)));
                        }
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
