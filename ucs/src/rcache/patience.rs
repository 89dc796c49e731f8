//! A bounded wait for another thread's short step, for callers that have a slower way to go on.

use std::thread;
use std::time::{Duration, Instant};

/// Long enough for a thread that has lost its core on a busy machine to get one back.
const LIMIT: Duration = Duration::from_millis(100);
/// After this, sleep: a yield gives no time to a thread of lower priority.
const YIELDING: Duration = Duration::from_micros(200);

#[derive(Debug, Default)]
pub(super) struct Patience {
    since: Option<Instant>,
}

impl Patience {
    /// Lets other threads run, and says whether to try again.
    #[cold]
    pub fn wait(&mut self) -> bool {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited < YIELDING {
            thread::yield_now();
        } else {
            thread::sleep(YIELDING / 4);
        }
        waited < LIMIT
    }
}
