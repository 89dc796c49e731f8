//! Queue pairs on demand, for endpoints that have started on datagrams.
//!
//! One that is busy, or has work for a device, gets a connected lane through the same ports, if both workers have room
//! for another. Both sides then [move](super::moves) there. The datagram lane stays, and they move back when a worker that
//! has no room asks for a lane that has gone quiet. What counts as busy, quiet and room is left to [`rationing`](super::rationing).
//!
//! ```text
//! asking   Ask ->      <- Decline, or else   <- Grant        each side keeps a place; Withdraw -> if the lane fails
//! making   Usable ->   <- Usable          on the new lane; each side moves there once it has had one
//! ending   Recall ->   <- Keep, or else   <- Release   Release ->   each after its move back; then the lane is closed
//! ```
//!
//! So a lane that is refused or never comes up has carried nothing, and a peer that is stopped is not moved.

use std::time::Instant;

use uct::EpId;

use super::rationing::Activity;
use super::{Purpose, Wireup};
use crate::core::{
    Endpoint, EndpointId, Entry, Flags, Holder, LaneId, Phase, Queue, RequestId, Role, Violation,
};
use crate::proto::{Message, Payload, Receiver};
use crate::wire::headers;

headers! {
    /// The sender has this lane, and will keep it until the two have released it.
    34 => Usable {},
    /// Asks for a `Release` or a `Keep`.
    35 => Recall {},
    /// The sender is busy on the lane.
    36 => Keep {},
    /// The sender has left the lane, and will not come back.
    37 => Release {},
    /// The sender has room for a lane, and would make it. So no queue pair is ever made only to be refused.
    39 => Ask {},
    /// The sender has room too.
    40 => Grant {},
    /// It has none, or has asked first.
    41 => Decline {},
    /// The lane that was granted will not come.
    42 => Withdraw {},
}

bitflags::bitflags! {
    /// What has been said about the lane.
    #[derive(Clone, Copy, Default)]
    struct Said: u8 {
        const USABLE = 1;
        const RECALL = 1 << 1;
        const RELEASE = 1 << 2;
        const ASK = 1 << 3;
        const GRANT = 1 << 4;
    }
}

impl Said {
    fn take(&mut self, said: Self) -> bool {
        std::mem::replace(self, *self - said).contains(said)
    }
}

#[derive(Default)]
struct Demand {
    activity: Activity,
    /// The lane that the peer has called usable.
    lane: Option<LaneId>,
    by_us: Said,
    by_peer: Said,
}

fn has_gone_quiet(endpoint: &mut Endpoint, now: Instant) -> bool {
    let counters = endpoint.counters.read();
    endpoint.states.entry::<Demand>().activity.has_gone_quiet(&counters, now)
}

fn has_lane(endpoint: &Endpoint) -> bool {
    endpoint.lanes.live().any(|lane| lane.role == Role::OnDemand)
}

/// Whether it has a lane on demand, or is to have one.
fn holds_place(endpoint: &Endpoint) -> bool {
    let is_promised = |demand: &Demand| demand.by_us.intersects(Said::ASK | Said::GRANT);
    has_lane(endpoint) || (endpoint.error.is_none() && endpoint.states.get().is_some_and(is_promised))
}

/// Whether it has a lane on demand that the peer's device answers for.
pub(super) fn is_connected(endpoint: &Endpoint) -> bool {
    endpoint.states.get::<Demand>().is_some_and(|demand| demand.lane.is_some())
}

