//! Learning from real transfers whether an offer is better read in place or asked for in pieces.
//!
//! Through shared memory that depends on whether the two cores share a cache, and on what else they are doing.
//! For each doubling of size, a run of transfers is timed in the way in use, and then a run in the other. That one
//! takes over only if it is clearly faster, and the pause before the next trial doubles while it is not.

use std::ops::Range;
use std::time::Instant;

/// The sizes for which the answer varies. Below them pieces always win, and above them reading does.
pub(crate) const SIZES: Range<usize> = 128 << 10..4 << 20;
/// A run is this many bytes, or [`LEAST_RUN`] transfers if that is more.
const RUN_BYTES: usize = 2 << 20;
const LEAST_RUN: u32 = 8;
/// The shortest and the longest pause, in runs.
const PAUSES: (u32, u32) = (32, 256);
/// The other way takes over if it needs less than this share of the time.
const MARGIN: f64 = 0.9;

const CLASSES: usize = (SIZES.end.ilog2() - SIZES.start.ilog2()) as usize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Way {
    #[default]
    Read,
    Pieces,
}

impl Way {
    fn other(self) -> Self {
        if self == Self::Read { Self::Pieces } else { Self::Read }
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
    /// In runs.
    pause: u32,
    /// What has been counted in this phase.
    transfers: u32,
    bytes: f64,
    seconds: f64,
}

impl Class {
    fn way(&self) -> Way {
        if let Phase::Trial(_) = self.phase { self.best.other() } else { self.best }
    }

    fn count(&mut self, len: usize, seconds: f64, run: u32) {
        self.transfers += 1;
        // The first quarter of a run only warms the caches.
        if self.transfers > run / 4 {
            (self.bytes, self.seconds) = (self.bytes + len as f64, self.seconds + seconds);
        }
        let runs = if let Phase::Pause = self.phase { self.pause } else { 1 };
        if self.transfers < runs * run {
            return;
        }
        let cost = self.seconds / self.bytes;
        let (phase, best, pause) = match self.phase {
            Phase::Pause => (Phase::Usual, self.best, self.pause),
            Phase::Usual => (Phase::Trial(cost), self.best, self.pause),
            Phase::Trial(usual) if cost < MARGIN * usual => (Phase::Pause, self.best.other(), PAUSES.0),
            Phase::Trial(_) => (Phase::Pause, self.best, (2 * self.pause).clamp(PAUSES.0, PAUSES.1)),
        };
        *self = Self { phase, best, pause, ..Self::default() };
    }
}

/// One endpoint's receives.
#[derive(Default)]
pub(crate) struct Meter {
    classes: [Class; CLASSES],
    /// By way.
    under_way: [u32; 2],
    /// Transfers overlap, so each is charged the time since the one before it ended, or since there was none.
    since: Option<Instant>,
}

fn class_of(len: usize) -> usize {
    (len.ilog2() - SIZES.start.ilog2()) as usize
}

impl Meter {
    /// Picks the way for a transfer of `len` bytes, which is among the [`SIZES`].
    pub fn begin(&mut self, len: usize, now: Instant) -> Way {
        if self.under_way == [0; 2] {
            self.since = Some(now);
        }
        let way = self.classes[class_of(len)].way();
        self.under_way[way as usize] += 1;
        way
    }

    /// Notes the end of a transfer. Its time says nothing while others go the other way.
    pub fn end(&mut self, len: usize, way: Way, now: Instant) {
        self.under_way[way as usize] -= 1;
        let (since, class) = (self.since.replace(now).unwrap_or(now), class_of(len));
        if way == self.classes[class].way() && self.under_way[way.other() as usize] == 0 {
            let run = (RUN_BYTES / (SIZES.start << class)) as u32;
            self.classes[class].count(len, (now - since).as_secs_f64(), run.max(LEAST_RUN));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Runs transfers that take these many microseconds in each way, and returns the share that were read.
    fn share_read(meter: &mut Meter, len: usize, micros: [u64; 2], transfers: u32) -> f64 {
        let mut now = Instant::now();
        let mut transfer = || {
            let way = meter.begin(len, now);
            now += Duration::from_micros(micros[way as usize]);
            meter.end(len, way, now);
            way
        };
        (0..transfers).filter(|_| transfer() == Way::Read).count() as f64 / f64::from(transfers)
    }

    #[test]
    fn each_size_settles_on_its_faster_way_and_follows_a_change() {
        let mut meter = Meter::default();
        assert!(share_read(&mut meter, 128 << 10, [20, 10], 20_000) < 0.02);
        assert!(share_read(&mut meter, 1 << 20, [60, 180], 20_000) > 0.98);
        share_read(&mut meter, 128 << 10, [10, 20], 9000);
        assert!(share_read(&mut meter, 128 << 10, [10, 20], 20_000) > 0.98);
    }

    #[test]
    fn a_way_that_is_only_a_little_faster_does_not_take_over() {
        assert!(share_read(&mut Meter::default(), 128 << 10, [100, 95], 20_000) > 0.98);
    }
}
