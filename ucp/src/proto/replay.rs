//! Numbered messages, kept until the peer has them, so that a new lane can go on where a broken one stopped.
//!
//! A new lane starts from the oldest message that is not acknowledged, and the receiver drops those that it has
//! had. So no gap can open, whichever lanes are still delivering.

use std::collections::VecDeque;

use ucs::Status;
use ucs::mem::Copier;
use uct::{AnyEp, AnySlot, Ep, Post, Slot, Token};

use crate::engine::inbound::Violation;
use crate::wire::Header;

/// What numbering adds to each message.
pub(crate) const OVERHEAD: usize = Header::Numbered { number: 0 }.len();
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
    /// breaks unseen can be dialed again as if it were new.
    pub heard: bool,
    pub counters: HealingCounters,
}

/// A slot of an endpoint's lane. If the endpoint heals, its message is numbered and kept.
pub(crate) struct LaneSlot<'a> {
    slot: AnySlot<'a>,
    replay: Option<&'a mut Replay>,
}

impl<'a> LaneSlot<'a> {
    /// As [`Ep::reserve`].
    #[inline(always)]
    pub fn reserve(
        ep: AnyEp<'a>,
        replay: Option<&'a mut Replay>,
        len: usize,
        token: Token,
    ) -> Result<Option<Self>, Status> {
        let len = match &replay {
            None => len,
            Some(it) if it.heard && it.taken == it.log.len() && it.weight < WINDOW => OVERHEAD + len,
            Some(_) => return Ok(None),
        };
        Ok(ep.reserve(len, token)?.map(|slot| Self { slot, replay }))
    }
}

impl Slot for LaneSlot<'_> {
    #[inline(always)]
    fn bytes(&mut self) -> &mut [u8] {
        if self.replay.is_some() { &mut self.slot.bytes()[OVERHEAD..] } else { self.slot.bytes() }
    }

    #[inline]
    fn copier(&self) -> Option<Copier> {
        self.slot.copier()
    }

    #[inline]
    fn polled_len(&self) -> usize {
        self.slot.polled_len()
    }

    #[inline(always)]
    fn commit(mut self, mut len: usize) -> Post {
        if let Some(replay) = self.replay {
            len += OVERHEAD;
            replay.keep(&mut self.slot.bytes()[..len]);
        }
        self.slot.commit(len)
    }
}

impl Replay {
    /// Numbers a message that is about to be sent, and keeps a copy.
    #[inline(never)]
    fn keep(&mut self, message: &mut [u8]) {
        Header::Numbered { number: self.oldest.wrapping_add(self.log.len() as u32) }.write(message);
        self.log.push_back((*message).into());
        (self.taken, self.weight) = (self.log.len(), self.weight + message.len() + ENTRY_COST);
    }

    /// Sends the acknowledgement that is due, and what the lane has yet to take. Says whether it holds any back.
    pub fn catch_up(&mut self, mut ep: AnyEp<'_>) -> bool {
        let mut held_back = false;
        let mut send = |message: &[u8]| {
            let post = ep.send(message.len(), Token::NONE, |out| {
                out.copy_from_slice(message);
                message.len()
            });
            held_back |= post == Ok(Post::InFlight);
            matches!(post, Ok(Post::Done | Post::InFlight))
        };
        if self.unacknowledged >= ACK_EVERY {
            let mut message = [0; Header::Ack { expected: 0 }.len()];
            Header::Ack { expected: self.expected }.write(&mut message);
            if send(&message) {
                self.unacknowledged = 0;
            }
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