impl Wireup<'_> {
    /// Notes that an endpoint has made a run of posts.
    pub(super) fn note_run(&mut self, id: EndpointId) {
        let now = self.ifaces.now();
        if self.core.endpoints[id].states.entry::<Demand>().activity.note_run(now) {
            self.demand_lane(id);
        }
    }

    /// Asks the peer for a lane on demand, unless the endpoint has one or has asked lately.
    pub(super) fn demand_lane(&mut self, id: EndpointId) {
        let (now, endpoint) = (self.ifaces.now(), &mut self.core.endpoints[id]);
        if !may_have_lane(endpoint) || holds_place(endpoint) {
            return;
        }
        if endpoint.states.entry::<Demand>().activity.try_asking(now) && self.find_room() {
            self.take_place(id, Said::ASK);
            self.core.reply(id, Ask {});
        }
    }

    /// If the two have asked each other, the one with the lower id makes the lane.
    fn answer_ask(&mut self, id: EndpointId) {
        let endpoint = &mut self.core.endpoints[id];
        let has_asked = endpoint.states.entry::<Demand>().by_us.contains(Said::ASK);
        let gives_way = self.connections.me.worker > endpoint.peer.worker;
        if endpoint.is(Flags::READY)
            && may_have_lane(endpoint)
            && !has_lane(endpoint)
            && if has_asked { gives_way } else { self.find_room() }
        {
            self.take_place(id, Said::GRANT);
            self.core.reply(id, Grant {});
        } else {
            self.core.reply(id, Decline {});
        }
    }

    fn make_granted_lane(&mut self, id: EndpointId) {
        let (routes, endpoint) = (self.wiring(id).routes.clone(), &mut self.core.endpoints[id]);
        let is_wanted = endpoint.states.entry::<Demand>().by_us.take(Said::ASK) && !has_lane(endpoint);
        let route = routes.as_ref().and_then(|routes| routes.on_demand(self.ifaces, endpoint));
        match route.filter(|_| is_wanted).map(|route| self.open_lane(id, route, Purpose::OnDemand, 0)) {
            Some(Ok(_)) => return,
            Some(Err(error)) => {
                ucs::debug!("staying on datagrams to {}: {error}", self.core.endpoints[id].peer)
            }
            None => {}
        }
        self.core.reply(id, Withdraw {});
    }

    /// Takes the lane that an endpoint's peer has been granted.
    pub(super) fn admit_on_demand(
        &mut self,
        id: EndpointId,
        transport: (u8, EpId),
        peer_domain: u8,
    ) -> Option<()> {
        let endpoint = &mut self.core.endpoints[id];
        let is_granted = endpoint.states.entry::<Demand>().by_us.take(Said::GRANT) && !has_lane(endpoint);
        let first = endpoint.lanes.first().filter(|_| is_granted && may_have_lane(endpoint))?;
        let domains = [first.iface, transport.0].map(|iface| self.ifaces.info(iface).domain);
        (domains[0] == domains[1] && first.peer_domain == peer_domain)
            .then(|| _ = self.add_lane(id, transport, peer_domain, false, Role::OnDemand))
    }

    fn take_place(&mut self, id: EndpointId, said: Said) {
        self.core.endpoints[id].states.entry::<Demand>().by_us |= said;
        self.connections.queue_pairs.add(id);
    }

    /// Says whether the worker may have another such lane. If not, it recalls one that has gone quiet.
    fn find_room(&mut self) -> bool {
        let (now, queue_pairs) = (self.ifaces.now(), &mut self.connections.queue_pairs);
        let taken = queue_pairs.count(|id| self.core.endpoints.get(id).is_some_and(holds_place));
        if taken < self.core.context().config().rc_max_on_demand {
            return true;
        }
        let mut quiet = None;
        for &id in queue_pairs.search(now) {
            let Ok(endpoint) = self.core.endpoints.open(id) else { continue };
            let is_settled =
                is_connected(endpoint) && !endpoint.is(Flags::CHANGES_LANES) && endpoint.is_idle();
            if has_gone_quiet(endpoint, now)
                && is_settled
                && !endpoint.states.entry::<Demand>().by_us.contains(Said::RECALL)
            {
                quiet.get_or_insert(id);
            }
        }
        if let Some(id) = quiet {
            self.core.endpoints[id].states.entry::<Demand>().by_us |= Said::RECALL;
            self.core.reply(id, Recall {});
        }
        false
    }

    /// Takes the next step of an endpoint that [is changing lanes](Flags::CHANGES_LANES), if it can now.
    pub(super) fn change_lanes(&mut self, id: EndpointId) {
        let (now, endpoint) = (self.ifaces.now(), &mut self.core.endpoints[id]);
        if !endpoint.is(Flags::CHANGES_LANES) || endpoint.is(Flags::MOVING) {
            return;
        }
        let said = &mut endpoint.states.entry::<Demand>().by_peer;
        let (has_granted, has_asked) = (said.take(Said::GRANT), said.take(Said::ASK));
        if has_granted {
            self.make_granted_lane(id);
        }
        if has_asked {
            self.answer_ask(id);
        }
        let endpoint = &mut self.core.endpoints[id];
        let &mut Demand { lane, by_us, by_peer, .. } = endpoint.states.entry();
        let Some(lane) = lane else { return self.offer_lane(id) };
        let is_on_it = endpoint.lanes.carries_messages(lane);
        if by_peer.contains(Said::RECALL) {
            let gives_up = has_gone_quiet(endpoint, now) && endpoint.is_idle();
            let demand = endpoint.states.entry::<Demand>();
            demand.by_peer -= Said::RECALL;
            if gives_up && !by_us.contains(Said::RELEASE) {
                self.release_lane(id);
            } else if !(by_us | by_peer).contains(Said::RELEASE) {
                self.core.reply(id, Keep {});
            }
            self.core.endpoints.wake(id);
        } else if by_peer.contains(Said::RELEASE) && !by_us.contains(Said::RELEASE) {
            if endpoint.is_idle() {
                self.release_lane(id);
            }
        } else if by_peer.contains(Said::RELEASE) {
            endpoint.flags -= Flags::CHANGES_LANES;
            endpoint.lanes.get_mut(lane).expect("a lane that has not ended").close(self.ifaces);
        } else {
            endpoint.flags -= Flags::CHANGES_LANES;
            if !is_on_it && !by_us.contains(Said::RELEASE) {
                has_gone_quiet(endpoint, now);
                self.move_to(id, lane);
            }
        }
    }

    /// Calls the lane that this side has made usable, once it is up.
    fn offer_lane(&mut self, id: EndpointId) {
        let endpoint = &mut self.core.endpoints[id];
        let own = endpoint
            .lanes
            .iter()
            .find(|lane| lane.role == Role::OnDemand && lane.is_ours)
            .map(|it| (it.id, it.phase));
        if own.is_some_and(|(_, phase)| phase == Phase::Connecting) {
            return;
        }
        endpoint.flags -= Flags::CHANGES_LANES;
        let said = &mut endpoint.states.entry::<Demand>().by_us;
        if let Some((lane, Phase::Up)) = own.filter(|_| !said.contains(Said::USABLE)) {
            *said |= Said::USABLE;
            // The peer may send there before this side has had its answer.
            endpoint.flags |= Flags::SHARES_LANES;
            _ = self.core.push(id, lane, Queue::Control, Entry::Message(Usable {}.into(), RequestId::NONE));
        }
    }

    /// Moves an idle endpoint back to its datagrams, and says so there.
    fn release_lane(&mut self, id: EndpointId) {
        let endpoint = &mut self.core.endpoints[id];
        endpoint.states.entry::<Demand>().by_us |= Said::RELEASE;
        let first = endpoint.lanes.current(true).or(endpoint.lanes.current(false)).map(|lane| lane.id);
        if let Some(first) = first.filter(|_| endpoint.lanes[0].role == Role::OnDemand) {
            self.move_to(id, first);
        }
        self.core.reply(id, Release {});
    }

    /// Takes the end of an endpoint's lane on demand, and says whether the peer had yet to release it.
    pub(super) fn on_demand_lane_ended(&mut self, id: EndpointId, lane: LaneId, is_ours: bool) -> bool {
        let endpoint = &mut self.core.endpoints[id];
        let (has_failed, demand) = (endpoint.error.is_some(), endpoint.states.entry::<Demand>());
        let was_in_use = demand.lane == Some(lane) && !demand.by_peer.contains(Said::RELEASE);
        if demand.lane == Some(lane) {
            let asking = Said::ASK | Said::GRANT;
            *demand = Demand {
                by_us: demand.by_us & asking,
                by_peer: demand.by_peer & asking,
                ..Demand::default()
            };
        } else if is_ours && !has_failed {
            demand.by_us -= Said::USABLE;
            self.core.reply(id, Withdraw {});
        }
        was_in_use
    }
}

