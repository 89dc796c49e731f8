//! Flushes whose bytes have been written, and that wait for the peer's kernel to have them.
//!
//! Once a flush has completed, what it covers arrives even if this process is killed. No event says that bytes were
//! acknowledged, so the socket is checked, at growing intervals.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ucs::Status;

use super::Wire;
use crate::Token;
use crate::tcp::net::Offset;
use crate::tcp::shared::Shared;

const RAREST_LOOK: Duration = Duration::from_millis(20);

/// Those of one connection, oldest first.
pub(super) struct Flushes {
    queue: VecDeque<(Offset, Token)>,
    /// When the newest came.
    since: Instant,
    pub next_look: Instant,
}

impl Flushes {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { queue: VecDeque::new(), since: now, next_look: now }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Makes room for one more, and says whether there was memory for that.
    pub fn reserve(&mut self) -> bool {
        self.queue.try_reserve(1).is_ok()
    }

    pub fn push(&mut self, end: Offset, token: Token) {
        self.queue.push_back((end, token));
        self.since = Instant::now();
        self.next_look = self.since;
    }

    /// Completes those whose bytes have arrived.
    pub fn look(&mut self, wire: &Wire, shared: &mut Shared, now: Instant) {
        let vitals = wire.link.vitals();
        while let Some((_, token)) =
            self.queue.pop_front_if(|(end, _)| wire.link.has_delivered(&vitals, *end))
        {
            shared.complete(token, Ok(()));
        }
        self.next_look = now + RAREST_LOOK.min((now - self.since) / 4);
    }

    /// Completes them all: with `status`, unless their bytes have arrived.
    pub fn finish(&mut self, wire: &Wire, shared: &mut Shared, status: Result<(), Status>) {
        if status.is_err() {
            self.look(wire, shared, Instant::now());
        }
        self.queue.drain(..).for_each(|(_, token)| shared.complete(token, status));
    }
}
