//! Further endpoints to the same peer, each through another device, which carry parts of large messages.
//!
//! They are made for the first large message, and used once they are up. One that fails is made again later.

use std::time::{Duration, Instant};

use super::closing::Closer;
use super::random_number;
use super::route::{Route, Routes};
use crate::engine::EndpointId;
use crate::engine::endpoint::{Endpoint, Endpoints, Holder};
use crate::engine::port::{self, Port};
use crate::wire::Header;

/// A rail that has failed is made again after the peer timeout, or this if it is less.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The routes to a peer that are as good as the best, and the rails that use them.
pub(super) struct Alternatives {
    routes: Vec<Route>,
    /// The position of the route that was dialed last.
    latest: usize,
    /// Routes that share no device with each other, each with its rail if that has been made.
    rails: Vec<(Route, EndpointId)>,
    /// When rails that are missing may be made.
    repair_at: Option<Instant>,
}

impl Alternatives {
    /// `None` if they would be of no use: the peer is on this host, or there is one route and no healing.
    pub fn new(routes: &Routes, most_rails: usize, heals: bool) -> Option<Box<Self>> {
        let (routes, mut rails) = (routes.equals(), Vec::<(Route, _)>::new());
        for route in routes.iter().filter(|route| route.distance != uct::Distance::Host) {
            if rails.len() < most_rails
                && rails.iter().all(|(other, _)| other.port != route.port && other.entry != route.entry)
            {
                rails.push((route.clone(), EndpointId::NONE));
            }
        }
        if rails.len() < 2 {
            rails = Vec::new();
        }
        let useful = !routes.is_empty() && (heals || !rails.is_empty());
        useful.then(|| Box::new(Self { routes, latest: 0, rails, repair_at: None }))
    }

    /// The route after the one that has just failed.
    pub fn next(&mut self) -> &Route {
        self.latest = (self.latest + 1) % self.routes.len();
        &self.routes[self.latest]
    }

    pub fn rails(&self) -> impl Iterator<Item = EndpointId> {
        self.rails.iter().map(|&(_, rail)| rail)
    }
}

/// The rails of `endpoint` that are up, apart from any on the device that it sends on itself.
pub(crate) fn usable<'a>(
    endpoints: &'a Endpoints,
    endpoint: &'a Endpoint,
) -> impl Iterator<Item = (EndpointId, &'a Endpoint)> {
    let port = |endpoint: &Endpoint| endpoint.lane.map(|lane| lane.port);
    let rails = endpoint
        .wiring
        .alternatives
        .iter()
        .flat_map(|it| it.rails())
        .filter_map(|id| Some((id, endpoints.get(id)?)));
    rails.filter(move |(_, rail)| {
        rail.wiring.connected && rail.error.is_none() && port(rail) != port(endpoint)
    })
}

/// Whether `endpoint` could have more rails than it has.
pub(crate) fn are_missing(endpoints: &Endpoints, ports: &[Port], endpoint: &Endpoint) -> bool {
    endpoint.wiring.alternatives.as_ref().is_some_and(|alternatives| {
        let is_missing = |(route, rail): &(Route, _)| {
            endpoints.get(*rail).is_none() && endpoint.lane.is_some_and(|it| it.port != route.port)
        };
        alternatives.rails.iter().any(is_missing)
            && alternatives.repair_at.is_none_or(|at| at <= port::now(ports))
    })
}

/// Makes the rails that an endpoint lacks.
pub(crate) fn open(closer: &mut Closer<'_>, id: EndpointId) {
    let Ok(endpoint) = closer.ledger.endpoints.open(id) else { return };
    let (Some(mut alternatives), Some(own)) = (endpoint.wiring.alternatives.take(), endpoint.lane) else {
        return;
    };
    let (peer, config) = (endpoint.peer.clone(), closer.ledger.context.config());
    alternatives.repair_at = Some(port::now(closer.ports) + config.peer_timeout.min(LONGEST_PAUSE));
    for (route, rail) in alternatives.rails.iter_mut().filter(|(route, _)| route.port != own.port) {
        if closer.ledger.endpoints.get(*rail).is_none() {
            let made = closer.pairing.make(
                closer.ledger,
                closer.ports,
                &peer,
                Holder::Engine,
                random_number(false),
                Routes::only(route.clone()),
            );
            *rail = made.unwrap_or(EndpointId::NONE);
            // A first post shows when it is up.
            closer.ledger.reply(*rail, Header::Credit { tag: 0, stream: 0, lumps: 0 });
        }
    }
    closer.ledger.endpoints[id].wiring.alternatives = Some(alternatives);
}
