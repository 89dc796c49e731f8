//! Which endpoint a new lane, or a new connect, belongs to.
//!
//! Both ends of a pair know it by the same number. A connect claims the oldest endpoint that the peer has made and
//! nobody here holds, and otherwise takes a number above all that the two workers have used. Pairs that heal are
//! numbered apart from those that do not.

use std::collections::{BTreeMap, BTreeSet};

use ucs::{Error, Result, Status};
use uct::{Distance, Ep, EpId, Iface};

use super::numbering::{Numbering, Series};
use super::rails::Alternatives;
use super::route::{Route, Routes};
use super::{ACCEPTED, HEALING, UNNUMBERED, Wiring, healing, merge, random_number};
use crate::engine::EndpointId;
use crate::engine::endpoint::{Endpoint, Holder};
use crate::engine::ledger::Ledger;
use crate::engine::port::{Lane, Port, Reason};
use crate::wire::address::{Address, Entry};
use crate::wire::greeting::{Greeting, Identity};

pub(crate) struct Pairing {
    pub me: Identity,
    /// Why each transport with no port has none.
    missing: Vec<Reason>,
    /// By the peer's id and the pair's number.
    pairs: BTreeMap<(u64, u64), EndpointId>,
    /// The keys of those that the peer has made, until a connect has looked at them.
    unclaimed: BTreeSet<(u64, u64)>,
    numbering: Numbering,
    /// Endpoints through this worker's own devices, by domain.
    own_devices: Vec<(u8, EndpointId)>,
}

fn entry(port: &Port) -> Entry {
    Entry {
        transport: port.traits.caps.transport as u8,
        domain: port.traits.domain,
        address: port.iface.address().into(),
    }
}

/// The routes to `peer`.
pub(super) fn routes(ledger: &Ledger, ports: &[Port], peer: &Address) -> Routes {
    let context = &ledger.context.0;
    let endpoints = context.expected_endpoints.max(ledger.endpoints.len() + 1);
    Routes::new(ports, peer, endpoints > context.config.rc_max_endpoints)
}

/// What an endpoint with this `number` can use besides the best of `routes`.
pub(super) fn alternatives(ledger: &Ledger, routes: &Routes, number: u64) -> Option<Box<Alternatives>> {
    Alternatives::new(routes, ledger.context.config().max_rails.into(), number & HEALING != 0)
}

/// The series that a pair is counted in, unless its number is random or is the last.
fn series_of((worker, number): (u64, u64)) -> Option<Series> {
    (number & UNNUMBERED == 0 && !(number + 1).is_multiple_of(HEALING)).then_some((worker, number & HEALING))
}

/// Gives an endpoint its pair's number.
pub(super) fn set_number(endpoint: &mut Endpoint, number: u64) {
    endpoint.wiring.number = number;
    endpoint.healing = (number & HEALING != 0).then(Box::default);
}

impl Pairing {
    pub fn new(me: Identity, missing: Vec<Reason>) -> Self {
        let (pairs, unclaimed, numbering, own_devices) = Default::default();
        Self { me, missing, pairs, unclaimed, numbering, own_devices }
    }

    pub fn address(&self, ports: &[Port], network_only: bool) -> Address {
        let shown = ports.iter().filter(|port| !(network_only && port.traits.caps.transport.is_local()));
        Address { identity: self.me.clone(), entries: shown.map(entry).collect() }
    }

    pub fn connect(
        &mut self,
        ledger: &mut Ledger,
        ports: &mut [Port],
        peer: &Address,
        heal: bool,
    ) -> Result<EndpointId> {
        let (worker, routes) = (peer.identity.worker, routes(ledger, ports, peer));
        let series = if heal && !routes.are_local(ports) { HEALING } else { 0 };
        let alternatives = alternatives(ledger, &routes, series);
        let theirs = self.unclaimed.extract_if((worker, series)..(worker, series + HEALING), |_| true);
        let is_free = |endpoint: &Endpoint| endpoint.holder == Holder::Nobody && endpoint.error.is_none();
        let free = theirs.map(|key| self.pairs[&key]).find(|&id| is_free(&ledger.endpoints[id]));
        let id = match free {
            Some(id) => id,
            None => {
                let number = self.numbering.next((worker, series));
                self.make(ledger, ports, &peer.identity, Holder::User, number, routes)?
            }
        };
        let endpoint = &mut ledger.endpoints[id];
        (endpoint.holder, endpoint.wiring.alternatives) = (Holder::User, alternatives);
        Ok(id)
    }

