//! Making and ending endpoints, and giving them lanes.
//!
//! Connecting never waits for the peer. The nth endpoint that one worker makes to another pairs with the nth
//! that the other makes to it, whichever comes first and also if they cross.

pub(crate) mod calls;
pub(crate) mod closing;
pub(crate) mod healing;
pub(crate) mod merge;
mod numbering;
pub(crate) mod pairing;
pub(crate) mod rails;
mod route;

use std::net::SocketAddr;

use uct::cm::ConnId;

use crate::context::random_id;
use crate::engine::OpId;
use crate::engine::endpoint::Holder;
use crate::engine::port::Lane;
use merge::Move;
use rails::Alternatives;
use route::Routes;

/// Set in the number of a pair that is not the nth of anything, but has a random number of its own.
const UNNUMBERED: u64 = 1 << 63;
/// Set in the number of a pair that heals.
const HEALING: u64 = 1 << 62;
/// Set in the random number of a pair that a listener's server has made. Its client's lane cannot make it again.
const ACCEPTED: u64 = 1 << 61;

/// A number for a pair that is not the nth of anything.
fn random_number(heals: bool) -> u64 {
    random_id() & !(HEALING | ACCEPTED) | UNNUMBERED | if heals { HEALING } else { 0 }
}

/// The two ends of a call: ours, then the peer's.
type Sockets = Box<(SocketAddr, SocketAddr)>;

/// An endpoint's lanes, and how far it is in making or ending them.
pub(crate) struct Wiring {
    /// The pair's number.
    number: u64,
    /// The lane that this side made, until it has ended.
    dialed: Option<Lane>,
    /// The lane that the peer made, until it has ended.
    accepted: Option<Lane>,
    /// The lane on which the peer's offers come, and so in whose domain their keys are good.
    pub keyed_lane: Option<Lane>,
    /// What to try if the dialed lane never connects.
    routes: Option<Box<Routes>>,
    alternatives: Option<Box<Alternatives>>,
    /// Whether a lane has taken a post.
    connected: bool,
    moving: Move,
    /// The call that it is waiting on, if it goes through a listener.
    call: Option<ConnId>,
    pub sockets: Option<Sockets>,
    said_bye: bool,
    pub peer_left: bool,
    /// Whether the peer may no longer reach regions through it.
    pub is_revoked: bool,
    /// Whether an access has been refused for that. The peer's later messages are dropped, as they may tell of it.
    pub drops_messages: bool,
    /// Whether the peer has broken the protocol, so that nothing more of it is believed.
    pub deaf: bool,
    /// Whether its last lane has ended.
    pub ended: bool,
    /// Whether it has, and yet some operations last until the rails that carry their parts have ended too.
    waits_for_parts: bool,
    /// A forced close, which is held until then.
    closer: OpId,
}

impl Wiring {
    fn new() -> Self {
        Self {
            number: 0,
            dialed: None,
            accepted: None,
            keyed_lane: None,
            routes: None,
            alternatives: None,
            connected: false,
            moving: Move::No,
            call: None,
            sockets: None,
            said_bye: false,
            peer_left: false,
            is_revoked: false,
            drops_messages: false,
            deaf: false,
            ended: false,
            waits_for_parts: false,
            closer: OpId::NONE,
        }
    }

    #[inline]
    pub fn connected(&mut self) {
        if !self.connected {
            (self.connected, self.routes) = (true, None);
        }
    }

    pub fn is_connected(&self) -> bool {
        self.connected
    }

    /// Whether something is to happen once the endpoint has nothing under way.
    #[inline]
    pub fn waits_for_idle(&self, holder: Holder) -> bool {
        holder == Holder::Released
            || self.waits_for_parts
            || (holder == Holder::Nobody && self.peer_left)
            || matches!(self.moving, Move::Wanted)
    }

    /// Where a message that came on `lane` has to wait, if it has to.
    #[inline(always)]
    pub fn held_for(&mut self, lane: Lane) -> Option<&mut Vec<Vec<u8>>> {
        match &mut self.moving {
            Move::Holding(held) if held.0 == lane => Some(&mut held.1),
            _ => None,
        }
    }

    /// Whether every message that comes can be acted on at once.
    #[inline(always)]
    pub fn is_receptive(&self) -> bool {
        !self.deaf && !self.drops_messages && !matches!(self.moving, Move::Holding(_))
    }

    /// Whether this side has moved away from `lane`, and the peer has closed it on hearing so.
    pub fn has_left(&self, lane: Lane) -> bool {
        matches!(self.moving, Move::Left) && !self.has(lane) && self.accepted.is_some()
    }

    /// Whether the peer has made a lane for it, as far as this side has seen.
    pub fn has_accepted(&self) -> bool {
        self.accepted.is_some()
    }

    /// Whether `lane` is one of its two.
    pub fn has(&self, lane: Lane) -> bool {
        self.lanes().any(|own| own == lane)
    }

    pub fn lanes(&self) -> impl Iterator<Item = Lane> + use<> {
        [self.dialed, self.accepted].into_iter().flatten()
    }
}
