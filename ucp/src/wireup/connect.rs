//! Making endpoints by address, and opening lanes.
//!
//! An endpoint that is made by address has no lane until it is used, or is to notice its peer's death.

use std::sync::Arc;

use ucs::{Result, Status};
use uct::{Distance, EpId, Features, Iface};

use super::route::{Class, Network, Route, Routes};
use super::{Connections, HEALING, Wireup, random_number};
use crate::core::{EndpointId, Flags, Holder, IfaceInfo, Ifaces, LaneId, Role};
use crate::wire::address::{Address, Entry};
use crate::wire::greeting::{Greeting, Purpose};

fn entry(transport: &impl Iface, info: &IfaceInfo) -> Entry {
    Entry { transport: info.caps.transport as u8, domain: info.domain, address: transport.address().into() }
}

impl Connections {
    pub fn address(&self, ifaces: &Ifaces, network_only: bool) -> Address {
        self.address_of(ifaces, |info| !(network_only && info.is_local()))
    }

    pub(super) fn address_of(&self, ifaces: &Ifaces, is_shown: impl Fn(&IfaceInfo) -> bool) -> Address {
        let shown = ifaces.iter().filter(|(.., info)| is_shown(info));
        Address {
            identity: self.me.clone(),
            entries: shown.map(|(_, transport, info)| entry(transport, info)).collect(),
        }
    }
}

