//! Which of our interfaces lead to which of a peer's, best first, and why the others do not.

use std::net::IpAddr;

use ucs::{Error, Status};
use uct::{Caps, Distance, Features, Iface, Transport};

use crate::core::{Endpoint, Flags, Ifaces, Reason, list_reasons};
use crate::wire::address::{Address, Entry};
use crate::wire::greeting::Identity;

/// How many routes are tried of one transport and distance, and how many in all.
const MAX_ROUTES: (usize, usize) = (8, u64::BITS as usize);

/// How good a route is. The lowest is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class {
    /// Of its transport.
    pub rank: u8,
    pub distance: Distance,
}

/// One of our interfaces, and one of the peer's that it may reach.
#[derive(Clone, PartialEq)]
pub(super) struct Route {
    pub iface: u8,
    pub entry: Entry,
    pub class: Class,
}

impl Route {
    /// Its local device, and its rank.
    pub fn place<'a>(&self, ifaces: &'a Ifaces) -> (&'a str, u8) {
        (&ifaces.info(self.iface).caps.device, self.class.rank)
    }

    pub fn is_like(&self, other: &Self) -> bool {
        self.class == other.class
    }
}

/// The network devices that an endpoint may use. The default is all of them.
#[derive(Default)]
pub(super) struct Network(Option<Vec<String>>);

impl Network {
    /// Only the devices behind our address `ip`.
    pub fn at(ip: IpAddr) -> Self {
        Self(Some(uct::setup::devices_at(ip)))
    }

    pub fn has(&self, caps: &Caps) -> bool {
        caps.transport.is_local() || self.0.as_ref().is_none_or(|devices| devices.contains(&caps.device))
    }
}

#[derive(PartialEq)]
pub(super) struct Routes {
    pub ranked: Box<[Route]>,
    reasons: Box<[Reason]>,
}

impl Routes {
    /// With `many` endpoints, datagrams come before reliable connections.
    pub fn new(ifaces: &Ifaces, peer: &Address, many: bool, network: &Network) -> Self {
        let (mut ranked, mut reasons) = (Vec::new(), Vec::new());
        for (iface, transport, info) in ifaces.iter() {
            let caps = &info.caps;
            if !network.has(caps) {
                let why = "UCX_CM_USE_ALL_DEVICES=n leaves out the devices that the connection request did not take";
                reasons.push((caps.transport, why.to_owned()));
                continue;
            }
            let mut entries =
                peer.entries.iter().filter(|entry| entry.transport == caps.transport as u8).peekable();
            if entries.peek().is_none() {
                reasons.push((
                    caps.transport,
                    "the peer has none (see its UCX_TLS and UCX_NET_DEVICES)".to_owned(),
                ));
            }
            for (position, entry) in entries.enumerate() {
                match transport.reach(&entry.address) {
                    Ok(distance) => {
                        let slowness =
                            (1e6 / caps.costs.zcopy_bandwidth.max(caps.costs.copy_bandwidth)) as u64;
                        let class = Class { rank: rank(caps, many), distance };
                        ranked.push(Candidate { class, slowness, iface, position, entry });
                    }
                    Err(error) => reasons.push((caps.transport, error.to_string())),
                }
            }
        }
        reasons.retain(|(transport, _)| *transport != Transport::Loopback);
        reasons.sort_unstable();
        reasons.dedup();
        ranked.sort_by_key(|it| (it.class, it.slowness));
        let classes = ranked.chunk_by(|one, other| one.class == other.class);
        let route = |it: &Candidate<'_>| Route { iface: it.iface, entry: it.entry.clone(), class: it.class };
        Self {
            ranked: classes.flat_map(spread).take(MAX_ROUTES.1).map(route).collect(),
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

    /// Up to `most` of those that lead to another host and share no device with each other, if there are several.
    pub fn for_rails(&self, most: usize) -> Vec<&Route> {
        let mut rails = Vec::<&Route>::new();
        for route in self
            .ranked
            .chunk_by(Route::is_like)
            .take(1)
            .flatten()
            .filter(|route| route.class.distance != Distance::Host)
        {
            if rails.len() < most
                && rails.iter().all(|other| other.iface != route.iface && other.entry != route.entry)
            {
                rails.push(route);
            }
        }
        if rails.len() < 2 { Vec::new() } else { rails }
    }

    /// The route for a lane on demand, given the endpoint's message lane. Its keys are good on both.
    pub fn on_demand(&self, ifaces: &Ifaces, endpoint: &Endpoint) -> Option<&Route> {
        let (first, info) = endpoint.lanes.first().map(|lane| (lane, ifaces.info(lane.iface)))?;
        let is_beside = |route: &&Route| {
            let other = ifaces.info(route.iface);
            other.has(Features::CHECKED_RMA)
                && (other.domain, route.entry.domain, &other.caps.device)
                    == (info.domain, first.peer_domain, &info.caps.device)
        };
        self.ranked.iter().find(is_beside).filter(|_| !endpoint.is(Flags::HEALS))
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

/// A route that may yet be left out.
struct Candidate<'a> {
    class: Class,
    /// Ranks it within its class.
    slowness: u64,
    iface: u8,
    /// Of the peer's entry, among its transport's.
    position: usize,
    entry: &'a Entry,
}

/// The first few of equally good routes. Those that share no interface with an earlier one are the last to be left out.
/// That between the most useful devices never is, since a bridge that leads nowhere may claim to be faster.
fn spread<'a, 'b>(routes: &'a [Candidate<'b>]) -> impl Iterator<Item = &'a Candidate<'b>> {
    let mut kept = Vec::<usize>::new();
    for (position, route) in routes.iter().enumerate() {
        let is_apart = |other: &Candidate<'_>| {
            other.iface != route.iface && (other.position, other.entry) != (route.position, route.entry)
        };
        if kept.len() < MAX_ROUTES.0 && kept.iter().all(|&other| is_apart(&routes[other])) {
            kept.push(position);
        }
    }
    let others: Vec<_> = (0..routes.len())
        .filter(|position| !kept.contains(position))
        .take(MAX_ROUTES.0 - kept.len())
        .collect();
    kept.extend(others);
    kept.extend(
        (0..routes.len()).min_by_key(|&position| (routes[position].iface, routes[position].position)),
    );
    kept.sort_unstable();
    kept.dedup();
    kept.into_iter().map(|position| &routes[position])
}

fn rank(caps: &Caps, many: bool) -> u8 {
    match caps.transport {
        Transport::Loopback => 0,
        transport if transport.is_local() => 1,
        Transport::Tcp => 5,
        _ if caps.features.contains(Features::DATAGRAMS) => 3,
        _ if many => 4,
        _ => 2,
    }
}
