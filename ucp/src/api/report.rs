//! How an operation ended, with the error message of a failure.
//!
//! The message is built as soon as the engine reports the failure, while the endpoint is still there to ask.

use std::fmt::Write as _;

use ucs::{Error, Result, Status};

use crate::EndpointInfo;
use crate::raw::{Completion, EndpointId, Engine};

/// A kind of operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A tagged send.
    #[default]
    Send,
    /// A tagged receive.
    Receive,
    /// The send of an active message.
    ActiveSend,
    /// The receive of an active message's data.
    ActiveReceive,
    /// A send on a stream.
    StreamSend,
    /// A receive from a stream.
    StreamReceive,
    /// A put, also of a batch.
    Put,
    /// A get, also of a batch.
    Get,
    /// An atomic operation that fetches nothing.
    Atomic,
    /// An atomic operation that fetches the old value.
    FetchAtomic,
    /// A flush.
    Flush,
    /// The closing of an endpoint.
    Close,
    /// The revocation of a lease.
    Revoke,
    /// A client's arrival at a listener that a queue [watches](crate::CompletionQueue::watch_listener).
    Connect,
    /// The failure of an endpoint that a queue [watches](crate::CompletionQueue::watch_endpoint).
    Failure,
}

impl Operation {
    pub(super) fn is_one_sided(self) -> bool {
        matches!(self, Self::Put | Self::Get | Self::Atomic | Self::FetchAtomic | Self::Flush)
    }

    /// What it does, and the word that leads to its peer.
    fn wording(self) -> (&'static str, &'static str) {
        match self {
            Self::Send => ("send", "to"),
            Self::Receive => ("receive", "from"),
            Self::ActiveSend => ("send an active message", "to"),
            Self::ActiveReceive => ("receive an active message", "from"),
            Self::StreamSend => ("write the stream", "to"),
            Self::StreamReceive => ("read the stream", "from"),
            Self::Put => ("put", "to"),
            Self::Get => ("get", "from"),
            Self::Atomic | Self::FetchAtomic => ("run an atomic operation", "at"),
            Self::Flush => ("flush", "what went to"),
            Self::Close => ("close the endpoint", "to"),
            Self::Revoke => ("revoke a lease", "of"),
            Self::Connect | Self::Failure => ("keep a connection", "to"),
        }
    }

    /// The likely cause of a failure that is the operation's own, not its endpoint's.
    fn likely_cause(self, status: Status, len: usize) -> String {
        let one_sided = self.is_one_sided() || self == Self::Close;
        let cause = match status {
            Status::Truncated => {
                return format!("the message has {len} bytes, more than the buffer's length");
            }
            Status::OutOfRange if one_sided => "the bytes lie past the end of the region",
            Status::InvalidAddress if one_sided => {
                "the key lacks that right, its region has been unmapped, or its lease revoked"
            }
            Status::InvalidParam if one_sided => "the key is another peer's, or the word is not aligned",
            Status::InvalidParam if self == Self::ActiveSend => {
                "the header is longer than `max_active_header`"
            }
            Status::NoElement if self == Self::ActiveSend => "the peer has no handler or inbox for that id",
            Status::NotConnected if self == Self::StreamSend => {
                "the stream has been shut down, its endpoint closed, or its worker dropped"
            }
            Status::ConnectionReset if one_sided => "the peer has closed its end",
            Status::NotConnected => "the endpoint has been closed, or its worker has been dropped",
            Status::Unsupported if matches!(self, Self::Atomic | Self::FetchAtomic) => {
                "a GPU's memory takes no atomic operations, and a card only those of 64 bits"
            }
            Status::Io => "input/output error, a GPU's copy failed, or a Pack or Unpack panicked",
            _ => return status.to_string(),
        };
        cause.to_owned()
    }
}

/// What is known about an operation that has worked. It has no destructor, so that it can stay in registers.
#[derive(Clone, Copy, Debug)]
pub struct Success {
    pub(super) endpoint: EndpointId,
    /// The sender's tag, or the value that an atomic operation fetched.
    pub(super) value: u64,
    pub(super) len: usize,
    /// Where a receive's message goes back to, if it does.
    pub(super) order: u64,
}

