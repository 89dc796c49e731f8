//! Making and closing endpoints and listeners.

use std::net::SocketAddr;

use ucs::sys::poller::Interest;
use ucs::{Error, Result, Status};
use uct::Iface;
use uct::cm::{Cm, ListenerId};

use super::Engine;
use crate::core::{ConnectionRequest, EndpointId, Flags, Posted};
use crate::proto::rma::revoke;
use crate::proto::stream;
use crate::wire::address::Address;
use crate::wireup::CloseMode;

/// How to make an endpoint.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct EndpointOptions {
    heal: Option<bool>,
    no_loopback: bool,
}

impl EndpointOptions {
    /// Whether to rebuild a network lane that breaks, and go on with no message lost, doubled or reordered.
    /// The default is [`Config::heal`](crate::Config::heal). It pairs only with an endpoint that heals too.
    pub fn heal(self, heal: bool) -> Self {
        Self { heal: Some(heal), ..self }
    }

    /// Has an endpoint to its own worker pair with the next or the last such endpoint, rather than be its own peer.
    #[doc(alias = "UCP_EP_PARAMS_FLAGS_NO_LOOPBACK")]
    pub fn no_loopback(self, no_loopback: bool) -> Self {
        Self { no_loopback, ..self }
    }
}

/// Endpoints and listeners.
impl Engine {
    /// An endpoint to the worker with this address, on the best transport that reaches it. It makes its
    /// connection when it is first used or [watched](Self::watch_peer), and never waits for the peer. Bytes after the
    /// address's own end are ignored.
    ///
    /// # Errors
    /// `InvalidAddress` for a damaged address; `Unreachable`, with the reason for each transport.
    pub fn connect(&mut self, address: &[u8]) -> Result<EndpointId> {
        self.connect_with(address, EndpointOptions::default())
    }

    /// As [`connect`](Self::connect), with options.
    pub fn connect_with(&mut self, address: &[u8], options: EndpointOptions) -> Result<EndpointId> {
        let heal = options.heal.unwrap_or(self.context().config().heal);
        let mut peer = Address::parse(address)?;
        if options.no_loopback && peer.identity.worker == self.id() {
            peer.identity.worker = self.connections.twin();
        }
        let endpoint = self.wireup().connect(peer, heal)?;
        // The peer's endpoint may have sent before this one was made.
        stream::list_if_readable(&mut self.core, endpoint);
        Ok(endpoint)
    }

    /// An endpoint to whichever worker accepts at the listener `server`, connecting from `from` if that is given.
    /// It takes operations at once, and fails with `Rejected` or `NotConnected` if none does.
    ///
    /// # Errors
    /// If no socket can be made.
    pub fn connect_socket(
        &mut self,
        server: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<EndpointId> {
        self.connect_socket_with(server, from, client_id, EndpointOptions::default())
    }

    /// As [`connect_socket`](Self::connect_socket), with options, which then hold for both ends.
    pub fn connect_socket_with(
        &mut self,
        server: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
        options: EndpointOptions,
    ) -> Result<EndpointId> {
        let heal = options.heal.unwrap_or(self.context().config().heal);
        self.cm()?;
        self.wireup().connect_socket(server, from, client_id, heal)
    }

    /// Listens at `address`, and returns the listener and the address that it got.
    ///
    /// # Errors
    /// `Busy` if the address is in use; `InvalidAddress` if it is not this host's.
    pub fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        let cm = self.cm()?;
        let listener = cm.listen(address)?;
        Ok((listener, cm.local_addr(listener).unwrap_or(address)))
    }

    /// Stops listening. Requests that have been noticed can still be accepted.
    pub fn unlisten(&mut self, listener: ListenerId) {
        if let Some(cm) = &mut self.connections.cm {
            cm.unlisten(listener);
        }
    }

