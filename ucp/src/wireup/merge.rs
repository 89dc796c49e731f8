//! Going from two lanes to one, after two workers have connected to each other at once.
//!
//! On a network, answers that share a connection with their questions carry its acknowledgements for free. So the
//! worker with the higher id moves to the lane that the other made, at a moment when it has nothing under way.
//! The other holds back what comes there until the old lane has run dry.

use uct::Ep;

use crate::engine::EndpointId;
use crate::engine::endpoint::Endpoint;
use crate::engine::inbound::Violation;
use crate::engine::ledger::{Errand, Ledger};
use crate::engine::port::{Lane, Port};
use crate::engine::work::{Queue, Work};
use crate::wire::Header;

pub(super) enum Move {
    No,
    /// This side is to move.
    Wanted,
    /// This side has left its dialed lane, or is about to.
    Left,
    /// The peer has joined this lane, and these messages wait for the end of the other.
    Holding(Box<(Lane, Vec<Vec<u8>>)>),
    /// The peer has left the lane that it made.
    PeerLeft {
        closed: bool,
    },
}

/// Queues the move of an idle endpoint, if one is wanted and nothing is tied to the old lane.
pub(super) fn start(ledger: &mut Ledger, id: EndpointId) {
    let endpoint = &mut ledger.endpoints[id];
    if !(matches!(endpoint.wiring.moving, Move::Wanted)
        && endpoint.wiring.connected
        && endpoint.accesses.are_over())
    {
        return;
    }
    endpoint.wiring.moving = Move::Left;
    // No later send may count as complete before the marker that lets it through is on its way.
    let op = ledger.announce(id, Header::Leaving {});
    // A later flush asks only the new lane. This fails only on an endpoint that has ended, and so has no such flush.
    _ = ledger.follow_up(op, Queue::Control, Work::Drain { op, lane: None });
    ledger.endpoints.push(id, Queue::Control, Work::Await { op });
    ledger.endpoints.push(id, Queue::Control, Work::Switch);
    ledger.reply(id, Header::Joining {});
}

/// Makes the endpoint send on the lane that the peer made, and returns that.
pub(crate) fn switch(endpoint: &mut Endpoint) -> Option<Lane> {
    endpoint.lane = endpoint.wiring.accepted.or(endpoint.lane);
    endpoint.lane
}

pub(crate) fn joining(endpoint: &mut Endpoint, lane: Lane) {
    if let Move::No = endpoint.wiring.moving {
        endpoint.wiring.moving = Move::Holding(Box::new((lane, Vec::new())));
    }
}

pub(crate) fn leaving(ledger: &mut Ledger, from: EndpointId, lane: Lane) -> Result<(), Violation> {
    let endpoint = &mut ledger.endpoints[from];
    if endpoint.wiring.accepted != Some(lane) {
        return Err(Violation("word of leaving a lane that it did not make"));
    }
    if let Move::Holding(held) =
        std::mem::replace(&mut endpoint.wiring.moving, Move::PeerLeft { closed: false })
    {
        let (lane, messages) = *held;
        ledger.errands.extend(messages.into_iter().map(|message| Errand::Replay { from, lane, message }));
    }
    ledger.endpoints.wake(from);
    Ok(())
}

/// Closes the lane that the peer has left.
pub(super) fn close_left_lane(endpoint: &mut Endpoint, ports: &mut [Port]) {
    if let (Move::PeerLeft { closed: closed @ false }, Some(lane)) =
        (&mut endpoint.wiring.moving, endpoint.wiring.accepted)
    {
        *closed = true;
        lane.open(ports).close();
    }
}

/// Whether the end of `lane` is only the last step of a move.
pub(super) fn was_left(endpoint: &Endpoint, lane: Lane) -> bool {
    match endpoint.wiring.moving {
        Move::Left => endpoint.wiring.dialed == Some(lane),
        Move::PeerLeft { .. } => endpoint.wiring.accepted == Some(lane) && endpoint.lane != Some(lane),
        _ => false,
    }
}
