//! One transport on one device, owned by one worker.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use ucs::slots::SlotId;
use ucs::{Error, Result, Status};

use crate::{Caps, Ep, Event, Lull, Messages, Peek, Single};

/// The longest greeting that [`Iface::connect`] carries.
pub const MAX_GREETING: usize = 160;

/// Refuses a greeting that is over [`MAX_GREETING`].
pub(crate) fn check_greeting(greeting: &[u8]) -> Result<()> {
    if greeting.len() > MAX_GREETING {
        let message = format!("a greeting of {} bytes is over the limit of {MAX_GREETING}", greeting.len());
        return Err(Error::new(Status::InvalidParam, message));
    }
    Ok(())
}

/// Names an endpoint of one interface. Its slot indices are dense, so they can index a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EpId(pub(crate) SlotId);

impl EpId {
    /// A small number that no other live endpoint of the interface has.
    #[inline]
    pub const fn index(self) -> usize {
        self.0.index()
    }
}

/// How to open an interface.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IfaceParams {
    /// Whether the owner may sleep on [`Iface::fd`]. It can cost each message a little.
    pub wakeup: bool,
    /// Lets it be [armed](Iface::arm) without `wakeup`, at no cost to any message. A message that races with the arming
    /// may then wake nobody, so the sleeper has to arm once more a moment later.
    pub stand_in: bool,
    /// How long a peer may go without answering before it counts as dead.
    pub peer_timeout: Duration,
    /// How many peers it has to have room for, where that is fixed when it opens. With 0 it takes a usual number.
    pub expected_peers: usize,
    /// Which connections it refuses, where each would take a queue pair.
    pub rationing: Option<Rationing>,
}

/// A bound on the connections that peers can make and could do without.
#[derive(Clone, Copy, Debug)]
pub struct Rationing {
    /// They are refused while the interface has so many connections of any kind.
    pub connections: usize,
    /// Tells one by its greeting.
    pub is_optional: fn(&[u8]) -> bool,
}

#[cfg(any(feature = "ib", feature = "sim"))]
impl Rationing {
    pub(crate) fn refuses(self, greeting: &[u8], connections: usize) -> bool {
        connections >= self.connections && (self.is_optional)(greeting)
    }
}

impl Default for IfaceParams {
    fn default() -> Self {
        Self {
            wakeup: false,
            stand_in: false,
            peer_timeout: Duration::from_secs(30),
            expected_peers: 0,
            rationing: None,
        }
    }
}

impl IfaceParams {
    pub(crate) fn may_arm(&self) -> bool {
        self.wakeup || self.stand_in
    }
}

/// How likely a route is to work, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Distance {
    /// The same host.
    Host,
    /// The same subnet.
    Subnet,
    /// Through a router, if there is one.
    Routed,
    /// The same, though one of the two devices knows of no router.
    Doubtful,
}

/// The answer to [`Iface::arm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Arm {
    /// The descriptor becomes readable when there is something to poll.
    Armed,
    /// There is something to poll already.
    Busy,
}

/// One transport on one device.
///
/// Dropping it closes every endpoint. Sends that were reported complete still arrive, and nothing
/// touches a posted buffer once the drop has returned.
pub trait Iface: Send {
    /// A view of one endpoint.
    type Ep<'a>: Ep
    where
        Self: 'a;

    /// Its abilities and limits.
    fn caps(&self) -> &Caps;

    /// What a peer needs to connect: at most 255 bytes, with a random secret among them.
    fn address(&self) -> Vec<u8>;

    /// Whether this interface can try `address`, from an interface of the same transport. It sends nothing.
    ///
    /// # Errors
    /// `Unreachable` with a few words on why not, such as "different host"; `InvalidAddress` for bad bytes.
    fn reach(&self, address: &[u8]) -> Result<Distance>;

    /// Starts a new connection, which never waits for the peer's owner to poll. Posts may answer `Full`
    /// until it is up. The peer gets [`Event::Accepted`] with `greeting`, of at most [`MAX_GREETING`] bytes.
    ///
    /// Two peers that connect to each other get two connections. An interface can connect to itself.
    ///
    /// # Errors
    /// If it fails at once. A later failure is an [`Event::Ended`].
    fn connect(&mut self, address: &[u8], greeting: &[u8]) -> Result<EpId>;

    /// The endpoint `id`. Posts on one that has ended fail with `NotConnected`.
    fn ep(&mut self, id: EpId) -> Self::Ep<'_>;

    /// Where the other end of `id` is, in words for people. `None` once it is no longer known.
    fn peer(&self, id: EpId) -> Option<String>;

    /// The next event of this round, or `None` at the round's end. The call after that starts a new round.
    ///
    /// A round is bounded and fair to all endpoints. It does its system calls before its events rather
    /// than after the last, and with no traffic costs the same however many endpoints there are.
    /// The caller may leave off in the middle of a round and come back at any time.
    fn poll(&mut self) -> Option<Event<'_>>;

    /// Stands for a [`poll`](Self::poll) where that takes only a few instructions, which are then inlined.
    /// It answers `Messages` for only so many rounds in a row, so a caller can put off other work while it does.
    #[inline]
    fn peek(&mut self) -> Peek<impl Messages> {
        Peek::<Single<'_>>::Unknown
    }

    /// Whether a few loads show that a [`poll`](Self::poll) would do nothing.
    #[inline]
    fn is_idle(&self) -> bool {
        false
    }

    /// Whether a [`poll`](Self::poll) would have something to do, all of which is left for that. `None` if only a poll can
    /// tell, or if waiting for that by asking again would not pay.
    fn sense(&mut self) -> Option<bool> {
        self.is_idle().then_some(false)
    }

    /// Adds to `lull` what has to change before a [`poll`](Self::poll) does anything, unless the interface is used
    /// meanwhile. False if it cannot tell, or is not idle.
    fn lull(&mut self, _lull: &mut Lull) -> bool {
        false
    }

    /// Has the next round look for new connections itself, though the background thread has not yet seen any.
    fn look_for_connections(&mut self) {}

    /// Says whether the owner has other work for its core. Meanwhile, what a peer can finish alone is left to that peer.
    fn spare_core(&mut self, _is_spared: bool) {}

    /// May yield the processor to a peer that needs it, and says whether it did. Call it on the interface that last
    /// had an event, after a round of [`poll`](Self::poll) in which none had any.
    #[inline]
    fn give_way(&mut self) -> bool {
        false
    }

    /// Prepares to sleep on [`fd`](Self::fd), and clears what made it readable before.
    ///
    /// # Errors
    /// `Unsupported` without [`IfaceParams::wakeup`] or [`IfaceParams::stand_in`].
    fn arm(&mut self) -> Result<Arm>;

    /// The descriptor to sleep on, which never changes. `None` if only the owner's own posts cause events.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// When to poll even if the descriptor stays quiet.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// The time that its deadlines go by. Only a simulated network's differs from the system's.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Named totals since it was opened, such as `doorbells` or `retransmits`.
    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}
