//! Waiting for accesses to be over, and keeping them in order across a fence.
//!
//! A fence costs nothing while the accesses on its two sides take a path that keeps order. Otherwise the later
//! ones queue behind a flush.

use std::sync::atomic::{Ordering, fence};

use ucs::Status;

use crate::data::Cursor;
use crate::engine::endpoint::{Endpoint, Holder};
use crate::engine::ledger::Ledger;
use crate::engine::op::{Awaits, Op, Then, Waiter};
use crate::engine::work::{Queue, Work};
use crate::engine::{EndpointId, OpId};
use crate::wire::Header;

bitflags::bitflags! {
    /// Ways for an access to travel. A direct one is over at once, and has none.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Paths: u8 {
        /// The owner's worker does it on arrival.
        const MESSAGE = 1;
        /// The owner's worker does it some time after: it reads a get's bytes, or asks a device.
        const MESSAGE_LATER = 1 << 1;
        /// A device writes, after all its earlier writes.
        const DEVICE_WRITE = 1 << 2;
        /// A device does it, in no known order.
        const DEVICE_OTHER = 1 << 3;
    }
}

impl Paths {
    const MESSAGES: Self = Self::MESSAGE.union(Self::MESSAGE_LATER);

    /// The paths whose accesses this one's cannot overtake.
    #[inline]
    fn follows(self) -> Self {
        if self.intersects(Self::MESSAGES) { Self::MESSAGE } else { self & Self::DEVICE_WRITE }
    }
}

/// An endpoint's one-sided operations, in both directions.
#[derive(Debug)]
pub(crate) struct Accesses {
    /// Those of the accesses that are not known to be over.
    unflushed: Paths,
    /// Those of them that a fence has followed.
    fenced: Paths,
    /// The worker's count of fences when an access last looked.
    fences: u32,
    /// Counts accesses, so that a flush knows whether any came after it.
    issued: u32,
    /// The flushes for fences, and the direct accesses, that are queued or under way.
    pub barriers: u32,
    /// What a fence's flush learnt, for the user's next.
    failure: Option<Status>,
    /// The first of the peer's accesses that was refused since its last flush.
    pub refused: Option<Status>,
    /// The latest get, and the latest relayed atomic operation, that is being done for the peer.
    pub serving: [OpId; 2],
}

impl Default for Accesses {
    fn default() -> Self {
        let none = Paths::empty();
        Self {
            unflushed: none,
            fenced: none,
            fences: 0,
            issued: 0,
            barriers: 0,
            failure: None,
            refused: None,
            serving: [OpId::NONE; 2],
        }
    }
}

impl Accesses {
    /// Whether no access that is posted now could have to wait for another.
    #[inline(always)]
    pub fn order_nothing(&self) -> bool {
        self.unflushed.is_empty() && self.barriers == 0
    }

    /// Whether all that was posted is known to have worked.
    #[inline]
    pub fn are_over(&self) -> bool {
        self.unflushed.is_empty() && self.failure.is_none()
    }
}

/// Notes an access on `path` that is about to be posted, and first queues whatever a fence demands.
#[inline(always)]
pub(super) fn admit(ledger: &mut Ledger, to: EndpointId, path: Paths) {
    let accesses = &mut ledger.endpoints[to].accesses;
    if accesses.fences != ledger.fences {
        (accesses.fences, accesses.fenced) = (ledger.fences, accesses.unflushed);
    }
    if !path.follows().contains(accesses.fenced) {
        raise_barrier(ledger, to);
    }
    if !path.is_empty() {
        let accesses = &mut ledger.endpoints[to].accesses;
        accesses.unflushed |= path;
        accesses.issued = accesses.issued.wrapping_add(1);
    }
}

#[cold]
fn raise_barrier(ledger: &mut Ledger, to: EndpointId) {
    let op = start(ledger, to, Waiter::Fence, 0);
    ledger.endpoints.push(to, Queue::Ordered, Work::Await { op });
    let accesses = &mut ledger.endpoints[to].accesses;
    accesses.fenced = Paths::empty();
    accesses.barriers += 1;
}

/// Orders the worker's later accesses after its earlier ones.
#[inline]
pub(crate) fn fence_all(ledger: &mut Ledger) {
    ledger.fences = ledger.fences.wrapping_add(1);
    order_direct_accesses();
}

