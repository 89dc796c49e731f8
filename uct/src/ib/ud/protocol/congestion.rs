//! How many packets may be on their way: it doubles each round trip until the first loss, then grows by one
//! each round trip, and halves once for each round trip that has a loss.

use super::sequence::WINDOW;

const FIRST_LIMIT: u32 = 64;
const LEAST_LIMIT: u32 = 4;

#[derive(Debug)]
pub(super) struct Congestion {
    limit: u32,
    /// Packets acknowledged towards the next step up.
    earned: u32,
    /// The losses of packets below this number have been answered for. It is 0 before the first.
    forgiven: u64,
}

impl Congestion {
    pub const fn new() -> Self {
        Self { limit: FIRST_LIMIT, earned: 0, forgiven: 0 }
    }

    #[inline]
    pub fn limit(&self) -> u64 {
        self.limit.into()
    }

    #[inline]
    pub fn acknowledged(&mut self, packets: u32) {
        if self.forgiven == 0 {
            self.limit += packets;
        } else {
            self.earned += packets;
            (self.limit, self.earned) = (self.limit + self.earned / self.limit, self.earned % self.limit);
        }
        self.limit = self.limit.min(WINDOW as u32);
    }

    /// Packet `seq` was lost, and those below `sent` have been sent.
    pub fn lost(&mut self, seq: u64, sent: u64) {
        if seq >= self.forgiven {
            *self = Self { limit: (self.limit / 2).max(LEAST_LIMIT), earned: 0, forgiven: sent };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_of_losses_halves_the_limit_once_and_growth_is_then_slow() {
        let mut congestion = Congestion::new();
        congestion.acknowledged(64);
        assert_eq!(congestion.limit(), 128);
        (100..110).for_each(|seq| congestion.lost(seq, 200));
        assert_eq!(congestion.limit(), 64);
        congestion.acknowledged(64);
        assert_eq!(congestion.limit(), 65);
        (200..210).for_each(|seq| congestion.lost(seq, seq + 1));
        assert_eq!(congestion.limit(), LEAST_LIMIT.into());
    }
}
