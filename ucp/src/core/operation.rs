//! What the user has asked of an endpoint, before a protocol has been chosen for it.
//!
//! A protocol is chosen at a request's first step, from the lanes that there are then. Until the endpoint has a lane
//! that is up, its requests wait with their operations, in the order posted.

use std::borrow::Cow;

use ucs::Status;
use ucs::mem::{Access, MemoryType};

use super::{AmFlags, Core, Endpoint, EndpointId, Footprint, Paths, RequestId, State};
use crate::dt::{AnyAtomic, Batch, Direction, GatherList};
use crate::mem::RemoteKey;

/// The data, and a message's tag, are in the request.
pub(crate) enum Operation<'a> {
    Tag(SendMode),
    Active {
        id: u16,
        flags: AmFlags,
        header: Cow<'a, [u8]>,
    },
    Stream,
    StreamEnd,
    Access(RemoteAccess<'a>),
    Batch(Batch, Direction),
    /// One that is part of closing, or of a worker's flush, `is_teardown`.
    Flush {
        is_teardown: bool,
    },
    Fence,
}

/// Whether a tagged send waits for its receive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SendMode {
    /// If that is faster.
    Standard,
    /// Only if it is very long.
    Buffered,
    Synchronous,
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Put,
    Get,
    /// Fetches the old value if the request has room for it.
    Atomic(AnyAtomic),
}

/// A put, a get or an atomic operation.
pub(crate) struct RemoteAccess<'a> {
    pub key: Cow<'a, RemoteKey>,
    pub offset: u64,
    pub action: Action,
    /// The length of the request's data.
    pub data_len: usize,
    /// What that data is, if it is gathered from regions.
    pub list: Option<Cow<'a, GatherList>>,
}

impl Operation<'_> {
    pub fn is_message(&self) -> bool {
        matches!(self, Self::Tag(_) | Self::Active { .. } | Self::Stream | Self::StreamEnd)
    }

    /// Whether it can be cancelled while nothing of it has left.
    pub fn can_be_cancelled(&self) -> bool {
        matches!(self, Self::Tag(_) | Self::Active { .. } | Self::Stream)
    }

    fn into_owned(self) -> Operation<'static> {
        match self {
            Self::Tag(mode) => Operation::Tag(mode),
            Self::Active { id, flags, header } => {
                Operation::Active { id, flags, header: header.into_owned().into() }
            }
            Self::Stream => Operation::Stream,
            Self::StreamEnd => Operation::StreamEnd,
            Self::Access(RemoteAccess { key, offset, action, data_len, list }) => {
                let (key, list) =
                    (Cow::Owned(key.into_owned()), list.map(|list| Cow::Owned(list.into_owned())));
                Operation::Access(RemoteAccess { key, offset, action, data_len, list })
            }
            Self::Batch(batch, direction) => Operation::Batch(batch, direction),
            Self::Flush { is_teardown } => Operation::Flush { is_teardown },
            Self::Fence => Operation::Fence,
        }
    }
}

impl Action {
    #[inline]
    pub fn right(self) -> Access {
        match self {
            Self::Put => Access::REMOTE_WRITE,
            Self::Get => Access::REMOTE_READ,
            Self::Atomic(_) => Access::REMOTE_ATOMIC,
        }
    }

    /// How many bytes of the region it touches, with data of this length.
    #[inline]
    pub fn len(self, data_len: usize) -> usize {
        if let Self::Atomic(atomic) = self { atomic.width() } else { data_len }
    }
}

impl RemoteAccess<'_> {
    /// How many bytes of the region it touches.
    #[inline]
    pub fn len(&self) -> usize {
        self.action.len(self.data_len)
    }

    /// Where those start in the peer, once it has been [checked](Self::check).
    #[inline]
    pub fn address(&self) -> u64 {
        self.key.address() + self.offset
    }

    /// Whether it is an atomic operation that one of the owner's devices has to run.
    #[inline]
    pub fn runs_on_device(&self) -> bool {
        matches!(self.action, Action::Atomic(_)) && self.key.0.packed.atomic_domain.is_some()
    }

    /// Refuses what its key does not allow.
    #[inline]
    pub fn check(&self) -> Result<(), Status> {
        self.key.0.check(self.offset, self.len(), self.action.right())?;
        let Action::Atomic(atomic) = self.action else { return Ok(()) };
        if !self.address().is_multiple_of(atomic.width() as u64)
            || ![0, atomic.width()].contains(&self.data_len)
        {
            Err(Status::InvalidParam)
        } else if self.runs_on_device() && atomic.width() != size_of::<u64>() {
            Err(Status::Unsupported)
        } else {
            Ok(())
        }
    }

    /// Refuses a key that is not of the endpoint's peer.
    #[inline]
    pub fn check_peer(&self, endpoint: &Endpoint) -> Result<(), Status> {
        if endpoint.takes(&self.key) { Ok(()) } else { Err(Status::InvalidParam) }
    }

    /// The path of a put that goes as messages.
    #[inline]
    pub fn message_path(&self) -> Paths {
        if self.key.0.packed.memory_type == MemoryType::Host { Paths::MESSAGE } else { Paths::RELAYED }
    }

    /// What ordering has to know of it, if it goes on `path`.
    #[inline]
    pub fn footprint(&self, path: Paths) -> Footprint {
        let key = &self.key.0;
        Footprint {
            path,
            range: self.key.reach(self.offset, self.len()),
            writes: !matches!(self.action, Action::Get),
            fetches: path == Paths::REPEATABLE || (!matches!(self.action, Action::Put) && self.data_len > 0),
            has_other_paths: key.view.is_some() || key.packed.is_lease || !key.packed.keys.is_empty(),
        }
    }
}

/// The state of a request that has yet to take its first step.
struct Waiting(Operation<'static>);

impl State for Waiting {}

impl Core {
    /// Has a request wait until its endpoint has a lane. It keeps its maker's hold.
    pub fn wait_for_lane(&mut self, id: RequestId, operation: Operation<'_>) {
        if !matches!(operation, Operation::Fence) {
            self.endpoints.touch(self.requests[id].endpoint);
        }
        self.requests[id].set_state(Waiting(operation.into_owned()));
    }

    /// An endpoint's requests, in the order posted.
    pub fn requests_of(&self, endpoint: EndpointId) -> Vec<RequestId> {
        self.endpoints[endpoint].requests.iter(&self.requests).collect()
    }

    /// Takes the operation of a request, if that waits for a lane.
    pub fn take_operation(&mut self, id: RequestId) -> Option<Operation<'static>> {
        let request = self.requests.get_mut(id)?;
        let operation = std::mem::replace(&mut request.state_mut::<Waiting>()?.0, Operation::Fence);
        request.state = None;
        Some(operation)
    }
}
