//! Driving a worker from a task, which spins briefly and then sleeps in its runtime's reactor.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::Context;
use std::time::Duration;

use ucs::Result;

use super::shared::pace::{Pace, Phase};
use super::shared::{self, Driving, Shared};
use crate::{Mode, Single};

/// How many idle turns a step makes before it lets other tasks run.
const TURNS_PER_STEP: usize = 8;

/// What a task does after [`Driver::step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Returns `Pending`. It has been woken already.
    Again,
    /// Asks its reactor to wake it when the driver's descriptor is readable, and returns `Pending`.
    Sleep,
    /// Ends, since the worker has been shut down.
    Stop,
}

/// Makes progress for a worker's futures and handlers. While it exists, futures rely on it and do not spin.
///
/// With the `tokio` feature, spawn its `run`. For another runtime, call [`step`](Self::step) from a task.
#[must_use = "futures wait for a driver, so it has to be run"]
pub struct Driver<M: Mode = Single> {
    driving: Driving<M>,
    pace: Pace,
}

impl<M: Mode> Driver<M> {
    pub(super) fn new(shared: &Shared<M>) -> Result<Self> {
        shared.fd()?;
        Ok(Self { driving: Driving::new(shared), pace: Pace::default() })
    }

    /// Makes some progress. The task is woken whenever the worker is used while it sleeps.
    ///
    /// # Errors
    /// If a transport cannot be armed.
    pub fn step(&mut self, cx: &mut Context<'_>) -> Result<Step> {
        let shared = self.driving.shared();
        if (0..TURNS_PER_STEP).any(|_| shared.turn(None, false) > 0) {
            self.pace.busy();
        } else {
            let phase = self.pace.idle();
            let is_armed = matches!(phase, Phase::Sleep(_)) && shared.arm(Some(cx.waker()), false)?;
            if shared.peek(|state| state.is_shut_down) {
                return Ok(Step::Stop);
            } else if phase == Phase::Yield {
                std::thread::yield_now();
            }
            // A reactor that reports only edges would miss a descriptor that is readable already.
            if is_armed && !shared::readable([self.as_fd()], Some(Duration::ZERO)) {
                self.pace.busy();
                return Ok(Step::Sleep);
            }
        }
        cx.waker().wake_by_ref();
        Ok(Step::Again)
    }

    /// Drives the worker on tokio, until it is dropped or shut down. If this future is dropped first, the worker's
    /// futures go back to making progress themselves.
    ///
    /// # Errors
    /// If tokio cannot watch the descriptor, or a transport cannot be armed.
    ///
    /// # Panics
    /// Outside a runtime that has I/O enabled.
    #[cfg(feature = "tokio")]
    pub async fn run(mut self) -> Result<()> {
        use std::task::{Poll, ready};

        use tokio::net::unix::pipe::Receiver;

        let unwatchable =
            |cause: std::io::Error| ucs::Error::os("tokio cannot watch the worker's descriptor", cause);
        let fd = self.as_fd().try_clone_to_owned().map_err(unwatchable)?;
        // Unlike `AsyncFd`, this watches an owned descriptor through a safe call. It is never read from.
        let fd = Receiver::from_owned_fd_unchecked(fd).map_err(unwatchable)?;
        let clear_readiness = || _ = fd.try_io(|| Err::<(), _>(std::io::ErrorKind::WouldBlock.into()));
        std::future::poll_fn(|cx| {
            loop {
                match self.step(cx)? {
                    Step::Again => return Poll::Pending,
                    Step::Sleep => {
                        ready!(fd.poll_read_ready(cx)).map_err(unwatchable)?;
                        clear_readiness();
                    }
                    Step::Stop => return Poll::Ready(Ok(())),
                }
            }
        })
        .await
    }
}

impl<M: Mode> AsFd for Driver<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.driving.shared().fd().expect("a driver's worker has a descriptor")
    }
}

impl<M: Mode> fmt::Debug for Driver<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}
