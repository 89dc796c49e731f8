//! Which of our interfaces lead to which of a peer's, best first, and why the others do not.

use ucs::{Error, Status};
use uct::{Distance, Iface, Transport};

use crate::core::{Ifaces, Reason, list_reasons};
use crate::wire::address::{Address, Entry};
use crate::wire::greeting::Identity;

/// How many routes are tried before a peer counts as unreachable.
const MAX_ROUTES: usize = 8;

/// One of our interfaces, and one of the peer's that it may reach.
#[derive(PartialEq)]
pub(super) struct Route {
    pub iface: u8,
    pub entry: Entry,
    pub distance: Distance,
}

#[derive(PartialEq)]
pub(super) struct Routes {
    pub ranked: Box<[Route]>,
    reasons: Box<[Reason]>,
}

impl Routes {
    /// With `many` endpoints, datagrams come before reliable connections.
    pub fn new(ifaces: &Ifaces, peer: &Address, many: bool) -> Self {
        let (mut ranked, mut reasons) = (Vec::new(), Vec::new());
        for (iface, transport, info) in ifaces.iter() {
            let caps = &info.caps;
            let mut entries =
                peer.entries.iter().filter(|entry| entry.transport == caps.transport as u8).peekable();
            if entries.peek().is_none() {
                reasons.push((
                    caps.transport,
                    "the peer has none (see its UCX_TLS and UCX_NET_DEVICES)".to_owned(),
                ));
            }
            for entry in entries {
                match transport.reach(&entry.address) {
                    Ok(distance) => {
                        let slowness =
                            (1e6 / caps.costs.zcopy_bandwidth.max(caps.costs.copy_bandwidth)) as u64;
                        let route = Route { iface, entry: entry.clone(), distance };
                        ranked.push(((rank(caps.transport, many), distance, slowness), route));
                    }
                    Err(error) => reasons.push((caps.transport, error.to_string())),
                }
            }
        }
        reasons.retain(|(transport, _)| *transport != Transport::Loopback);
        reasons.dedup();
        ranked.sort_by_key(|&(rank, _)| rank);
        Self {
            ranked: ranked.into_iter().take(MAX_ROUTES).map(|(_, route)| route).collect(),
            reasons: reasons.into(),
        }
    }

    pub fn only(route: Route) -> Self {
        Self { ranked: [route].into(), reasons: [].into() }
    }

    /// Whether the best stays within the host.
    pub fn are_local(&self, ifaces: &Ifaces) -> bool {
        self.ranked.first().is_some_and(|best| ifaces.info(best.iface).is_local())
    }

    /// The best, and those of the same transport and distance.
    pub fn equals(&self) -> &[Route] {
        let class = |route: &Route| (route.entry.transport, route.distance);
        self.ranked.chunk_by(|one, other| class(one) == class(other)).next().unwrap_or_default()
    }

    /// Up to `most` of those that lead to another host and share no device with each other, if there are several.
    pub fn for_rails(&self, most: usize) -> Vec<&Route> {
        let mut rails = Vec::<&Route>::new();
        for route in self.equals().iter().filter(|route| route.distance != Distance::Host) {
            if rails.len() < most
                && rails.iter().all(|other| other.iface != route.iface && other.entry != route.entry)
            {
                rails.push(route);
            }
        }
        if rails.len() < 2 { Vec::new() } else { rails }
    }

    /// Says for each transport why it does not reach `peer`, after the routes have met with `failures`.
    pub fn unreachable(&self, ifaces: &Ifaces, peer: &Identity, failures: &[Reason]) -> Error {
        let missing = ifaces.missing.iter().filter(|(transport, _)| *transport != Transport::Loopback);
        let mut reasons: Vec<_> = self.reasons.iter().chain(failures).chain(missing).cloned().collect();
        reasons.sort();
        reasons.dedup();
        Error::new(Status::Unreachable, format!("cannot reach {peer}:{}", list_reasons(&reasons)))
    }
}

fn rank(transport: Transport, many: bool) -> u8 {
    match transport {
        Transport::Loopback => 0,
        _ if transport.is_local() => 1,
        Transport::Rc if !many => 2,
        Transport::Ud => 3,
        Transport::Rc => 4,
        _ => 5,
    }
}
