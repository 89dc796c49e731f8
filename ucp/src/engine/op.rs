//! One operation under way.
//!
//! It goes on to its next stage when nothing holds it and it awaits nothing from the peer. Each piece of queued
//! work holds it, and so does each post that a transport has in flight.

use std::sync::Arc;

use ucs::Status;
use ucs::slots::SlotId;
use uct::{Registration, Token};

use super::EndpointId;
use super::bound::Neighbours;
use super::port::Lane;
use crate::data::Cursor;
use crate::mem::Memory;
use crate::proto::meter::Way;
use crate::proto::stripe::Stripes;
use crate::rma::device::DeviceAtomic;
use crate::rma::flush::Flush;
use crate::tag::Prefetch;

/// Names a pending operation, and nothing once that has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpId(pub(crate) SlotId);

impl OpId {
    /// Names no operation.
    pub const NONE: Self = Self::from_bits(0);

    /// The id as a number.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0.to_bits()
    }

    /// The id with these bits.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(SlotId::from_bits(bits))
    }

    #[inline]
    pub(crate) const fn index(self) -> usize {
        self.0.index()
    }

    #[inline]
    pub(crate) const fn token(self) -> Token {
        Token(self.to_bits())
    }
}

/// What an operation waits to hear from its endpoint's peer. Anything else that names it is a violation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaits {
    Nothing,
    Done,
    /// `Accept`, or `Done` if the peer reads the data itself.
    Answer,
    /// All of its bytes as `Data`.
    Data,
    /// `Done` once the peer has written the bytes itself, or else `Data`.
    Written,
    /// All of its bytes as parts.
    Parts,
}

/// An operation's next stage.
#[derive(Debug)]
pub(crate) enum Then {
    /// Tell the user.
    Complete,
    /// Tell the user, whose data is whole whatever became of the last message to the peer.
    CompleteRegardless,
    /// Nothing: the engine's own.
    Vanish,
    /// Answer the sender's operation `to`.
    Acknowledge { to: u64 },
    /// Answer the offer `to`, whose data has been read, or could not be.
    Fetched { to: u64 },
    /// Tell the receive `to` that its data has been written, or send it if it could not be.
    Stored { to: u64 },
    /// Tell the user, who has sent or received a message in parts.
    Striped(Box<Stripes>),
    /// Dispatch a message that has been read into a buffer of its own.
    Dispatch(Box<(Lane, Vec<u8>)>),
    /// Give a message that waits for its receive the bytes that have been fetched for it.
    Prefetched(Box<Prefetch>),
    /// Remember a failure for the peer's next flush.
    Landed,
    /// Tell the peer's get `to` whether its data was good, unless that is 0.
    Served { to: u64 },
    /// Take what a device's atomic operation returned.
    Device(Box<DeviceAtomic>),
    /// Note what a flush has shown.
    Flushed(Flush),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Plain,
    /// A send whose message the peer can be asked to give back.
    Withdrawable,
    /// A receive whose way its endpoint's meter has chosen.
    Metered(Way),
    /// A get or an atomic operation that later accesses may have to wait for, until it has its answer.
    Fetch,
    /// A part of the operation that its cookie names, at the offset in its tag.
    Part,
}

/// What an operation keeps alive.
#[derive(Default)]
pub(crate) struct Pinned {
    pub registration: Option<Registration>,
    pub memory: Option<Arc<Memory>>,
}

pub(crate) struct Op {
    pub cookie: u64,
    pub data: Cursor,
    pub endpoint: EndpointId,
    /// The message's tag, or what a device's atomic operation returned.
    pub tag: u64,
    /// For a receive, its message's place in the order of arrival, or its first byte's in the stream.
    pub order: u64,
    /// The length to report.
    pub len: usize,
    pub holds: u32,
    /// The first thing that went wrong.
    pub result: Result<(), Status>,
    pub awaits: Awaits,
    pub role: Role,
    /// Whether it is a send of which nothing has left, and so can be cancelled at once.
    pub unsent: bool,
    /// Whether it is a send that was offered for want of credit, and has had no answer.
    pub is_deferred: bool,
    pub neighbours: Neighbours,
    pub then: Then,
    pub pinned: Option<Box<Pinned>>,
}

const _: () = assert!(size_of::<Op>() <= 136);

impl Op {
    /// An operation of the user's, with one hold.
    #[inline(always)]
    pub fn new(cookie: u64, data: Cursor) -> Self {
        Self {
            cookie,
            data,
            endpoint: EndpointId::NONE,
            tag: 0,
            order: 0,
            len: data.len(),
            holds: 1,
            result: Ok(()),
            awaits: Awaits::Nothing,
            role: Role::Plain,
            unsent: false,
            is_deferred: false,
            neighbours: Neighbours::default(),
            then: Then::Complete,
            pinned: None,
        }
    }

    /// An operation of the engine's own, with one hold.
    pub fn internal(then: Then) -> Self {
        Self { then, ..Self::new(0, Cursor::EMPTY) }
    }

    pub fn fail(&mut self, status: Status) {
        self.result = self.result.and(Err(status));
    }

    /// Its parts that are under way, if it is striped.
    pub fn parts(&self) -> &[OpId] {
        if let Then::Striped(stripes) = &self.then { &stripes.parts } else { &[] }
    }

    pub fn registration(&self) -> Option<&Registration> {
        self.pinned.as_ref()?.registration.as_ref()
    }

    /// The region whose bytes it moves for a peer, and which may be unmapped at any time.
    pub fn served_memory(&self) -> Option<&Arc<Memory>> {
        self.pinned
            .as_ref()
            .filter(|_| matches!(self.then, Then::Served { .. } | Then::Landed))?
            .memory
            .as_ref()
    }
}
