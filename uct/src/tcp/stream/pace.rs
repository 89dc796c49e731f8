//! Whether a send is written at once or held to share a write with those that follow.
//!
//! The first send of a burst waits only if several messages have just come, and the last burst was of several too: it is
//! then most likely the first of as many answers. Holding a later one pays only if another joins it, so a caller
//! whose held sends keep leaving alone is soon held only once in hundreds.

const FIRST_RESPITE: u16 = 4;
const LONGEST_RESPITE: u16 = 512;

#[derive(Debug, Default)]
pub(super) struct Pace {
    /// The burst of the last send.
    burst: u64,
    /// Sends held in this burst.
    held: u32,
    /// How many more sends are written at once, though they are not the first of their burst.
    direct: u16,
    /// What `direct` was last set to.
    respite: u16,
}

impl Pace {
    /// Counts a send made in `burst`, which may `follow_several` messages, and says whether to hold it.
    #[inline]
    pub fn holds(&mut self, burst: u64, follows_several: bool) -> bool {
        if self.burst != burst {
            let holds = follows_several && self.held > 1;
            self.burst = burst;
            self.learn();
            self.held = holds.into();
            holds
        } else if self.direct > 0 {
            self.direct -= 1;
            false
        } else {
            self.held = self.held.saturating_add(1);
            true
        }
    }

    #[inline]
    fn learn(&mut self) {
        match std::mem::take(&mut self.held) {
            0 => {}
            1 => {
                self.respite = (self.respite * 4).clamp(FIRST_RESPITE, LONGEST_RESPITE);
                self.direct = self.respite;
            }
            _ => self.respite = 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_who_waits_for_each_send_is_rarely_held_and_bursts_are_batched_again_later() {
        let (mut pace, mut burst) = (Pace::default(), 1);
        for _ in 0..10_000 {
            burst += u64::from(pace.holds(burst, false));
        }
        assert!(burst < 30, "{burst}");
        let mut held = |burst| (0..64).filter(|_| pace.holds(burst, false)).count();
        assert_eq!((100..110).map(&mut held).collect::<Vec<_>>().last(), Some(&63));
    }

    #[test]
    fn the_first_of_a_burst_is_held_only_after_several_messages_and_a_burst_of_several() {
        let first_is_held = |earlier_sends: usize, follows_several| {
            let mut pace = Pace::default();
            (0..earlier_sends).for_each(|_| _ = pace.holds(1, false));
            pace.holds(2, follows_several)
        };
        assert_eq!(
            [first_is_held(8, true), first_is_held(8, false), first_is_held(1, true)],
            [true, false, false]
        );
    }
}
