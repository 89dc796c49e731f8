//! An interface's few rings, which it lends to its busiest peers and takes back from those that fall silent.
//!
//! The owner offers a ring through the connection's words. The writer takes it at its next send, and says so with a
//! record in the queue, so the ring is read only after all that came before. It gives the ring back when it is asked to,
//! and the owner empties that before it takes the writer's next record from the queue. *A ring is cleared only once its
//! writer has given it back, closed or died*, so one that is stopped keeps its ring, and the others have the queue.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Settings;
use super::channel::Channel;
use super::peers::Peer;
use super::ring::Consumer;
use super::ring_memory::RingMemory;
use super::ring_set::RingSet;
use super::words::{Loan, Words};
use crate::EpId;

/// A connection is busy if it has sent this many of a run of [`WINDOW`] messages through the queue.
const BUSY: u8 = 16;
const WINDOW: u64 = 256;
/// How long a ring has to be unused before it is recalled: if a busy peer has none, and otherwise.
const SILENCE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));

/// How many of the queue's latest messages a connection has sent.
#[derive(Clone, Copy, Default)]
pub(super) struct Share {
    /// The low bits of the number of the run that it counts in.
    window: u8,
    count: u8,
}

impl Share {
    /// Counts the queue's message with this number, and says whether that makes the connection busy.
    pub(super) fn count(&mut self, message: u64) -> bool {
        let window = (message / WINDOW) as u8;
        *self = Self { window, count: if window == self.window { self.count.saturating_add(1) } else { 1 } };
        self.count == BUSY
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The writer may have taken it, but the record that says so has not come.
    Offered,
    /// It is in the ring set.
    Read,
    /// Its link reads no more.
    Abandoned,
}

struct Lent {
    ep: EpId,
    number: u8,
    stage: Stage,
    memory: RingMemory,
    words: Arc<Words>,
    peer: Arc<Peer>,
    /// How far it had been read when that was last seen to change, and when that was.
    used: (u64, Instant),
}

impl Lent {
    /// Whether the writer no longer touches it, and nothing in it is left to read.
    fn is_over(&self, rings: &RingSet) -> bool {
        let writer = self.words.theirs();
        match (self.stage, writer.loan()) {
            (_, Loan::None | Loan::Declined) | (Stage::Abandoned, Loan::Returned) => true,
            (Stage::Read, Loan::Returned) => rings.is_drained(self.ep),
            (Stage::Abandoned, _) => writer.is_closed() || self.peer.is_gone(false),
            (Stage::Offered | Stage::Read, _) => false,
        }
    }

    fn recall(&self) {
        let writer = self.words.theirs();
        if !writer.change_loan(Loan::Offered(self.number), Loan::None)
            && writer.change_loan(Loan::Taken, Loan::Recalled)
        {
            self.peer.ring_for(&self.words);
        }
    }
}

pub(super) struct Rings {
    /// Those that are being read.
    pub(super) set: RingSet,
    lent: Vec<Lent>,
    most: usize,
    /// How many loans have ended.
    pub(super) returns: u64,
}

impl Rings {
    pub(super) fn new(Settings { max_rings: most, bypass_cache, .. }: Settings) -> Self {
        Self { set: RingSet::new(most, bypass_cache), lent: Vec::with_capacity(most), most, returns: 0 }
    }

    /// How many rings are lent out.
    pub(super) fn len(&self) -> usize {
        self.lent.len()
    }

    /// Offers a ring to the peer of a busy connection. If none is free, it recalls those that have gone unused.
    pub(super) fn offer(&mut self, ep: EpId, channel: &Channel) {
        if self.lent.len() == self.most {
            self.recall_unused(SILENCE.0);
        }
        self.collect();
        let number = (0..self.most as u8).find(|&number| self.lent.iter().all(|it| it.number != number));
        let (Some(number), Some(peer), Loan::None) = (number, &channel.peer, channel.words.theirs().loan())
        else {
            return;
        };
        match peer.own.ring(number) {
            Ok(memory) => {
                let (words, peer, used) = (channel.words.clone(), peer.clone(), (0, Instant::now()));
                words.theirs().change_loan(Loan::None, Loan::Offered(number));
                self.lent.push(Lent { ep, number, stage: Stage::Offered, memory, words, peer, used });
            }
            Err(error) => ucs::debug!("a busy peer stays on the queue: {error}"),
        }
    }

    /// Starts to read the ring that `ep`'s peer has moved to. False if none was on offer.
    pub(super) fn start_reading(&mut self, ep: EpId) -> bool {
        let Some(lent) = self.lent.iter_mut().find(|it| it.ep == ep && it.stage == Stage::Offered) else {
            return false;
        };
        // SAFETY: a ring leaves the set before its memory is dropped.
        self.set.add(
            ep,
            Consumer::new(unsafe { lent.memory.ring() }, lent.memory.size(), lent.peer.flags.sleeps()),
        );
        lent.stage = Stage::Read;
        true
    }

    /// Reads no more of `ep`'s ring, if it has one.
    pub(super) fn abandon(&mut self, ep: EpId) {
        if let Some(lent) = self.lent.iter_mut().find(|it| it.ep == ep) {
            self.set.remove(ep);
            lent.stage = Stage::Abandoned;
            lent.words.theirs().change_loan(Loan::Offered(lent.number), Loan::None);
        }
    }

    /// Ends the loans that are over.
    pub(super) fn collect(&mut self) {
        while let Some(position) = self.lent.iter().position(|it| it.is_over(&self.set)) {
            let Lent { ep, memory, words, .. } = self.lent.swap_remove(position);
            self.set.remove(ep);
            if !matches!(words.theirs().loan(), Loan::None | Loan::Declined) {
                // SAFETY: the writer has given it up, and it has left the ring set.
                unsafe { memory.clear() };
            }
            words.theirs().change_loan(Loan::Returned, Loan::None);
            self.returns += 1;
        }
    }

    /// Call it now and then. With no more `connections` than rings, nobody has to give one back.
    pub(super) fn tick(&mut self, connections: usize) {
        if connections > self.most && !self.lent.is_empty() {
            self.recall_unused(SILENCE.1);
        }
        self.collect();
    }

    fn recall_unused(&mut self, silence: Duration) {
        let now = Instant::now();
        for lent in self.lent.iter_mut().filter(|it| it.stage != Stage::Abandoned) {
            let position = self.set.position(lent.ep);
            if position != lent.used.0 || !self.set.is_drained(lent.ep) {
                lent.used = (position, now);
            } else if now - lent.used.1 >= silence {
                lent.recall();
            }
        }
    }
}
