//! How often the stand-in looks whether its worker is away.
//!
//! Each look takes a moment of some core's time, and so does standing in for a worker that would soon have been back. So
//! looks are close together only after standing in has been of use, and grow apart otherwise.

use std::time::Duration;

/// A worker that makes no call for so long is away.
const SHORTEST: Duration = Duration::from_micros(50);
pub(super) const LONGEST: Duration = Duration::from_millis(4);

pub(super) struct Pace {
    pause: Duration,
    /// Whether the next look is only to confirm what the last one found.
    is_confirming: bool,
    /// Whether the stand-in has done anything in this absence that a peer may have been waiting for.
    pub was_useful: bool,
}

impl Pace {
    pub fn new() -> Self {
        Self { pause: LONGEST, is_confirming: false, was_useful: false }
    }

    /// The pause after a look that has found a call since the last one. With `is_out`, the worker is between calls.
    pub fn after_look(&mut self, is_out: bool) -> Duration {
        self.is_confirming = is_out && !self.is_confirming;
        if self.is_confirming {
            return SHORTEST;
        }
        self.pause = LONGEST.min(self.pause * 2);
        self.pause
    }

    /// The pause after the worker has come back.
    pub fn after_absence(&mut self) -> Duration {
        self.is_confirming = false;
        self.pause =
            if std::mem::take(&mut self.was_useful) { SHORTEST } else { LONGEST.min(self.pause * 4) };
        self.pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_are_close_together_only_after_an_absence_in_which_standing_in_was_of_use() {
        let mut pace = Pace::new();
        assert_eq!(pace.after_absence(), LONGEST);
        pace.was_useful = true;
        assert_eq!(pace.after_absence(), SHORTEST);
        let pauses: Vec<_> = (0..8).map(|_| pace.after_look(false)).collect();
        assert!(pauses.is_sorted() && pauses[0] < LONGEST / 10 && pauses[7] == LONGEST);
    }

    #[test]
    fn a_worker_that_is_between_calls_is_soon_looked_at_again_but_only_once() {
        let mut pace = Pace::new();
        assert_eq!([true; 4].map(|is_out| pace.after_look(is_out)), [SHORTEST, LONGEST, SHORTEST, LONGEST]);
    }
}