    /// An endpoint to this worker through its device in `domain`.
    pub fn own_device(
        &mut self,
        ledger: &mut Ledger,
        ports: &mut [Port],
        domain: u8,
    ) -> Result<EndpointId, Status> {
        self.own_devices.retain(|&(_, id)| ledger.endpoints.open(id).is_ok());
        if let Some(&(_, id)) = self.own_devices.iter().find(|(its, _)| *its == domain) {
            return Ok(id);
        }
        let capable = |port: &Port| port.traits.domain == domain && port.traits.has(uct::Features::ATOMIC);
        let port = ports.iter().position(capable).ok_or(Status::Unsupported)?;
        let routes =
            Routes::only(Route { port: port as u8, entry: entry(&ports[port]), distance: Distance::Host });
        let (me, number) = (self.me.clone(), random_number(false));
        let id =
            self.make(ledger, ports, &me, Holder::Engine, number, routes).map_err(|error| error.status())?;
        self.own_devices.push((domain, id));
        Ok(id)
    }

    /// Makes an endpoint with a lane on the best of `routes`.
    pub(super) fn make(
        &mut self,
        ledger: &mut Ledger,
        ports: &mut [Port],
        peer: &Identity,
        holder: Holder,
        number: u64,
        routes: Routes,
    ) -> Result<EndpointId> {
        let id = self.add(ledger, peer.clone(), holder, number);
        let dialed = self.dial(ledger, ports, id, Box::new(routes));
        dialed.inspect_err(|_| _ = ledger.endpoints.remove(id))?;
        self.register(ledger, id);
        Ok(id)
    }

    /// Makes an endpoint with no lane yet, which the peer's lanes do not find until it is registered.
    pub(super) fn add(&self, ledger: &mut Ledger, peer: Identity, holder: Holder, number: u64) -> EndpointId {
        let mut endpoint = Endpoint::new(peer, self.me.budget as usize, holder, Wiring::new());
        set_number(&mut endpoint, number);
        ledger.endpoints.insert(endpoint)
    }

    /// Lets the peer's lanes find an endpoint by its number, unless an older one has that.
    pub(super) fn register(&mut self, ledger: &Ledger, id: EndpointId) {
        let endpoint = &ledger.endpoints[id];
        let key = (endpoint.peer.worker, endpoint.wiring.number);
        if *self.pairs.entry(key).or_insert(id) == id
            && let Some(series) = series_of(key)
        {
            self.numbering.add(series, key.1);
            if endpoint.holder != Holder::Nobody {
                self.numbering.own(series, key.1);
            } else if !self.numbering.has_passed(series, key.1) {
                self.unclaimed.insert(key);
            }
        }
    }

    /// Notes a forced close, so that the peer's own lane for that pair reaches no region if it has yet to come.
    pub(super) fn note_abort(&mut self, endpoint: &Endpoint) {
        let key = (endpoint.peer.worker, endpoint.wiring.number);
        if let Some(series) = series_of(key).filter(|_| endpoint.wiring.accepted.is_none()) {
            self.numbering.abort(series, key.1);
        }
    }

    /// Keeps new lanes and connects away from an endpoint.
    pub fn forget(&mut self, ledger: &Ledger, id: EndpointId) {
        let endpoint = &ledger.endpoints[id];
        let key = (endpoint.peer.worker, endpoint.wiring.number);
        if self.pairs.get(&key) == Some(&id) {
            self.pairs.remove(&key);
            self.unclaimed.remove(&key);
            if let Some(series) = series_of(key) {
                self.numbering.remove(series, ledger.endpoints.peak());
            }
        }
    }

    /// Gives an endpoint a lane on the best of `routes`.
    pub(super) fn dial(
        &self,
        ledger: &mut Ledger,
        ports: &mut [Port],
        id: EndpointId,
        mut routes: Box<Routes>,
    ) -> Result<()> {
        let endpoint = &mut ledger.endpoints[id];
        let Some(lane) = routes.dial(ports, &self.me, endpoint.wiring.number) else {
            return Err(routes.unreachable(&endpoint.peer, &self.missing));
        };
        ports[usize::from(lane.port)].owners.insert(id, lane);
        endpoint.wiring.dialed = Some(lane);
        // Within a host, a connect that fails does so at once.
        endpoint.wiring.routes = Some(routes).filter(|routes| !lane.nearby && !routes.is_empty());
        send_on(ledger, ports, id, lane);
        Ok(())
    }

