//! What a worker can say about itself: each endpoint's route and traffic, and what it is waiting for.

use std::collections::BTreeMap;
use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::net::SocketAddr;

use ucs::Error;
use uct::{Iface, Transport};

use super::EndpointId;
use super::counters::{EndpointCounters, Traffic};
use super::endpoint::{Endpoint, Endpoints, Holder};
use super::ledger::Ledger;
use super::op::{Awaits, Op, Then};
use super::port::{Port, Traits};
use crate::tag::Matcher;
use crate::wireup::rails;
use crate::{HealingCounters, ProtocolRange};

/// How many entries of each list a dump shows.
const DUMP_LIMIT: usize = 16;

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
    /// The transport and local device that it sends on, once it has them.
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

fn traits<'a>(endpoint: &Endpoint, ports: &'a [Port]) -> Option<&'a Traits> {
    Some(&ports.get(usize::from(endpoint.lane?.port))?.traits)
}

pub(crate) fn endpoint_info(endpoints: &Endpoints, id: EndpointId, ports: &[Port]) -> EndpointInfo {
    let endpoint = &endpoints[id];
    let rail =
        |(_, rail): (_, &Endpoint)| Some((traits(rail, ports)?.caps.device.clone(), rail.counters.read().sent()));
    let traits = traits(endpoint, ports);
    let costs = traits.map(|traits| traits.caps.costs).unwrap_or_default();
    EndpointInfo {
        peer_id: endpoint.peer.worker,
        peer_host: endpoint.peer.host.to_string(),
        peer_address: endpoint.lane.and_then(|lane| ports.get(usize::from(lane.port))?.iface.peer(lane.ep)),
        route: traits.map(|traits| (traits.caps.transport, traits.caps.device.clone())),
        latency: costs.latency + costs.overhead,
        bandwidth: costs.copy_bandwidth.max(costs.zcopy_bandwidth),
        sockets: endpoint.wiring.sockets.as_deref().copied(),
        protocols: traits.map(|traits| traits.plan.ranges()).unwrap_or_default(),
        counters: endpoint.counters.read(),
        rails: rails::usable(endpoints, endpoint).filter_map(rail).collect(),
        healing: endpoint.healing.as_ref().map(|healing| healing.replay.counters),
        unexpected_bytes: endpoint.credit.buffered + crate::stream::backlog(endpoint),
        peer_closed: endpoint.wiring.peer_left,
        error: endpoint.error.clone(),
    }
}

/// The payload that the endpoints which have ended sent and received, by transport.
#[derive(Default)]
pub(crate) struct Totals(BTreeMap<Transport, (u64, u64)>);

impl Totals {
    pub fn add(&mut self, endpoint: &Endpoint, ports: &[Port]) {
        // What a rail has sent is counted with the message that it is a part of.
        if let Some(traits) = traits(endpoint, ports).filter(|_| endpoint.holder != Holder::Engine) {
            let (sent, received) = self.0.entry(traits.caps.transport).or_default();
            *sent += endpoint.counters.read().sent().bytes;
            *received = received.wrapping_add(endpoint.counters.received_bytes);
        }
    }

