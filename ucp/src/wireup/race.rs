//! Finding an endpoint's first lane, by racing its routes.
//!
//! The best route is tried first. Each time that a short while passes with no lane up, or one fails, the next is tried
//! too. The best that comes up wins, and a worse one only after the better ones have had a little longer.
//!
//! Where there is a choice, a lane is tentative: the peer gives it no endpoint until its first message says that it has
//! won. So the peer never notices a lane that loses.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use ucs::time::TimerId;
use ucs::{Error, Result};
use uct::{Ep, EpId, Features, Post, Token};

use super::route::Routes;
use super::{Purpose, Wireup};
use crate::core::{EndpointId, Flags, Iface, LaneId, Reason, Role};
use crate::wire::greeting::Greeting;

/// How long routes have to themselves before the next is tried, and how long after a worse one is up.
struct Patience {
    stagger: Duration,
    grace: Duration,
}

const AMONG_EQUALS: Patience =
    Patience { stagger: Duration::from_millis(50), grace: Duration::from_millis(100) };
/// A lost packet or a busy peer must not cost a whole job its faster transport.
const FOR_A_BETTER_TRANSPORT: Patience =
    Patience { stagger: Duration::from_secs(3), grace: Duration::from_secs(1) };

/// The tentative lanes that peers have made, with their greetings.
pub(super) type Tentative = HashMap<(u8, EpId), Greeting>;

/// The state of an endpoint that is looking for its first lane.
#[derive(Default)]
pub(super) struct Race {
    /// A bit for each route that has been tried.
    tried: u64,
    /// The lanes that are still in it, each after its route's position.
    entrants: Vec<(usize, LaneId)>,
    failures: Vec<Reason>,
    /// When the best lane that is up wins.
    deadline: Option<Instant>,
    timer: Option<TimerId>,
}

