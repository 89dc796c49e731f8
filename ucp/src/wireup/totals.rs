//! The line of statistics that a worker writes as it ends, for `UCX_STATS_DEST`.

use std::collections::BTreeMap;
use std::io::Write as _;

use uct::Transport;

use crate::core::{Endpoint, Holder, Ifaces};

/// The payload that endpoints sent and received on the message lanes that they have left, by transport.
#[derive(Default)]
pub(super) struct Totals(BTreeMap<Transport, (u64, u64)>);

/// How much of an endpoint's payload has been added.
#[derive(Default)]
struct Added(u64, u64);

impl Totals {
    pub fn add(&mut self, endpoint: &mut Endpoint, ifaces: &Ifaces) {
        if let Some(lane) = endpoint.lanes.first().filter(|_| endpoint.holder != Holder::Engine) {
            let (sent, received) = self.0.entry(ifaces.info(lane.iface).caps.transport).or_default();
            let now = (endpoint.counters.read().sent().bytes, endpoint.counters.received_bytes);
            let &Added(sent_before, received_before) = endpoint.states.get().unwrap_or(&Added(0, 0));
            *sent += now.0 - sent_before;
            *received = received.wrapping_add(now.1.wrapping_sub(received_before));
            if endpoint.error.is_none() {
                *endpoint.states.entry() = Added(now.0, now.1);
            }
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
                let file = std::fs::File::options().append(true).create(true).open(ucs::log::expand(path));
                file.and_then(|mut file| file.write_all(line.as_bytes()))
            }
            None if destination.is_empty() => Ok(()),
            None if destination == "stderr" => std::io::stderr().write_all(line.as_bytes()),
            None => Err(std::io::Error::other("it takes stderr or file:PATH")),
        };
        if let Err(error) = written {
            ucs::warn!("cannot write to UCX_STATS_DEST={destination}: {error}");
        }
    }
}
