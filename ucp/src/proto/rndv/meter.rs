//! Learning from real transfers whether a rendezvous is better read in place or asked for in fragments.
//!
//! Through shared memory that depends on whether the two cores share a cache, and on what else they are doing.
//! For each doubling of size, a run of transfers is timed in the way in use, and then a run in the other. That one
//! takes over only if it is clearly better, and the pause before the next trial doubles while it is not.
//!
//! A read leaves the sender's buffer in the other core's cache, and the application pays for that when it next writes there.
//! So the time between transfers counts too, unless it is so long that it would only be noise.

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
/// The time between transfers counts if they take at least this share of all.
const LEAST_BUSY: f64 = 0.125;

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

    /// Whether it takes over, having cost `trial`. A tie goes to fragments, and more so if a read's later cost is not seen.
    fn wins(self, trial: Cost, usual: Cost) -> bool {
        let is_read = self == Self::Read;
        if [trial, usual].iter().all(|it| it.busy >= LEAST_BUSY * it.whole) {
            trial.whole < usual.whole * if is_read { 0.93 } else { 1.03 }
        } else {
            trial.busy < usual.busy * if is_read { 0.85 } else { 1.05 }
        }
    }
}

/// Seconds, or seconds a byte.
#[derive(Clone, Copy, Default)]
struct Cost {
    /// While transfers were under way.
    busy: f64,
    /// With the time between them.
    whole: f64,
}

#[derive(Clone, Copy, Default)]
enum Phase {
    /// Timing the way in use.
    #[default]
    Usual,
    /// Timing the other, against this.
    Trial(Cost),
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
    fastest: Option<Cost>,
    /// The lap under way.
    bytes: usize,
    seconds: Cost,
}

impl Class {
    fn way(&self) -> Way {
        if let Phase::Trial(_) = self.phase { self.best.other() } else { self.best }
    }

    fn count(&mut self, len: usize, seconds: Cost) {
        if self.warmed < WARM_UP {
            self.warmed += len;
            return;
        }
        self.bytes += len;
        self.seconds =
            Cost { busy: self.seconds.busy + seconds.busy, whole: self.seconds.whole + seconds.whole };
        if self.bytes >= LAP_BYTES {
            self.end_lap();
        }
    }

    fn end_lap(&mut self) {
        let (seconds, bytes) = (std::mem::take(&mut self.seconds), std::mem::take(&mut self.bytes) as f64);
        let fastest = self.fastest.unwrap_or(Cost { busy: f64::MAX, whole: f64::MAX });
        let cost = Cost {
            busy: fastest.busy.min(seconds.busy / bytes),
            whole: fastest.whole.min(seconds.whole / bytes),
        };
        (self.laps, self.fastest) = (self.laps + 1, Some(cost));
        let (phase, best, pause) = match self.phase {
            Phase::Pause if self.laps < self.pause => return,
            Phase::Pause => (Phase::Usual, self.best, self.pause),
            _ if self.laps < RUN => return,
            Phase::Usual => (Phase::Trial(cost), self.best, self.pause),
            Phase::Trial(usual) if self.way().wins(cost, usual) => (Phase::Pause, self.way(), PAUSES.0),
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
    ended: Option<Instant>,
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
        let [busy, whole] =
            [&mut self.since, &mut self.ended].map(|it| (now - it.replace(now).unwrap_or(now)).as_secs_f64());
        let is_alone = self.under_way[way.other() as usize] == 0;
        let class = self.class(len);
        if is_alone && way == class.way() {
            class.count(len, Cost { busy, whole });
        }
        self.latest = class.best;
    }

    /// Notes that the sender of `len` bytes in fragments was away, so that they had to be read after all.
    pub fn note_absence(&mut self, len: usize) {
        let class = self.class(len);
        let pause = (2 * class.pause).clamp(PAUSES.0, PAUSES.1);
        *class = Class { best: Way::Read, phase: Phase::Pause, pause, ..Class::default() };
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

    /// Runs a transfer that takes these many microseconds in each way, and comes so many after the last.
    fn transfer_after(meter: &mut Meter, len: usize, micros: [u64; 2], gaps: [u64; 2]) -> Way {
        let gap = Duration::from_micros(gaps[meter.class(len).way() as usize]);
        let now = meter.ended.unwrap_or_else(Instant::now) + gap;
        let way = meter.begin(len, now);
        meter.end(len, way, now + Duration::from_micros(micros[way as usize]));
        way
    }

    /// The same, long after it.
    fn transfer(meter: &mut Meter, len: usize, micros: [u64; 2]) -> Way {
        transfer_after(meter, len, micros, [1_000_000; 2])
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
    fn a_faster_read_loses_if_it_slows_the_application_by_more_unless_the_sender_is_away() {
        let meter = &mut Meter::default();
        let reads = (0..20_000).filter(|_| transfer_after(meter, 1 << 20, [60, 80], [200, 40]) == Way::Read);
        assert!(reads.count() < 400);
        meter.note_absence(1 << 20);
        assert_eq!(transfer(meter, 1 << 20, [1; 2]), Way::Read);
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
