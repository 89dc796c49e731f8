//! When to look at an endpoint that would get no event.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use super::EndpointId;

/// What to look at.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// The lane that it lacks, or the peer that it waits to be rid of.
    Wiring,
    /// Whether its sends are stalled.
    Stall,
}

#[derive(Default)]
pub(crate) struct Timers(BinaryHeap<Reverse<(Instant, u64, Timer)>>);

impl Timers {
    pub fn set(&mut self, at: Instant, endpoint: EndpointId, timer: Timer) {
        self.0.push(Reverse((at, endpoint.to_bits(), timer)));
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.peek().map(|&Reverse((at, ..))| at)
    }

    /// A timer whose time has come. Its endpoint may be gone.
    pub fn take_due(&mut self, now: Instant) -> Option<(EndpointId, Timer)> {
        self.deadline().filter(|&at| at <= now)?;
        self.0.pop().map(|Reverse((_, endpoint, timer))| (EndpointId::from_bits(endpoint), timer))
    }
}
