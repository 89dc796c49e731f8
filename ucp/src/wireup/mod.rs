//! Making and ending endpoints, and giving them lanes.
//!
//! Connecting never waits for the peer. The nth endpoint that one worker makes to another pairs with the nth that the
//! other makes to it, whichever is used first and also if they cross.

mod closing;
mod connect;
mod healing;
mod listeners;
mod moves;
mod numbering;
mod on_demand;
mod pairing;
mod race;
mod rails;
mod rationing;
mod route;
mod totals;

use std::sync::Arc;
use std::time::Instant;

pub use closing::CloseMode;
use hashbrown::HashMap;
use healing::Healing;
use pairing::Pairing;
use race::{Race, Tentative};
use rationing::QueuePairs;
use route::Routes;
use totals::Totals;
use ucs::time::TimerId;
use uct::cm::{Cm, ConnId};

pub(crate) use self::listeners::sockets;
use crate::core::{Core, Endpoint, EndpointId, Flags, Holder, Ifaces, Violation};
use crate::mem::random_id;
use crate::proto::{Handler, Payload, Proto, Receiver};
use crate::wire::greeting::{Identity, Purpose};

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

/// The messages by which the two ends of a pair change lanes, and part.
pub(crate) struct WireupMessages;

impl Proto for WireupMessages {
    const MESSAGES: &[Handler] = &[
        Handler::of::<closing::Bye>(),
        Handler::of::<closing::Lost>(),
        Handler::of::<on_demand::Ask>(),
        Handler::of::<on_demand::Grant>(),
        Handler::of::<on_demand::Decline>(),
        Handler::of::<on_demand::Withdraw>(),
        Handler::of::<moves::Adopted>(),
        Handler::of::<moves::Leaving>(),
        Handler::of::<moves::Joining>(),
        Handler::of::<on_demand::Usable>(),
        Handler::of::<on_demand::Recall>(),
        Handler::of::<on_demand::Keep>(),
        Handler::of::<on_demand::Release>(),
    ];
}

/// What wireup keeps for one endpoint.
#[derive(Default)]
struct Wiring {
    /// The pair's number.
    number: u64,
    /// The ways to the peer, for as long as another lane may be made. Endpoints to one worker share them.
    routes: Option<Arc<Routes>>,
    race: Option<Box<Race>>,
    healing: Option<Box<Healing>>,
}

/// What wireup keeps for a worker.
#[derive(Default)]
pub(crate) struct Connections {
    pub me: Identity,
    /// Made on first use.
    pub cm: Option<Cm>,
    /// The endpoints that wait on the connections of `cm`.
    waiting: HashMap<ConnId, EndpointId>,
    /// At the endpoints' positions.
    wirings: Vec<Wiring>,
    pairing: Pairing,
    tentative: Tentative,
    queue_pairs: QueuePairs,
    /// Endpoints through this worker's own devices, by domain.
    own_devices: Vec<(u8, EndpointId)>,
    totals: Totals,
    /// Whether the last endpoint to one of this worker's [twins](Self::twin) was to the first.
    is_second_twins_turn: bool,
}

impl Connections {
    pub fn new(me: Identity) -> Self {
        Self { me, ..Self::default() }
    }

    /// The id for this worker's next endpoint to itself that is to pair with another, rather than be its own peer. The
    /// worker stands in for two twins, whose ids differ from its own in one bit, and endpoints go to each in turn.
    pub fn twin(&mut self) -> u64 {
        self.is_second_twins_turn ^= true;
        self.me.worker ^ if self.is_second_twins_turn { 1 } else { 2 }
    }

    /// The id by which the worker `peer` knows this one.
    fn known_to(&self, peer: u64) -> u64 {
        if matches!(peer ^ self.me.worker, 1 | 2) { peer ^ 3 } else { self.me.worker }
    }

    /// The position of the interface that an endpoint sends on, or will try first.
    pub fn iface_of(&self, id: EndpointId, endpoint: &Endpoint) -> Option<u8> {
        let best = || Some(self.wirings[id.index()].routes.as_ref()?.ranked.first()?.iface);
        if endpoint.is(Flags::UNUSED) { best() } else { endpoint.lanes.first().map(|lane| lane.iface) }
    }

