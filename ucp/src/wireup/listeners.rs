//! Endpoints that meet through a listener.
//!
//! Its connection only swaps worker addresses and a random number for the pair. The client then makes an ordinary lane,
//! on the best transport, and the server disconnects when that arrives. A side that keeps to the connection's network
//! neither uses its other devices nor shows them to the peer.

use std::net::SocketAddr;
use std::time::Duration;

use ucs::{Error, Result, Status};
use uct::cm::{self, Cm, CmEvent, ConnId, ListenerId};

use super::route::Network;
use super::{ACCEPTED, UNNUMBERED, Wireup, random_number};
use crate::core::{ConnectionRequest, Credit, Endpoint, EndpointId, Holder, Notice};
use crate::wire::Field;
use crate::wire::address::Address;
use crate::wire::greeting::Identity;

/// How long a lane may take to show up after its client has disconnected, as one does that sends and exits.
const LANE_GRACE: Duration = Duration::from_millis(500);

fn parse_numbered_address(mut bytes: &[u8]) -> Result<(u64, Address)> {
    let number = u64::take(&mut bytes).unwrap_or(0);
    Ok((number, Address::parse(bytes)?))
}

/// The state of an endpoint that goes through a listener.
#[derive(Default)]
struct Listened {
    /// The connection that it waits on.
    conn: Option<ConnId>,
    sockets: Option<(SocketAddr, SocketAddr)>,
}

/// Our socket address and the peer's, if `endpoint` goes through a listener.
pub(crate) fn sockets(endpoint: &Endpoint) -> Option<(SocketAddr, SocketAddr)> {
    endpoint.states.get::<Listened>()?.sockets
}

impl Wireup<'_> {
    fn cm(&mut self) -> &mut Cm {
        self.connections.cm.as_mut().expect("a listener or a client has made it")
    }

    /// The devices for an endpoint whose connection has the address at this end that `local` gives.
    fn network(&self, local: impl FnOnce() -> Option<SocketAddr>) -> Network {
        let keeps_to_one = !self.core.context().config().listener_uses_all_devices;
        keeps_to_one.then(local).flatten().map_or_else(Network::default, |local| Network::at(local.ip()))
    }

    /// This worker's address on `network`, after a number.
    fn numbered_address(&self, number: u64, network: &Network) -> Vec<u8> {
        let address = self.connections.address_of(self.ifaces, |info| network.has(&info.caps));
        [&number.to_le_bytes()[..], &address.to_bytes()].concat()
    }

    /// Makes an endpoint of the user's that waits on `conn`.
    fn add_waiting(&mut self, peer: Identity, conn: ConnId) -> EndpointId {
        let (id, sockets) = (self.add(peer, Holder::User), self.cm().addresses(conn));
        self.wiring(id).number = UNNUMBERED;
        *self.core.endpoints[id].states.entry() = Listened { conn: Some(conn), sockets };
        self.connections.waiting.insert(conn, id);
        id
    }

    /// Ends the connection that an endpoint came by, if it is still there.
    pub(super) fn disconnect(&mut self, id: EndpointId) {
        let conn = self.core.endpoints[id].states.get_mut::<Listened>().and_then(|it| it.conn.take());
        if let Some(conn) = conn.filter(|conn| self.connections.waiting.remove(conn).is_some()) {
            self.cm().disconnect(conn);
        }
    }

    pub fn connect_socket(
        &mut self,
        server: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
        heals: bool,
    ) -> Result<EndpointId> {
        let network = self
            .network(|| from.filter(|from| !from.ip().is_unspecified()).or_else(|| cm::source_for(server)));
        let request = [vec![heals.into()], self.numbered_address(client_id, &network)].concat();
        let conn = self.cm().connect(server, from, &request)?;
        Ok(self.add_waiting(Identity { host: server.to_string().into(), ..Identity::default() }, conn))
    }

    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        let conn = self.cm().adopt(request.conn)?;
        let sockets = self.cm().addresses(conn);
        let network = self.network(|| Some(sockets?.0));
        let routes = self.routes_to(&request.client, &network);
        let number = random_number(request.heals && !routes.are_local(self.ifaces)) | ACCEPTED;
        let reply = self.numbered_address(number, &network);
        self.cm().accept(conn, &reply)?;
        let id = self.add_waiting(request.client.identity, conn);
        self.register(id, number);
        self.wiring(id).routes = Some(routes.into());
        Ok(id)
    }

    /// Acts on what has happened to listeners and their connections, and returns how much that was.
    pub fn poll_listeners(&mut self) -> usize {
        let mut events = 0;
        while let Some(event) = self.cm().poll() {
            events += 1;
            match event {
                CmEvent::Request { listener, conn, request } => _ = self.requested(listener, conn, &request),
                CmEvent::Accepted { conn, reply } => {
                    if let Some(&id) = self.connections.waiting.get(&conn)
                        && let Err(error) = self.answered(id, conn, &reply)
                    {
                        self.abort(id, error);
                    }
                }
                CmEvent::Ended { conn, error } => match self.connections.waiting.remove(&conn) {
                    Some(id) if self.wiring(id).number == UNNUMBERED => self.abort(id, error),
                    Some(id) if self.core.endpoints[id].lanes.is_empty() => {
                        self.set_timer(self.ifaces.now() + LANE_GRACE, id);
                    }
                    _ => {}
                },
            }
        }
        events
    }

    /// Gives up on a client whose lane has not come.
    pub(super) fn client_has_left(&mut self, id: EndpointId) {
        let message = format!("{} disconnected before it had made a lane", self.core.endpoints[id].peer);
        self.abort(id, Error::new(Status::ConnectionReset, message));
    }

    /// Tells the user of a client, unless its request is not sound. It is then rejected.
    fn requested(&mut self, listener: ListenerId, conn: ConnId, mut request: &[u8]) -> Option<()> {
        let (addresses, conn) = (self.cm().addresses(conn), self.cm().detach(conn)?);
        let heals = bool::take(&mut request)?;
        let ((client_id, client), (_, client_address)) = (parse_numbered_address(request).ok()?, addresses?);
        let request = ConnectionRequest { listener, client_address, client_id, client, heals, conn };
        self.core.notify(Notice::ConnectionRequest(Box::new(request)));
        Some(())
    }

    /// Gives a client's endpoint its peer and its lane.
    fn answered(&mut self, id: EndpointId, conn: ConnId, reply: &[u8]) -> Result<()> {
        let (number, server) = parse_numbered_address(reply)?;
        let sockets = self.cm().addresses(conn);
        let routes = self.routes_to(&server, &self.network(|| Some(sockets?.0)));
        let endpoint = &mut self.core.endpoints[id];
        endpoint.credit = Credit::new(server.identity.budget as usize, self.connections.me.budget as usize);
        endpoint.peer = server.identity.into();
        self.register(id, number | UNNUMBERED | ACCEPTED);
        self.wiring(id).routes = Some(routes.into());
        let known = &mut self.core.endpoints[id].states.entry::<Listened>().sockets;
        *known = sockets.or(*known);
        self.try_next_route(id)
    }
}
