//! Which endpoint a new lane, or a new connect, belongs to.
//!
//! Both ends of a pair know it by the same number. A connect claims the oldest endpoint that the peer has made and
//! nobody here holds, and otherwise takes a number above all that the two workers have used.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use ucs::{Error, Result, Status};
use uct::{Ep, EpId, Iface, Transport};

use super::route::Routes;
use super::{UNNUMBERED, Wiring, merge};
use crate::context::random_id;
use crate::engine::EndpointId;
use crate::engine::endpoint::{Endpoint, Holder};
use crate::engine::ledger::Ledger;
use crate::engine::port::{Lane, Port};
use crate::wire::address::{Address, Entry};
use crate::wire::greeting::{Greeting, Identity};

pub(crate) struct Pairing {
    pub me: Identity,
    /// Why each transport with no port has none.
    missing: Vec<(Transport, String)>,
    /// By the peer's id and the pair's number.
    pairs: BTreeMap<(u64, u64), EndpointId>,
    /// By the peer's id.
    next_numbers: HashMap<u64, u64>,
    /// Endpoints through this worker's own devices, by domain.
    own_devices: Vec<(u8, EndpointId)>,
}

impl Pairing {
    pub fn new(me: Identity, missing: Vec<(Transport, String)>) -> Self {
        Self { me, missing, pairs: BTreeMap::new(), next_numbers: HashMap::new(), own_devices: Vec::new() }
    }

    pub fn address(&self, ports: &[Port], network_only: bool) -> Address {
        let shown = ports.iter().filter(|port| !(network_only && port.traits.caps.transport.is_local()));
        let entry = |port: &Port| Entry {
            transport: port.traits.caps.transport as u8,
            domain: port.traits.domain,
            address: port.iface.address().into(),
        };
        Address { identity: self.me.clone(), entries: shown.map(entry).collect() }
    }

    pub fn connect(&mut self, ledger: &mut Ledger, ports: &mut [Port], peer: &Address) -> Result<EndpointId> {
        let worker = peer.identity.worker;
        let mut theirs = self.pairs.range((worker, 0)..(worker, UNNUMBERED)).map(|(_, &id)| id);
        if let Some(id) = theirs
            .find(|&id| ledger.endpoints[id].holder == Holder::Nobody && ledger.endpoints[id].error.is_none())
        {
            ledger.endpoints[id].holder = Holder::User;
            return Ok(id);
        }
        let number = self.next_numbers.get(&worker).copied().unwrap_or(0);
        let id = self.add(ledger, peer.identity.clone(), Holder::User, number);
        match self.dial(ledger, ports, id, peer, |_| true) {
            Ok(()) => self.count(worker, number),
            Err(error) => {
                self.forget(ledger, id);
                ledger.endpoints.remove(id);
                return Err(error);
            }
        }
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
        let mut address = self.address(ports, true);
        address.entries.retain(|entry| entry.domain == domain);
        let id = self.add(ledger, self.me.clone(), Holder::Nobody, random_id() | UNNUMBERED);
        let capable = |port: &Port| port.traits.domain == domain && port.traits.has(uct::Features::ATOMIC);
        if let Err(error) = self.dial(ledger, ports, id, &address, capable) {
            self.forget(ledger, id);
            ledger.endpoints.remove(id);
            return Err(error.status());
        }
        self.own_devices.push((domain, id));
        Ok(id)
    }

    /// Makes an endpoint with no lane yet.
    pub(super) fn add(
        &mut self,
        ledger: &mut Ledger,
        peer: Identity,
        holder: Holder,
        number: u64,
    ) -> EndpointId {
        let worker = peer.worker;
        let id = ledger.endpoints.insert(Endpoint::new(peer, holder, Wiring::new(number)));
        self.pairs.entry((worker, number)).or_insert(id);
        id
    }

    /// Keeps new lanes and connects away from an endpoint.
    pub(super) fn forget(&mut self, ledger: &Ledger, id: EndpointId) {
        let endpoint = &ledger.endpoints[id];
        let key = (endpoint.peer.worker, endpoint.wiring.number);
        if self.pairs.get(&key) == Some(&id) {
            self.pairs.remove(&key);
        }
    }

    fn count(&mut self, worker: u64, number: u64) {
        if number < UNNUMBERED - 1 {
            let next = self.next_numbers.entry(worker).or_default();
            *next = (*next).max(number + 1);
        }
    }

    /// Gives an endpoint a lane on the best route to `peer` through a `usable` port.
    pub(super) fn dial(
        &self,
        ledger: &mut Ledger,
        ports: &mut [Port],
        id: EndpointId,
        peer: &Address,
        usable: impl Fn(&Port) -> bool,
    ) -> Result<()> {
        let context = &ledger.context.0;
        let many = context.expected_endpoints.max(ledger.endpoints.len()) > context.config.rc_max_endpoints;
        self.dial_next(ledger, ports, id, Box::new(Routes::new(ports, peer, many, usable)))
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
        let mut routes = endpoint
            .wiring
            .routes
            .take()
            .ok_or_else(|| error.clone().context(format!("cannot reach {}", endpoint.peer)))?;
        routes.failed(lane.traits(ports).caps.transport, &error);
        self.dial_next(ledger, ports, id, routes)
    }

    fn dial_next(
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
        endpoint.wiring.routes = Some(routes).filter(|_| !lane.traits(ports).caps.transport.is_local());
        send_on(ledger, ports, id, lane);
        Ok(())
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
        let Some(Greeting { from, number, domain, .. }) = greeting else {
            ports[usize::from(port)].iface.ep(ep).close();
            return None;
        };
        let (lane, worker) = (Lane { port, peer_domain: domain, ep }, from.worker);
        let expects_it = |endpoint: &Endpoint| endpoint.wiring.accepted.is_none() && endpoint.error.is_none();
        let id = match self.pairs.get(&(worker, number)) {
            Some(&id) if expects_it(&ledger.endpoints[id]) => id,
            _ => self.add(ledger, from, Holder::Nobody, number),
        };
        self.count(worker, number);
        ports[usize::from(port)].owners.insert(id, lane);
        let endpoint = &mut ledger.endpoints[id];
        endpoint.wiring.accepted = Some(lane);
        match endpoint.lane {
            None => send_on(ledger, ports, id, lane),
            Some(own) if own.shares_domains(lane) && !endpoint.nearby && self.me.worker > worker => {
                endpoint.wiring.moving = merge::Move::Wanted;
                ledger.endpoints.wake(id);
            }
            Some(_) => {}
        }
        Some(id)
    }
}

fn send_on(ledger: &mut Ledger, ports: &[Port], id: EndpointId, lane: Lane) {
    let endpoint = &mut ledger.endpoints[id];
    let former = endpoint.lane.replace(lane);
    endpoint.nearby = lane.traits(ports).caps.transport.is_local();
    if former.is_some_and(|former| !former.shares_domains(lane)) {
        crate::engine::work::reroute(ledger, id);
    }
    ledger.endpoints.wake(id);
    if ledger.context.config().proto_info.fixed() == Some(true) {
        eprintln!("{}", crate::engine::report::endpoint_info(&ledger.endpoints[id], ports));
    }
}
