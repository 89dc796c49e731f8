//! How a producer keeps out of its consumer's cache, chosen from the measured distance between their cores.
//!
//! Writing a line that the consumer's core still holds is most of a message's cost. Cores that share a cache avoid
//! it with laps so long that the lines have moved on to that cache. Distant cores have to go through memory.

use std::time::{Duration, Instant};

use ucs::mem::cache::LINE;

use super::ring::ONE_LINE;

/// A longer message is bulk, which gains from long laps.
pub(super) const BULK: usize = ONE_LINE + 4 * LINE;
/// From this length a message may be written round the caches.
pub(super) const LEAST_UNCACHED: usize = 6 << 10;
/// A ring's usual lap. Its other pages are never touched unless its laps grow long.
pub(super) const SHORT_LAP: usize = 256 << 10;
/// How many of an interface's rings may have had long laps.
pub(super) const LONG_RINGS: u8 = 4;
/// A line that takes this long to come from the peer does not come through a shared cache.
const FAR: Duration = Duration::from_nanos(95);
/// The distance is measured at most once in so many bytes.
const SAMPLE_INTERVAL: u32 = 64 << 10;
/// A peer that sends less than this between two samples is not answering each message.
const FEW_ANSWERS: u64 = 32 << 10;
/// This many samples in a row turn near into far, or the reverse.
const HYSTERESIS: u8 = 3;
/// This many short replies in a row mark the ring as request and reply.
const PING_PONG_RUN: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tactic {
    /// Short laps, and nothing more.
    Plain,
    /// Short laps. The consumer evicts what it has read, and long messages are written round the caches.
    Bypass,
    /// Short laps, with unused lines after each request or reply.
    Spaced,
    /// The same, with laps as long as the ring.
    LongLaps,
}

#[derive(Debug)]
pub(super) struct Tactics {
    pub(super) current: Tactic,
    /// What it uses for a stream to a distant core.
    usual: Tactic,
    /// Whether bulk has been sent since the last sample.
    pub(super) has_bulk: bool,
    /// Of the messages of several lines since then, how many in a row were short and followed one from the peer.
    pub(super) short_replies: u8,
    /// From 0 for far to [`HYSTERESIS`] for near.
    nearness: u8,
    is_near: bool,
    pub(super) is_granted: bool,
    /// Whether the peer has sent little between the last two samples. The shortest messages then share lines, which speeds a
    /// stream but delays a reply.
    pub(super) is_one_way: bool,
    /// The low bits of how far the peer's own ring had been read at the last sample, in units of [`FEW_ANSWERS`].
    heard: u32,
    /// The low bits of the producer's position, and of the beacon, at the last sample.
    sampled_at: u32,
    beacon: u32,
}

impl Tactics {
    pub(super) fn new(may_bypass: bool) -> Self {
        let usual = if may_bypass { Tactic::Bypass } else { Tactic::Plain };
        let (nearness, is_near) = (HYSTERESIS / 2, false);
        Self {
            current: usual,
            usual,
            has_bulk: false,
            short_replies: 0,
            nearness,
            is_near,
            is_granted: false,
            is_one_way: false,
            heard: 0,
            sampled_at: 0,
            beacon: 0,
        }
    }

    /// Times `load_beacon`, a word that the consumer keeps changing, if that is due at this `position`. The peer's
    /// ring has been read up to `heard`. Long laps take one of `grants`, for as long as the ring lasts.
    pub(super) fn review(
        &mut self,
        (position, heard): (u64, u64),
        load_beacon: impl FnOnce() -> u64,
        grants: &mut u8,
    ) {
        if (position as u32).wrapping_sub(self.sampled_at) < SAMPLE_INTERVAL {
            return;
        }
        self.sampled_at = position as u32;
        let heard = (heard / FEW_ANSWERS) as u32;
        self.is_one_way = std::mem::replace(&mut self.heard, heard) == heard;
        let (calibration, start, beacon, end) =
            (Instant::now(), Instant::now(), load_beacon() as u32, Instant::now());
        // A word that has not changed came from our own cache.
        if std::mem::replace(&mut self.beacon, beacon) != beacon {
            self.learn((end - start).saturating_sub(start - calibration), grants);
        }
    }

    fn learn(&mut self, distance: Duration, grants: &mut u8) {
        self.nearness =
            if distance < FAR { HYSTERESIS.min(self.nearness + 1) } else { self.nearness.saturating_sub(1) };
        self.is_near = self.nearness == HYSTERESIS || (self.is_near && self.nearness > 0);
        let wants_long_laps = std::mem::take(&mut self.has_bulk) && self.is_near;
        if wants_long_laps && !self.is_granted && *grants > 0 {
            (self.is_granted, *grants) = (true, *grants - 1);
        }
        let is_ping_pong = std::mem::take(&mut self.short_replies) >= PING_PONG_RUN;
        self.current = if wants_long_laps && self.is_granted {
            Tactic::LongLaps
        } else if self.is_near || is_ping_pong {
            Tactic::Spaced
        } else {
            self.usual
        };
    }
}

#[cfg(test)]
mod tests {
    use super::Tactic::*;
    use super::*;

    /// The tactic after each of these distances, in nanoseconds.
    fn run<const N: usize>(
        tactics: &mut Tactics,
        has_bulk: bool,
        grants: &mut u8,
        nanos: [u64; N],
    ) -> [Tactic; N] {
        nanos.map(|nanos| {
            tactics.has_bulk = has_bulk;
            tactics.learn(Duration::from_nanos(nanos), grants);
            tactics.current
        })
    }

    #[test]
    fn a_stray_sample_changes_nothing_and_a_move_is_followed() {
        let (tactics, grants) = (&mut Tactics::new(true), &mut 1);
        assert_eq!(run(tactics, true, grants, [40, 40, 9000, 40]), [Bypass, LongLaps, LongLaps, LongLaps]);
        assert_eq!(
            run(tactics, true, grants, [150, 150, 150, 40, 150]),
            [LongLaps, LongLaps, Bypass, Bypass, Bypass]
        );
        assert_eq!(run(tactics, true, grants, [40, 40, 40]), [Bypass, Bypass, LongLaps]);
    }

    #[test]
    fn only_a_few_rings_with_long_messages_take_more_memory() {
        let grants = &mut 1;
        assert_eq!(run(&mut Tactics::new(false), false, grants, [40; 2]), [Plain, Spaced]);
        assert_eq!(run(&mut Tactics::new(false), true, grants, [40; 2]), [Plain, LongLaps]);
        assert_eq!(run(&mut Tactics::new(false), true, grants, [40; 2]), [Plain, Spaced]);
    }

    #[test]
    fn a_ring_is_one_way_while_its_peer_sends_next_to_nothing() {
        let (mut tactics, mut position, mut heard) = (Tactics::new(false), 0, 0);
        assert!(!tactics.is_one_way);
        let verdicts = [0, 4 << 10, SHORT_LAP, 8 << 20, 64].map(|answers| {
            (position, heard) = (position + SHORT_LAP as u64, heard + answers as u64);
            tactics.review((position, heard), || 0, &mut 0);
            tactics.is_one_way
        });
        assert_eq!(verdicts, [true, true, false, false, true]);
    }

    #[test]
    fn a_ping_pong_with_a_distant_core_stays_in_the_caches_while_it_lasts() {
        let tactics = &mut Tactics::new(true);
        tactics.short_replies = PING_PONG_RUN;
        assert_eq!(run(tactics, false, &mut 1, [150; 2]), [Spaced, Bypass]);
    }
}
