//! Giving an endpoint a new message lane when that breaks.
//!
//! A side that knows the peer's address connects again, at once and then at doubling intervals, in turn by the route that
//! worked first and by the next that is as good. The other waits. Both give up when there has been no word from the peer for the healing timeout and no lane
//! is up.
//!
//! What is sent again, and what waits to be sent, was cut to fit the old lane. So only one of the same kind can take over.

use std::time::{Duration, Instant};

use ucs::time::Backoff;
use ucs::{Error, Status};
use uct::EpId;

use super::closing::{Bye, closed_by_peer};
use super::{Connections, Purpose, Wireup};
use crate::core::replay::{Ack, Gone, Numbered, Replay};
use crate::core::{Core, Endpoint, EndpointId, Flags, Ifaces, LaneId, Phase, Role, Violation};
use crate::proto::flush::FlushRequest;
use crate::wire::Header;

/// The first and the longest pause between tries.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(1));

#[derive(Default)]
pub(super) struct Healing {
    /// Of the lane that this side made last, and of the one that it accepted last.
    epochs: (u32, u32),
    /// How many lanes this side has tried to make after its first.
    tries: usize,
    /// The position of the route that won the race for the first. Those before it led nowhere then.
    pub winner: usize,
    outage: Option<Outage>,
}

/// The time from a break until the peer is next heard.
struct Outage {
    since: Instant,
    pauses: Backoff,
    cause: Error,
}

impl Healing {
    fn outage(&mut self, now: Instant, cause: Error) -> &mut Outage {
        self.outage.get_or_insert(Outage {
            since: now,
            pauses: Backoff::immediate(PAUSES.0, PAUSES.1),
            cause,
        })
    }
}

pub(super) fn replay(endpoint: &mut Endpoint) -> &mut Replay {
    endpoint.lanes.replay_mut().expect("an endpoint that heals")
}

/// Whether a lane on `iface` could carry what the endpoint has made for its message lane.
fn can_take_over(ifaces: &Ifaces, endpoint: &Endpoint, iface: u8) -> bool {
    let kind = |iface| {
        let caps = &ifaces.info(iface).caps;
        (caps.transport, caps.features)
    };
    !endpoint.is(Flags::READY) || kind(iface) == kind(endpoint.lanes[0].iface)
}

impl Connections {
    fn healing(&mut self, id: EndpointId) -> &mut Healing {
        self.wirings[id.index()].healing.as_mut().expect("an endpoint that heals")
    }

    /// Takes the number off a message. `None` if nothing in it is left to act on.
    pub(super) fn take_number<'a>(
        &mut self,
        core: &mut Core,
        from: EndpointId,
        message: &'a [u8],
    ) -> Result<Option<&'a [u8]>, Violation> {
        self.healing(from).outage = None;
        let endpoint = &mut core.endpoints[from];
        let (has_left, replay) = (endpoint.is(Flags::PEER_LEFT), replay(endpoint));
        let is_first = !std::mem::replace(&mut replay.heard, true);
        let mut inner = None;
        if let Some((Numbered { number }, payload)) = Numbered::read(message) {
            inner = replay.admit(number, message.len())?.then_some(payload);
            // The peer waits for the acknowledgement of these, and of all that it sends once it has left.
            if has_left || matches!(inner, Some([FlushRequest::KIND | Bye::KIND, ..])) {
                replay.acknowledge_soon();
            }
            if !is_first && !replay.owes_acknowledgement() {
                return Ok(inner);
            }
        } else if let Some((Ack { expected }, _)) = Ack::read(message) {
            replay.acknowledged(expected);
        } else {
            Gone::read(message).ok_or(Violation("a message with no number"))?;
            // This stops the healing. The peer ends the lanes, of which another may still be delivering.
            endpoint.fail(closed_by_peer(endpoint));
        }
        core.endpoints.wake(from);
        Ok(inner)
    }
}

