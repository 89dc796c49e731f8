//! Sleeping on a worker while other calls go on.
//!
//! Arming covers only what the worker was doing then. So a later call that may make work, or end a request, wakes
//! whoever sleeps. That costs one system call for each arming, and nothing while the worker is not armed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use parking_lot::Mutex;
use ucp::raw::{Arm, Waker};
use ucs::Result;

use crate::worker::{Condition, Entered, Worker};

/// How many threads that have slept are remembered.
const MOST_THREADS: usize = 256;

/// The threads in `ucp_worker_wait`.
#[derive(Default)]
struct Waiters {
    count: usize,
    /// Whether they have been woken. Arming clears the descriptor, and so has to wait until they have all seen it.
    are_woken: bool,
}

pub struct Sleepers {
    /// Any thread may use it, in any thread mode.
    pub waker: Result<Waker>,
    /// While the worker is armed: the thread that armed it, unless several have.
    armed_by: Cell<Option<libc::pthread_t>>,
    /// Threads that have armed a shared worker, and whether another has ended a request since. Such a thread may
    /// have looked at that request just before, so its next arming answers `Busy`.
    threads: RefCell<VecDeque<(libc::pthread_t, bool)>>,
    waiters: Mutex<Waiters>,
}

impl Sleepers {
    pub fn new(waker: Result<Waker>) -> Self {
        Self { waker, armed_by: Cell::new(None), threads: RefCell::default(), waiters: Mutex::default() }
    }

    /// Whether the calling thread may have missed the end of a request. It is told once.
    fn take_missed(&self) -> bool {
        let (mut threads, this) = (self.threads.borrow_mut(), this_thread());
        if let Some((_, missed)) = threads.iter_mut().find(|(thread, _)| *thread == this) {
            return std::mem::take(missed);
        }
        threads.truncate(MOST_THREADS - 1);
        threads.push_front((this, false));
        false
    }
}

/// Counts a thread among the waiters while it lives.
pub struct Waiter<'a>(&'a Sleepers);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut waiters = self.0.waiters.lock();
        waiters.count -= 1;
        waiters.are_woken &= waiters.count > 0;
    }
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: the call has no precondition.
    unsafe { libc::pthread_self() }
}

/// Wakes those who may be asleep on `worker`, which the caller has entered.
#[inline]
pub fn wake(worker: &Worker) {
    #[cold]
    fn signal(sleepers: &Sleepers) {
        let mut waiters = sleepers.waiters.lock();
        waiters.are_woken = waiters.count > 0;
        sleepers.waker.iter().for_each(Waker::wake);
    }
    if worker.is(Condition::Armed) {
        worker.set(Condition::Armed, false);
        signal(&worker.sleepers);
    }
}

/// Notes that the calling thread, which has entered `worker`, does not sleep on it.
#[inline]
pub fn note_awake(worker: &Worker) {
    if worker.is(Condition::Armed) && worker.sleepers.armed_by.get() == Some(this_thread()) {
        worker.set(Condition::Armed, false);
    }
}

/// Tells other threads, whether they sleep or are about to, that a request may have ended.
#[inline]
pub fn after_completion(worker: &Worker) {
    for (thread, missed) in worker.sleepers.threads.borrow_mut().iter_mut() {
        *missed |= *thread != this_thread();
    }
    wake(worker);
}

/// Follows a progress that found `events`. An idle one may have undone the arming, but must not wake anybody, or two
/// threads that each make progress before they sleep would keep each other awake.
#[inline]
pub fn after_progress(worker: &mut Entered<'_>, events: usize) {
    if events > 0 {
        after_completion(worker.worker);
    } else if worker.worker.is(Condition::Armed) && !matches!(try_arm(worker), Ok(Arm::Armed)) {
        wake(worker.worker);
    }
}

fn try_arm(worker: &mut Entered<'_>) -> Result<Arm> {
    let is_busy = !worker.postponed().is_empty()
        || worker.worker.is(Condition::Starved)
        || worker.worker.sleepers.waiters.lock().are_woken;
    if is_busy { Ok(Arm::Busy) } else { worker.engine().arm() }
}

/// Prepares the calling thread to sleep, unless there is progress to make.
pub fn arm(entered: &mut Entered<'_>) -> Result<Arm> {
    let worker = entered.worker;
    note_awake(worker);
    let has_missed = worker.is(Condition::Shared) && worker.sleepers.take_missed();
    let answer = try_arm(entered);
    if has_missed && matches!(answer, Ok(Arm::Armed)) {
        return Ok(Arm::Busy);
    }
    if matches!(answer, Ok(Arm::Armed)) {
        worker.sleepers.armed_by.set(Some(this_thread()).filter(|_| !worker.is(Condition::Armed)));
        worker.set(Condition::Armed, true);
    } else {
        // The attempt may have taken a signal that others are waiting for too.
        wake(worker);
    }
    answer
}

/// As [`arm`], for `ucp_worker_wait`. Gives `None` if there is progress to make.
pub fn begin_wait<'a>(worker: &mut Entered<'a>) -> Result<Option<Waiter<'a>>> {
    let sleepers = &worker.worker.sleepers;
    Ok((arm(worker)? == Arm::Armed).then(|| {
        sleepers.waiters.lock().count += 1;
        Waiter(sleepers)
    }))
}