/// Makes this thread's stores to mapped regions visible before whatever it does next.
#[inline(always)]
pub(crate) fn order_direct_accesses() {
    // SeqCst: pairs with the Acquire in `Region::load`, and with this same fence in the peer.
    fence(Ordering::SeqCst);
}

/// Whether a flush would have nothing to wait for.
#[inline(always)]
pub(crate) fn is_flushed(endpoint: &Endpoint) -> bool {
    endpoint.ops.is_empty()
        && endpoint.accesses.are_over()
        && endpoint.healing.as_ref().is_none_or(|it| it.replay.is_delivered())
}

/// Keeps a failure for the endpoint's next flush.
pub(crate) fn fail_next(ledger: &mut Ledger, id: EndpointId, status: Status) {
    if let Some(endpoint) = ledger.endpoints.get_mut(id) {
        endpoint.accesses.failure.get_or_insert(status);
    }
}

/// Queues a flush of an endpoint that is alive.
pub(crate) fn start(ledger: &mut Ledger, to: EndpointId, waiter: Waiter, cookie: u64) -> OpId {
    let (op, endpoint) = (ledger.next_op(), &mut ledger.endpoints[to]);
    let Accesses { unflushed, issued, .. } = endpoint.accesses;
    let asks_peer = unflushed.intersects(Paths::MESSAGES) || endpoint.healing.is_some();
    // The peer's answer to a message proves that all before it left, so then only a device's work needs draining.
    let drains = !asks_peer || !Paths::MESSAGES.contains(unflushed);
    let awaits = if asks_peer { Awaits::Done } else { Awaits::Nothing };
    let header = Header::Flush { op: op.to_bits() };
    let has_to_ask = asks_peer && !endpoint.say_at_once(header, &[]);
    let (then, holds) =
        (Then::Flushed { accesses: issued, waiter }, u32::from(has_to_ask) + u32::from(drains));
    ledger.insert(Op { awaits, then, holds, ..Op::new(cookie, Cursor::EMPTY) }, None);
    ledger.bind(op, to);
    if has_to_ask {
        ledger.endpoints.push(to, Queue::Ordered, Work::Say { header, op });
    }
    if drains {
        ledger.endpoints.push(to, Queue::Ordered, Work::Drain { op, lane: None });
    }
    op
}

/// Queues a flush of every endpoint. One that has ended with accesses in doubt fails it, once.
pub(crate) fn start_all(ledger: &mut Ledger, cookie: u64) -> OpId {
    let parent = ledger.insert(Op::new(cookie, Cursor::EMPTY), None);
    // What an endpoint that nobody here sends on has under way is the peer's.
    let is_busy = |it: &Endpoint| {
        !it.accesses.are_over()
            || (!is_flushed(it) && it.holder != Holder::Released && (it.holder == Holder::User || it.lent))
    };
    let busy: Vec<_> =
        ledger.endpoints.iter().filter(|(_, endpoint)| is_busy(endpoint)).map(|(id, _)| id).collect();
    for id in busy {
        match ledger.endpoints.alive(id) {
            Ok(_) => {
                ledger.ops[parent.0].holds += 1;
                start(ledger, id, Waiter::Parent(parent), 0);
            }
            Err(status) => {
                ledger.endpoints[id].accesses = Accesses::default();
                ledger.ops[parent.0].fail(status);
            }
        }
    }
    ledger.release(parent, Ok(()));
    parent
}

/// Ends a flush that covered the endpoint's first `issued` accesses.
pub(crate) fn flushed(ledger: &mut Ledger, id: OpId, issued: u32, waiter: Waiter) {
    let op = &mut ledger.ops[id.0];
    let accesses = &mut ledger.endpoints[op.endpoint].accesses;
    if accesses.issued == issued {
        (accesses.unflushed, accesses.fenced) = (Paths::empty(), Paths::empty());
    }
    if let Some(earlier) = accesses.failure.take() {
        op.result = Err(earlier);
    }
    let result = op.result;
    match waiter {
        Waiter::User => return ledger.complete(id),
        Waiter::Parent(parent) => ledger.release(parent, result),
        Waiter::Fence => (accesses.failure, accesses.barriers) = (result.err(), accesses.barriers - 1),
    }
    ledger.retire(id);
}
