//! Learning from real transfers whether a rendezvous is better read in place or asked for in fragments.
//!
//! Through shared memory that depends on whether the two cores share a cache, and on what else they are doing.
//! For each doubling of size, a run of transfers is timed in the way in use, and then a run in the other. That one
//! takes over only if it is clearly better, and the pause before the next trial doubles while it is not.

use std::time::Instant;

/// The least size for which the answer varies. Below it fragments win.
pub(crate) const LEAST: usize = 128 << 10;
/// The last class takes all larger sizes.
const CLASSES: usize = 9;
/// A run starts with so many bytes that only warm the ring and the caches.
const WARM_UP: usize = 2 << 20;
/// A lap is timed as a whole, and is over once it has this many bytes.
const LAP_BYTES: usize = 512 << 10;
/// The laps of a run. The fastest counts, so that a stall decides nothing.
const RUN: u32 = 2;
/// The shortest and the longest pause, in laps.
const PAUSES: (u32, u32) = (128, 1024);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Way {
    #[default]
    Read,
    Fragments,
}

impl Way {
    fn other(self) -> Self {
        if self == Self::Read { Self::Fragments } else { Self::Read }
    }

    /// It takes over if it needs less than this share of the other's time. A tie goes to fragments, because a read
    /// leaves each buffer in the other core's cache, and the application pays for that later.
    fn bar(self) -> f64 {
        if self == Self::Read { 0.85 } else { 1.05 }
    }
}

#[derive(Clone, Copy, Default)]
enum Phase {
    /// Timing the way in use.
    #[default]
    Usual,
    /// Timing the other, against these seconds a byte.
    Trial(f64),
    Pause,
}

#[derive(Clone, Copy, Default)]
struct Class {
    best: Way,
    phase: Phase,
    pause: u32,
    /// This phase's bytes of warming up, its laps, and the seconds a byte of the fastest.
    warmed: usize,
    laps: u32,
    fastest: Option<f64>,
    /// The lap under way.
    bytes: usize,
    seconds: f64,
}

impl Class {
    fn way(&self) -> Way {
        if let Phase::Trial(_) = self.phase { self.best.other() } else { self.best }
    }

    fn count(&mut self, len: usize, seconds: f64) {
        if self.warmed < WARM_UP {
            self.warmed += len;
            return;
        }
        (self.bytes, self.seconds) = (self.bytes + len, self.seconds + seconds);
        if self.bytes >= LAP_BYTES {
            self.end_lap();
        }
    }

    fn end_lap(&mut self) {
        let cost = (self.seconds / self.bytes as f64).min(self.fastest.unwrap_or(f64::MAX));
        (self.laps, self.fastest, self.bytes, self.seconds) = (self.laps + 1, Some(cost), 0, 0.0);
        let (phase, best, pause) = match self.phase {
            Phase::Pause if self.laps < self.pause => return,
            Phase::Pause => (Phase::Usual, self.best, self.pause),
            _ if self.laps < RUN => return,
            Phase::Usual => (Phase::Trial(cost), self.best, self.pause),
            Phase::Trial(usual) if cost < self.way().bar() * usual => (Phase::Pause, self.way(), PAUSES.0),
            Phase::Trial(_) => (Phase::Pause, self.best, (2 * self.pause).clamp(PAUSES.0, PAUSES.1)),
        };
        *self = Self { phase, best, pause, ..Self::default() };
    }
}

/// One endpoint's receives.
#[derive(Default)]
pub(crate) struct Meter {
    classes: [Option<Class>; CLASSES],
    /// The best way for the last transfer, which a new class starts with.
    latest: Way,
    /// By way.
    under_way: [u32; 2],
    /// Transfers overlap, so each is charged the time since the one before it ended, or since there was none.
    since: Option<Instant>,
}

impl Meter {
    /// Picks the way for a transfer of `len` bytes, which is at least [`LEAST`].
    pub fn begin(&mut self, len: usize, now: Instant) -> Way {
        if self.under_way == [0; 2] {
            self.since = Some(now);
        }
        let way = self.class(len).way();
        self.under_way[way as usize] += 1;
        way
    }

    /// Notes the end of a transfer. Its time says nothing while others go the other way.
    pub fn end(&mut self, len: usize, way: Way, now: Instant) {
        self.under_way[way as usize] -= 1;
        let seconds = (now - self.since.replace(now).unwrap_or(now)).as_secs_f64();
        let is_alone = self.under_way[way.other() as usize] == 0;
        let class = self.class(len);
        if is_alone && way == class.way() {
            class.count(len, seconds);
        }
        self.latest = class.best;
    }

    fn class(&mut self, len: usize) -> &mut Class {
        let index = ((len / LEAST).ilog2() as usize).min(CLASSES - 1);
        self.classes[index].get_or_insert(Class { best: self.latest, ..Class::default() })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Runs a transfer that takes these many microseconds in each way.
    fn transfer(meter: &mut Meter, len: usize, micros: [u64; 2]) -> Way {
        let now = Instant::now();
        let way = meter.begin(len, now);
        meter.end(len, way, now + Duration::from_micros(micros[way as usize]));
        way
    }

    /// The share that is read, of many such.
    fn share_read(meter: &mut Meter, len: usize, micros: [u64; 2]) -> f64 {
        (0..20_000).filter(|_| transfer(meter, len, micros) == Way::Read).count() as f64 / 20_000.0
    }

    #[test]
    fn each_size_settles_on_its_faster_way_and_follows_a_change() {
        let meter = &mut Meter::default();
        assert!(share_read(meter, 128 << 10, [20, 10]) < 0.02);
        assert!(share_read(meter, 1 << 20, [60, 180]) > 0.98);
        assert!(share_read(meter, 1 << 30, [90_000, 60_000]) < 0.02);
        share_read(meter, 128 << 10, [10, 20]);
        assert!(share_read(meter, 128 << 10, [10, 20]) > 0.98);
    }

    #[test]
    fn a_tie_goes_to_fragments_and_a_small_difference_changes_nothing() {
        let meter = &mut Meter::default();
        assert!(share_read(meter, 128 << 10, [100, 110]) > 0.98);
        share_read(meter, 128 << 10, [100, 100]);
        assert!(share_read(meter, 128 << 10, [100, 110]) < 0.02);
    }

    #[test]
    fn one_stall_does_not_spoil_a_trial_and_a_new_size_starts_from_the_verdict() {
        let meter = &mut Meter::default();
        for fragments in [0, 0, 0, 0, 50, 50, 9000, 50] {
            transfer(meter, 1 << 20, [100, fragments]);
        }
        assert_eq!([1 << 20, 8 << 20].map(|len| transfer(meter, len, [1; 2])), [Way::Fragments; 2]);
    }
}
