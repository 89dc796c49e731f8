//! Polling for a moment before a worker sleeps, since being woken takes longer than most answers do.
//!
//! It only looks. What it finds is left for the next progress, so that messages take effect in the order of their callbacks.
//!
//! It goes on only while it pays. Each time that it finds nothing, twice as many sleeps go without it.

use std::time::{Duration, Instant};

use uct::Iface as _;

use super::Engine;

/// Enough for a peer that is asleep itself to wake up and answer.
const LONGEST: Duration = Duration::from_micros(50);
/// The most sleeps in a row that go without are two to this power.
const MOST_DOUBLINGS: u8 = 10;
/// So many successes make up for one failure.
const HITS_A_MISS: u8 = 8;
/// The clock is read once in so many polls.
const POLLS_A_LOOK: usize = 16;

#[derive(Default)]
pub(super) struct Linger {
    doublings: u8,
    hits: u8,
    skips: u16,
}

impl Linger {
    fn is_due(&mut self) -> bool {
        let is_due = self.skips == 0;
        self.skips -= u16::from(!is_due);
        is_due
    }

    fn note(&mut self, is_hit: bool) {
        if is_hit {
            self.hits = (self.hits + 1) % HITS_A_MISS;
            self.doublings = self.doublings.saturating_sub((self.hits == 0).into());
        } else {
            self.skips = (1 << self.doublings) - 1;
            self.doublings = MOST_DOUBLINGS.min(self.doublings + 1);
        }
    }
}

impl Engine {
    /// Polls for up to 50 µs in place of sleeping, if that has lately been of use, and says whether there is now progress to
    /// make. It is for a thread that has nothing else to do, and comes before [`arm`](Self::arm).
    pub fn linger(&mut self) -> bool {
        if self.sleep.is_none() || self.is_busy() || !self.linger.is_due() {
            return false;
        }
        let (mut end, mut polls) = (None, 0);
        let is_hit = loop {
            match self.sense() {
                None => return false,
                Some(true) => break true,
                Some(false) => polls += 1,
            }
            if polls % POLLS_A_LOOK == 0 {
                let now = Instant::now();
                if now >= *end.get_or_insert(now + LONGEST) {
                    break false;
                }
            }
        };
        self.linger.note(is_hit);
        is_hit
    }

    /// Whether progress would find something. `None` if an interface cannot tell.
    fn sense(&mut self) -> Option<bool> {
        for iface in &mut self.ifaces.open {
            if iface.transport.sense()? {
                return Some(true);
            }
        }
        Some(!self.listeners_are_idle())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 10,000 sleeps it lingers before, if it succeeds as `is_hit` says of its attempt's number.
    fn attempts(linger: &mut Linger, is_hit: impl Fn(usize) -> bool) -> usize {
        (0..10_000).fold(0, |count, _| {
            count + usize::from(linger.is_due().then(|| linger.note(is_hit(count))).is_some())
        })
    }

    #[test]
    fn it_goes_on_only_while_nearly_every_attempt_succeeds() {
        let linger = &mut Linger::default();
        assert_eq!(attempts(linger, |number| number % 20 > 0), 10_000);
        assert!(attempts(linger, |number| number % 2 > 0) < 50);
        assert!(attempts(linger, |_| false) < 12);
        assert!(attempts(linger, |_| true) > 8900);
    }
}
