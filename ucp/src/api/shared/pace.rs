//! What to do while nothing happens: spin, then yield the CPU, then sleep.

use std::time::{Duration, Instant};

/// An answer that is on its way usually comes within this time.
const SPIN: Duration = Duration::from_micros(20);
/// After this time, the cost of being woken is small beside the wait.
const YIELD: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::api) enum Phase {
    Spin,
    Yield,
    /// With how long it has been idle.
    Sleep(Duration),
}

/// Tells how long a worker has been idle, and reads no clock while it is busy.
#[derive(Default)]
pub(in crate::api) struct Pace {
    idle_since: Option<Instant>,
}

impl Pace {
    #[inline]
    pub fn busy(&mut self) {
        self.idle_since = None;
    }

    pub fn idle(&mut self) -> Phase {
        let now = Instant::now();
        match now - *self.idle_since.get_or_insert(now) {
            idle if idle < SPIN => Phase::Spin,
            idle if idle < YIELD => Phase::Yield,
            idle => Phase::Sleep(idle),
        }
    }
}
