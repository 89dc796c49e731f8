//! Giving an endpoint a new lane when its lane breaks.
//!
//! A side that knows the peer's address dials again, at once and then at doubling intervals, each time by the next
//! of its routes. The other waits. Both give up when there has been no word from the peer for the healing timeout
//! and no lane is up.

use std::time::{Duration, Instant};

use ucs::{Error, Status};
use uct::{Ep, Token};

use super::closing::Closer;
use crate::engine::EndpointId;
use crate::engine::endpoint::Endpoint;
use crate::engine::inbound::Violation;
use crate::engine::ledger::Ledger;
use crate::engine::port::{self, Lane, Port};
use crate::engine::timers::Timer;
use crate::proto::replay::Replay;
use crate::wire::Header;

/// The first and the longest pause between tries.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(1));

#[derive(Default)]
pub(crate) struct Healing {
    pub replay: Replay,
    /// Of the lane that this side dialed last, and of the one that it accepted last.
    epochs: (u32, u32),
    outage: Option<Outage>,
    /// Lanes that a newer one has replaced, until they have ended.
    pub(super) replaced: Vec<Lane>,
}

/// The time from a break until the peer is next heard.
struct Outage {
    since: Instant,
    pause: Duration,
    cause: Error,
}

/// Takes the number off a message. `None` if nothing in it is left to act on.
pub(crate) fn take_number<'a>(
    ledger: &mut Ledger,
    from: EndpointId,
    message: &'a [u8],
) -> Result<Option<&'a [u8]>, Violation> {
    let endpoint = &mut ledger.endpoints[from];
    let healing = endpoint.healing.as_mut().expect("an endpoint that heals");
    healing.outage = None;
    let is_first = !std::mem::replace(&mut healing.replay.heard, true);
    let mut inner = None;
    match Header::read(message) {
        Some((Header::Numbered { number }, payload)) => {
            inner = healing.replay.admit(number, message.len())?.then_some(payload);
            // The peer waits for the acknowledgement of these, and of all that it sends once it has left.
            if endpoint.wiring.peer_left
                || matches!(inner.and_then(Header::read), Some((Header::Flush { .. } | Header::Bye {}, _)))
            {
                healing.replay.acknowledge_soon();
            }
            if !is_first && !healing.replay.owes_acknowledgement() {
                return Ok(inner);
            }
        }
        Some((Header::Ack { expected }, _)) => healing.replay.acknowledged(expected),
        // This stops the healing. The peer ends the lanes, of which another may still be delivering.
        Some((Header::Gone {}, _)) => endpoint.fail(super::closing::closed_by_peer(endpoint)),
        _ => return Err(Violation("a message with no number")),
    }
    ledger.endpoints.wake(from);
    Ok(inner)
}

/// Tells the peer not to wait for this lane to heal, if the lane takes that now.
pub(crate) fn say_gone(lane: Lane, ports: &mut [Port]) {
    let gone = Header::Gone {};
    _ = lane.open(ports).send(gone.len(), Token::NONE, |out| {
        gone.write(out);
        gone.len()
    });
}

/// Takes a lane that the peer has dialed in `epoch`, unless it is older than one that came before.
pub(super) fn admit(endpoint: &mut Endpoint, ports: &mut [Port], lane: Lane, epoch: u32) -> bool {
    let healing = endpoint.healing.as_mut().expect("an endpoint that heals");
    if epoch < healing.epochs.1 {
        healing.replay.counters.stale += 1;
        return false;
    }
    (healing.epochs.1, healing.replay.heard) = (epoch, true);
    healing.replay.acknowledge_soon();
    if let Some(older) = endpoint.wiring.accepted.replace(lane) {
        // Its other end is gone, so a close would wait for acknowledgements that never come.
        older.open(ports).sever();
        healing.replaced.push(older);
    }
    if endpoint.lane.is_some() && endpoint.lane != endpoint.wiring.dialed {
        resume(endpoint, lane);
    }
    true
}

fn resume(endpoint: &mut Endpoint, lane: Lane) {
    endpoint.lane = Some(lane);
    endpoint.healing.as_mut().expect("an endpoint that heals").replay.restart();
}

/// Deals with the end of a lane of an endpoint that heals and has not failed.
pub(super) fn lane_lost(closer: &mut Closer<'_>, id: EndpointId, lane: Lane, cause: Error) {
    let now = port::now(closer.ports);
    let endpoint = &mut closer.ledger.endpoints[id];
    if endpoint.lane == Some(lane) {
        ucs::debug!("healing the lane to {}: {cause}", endpoint.peer);
        let healing = endpoint.healing.as_mut().expect("an endpoint that heals");
        healing.outage.get_or_insert(Outage { since: now, pause: Duration::ZERO, cause });
        match endpoint.wiring.dialed.or(endpoint.wiring.accepted) {
            Some(other) => resume(endpoint, other),
            None => schedule(closer, id),
        }
    }
    // A read that waited for room on the lane has to find another way.
    closer.ledger.endpoints.wake(id);
}

/// Arranges the next try, or for a side that only waits, its deadline.
fn schedule(closer: &mut Closer<'_>, id: EndpointId) {
    let (now, timeout) = (port::now(closer.ports), closer.ledger.context.config().heal_timeout);
    let endpoint = &mut closer.ledger.endpoints[id];
    let Some(outage) = endpoint.healing.as_mut().and_then(|healing| healing.outage.as_mut()) else { return };
    let pause = if endpoint.wiring.alternatives.is_some() { outage.pause } else { PAUSES.1 };
    outage.pause = (outage.pause * 2).clamp(PAUSES.0, PAUSES.1);
    let at = now + pause.min(timeout.saturating_sub(now - outage.since));
    closer.ledger.timers.set(at, id, Timer::Wiring);
}

/// Dials again or gives up, unless the endpoint has found a lane meanwhile.
pub(super) fn retry(closer: &mut Closer<'_>, id: EndpointId) {
    let (now, timeout) = (port::now(closer.ports), closer.ledger.context.config().heal_timeout);
    let endpoint = &mut closer.ledger.endpoints[id];
    let Some(healing) = endpoint.healing.as_mut().filter(|_| endpoint.wiring.lanes().next().is_none()) else {
        return;
    };
    // Old messages can still come in after the break, and they end an outage as new ones do.
    let outage = healing.outage.get_or_insert_with(|| Outage {
        since: now,
        pause: PAUSES.0,
        cause: Status::ConnectionReset.into(),
    });
    if now - outage.since >= timeout {
        let doing =
            format!("lost {}, and could not reconnect within {timeout:?} (UCX_HEAL_TIMEOUT)", endpoint.peer);
        let error = outage.cause.clone().context(doing).with_status(Status::PeerTimeout);
        return closer.abort(id, error);
    }
    healing.epochs.0 += u32::from(healing.replay.heard);
    let dialed = endpoint.wiring.alternatives.as_mut().and_then(|alternatives| {
        alternatives
            .next()
            .dial(closer.ports, &closer.pairing.me, endpoint.wiring.number, healing.epochs.0)
            .ok()
    });
    let Some(lane) = dialed else { return schedule(closer, id) };
    closer.ports[usize::from(lane.port)].owners.insert(id, lane);
    endpoint.wiring.dialed = Some(lane);
    resume(endpoint, lane);
    closer.ledger.endpoints.wake(id);
}
