//! How a polling thread waits. A put to mapped or device memory wakes nobody, so every sleep is short.

use std::thread;
use std::time::{Duration, Instant};

use ucp::{Multi, Worker};

/// How long a thread polls, yielding its core between turns, before it starts to nap.
const EAGER: Duration = Duration::from_micros(500);
/// A nap lasts an eighth of the time spent idle, up to this.
const LONGEST_NAP: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Pace {
    idle_since: Option<Instant>,
}

impl Pace {
    /// Ends a turn of polling.
    pub fn turn(&mut self, worker: &Worker<Multi>, was_busy: bool) {
        if was_busy {
            self.idle_since = None;
            return;
        }
        let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
        let nap = LONGEST_NAP.min(idle / 8);
        if idle < EAGER {
            thread::yield_now();
        } else if worker.wait(Some(nap)).is_err() {
            // The context lacks `Features::WAKEUP`.
            thread::sleep(nap);
        }
    }
}