impl Wireup<'_> {
    fn race(&mut self, id: EndpointId) -> (&mut Race, Arc<Routes>) {
        let wiring = self.wiring(id);
        (
            wiring.race.get_or_insert_default(),
            wiring.routes.clone().expect("an endpoint that connects has its routes"),
        )
    }

    /// Whether a lane of the endpoint's race on `iface` is tentative.
    pub(super) fn is_tentative(&mut self, id: EndpointId, iface: u8) -> bool {
        self.race(id).1.ranked.len() > 1 && !self.ifaces.info(iface).is_local()
    }

    /// The best route that has not been tried. Another transport through a port that is being tried would fare no better.
    fn next_route(&mut self, id: EndpointId) -> Option<usize> {
        let routes = self.race(id).1;
        let race = self.connections.wirings[id.index()].race.as_ref()?;
        let place = |position: usize| routes.ranked[position].place(self.ifaces);
        let is_covered = |position| {
            let (device, rank) = place(position);
            race.entrants
                .iter()
                .map(|&(other, _)| place(other))
                .any(|other| other.0 == device && other.1 != rank)
        };
        (0..routes.ranked.len()).find(|&position| race.tried >> position & 1 == 0 && !is_covered(position))
    }

    /// Adds a lane on the best route that has not been tried, and does not fail at once.
    ///
    /// # Errors
    /// If that leaves the endpoint with no lane at all.
    pub(super) fn try_next_route(&mut self, id: EndpointId) -> Result<()> {
        while let Some(position) = self.next_route(id) {
            let (race, routes) = self.race(id);
            race.tried |= 1 << position;
            let iface = routes.ranked[position].iface;
            let has_datagrams = |iface| self.ifaces.info(iface).has(Features::DATAGRAMS);
            let purpose = if !has_datagrams(iface)
                && routes.ranked[position..].iter().any(|it| has_datagrams(it.iface))
                && !self.ifaces.info(iface).is_local()
            {
                Purpose::Optional
            } else if self.is_tentative(id, iface) {
                Purpose::Tentative
            } else {
                Purpose::Messages
            };
            match self.open_lane(id, &routes.ranked[position], purpose, 0) {
                Ok(lane) => {
                    self.race(id).0.entrants.push((position, lane));
                    break;
                }
                Err(error) => self.note_failure(id, routes.ranked[position].iface, &error),
            }
        }
        let (race, routes) = self.race(id);
        let Some(&(best, lane)) = race.entrants.iter().min_by_key(|(position, _)| position) else {
            let failures = std::mem::take(&mut race.failures);
            return Err(routes.unreachable(self.ifaces, &self.core.endpoints[id].peer, &failures));
        };
        self.lead_with(id, lane);
        if let Some(next) = self.next_route(id).filter(|_| self.is_tentative(id, routes.ranked[best].iface)) {
            self.look_again(id, self.ifaces.now() + patience(&routes, best, next).stagger);
        }
        Ok(())
    }

    /// Makes `lane` the message lane, and any other of this side's only a runner-up.
    fn lead_with(&mut self, id: EndpointId, lane: LaneId) {
        for other in self.core.endpoints[id].lanes.iter_mut().filter(|other| other.is_ours) {
            other.role = if other.id == lane { Role::Current } else { Role::Racing };
        }
        self.send_on(id, lane);
    }

    fn look_again(&mut self, id: EndpointId, at: Instant) {
        self.race(id).0.timer.take().into_iter().for_each(|timer| self.core.cancel_timer(timer));
        self.race(id).0.timer = Some(self.set_timer(at, id));
    }

    fn note_failure(&mut self, id: EndpointId, iface: u8, error: &Error) {
        let reason = (self.ifaces.info(iface).caps.transport, error.to_string());
        self.race(id).0.failures.push(reason);
    }

    /// Goes on after our `lane`, on `iface`, has ended without having won.
    pub(super) fn drop_out(
        &mut self,
        id: EndpointId,
        (iface, lane): (u8, LaneId),
        error: Error,
    ) -> Result<()> {
        if self.takes_peers_lane(id) {
            return Ok(());
        }
        self.race(id).0.entrants.retain(|&(_, other)| other != lane);
        self.note_failure(id, iface, &error);
        self.try_next_route(id)
    }

    /// Goes on after the lanes that are in the race have had their time.
    pub(super) fn widen_race(&mut self, id: EndpointId) {
        let heals = self.core.endpoints[id].is(Flags::HEALS);
        if self.race(id).0.deadline.is_some() || (!heals && self.takes_peers_lane(id)) {
            self.core.endpoints.wake(id);
        } else if let Err(error) = self.try_next_route(id) {
            self.abort(id, error);
        }
    }

    /// Ends the race if the peer has found a way here, which works in both directions. Says whether it has.
    fn takes_peers_lane(&mut self, id: EndpointId) -> bool {
        let endpoint = &mut self.core.endpoints[id];
        let Some(theirs) = endpoint.lanes.current(false).map(|lane| lane.id) else { return false };
        endpoint.flags -= Flags::WANTS_MERGE;
        self.end_race(id, theirs);
        true
    }

    fn end_race(&mut self, id: EndpointId, winner: LaneId) {
        self.lead_with(id, winner);
        self.quit_race(id);
    }

    /// Closes the runners-up, if an endpoint is in a race, and ends that.
    pub(super) fn quit_race(&mut self, id: EndpointId) {
        for lane in self.core.endpoints[id]
            .lanes
            .iter_mut()
            .filter(|lane| lane.role == Role::Racing && lane.is_live())
        {
            lane.close(self.ifaces);
        }
        let timer = self.wiring(id).race.take().and_then(|race| race.timer);
        timer.into_iter().for_each(|timer| self.core.cancel_timer(timer));
    }

    /// Ends the race if a lane has won, and says whether the message lane is now up and known for good.
    pub(super) fn has_winner(&mut self, id: EndpointId) -> bool {
        let lanes = &self.core.endpoints[id].lanes;
        let mut is_up =
            |lane| lanes.get(lane).is_some_and(|lane| lane.is_live() && self.ifaces.ep(lane).is_connected());
        let Some(race) = &self.connections.wirings[id.index()].race else { return is_up(LaneId::MESSAGES) };
        let best = race.entrants.iter().map(|&(position, _)| position).min();
        let up = race
            .entrants
            .iter()
            .copied()
            .filter(|&(_, lane)| is_up(lane))
            .min_by_key(|&(position, _)| position);
        let (Some(best), Some((position, lane))) = (best, up) else { return false };
        let (now, (race, routes)) = (self.ifaces.now(), self.race(id));
        if position != best && race.deadline.is_none_or(|deadline| now < deadline) {
            let deadline = *race.deadline.get_or_insert(now + patience(&routes, best, position).grace);
            self.look_again(id, deadline);
            return false;
        }
        if self.is_tentative(id, routes.ranked[position].iface) {
            let mut ep = self.ifaces.ep(self.core.endpoints[id].lanes.get(lane).expect("a lane that is up"));
            // Otherwise `Writable` or `Ended` follows.
            match ep.send(0, Token::NONE, |_| 0) {
                Ok(Post::Done) => {}
                Ok(Post::InFlight) => self.core.hold_back(),
                Ok(Post::Full) | Err(_) => return false,
            }
        }
        self.wiring(id).healing.iter_mut().for_each(|healing| healing.winner = position);
        self.end_race(id, lane);
        true
    }

    /// Takes a message on a lane that has no endpoint, which says that a tentative one has won.
    #[cold]
    pub fn lane_chosen(&mut self, lane: (u8, EpId)) {
        if let Some(greeting) = self.connections.tentative.remove(&lane) {
            self.accept_lane(lane, Some(Greeting { purpose: Purpose::Messages, ..greeting }));
        }
    }

    /// Gives an endpoint whose peer has closed the lanes that the peer was racing. One may have won, and bring its last messages.
    pub(super) fn adopt_tentative(&mut self, id: EndpointId) {
        let (endpoint, number) = (&self.core.endpoints[id], self.connections.wirings[id.index()].number);
        if endpoint.lanes.current(false).is_none() {
            let is_its =
                |_: &_, it: &mut Greeting| (it.from.worker, it.number) == (endpoint.peer.worker, number);
            for (lane, greeting) in Vec::from_iter(self.connections.tentative.extract_if(is_its)) {
                self.add_lane(id, lane, greeting.domain, false, Role::Current);
            }
        }
    }

    /// Gives up on a lane that has no endpoint, and whose maker has fallen silent.
    pub fn drop_tentative(&mut self, lane: (u8, EpId)) {
        Iface::ep(&mut self.ifaces.open, lane).sever();
    }
}

/// How long the route at `better` is waited for beside that at `worse`.
fn patience(routes: &Routes, better: usize, worse: usize) -> Patience {
    if routes.ranked[better].class.rank == routes.ranked[worse].class.rank {
        AMONG_EQUALS
    } else {
        FOR_A_BETTER_TRANSPORT
    }
}
