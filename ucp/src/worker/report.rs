//! What a worker can say about itself: how much it holds, and each endpoint's route and traffic.

use std::fmt;
use std::net::SocketAddr;

use ucs::Error;
use uct::{Iface, Transport};

use super::Engine;
use crate::core::{EndpointCounters, EndpointId, Flags, HealingCounters, Traffic};
use crate::proto::rndv;
use crate::proto::select::{self, ProtocolRange};
use crate::proto::stream;
use crate::wireup;

/// How much a worker holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// Operations under way, those that it does for peers included.
    pub operations: usize,
    /// Endpoints, those that only peers hold included.
    pub endpoints: usize,
    /// Messages that wait to be received.
    pub messages: usize,
}

/// The state of one endpoint. It displays as its route and a table of its protocols.
#[derive(Clone, Debug)]
#[doc(alias = "ucp_ep_query", alias = "ucp_ep_print_info")]
#[non_exhaustive]
pub struct EndpointInfo {
    /// The peer worker's id, or 0 while a listener has not answered.
    pub peer_id: u64,
    /// The peer's host.
    pub peer_host: String,
    /// Where its transport finds the peer, in words, while it has a connection.
    pub peer_address: Option<String>,
    /// The transport and local device that it sends on, or will try first once it is used.
    /// There are none while a listener's other side has not answered.
    pub route: Option<(Transport, String)>,
    /// The one-way time of a small message, in nanoseconds, as the transport estimates it.
    pub latency: f64,
    /// The rate of a large message, in bytes a nanosecond, as the transport estimates it.
    pub bandwidth: f64,
    /// Our socket address and the peer's, if it came through a listener.
    pub sockets: Option<(SocketAddr, SocketAddr)>,
    /// The protocol for each size of tagged message.
    pub protocols: Vec<ProtocolRange>,
    /// Its traffic so far.
    pub counters: EndpointCounters,
    /// Each further device that is up to carry parts of its large messages, and what that has sent.
    pub rails: Vec<(String, Traffic)>,
    /// What healing has done, if it heals.
    pub healing: Option<HealingCounters>,
    /// The peer's payload that waits here for receives.
    pub unexpected_bytes: usize,
    /// Whether the peer's user has closed the other end, with all its sends done.
    pub peer_closed: bool,
    /// Why it has failed, if it has.
    pub error: Option<Error>,
}

impl fmt::Display for EndpointInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "endpoint to worker {:04x} on {}", self.peer_id >> 48, self.peer_host)?;
        let Some((transport, device)) = &self.route else { return f.write_str(", not yet connected") };
        write!(f, " over {transport}/{device}")?;
        for ProtocolRange { sizes, protocol, reason } in &self.protocols {
            let end = if *sizes.end() == usize::MAX { "inf".to_owned() } else { sizes.end().to_string() };
            write!(f, "\n  {:>20}  {protocol:15}  {reason}", format!("{}..{end}", sizes.start()))?;
        }
        Ok(())
    }
}

/// What it can say about itself.
impl Engine {
    /// How much it holds.
    pub fn load(&self) -> Load {
        let (operations, endpoints) = (self.core.requests.len(), self.core.endpoints.len());
        Load { operations, endpoints, messages: self.matcher.unexpected.len() }
    }

    /// The state of an endpoint, unless it is gone.
    pub fn endpoint_info(&self, endpoint: EndpointId) -> Option<EndpointInfo> {
        self.core.endpoints.get(endpoint).map(|_| self.describe(endpoint))
    }

    pub(super) fn describe(&self, id: EndpointId) -> EndpointInfo {
        let endpoint = &self.core.endpoints[id];
        let info = self.connections.iface_of(id, endpoint).map(|iface| self.ifaces.info(iface));
        let costs = info.map(|info| info.caps.costs).unwrap_or_default();
        let lane = endpoint.lanes.first();
        EndpointInfo {
            peer_id: endpoint.peer.worker,
            peer_host: endpoint.peer.host.to_string(),
            peer_address: lane
                .and_then(|lane| self.ifaces.open.get(usize::from(lane.iface))?.transport.peer(lane.ep)),
            route: info.map(|info| (info.caps.transport, info.caps.device.clone())),
            latency: costs.latency + costs.overhead,
            bandwidth: costs.copy_bandwidth.max(costs.zcopy_bandwidth),
            sockets: wireup::sockets(endpoint),
            protocols: info.map(|info| select::ranges(info, self.context().config())).unwrap_or_default(),
            counters: endpoint.counters.read(),
            rails: endpoint
                .lanes
                .rails()
                .map(|rail| {
                    (self.ifaces.info(rail.iface).caps.device.clone(), rndv::sent_on(endpoint, rail.id))
                })
                .collect(),
            healing: endpoint
                .is(Flags::HEALS)
                .then(|| endpoint.lanes.replay().map(|it| it.counters).unwrap_or_default()),
            unexpected_bytes: endpoint.credit.buffered + stream::backlog(endpoint),
            peer_closed: endpoint.is(Flags::PEER_LEFT),
            error: endpoint.error.clone(),
        }
    }
}