    /// Writes one line of JSON to where `UCX_STATS_DEST` says.
    pub fn publish(&self, destination: &str) {
        let pid = std::process::id();
        let entry = |(name, (sent, received))| {
            format!(r#""{name}":{{"sent_bytes":{sent},"received_bytes":{received}}}"#)
        };
        let transports =
            self.0.iter().map(|(name, totals)| entry((name, *totals))).collect::<Vec<_>>().join(",");
        let line = format!("{{\"library\":\"rucx\",\"pid\":{pid},\"transports\":{{{transports}}}}}\n");
        let written = match destination.strip_prefix("file:") {
            Some(path) => {
                let file = std::fs::File::options()
                    .append(true)
                    .create(true)
                    .open(path.replace("%p", &pid.to_string()));
                file.and_then(|mut file| file.write_all(line.as_bytes()))
            }
            None if destination == "stderr" => std::io::stderr().write_all(line.as_bytes()),
            None => Err(std::io::Error::other("it takes stderr or file:PATH")),
        };
        if let Err(error) = written {
            tracing::warn!("cannot write to UCX_STATS_DEST={destination}: {error}");
        }
    }
}

/// All that a worker is waiting for, as text.
pub(crate) fn dump(ledger: &Ledger, matcher: &Matcher, ports: &[Port]) -> String {
    let mut out = String::new();
    let peer = |id| {
        ledger
            .endpoints
            .get(id)
            .map_or("a peer that has gone".to_owned(), |endpoint| endpoint.peer.to_string())
    };
    let receives =
        matcher.posted.iter().map(|receive| format!("tag {:#x} mask {:#x}", receive.tag, receive.mask));
    list(&mut out, "receives that wait for a message", receives);
    let arrivals = matcher
        .unexpected
        .iter()
        .map(|it| format!("tag {:#x}, {} bytes, from {}", it.tag, it.len, peer(it.from)));
    list(&mut out, "messages that wait for a receive", arrivals);
    let bound = ledger.ops.iter().filter(|(_, op)| ledger.endpoints.get(op.endpoint).is_some());
    let ops = bound.map(|(_, op)| {
        format!("tag {:#x}, {} bytes, with {}: {}", op.tag, op.len, peer(op.endpoint), waits_for(op))
    });
    list(&mut out, "operations under way", ops);
    let endpoints = ledger
        .endpoints
        .iter()
        .filter(|(_, it)| !it.is_idle() || it.lane.is_none_or(|lane| !it.wiring.has(lane)))
        .map(|(_, endpoint)| {
            let queued = endpoint.queues.len();
            let route = traits(endpoint, ports)
                .map(|traits| format!("{}/{}", traits.caps.transport, traits.caps.device));
            match (&endpoint.error, route) {
                (Some(error), _) => format!("{}: failed: {error}", endpoint.peer),
                (None, None) => {
                    format!("{}: waits for the other side of its listener, {queued} queued", endpoint.peer)
                }
                (None, Some(route)) if endpoint.lane.is_some_and(|lane| !endpoint.wiring.has(lane)) => {
                    format!("{}: healing its lane over {route}, {queued} queued", endpoint.peer)
                }
                (None, Some(route)) if !endpoint.wiring.is_connected() => {
                    format!("{}: connecting over {route}, {queued} queued", endpoint.peer)
                }
                (None, Some(route)) => format!(
                    "{}: over {route}, {queued} queued, credit {}",
                    endpoint.peer, endpoint.credit.available
                ),
            }
        });
    list(&mut out, "endpoints that are busy or have failed", endpoints);
    for port in ports {
        let counters: String =
            port.iface.counters().iter().map(|(name, count)| format!(" {name}={count}")).collect();
        _ = writeln!(out, "{}/{}:{counters}", port.traits.caps.transport, port.traits.caps.device);
    }
    out
}

fn waits_for(op: &Op) -> &'static str {
    match (op.awaits, &op.then) {
        (Awaits::Answer, _) => "waits for the peer to post its receive",
        (Awaits::Done, Then::Flushed { .. }) => "waits for the peer to progress and answer a flush",
        (Awaits::Done, _) => "waits for the peer to match it",
        (Awaits::Data | Awaits::Written, _) => "waits for the peer to progress and send the data",
        (Awaits::Nothing, _) => "waits for the transport, or for the peer to progress or send",
    }
}

fn list(out: &mut String, title: &str, mut entries: impl Iterator<Item = String>) {
    let shown: Vec<_> = entries.by_ref().take(DUMP_LIMIT).collect();
    let hidden = entries.count();
    _ = writeln!(out, "{title}: {}", shown.len() + hidden);
    shown.iter().for_each(|entry| _ = writeln!(out, "  {entry}"));
    if hidden > 0 {
        _ = writeln!(out, "  and {hidden} more");
    }
}
