//! Making and closing endpoints and listeners.

use std::net::SocketAddr;

use ucs::{Error, Result, Status};
use uct::Iface;
use uct::cm::{Cm, ListenerId};

use crate::engine::driver::Driver;
use crate::engine::notice::Posted;
use crate::engine::{EndpointId, Engine, report};
use crate::wire::address::Address;
use crate::wireup::calls::{self, ConnectionRequest};
use crate::{EndpointInfo, stream};

/// How to close an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CloseMode {
    /// Completes as a flush does. Sends that wait for their receives go on after that.
    Flush,
    /// Breaks the connection, which the peer sees as a failure. Completes after all of the endpoint's operations,
    /// which fail with `Canceled`.
    Force,
}

/// How to make an endpoint.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct EndpointOptions {
    heal: Option<bool>,
}

impl EndpointOptions {
    /// Whether to rebuild a network lane that breaks, and go on with nothing lost, doubled or reordered.
    /// The default is [`Config::heal`](crate::Config::heal). It pairs only with an endpoint that heals too.
    pub fn heal(self, heal: bool) -> Self {
        Self { heal: Some(heal) }
    }
}

/// Endpoints and listeners.
impl Engine {
    /// An endpoint to the worker with this address, on the best transport that reaches it. It never waits for the
    /// peer. Bytes after the address's own end are ignored.
    ///
    /// # Errors
    /// `InvalidAddress` for a damaged address; `Unreachable`, with the reason for each transport.
    pub fn connect(&mut self, address: &[u8]) -> Result<EndpointId> {
        self.connect_with(address, EndpointOptions::default())
    }

    /// As [`connect`](Self::connect), with options.
    pub fn connect_with(&mut self, address: &[u8], options: EndpointOptions) -> Result<EndpointId> {
        let heal = options.heal.unwrap_or(self.context().config().heal);
        let Driver { ledger, ports, pairing, .. } = &mut self.driver;
        let endpoint = pairing.connect(ledger, ports, &Address::parse(address)?, heal);
        if let Ok(id) = endpoint {
            // The peer's endpoint may have sent before this one was made.
            stream::list_if_readable(ledger, id);
        }
        self.driver.settle();
        endpoint
    }

    /// An endpoint to whichever worker accepts at the listener `server`, calling from `from` if that is given.
    /// It takes operations at once, and fails with `Rejected` or `NotConnected` if none does.
    ///
    /// # Errors
    /// If no socket can be made.
    pub fn call(
        &mut self,
        server: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<EndpointId> {
        self.call_with(server, from, client_id, EndpointOptions::default())
    }

    /// As [`call`](Self::call), with options, which then hold for both ends.
    pub fn call_with(
        &mut self,
        server: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
        options: EndpointOptions,
    ) -> Result<EndpointId> {
        let heal = options.heal.unwrap_or(self.context().config().heal);
        self.cm()?;
        calls::call(&mut self.driver.closer(), server, from, client_id, heal)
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
        if let Some(cm) = &mut self.driver.calls.cm {
            cm.unlisten(listener);
        }
    }

    /// An endpoint to a client that has called this engine's listener, or any other engine's.
    ///
    /// # Errors
    /// If the process is out of descriptors. If the client has gone, the endpoint fails.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        self.cm()?;
        calls::accept(&mut self.driver.closer(), request)
    }

    fn cm(&mut self) -> Result<&mut Cm> {
        let timeout = self.context().config().peer_timeout;
        self.driver.has_chores = true;
        let slot = &mut self.driver.calls.cm;
        match slot {
            _ if self.is_shut_down => Err(Error::new(Status::NotConnected, "the worker has been shut down")),
            Some(cm) => Ok(cm),
            None => {
                let cm = Cm::new(timeout)?;
                self.sleep.as_ref().map_or(Ok(()), |sleep| sleep.watch(cm.fd()))?;
                Ok(slot.insert(cm))
            }
        }
    }

    /// Gives an endpoint up, also one that has failed. Its stream receives complete with `Canceled`.
    /// A flushing close can still be followed by a forced one.
    pub fn close(&mut self, endpoint: EndpointId, mode: CloseMode, cookie: u64) -> Result<Posted, Status> {
        self.accept_waiting_lane(endpoint);
        let posted = self.driver.closer().close(endpoint, mode, cookie)?;
        Ok(self.finish(posted))
    }

    /// Looks for the lane that an endpoint's peer on this host has made, before that peer is revoked. It can reach
    /// mapped regions through that lane whether or not this side has accepted it.
    pub(super) fn accept_waiting_lane(&mut self, id: EndpointId) {
        let endpoint = self.driver.ledger.endpoints.open(id).ok().filter(|it| !it.wiring.has_accepted());
        if let Some(lane) = endpoint.and_then(|it| it.lane).filter(|lane| lane.nearby)
            && !self.context().0.regions.is_empty()
        {
            self.driver.ports[usize::from(lane.port)].iface.look_for_connections();
            // The first may only finish a round that was left off.
            (0..2).for_each(|_| _ = self.driver.poll_again(lane.port.into()));
        }
    }

    /// Asks for an endpoint to fail when its peer has been silent for the timeout, though nothing waits for it. That
    /// matters only on UD, which cannot tell a dead peer from a stopped one and otherwise goes on waiting.
    #[doc(alias = "UCP_ERR_HANDLING_MODE_PEER")]
    pub fn watch_peer(&mut self, endpoint: EndpointId) {
        if let Some(endpoint) = self.driver.ledger.endpoints.get_mut(endpoint) {
            endpoint.watched = true;
        }
    }

    /// Drops an endpoint's connections as a fault would, to try out what a program does then. It heals, or fails.
    pub fn break_lanes(&mut self, endpoint: EndpointId) {
        self.driver.closer().break_lanes(endpoint);
        self.driver.settle();
    }

    /// The state of an endpoint, unless it is gone.
    pub fn endpoint_info(&self, endpoint: EndpointId) -> Option<EndpointInfo> {
        let Driver { ledger, ports, .. } = &self.driver;
        ledger.endpoints.get(endpoint).map(|_| report::endpoint_info(&ledger.endpoints, endpoint, ports))
    }

    /// Why an endpoint has failed, if it has.
    pub fn endpoint_error(&self, endpoint: EndpointId) -> Option<&Error> {
        self.driver.ledger.endpoints.get(endpoint)?.error.as_ref()
    }

    /// Whether `endpoint` still names one.
    pub(crate) fn has_endpoint(&self, endpoint: EndpointId) -> bool {
        self.driver.ledger.endpoints.get(endpoint).is_some()
    }
}
