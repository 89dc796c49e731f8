//! The queues in which receives wait for messages, and messages for receives. They know no protocol.

pub(crate) mod chains;
pub(crate) mod stream;
mod tag;

use hashbrown::HashMap;
use tag::Headroom;
pub(crate) use tag::{Arrival, Body, Payloads, Plain, PostedReceives, Receive, Unexpected};

use crate::core::{MessageId, RequestId, Spares};
use crate::dt::Tees;

/// A worker's tagged receives, and the messages that wait for its user.
pub(crate) struct Matcher {
    pub posted: PostedReceives,
    pub unexpected: Unexpected,
    pub headroom: Headroom,
    /// The receives that wait for a message which is [being given back](Body::Returning).
    pub waiters: HashMap<RequestId, MessageId>,
    /// Whether the user may give back what a receive has taken.
    pub gives_back: bool,
    pub tees: Tees,
    pub spares: Spares,
    pub payloads: Payloads,
}

impl Matcher {
    /// `largest` is the longest message that is expected to be buffered.
    pub fn new(largest: usize) -> Self {
        let (posted, unexpected, waiters, tees, spares, payloads) = Default::default();
        Self {
            posted,
            unexpected,
            headroom: Headroom::new(largest),
            waiters,
            gives_back: false,
            tees,
            spares,
            payloads,
        }
    }

    /// Keeps a message until its receive is posted.
    #[inline(always)]
    pub fn keep(&mut self, arrival: Arrival) {
        let len = arrival.bytes().map_or(0, <[u8]>::len);
        self.unexpected.push(arrival, self.posted.arrivals);
        self.headroom.spend(&mut self.unexpected, len);
    }

    /// Drops every message.
    pub fn clear(&mut self) {
        *self = Self { tees: std::mem::take(&mut self.tees), ..Self::new(0) };
    }
}
