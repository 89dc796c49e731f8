//! Which of our interfaces lead to which of a peer's, best first, and why the others do not.

use ucs::{Error, Result, Status};
use uct::{Distance, Iface, Transport};

use crate::engine::port::{Lane, Port, Reason, reasons};
use crate::wire::address::{Address, Entry};
use crate::wire::greeting::{Greeting, Identity};

/// How many routes are tried before a peer counts as unreachable.
const MAX_ROUTES: usize = 8;

/// One of our ports, and an interface of the peer's that it may reach.
#[derive(Clone)]
pub(super) struct Route {
    pub port: u8,
    pub entry: Entry,
    pub distance: Distance,
}

impl Route {
    pub fn dial(&self, ports: &mut [Port], from: &Identity, number: u64, epoch: u32) -> Result<Lane> {
        let port = &mut ports[usize::from(self.port)];
        let greeting = Greeting { from: from.clone(), number, epoch, domain: port.traits.domain };
        let ep = port.iface.connect(&self.entry.address, &greeting.to_bytes())?;
        Ok(Lane::new(ports, self.port, self.entry.domain, ep))
    }
}

#[derive(Default)]
pub(super) struct Routes {
    /// Those not yet tried, the best last.
    untried: Vec<Route>,
    reasons: Vec<Reason>,
}

impl Routes {
    /// With `many` endpoints, datagrams come before reliable connections.
    pub fn new(ports: &[Port], peer: &Address, many: bool) -> Self {
        let (mut ranked, mut reasons) = (Vec::new(), Vec::new());
        for (index, port) in (0..).zip(ports) {
            let caps = &port.traits.caps;
            let mut entries =
                peer.entries.iter().filter(|entry| entry.transport == caps.transport as u8).peekable();
            if entries.peek().is_none() {
                reasons.push((
                    caps.transport,
                    "the peer has none (see its UCX_TLS and UCX_NET_DEVICES)".to_owned(),
                ));
            }
            for entry in entries {
                match port.iface.reach(&entry.address) {
                    Ok(distance) => {
                        let slowness =
                            (1e6 / caps.costs.zcopy_bandwidth.max(caps.costs.copy_bandwidth)) as u64;
                        let route = Route { port: index, entry: entry.clone(), distance };
                        ranked.push(((rank(caps.transport, many), distance, slowness), route));
                    }
                    Err(error) => reasons.push((caps.transport, error.to_string())),
                }
            }
        }
        reasons.retain(|(transport, _)| *transport != Transport::Loopback);
        reasons.dedup();
        ranked.sort_by_key(|&(rank, _)| rank);
        Self { untried: ranked.into_iter().take(MAX_ROUTES).rev().map(|(_, route)| route).collect(), reasons }
    }

    pub fn only(route: Route) -> Self {
        Self { untried: vec![route], reasons: Vec::new() }
    }

    /// Whether there is neither a route left nor anything to tell.
    pub fn is_empty(&self) -> bool {
        self.untried.is_empty() && self.reasons.is_empty()
    }

    /// Whether the best stays within the host.
    pub fn are_local(&self, ports: &[Port]) -> bool {
        self.untried.last().is_some_and(|best| ports[usize::from(best.port)].traits.caps.transport.is_local())
    }

    /// The best, and those of the same transport and distance.
    pub fn equals(&self) -> Vec<Route> {
        let class = |route: &Route| (route.entry.transport, route.distance);
        let best = self.untried.last().map(class);
        self.untried.iter().rev().take_while(|route| Some(class(route)) == best).cloned().collect()
    }

    /// Starts a lane on the best route that does not fail at once.
    pub fn dial(&mut self, ports: &mut [Port], from: &Identity, number: u64) -> Option<Lane> {
        while let Some(route) = self.untried.pop() {
            match route.dial(ports, from, number, 0) {
                Ok(lane) => {
                    self.untried.shrink_to_fit();
                    self.reasons.shrink_to_fit();
                    return Some(lane);
                }
                Err(error) => self.failed(ports[usize::from(route.port)].traits.caps.transport, &error),
            }
        }
        None
    }

    pub fn failed(&mut self, transport: Transport, error: &Error) {
        self.reasons.push((transport, error.to_string()));
    }

    /// Says for each transport why it does not reach `peer`. `missing` has those that this worker lacks.
    pub fn unreachable(mut self, peer: &Identity, missing: &[Reason]) -> Error {
        self.reasons
            .extend(missing.iter().filter(|(transport, _)| *transport != Transport::Loopback).cloned());
        self.reasons.sort();
        self.reasons.dedup();
        Error::new(Status::Unreachable, format!("cannot reach {peer}:{}", reasons(&self.reasons)))
    }
}

fn rank(transport: Transport, many: bool) -> u8 {
    match transport {
        Transport::Loopback => 0,
        Transport::Shm => 1,
        Transport::Rc if !many => 2,
        Transport::Ud => 3,
        Transport::Rc => 4,
        _ => 5,
    }
}
