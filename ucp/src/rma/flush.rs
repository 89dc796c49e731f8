//! Waiting until an endpoint's accesses are over at the peer, and its messages no longer depend on this process.
//!
//! The peer's worker is asked only about accesses that it carries out. For all else, the lane is.

use ucs::Status;
use uct::Ep;

use super::order::Paths;
use crate::data::Cursor;
use crate::engine::endpoint::{Endpoint, Holder};
use crate::engine::ledger::Ledger;
use crate::engine::op::{Awaits, Op, Then};
use crate::engine::port::Lane;
use crate::engine::recent::Marks;
use crate::engine::work::{Queue, Sender, Step, Work};
use crate::engine::{EndpointId, OpId};
use crate::wire::Header;

/// Who waits for an endpoint's flush.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Waiter {
    User,
    /// The user, who is closing the endpoint.
    Close,
    /// The flush of a whole worker.
    Parent(OpId),
    /// The operations behind a barrier.
    Barrier,
}

/// A flush under way.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flush {
    waiter: Waiter,
    /// How many of the endpoint's accesses it covers.
    issued: u32,
    /// Whether all before it was complete, so that only the lane's word is lacking.
    only_confirms: bool,
    /// Whether the lane has taken it, and so will say whether those sends have arrived.
    has_asked_lane: bool,
}

/// Whether a flush would have nothing to wait for.
#[inline(always)]
pub(crate) fn is_flushed(endpoint: &Endpoint) -> bool {
    // Within a host, a send that is complete is with the peer already.
    let has_sent_all = (endpoint.ops.is_empty() && endpoint.is_nearby())
        || (!endpoint.marks.contains(Marks::UNCONFIRMED)
            && endpoint.flushes == 0
            && endpoint.queues.have_clear_way());
    has_sent_all
        && endpoint.accesses.are_over()
        && endpoint.healing.as_ref().is_none_or(|it| it.replay.is_delivered())
}

/// Whether an endpoint that has ended had accesses under way, or lost its link with sends that may not have arrived.
pub(crate) fn has_ended_in_doubt(endpoint: &Endpoint) -> bool {
    let is_unconfirmed = match &endpoint.healing {
        Some(healing) => !healing.replay.is_delivered(),
        None => endpoint.marks.contains(Marks::UNCONFIRMED) && endpoint.wiring.is_connected(),
    };
    let has_timed_out = endpoint.error.as_ref().is_some_and(|error| error.status() == Status::PeerTimeout);
    !endpoint.accesses.are_over() || (is_unconfirmed && has_timed_out)
}

/// Keeps a failure for the endpoint's next flush.
pub(crate) fn fail_next(ledger: &mut Ledger, id: EndpointId, status: Status) {
    if let Some(endpoint) = ledger.endpoints.get_mut(id) {
        endpoint.accesses.failure.get_or_insert(status);
        ledger.endpoints.touch(id);
    }
}

/// Queues a flush of an endpoint that is alive.
pub(crate) fn start(ledger: &mut Ledger, to: EndpointId, waiter: Waiter, cookie: u64) -> OpId {
    ledger.endpoints.touch(to);
    let (op, endpoint) = (ledger.next_op(), &mut ledger.endpoints[to]);
    let (unflushed, issued) = (endpoint.accesses.unflushed, endpoint.accesses.issued);
    let asks_peer = unflushed.intersects(Paths::MESSAGES) || endpoint.healing.is_some();
    // The peer's answer to a message proves that all before it arrived, so then only a device's work needs draining.
    let drains = !asks_peer || !Paths::MESSAGES.contains(unflushed);
    let only_confirms = !asks_peer && unflushed.is_empty() && endpoint.ops.is_empty();
    let awaits = if asks_peer { Awaits::Done } else { Awaits::Nothing };
    let header = Header::Flush { op: op.to_bits() };
    endpoint.flushes += 1;
    let (then, holds) = (
        Then::Flushed(Flush { waiter, issued, only_confirms, has_asked_lane: false }),
        u32::from(asks_peer) + u32::from(drains),
    );
    ledger.insert(Op { awaits, then, holds, ..Op::new(cookie, Cursor::EMPTY) }, None);
    ledger.bind(op, to);
    if asks_peer {
        ledger.endpoints.push(to, Queue::Ordered, Work::Say { header, op });
    }
    if drains {
        ledger.endpoints.push(to, Queue::Ordered, Work::Drain { op, lane: None });
    }
    op
}

