//! Driving a worker, for a blocked thread or for an event loop.
//!
//! Both step a [`ucp::Driver`], and then sleep on two descriptors: the worker's, and that of a [`Bell`], which is rung
//! when anyone else uses the worker. Neither wakes on a timer.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::io::Errno;
use ucp::{Error, Multi, Status, Step};

use crate::engine::{Engine, Worker};
use crate::error::without_gil;
use crate::guarded::Guarded;

/// How long a thread that is kept busy goes without looking for signals.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(20);
/// How long an event loop keeps stepping a worker that others wait on too. An idle driver is asleep by then.
const SHARED_TURN: Duration = Duration::from_micros(300);
/// Any longer would overflow the milliseconds of some kernels' `poll`.
const LONGEST_SLEEP: Duration = Duration::from_secs(86_400);

const AWAKE: u8 = 0;
const RUNG: u8 = 1;
const ASLEEP: u8 = 2;

/// Ends a sleep, and makes a system call only if there is one to end.
#[derive(Default)]
pub struct Bell {
    state: AtomicU8,
    fd: OnceLock<OwnedFd>,
    /// The operations that are worth another look.
    tokens: Mutex<Vec<usize>>,
}

impl Bell {
    pub fn ring_for(self: &Arc<Self>, token: usize) {
        self.tokens.lock().push(token);
        self.wake_by_ref();
    }

    fn fd(&self) -> ucp::Result<BorrowedFd<'_>> {
        if let Some(fd) = self.fd.get() {
            return Ok(fd.as_fd());
        }
        let fd = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::os("cannot make a descriptor to sleep on", cause))?;
        Ok(self.fd.get_or_init(|| fd).as_fd())
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(RUNG, SeqCst) == ASLEEP
            && let Some(fd) = self.fd.get()
        {
            // It fails only when the count is full, and so the descriptor is readable.
            _ = rustix::io::write(fd, &1u64.to_ne_bytes());
        }
    }
}

struct Pump {
    driver: ucp::Driver<Multi>,
    bell: Arc<Bell>,
    waker: Waker,
    has_slept: bool,
    waiters: Arc<()>,
}

impl Pump {
    fn new(engine: &Engine, worker: &Worker) -> ucp::Result<Self> {
        let (bell, waiters) = (Arc::<Bell>::default(), engine.waiters.clone());
        Ok(Self { driver: worker.driver()?, waker: bell.clone().into(), bell, has_slept: false, waiters })
    }

    /// After `Sleep`, the next use of the worker makes one of the two descriptors readable.
    fn step(&mut self) -> ucp::Result<Step> {
        self.bell.state.store(AWAKE, SeqCst);
        if std::mem::take(&mut self.has_slept) {
            // It fails only when nobody has rung.
            _ = rustix::io::read(self.bell.fd()?, &mut [0; 8]);
        }
        let step = self.driver.step(&mut Context::from_waker(&self.waker))?;
        if step != Step::Sleep {
            return Ok(step);
        }
        self.bell.fd()?;
        self.has_slept = self.bell.state.compare_exchange(AWAKE, ASLEEP, SeqCst, SeqCst).is_ok();
        Ok(if self.has_slept { Step::Sleep } else { Step::Again })
    }

    /// A signal ends it early.
    fn sleep(&self, deadline: Option<Instant>) -> ucp::Result<()> {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| left.min(LONGEST_SLEEP).try_into().ok());
        let mut fds =
            [self.driver.as_fd(), self.bell.fd()?].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        match rustix::event::poll(&mut fds, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(cause) => Err(Error::os("cannot sleep on the worker's descriptor", cause)),
        }
    }

    /// Whether another thread or event loop waits on the worker. The engine has one clone, and this has one.
    fn is_shared(&self) -> bool {
        Arc::strong_count(&self.waiters) > 2
    }
}

/// Makes progress until `is_over` or the `deadline`, and says whether it is over. It runs Python's signal handlers
/// before it sleeps and before it returns, and fails with what they raise.
pub fn block(
    py: Python<'_>,
    engine: &Engine,
    deadline: Option<Instant>,
    is_over: impl Fn() -> bool + Sync,
) -> PyResult<bool> {
    let worker = engine.worker(py)?;
    let mut pump = None;
    let verdict = loop {
        let verdict = without_gil(py, || {
            let mut own = match pump.take() {
                None if is_over() => return Ok(Some(true)),
                None => Pump::new(engine, worker)?,
                Some(own) => own,
            };
            if own.has_slept {
                own.sleep(deadline)?;
            }
            let verdict = run(&mut own, deadline, &is_over)?;
            pump = verdict.is_none().then_some(own);
            Ok(verdict)
        });
        if let Some(verdict) = py.check_signals().and(verdict).transpose() {
            break verdict;
        }
    };
    if pump.is_some() {
        py.detach(|| drop(pump));
    }
    verdict
}

/// Steps until there is a verdict, or until it is time to look for signals.
fn run(pump: &mut Pump, deadline: Option<Instant>, is_over: impl Fn() -> bool) -> ucp::Result<Option<bool>> {
    let start = Instant::now();
    loop {
        let step = pump.step()?;
        if is_over() {
            return Ok(Some(true));
        }
        match (step, Instant::now()) {
            (Step::Stop, _) => return Err(Error::new(Status::Canceled, "the worker has been closed")),
            (_, now) if deadline.is_some_and(|deadline| deadline <= now) => return Ok(Some(false)),
            (Step::Again, now) if now - start < SIGNAL_INTERVAL => {}
            _ => return Ok(None),
        }
    }
}

/// An event loop's hold on a worker.
#[pyclass(frozen, module = "rucx._native")]
pub struct Driver {
    pump: Guarded<Mutex<Pump>>,
    pub bell: Arc<Bell>,
    /// The descriptors to sleep on, which are open while this lives.
    #[pyo3(get)]
    descriptors: (RawFd, RawFd),
    engine: Arc<Engine>,
}

impl Driver {
    pub fn new(py: Python<'_>, engine: &Arc<Engine>) -> PyResult<Self> {
        let worker = engine.worker(py)?;
        let (descriptors, pump) = without_gil(py, || {
            let pump = Pump::new(engine, worker)?;
            Ok(((pump.driver.as_fd().as_raw_fd(), pump.bell.fd()?.as_raw_fd()), pump))
        })?;
        Ok(Self {
            bell: pump.bell.clone(),
            pump: Guarded::new(pump.into()),
            descriptors,
            engine: engine.clone(),
        })
    }
}

#[pymethods]
impl Driver {
    /// Makes some progress. Returns whether to sleep now, and the tokens of the operations to look at.
    fn turn(&self, py: Python<'_>) -> PyResult<(bool, Vec<usize>)> {
        let (pump, worker) = (self.pump.get(py)?, self.engine.worker(py)?);
        without_gil(py, || {
            let (mut pump, start) = (pump.lock(), Instant::now());
            loop {
                let step = pump.step()?;
                let tokens = std::mem::take(&mut *self.bell.tokens.lock());
                // A step disarms the worker under others who sleep on it, and the loop may be long in coming back.
                // So this goes on until it has armed it again, or else wakes them.
                if step == Step::Again && pump.is_shared() {
                    if tokens.is_empty() && start.elapsed() < SHARED_TURN {
                        continue;
                    }
                    worker.progress();
                }
                return Ok((step == Step::Sleep, tokens));
            }
        })
    }
}
