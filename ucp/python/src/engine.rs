//! What a worker's Python objects share. The worker is shut down when the last of them goes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use ucp::Multi;

use crate::error::exception;
use crate::guarded::Guarded;
use crate::unseen::Unseen;

/// How long an `await` may spin, and so hold up its event loop. A peer that is awake has answered by then.
const SPIN: Duration = Duration::from_micros(100);
/// After this much of that, it lets a peer on the same core run.
const YIELD_AFTER: Duration = Duration::from_micros(25);
/// The most awaits that go without spinning, after spins that were in vain.
const MOST_SKIPS: u32 = 127;
/// How long awaits that are over at once may keep other tasks from running.
const TIME_SLICE: Duration = Duration::from_micros(500);

pub type Worker = ucp::Worker<Multi>;

pub struct Engine {
    worker: Guarded<Worker>,
    pub context: ucp::Context,
    /// Has a clone for each thread or event loop that waits on the worker.
    pub waiters: Arc<()>,
    pub unseen: Unseen,
    is_closed: AtomicBool,
    pace: Mutex<Pace>,
}

struct Pace {
    /// When the event loop is last known to have had a turn.
    last_turn: Instant,
    /// How many more awaits go without spinning, and how many did after the last spin.
    skips: u32,
    backoff: u32,
}

impl Engine {
    pub fn new(worker: Worker, context: ucp::Context) -> Self {
        let pace = Pace { last_turn: Instant::now(), skips: 0, backoff: 0 };
        Self {
            worker: Guarded::new(worker),
            context,
            waiters: Arc::default(),
            unseen: Unseen::default(),
            is_closed: false.into(),
            pace: pace.into(),
        }
    }

    pub fn worker(&self, py: Python<'_>) -> PyResult<&Worker> {
        self.worker.get(py)
    }

    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        let worker = self.worker(py)?;
        // Relaxed: whoever sees what shutting down does has taken the worker's lock since.
        self.is_closed.store(true, Ordering::Relaxed);
        py.detach(|| worker.shut_down());
        self.report_unseen(py);
        Ok(())
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    /// Gives `sys.unraisablehook` the failures that no flush will raise now.
    fn report_unseen(&self, py: Python<'_>) {
        while let Some(failure) = self.unseen.take(None) {
            // An exception may be unwinding, and Python cannot be called with one set.
            let unwinding = PyErr::take(py);
            exception(py, failure).write_unraisable(py, None);
            unwinding.into_iter().for_each(|error| error.restore(py));
        }
    }

    /// Whether an await has to give the event loop a turn first. If so, it counts as given.
    pub fn owes_turn(&self) -> bool {
        let (mut pace, now) = (self.pace.lock(), Instant::now());
        let is_owed = now - pace.last_turn > TIME_SLICE;
        if is_owed {
            pace.last_turn = now;
        }
        is_owed
    }

    pub fn note_turn(&self) {
        self.pace.lock().last_turn = Instant::now();
    }

    /// Makes progress until `is_over`, for a short time or only once, and says whether it is.
    /// Each spin in vain doubles the number of calls that do not spin.
    pub fn spin(&self, worker: &Worker, mut is_over: impl FnMut() -> bool) -> bool {
        let mut attempt = || {
            worker.progress();
            is_over()
        };
        if attempt() {
            return true;
        } else if let mut pace = self.pace.lock()
            && pace.skips > 0
        {
            pace.skips -= 1;
            return false;
        }
        let start = Instant::now();
        let has_worked = loop {
            match start.elapsed() {
                _ if attempt() => break true,
                spent if spent > SPIN => break false,
                spent if spent > YIELD_AFTER => std::thread::yield_now(),
                _ => std::hint::spin_loop(),
            }
        };
        let mut pace = self.pace.lock();
        pace.backoff = if has_worked { 0 } else { (2 * pace.backoff + 1).min(MOST_SKIPS) };
        pace.skips = pace.backoff;
        has_worked
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if !self.worker.is_inherited() {
            Python::try_attach(|py| self.report_unseen(py));
        }
    }
}