    /// An endpoint to a client that waits at this engine's listener, or at any other engine's.
    ///
    /// # Errors
    /// If the process is out of descriptors. If the client has gone, the endpoint fails.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        self.cm()?;
        self.wireup().accept(request)
    }

    fn cm(&mut self) -> Result<&mut Cm> {
        let timeout = self.context().config().peer_timeout;
        let slot = &mut self.connections.cm;
        match slot {
            _ if self.is_shut_down => Err(Error::new(Status::NotConnected, "the worker has been shut down")),
            Some(cm) => Ok(cm),
            None => {
                let cm = Cm::new(timeout)?;
                self.sleep.as_ref().map_or(Ok(()), |sleep| sleep.watch(cm.fd()))?;
                self.stand_in_set.as_ref().map_or(Ok(()), |set| set.add(cm.fd(), 0, Interest::READ))?;
                Ok(slot.insert(cm))
            }
        }
    }

    /// Gives an endpoint up, also one that has failed. Its stream receives complete with `Canceled`.
    /// A flushing close can still be followed by a forced one.
    pub fn close(&mut self, endpoint: EndpointId, mode: CloseMode, cookie: u64) -> Result<Posted, Status> {
        self.find_peers_lane(endpoint);
        let posted = self.wireup().close(endpoint, mode, cookie)?;
        Ok(self.finish(posted))
    }

    /// Fails the peer's later one-sided operations through this endpoint with `ConnectionReset`. A flush then waits
    /// for one that it is in the middle of. What an RDMA device does by itself stops only when the endpoint ends.
    pub fn revoke(&mut self, endpoint: EndpointId) {
        if self.find_peers_lane(endpoint) && self.core.endpoints[endpoint].is(Flags::NEARBY) {
            // The peer may yet come to use its end, and will then find this lane before it touches a mapped region.
            self.wireup().connect_if_unused(endpoint);
        }
        revoke::start(&mut self.core, &mut self.ifaces, endpoint);
        self.settle();
    }

    /// Looks for a lane that an endpoint's peer has made, through which that can reach regions whether or not this side has
    /// accepted it. Says whether the peer may still make one and do so.
    fn find_peers_lane(&mut self, id: EndpointId) -> bool {
        let is_unseen =
            |it: &mut Self| it.core.endpoints.open(id).is_ok() && it.wireup().may_be_accessed_unseen(id);
        if is_unseen(self) && self.core.endpoints[id].flags.intersects(Flags::NEARBY | Flags::UNUSED) {
            self.accept_waiting_lanes(id);
        }
        is_unseen(self)
    }

    /// Gives an endpoint that is about to be used a lane. Within a host that is the peer's, if one is waiting.
    pub(super) fn connect_if_unused(&mut self, id: EndpointId) {
        if self.core.endpoints.open(id).is_ok_and(|endpoint| endpoint.is(Flags::UNUSED | Flags::NEARBY)) {
            self.accept_waiting_lanes(id);
        }
        self.wireup().connect_if_unused(id);
    }

    /// Polls the interface that an endpoint sends on, or would.
    fn accept_waiting_lanes(&mut self, id: EndpointId) {
        if let Some(iface) = self.connections.iface_of(id, &self.core.endpoints[id]).map(usize::from) {
            self.ifaces.open[iface].transport.look_for_connections();
            // The first may only finish a round that was left off.
            (0..2).for_each(|_| self.poll_within_post(iface));
        }
    }

    /// Asks for an endpoint to fail when its peer dies, though it is not used: it connects at once. On UD, which cannot
    /// tell a dead peer from a stopped one, it also fails when the peer has been silent for the timeout.
    #[doc(alias = "UCP_ERR_HANDLING_MODE_PEER")]
    pub fn watch_peer(&mut self, endpoint: EndpointId) {
        if let Ok(watched) = self.core.endpoints.open(endpoint) {
            watched.flags |= Flags::WATCHED;
            self.wireup().connect_if_unused(endpoint);
            self.settle();
        }
    }

    /// Drops an endpoint's connections as a fault would, to try out what a program does then. It heals, or fails.
    pub fn break_lanes(&mut self, endpoint: EndpointId) {
        self.wireup().break_lanes(endpoint);
        self.settle();
    }

    /// Why an endpoint has failed, if it has.
    pub fn endpoint_error(&self, endpoint: EndpointId) -> Option<&Error> {
        self.core.endpoints.get(endpoint)?.error.as_ref()
    }

    /// Whether an endpoint has gone, or has failed with all its requests over.
    pub(crate) fn has_ended(&self, endpoint: EndpointId) -> bool {
        self.core.endpoints.get(endpoint).is_none_or(|it| it.is(Flags::ENDED))
    }

    /// Whether `endpoint` still names one.
    pub(crate) fn has_endpoint(&self, endpoint: EndpointId) -> bool {
        self.core.endpoints.get(endpoint).is_some()
    }
}
