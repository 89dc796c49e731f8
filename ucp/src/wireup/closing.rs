//! How lanes and endpoints end.
//!
//! An endpoint ends when its last lane has, and only then do its requests fail: until then a transport may still touch
//! their memory, and messages that the peer was told had been sent may still arrive.
//!
//! A pair made by address lasts until neither user holds it. One made through a listener ends with either.

use std::time::Duration;

use ucs::{Error, Status};
use uct::{AnyEp, Ep, EpId, Post, Token};

use super::{UNNUMBERED, Wireup, Wiring, moves, on_demand};
use crate::core::replay::Gone;
use crate::core::{
    Completion, Endpoint, EndpointId, Flags, Holder, Lane, LaneId, Notice, Owner, Posted, Queue, Request,
    RequestId, Role, Violation, order_direct_accesses,
};
use crate::proto::flow::stall;
use crate::proto::rma::revoke;
use crate::proto::{Message, Payload, Receiver, eager, flush, stream};
use crate::wire::{Header, headers};

headers! {
    /// The sender's user has closed the endpoint, and all its requests are over.
    18 => Bye {},
    /// The lane that the sender made has ended, perhaps before the receiver knew of it.
    38 => Lost {},
}

/// How long, at most, lanes are left to a peer that has closed another.
const LONGEST_RUN_DRY: Duration = Duration::from_secs(60);

/// A forced close, which is held until the endpoint has ended.
#[derive(Default)]
struct Closer(Option<RequestId>);

/// What a lane was to its endpoint when it ended.
struct EndedLane {
    id: LaneId,
    iface: u8,
    role: Role,
    is_ours: bool,
    /// Whether it was the message lane.
    carried_messages: bool,
    /// Whether messages may have been lost with it.
    is_missed: bool,
}

/// How to close an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CloseMode {
    /// Completes as a flush does. Sends that wait for their receives go on after that.
    Flush,
    /// Breaks the connection, if there is one, which the peer sees as a failure. Completes after all of the endpoint's
    /// requests, which fail with `Canceled`.
    Force,
}

impl Message for Bye {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let (lane, endpoint) = (rx.lane, rx.endpoint());
        // The peer had closed its end before our lane reached it. Its own may still have messages, and ends after them.
        let came_on_ours = endpoint.lanes.current(true).is_some_and(|ours| ours.id == lane);
        if !endpoint.is(Flags::HEALS) && came_on_ours && endpoint.lanes.current(false).is_some() {
            return Ok(());
        }
        rx.core.endpoints.raise(rx.from, Flags::PEER_LEFT);
        stream::fail_receives(rx.core, rx.from, Status::ConnectionReset);
        Ok(())
    }
}

impl Message for Lost {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let endpoint = rx.endpoint();
        // Otherwise that lane's own end follows its last messages.
        if endpoint.lanes.current(false).is_none() {
            endpoint
                .fail(Error::new(Status::ConnectionReset, format!("{} has lost its lane", endpoint.peer)));
            rx.core.endpoints.raise(rx.from, Flags::WANTS_CLOSING);
        }
        Ok(())
    }
}

pub(super) fn closed_by_peer(endpoint: &Endpoint) -> Error {
    Error::new(Status::ConnectionReset, format!("{} has closed the endpoint", endpoint.peer))
}

/// Why an endpoint fails, given what its lane has ended with.
fn explain_loss(endpoint: &Endpoint, error: Option<Error>) -> Error {
    match (error, endpoint.is(Flags::PEER_LEFT)) {
        (Some(error), true) => error.context(closed_by_peer(endpoint)).with_status(Status::ConnectionReset),
        (Some(error), false) => error.context(format!("lost {}", endpoint.peer)),
        (None, true) => closed_by_peer(endpoint),
        (None, false) => Status::Canceled.into(),
    }
}

/// Sends a last word on a lane, past its queues, if the lane takes that now.
pub(super) fn say_at_once<H: Header>(mut ep: AnyEp<'_>, header: H) -> Result<Post, Status> {
    ep.send(H::LEN, Token::NONE, |out| H::LEN - header.write(out).len())
}

