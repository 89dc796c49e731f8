//! Sleeping on a worker while other calls go on.
//!
//! Arming covers only what the worker was doing then. So a later call that may make work, or end a request, wakes
//! whoever sleeps. That costs one system call for each arming, and nothing while the worker is not armed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::num::NonZeroUsize;

use parking_lot::Mutex;
use ucp::raw::{Arm, Waker};
use ucs::Result;

use crate::boundary::this_thread;
use crate::conditions::{Condition, Conditions};

/// How many threads that have slept are remembered.
const MOST_THREADS: usize = 256;

/// The threads in `ucp_worker_wait`.
#[derive(Default)]
struct Waiters {
    count: usize,
    /// Whether they have been woken. Arming clears the descriptor, and so has to wait until they have all seen it.
    are_woken: bool,
}

/// Its methods are for a thread that has entered the worker. They take that worker's conditions, and as `arm_engine`
/// a way to arm its engine.
pub struct Sleepers {
    /// Any thread may use it, in any thread mode.
    pub waker: Result<Waker>,
    /// While the worker is armed: the thread that armed it, unless several have.
    armed_by: Cell<Option<NonZeroUsize>>,
    /// Threads that have armed a shared worker, and whether another has ended a request since. Such a thread may
    /// have looked at that request just before, so its next arming answers `Busy`.
    threads: RefCell<VecDeque<(NonZeroUsize, bool)>>,
    waiters: Mutex<Waiters>,
}

impl Sleepers {
    pub fn new(waker: Result<Waker>) -> Self {
        Self { waker, armed_by: Cell::new(None), threads: RefCell::default(), waiters: Mutex::default() }
    }

    /// Wakes those who may be asleep.
    pub fn wake(&self, conditions: &Conditions) {
        if conditions.is(Condition::Armed) {
            self.signal(conditions);
        }
    }

    #[cold]
    fn signal(&self, conditions: &Conditions) {
        conditions.set(Condition::Armed, false);
        let mut waiters = self.waiters.lock();
        waiters.are_woken = waiters.count > 0;
        self.waker.iter().for_each(Waker::wake);
    }

    /// Notes that this thread does not sleep on the worker.
    pub fn note_awake(&self, conditions: &Conditions) {
        if conditions.is(Condition::Armed) && self.armed_by.get() == Some(this_thread()) {
            conditions.set(Condition::Armed, false);
        }
    }

    /// Tells other threads, whether they sleep or are about to, that a request may have ended.
    #[inline]
    pub fn after_completion(&self, conditions: &Conditions) {
        if conditions.is(Condition::HasSleepers) {
            self.note_missed();
        }
        self.wake(conditions);
    }

    #[inline(never)]
    fn note_missed(&self) {
        for (thread, missed) in self.threads.borrow_mut().iter_mut() {
            *missed |= *thread != this_thread();
        }
    }

    /// Whether this thread may have missed the end of a request. It is told once.
    fn take_missed(&self, conditions: &Conditions) -> bool {
        let (mut threads, this) = (self.threads.borrow_mut(), this_thread());
        if let Some((_, missed)) = threads.iter_mut().find(|(thread, _)| *thread == this) {
            return std::mem::take(missed);
        }
        conditions.set(Condition::HasSleepers, true);
        threads.truncate(MOST_THREADS - 1);
        threads.push_front((this, false));
        false
    }

    /// Follows a progress that found nothing while the worker was armed. That may have undone the arming, but must not
    /// wake anybody, or two threads that each make progress before they sleep would keep each other awake.
    #[inline(never)]
    pub fn rearm(&self, conditions: &Conditions, arm_engine: impl FnOnce() -> Result<Arm>) {
        if !matches!(self.try_arm(arm_engine), Ok(Arm::Armed)) {
            self.wake(conditions);
        }
    }

    fn try_arm(&self, arm_engine: impl FnOnce() -> Result<Arm>) -> Result<Arm> {
        if self.waiters.lock().are_woken { Ok(Arm::Busy) } else { arm_engine() }
    }

    /// Prepares this thread to sleep, unless there is progress to make.
    pub fn arm(&self, conditions: &Conditions, arm_engine: impl FnOnce() -> Result<Arm>) -> Result<Arm> {
        self.note_awake(conditions);
        let has_missed = conditions.is(Condition::Shared) && self.take_missed(conditions);
        let answer = self.try_arm(arm_engine);
        match answer {
            Ok(Arm::Armed) if has_missed => return Ok(Arm::Busy),
            Ok(Arm::Armed) => {
                self.armed_by.set(Some(this_thread()).filter(|_| !conditions.is(Condition::Armed)));
                conditions.set(Condition::Armed, true);
            }
            // The attempt may have taken a signal that others are waiting for too.
            _ => self.wake(conditions),
        }
        answer
    }

    /// Counts this thread, which has just armed the worker, among those in `ucp_worker_wait`.
    pub fn begin_wait(&self) -> Waiter<'_> {
        self.waiters.lock().count += 1;
        Waiter(self)
    }
}

/// Counts a thread among the waiters while it lives. It may outlive the thread's stay in the worker.
pub struct Waiter<'a>(&'a Sleepers);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut waiters = self.0.waiters.lock();
        waiters.count -= 1;
        waiters.are_woken &= waiters.count > 0;
    }
}