impl Wireup<'_> {
    pub(super) fn routes_to(&self, peer: &Address, network: &Network) -> Routes {
        let to_gpu =
            self.ifaces.cards.as_ref().map(|it| it.distances_to_gpu(self.core.context(), &self.ifaces.infos));
        let context = &self.core.context().0;
        let endpoints = context.expected_endpoints.max(self.core.endpoints.len() + 1);
        Routes::new(
            self.ifaces,
            peer,
            endpoints > context.config.rc_max_endpoints,
            network,
            &to_gpu.unwrap_or_default(),
        )
    }

    /// The user's next endpoint to `peer`.
    pub fn connect(&mut self, peer: Address, heals: bool) -> Result<EndpointId> {
        let routes = self.routes_to(&peer, &Network::default());
        let is_local = routes.are_local(self.ifaces);
        let series = (peer.identity.worker, if heals && !is_local { HEALING } else { 0 });
        if let Some(id) = self.connections.pairing.claim(series, &self.core.endpoints) {
            self.core.endpoints[id].holder = Holder::User;
            self.wiring(id).routes = Some(routes.into());
            self.drop_needless_routes(id);
            return Ok(id);
        } else if routes.ranked.is_empty() {
            return Err(routes.unreachable(self.ifaces, &peer.identity, &[]));
        }
        let sibling = self.connections.pairing.latest(peer.identity.worker);
        let known = sibling.and_then(|id| self.wiring(id).routes.clone()).filter(|known| **known == routes);
        let id = self.add(peer.identity, Holder::User);
        self.register(id, self.connections.pairing.numbering.next(series));
        self.wiring(id).routes = Some(known.unwrap_or_else(|| routes.into()));
        self.core.endpoints[id].flags |=
            Flags::UNUSED | if is_local { Flags::NEARBY } else { Flags::empty() };
        Ok(id)
    }

    /// An endpoint to this worker through its device in `domain`.
    pub fn own_device(&mut self, domain: u8) -> Result<EndpointId, Status> {
        self.connections.own_devices.retain(|&(_, id)| self.core.endpoints.open(id).is_ok());
        if let Some(&(_, id)) = self.connections.own_devices.iter().find(|(its, _)| *its == domain) {
            return Ok(id);
        }
        let capable =
            self.ifaces.iter().find(|(.., info)| info.domain == domain && info.has(Features::ATOMIC));
        let (iface, transport, info) = capable.ok_or(Status::Unsupported)?;
        let class = Class { rank: 0, distance: Distance::Host };
        let routes = Routes::only(Route {
            iface,
            entry: Arc::new(entry(transport, info)),
            class,
            number: 0,
            joins_counterparts: false,
        });
        let id = self.add(self.connections.me.clone(), Holder::Engine);
        self.register(id, random_number(false));
        self.wiring(id).routes = Some(routes.into());
        if let Err(error) = self.try_next_route(id) {
            self.abort(id, error);
            return Err(Status::Unreachable);
        }
        self.connections.own_devices.push((domain, id));
        Ok(id)
    }

    pub fn connect_if_unused(&mut self, id: EndpointId) {
        if self.core.endpoints.open(id).is_ok_and(|endpoint| endpoint.flags.take(Flags::UNUSED))
            && let Err(error) = self.try_next_route(id)
        {
            self.abort(id, error);
        }
    }

    pub(super) fn open_lane(
        &mut self,
        id: EndpointId,
        route: &Route,
        purpose: Purpose,
        epoch: u32,
    ) -> Result<LaneId> {
        let (mut from, number) = (self.connections.me.clone(), self.wiring(id).number);
        from.worker = self.connections.known_to(self.core.endpoints[id].peer.worker);
        let domain = self.ifaces.info(route.iface).domain;
        let role = match purpose {
            Purpose::Messages | Purpose::Tentative | Purpose::Optional => Role::Current,
            Purpose::Rail => Role::Rail,
            Purpose::OnDemand => Role::OnDemand,
        };
        let lowest = self.connections.pairing.lowest((self.core.endpoints[id].peer.worker, number));
        let greeting = Greeting { from, number, lowest, epoch, domain, purpose }.to_bytes();
        let ep =
            self.ifaces.open[usize::from(route.iface)].transport.connect(&route.entry.address, &greeting)?;
        Ok(self.add_lane(id, (route.iface, ep), route.entry.domain, true, role))
    }

    pub(super) fn add_lane(
        &mut self,
        id: EndpointId,
        (iface, ep): (u8, EpId),
        peer_domain: u8,
        is_ours: bool,
        role: Role,
    ) -> LaneId {
        let endpoint = &mut self.core.endpoints[id];
        let lane = endpoint.lanes.add((iface, ep), peer_domain, is_ours, role);
        if endpoint.is(Flags::HEALS) {
            endpoint.lanes[0].replay.get_or_insert_default();
        }
        self.ifaces.open[usize::from(iface)].owners.insert(ep, id, lane);
        self.core.endpoints.wake(id);
        lane
    }

    /// Makes `lane` the first that an endpoint has sent on.
    pub(super) fn send_on(&mut self, id: EndpointId, lane: LaneId) {
        let endpoint = &mut self.core.endpoints[id];
        endpoint.move_messages_to(lane);
        endpoint.flags -= Flags::UNUSED;
        endpoint.flags.set(Flags::NEARBY, self.ifaces.info(endpoint.lanes[0].iface).is_local());
        self.core.endpoints.wake(id);
    }

    /// Marks an endpoint that is not ready as such, if its message lane can no longer turn out to lead nowhere, and says
    /// whether it has.
    pub fn becomes_ready(&mut self, id: EndpointId) -> bool {
        let is_ready = self.core.endpoints[id].error.is_none() && self.has_winner(id);
        if is_ready {
            self.core.endpoints[id].flags |= Flags::READY;
            self.drop_needless_routes(id);
        }
        is_ready
    }

    /// Keeps of the routes of an endpoint that is ready only those that it may make another lane on.
    fn drop_needless_routes(&mut self, id: EndpointId) {
        let allows_rails = self.core.context().config().max_rails > 1;
        let (endpoint, wiring) = (&mut self.core.endpoints[id], &mut self.connections.wirings[id.index()]);
        let Some(routes) = wiring.routes.take_if(|_| endpoint.is(Flags::READY) && !endpoint.is(Flags::HEALS))
        else {
            return;
        };
        let is_first_of_two =
            endpoint.lanes.live().any(|lane| self.ifaces.info(lane.iface).has(Features::DATAGRAMS));
        let on_demand = routes.on_demand(self.ifaces, endpoint).filter(|_| is_first_of_two);
        endpoint.flags.set(Flags::MAY_DEMAND, on_demand.is_some());
        wiring.routes = match (allows_rails && !routes.for_rails().is_empty(), on_demand) {
            (false, on_demand) => on_demand.map(|route| Routes::only(route.clone()).into()),
            (true, _) => Some(routes),
        };
    }
}
