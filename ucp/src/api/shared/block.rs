//! How threads wait: making progress, and sleeping when there is none to make.
//!
//! A thread arms the worker, then looks once more at what it waits for, and only then sleeps. Whatever happens after
//! the look makes the worker's descriptor readable, or raises the thread's own signal.

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use ucs::sys::poller::Signal;
use ucs::{Error, Result, Status};

use super::Shared;
use super::pace::{Pace, Phase};
use super::park::SPINNING;
use super::state::State;
use crate::Mode;
use crate::raw::RequestId;

/// How many idle turns a spinning thread makes between looks at the clock.
const SPIN_TURNS: u32 = 64;
/// A worker that cannot sleep takes naps once it has been idle for this long, each a small part of that time.
const NAP_AFTER: Duration = Duration::from_millis(5);
const NAP_FRACTION: u32 = 100;
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// How long a peer has to let go of a cancelled operation, before its endpoint is broken.
const GRACE: Duration = Duration::from_secs(1);

/// What wakes one sleeping thread.
struct ThreadSignal(Signal);

impl Wake for ThreadSignal {
    fn wake(self: Arc<Self>) {
        self.0.raise();
    }
}

/// Waits until one of `fds` is readable, and says whether one is. A signal ends the wait early.
pub(in crate::api) fn readable<const N: usize>(fds: [BorrowedFd<'_>; N], timeout: Option<Duration>) -> bool {
    // Any longer would overflow the milliseconds of some kernels' `poll`.
    let timeout = timeout.and_then(|time| time.min(Duration::from_secs(86_400)).try_into().ok());
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    rustix::event::poll(&mut fds, timeout.as_ref()).is_ok_and(|ready| ready > 0)
}

/// One wait of one thread.
struct Wait<'a, M: Mode> {
    shared: &'a Shared<M>,
    deadline: Option<Instant>,
    pace: Pace,
    signal: Option<Arc<ThreadSignal>>,
}

impl<M: Mode> Wait<'_, M> {
    #[inline]
    fn run<T>(&mut self, mut look: impl FnMut(&Waker) -> Option<T>) -> Option<T> {
        let mut turns = SPIN_TURNS;
        loop {
            let was_busy = self.spin(turns);
            if let Some(value) = look(SPINNING) {
                return Some(value);
            } else if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return None;
            } else if was_busy {
                self.pace.busy();
                turns = SPIN_TURNS;
                continue;
            }
            match self.pace.idle() {
                Phase::Spin => continue,
                Phase::Yield => std::thread::yield_now(),
                Phase::Sleep(idle) => {
                    if let Some(value) = self.sleep(idle, &mut look) {
                        return Some(value);
                    }
                }
            }
            turns = 1;
        }
    }

    /// Makes up to `turns` turns, and says whether something happened.
    #[inline]
    fn spin(&self, turns: u32) -> bool {
        for _ in 0..turns {
            if self.shared.turn(None, false) > 0 {
                return true;
            } else if M::THREADS {
                // Gives other threads a chance at the lock.
                std::hint::spin_loop();
            }
        }
        false
    }

    #[cold]
    fn sleep<T>(&mut self, idle: Duration, look: &mut dyn FnMut(&Waker) -> Option<T>) -> Option<T> {
        // Here it unwinds as a handler's panic does, and cannot leave the thread asleep.
        ucs::log::resume_panic();
        let Some((fd, signal)) = self.shared.fd().ok().and_then(|fd| Some((fd, self.cleared_signal()?)))
        else {
            nap(idle);
            return None;
        };
        let waker = Waker::from(signal.clone());
        match self.shared.arm(Some(&waker), false) {
            Ok(true) => {}
            Ok(false) => return None,
            Err(_) => {
                nap(idle);
                return None;
            }
        }
        let value = look(&waker);
        if value.is_none() {
            let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            readable([fd, signal.0.as_fd()], left);
            // Whoever woke this thread is busy with the worker, and would only wake it again at once.
            if signal.0.clear() {
                self.pace.busy();
            }
        }
        value
    }

    fn cleared_signal(&mut self) -> Option<Arc<ThreadSignal>> {
        match &self.signal {
            Some(signal) => _ = signal.0.clear(),
            None => self.signal = Some(Arc::new(ThreadSignal(Signal::new().ok()?))),
        }
        self.signal.clone()
    }
}

