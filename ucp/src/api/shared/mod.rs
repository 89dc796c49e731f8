//! What a worker's handles share, and the ways into it.
//!
//! The user's code never runs under the lock. Wakers and destructors become [`Deferred`] work, and handlers wait in
//! [`Callbacks`](callbacks::Callbacks); both run once it has been released.
//!
//! Whoever sleeps on the worker leaves its waker in the deferred work. So any use of the engine wakes it, and it arms
//! again. The exception is an idle turn of another who waits, since that one will arm, or do that work as it leaves.

mod block;
pub(super) mod callbacks;
mod deferred;
mod finish;
pub(super) mod pace;
mod park;
pub(super) mod queues;
pub(super) mod records;
mod returns;
pub(super) mod scopes;
pub(super) mod state;
mod watches;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::Waker;

pub(super) use block::{readable, timed_out};
pub(super) use deferred::Deferred;
pub(super) use park::{Driving, Topic};
use queues::Batch;
use state::State;
use ucs::{Error, Result};

use crate::Mode;
use crate::raw::{Arm, Attended, Engine};

pub(super) struct Shared<M: Mode>(M::Pointer<Inner<M>>);

struct Inner<M: Mode> {
    state: M::Lock<Attended<State<M>>>,
    /// A duplicate of the engine's, which can be lent out with the lock released.
    fd: Result<OwnedFd>,
}

impl<M: Mode> Clone for Shared<M> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Mode> Shared<M> {
    pub fn new(engine: Engine) -> Result<Self> {
        let no_copy = |cause| Error::os("cannot duplicate the worker's descriptor", cause);
        let fd = match engine.fd() {
            Ok(fd) => Ok(fd.try_clone_to_owned().map_err(no_copy)?),
            Err(cannot_sleep) => Err(cannot_sleep),
        };
        Ok(Self(Inner { state: M::new_lock(Attended::new(State::new(engine))?), fd }.into()))
    }

    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.fd.as_ref().map(OwnedFd::as_fd).map_err(Error::clone)
    }

    /// Whether both are of one worker.
    pub fn is_same(&self, other: &Self) -> bool {
        std::ptr::eq(&*self.0, &*other.0)
    }

    /// Ends every operation, and drops the handlers.
    pub fn shut_down(&self) {
        let handlers = self.enter(State::shut_down);
        ucs::contain(|| drop(handlers));
    }

    /// Runs `body`, which neither changes what the engine waits for nor defers work.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn peek<R>(&self, body: impl FnOnce(&mut State<M>) -> R) -> R {
        M::lock(
            &self.0.state,
            #[inline(always)]
            |state| body(&mut state.enter()),
        )
    }

    /// Runs `body`, and then the deferred work. Once `body` has returned, it does not unwind.
    #[inline(always)]
    pub fn enter<R>(&self, body: impl FnOnce(&mut State<M>) -> R) -> R {
        let (result, due) = self.peek(
            #[inline(always)]
            |state| (body(state), !state.deferred.is_empty()),
        );
        if due {
            std::hint::cold_path();
            self.run_deferred();
        }
        result
    }

    /// As [`enter`](Self::enter), for a `body` that posts an operation on memory which nothing guards yet.
    ///
    /// No code of the user's can unwind out of the engine. If a fault of our own did, the memory would be freed under
    /// the operation, so that ends the process instead.
    #[inline(always)]
    pub fn post<R>(&self, body: impl FnOnce(&mut State<M>) -> R) -> R {
        struct Abort;

        impl Drop for Abort {
            fn drop(&mut self) {
                std::process::abort();
            }
        }

        self.enter(
            #[inline(always)]
            |state| {
                let abort = Abort;
                let result = body(state);
                std::mem::forget(abort);
                result
            },
        )
    }

    #[inline(never)]
    fn run_deferred(&self) {
        while let Some((work, more)) = self.peek(|state| state.deferred.next()) {
            work.run();
            if !more {
                return;
            }
        }
    }

    /// Polls the transports and acts on what has happened, and returns how much that was.
    #[inline(always)]
    pub fn progress(&self) -> usize {
        self.turn(None, true)
    }

    /// The same, with `batch` taking its queue's entries. Without `wake_sleepers`, an idle turn lets them sleep.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn turn(&self, batch: Option<&mut Batch<'_>>, wake_sleepers: bool) -> usize {
        let (events, is_due, callbacks) = self.peek(
            #[inline(always)]
            |state| {
                let events = state.progress(batch);
                (
                    events,
                    (wake_sleepers || events > 0) && !state.deferred.is_empty(),
                    state.callbacks.are_due(),
                )
            },
        );
        if is_due {
            self.run_deferred();
        }
        if callbacks { events + callbacks::run(self) } else { events }
    }

    /// Runs the handlers that [`State::progress_for`] has left due.
    pub fn run_handlers(&self) {
        if self.peek(|state| state.callbacks.are_due()) {
            callbacks::run(self);
        }
    }

    /// Prepares to sleep on the engine's descriptor, and says whether there is nothing to do first.
    /// If so, the next use of the engine wakes `sleeper`. One that `reads` the worker's queues, inboxes and listeners
    /// has something to do while they are not empty.
    pub fn arm(&self, sleeper: Option<&Waker>, reads: bool) -> Result<bool> {
        let mut sleeper = sleeper.cloned();
        let armed = self.peek(|state| -> Result<bool> {
            let armed = state.engine.arm()? == Arm::Armed
                && !state.callbacks.are_due()
                && !(reads && state.has_unread());
            if armed {
                state.deferred.wake_once(&mut sleeper);
            }
            Ok(armed)
        })?;
        if !armed {
            // Arming may have swallowed a signal that was meant for another sleeper too.
            self.run_deferred();
        }
        Ok(armed)
    }
}
