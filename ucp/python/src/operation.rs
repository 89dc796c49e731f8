//! The native half of `rucx.Request`: waiting, timeouts, Ctrl-C and cancelling.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use ucp::{Error, Status};

use crate::engine::{Engine, Worker};
use crate::error::{exception, invalid, without_gil};
use crate::guarded::Guarded;
use crate::pending::Pending;
use crate::pump::{self, Driver};
use crate::tracked::Tracked;

/// How long a cancelled operation has to let go of its buffer, in seconds.
const GRACE: f64 = 1.0;

/// A `rucx.Request`.
pub type Request<'py> = Bound<'py, PyAny>;

/// An operation that has started.
#[pyclass(frozen, generic, module = "rucx._native")]
pub struct Operation {
    tracked: Guarded<Arc<Tracked>>,
    /// The endpoint, which would be closed if it were dropped.
    _parent: Option<Py<PyAny>>,
    engine: Arc<Engine>,
}

impl Operation {
    /// Calls `post` with the GIL released, and returns a request that keeps `parent` alive.
    pub fn start<'py>(
        py: Python<'py>,
        engine: &Arc<Engine>,
        parent: Option<&Bound<'py, PyAny>>,
        post: impl FnOnce(&Worker) -> ucp::Result<Box<dyn Pending>> + Send,
    ) -> PyResult<Request<'py>> {
        let worker = engine.worker(py)?;
        Self::request(py, engine, parent, without_gil(py, || post(worker).map(Tracked::new))?)
    }

    pub fn request<'py>(
        py: Python<'py>,
        engine: &Arc<Engine>,
        parent: Option<&Bound<'py, PyAny>>,
        tracked: Arc<Tracked>,
    ) -> PyResult<Request<'py>> {
        static REQUEST: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let parent = parent.map(|parent| parent.clone().unbind());
        let operation = Self { tracked: Guarded::new(tracked), _parent: parent, engine: engine.clone() };
        REQUEST.import(py, "rucx._request", "Request")?.call1((operation,))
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
        match tracked.result(py)? {
            Some(Ok(value)) => Ok(value),
            Some(Err(failure)) if !is_late || failure.error.status() != Status::Canceled => {
                Err(exception(py, failure))
            }
            _ => {
                let message = format!("timed out after {:?}", timeout.unwrap_or_default());
                Err(exception(py, Error::new(Status::TimedOut, message)))
            }
        }
    }

    /// Makes progress for up to `timeout`, and says whether it is over.
    fn done(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let (tracked, deadline) = (self.tracked.get(py)?, deadline(duration(py, timeout)?));
        pump::block(py, &self.engine, deadline, || tracked.is_finished())
    }

    /// Cancels it, and breaks its endpoint if it still has its buffer after `grace`.
    fn cancel(&self, py: Python<'_>, grace: f64) -> PyResult<()> {
        self.stop(py, self.tracked.get(py)?, duration(py, Some(grace))?.unwrap_or(Duration::MAX))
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
}

impl Drop for Operation {
    /// A receive is cancelled, and anything else goes on. A failure that nobody has seen goes to `sys.unraisablehook`.
    fn drop(&mut self) {
        let Some(tracked) = self.tracked.take() else { return };
        Python::try_attach(|py| {
            if tracked.is_seen(py) {
                return;
            }
            let Ok(worker) = self.engine.worker(py) else { return };
            // It may be dropped while an exception unwinds, and Python cannot be called with one set.
            let unwinding = PyErr::take(py);
            let is_undoable = py.detach(|| tracked.is_undoable());
            let stopped =
                if is_undoable { self.stop(py, &tracked, Duration::from_secs_f64(GRACE)) } else { Ok(()) };
            let unseen = py.detach(|| tracked.detach(worker)).map(|failure| exception(py, failure));
            stopped.err().into_iter().chain(unseen).for_each(|error| error.write_unraisable(py, None));
            unwinding.into_iter().for_each(|error| error.restore(py));
        });
    }
}
