//! Waits that end, and that leave the CPU to whoever is waited for.

use std::os::fd::BorrowedFd;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

/// How long a wait may last. Only a test that is failing comes near it.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// The pause between the turns of a polling loop.
#[derive(Debug)]
pub struct Patience<'a> {
    what: &'a str,
    end: Instant,
    turns: u32,
}

impl<'a> Patience<'a> {
    /// How many turns only yield, before pauses become short sleeps.
    const EAGER_TURNS: u32 = 2000;

    /// Starts to wait for `what`, for up to [`DEADLINE`].
    pub fn new(what: &'a str) -> Self {
        Self::within(DEADLINE, what)
    }

    /// Starts to wait for `what`, for up to `limit`.
    pub fn within(limit: Duration, what: &'a str) -> Self {
        Self { what, end: Instant::now() + limit, turns: 0 }
    }

    /// Lets others run.
    ///
    /// # Panics
    /// If the time is up.
    #[track_caller]
    pub fn pause(&mut self) {
        assert!(Instant::now() < self.end, "timed out waiting for {}", self.what);
        self.turns += 1;
        if self.turns < Self::EAGER_TURNS {
            thread::yield_now();
        } else {
            thread::sleep(Duration::from_micros(200));
        }
    }

    /// Notes that work was done, so that the next pauses are short again. The deadline stays.
    pub fn progressed(&mut self) {
        self.turns = 0;
    }
}

/// Calls `attempt` until it gives a value.
///
/// # Panics
/// After [`DEADLINE`], naming `what`.
#[track_caller]
pub fn get<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut patience = Patience::new(what);
    loop {
        match attempt() {
            Some(value) => return value,
            None => patience.pause(),
        }
    }
}

/// Calls `done` until it is true.
///
/// # Panics
/// After [`DEADLINE`], naming `what`.
#[track_caller]
pub fn until(what: &str, mut done: impl FnMut() -> bool) {
    get(what, || done().then_some(()));
}

/// Calls `step` about once a millisecond for `time`, to show that something does not happen.
pub fn keep(time: Duration, mut step: impl FnMut()) {
    let end = Instant::now() + time;
    loop {
        let last = Instant::now() >= end;
        step();
        if last {
            return;
        }
        thread::sleep(Duration::from_millis(1));
    }
}

/// Sleeps until `fd` is readable, for up to `limit`, and says whether it is.
pub fn is_readable(fd: BorrowedFd<'_>, limit: Duration) -> bool {
    let limit = limit.try_into().expect("a limit that the kernel takes");
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit))) == Ok(1)
}
