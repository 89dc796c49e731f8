//! What the engine has to tell its owner.

use std::any::Any;
use std::net::SocketAddr;

use ucs::{Error, Status};
use uct::cm::{ConnRequest, ListenerId};

use super::{ActiveMessage, EndpointId, RequestId};
use crate::wire::address::Address;

/// How a request ended. The engine touches its memory no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// What the post was given.
    pub cookie: u64,
    /// What the post returned, if it was pending.
    pub request: RequestId,
    /// Whether it worked. [`Engine::endpoint_error`](crate::raw::Engine::endpoint_error) may know more.
    pub result: Result<(), Status>,
    /// Where it went, or for a receive where it came from; [`EndpointId::NONE`] if neither.
    /// A sender's endpoint that the user does not hold can go stale at any time.
    pub endpoint: EndpointId,
    /// For a tagged receive, the sender's tag.
    pub tag: u64,
    /// The message's whole length, also when it was truncated; for a stream receive, the bytes received.
    pub len: usize,
    /// For a receive, its message's place in the order of arrival, or its first byte's in the stream.
    pub(crate) order: u64,
}

impl Completion {
    /// Of an operation that went to `endpoint` within its post.
    #[inline]
    pub(crate) fn immediate(cookie: u64, endpoint: EndpointId, len: usize) -> Self {
        Self { cookie, request: RequestId::NONE, result: Ok(()), endpoint, tag: 0, len, order: 0 }
    }
}

/// What became of a post that was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// It is over already, perhaps with a failure, and no notice follows.
    Done(Completion),
    /// A [`Notice::Completed`] follows.
    Pending(RequestId),
}

/// Something that happened. Drop it, like act on it, only once the engine is no longer borrowed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Notice {
    /// A pending request is over.
    Completed(Completion),
    /// An active message arrived.
    ActiveMessage(ActiveMessage),
    /// An endpoint that the user holds has failed, and each of its requests has completed. It still has to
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
    /// A client waits at a listener.
    ConnectionRequest(Box<ConnectionRequest>),
    /// Memory of the user's whose last transfer is over. Dropping this runs its destructor.
    Released(Box<dyn Any + Send>),
}

/// A client that waits at a listener. Any engine can [`accept`](crate::raw::Engine::accept) it, on any thread;
/// dropping it rejects the client.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConnectionRequest {
    /// Where it waits.
    pub listener: ListenerId,
    /// Where it connects from.
    pub client_address: SocketAddr,
    /// The number that it chose to send.
    pub client_id: u64,
    pub(crate) client: Address,
    pub(crate) heals: bool,
    pub(crate) conn: ConnRequest,
}
