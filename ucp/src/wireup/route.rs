//! Which of our interfaces lead to which of a peer's, best first, and why the others do not.

use ucs::{Error, Status};
use uct::{Iface, Transport};

use crate::engine::port::{Lane, Port, reasons};
use crate::wire::address::{Address, Entry};
use crate::wire::greeting::{Greeting, Identity};

/// How many routes are tried before a peer counts as unreachable.
const MAX_ROUTES: usize = 8;

pub(super) struct Routes {
    /// Those not yet tried: a port and an interface of the peer's, the best last.
    untried: Vec<(u8, Entry)>,
    reasons: Vec<(Transport, String)>,
}

impl Routes {
    /// With `many` endpoints, datagrams come before reliable connections.
    pub fn new(ports: &[Port], peer: &Address, many: bool, usable: impl Fn(&Port) -> bool) -> Self {
        let (mut ranked, mut reasons) = (Vec::new(), Vec::new());
        for (index, port) in (0..).zip(ports).filter(|(_, port)| usable(port)) {
            let caps = &port.traits.caps;
            let mut entries =
                peer.entries.iter().filter(|entry| entry.transport == caps.transport as u8).peekable();
            if entries.peek().is_none() {
                reasons.push((
                    caps.transport,
                    "the peer has none (see its UCX_TLS and UCX_NET_DEVICES)".to_owned(),
                ));
            }
            for entry in entries {
                match port.iface.reach(&entry.address) {
                    Ok(distance) => {
                        let slowness =
                            (1e6 / caps.costs.zcopy_bandwidth.max(caps.costs.copy_bandwidth)) as u64;
                        ranked.push(((rank(caps.transport, many), distance, slowness), index, entry));
                    }
                    Err(error) => reasons.push((caps.transport, error.to_string())),
                }
            }
        }
        ranked.sort_by_key(|&(rank, ..)| rank);
        let untried =
            ranked.into_iter().take(MAX_ROUTES).rev().map(|(_, port, entry)| (port, entry.clone())).collect();
        Self { untried, reasons }
    }

    /// Starts a lane on the best route that does not fail at once.
    pub fn dial(&mut self, ports: &mut [Port], from: &Identity, number: u64) -> Option<Lane> {
        while let Some((index, entry)) = self.untried.pop() {
            let port = &mut ports[usize::from(index)];
            let greeting = Greeting { from: from.clone(), number, epoch: 0, domain: port.traits.domain };
            match port.iface.connect(&entry.address, &greeting.to_bytes()) {
                Ok(ep) => return Some(Lane { port: index, peer_domain: entry.domain, ep }),
                Err(error) => self.failed(port.traits.caps.transport, &error),
            }
        }
        None
    }

    pub fn failed(&mut self, transport: Transport, error: &Error) {
        self.reasons.push((transport, error.to_string()));
    }

    /// Says for each transport why it does not reach `peer`. `missing` has those that this worker lacks.
    pub fn unreachable(mut self, peer: &Identity, missing: &[(Transport, String)]) -> Error {
        self.reasons.extend_from_slice(missing);
        self.reasons.retain(|(transport, _)| *transport != Transport::Loopback);
        self.reasons.sort();
        self.reasons.dedup();
        Error::new(Status::Unreachable, format!("cannot reach {peer}:{}", reasons(&self.reasons)))
    }
}

fn rank(transport: Transport, many: bool) -> u8 {
    match transport {
        Transport::Loopback => 0,
        Transport::Shm => 1,
        Transport::Rc if !many => 2,
        Transport::Ud => 3,
        Transport::Rc => 4,
        _ => 5,
    }
}
