//! Operations of every kind, behind one trait. Nothing here has the GIL, until a [`Value`] is called.

use std::pin::Pin;
use std::task::{Context, Poll};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use ucp::{Multi, Request};

use crate::error::Failure;

/// Makes the Python object for an operation's result.
pub type Value = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
pub type Outcome = Result<Value, Failure>;

pub fn value(result: impl for<'py> IntoPyObject<'py> + Send + 'static) -> Value {
    Box::new(|py| result.into_py_any(py))
}

pub fn nothing<T>(_: T) -> Value {
    Box::new(|py| Ok(py.None()))
}

pub trait Pending: Send {
    /// Whether a poll would give the outcome. A receive can still give its message back after this.
    fn is_finished(&mut self, cx: &mut Context<'_>) -> bool;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Outcome>;

    /// Asks it to stop, and says whether it will let go of a buffer of the user's as soon as its peer allows.
    fn cancel(&mut self) -> bool {
        false
    }

    /// Has it let go of that buffer now.
    fn abort(&mut self) {}

    /// Whether dropping it undoes it.
    fn is_undoable(&self) -> bool;

    /// Whether undoing it would read its message back out of a buffer of the user's.
    fn fills_users_buffer(&self) -> bool {
        false
    }

    /// Lets it go on unwatched, and fails if it has failed already.
    fn detach(self: Box<Self>) -> ucp::Result<()> {
        Ok(())
    }
}

/// What cancelling does to a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It gives its message back.
    Receive,
    /// It ends, and lets go of its buffer. A send is taken back if it has not been matched.
    Transfer,
    /// Nothing, since it has no buffer.
    Control,
}

struct Posted<T: ucp::Outcome, F> {
    request: Request<T, Multi>,
    kind: Kind,
    convert: F,
}

/// A `request` whose result `convert` passes to Python.
pub fn posted<T, F>(kind: Kind, request: Request<T, Multi>, convert: F) -> Box<dyn Pending>
where
    T: ucp::Outcome<Failure: Into<Failure>> + 'static,
    Request<T, Multi>: Send,
    F: Fn(T) -> Value + Send + Unpin + 'static,
{
    Box::new(Posted { request, kind, convert })
}

impl<T, F> Pending for Posted<T, F>
where
    T: ucp::Outcome<Failure: Into<Failure>>,
    Request<T, Multi>: Send,
    F: Fn(T) -> Value + Send,
{
    fn is_finished(&mut self, _: &mut Context<'_>) -> bool {
        self.request.is_finished()
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Outcome> {
        Pin::new(&mut self.request).poll(cx).map(|result| result.map(&self.convert).map_err(Into::into))
    }

    fn cancel(&mut self) -> bool {
        let can_stop = self.kind != Kind::Control;
        if can_stop {
            self.request.cancel();
        }
        can_stop
    }

    fn abort(&mut self) {
        self.request.abort();
    }

    fn is_undoable(&self) -> bool {
        self.kind == Kind::Receive
    }

    fn fills_users_buffer(&self) -> bool {
        self.is_undoable()
    }

    fn detach(self: Box<Self>) -> ucp::Result<()> {
        self.request.detach_to_flush()
    }
}

struct Lazy {
    future: Pin<Box<dyn Future<Output = Outcome> + Send>>,
    outcome: Option<Outcome>,
}

/// A `future` that takes nothing until it is over, and whose [`Value`] gives that back if it is dropped.
pub fn lazy(future: impl Future<Output = Outcome> + Send + 'static) -> Box<dyn Pending> {
    Box::new(Lazy { future: Box::pin(future), outcome: None })
}

impl Pending for Lazy {
    fn is_finished(&mut self, cx: &mut Context<'_>) -> bool {
        if let Poll::Ready(outcome) = self.poll(cx) {
            self.outcome = Some(outcome);
        }
        self.outcome.is_some()
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Outcome> {
        self.outcome.take().map_or_else(|| self.future.as_mut().poll(cx), Poll::Ready)
    }

    fn is_undoable(&self) -> bool {
        true
    }
}
