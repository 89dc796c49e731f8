//! What a worker is waiting for, as text from which to tell why a job hangs.

use std::fmt::Write as _;

use uct::Iface;

use super::Engine;
use crate::core::{Awaits, Endpoint, Flags, Request};

/// How many entries of each list a dump shows.
const DUMP_LIMIT: usize = 16;

impl Engine {
    /// What it is waiting for, as text from which to tell why a job hangs.
    pub fn dump(&self) -> String {
        let (mut out, endpoints) = (String::new(), &self.core.endpoints);
        let peer = |id| {
            endpoints.get(id).map_or("a peer that has gone".to_owned(), |endpoint| endpoint.peer.to_string())
        };
        let receives = self
            .matcher
            .posted
            .iter()
            .map(|receive| format!("tag {:#x} mask {:#x}", receive.tag, receive.mask));
        list(&mut out, "receives that wait for a message", receives);
        let arrivals = self
            .matcher
            .unexpected
            .iter()
            .map(|it| format!("tag {:#x}, {} bytes, from {}", it.tag, it.len, peer(it.from)));
        list(&mut out, "messages that wait for a receive", arrivals);
        let bound =
            self.core.requests.iter().filter(|(_, request)| endpoints.get(request.endpoint).is_some());
        let requests = bound.map(|(_, it)| {
            format!("tag {:#x}, {} bytes, with {}: {}", it.tag, it.len, peer(it.endpoint), waits_for(it))
        });
        list(&mut out, "operations under way", requests);
        let is_quiet = |it: &Endpoint| {
            it.is_idle()
                && it.error.is_none()
                && it.lanes.first().map_or(it.is(Flags::UNUSED), |lane| lane.is_live())
        };
        let busy = endpoints
            .iter()
            .filter(|(_, it)| !is_quiet(it))
            .map(|(_, it)| format!("{}: {}", it.peer, self.state_of(it)));
        list(&mut out, "endpoints that are busy or have failed", busy);
        for (_, transport, info) in self.ifaces.iter() {
            let counters: String =
                transport.counters().iter().map(|(name, count)| format!(" {name}={count}")).collect();
            _ = writeln!(out, "{}/{}:{counters}", info.caps.transport, info.caps.device);
        }
        out
    }

    fn state_of(&self, endpoint: &Endpoint) -> String {
        let queued =
            if endpoint.is(Flags::READY) { endpoint.lanes.queued() } else { endpoint.requests.len() };
        let lane = match (&endpoint.error, endpoint.lanes.first()) {
            (Some(error), _) => return format!("failed: {error}"),
            (None, None) => return format!("waits for the other side of its listener, {queued} queued"),
            (None, Some(lane)) => lane,
        };
        let caps = &self.ifaces.info(lane.iface).caps;
        let route = format!("over {}/{}, {queued} queued", caps.transport, caps.device);
        match (lane.is_live(), endpoint.is(Flags::READY)) {
            (false, _) => format!("healing its lane {route}"),
            (true, false) => format!("connecting {route}"),
            (true, true) => format!("{route}, credit {}", endpoint.credit.available),
        }
    }
}

fn waits_for(request: &Request) -> String {
    let task = match request.awaits {
        Awaits::Nothing => return "waits for the transport, or for the peer to progress or send".to_owned(),
        Awaits::Fin => request.state.as_ref().map_or("answer", |state| state.peer_has_to()),
        Awaits::Data | Awaits::DataOrFin => "progress and send the data",
    };
    format!("waits for the peer to {task}")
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
