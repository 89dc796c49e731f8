//! What the engine has to tell its owner.

use std::any::Any;

use ucs::{Error, Status};

use super::{EndpointId, OpId};
use crate::am::ActiveMessage;
use crate::wireup::calls::ConnectionRequest;

/// How an operation ended. The engine touches its memory no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// What the post was given.
    pub cookie: u64,
    /// What the post returned, if it was pending.
    pub op: OpId,
    /// Whether it worked. [`Engine::endpoint_error`](crate::raw::Engine::endpoint_error) may know more.
    pub result: Result<(), Status>,
    /// Where it went, or for a receive where it came from; [`EndpointId::NONE`] if neither.
    /// A sender's endpoint that the user does not hold can go stale at any time.
    pub endpoint: EndpointId,
    /// For a tagged receive, the sender's tag.
    pub tag: u64,
    /// The message's whole length, also when it was truncated; for a stream receive, the bytes received.
    pub len: usize,
    /// As [`Op::order`](super::op::Op::order).
    pub(crate) order: u64,
}

impl Completion {
    /// Of an operation that went to `endpoint` within its post.
    #[inline(always)]
    pub(crate) fn immediate(cookie: u64, endpoint: EndpointId, len: usize) -> Self {
        Self { cookie, op: OpId::NONE, result: Ok(()), endpoint, tag: 0, len, order: 0 }
    }

    /// Of a message of `len` bytes that was `written` into room for `capacity`.
    #[inline(always)]
    pub(crate) fn received(
        cookie: u64,
        op: OpId,
        endpoint: EndpointId,
        tag: u64,
        len: usize,
        written: Result<(), Status>,
        capacity: usize,
    ) -> Self {
        let result = written.and(if len > capacity { Err(Status::Truncated) } else { Ok(()) });
        Self { cookie, op, result, endpoint, tag, len, order: 0 }
    }
}

/// What became of a post that was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// It is over already, perhaps with a failure, and no notice follows.
    Done(Completion),
    /// A [`Notice::Completed`] follows.
    Pending(OpId),
}

/// Something that happened. Drop it, like act on it, only once the engine is no longer borrowed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Notice {
    /// A pending operation is over.
    Completed(Completion),
    /// An active message arrived.
    ActiveMessage(ActiveMessage),
    /// An endpoint that the user holds has failed, and each of its operations has completed. It still has to
    /// be closed. This comes once.
    EndpointFailed {
        /// The endpoint.
        endpoint: EndpointId,
        /// Why.
        error: Error,
    },
    /// An endpoint that an active message offered for replies has gone, and its id is stale.
    EndpointGone {
        /// The endpoint.
        endpoint: EndpointId,
    },
    /// A client has called.
    ConnectionRequest(Box<ConnectionRequest>),
    /// Memory of the user's whose last transfer is over. Dropping this runs its destructor.
    Released(Box<dyn Any + Send>),
}
