//! Choosing and making an endpoint's rails.
//!
//! Rails are made once a large message has been answered, and used once they are up. No two share a device, at either end,
//! and none shares one with the message lane. One that fails is made again later, on the route that has waited longest.

use std::time::{Duration, Instant};

use super::Wireup;
use super::route::{Route, Routes};
use crate::core::{EndpointId, Ifaces, Lane, LaneId};
use crate::wire::greeting::Purpose;

/// A rail that has failed is made again after the peer timeout, or this if it is less.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What an endpoint has done for its rails.
#[derive(Default)]
struct Rails {
    /// When missing ones may be made again.
    due: Option<Instant>,
    /// The [number](Route::number) of each route that has been tried, and its lane. The latest is last.
    tried: Vec<(u16, Option<LaneId>)>,
}

impl Rails {
    /// The routes for the rails that `lanes` lack, to have `most` devices in all.
    fn missing<'a>(
        &self,
        routes: &'a Routes,
        (ifaces, lanes): (&Ifaces, &[Lane]),
        most: usize,
    ) -> Vec<&'a Route> {
        let device = |iface| &ifaces.info(iface).caps.device;
        let (on_own_device, mut free): (Vec<_>, Vec<_>) =
            routes.for_rails().into_iter().partition(|route| device(route.iface) == device(lanes[0].iface));
        // A lane knows only the peer's domain, which may have several devices.
        let own = Vec::from_iter(on_own_device.iter().filter(|it| it.entry.domain == lanes[0].peer_domain));
        let may_share = |route: &Route| own.first().is_some_and(|own| own.entry == route.entry);

        let turn = |route: &Route| self.tried.iter().position(|&(number, _)| number == route.number);
        let is_made = |route: &&Route| {
            turn(route).is_some_and(|turn| lanes.iter().any(|lane| Some(lane.id) == self.tried[turn].1))
        };
        let mut chosen = Vec::from_iter(free.iter().copied().filter(is_made));
        let made = chosen.len();
        free.retain(|route| own.len() > 1 || !may_share(route));
        // If the message lane joins counterparts, it may be that no other cards reach each other.
        let wants_counterparts = own.first().is_some_and(|own| own.joins_counterparts);
        free.sort_by_key(|it| (turn(it), may_share(it), wants_counterparts && !it.joins_counterparts));
        for route in free {
            if chosen.len() + 1 < most && chosen.iter().all(|other| other.is_apart_from(route)) {
                chosen.push(route);
            }
        }
        chosen.split_off(made)
    }
}

impl Wireup<'_> {
    /// Makes the rails that an endpoint lacks, unless it has tried that lately.
    pub(super) fn open_rails(&mut self, id: EndpointId) {
        let Some(routes) = self.wiring(id).routes.clone() else { return };
        let config = self.core.context().config();
        let (most, pause) = (usize::from(config.max_rails), config.peer_timeout.min(LONGEST_PAUSE));
        let (endpoint, now) = (&mut self.core.endpoints[id], self.ifaces.now());
        if endpoint.lanes.rails().count() + 1 >= most {
            return;
        }
        let rails = endpoint.states.entry::<Rails>();
        if rails.due.is_some_and(|due| now < due) {
            return;
        }
        for route in rails.missing(&routes, (self.ifaces, &endpoint.lanes), most) {
            let lane = self.open_lane(id, route, Purpose::Rail, 0);
            let endpoint = &mut self.core.endpoints[id];
            let lane = lane
                .inspect_err(|error| ucs::debug!("going on without a rail to {}: {error}", endpoint.peer));
            let rails = endpoint.states.entry::<Rails>();
            rails.tried.retain(|&(number, _)| number != route.number);
            rails.tried.push((route.number, lane.ok()));
            rails.due = Some(now + pause);
        }
    }
}