impl Wireup<'_> {
    /// Takes a lane that the peer has made in `epoch`, unless it is older than one that came before.
    pub(super) fn admit_healed(
        &mut self,
        id: EndpointId,
        (transport, domain): ((u8, EpId), u8),
        epoch: u32,
    ) -> Option<LaneId> {
        let (healing, endpoint) = (self.connections.healing(id), &mut self.core.endpoints[id]);
        if epoch < healing.epochs.1 {
            replay(endpoint).counters.stale += 1;
            return None;
        }
        (healing.epochs.1, healing.outage) = (epoch, None);
        let resumes = endpoint.lanes.first().is_some_and(|lane| !(lane.is_ours && lane.is_live()))
            && can_take_over(self.ifaces, endpoint, transport.0);
        let older = endpoint.lanes.current(false).map(|lane| lane.id);
        if let Some(older) = older.and_then(|older| endpoint.lanes.get_mut(older)) {
            // Its other end is gone, so a close would wait for acknowledgements that never come.
            older.role = Role::Replaced;
            older.sever(self.ifaces);
        }
        let lane = self.add_lane(id, transport, domain, false, Role::Current);
        let replay = replay(&mut self.core.endpoints[id]);
        replay.heard = true;
        replay.acknowledge_soon();
        if resumes {
            self.resume(id, lane);
        }
        Some(lane)
    }

    fn resume(&mut self, id: EndpointId, lane: LaneId) {
        let endpoint = &mut self.core.endpoints[id];
        endpoint.move_messages_to(lane);
        replay(endpoint).restart();
        self.core.endpoints.wake(id);
    }

    /// Deals with the end of the message lane of an endpoint that heals and has not failed.
    pub(super) fn message_lane_lost(&mut self, id: EndpointId, cause: Error) {
        let endpoint @ Endpoint { peer, lanes, .. } = &self.core.endpoints[id];
        ucs::debug!("healing the lane to {peer}: {cause}");
        let other = [true, false]
            .into_iter()
            .filter_map(|is_ours| lanes.current(is_ours))
            .find(|lane| can_take_over(self.ifaces, endpoint, lane.iface));
        // The peer may have noticed nothing, and then has no reason to be heard from.
        if other.is_none_or(|lane| lane.phase != Phase::Up) {
            self.connections.healing(id).outage(self.ifaces.now(), cause);
        }
        match other {
            Some(other) => self.resume(id, other.id),
            None => self.schedule(id),
        }
    }

    /// Arranges the next try, or for a side that only waits, its deadline.
    fn schedule(&mut self, id: EndpointId) {
        let (now, timeout) = (self.ifaces.now(), self.core.context().config().heal_timeout);
        let connects = self.wiring(id).routes.is_some();
        let Some(outage) = &mut self.connections.healing(id).outage else { return };
        let pause = if connects { outage.pauses.next_pause() } else { PAUSES.1 };
        let at = now + pause.min(timeout.saturating_sub(now - outage.since));
        self.set_timer(at, id);
    }

    /// Connects again or gives up, unless the endpoint has found a lane meanwhile.
    pub(super) fn heal(&mut self, id: EndpointId) {
        let (now, timeout) = (self.ifaces.now(), self.core.context().config().heal_timeout);
        let (routes, endpoint) = (self.wiring(id).routes.clone(), &mut self.core.endpoints[id]);
        if !endpoint.is(Flags::HEALS) || endpoint.lanes[0].is_live() {
            return;
        }
        let healing = self.connections.healing(id);
        // Old messages can still come in after the break, and they end an outage as new ones do.
        let outage = healing.outage(now, Status::ConnectionReset.into());
        if now - outage.since >= timeout {
            let doing = format!(
                "lost {}, and could not reconnect within {timeout:?} (UCX_HEAL_TIMEOUT)",
                endpoint.peer
            );
            let error = outage.cause.clone().context(doing).with_status(Status::PeerTimeout);
            return self.abort(id, error);
        }
        (healing.epochs.0, healing.tries) =
            (healing.epochs.0 + u32::from(replay(endpoint).heard), healing.tries + 1);
        let (epoch, tries, winner) = (healing.epochs.0, healing.tries, healing.winner);
        let fitting = routes.iter().flat_map(|routes| &routes.ranked[winner..]);
        let mut fitting = fitting.filter(|route| can_take_over(self.ifaces, endpoint, route.iface));
        let route = fitting.next().map(|best| {
            let others = Vec::from_iter(fitting.take_while(|other| other.is_like(best)));
            (tries / 2).checked_rem(others.len()).filter(|_| tries % 2 == 1).map_or(best, |it| others[it])
        });
        match route.map(|route| self.open_lane(id, route, Purpose::Messages, epoch)) {
            Some(Ok(lane)) => self.resume(id, lane),
            _ => self.schedule(id),
        }
    }
}