fn nap(idle: Duration) {
    if idle < NAP_AFTER {
        std::thread::yield_now();
    } else {
        std::thread::sleep(LONGEST_NAP.min(idle / NAP_FRACTION));
    }
}

impl<M: Mode> Drop for Wait<'_, M> {
    /// Its idle turns may have disarmed the worker under those who sleep.
    #[inline]
    fn drop(&mut self) {
        self.shared.enter(|_| {});
    }
}

impl<M: Mode> Shared<M> {
    /// Makes progress until `look` gives a value or the time is up. Unless `look` waits for the worker alone, it
    /// leaves the waker that it is given with whatever it does wait for.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn block<T>(
        &self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&Waker) -> Option<T>,
    ) -> Option<T> {
        if let Some(value) = look(SPINNING) {
            return Some(value);
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Wait { shared: self, deadline, pace: Pace::default(), signal: None }.run(look)
    }

    /// As [`block`](Self::block), within the worker's own timeout.
    ///
    /// # Errors
    /// `TimedOut`, or `Canceled` once the worker has been shut down.
    #[inline]
    pub fn block_until<T>(&self, mut look: impl FnMut() -> Option<T>) -> Result<T> {
        let timeout = self.peek(|state| state.timeout);
        let look = |_: &Waker| look().map(Ok).or_else(|| self.peek(|state| state.closed()).map(Err));
        self.block(timeout, look).unwrap_or_else(|| Err(timed_out(timeout)))
    }

    /// Waits until some operations `are_over`, and stops those that are `pending` at the worker's timeout.
    ///
    /// # Errors
    /// `TimedOut` if it came to that. They are over all the same.
    #[inline]
    pub fn finish(
        &self,
        are_over: impl Fn(&State<M>) -> bool,
        pending: impl Fn(&State<M>) -> Vec<RequestId>,
    ) -> Result<()> {
        let timeout = self.peek(|state| state.timeout);
        if self.block(timeout, |_| self.peek(|state| are_over(state).then_some(()))).is_some() {
            return Ok(());
        }
        self.stop(&are_over, &pending);
        Err(timed_out(timeout))
    }

    /// Cancels the operations that are `pending`, and returns once they `are_over`, whatever their peers do.
    #[cold]
    pub fn stop(&self, are_over: &dyn Fn(&State<M>) -> bool, pending: &dyn Fn(&State<M>) -> Vec<RequestId>) {
        // A handler's panic has to wait: the caller may be the last guard of borrowed memory.
        let mut first = None;
        while let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.try_to_stop(are_over, pending))) {
            match first {
                None => first = Some(panic),
                Some(_) => ucs::contain(|| drop(panic)),
            }
        }
        if let Some(panic) = first {
            resume_unwind(panic);
        }
    }

    fn try_to_stop(
        &self,
        are_over: &dyn Fn(&State<M>) -> bool,
        pending: &dyn Fn(&State<M>) -> Vec<RequestId>,
    ) {
        let look = |_: &Waker| self.peek(|state| are_over(state).then_some(()));
        self.enter(|state| state.cancel(pending(state)));
        while self.block(Some(GRACE), look).is_none() {
            self.enter(|state| state.abort(pending(state)));
        }
    }
}

#[cold]
pub(in crate::api) fn timed_out(timeout: Option<Duration>) -> Error {
    Error::new(Status::TimedOut, format!("timed out after {:?}", timeout.unwrap_or_default()))
}
