//! What a worker is waiting for, as text from which to tell why a job hangs.

use std::fmt::Write as _;

use uct::Iface;

use super::ledger::Ledger;
use super::op::{Awaits, Op, Role, Then};
use super::port::Port;
use super::report::traits;
use crate::tag::Matcher;

/// How many entries of each list a dump shows.
const DUMP_LIMIT: usize = 16;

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
        (Awaits::Done, Then::Flushed(_)) => "waits for the peer to progress and answer a flush",
        (Awaits::Done, _) if op.role == Role::Part => "waits for the peer to progress and acknowledge a part",
        (Awaits::Done, _) => "waits for the peer to match it",
        (Awaits::Data | Awaits::Written | Awaits::Parts, _) => {
            "waits for the peer to progress and send the data"
        }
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