    /// Drops, holds back or takes the number off a message of an endpoint that is not
    /// [receptive](Endpoint::is_receptive), and returns what is left to dispatch.
    pub fn unwrap<'a>(
        &mut self,
        rx: &mut Receiver<'_>,
        message: Payload<'a>,
    ) -> Result<Option<Payload<'a>>, Violation> {
        let flags = rx.endpoint().flags;
        if flags.contains(Flags::DEAF) {
            Ok(None)
        } else if flags.contains(Flags::HEALS) && !rx.lane.is_rail() {
            if message.rest > 0 {
                return Err(Violation("a message too long to have been kept"));
            }
            Ok(self.take_number(rx.core, rx.from, message.bytes)?.map(|bytes| Payload { bytes, rest: 0 }))
        } else {
            Ok((!moves::hold(rx, message)).then_some(message))
        }
    }
}

/// All that making or ending a lane touches.
pub(crate) struct Wireup<'a> {
    pub core: &'a mut Core,
    pub ifaces: &'a mut Ifaces,
    pub connections: &'a mut Connections,
}

impl Wireup<'_> {
    fn wiring(&mut self, id: EndpointId) -> &mut Wiring {
        &mut self.connections.wirings[id.index()]
    }

    /// Makes an endpoint with no lane, which the peer's lanes do not find until it is [registered](Self::register).
    fn add(&mut self, peer: Identity, holder: Holder) -> EndpointId {
        let known =
            self.connections.pairing.latest(peer.worker).map(|sibling| &self.core.endpoints[sibling].peer);
        let peer = known.filter(|&known| **known == peer).cloned().unwrap_or_else(|| peer.into());
        let id = self.core.endpoints.insert(Endpoint::new(peer, self.connections.me.budget as usize, holder));
        let wirings = &mut self.connections.wirings;
        wirings.resize_with(wirings.len().max(id.index() + 1), Wiring::default);
        id
    }

    /// Does what has been asked for an endpoint whose queues have just been looked at.
    #[inline]
    pub fn tend(&mut self, id: EndpointId) {
        const ASKED: Flags = Flags::WANTS_LANE
            .union(Flags::WANTS_RAILS)
            .union(Flags::WANTS_QUEUE_PAIR)
            .union(Flags::MADE_RUN)
            .union(Flags::WANTS_CLOSING)
            .union(Flags::TIMED_OUT)
            .union(Flags::LEFT_LANE);

        let endpoint = &mut self.core.endpoints[id];
        let asked = endpoint.flags & ASKED;
        endpoint.flags -= ASKED;
        if let Some(error) = endpoint.error.as_ref().filter(|_| asked.contains(Flags::WANTS_CLOSING)).cloned()
        {
            self.abort(id, error);
        } else if endpoint.error.is_none()
            && (!asked.is_empty() || endpoint.waits_for_idle() || endpoint.is(Flags::HOLDS_MESSAGES))
        {
            self.tend_open(id, asked);
        }
    }

    #[inline(never)]
    fn tend_open(&mut self, id: EndpointId, asked: Flags) {
        let jobs: [(_, fn(&mut Self, _)); _] = [
            (Flags::WANTS_LANE, Self::connect_if_unused),
            (Flags::WANTS_RAILS, Self::open_rails),
            (Flags::WANTS_QUEUE_PAIR, Self::demand_lane),
            (Flags::MADE_RUN, Self::note_run),
            (Flags::LEFT_LANE, Self::close_left_lane),
            (Flags::TIMED_OUT, Self::timed_out),
            (Flags::empty(), Self::check_held_messages),
            (Flags::empty(), Self::change_lanes),
            (Flags::empty(), Self::see_to_idle),
        ];
        for (flag, job) in jobs {
            if asked.contains(flag) && self.core.endpoints.open(id).is_ok() {
                job(self, id);
            }
        }
    }

    /// Has [`timed_out`](Self::timed_out) run at a time.
    fn set_timer(&mut self, at: Instant, id: EndpointId) -> TimerId {
        self.core.set_timer(at, id, |core, id, _| core.endpoints.raise(id, Flags::TIMED_OUT))
    }

    /// Looks at an endpoint that may have had no lane for a while.
    fn timed_out(&mut self, id: EndpointId) {
        if self.core.endpoints[id].lanes.is_empty() {
            self.client_has_left(id);
        } else if self.wiring(id).race.is_some() {
            self.widen_race(id);
        } else {
            self.heal(id);
        }
    }
}
