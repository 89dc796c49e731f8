//! The round-trip time and its spread, smoothed as TCP does it.

use super::Time;

/// The wait before anything has been measured.
const FIRST_WAIT: Time = 10_000_000;

#[derive(Debug, Default)]
pub(super) struct Rtt {
    /// 0 before the first sample.
    smoothed: Time,
    spread: Time,
}

impl Rtt {
    pub fn sample(&mut self, rtt: Time) {
        // One answer from a peer that was stopped must not slow recovery for long.
        let rtt = rtt.min(4 * self.wait().max(FIRST_WAIT));
        if self.smoothed == 0 {
            (self.smoothed, self.spread) = (rtt.max(1), rtt / 2);
        } else {
            self.spread = self.spread - self.spread / 4 + self.smoothed.abs_diff(rtt) / 4;
            self.smoothed = self.smoothed - self.smoothed / 8 + rtt / 8;
        }
    }

    /// How long an answer can be expected to take at most.
    #[inline]
    pub fn wait(&self) -> Time {
        if self.smoothed == 0 { FIRST_WAIT } else { self.smoothed + 4 * self.spread }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_settles_near_a_steady_time_and_widens_with_jitter() {
        let mut rtt = Rtt::default();
        (0..100).for_each(|_| rtt.sample(50_000));
        assert!((50_000..51_000).contains(&rtt.wait()));
        (0..100).for_each(|turn| rtt.sample(if turn % 2 == 0 { 20_000 } else { 80_000 }));
        assert!(rtt.wait() > 150_000);
    }
}
