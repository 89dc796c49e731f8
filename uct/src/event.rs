//! What an interface has to tell its owner.

use ucs::{Error, Status};

use crate::{EpId, Token};

/// The answer to [`Iface::peek`](crate::Iface::peek).
pub enum Peek<M> {
    /// As when a poll gives `None`.
    Idle,
    /// The next polls would give these. Those that are not consumed are left for them.
    Messages(M),
    /// Only a poll can tell.
    Unknown,
}

/// One or more whole messages from one endpoint, in order.
pub trait Messages: Sized {
    /// Where they came from.
    fn ep(&self) -> EpId;

    /// The oldest of them.
    fn front(&self) -> &[u8];

    /// Whether the oldest is known to be the endpoint's first in this round. It has then most likely come alone, and
    /// looking for another would delay its answer.
    fn is_first(&self) -> bool;

    /// Takes the oldest. What it returns looks for those after it, and need not be called.
    fn consume(self) -> impl FnOnce() -> Option<Self>;
}

/// A whole [`Event::Message`] that has been polled, for code that takes [`Messages`].
#[derive(Clone, Copy, Debug)]
pub struct Single<'a> {
    /// Where it came from.
    pub ep: EpId,
    /// Its bytes.
    pub data: &'a [u8],
}

impl Messages for Single<'_> {
    #[inline]
    fn ep(&self) -> EpId {
        self.ep
    }

    #[inline]
    fn front(&self) -> &[u8] {
        self.data
    }

    #[inline]
    fn is_first(&self) -> bool {
        false
    }

    #[inline]
    fn consume(self) -> impl FnOnce() -> Option<Self> {
        || None
    }
}

/// One thing that happened. It borrows the interface, so act on the interface after dropping it.
///
/// An accepted endpoint's first event is `Accepted`, and every endpoint's last is `Ended`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A message arrived. An endpoint's messages arrive in the order sent, once each.
    Message {
        /// Where it came from.
        ep: EpId,
        /// The message, or its first bytes, which hold at least the sender's whole header.
        data: &'a [u8],
        /// How many bytes follow `data`; always 0 without [`PLACEMENT`](crate::Features::PLACEMENT).
        /// They are dropped unless [`receive_rest`](crate::Ep::receive_rest) is called before the next poll.
        rest: usize,
    },
    /// A post that answered `InFlight` is over, and nothing touches its buffer again.
    Completed {
        /// The post's token.
        token: Token,
        /// For an atomic operation the value before it, and otherwise 0.
        result: Result<u64, Status>,
    },
    /// An endpoint that answered `Full` may have room again.
    Writable {
        /// The endpoint.
        ep: EpId,
    },
    /// A peer that knew this interface's secret has connected.
    Accepted {
        /// The new endpoint.
        ep: EpId,
        /// What the peer gave to [`connect`](crate::Iface::connect).
        greeting: &'a [u8],
    },
    /// The peer has answered no probe for the timeout, though nothing sent to it is unacknowledged. It is dead or
    /// stopped, and the transport cannot tell which. The endpoint still works, so it is for the owner to close it if
    /// that is waiting for the peer. The event repeats, at intervals under the timeout, until the peer is heard from.
    Silent {
        /// The endpoint.
        ep: EpId,
        /// What to fail it with.
        error: &'a Error,
    },
    /// The endpoint is gone and its id is stale. Each of its posts has completed, every message that the
    /// peer had been told was sent has arrived (unless the link broke or this side closed first),
    /// and the peer can no longer write this process's memory through it.
    Ended {
        /// The endpoint.
        ep: EpId,
        /// `None` after our own [`close`](crate::Ep::close). `Unreachable` only if it was never
        /// [connected](crate::Ep::is_connected) and no post was taken, so that another route can be tried.
        /// `ConnectionReset` only on word that the peer has closed or died, and `PeerTimeout` where silence is
        /// all that shows. The message names the local device, the peer's address and the likely cause.
        error: Option<&'a Error>,
    },
}
