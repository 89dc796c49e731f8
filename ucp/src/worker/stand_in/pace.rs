//! How often the stand-in looks whether its worker is away.
//!
//! Each look takes a moment of some core's time, and so does standing in for a worker that would soon have been back. So
//! looks are close together only after standing in has been of use, and grow apart otherwise.

use std::time::Duration;

const SHORTEST: Duration = Duration::from_micros(50);
/// A worker that is away is found within twice this time.
pub(super) const LONGEST: Duration = Duration::from_millis(4);
/// Of so many pauses two are the shortest, to find out whether short absences have become worth standing in for.
const TRIAL_EVERY: u32 = 32;

pub(super) struct Pace {
    pause: Duration,
    looks: u32,
    /// Whether the stand-in has done anything in this absence that a peer may have been waiting for.
    pub was_useful: bool,
}

impl Pace {
    pub fn new() -> Self {
        Self { pause: LONGEST, looks: 0, was_useful: false }
    }

    /// The pause after a look that has found the worker there.
    pub fn after_look(&mut self) -> Duration {
        (self.pause, self.looks) = (LONGEST.min(self.pause * 3 / 2), (self.looks + 1) % TRIAL_EVERY);
        if self.looks >= TRIAL_EVERY - 2 { SHORTEST } else { self.pause }
    }

    /// The pause after the worker has come back.
    pub fn after_absence(&mut self) -> Duration {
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
        let pauses: Vec<_> = (0..10 * TRIAL_EVERY).map(|_| pace.after_look()).collect();
        assert!(pauses.iter().all(|&pause| pause <= LONGEST));
        assert!(pauses.iter().sum::<Duration>() > 8 * TRIAL_EVERY * LONGEST);
        assert!(pauses[pauses.len() / 2..].contains(&SHORTEST));
    }
}