impl Wireup<'_> {
    /// Takes the user's handle back. `Pending` may already be over.
    pub fn close(&mut self, id: EndpointId, mode: CloseMode, cookie: u64) -> Result<Posted, Status> {
        self.core.endpoints.get_mut(id).ok_or(Status::NotConnected)?.holder = Holder::Released;
        stream::abandon(self.core, id);
        let (number, mut done) = (self.wiring(id).number, Completion::immediate(cookie, id, 0));
        let endpoint = &self.core.endpoints[id];
        if endpoint.is(Flags::ENDED) {
            if mode == CloseMode::Flush && flush::has_ended_in_doubt(endpoint) {
                done.result = self.core.endpoints.open(id).map(drop);
            }
            self.remove(id);
            Ok(Posted::Done(done))
        } else if mode == CloseMode::Flush {
            if number & UNNUMBERED != 0 && !endpoint.is(Flags::REVOKED) {
                revoke::start(self.core, self.ifaces, id);
            }
            order_direct_accesses();
            self.core.endpoints.wake(id);
            Ok(match flush::is_flushed(&self.core.endpoints[id]) {
                true => Posted::Done(done),
                false => {
                    Posted::Pending(flush::start_teardown(self.core, self.ifaces, id, Owner::User { cookie }))
                }
            })
        } else if endpoint.states.get::<Closer>().is_some() {
            Err(Status::NotConnected)
        } else {
            let request = self.core.requests.insert(Request::empty(Owner::User { cookie }));
            *self.core.endpoints[id].states.entry() = Closer(Some(request));
            self.revoke_later_lane(id, true);
            self.abort(id, Status::Canceled.into());
            Ok(Posted::Pending(request))
        }
    }

    /// Takes the next step of an endpoint that may have been waiting to be idle.
    pub(super) fn see_to_idle(&mut self, id: EndpointId) {
        let (endpoint, wiring) = (&mut self.core.endpoints[id], &self.connections.wirings[id.index()]);
        if !endpoint.waits_for_idle()
            || !endpoint.is_idle()
            || !endpoint.flags.intersects(Flags::READY | Flags::UNUSED)
        {
            return;
        }
        let is_unwanted = match endpoint.holder {
            Holder::Released => {
                endpoint.flags.intersects(Flags::PEER_LEFT | Flags::UNUSED)
                    || (endpoint.is(Flags::SAID_BYE) && wiring.number & UNNUMBERED != 0)
            }
            Holder::Nobody if endpoint.is(Flags::PEER_LEFT) && stream::backlog(endpoint) == 0 => true,
            Holder::User | Holder::Nobody | Holder::Engine => return self.merge(id),
        };
        // What a lane that heals has taken can still be lost, so the endpoint stays until that is acknowledged.
        if is_unwanted
            && endpoint
                .lanes
                .replay()
                .is_none_or(|replay| endpoint.is(Flags::SAID_BYE) && replay.is_delivered())
        {
            if endpoint.is(Flags::UNUSED) {
                self.revoke_later_lane(id, false);
            }
            self.abort(id, Status::NotConnected.into());
        } else if !endpoint.is(Flags::SAID_BYE) {
            endpoint.flags |= Flags::SAID_BYE;
            endpoint.holder = Holder::Released;
            // The request keeps the endpoint until the message is sure to arrive.
            let request = self.core.add(id, Request::empty(Owner::Nobody));
            self.core.queue_message(request, Queue::Control, Bye {});
            self.core.release(request, Ok(()));
        }
    }

    /// Fails an endpoint, and closes all its lanes.
    pub fn abort(&mut self, id: EndpointId, error: Error) {
        let Some(endpoint) = self.core.endpoints.get_mut(id).filter(|endpoint| !endpoint.is(Flags::ENDED))
        else {
            return;
        };
        endpoint.fail(error);
        if endpoint.is(Flags::HEALS) {
            let lanes = endpoint.lanes.live().filter(|lane| lane.role == Role::Current);
            lanes.for_each(|lane| _ = say_at_once(self.ifaces.ep(lane), Gone {}));
        }
        self.close_lanes(id, |_| true);
    }

    /// Closes a failed endpoint's rails and those of its other lanes that `picks`, and ends it if it has none left.
    fn close_lanes(&mut self, id: EndpointId, picks: impl Fn(&Lane) -> bool) {
        self.unregister(id);
        self.quit_race(id);
        let lanes = &mut self.core.endpoints[id].lanes;
        for lane in lanes.iter_mut().filter(|lane| lane.is_live() && (lane.role == Role::Rail || picks(lane)))
        {
            // Nothing on a rail counts until the message lane has said so, and one that is silent must not hold things up.
            if lane.role == Role::Rail { lane.sever(self.ifaces) } else { lane.close(self.ifaces) }
        }
        if lanes.live().next().is_none() {
            self.end(id);
        }
    }

    /// Takes a transport's word that a lane has ended.
    pub fn lane_ended(&mut self, iface: u8, ep: EpId, error: Option<Error>) {
        let Some((id, lane)) = self.ifaces.open[usize::from(iface)].owners.remove(ep) else {
            self.connections.tentative.remove(&(iface, ep));
            return;
        };
        let lane = self.retire_lane(id, lane, error.as_ref());
        let is_racing = lane.is_ours && self.wiring(id).race.is_some();
        let endpoint = &self.core.endpoints[id];
        match lane.role {
            Role::Left if !lane.is_missed && endpoint.lanes.current(!lane.is_ours).is_some() => {}
            role if endpoint.error.is_some() => {
                let ends_ours = role == Role::Current && !endpoint.is(Flags::SHARES_LANES);
                self.close_lanes(id, |other| other.is_ours && ends_ours);
            }
            Role::Rail | Role::Replaced => {}
            Role::Racing if !is_racing => {}
            Role::OnDemand if !lane.is_missed => {}
            Role::OnDemand => self.lane_lost(id, &lane, error),
            _ => match error {
                Some(error) if is_racing && self.has_lost_race(id, &lane, &error) => {
                    if let Err(error) = self.drop_out(id, (lane.iface, lane.id), error) {
                        self.fail_with_lane(id, &lane, error);
                    }
                }
                error => self.lane_lost(id, &lane, error),
            },
        }
    }

    /// Takes a lane that has ended out of use.
    fn retire_lane(&mut self, id: EndpointId, lane: LaneId, error: Option<&Error>) -> EndedLane {
        let lanes = &self.core.endpoints[id].lanes;
        let (carried_messages, &Lane { iface, role, is_ours, .. }) =
            (lanes.carries_messages(lane), lanes.get(lane).expect("its lane"));
        self.core.end_lane(id, lane, error.map_or(Status::Canceled, Error::status));
        let had_theirs = role == Role::OnDemand && self.on_demand_lane_ended(id, lane, is_ours);
        let endpoint = &mut self.core.endpoints[id];
        let had_ours = carried_messages || moves::is_leaving(endpoint, lane);
        let is_broken = error.is_some_and(|error| error.status() != Status::ConnectionReset);
        if had_ours && is_broken && endpoint.is(Flags::SHARES_LANES) && !endpoint.is(Flags::PEER_LEFT) {
            endpoint.flags |= Flags::LOST_LINK;
        }
        let is_missed = had_ours || (had_theirs && is_broken);
        EndedLane { id: lane, iface, role, is_ours, carried_messages, is_missed }
    }

    /// Whether the end of a lane that was in a race leaves the other routes to be tried.
    fn has_lost_race(&mut self, id: EndpointId, lane: &EndedLane, error: &Error) -> bool {
        let is_healed = lane.carried_messages && self.core.endpoints[id].lanes.replay().is_some();
        error.status() == Status::Unreachable || (self.is_tentative(id, lane.iface) && !is_healed)
    }

    /// Heals or fails an endpoint that has lost a lane which it was using.
    fn lane_lost(&mut self, id: EndpointId, lane: &EndedLane, error: Option<Error>) {
        let endpoint = &self.core.endpoints[id];
        if endpoint.lanes.replay().is_none() {
            self.fail_with_lane(id, lane, explain_loss(endpoint, error));
        } else if lane.carried_messages {
            self.quit_race(id);
            self.message_lane_lost(id, error.unwrap_or(Status::ConnectionReset.into()));
        }
    }

    /// Fails an endpoint for the end of a lane, and closes those of its others that have nothing more to bring.
    fn fail_with_lane(&mut self, id: EndpointId, lane: &EndedLane, error: Error) {
        let endpoint = &mut self.core.endpoints[id];
        let shares_lanes = endpoint.is(Flags::SHARES_LANES);
        // The peer may know nothing of a lane that this side made.
        let may_be_unknown = lane.is_ours && endpoint.lanes.replay().is_none();
        let has_peer_closed = error.status() == Status::ConnectionReset;
        endpoint.fail(error);
        if has_peer_closed && may_be_unknown {
            self.adopt_tentative(id);
        }
        let is_told = !may_be_unknown || self.say_lost(id);
        // The lanes that the peer may send on are left to run dry; the peer will end them.
        self.close_lanes(id, |lane| if shares_lanes { !has_peer_closed } else { lane.is_ours });
        if (shares_lanes || !is_told) && self.core.endpoints.alive(id).is_ok() {
            let at = self.ifaces.now() + self.core.context().config().peer_timeout.min(LONGEST_RUN_DRY);
            self.core.set_timer(at, id, |core, id, _| core.endpoints.raise(id, Flags::WANTS_CLOSING));
        }
    }

    /// Sends [`Lost`] on the peer's lane, if there is one. Says `false` if that has not taken it.
    fn say_lost(&mut self, id: EndpointId) -> bool {
        let Some(theirs) = self.core.endpoints[id].lanes.current(false) else { return true };
        let post = say_at_once(self.ifaces.ep(theirs), Lost {});
        if post == Ok(Post::InFlight) {
            self.core.hold_back();
        }
        post != Ok(Post::Full)
    }

    /// Gives up on a lane whose peer is dead or stopped, if anything waits for that peer or the user has asked.
    pub fn peer_silent(&mut self, id: EndpointId, lane: LaneId, error: Error) {
        let endpoint = &mut self.core.endpoints[id];
        let is_awaited = !endpoint.is_idle() || eager::is_assembling(endpoint) || endpoint.is(Flags::WATCHED);
        // A queue pair tells a dead peer from a stopped one.
        if endpoint.error.is_none() && (!is_awaited || on_demand::is_connected(endpoint)) {
            return;
        }
        if !endpoint.is(Flags::HEALS) && !lane.is_rail() {
            endpoint.fail(error.context(format!("lost {}", endpoint.peer)));
        }
        endpoint.lanes.get(lane).into_iter().for_each(|lane| self.ifaces.ep(lane).sever());
    }

    /// Breaks an endpoint's lanes as a fault would.
    pub fn break_lanes(&mut self, id: EndpointId) {
        match self.core.endpoints.open(id) {
            Ok(endpoint) if endpoint.is(Flags::HEALS) => {
                endpoint
                    .lanes
                    .live()
                    .filter(|lane| lane.role == Role::Current)
                    .for_each(|lane| self.ifaces.ep(lane).sever());
            }
            Ok(_) => {
                self.abort(id, Error::new(Status::ConnectionReset, "the program broke the endpoint's lanes"))
            }
            Err(_) => {}
        }
    }

    /// Closes every transport, and ends every endpoint.
    pub fn shut_down(&mut self) {
        let live: Vec<_> =
            self.core.endpoints.iter().filter(|(_, it)| !it.is(Flags::ENDED)).map(|(id, _)| id).collect();
        for lane in live.iter().filter_map(|&id| self.core.endpoints[id].lanes.first()) {
            if lane.replay.is_some() {
                _ = say_at_once(self.ifaces.ep(lane), Gone {});
            }
        }
        self.ifaces.open.clear();
        for id in live {
            let endpoint = &mut self.core.endpoints[id];
            endpoint.fail(Status::Canceled.into());
            endpoint.holder = Holder::Released;
            self.unregister(id);
            self.end(id);
        }
        self.connections.cm = None;
        self.connections.totals.publish(&self.core.context().config().stats_dest);
    }

    /// Ends an endpoint that has failed, and whose memory no transport touches any more.
    fn end(&mut self, id: EndpointId) {
        let endpoint = &mut self.core.endpoints[id];
        let error = endpoint.error.clone().expect("an endpoint fails before it ends");
        self.connections.totals.add(endpoint, self.ifaces);
        endpoint.flags = (endpoint.flags | Flags::ENDED) - Flags::UNUSED;
        endpoint.lanes.iter_mut().for_each(|lane| lane.pending = Default::default());
        eager::forget(endpoint);
        stall::forget(self.core, id);
        self.disconnect(id);
        stream::fail_receives(self.core, id, error.status());
        self.core.requests_of(id).into_iter().for_each(|request| self.core.abort(request, error.status()));
        if let Some(closer) = self.core.endpoints[id].states.get_mut::<Closer>().and_then(|it| it.0.take()) {
            self.core.release(closer, Ok(()));
        }
        if self.core.endpoints[id].holder == Holder::User {
            ucs::debug!("{error}");
            self.core.notify(Notice::EndpointFailed { endpoint: id, error });
        } else {
            let endpoint = &mut self.core.endpoints[id];
            if let (Holder::Nobody, Some(status)) = (endpoint.holder, endpoint.accesses.failure) {
                self.core.endpoints.fail_next_flush(EndpointId::NONE, Err(status));
            }
            self.remove(id);
        }
    }

    pub(super) fn remove(&mut self, id: EndpointId) {
        *self.wiring(id) = Wiring::default();
        if self.core.endpoints.remove(id).is_some_and(|endpoint| endpoint.is(Flags::LENT)) {
            self.core.notify(Notice::EndpointGone { endpoint: id });
        }
    }
}
