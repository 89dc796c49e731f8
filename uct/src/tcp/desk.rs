//! What all the connections of an interface share: the queue of events, spare buffers and the radar.
//!
//! Every event passes through the one queue, so the owner hears of things in the order they happened.

use std::collections::VecDeque;

use ucs::Status;

use super::radar::Radar;
use super::stream::{Inbox, Outbox};
use crate::{EpId, Token};

/// An event that the owner has yet to poll.
#[derive(Clone, Copy, Debug)]
pub(super) enum Note {
    /// The connection's buffer may hold messages.
    Readable(EpId),
    Completed(Token, Result<(), Status>),
    Writable(EpId),
    Accepted(EpId),
    Ended(EpId),
}

#[derive(Debug, Default)]
pub(super) struct Counters {
    pub sent: u64,
    pub received: u64,
    pub writes: u64,
    pub reads: u64,
    pub placed_bytes: u64,
}

pub(super) struct Desk {
    pub notes: VecDeque<Note>,
    /// Connections with sends that wait for the burst to end.
    pub held: Vec<EpId>,
    /// Changes whenever the owner starts or ends a round.
    pub burst: u64,
    /// The owner armed, and has not polled since.
    pub is_armed: bool,
    pub inboxes: Spares<Inbox>,
    pub outboxes: Spares<Outbox>,
    pub radar: Radar,
    pub counters: Counters,
}

impl Desk {
    pub fn new(radar: Radar) -> Self {
        let (notes, held, inboxes, outboxes, counters) = Default::default();
        Self { notes, held, burst: 1, is_armed: false, inboxes, outboxes, radar, counters }
    }

    pub fn has_completions(&self) -> bool {
        self.notes.iter().any(|note| matches!(note, Note::Completed(..)))
    }

    #[inline]
    pub fn complete(&mut self, token: Token, result: Result<(), Status>) {
        if token != Token::NONE {
            self.notes.push_back(Note::Completed(token, result));
        }
    }
}

/// Empty buffers. The one given last is taken first, while it is still in the cache.
#[derive(Default)]
pub(super) struct Spares<T>(Vec<Box<T>>);

impl<T: Default> Spares<T> {
    const KEPT_WHILE_BUSY: usize = 80;
    const KEPT_WHILE_IDLE: usize = 2;

    #[inline]
    pub fn take(&mut self) -> Box<T> {
        self.0.pop().unwrap_or_default()
    }

    #[inline]
    pub fn give(&mut self, spare: Option<Box<T>>) {
        if let Some(spare) = spare
            && self.0.len() < Self::KEPT_WHILE_BUSY
        {
            self.0.push(spare);
        }
    }

    pub fn trim(&mut self) {
        self.0.truncate(Self::KEPT_WHILE_IDLE);
    }
}
