//! Times iterations, and turns the times into figures.
//!
//! Iterations that overlap, or are too quick to time one by one, are timed in groups.
//! Every figure is per message: half an iteration of a ping-pong, and a whole one of any other test.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::perftest::catalog::Pattern;
use crate::perftest::spec::Spec;

/// The least time between two readings of the clock that groups aim for.
const GROUP_TIME: Duration = Duration::from_micros(1);
const LARGEST_GROUP: u64 = 64;
const INTERIM_PERIOD: Duration = Duration::from_secs(1);
const PICOSECONDS_AN_HOUR: u64 = 3_600_000_000_000_000;
const MEBIBYTE: f64 = (1 << 20) as f64;

/// The pace of some messages.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    pub latency_us: f64,
    pub mib_per_s: f64,
    pub messages_per_s: f64,
}

/// One row of UCX's table.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// Of one thread.
    pub iterations: u64,
    /// The latency at the rank that `-R` gives.
    pub percentile_us: f64,
    /// Since the last row.
    pub recent: Pace,
    pub overall: Pace,
}

/// The figures of all threads together: their latencies pooled, and their rates added up.
pub struct Summary {
    pub reading: Reading,
    pub p50_us: f64,
    pub p99_us: f64,
    pub p99_9_us: f64,
}

/// What one thread has measured.
pub struct Timing {
    picoseconds: Histogram<u64>,
    reading: Reading,
    messages_an_iteration: u64,
}

/// A number of iterations, and when they were over.
#[derive(Clone, Copy)]
struct Mark {
    count: u64,
    at: Instant,
}

pub struct Meter<'a> {
    spec: &'a Spec,
    interim: &'a dyn Fn(Reading),
    picoseconds: Histogram<u64>,
    messages_an_iteration: u64,
    stride: u64,
    untimed: u64,
    start: Mark,
    reported: Mark,
    latest: Mark,
}

impl<'a> Meter<'a> {
    /// `interim` is called about once a second.
    pub fn new(spec: &'a Spec, interim: &'a dyn Fn(Reading)) -> Self {
        let start = Mark { count: 0, at: Instant::now() };
        Self {
            spec,
            interim,
            picoseconds: Histogram::new_with_max(PICOSECONDS_AN_HOUR, 3).expect("bounds that are in order"),
            messages_an_iteration: if spec.test.pattern == Pattern::PingPong { 2 } else { 1 },
            stride: 1,
            untimed: 0,
            start,
            reported: start,
            latest: start,
        }
    }

    /// Times groups of `stride` iterations.
    pub fn with_stride(self, stride: u64) -> Self {
        Self { stride, ..self }
    }

    pub fn start(&mut self) {
        self.start.at = Instant::now();
        (self.reported, self.latest) = (self.start, self.start);
    }

    /// Counts an iteration, and says whether that ended a group.
    #[inline]
    pub fn tick(&mut self) -> bool {
        self.untimed += 1;
        if self.untimed < self.stride {
            return false;
        }
        self.sample();
        if self.latest.at - self.reported.at >= INTERIM_PERIOD {
            (self.interim)(self.reading());
            self.reported = self.latest;
        }
        true
    }

    /// Counts whichever of `total` iterations have not been yet.
    pub fn stop(&mut self, total: u64) {
        self.untimed = total - self.latest.count;
        if self.untimed > 0 {
            self.sample();
        }
    }

    fn sample(&mut self) {
        let (now, count) = (Instant::now(), std::mem::take(&mut self.untimed));
        let each = (now - self.latest.at).as_nanos() as u64 * 1000 / (count * self.messages_an_iteration);
        self.picoseconds.saturating_record_n(each, count);
        self.latest = Mark { count: self.latest.count + count, at: now };
    }

    fn reading(&self) -> Reading {
        let pace = |since: Mark| {
            let messages = (self.latest.count - since.count) * self.messages_an_iteration;
            let messages_per_s = messages as f64 / (self.latest.at - since.at).as_secs_f64().max(1e-9);
            let mib_per_s = messages_per_s * self.spec.size() as f64 / MEBIBYTE;
            Pace { latency_us: 1e6 / messages_per_s, mib_per_s, messages_per_s }
        };
        Reading {
            iterations: self.latest.count,
            percentile_us: percentile_us(&self.picoseconds, self.spec.rank),
            recent: pace(self.reported),
            overall: pace(self.start),
        }
    }

    pub fn finish(self) -> Timing {
        let reading = self.reading();
        Timing { picoseconds: self.picoseconds, reading, messages_an_iteration: self.messages_an_iteration }
    }
}

impl Timing {
    /// How many iterations like these make a group.
    pub fn stride(&self) -> u64 {
        match self.picoseconds.value_at_quantile(0.5) * self.messages_an_iteration {
            0 => 1,
            each => (GROUP_TIME.as_nanos() as u64 * 1000 / each).clamp(1, LARGEST_GROUP),
        }
    }
}

impl Summary {
    /// `None` if no thread has measured anything.
    pub fn of(timings: Vec<Timing>, spec: &Spec) -> Option<Self> {
        let mut pooled = Histogram::new_from(&timings.first()?.picoseconds);
        timings.iter().for_each(|timing| pooled += &timing.picoseconds);
        let combined = |pace: fn(&Reading) -> Pace| {
            timings.iter().map(|timing| pace(&timing.reading)).fold(Pace::default(), |sum, pace| Pace {
                latency_us: sum.latency_us + pace.latency_us / timings.len() as f64,
                mib_per_s: sum.mib_per_s + pace.mib_per_s,
                messages_per_s: sum.messages_per_s + pace.messages_per_s,
            })
        };
        let [percentile_us, p50_us, p99_us, p99_9_us] =
            [spec.rank, 50.0, 99.0, 99.9].map(|rank| percentile_us(&pooled, rank));
        let (recent, overall) = (combined(|reading| reading.recent), combined(|reading| reading.overall));
        let reading = Reading { iterations: timings[0].reading.iterations, percentile_us, recent, overall };
        Some(Self { reading, p50_us, p99_us, p99_9_us })
    }
}

fn percentile_us(picoseconds: &Histogram<u64>, rank: f64) -> f64 {
    picoseconds.value_at_percentile(rank) as f64 / 1e6
}
