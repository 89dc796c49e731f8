//! How many packets may be on their way: it doubles each round trip until the first loss, then grows by one
//! each round trip, and halves once for each round trip that has a loss, down to one packet. Below
//! that, the [wait](super::liveness) before a packet is sent again doubles with each of its losses.

use super::sequence::WINDOW;

const FIRST_LIMIT: u32 = 64;
/// A step up takes at least this many acknowledged packets. Senders whose fair share is about one packet would
/// otherwise double their load each round trip.
const LEAST_STEP: u32 = 16;

#[derive(Debug)]
pub(super) struct Congestion {
    limit: u32,
    /// Packets acknowledged towards the next step up.
    earned: u32,
    /// The losses of transmissions below this stamp have been answered for. It is 0 before the first.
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
            let step = self.limit.max(LEAST_STEP);
            (self.limit, self.earned) = (self.limit + self.earned / step, self.earned % step);
        }
        self.limit = self.limit.min(WINDOW as u32);
    }

    /// The transmission with `stamp` was lost, and those below `next` have been made.
    pub fn lost(&mut self, stamp: u64, next: u64) {
        if stamp >= self.forgiven {
            *self = Self { limit: (self.limit / 2).max(1), earned: 0, forgiven: next };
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
        assert_eq!(congestion.limit(), 1);
    }
}
