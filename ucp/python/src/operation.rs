//! The native half of `rucx.Request`: waiting, timeouts, Ctrl-C and cancelling.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use pyo3::{PyTraverseError, PyVisit};
use ucp::{Error, Status};

use crate::endpoint::Endpoint;
use crate::engine::{Engine, Worker};
use crate::error::{Failure, exception, invalid, without_gil};
use crate::guarded::Guarded;
use crate::pending::Pending;
use crate::pump::{self, Driver};
use crate::tracked::Tracked;

/// How long a cancelled operation has to let go of its buffer, in seconds.
const GRACE: f64 = 1.0;

/// A `rucx.Request`.
pub type Request<'py> = Bound<'py, PyAny>;

/// What a request knows of the call that made it.
#[derive(Default)]
pub struct Call {
    /// The method, for error messages.
    pub name: &'static str,
    /// It would be closed if it were dropped.
    pub endpoint: Option<Py<Endpoint>>,
    /// The operation's reference to its buffer.
    pub buffer: Weak<Py<PyAny>>,
}

impl Call {
    pub fn named(name: &'static str) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn on(name: &'static str, endpoint: &Bound<'_, Endpoint>) -> Self {
        Self { endpoint: Some(endpoint.clone().unbind()), ..Self::named(name) }
    }
}

/// An operation that has started.
#[pyclass(frozen, generic, module = "rucx._native")]
pub struct Operation {
    tracked: Guarded<Arc<Tracked>>,
    name: &'static str,
    endpoint: Option<Py<Endpoint>>,
    /// These two are set only with the GIL, so that the passes of one garbage collection agree.
    buffer: Mutex<Weak<Py<PyAny>>>,
    result: OnceLock<Py<PyAny>>,
    engine: Arc<Engine>,
}

impl Operation {
    /// Calls `post` with the GIL released, and returns its request.
    pub fn start<'py>(
        py: Python<'py>,
        engine: &Arc<Engine>,
        call: Call,
        post: impl FnOnce(&Worker) -> ucp::Result<Box<dyn Pending>> + Send,
    ) -> PyResult<Request<'py>> {
        let worker = engine.worker(py)?;
        Self::request(py, engine, call, without_gil(py, || post(worker).map(Tracked::new))?)
    }

    /// Raises at once if the operation was refused for its arguments.
    pub fn request<'py>(
        py: Python<'py>,
        engine: &Arc<Engine>,
        Call { name, endpoint, buffer }: Call,
        tracked: Arc<Tracked>,
    ) -> PyResult<Request<'py>> {
        static REQUEST: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let is_refused = !matches!(name, "flush" | "close") && tracked.is_refused(py);
        let (tracked, buffer, result) = (Guarded::new(tracked), buffer.into(), OnceLock::new());
        let operation = Self { tracked, name, endpoint, buffer, result, engine: engine.clone() };
        if is_refused {
            operation.wait(py, None)?;
        }
        REQUEST.import(py, "rucx._request", "Request")?.call1((operation,))
    }

    /// The exception for `failure`, which names the operation and any peer.
    fn explain(&self, py: Python<'_>, failure: Failure) -> PyErr {
        match &self.endpoint {
            Some(endpoint) => endpoint.get().explain(py, self.name, failure),
            None => exception(py, Failure { error: failure.error.context(self.name), ..failure }),
        }
    }

    fn parts(&self, py: Python<'_>) -> PyResult<(&Arc<Tracked>, &Worker)> {
        Ok((self.tracked.get(py)?, self.engine.worker(py)?))
    }

    fn stop(&self, py: Python<'_>, tracked: &Arc<Tracked>, grace: Duration) -> PyResult<()> {
        let worker = self.engine.worker(py)?;
        py.detach(|| tracked.cancel(&self.engine, worker, grace));
        Ok(())
    }
}

/// `None` for a time that never comes.
fn duration(py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(invalid(py, format!("timeout is {seconds}, and must be 0 or more")))
        }
        _ => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())),
    }
}

fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}

#[pymethods]
impl Operation {
    #[classattr]
    const GRACE: f64 = GRACE;

