//! Which of our interfaces lead to which of a peer's, best first, and why the others do not.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ucs::sys::topology::PciDistance;
use ucs::{Error, Status};
use uct::{Caps, Distance, Features, Iface, Transport};

use crate::core::{Endpoint, Flags, Ifaces, Reason, list_reasons};
use crate::wire::address::{Address, Entry};
use crate::wire::greeting::Identity;

/// About how many routes of one transport and distance are raced.
const RACED_OF_A_CLASS: usize = 8;
/// The most that are raced in all.
const MOST_RACED: usize = u64::BITS as usize;
/// The most others of a class that are kept: enough for every pair of 16 cards.
const MOST_SPARE: usize = 256;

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
    pub entry: Arc<Entry>,
    pub class: Class,
    /// Its position among all the routes to the peer, from the best.
    pub number: u16,
    /// Whether it joins the nth of our several cards to the nth of the peer's. Hosts are cabled alike as a rule, so those
    /// two are on one fabric even where the addresses cannot tell fabrics apart.
    pub joins_counterparts: bool,
}

impl Route {
    /// Its local device, and its rank.
    pub fn place<'a>(&self, ifaces: &'a Ifaces) -> (&'a str, u8) {
        (&ifaces.info(self.iface).caps.device, self.class.rank)
    }

    pub fn is_like(&self, other: &Self) -> bool {
        self.class == other.class
    }

    /// Whether the two share no interface, at either end.
    pub fn is_apart_from(&self, other: &Self) -> bool {
        self.iface != other.iface && self.entry != other.entry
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
    /// Those that are raced.
    pub ranked: Box<[Route]>,
    /// Those that are not, and that a rail or a lane on demand could take.
    spare: Box<[Route]>,
    reasons: Box<[Reason]>,
}

impl Routes {
    /// With `many` endpoints, datagrams come before reliable connections. `to_gpu` is by interface, or empty.
    pub fn new(
        ifaces: &Ifaces,
        peer: &Address,
        many: bool,
        network: &Network,
        to_gpu: &[Option<PciDistance>],
    ) -> Self {
        let (mut candidates, mut reasons) = (Vec::new(), Vec::new());
        let shared = Vec::from_iter(peer.entries.iter().cloned().map(Arc::new));
        for (iface, transport, info) in ifaces.iter() {
            let caps = &info.caps;
            if !network.has(caps) {
                let why = "UCX_CM_USE_ALL_DEVICES=n leaves out the devices that the connection request did not take";
                reasons.push((caps.transport, why.to_owned()));
                continue;
            }
            let entries = shared.iter().filter(|entry| entry.transport == caps.transport as u8);
            let siblings = ifaces.infos.iter().filter(|it| it.caps.transport == caps.transport);
            let counterpart =
                counterpart(info.domain, siblings.map(|it| it.domain), entries.clone().map(|it| it.domain));
            if entries.clone().next().is_none() {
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
                        let joins_counterparts = Some(entry.domain) == counterpart;
                        let route =
                            Route { iface, entry: entry.clone(), class, number: 0, joins_counterparts };
                        candidates.push(Candidate { route, slowness, position });
                    }
                    Err(error) => reasons.push((caps.transport, error.to_string())),
                }
            }
        }
        reasons.retain(|(transport, _)| *transport != Transport::Loopback);
        reasons.sort_unstable();
        reasons.dedup();
        candidates.sort_by_key(|it| (it.route.class, it.slowness, to_gpu.get(usize::from(it.route.iface))));
        candidates.iter_mut().zip(0..=u16::MAX).for_each(|(it, number)| it.route.number = number);
        let (ranked, spare) = divide(ifaces, &candidates);
        Self { ranked: ranked.into(), spare: spare.into(), reasons: reasons.into() }
    }

    pub fn only(route: Route) -> Self {
        Self { ranked: [route].into(), spare: [].into(), reasons: [].into() }
    }

    /// Whether the best stays within the host.
    pub fn are_local(&self, ifaces: &Ifaces) -> bool {
        self.ranked.first().is_some_and(|best| ifaces.info(best.iface).is_local())
    }

    /// All those of the best class, from the best, if they lead to another host and two of them share no device.
    pub fn for_rails(&self) -> Vec<&Route> {
        let Some(best) = self.ranked.first().filter(|best| best.class.distance != Distance::Host) else {
            return Vec::new();
        };
        let routes = self.ranked.iter().chain(&self.spare).filter(|route| route.is_like(best));
        if !routes.clone().any(|route| route.is_apart_from(best)) {
            return Vec::new();
        }
        let mut routes = Vec::from_iter(routes);
        routes.sort_by_key(|route| route.number);
        routes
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
        self.ranked.iter().chain(&self.spare).find(is_beside).filter(|_| !endpoint.is(Flags::HEALS))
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
struct Candidate {
    route: Route,
    /// Ranks it within its class.
    slowness: u64,
    /// Of the peer's entry, among its transport's.
    position: usize,
}

/// The domain that has the same place among `theirs` as `own` has among `ours`, if there are several.
fn counterpart(own: u8, ours: impl Iterator<Item = u8>, theirs: impl Iterator<Item = u8>) -> Option<u8> {
    let (ours, theirs) = (BTreeSet::from_iter(ours), BTreeSet::from_iter(theirs));
    theirs.iter().nth(ours.range(..own).count()).copied().filter(|_| theirs.len() > 1)
}

/// Parts ranked candidates into the routes to race and the spare ones. Every class has some in the race.
fn divide(ifaces: &Ifaces, candidates: &[Candidate]) -> (Vec<Route>, Vec<Route>) {
    let classes = Vec::from_iter(candidates.chunk_by(|one, other| one.route.is_like(&other.route)));
    let mut kept = Vec::from_iter(classes.iter().copied().map(spread));
    while kept.iter().map(Vec::len).sum::<usize>() > MOST_RACED {
        kept.iter_mut().max_by_key(|class| class.len()).and_then(Vec::pop);
    }
    let (mut raced, mut spare) = (Vec::new(), Vec::new());
    for (class, kept) in classes.into_iter().zip(kept) {
        let is_of_use = raced.is_empty() || ifaces.info(class[0].route.iface).has(Features::CHECKED_RMA);
        let others = (0..class.len()).filter(|position| is_of_use && !kept.contains(position));
        spare.extend(others.take(MOST_SPARE).map(|position| class[position].route.clone()));
        raced.extend(kept.into_iter().map(|position| class[position].route.clone()));
    }
    (raced, spare)
}

/// The positions of the first few of equally good routes. Those that share no interface with an earlier one are the last to
/// be left out. The first two between counterparts never are, nor is that between the most useful devices, since a bridge
/// that leads nowhere may claim to be faster.
fn spread(candidates: &[Candidate]) -> Vec<usize> {
    let (mut kept, all) = (Vec::<usize>::new(), 0..candidates.len());
    for (position, it) in candidates.iter().enumerate() {
        let is_apart = |&other: &usize| candidates[other].route.is_apart_from(&it.route);
        if kept.len() < RACED_OF_A_CLASS && kept.iter().all(is_apart) {
            kept.push(position);
        }
    }
    let others = all.clone().filter(|position| !kept.contains(position));
    let others = Vec::from_iter(others.take(RACED_OF_A_CLASS - kept.len()));
    kept.extend(others);
    kept.extend(all.clone().filter(|&position| candidates[position].route.joins_counterparts).take(2));
    kept.extend(
        all.min_by_key(|&position| (candidates[position].route.iface, candidates[position].position)),
    );
    kept.sort_unstable();
    kept.dedup();
    kept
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
