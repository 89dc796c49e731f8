//! What a server says about itself and its members.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// What a member's heartbeats say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Health {
    /// It has been heard lately.
    Alive,
    /// It has missed several heartbeats.
    Stale,
    /// It has been silent for too long.
    Dead,
}

/// How long a member may be silent.
#[derive(Clone, Copy, Debug)]
pub struct Liveness {
    /// Before it is stale.
    pub stale_after: Duration,
    /// Before it is dead.
    pub dead_after: Duration,
}

impl Default for Liveness {
    fn default() -> Self {
        Self { stale_after: Duration::from_secs(5), dead_after: Duration::from_secs(30) }
    }
}

impl Liveness {
    /// The time between a member's heartbeats.
    pub fn heartbeat(self) -> Duration {
        self.stale_after / 4
    }

    /// The health of a member that was last heard at `heard`.
    pub fn health(self, heard: Instant) -> Health {
        match heard.elapsed() {
            silence if silence >= self.dead_after => Health::Dead,
            silence if silence >= self.stale_after => Health::Stale,
            _ => Health::Alive,
        }
    }
}

/// A server's totals since it started, and its present load.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Its epoch.
    pub epoch: u64,
    /// Each figure by its name, as `ucx_ps stats` prints them.
    pub counters: BTreeMap<String, u64>,
}

macro_rules! counters {
    ($($name:ident),*) => {
        /// A server's totals.
        #[derive(Debug, Default)]
        pub(super) struct Counters { $(pub $name: Counter),* }

        impl Counters {
            pub fn read(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($name), self.$name.0.load(Ordering::Relaxed))),*]
            }
        }
    };
}

counters! {
    requests, errors, panics, malformed, replays, stale_drops,
    direct_responses, copied_responses, direct_fallbacks, offloaded_responses,
    mapped_bytes, device_bytes, message_bytes,
    receive_ns, handle_ns, respond_ns,
    refused_joins, rebuilt_lanes, dead_clients
}

#[derive(Debug, Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    /// Adds the time since `start`, and returns now.
    pub fn lap(&self, start: Instant) -> Instant {
        let now = Instant::now();
        self.add((now - start).as_nanos() as u64);
        now
    }
}
