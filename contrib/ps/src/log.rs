//! Warnings that peers can cause at will. However many there are, they cost the log a few lines a minute.

use std::fmt;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PERIOD: Duration = Duration::from_secs(60);
const LINES_IN_A_PERIOD: u64 = 20;

/// One kind of warning. Each kind has its own, so that a flood of one hides no other.
#[derive(Debug, Default)]
pub(crate) struct Throttle(Mutex<Option<Period>>);

#[derive(Debug)]
struct Period {
    start: Instant,
    warnings: u64,
}

impl Throttle {
    /// Logs `message`, unless there have been too many. Text from a peer has to be escaped already.
    pub fn warn(&self, message: fmt::Arguments<'_>) {
        let mut current = self.0.lock();
        let past = current.take_if(|period| period.start.elapsed() >= PERIOD);
        let period = current.get_or_insert_with(|| Period { start: Instant::now(), warnings: 0 });
        period.warnings += 1;
        let count = period.warnings;
        drop(current);
        match past.map_or(0, |past| past.warnings.saturating_sub(LINES_IN_A_PERIOD)) {
            0 if count < LINES_IN_A_PERIOD => ucs::warn!("{message}"),
            0 if count == LINES_IN_A_PERIOD => {
                ucs::warn!("{message} (more like this are left out for a minute)")
            }
            0 => {}
            left_out => ucs::warn!("{message} ({left_out} more like this were left out)"),
        }
    }
}