    /// Tries the next route after the dialed lane has ended without ever connecting.
    pub(super) fn redial(
        &self,
        ledger: &mut Ledger,
        ports: &mut [Port],
        id: EndpointId,
        lane: Lane,
        error: Error,
    ) -> Result<()> {
        let endpoint = &mut ledger.endpoints[id];
        if let Some(accepted) = endpoint.wiring.accepted {
            // The peer has found a way here, and it works in both directions.
            endpoint.wiring.moving = merge::Move::No;
            send_on(ledger, ports, id, accepted);
            return Ok(());
        }
        if lane.nearby {
            return Err(error.context(format!("cannot reach {}", endpoint.peer)));
        }
        let mut routes = endpoint.wiring.routes.take().unwrap_or_default();
        routes.failed(lane.traits(ports).caps.transport, &error);
        self.dial(ledger, ports, id, routes)
    }

    /// Finds or makes the endpoint of a lane that a peer has opened, and returns it.
    pub fn accept(
        &mut self,
        ledger: &mut Ledger,
        ports: &mut [Port],
        port: u8,
        ep: EpId,
        greeting: Option<Greeting>,
    ) -> Option<EndpointId> {
        let lane = Lane::new(ports, port, greeting.as_ref().map_or(0, |greeting| greeting.domain), ep);
        let id = greeting.and_then(|greeting| self.adopt(ledger, ports, lane, greeting));
        match id {
            Some(id) => ports[usize::from(port)].owners.insert(id, lane),
            None => lane.open(ports).close(),
        }
        id
    }

    fn adopt(
        &mut self,
        ledger: &mut Ledger,
        ports: &mut [Port],
        lane: Lane,
        greeting: Greeting,
    ) -> Option<EndpointId> {
        let Greeting { from, number, epoch, .. } = greeting;
        let worker = from.worker;
        let expects_it =
            |it: &Endpoint| it.error.is_none() && (it.wiring.accepted.is_none() || it.healing.is_some());
        let id = match self.pairs.get(&(worker, number)) {
            Some(&id) if expects_it(&ledger.endpoints[id]) => id,
            // What the pair had received is forgotten, or its server has closed it, so it cannot go on.
            _ if epoch > 0 || number & (UNNUMBERED | ACCEPTED) == UNNUMBERED | ACCEPTED => {
                if number & HEALING != 0 {
                    healing::say_gone(lane, ports);
                }
                return None;
            }
            _ => {
                let id = self.add(ledger, from, Holder::Nobody, number);
                self.register(ledger, id);
                ledger.endpoints[id].wiring.is_revoked = series_of((worker, number))
                    .is_some_and(|series| self.numbering.was_aborted(series, number));
                id
            }
        };
        let endpoint = &mut ledger.endpoints[id];
        if endpoint.healing.is_none() {
            endpoint.wiring.accepted = Some(lane);
        } else if !healing::admit(endpoint, ports, lane, epoch) {
            return None;
        }
        if endpoint.wiring.is_revoked {
            crate::rma::revoke::shut_out(endpoint, ports);
        }
        match endpoint.lane {
            None => send_on(ledger, ports, id, lane),
            Some(own)
                if own.shares_domains(lane)
                    && !own.nearby
                    && endpoint.healing.is_none()
                    && self.me.worker > worker =>
            {
                endpoint.wiring.moving = merge::Move::Wanted;
            }
            Some(_) => {}
        }
        ledger.endpoints.wake(id);
        Some(id)
    }
}

fn send_on(ledger: &mut Ledger, ports: &mut [Port], id: EndpointId, lane: Lane) {
    let endpoint = &mut ledger.endpoints[id];
    let former = endpoint.lane.replace(lane);
    endpoint.permit = None;
    if former.is_some_and(|former| !former.shares_domains(lane)) {
        crate::engine::work::reroute(ledger, id);
    }
    ledger.endpoints.wake(id);
    if ledger.context.config().proto_info.fixed() == Some(true) {
        // In one write, so that the tables of several processes do not mix.
        let table = format!("{}\n", crate::engine::report::endpoint_info(&ledger.endpoints, id, ports));
        _ = std::io::Write::write_all(&mut std::io::stderr(), table.as_bytes());
    }
}