    /// Blocks for the result. A timeout or a signal's exception cancels it.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let (tracked, timeout) = (self.tracked.get(py)?, duration(py, timeout)?);
        let mut is_late = false;
        if !tracked.is_settled(py) {
            let is_over = pump::block(py, &self.engine, deadline(timeout), || tracked.is_finished());
            if !matches!(is_over, Ok(true)) {
                self.stop(py, tracked, Duration::from_secs_f64(GRACE))?;
            }
            is_late = !is_over?;
            py.detach(|| tracked.is_finished() && tracked.settle());
        }
        match tracked.result(py, &self.result)? {
            Some(Ok(())) => Ok(self.result.get().expect("the result of what has worked").clone_ref(py)),
            Some(Err(failure)) if !is_late || failure.error.status() != Status::Canceled => {
                Err(self.explain(py, failure))
            }
            _ => {
                let message = format!("timed out after {:?}", timeout.unwrap_or_default());
                Err(self.explain(py, Error::new(Status::TimedOut, message).into()))
            }
        }
    }

    /// Makes progress for up to `timeout`, and says whether it is over. If so, nothing undoes a receive any more.
    fn done(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let (tracked, deadline) = (self.tracked.get(py)?, deadline(duration(py, timeout)?));
        Ok(pump::block(py, &self.engine, deadline, || tracked.is_finished())?
            && py.detach(|| tracked.settle()))
    }

    /// Cancels it, and breaks its endpoint if it still has its buffer after `grace`.
    fn cancel(&self, py: Python<'_>, grace: f64) -> PyResult<()> {
        let tracked = self.tracked.get(py)?;
        self.stop(py, tracked, duration(py, Some(grace))?.unwrap_or(Duration::MAX))?;
        if self.name == "accept" {
            // A client can go back to its listener until someone has been given it.
            py.detach(|| tracked.drop_result());
        }
        Ok(())
    }

    /// Starts to cancel it, and says whether its buffer is still in use after `grace`.
    fn interrupt(&self, py: Python<'_>, grace: f64) -> PyResult<bool> {
        let ((tracked, worker), grace) =
            (self.parts(py)?, duration(py, Some(grace))?.unwrap_or(Duration::MAX));
        Ok(py.detach(|| tracked.interrupt(&self.engine, worker, grace)))
    }

    /// Whether an await has to give its event loop a turn first.
    fn owes_turn(&self, py: Python<'_>) -> PyResult<bool> {
        self.tracked.get(py).map(|_| self.engine.owes_turn())
    }

    /// Spins briefly, and says whether `wait` would now return at once.
    fn attempt(&self, py: Python<'_>) -> PyResult<bool> {
        let (tracked, worker) = self.parts(py)?;
        let is_finished = || tracked.is_finished();
        Ok(tracked.is_settled(py)
            || py.detach(|| (is_finished() || self.engine.spin(worker, is_finished)) && tracked.settle()))
    }

    /// Says whether `wait` would return at once. If not, a turn of `driver` gives its token when that may have changed.
    fn watch(&self, py: Python<'_>, driver: &Driver) -> PyResult<bool> {
        let tracked = self.tracked.get(py)?;
        self.engine.note_turn();
        Ok(py.detach(|| {
            tracked.watch(&driver.bell);
            tracked.settle()
        }))
    }

    /// A new driver for its worker.
    fn driver(&self, py: Python<'_>) -> PyResult<Driver> {
        Driver::new(py, &self.engine)
    }

    /// What tells it from other live operations.
    #[getter]
    fn token(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.tracked.get(py)?.token())
    }

    /// What tells its worker from other live ones.
    #[getter]
    fn worker_token(&self) -> usize {
        Arc::as_ptr(&self.engine).addr()
    }

    /// The finalizer of its request. A receive that is not over is cancelled, and anything else goes on.
    ///
    /// A failure that nobody has seen waits for a flush, or is raised if no flush would tell of it.
    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        // The collector runs finalizers and looks again before it clears anything. It then finds the buffer held from
        // outside, and spares it for as long as the operation goes on.
        *self.buffer.lock() = Weak::new();
        let Some((tracked, worker)) = self.parts(py).ok().filter(|(tracked, _)| !tracked.is_seen(py)) else {
            return Ok(());
        };
        let unseen = py.detach(|| {
            if tracked.is_undone_by_drop() {
                tracked.cancel(&self.engine, worker, Duration::from_secs_f64(GRACE));
            }
            tracked.detach(worker)
        });
        let Some(mut failure) = unseen else { return Ok(()) };
        failure.endpoint = failure.endpoint.or(self.endpoint.as_ref().map(|endpoint| endpoint.get().id));
        let has_flush = !tracked.is_receive && !self.engine.is_closed();
        let unkept = if has_flush { self.engine.unseen.keep(failure) } else { Some(failure) };
        unkept.map_or(Ok(()), |failure| Err(self.explain(py, failure)))
    }

    #[allow(clippy::needless_pass_by_value, reason = "PyO3 fixes the signature")]
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        // A buffer that another thread lets go of between two passes is one that nothing uses through this any more.
        let buffer = self.buffer.try_lock().and_then(|buffer| buffer.upgrade());
        visit.call(buffer.as_deref())?;
        visit.call(self.result.get())
    }
}