impl Success {
    #[inline]
    pub(super) fn of(completion: Completion) -> Self {
        Self {
            endpoint: completion.endpoint,
            value: completion.tag,
            len: completion.len,
            order: completion.order,
        }
    }

    #[inline]
    pub(super) fn report(self, operation: Operation) -> Report {
        let Self { endpoint, value, len, order } = self;
        Report { operation, endpoint, value, len, order, error: None }
    }
}

/// What is known about an operation that is over.
#[derive(Debug)]
pub struct Report {
    pub(super) operation: Operation,
    pub(super) endpoint: EndpointId,
    /// The sender's tag, or the value that an atomic operation fetched.
    pub(super) value: u64,
    pub(super) len: usize,
    pub(super) order: u64,
    pub(super) error: Option<Error>,
}

impl Report {
    #[inline]
    pub(super) fn of(engine: &Engine, operation: Operation, completion: Completion) -> Self {
        let Completion { endpoint, tag, len, order, result, .. } = completion;
        let error = result.err().and_then(|status| match operation {
            Operation::StreamReceive if len == 0 && is_end_of_stream(engine, endpoint, status) => None,
            _ => Some(explain(engine, operation, endpoint, status, len)),
        });
        Self { operation, endpoint, value: tag, len, order, error }
    }

    /// Of an operation that never started.
    #[inline]
    pub(super) fn refused(operation: Operation, endpoint: EndpointId, error: Error) -> Self {
        Self::event(operation, endpoint, Some(error))
    }

    /// Of something that has moved no bytes.
    #[inline]
    pub(super) fn event(operation: Operation, endpoint: EndpointId, error: Option<Error>) -> Self {
        Self { operation, endpoint, value: 0, len: 0, order: 0, error }
    }

    /// Of an operation for which there was no record.
    #[cold]
    pub(super) fn no_memory(operation: Operation, endpoint: EndpointId) -> Self {
        Self::refused(operation, endpoint, Status::NoMemory.into())
    }

    /// A failure comes with its length.
    #[inline]
    pub(super) fn split(self) -> Result<Success, (Error, usize)> {
        let Self { endpoint, value, len, order, error, .. } = self;
        error.map_or(Ok(Success { endpoint, value, len, order }), |error| Err((error, len)))
    }

    #[inline]
    pub(super) fn result(self) -> Result<()> {
        self.error.map_or(Ok(()), Err)
    }
}

#[cold]
fn is_end_of_stream(engine: &Engine, endpoint: EndpointId, status: Status) -> bool {
    status == Status::ConnectionReset && engine.stream_is_finished(endpoint)
}

/// A sentence that names the operation, the peer, the local device and the likely cause.
#[cold]
pub(super) fn explain(
    engine: &Engine,
    operation: Operation,
    endpoint: EndpointId,
    status: Status,
    len: usize,
) -> Error {
    // Telling more would take memory.
    if matches!(status, Status::Canceled | Status::NoMemory) {
        return status.into();
    }
    let info = engine.endpoint_info(endpoint);
    let (verb, preposition) = operation.wording();
    let attempt = match &info {
        Some(info) => format!("cannot {verb} {preposition} {}", whereabouts(info)),
        None => format!("cannot {verb}"),
    };
    let cause = operation.likely_cause(status, len);
    let error = match info.and_then(|info| info.error) {
        Some(own) if own.status() == status => own,
        Some(own) => Error::new(status, format!("{cause}; the endpoint has failed too: {own}")),
        None => Error::new(status, cause),
    };
    error.context(attempt)
}

pub(super) fn whereabouts(info: &EndpointInfo) -> String {
    let mut text = match info.peer_id {
        0 => info.peer_host.clone(),
        id => format!("worker {:04x} on {}", id >> 48, info.peer_host),
    };
    let server = info.sockets.filter(|_| info.peer_id != 0).map(|(_, address)| address.to_string());
    if let Some(address) = info.peer_address.clone().or(server) {
        _ = write!(text, " ({address})");
    }
    if let Some((transport, device)) = &info.route {
        _ = write!(text, " over {transport}/{device}");
    }
    text
}
