//! What a completion queue tells of the operations that are over.

use std::fmt;

use ucs::Error;

use super::buffer::{Erased, Parked};
use crate::{ConnectionRequest, EndpointId, Operation, Tag};

/// How an operation ended, or what has happened to something that the queue watches.
#[non_exhaustive]
pub struct Entry {
    /// What it was tracked under.
    pub token: u64,
    /// What it was.
    pub operation: Operation,
    /// How many bytes it moved. For a receive that was `Truncated`, the message's whole length.
    pub len: usize,
    /// Where it went, or for a receive the sender's endpoint.
    pub endpoint: EndpointId,
    /// Why it failed, if it did: the status, the vendor's code, and a sentence that names the local device,
    /// the peer and the likely cause.
    pub error: Option<Error>,
    pub(super) value: u64,
    pub(super) buffer: Option<Erased>,
}

impl Entry {
    /// The sender's tag, for a tagged receive.
    pub fn tag(&self) -> Option<Tag> {
        (self.operation == Operation::Receive).then_some(Tag(self.value))
    }

    /// The old value, for an atomic operation that fetched it.
    pub fn fetched(&self) -> Option<u64> {
        (self.operation == Operation::FetchAtomic && self.error.is_none()).then_some(self.value)
    }

    /// Takes the client that has come to a [watched](crate::CompletionQueue::watch_listener) listener.
    pub fn take_client(&mut self) -> Option<ConnectionRequest> {
        self.take_buffer()
    }

    /// Takes the operation's buffer, if it is a `B`. One that is left goes when the entry is dropped or overwritten.
    #[inline]
    pub fn take_buffer<B: 'static>(&mut self) -> Option<B> {
        let buffer = self.buffer.take_if(|buffer| (**buffer).is::<Parked<B>>())?;
        Some(buffer.downcast::<Parked<B>>().ok()?.into_inner().into_inner())
    }
}

impl Default for Entry {
    fn default() -> Self {
        let (operation, endpoint) = (Operation::default(), EndpointId::NONE);
        Self { token: 0, operation, len: 0, endpoint, error: None, value: 0, buffer: None }
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { token, operation, len, endpoint, error, .. } = self;
        let mut entry = f.debug_struct("Entry");
        entry.field("token", token).field("operation", operation).field("len", len);
        entry.field("endpoint", endpoint).field("error", error).finish_non_exhaustive()
    }
}

/// How many of a queue's operations are over, whether they gave an entry or not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Those that worked.
    pub successes: u64,
    /// Those that failed.
    pub errors: u64,
}