/// Flushes `lane` for `op`, or else the lane that the endpoint sends on.
pub(crate) fn drain(sender: &mut Sender<'_>, op: OpId, lane: Option<Lane>) -> Step {
    let (lane, endpoint) = (lane.unwrap_or(sender.lane), &sender.ledger.endpoints[sender.endpoint]);
    if endpoint.wiring.has_left(lane) {
        return Step::Over(Ok(()));
    }
    let post = lane.open(sender.ports).flush(op.token());
    let step = sender.posted(op, post);
    if let (Step::Over(Ok(())), Then::Flushed(flush)) = (&step, &mut sender.ledger.ops[op.0].then) {
        flush.has_asked_lane = true;
        sender.ledger.endpoints[sender.endpoint].marks -= Marks::UNCONFIRMED;
    }
    step
}

/// Queues a flush of every endpoint that needs one. One that has ended in doubt fails it, once.
pub(crate) fn start_all(ledger: &mut Ledger, cookie: u64) -> OpId {
    let parent = ledger.insert(Op::new(cookie, Cursor::EMPTY), None);
    // What an endpoint that nobody here sends on has under way is the peer's.
    let is_ours = |it: &Endpoint| match it.holder {
        Holder::User => true,
        Holder::Released => it.flushes > 0 && it.error.is_none(),
        Holder::Nobody | Holder::Engine => it.lent,
    };
    for id in ledger.endpoints.take_unflushed() {
        let endpoint = &mut ledger.endpoints[id];
        match &endpoint.error {
            Some(error) if endpoint.wiring.ended && has_ended_in_doubt(endpoint) => {
                ledger.ops[parent.0].fail(error.status());
                endpoint.accesses.forget();
                endpoint.accesses.failure = None;
            }
            _ if endpoint.wiring.ended => {}
            _ if !endpoint.accesses.are_over() || (is_ours(endpoint) && !is_flushed(endpoint)) => {
                ledger.ops[parent.0].holds += 1;
                start(ledger, id, Waiter::Parent(parent), 0);
            }
            _ => {}
        }
    }
    ledger.release(parent, Ok(()));
    parent
}

/// Ends a flush.
pub(crate) fn flushed(ledger: &mut Ledger, id: OpId, flush: Flush) {
    let Flush { waiter, issued, only_confirms, has_asked_lane } = flush;
    let op = &mut ledger.ops[id.0];
    let endpoint = &mut ledger.endpoints[op.endpoint];
    endpoint.flushes -= 1;
    let accesses = &mut endpoint.accesses;
    if accesses.issued == issued {
        accesses.forget();
    }
    // A peer that has left first is no failure of a job's teardown, unless the lane knows that it missed something.
    let is_teardown = matches!(waiter, Waiter::Close | Waiter::Parent(_));
    let is_excused = only_confirms && is_teardown && (!has_asked_lane || endpoint.wiring.peer_left);
    if is_excused && op.result == Err(Status::ConnectionReset) {
        op.result = Ok(());
    }
    if let Some(earlier) = accesses.failure.take() {
        op.result = Err(earlier);
    }
    let result = op.result;
    match waiter {
        Waiter::User | Waiter::Close => return ledger.complete(id),
        Waiter::Parent(parent) => ledger.release(parent, result),
        Waiter::Barrier => (accesses.failure, accesses.barriers) = (result.err(), accesses.barriers - 1),
    }
    ledger.retire(id);
}