fn may_have_lane(endpoint: &Endpoint) -> bool {
    endpoint.holder != Holder::Released
        && !endpoint.flags.intersects(Flags::HEALS | Flags::REVOKED | Flags::PEER_LEFT)
}

/// Notes what the peer has said.
fn note(rx: &mut Receiver<'_>, change: impl FnOnce(&mut Demand)) -> Result<(), Violation> {
    change(rx.endpoint().states.entry());
    rx.core.endpoints.raise(rx.from, Flags::CHANGES_LANES);
    Ok(())
}

/// The same about the lane that both have, unless that has ended meanwhile.
fn note_of_lane(rx: &mut Receiver<'_>, change: impl FnOnce(&mut Demand)) -> Result<(), Violation> {
    if is_connected(rx.endpoint()) { note(rx, change) } else { Ok(()) }
}

impl Message for Ask {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        note(rx, |demand| demand.by_peer |= Said::ASK)
    }
}

impl Message for Grant {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        note(rx, |demand| demand.by_peer |= Said::GRANT)
    }
}

impl Message for Decline {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        note(rx, |demand| demand.by_us -= Said::ASK)
    }
}

impl Message for Withdraw {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        note(rx, |demand| demand.by_us -= Said::GRANT)
    }
}

impl Message for Usable {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let (id, endpoint) = (rx.lane, rx.endpoint());
        let lane =
            endpoint.lanes.get(id).filter(|lane| lane.role == Role::OnDemand && !is_connected(endpoint));
        let is_ours = lane.ok_or(Violation("word of a lane on demand that is none"))?.is_ours;
        endpoint.states.entry::<Demand>().lane = Some(id);
        if !is_ours {
            _ = rx.core.push(rx.from, id, Queue::Control, Entry::Message(self.into(), RequestId::NONE));
        }
        rx.core.endpoints.raise(rx.from, Flags::CHANGES_LANES | Flags::SHARES_LANES);
        Ok(())
    }
}

impl Message for Recall {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        note_of_lane(rx, |demand| demand.by_peer |= Said::RECALL)
    }
}

impl Message for Keep {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        note_of_lane(rx, |demand| {
            demand.by_us -= Said::RECALL;
            demand.activity.restart_sample();
        })
    }
}

impl Message for Release {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        note_of_lane(rx, |demand| demand.by_peer |= Said::RELEASE)
    }
}
