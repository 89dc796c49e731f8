//! Numbered messages, kept until the peer has them, so that a new lane can go on where a broken one stopped.
//!
//! A new lane starts from the oldest message that is not acknowledged, and the receiver drops those that it has
//! had. So no gap can open, whichever lanes are still delivering.

use std::collections::VecDeque;

use uct::{EpId, Post, Token};

use super::{Iface, Violation};
use crate::wire::{Encoded, Header, headers};

headers! {
    /// On an endpoint that heals, comes before each other header.
    22 => Numbered { number: u32 },
    /// All numbered messages before `expected` have arrived.
    23 => Ack { expected: u32 },
    /// The endpoint is gone, so this lane will not heal.
    24 => Gone {},
}

/// What numbering adds to each message.
pub(crate) const OVERHEAD: usize = Numbered::LEN;
/// Sending waits while this much is unacknowledged.
const WINDOW: usize = 2 << 20;
/// The receiver acknowledges after this much.
const ACK_EVERY: usize = WINDOW / 8;
/// What a message counts for besides its bytes.
const ENTRY_COST: usize = 64;

/// What healing has done for an endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HealingCounters {
    /// How often it has gone on in a new lane.
    pub rebuilds: u64,
    /// Messages that it has sent again.
    pub retransmits: u64,
    /// Messages, completions and lanes of an earlier epoch that it has dropped.
    pub stale: u64,
}

#[derive(Default)]
pub(crate) struct Replay {
    /// The messages that are not acknowledged, as they were sent.
    log: VecDeque<Box<[u8]>>,
    /// The number of the first of them.
    oldest: u32,
    /// How many of them the present lane has taken.
    taken: usize,
    /// What they count for together.
    weight: usize,
    /// The number of the next message from the peer.
    expected: u32,
    /// What has come since the last acknowledgement. One is due from `ACK_EVERY` on.
    unacknowledged: usize,
    /// Whether the peer has shown that it knows the pair. Nothing is numbered before that, so a first lane that
    /// breaks unseen can be made again as if it were new.
    pub heard: bool,
    pub counters: HealingCounters,
}

impl Replay {
    /// Whether it takes another message now.
    pub(super) fn has_room(&self) -> bool {
        self.heard && self.taken == self.log.len() && self.weight < WINDOW
    }

    /// Numbers a message that has room for that at its front, and keeps a copy.
    pub(super) fn record(&mut self, message: &mut [u8]) {
        Numbered { number: self.oldest.wrapping_add(self.log.len() as u32) }.write(message);
        self.log.push_back(message[..].into());
        (self.taken, self.weight) = (self.log.len(), self.weight + message.len() + ENTRY_COST);
    }

    /// Sends the acknowledgement that is due, and what the lane has yet to take. Says whether it holds any back.
    pub(super) fn catch_up(&mut self, ifaces: &mut [Iface], lane: (u8, EpId)) -> bool {
        let mut held_back = false;
        let mut send = |message: &[u8]| {
            let post = Iface::ep(ifaces, lane).send(message.len(), Token::NONE, |out| {
                out.copy_from_slice(message);
                message.len()
            });
            held_back |= post == Ok(Post::InFlight);
            matches!(post, Ok(Post::Done | Post::InFlight))
        };
        if self.owes_acknowledgement() && send(&Encoded::from(Ack { expected: self.expected })) {
            self.unacknowledged = 0;
        }
        while self.log.get(self.taken).is_some_and(|message| send(message)) {
            self.taken += 1;
            self.counters.retransmits += 1;
        }
        held_back
    }

    /// Starts again on a new lane.
    pub fn restart(&mut self) {
        self.taken = 0;
        self.counters.rebuilds += 1;
        self.acknowledge_soon();
    }

    pub fn acknowledge_soon(&mut self) {
        self.unacknowledged = ACK_EVERY;
    }

    pub fn owes_acknowledgement(&self) -> bool {
        self.unacknowledged >= ACK_EVERY
    }

    /// Whether the peer is known to have all that was sent.
    pub fn is_delivered(&self) -> bool {
        self.log.is_empty()
    }

    /// Whether the message with this `number` and length is the next, rather than one that came before.
    pub fn admit(&mut self, number: u32, len: usize) -> Result<bool, Violation> {
        match number.wrapping_sub(self.expected) as i32 {
            0 => self.expected = number.wrapping_add(1),
            ..0 => {
                self.counters.stale += 1;
                return Ok(false);
            }
            1.. => return Err(Violation("a message after a gap")),
        }
        self.unacknowledged += len + ENTRY_COST;
        Ok(true)
    }

    /// Forgets the messages before `expected`. An older lane's acknowledgement may be out of date.
    pub fn acknowledged(&mut self, expected: u32) {
        let count = expected.wrapping_sub(self.oldest) as usize;
        if count <= self.log.len() {
            self.weight -= self.log.drain(..count).map(|message| message.len() + ENTRY_COST).sum::<usize>();
            (self.oldest, self.taken) = (expected, self.taken.saturating_sub(count));
        }
    }
}
