//! What a worker's handles share, and the ways into it.
//!
//! The user's code never runs under the lock. Wakers and destructors become [`Chores`], and handlers wait in
//! [`Callbacks`](callbacks::Callbacks); both run once it has been released.
//!
//! Whoever sleeps on the worker leaves its waker among the chores. So any use of the engine wakes it, and it arms
//! again. The exception is an idle turn of another who waits, since that one will arm, or do the chores as it leaves.

mod block;
pub(super) mod callbacks;
mod chores;
mod finish;
pub(super) mod loans;
pub(super) mod pace;
mod park;
pub(super) mod queues;
mod returns;
mod sprint;
pub(super) mod state;
pub(super) mod tickets;

use std::task::Waker;

pub(super) use block::{readable, timed_out};
pub(super) use chores::Chores;
pub(super) use park::{Driving, Topic};
use queues::Batch;
use state::State;
use ucs::Result;

use crate::Mode;
use crate::raw::{Arm, Engine};

pub(super) struct Hub<M: Mode>(M::Shared<State<M>>);

impl<M: Mode> Clone for Hub<M> {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Mode> Hub<M> {
    pub fn new(engine: Engine) -> Self {
        Self(M::share(State::new(engine)))
    }

    /// Runs `body`, which neither changes what the engine waits for nor leaves chores.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn peek<R>(&self, body: impl FnOnce(&mut State<M>) -> R) -> R {
        M::lock(&self.0, body)
    }

    /// Runs `body`, and then the chores. Once `body` has returned, it does not unwind.
    #[inline(always)]
    pub fn enter<R>(&self, body: impl FnOnce(&mut State<M>) -> R) -> R {
        let (result, due) = self.peek(
            #[inline(always)]
            |state| (body(state), !state.chores.is_empty()),
        );
        if due {
            std::hint::cold_path();
            self.do_chores();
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
    fn do_chores(&self) {
        while let Some((chore, more)) = self.peek(|state| state.chores.next()) {
            chore.run();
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
        let (events, chores, callbacks) = self.peek(
            #[inline(always)]
            |state| {
                let events = state.progress(batch);
                (events, (wake_sleepers || events > 0) && !state.chores.is_empty(), state.callbacks.are_due())
            },
        );
        if chores {
            self.do_chores();
        }
        if callbacks { events + callbacks::run(self) } else { events }
    }

    /// Runs the handlers that a [`sprint`] has left due.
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
                state.chores.wake_once(&mut sleeper);
            }
            Ok(armed)
        })?;
        if !armed {
            // Arming may have swallowed a signal that was meant for another sleeper too.
            self.do_chores();
        }
        Ok(armed)
    }
}
