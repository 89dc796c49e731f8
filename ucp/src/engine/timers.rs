//! When to look at an endpoint that has no lane, and so would get no event.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use super::EndpointId;

#[derive(Default)]
pub(crate) struct Timers(BinaryHeap<Reverse<(Instant, u64)>>);

impl Timers {
    pub fn set(&mut self, at: Instant, endpoint: EndpointId) {
        self.0.push(Reverse((at, endpoint.to_bits())));
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.peek().map(|&Reverse((at, _))| at)
    }

    /// An endpoint whose time has come. It may be gone.
    pub fn take_due(&mut self, now: Instant) -> Option<EndpointId> {
        self.deadline().filter(|&at| at <= now)?;
        self.0.pop().map(|Reverse((_, endpoint))| EndpointId::from_bits(endpoint))
    }
}
