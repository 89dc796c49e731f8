//! Results as `--json` prints them and `--compare` reads them.
//!
//! Within a version, fields are only ever added. A later release reads every earlier version.

use serde::{Deserialize, Serialize};

use crate::perftest::cli::ThreadLevel;
use crate::perftest::measure::Measured;
use crate::perftest::plan::Step;

pub const FORMAT: &str = "rucx-perftest";
pub const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Results {
    format: &'static str,
    version: u32,
    /// The release of rucx.
    library: &'static str,
    host: String,
    pub results: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    /// Its names in the batch files, or else its test's.
    pub name: String,
    pub test: String,
    pub size: usize,
    /// Of each thread.
    pub iterations: u64,
    pub threads: usize,
    #[serde(default)]
    pub thread_level: ThreadLevel,
    /// Of the first thread, with those of the warm-up.
    #[serde(default)]
    pub locked_calls: u64,
    pub window: usize,
    /// What is sent from and received into.
    #[serde(default = "host_memory")]
    pub memory: [String; 2],
    pub transport: String,
    pub device: String,
    pub protocol: String,
    pub verified: bool,
    pub latency_us: Latency,
    pub bandwidth_mib_s: f64,
    pub messages_per_s: f64,
}

fn host_memory() -> [String; 2] {
    ["host"; 2].map(String::from)
}

#[derive(Serialize, Deserialize)]
pub struct Latency {
    pub p50: f64,
    pub p99: f64,
    pub p99_9: f64,
    pub mean: f64,
    /// The percentile that `-R` asked for, and the latency there.
    pub rank: f64,
    pub at_rank: f64,
}

impl Results {
    pub fn new(results: Vec<Record>) -> Self {
        let (library, host) = (env!("CARGO_PKG_VERSION"), ucs::sys::host::name());
        Self { format: FORMAT, version: VERSION, library, host, results }
    }
}

impl Record {
    pub fn new(step: &Step, Measured { summary, route }: &Measured) -> Self {
        let (spec, reading) = (&step.spec, &summary.reading);
        Self {
            name: step.name(),
            test: spec.test.name.into(),
            size: spec.size(),
            iterations: reading.iterations,
            threads: spec.threads,
            thread_level: spec.thread_level,
            locked_calls: route.locked_calls,
            window: spec.window,
            memory: spec.memory.clone(),
            transport: route.transport.clone(),
            device: route.device.clone(),
            protocol: route.protocol.clone(),
            verified: spec.verify,
            latency_us: Latency {
                p50: summary.p50_us,
                p99: summary.p99_us,
                p99_9: summary.p99_9_us,
                mean: reading.overall.latency_us,
                rank: spec.rank,
                at_rank: reading.percentile_us,
            },
            bandwidth_mib_s: reading.overall.mib_per_s,
            messages_per_s: reading.overall.messages_per_s,
        }
    }

    /// What two results have in common if one can be compared with the other.
    pub fn identity(&self) -> (&str, &str, usize, usize) {
        (&self.name, &self.test, self.size, self.threads)
    }
}
