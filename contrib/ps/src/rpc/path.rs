//! The ways in which a lane's puts travel, each of which has its own costs.

use ucp::{Endpoint, Multi, RemoteKey, Transport};

/// How puts reach a peer's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// As stores to memory that both sides have mapped.
    Mapped,
    /// As RDMA writes.
    Device,
    /// As messages to the peer's worker.
    Messages,
}

impl Path {
    pub(super) fn of(endpoint: &Endpoint<Multi>, key: &RemoteKey) -> Self {
        match endpoint.info().and_then(|info| info.route) {
            _ if key.mapped().is_some() => Self::Mapped,
            Some((Transport::Rc, _)) => Self::Device,
            _ => Self::Messages,
        }
    }
}
