//! One operation, from its post to its result, for any number of threads and tasks that wait for it.
//!
//! A receive's result is taken only by a caller that is about to say that it is over. Until then the message can be given back.

use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use ucp::{Error, Status};

use crate::engine::{Engine, Worker};
use crate::error::Failure;
use crate::pending::{Outcome, Pending};
use crate::pump::Bell;

enum State {
    Pending(Box<dyn Pending>),
    /// Nobody has asked for the outcome yet.
    Over(Outcome),
    Seen(Result<(), Failure>),
}

/// Methods that take no `Python` are called with the GIL released.
pub struct Tracked {
    state: Mutex<State>,
    /// Whether it takes something in, as a receive or an accept does, so that no flush covers it.
    pub is_receive: bool,
    /// Those of the event loops that wait for it.
    bells: Mutex<Vec<Weak<Bell>>>,
}

fn canceled() -> State {
    State::Seen(Err(Error::new(Status::Canceled, "the request has been cancelled").into()))
}

impl Tracked {
    pub fn new(mut pending: Box<dyn Pending>) -> Arc<Self> {
        let cx = &mut Context::from_waker(Waker::noop());
        let is_receive = pending.is_undoable();
        let state = if !is_receive
            && pending.is_finished(cx)
            && let Poll::Ready(outcome) = pending.poll(cx)
        {
            State::Over(outcome)
        } else {
            State::Pending(pending)
        };
        Arc::new(Self { state: state.into(), is_receive, bells: Mutex::default() })
    }

    /// What a [`Bell`] knows it by.
    pub fn token(self: &Arc<Self>) -> usize {
        Arc::as_ptr(self).addr()
    }

    /// Has `bell` rung whenever a [`settle`](Self::settle) that has failed is worth another try.
    pub fn watch(&self, bell: &Arc<Bell>) {
        let (mut bells, bell) = (self.bells.lock(), Arc::downgrade(bell));
        bells.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&bell));
        bells.push(bell);
    }

    pub fn is_finished(self: &Arc<Self>) -> bool {
        match &mut *self.state.lock() {
            State::Pending(pending) => pending.is_finished(&mut Context::from_waker(&self.clone().into())),
            _ => true,
        }
    }

    /// Takes the outcome if there is one, and says whether it is over.
    pub fn settle(self: &Arc<Self>) -> bool {
        let mut state = self.state.lock();
        if let State::Pending(pending) = &mut *state {
            let Poll::Ready(outcome) = pending.poll(&mut Context::from_waker(&self.clone().into())) else {
                return false;
            };
            *state = State::Over(outcome);
            self.wake_by_ref();
        }
        true
    }

    pub fn is_settled(&self, py: Python<'_>) -> bool {
        !matches!(*self.state.lock_py_attached(py), State::Pending(_))
    }

    /// Whether it was refused for its arguments.
    pub fn is_refused(&self, py: Python<'_>) -> bool {
        matches!(&*self.state.lock_py_attached(py), State::Over(Err(failure))
            if matches!(failure.error.status(), Status::OutOfRange | Status::InvalidParam))
    }

    /// How it has ended, once it has been settled. If it has worked, its result is then in `result`.
    pub fn result(
        &self,
        py: Python<'_>,
        result: &OnceLock<Py<PyAny>>,
    ) -> PyResult<Option<Result<(), Failure>>> {
        let mut state = self.state.lock_py_attached(py);
        *state = match std::mem::replace(&mut *state, State::Seen(Err(Error::from(Status::NoMemory).into())))
        {
            State::Over(Ok(value)) => {
                _ = result.set(value(py)?);
                State::Seen(Ok(()))
            }
            State::Over(Err(failure)) => State::Seen(Err(failure)),
            other => other,
        };
        Ok(match &*state {
            State::Seen(seen) => Some(seen.clone()),
            _ => None,
        })
    }

    /// Asks it to stop, and waits up to `grace` for it to let go of its buffer. Says whether it has not.
    pub fn interrupt(self: &Arc<Self>, engine: &Engine, worker: &Worker, grace: Duration) -> bool {
        let can_stop = match &mut *self.state.lock() {
            State::Pending(pending) => pending.cancel(),
            _ => false,
        };
        if !can_stop || self.is_finished() {
            return false;
        }
        let _waiter = engine.waiters.clone();
        let finished =
            std::future::poll_fn(|_| if self.is_finished() { Poll::Ready(()) } else { Poll::Pending });
        worker.block_on_timeout(grace, finished).is_err()
    }

    /// Stops it, and undoes it if that can be done. If it still has its buffer after `grace`, that breaks its endpoint.
    pub fn cancel(self: &Arc<Self>, engine: &Engine, worker: &Worker, grace: Duration) {
        let has_buffer = self.interrupt(engine, worker, grace);
        let mut state = self.state.lock();
        let State::Pending(pending) = &mut *state else { return };
        if has_buffer {
            pending.abort();
        }
        if pending.is_undoable() {
            *state = canceled();
        }
        drop(state);
        // Wakes the tasks that wait for it, and then the threads.
        self.wake_by_ref();
        worker.progress();
    }

    /// Whether dropping its request has to cancel it. A receive that has filled the user's buffer stands, since the
    /// user may have learnt of that in another way, and have changed the bytes.
    pub fn is_undone_by_drop(self: &Arc<Self>) -> bool {
        let (is_undoable, may_stand) = match &*self.state.lock() {
            State::Pending(pending) => (pending.is_undoable(), pending.fills_users_buffer()),
            _ => (false, false),
        };
        is_undoable && !(may_stand && self.is_finished() && self.settle())
    }

    /// Drops a result that nobody has had.
    pub fn drop_result(&self) {
        if let state @ State::Over(Ok(_)) = &mut *self.state.lock() {
            *state = canceled();
        }
    }

    pub fn is_seen(&self, py: Python<'_>) -> bool {
        matches!(*self.state.lock_py_attached(py), State::Seen(_))
    }

    /// Lets it go on unwatched, and returns any failure that nobody has seen.
    pub fn detach(&self, worker: &Worker) -> Option<Failure> {
        let state = std::mem::replace(&mut *self.state.lock(), canceled());
        let failure = match state {
            State::Pending(pending) => {
                // A program that never waits would otherwise keep the buffers of all earlier ones.
                worker.progress();
                pending.detach().err().map(Failure::from)
            }
            State::Over(outcome) => outcome.err(),
            State::Seen(_) => None,
        };
        failure.filter(|failure| failure.error.status() != Status::Canceled)
    }
}

impl Wake for Tracked {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.bells.lock().iter().filter_map(Weak::upgrade).for_each(|bell| bell.ring_for(self.token()));
    }
}
