//! Making sure that there is memory for messages before they are taken from a transport.
//!
//! A message that has been polled cannot be given back, so memory is looked for ahead, a lump at a time. Without
//! it, senders first get no more envelope credit, and then polling stops until receives have freed some. They also
//! get none while the worker holds as many messages as it may.

use ucs::mem::can_allocate;

use super::unexpected::Unexpected;
use crate::core::{ENVELOPE, EndpointId};

/// How much is buffered between looks.
const LUMP: usize = 256 << 10;

pub(crate) struct Headroom {
    /// What may still be buffered before the next look.
    left: usize,
    /// The most that one message can need.
    largest: usize,
    /// Whether polling has to wait.
    pub starved: bool,
    /// How many active messages wait for the user.
    pub held: usize,
    /// The endpoints that are owed envelope credit, each with how many lumps.
    owed: Vec<(EndpointId, u8)>,
    /// Whether there has been a warning of a lack of memory, and of the limit on messages.
    warned: (bool, bool),
}

impl Headroom {
    pub fn new(largest: usize) -> Self {
        Self { left: LUMP, largest, starved: false, held: 0, owed: Vec::new(), warned: (false, false) }
    }

    /// Whether [`recover`](Self::recover) has something to do.
    #[inline(always)]
    pub fn is_short(&self) -> bool {
        self.starved || !self.owed.is_empty()
    }

    /// Notes that `len` bytes of payload have been buffered.
    #[inline]
    pub fn spend(&mut self, unexpected: &mut Unexpected, len: usize) {
        match self.left.checked_sub(len + ENVELOPE) {
            Some(left) => self.left = left,
            None => (self.left, self.starved) = (LUMP, !self.has_room(unexpected, 1)),
        }
    }

    /// Owes an endpoint `lumps` of envelope credit, which [`recover`](Self::recover) gives once there is room.
    pub fn owe(&mut self, to: EndpointId, lumps: u8) {
        self.owed.push((to, lumps));
    }

    /// Goes on with whatever there is room for now, and returns the credit to give. At most `limit` messages may wait.
    #[cold]
    pub fn recover(&mut self, unexpected: &mut Unexpected, limit: usize) -> Vec<(EndpointId, u8)> {
        // With nothing buffered, no receive could free anything.
        let idle = unexpected.is_empty() && self.held == 0;
        self.starved = self.starved && !idle && !self.has_room(unexpected, 1);
        // Envelopes stop well before polling does, since a rendezvous needs polling.
        let gives = !self.owed.is_empty()
            && self.is_below(limit, unexpected)
            && (idle || self.has_room(unexpected, 4));
        if gives { std::mem::take(&mut self.owed) } else { Vec::new() }
    }

    fn is_below(&mut self, limit: usize, unexpected: &Unexpected) -> bool {
        let count = unexpected.len() + self.held;
        let is_below = count < limit.max(1);
        if !is_below && !std::mem::replace(&mut self.warned.1, true) {
            ucs::warn!(
                "{count} messages have not been received, so senders will wait until some are \
                 (see UCX_MAX_UNEXPECTED_MESSAGES)"
            );
        }
        is_below
    }

    #[cold]
    fn has_room(&mut self, unexpected: &mut Unexpected, lumps: usize) -> bool {
        let found = unexpected.try_reserve(lumps * LUMP / ENVELOPE + 1)
            && can_allocate(2 * lumps * LUMP + self.largest);
        if !found && !std::mem::replace(&mut self.warned.0, true) {
            ucs::warn!(
                "memory is short, so senders will wait until more receives are posted (see `ulimit -v`)"
            );
        }
        found
    }
}
