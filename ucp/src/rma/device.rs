//! Atomic operations that a device runs.
//!
//! A device has only add and compare-and-swap, so the others are a loop of the latter. A device's operations are
//! not atomic with a CPU's, so the owner passes those that come as messages through its own device too.

use ucs::Status;
use uct::{Atomic, Ep, Remote};

use crate::AtomicOp;
use crate::engine::ledger::Ledger;
use crate::engine::op::Then;
use crate::engine::work::{Queue, Sender, Step, Work};
use crate::engine::{EndpointId, OpId};
use crate::mem::AtomicRequest;

#[derive(Debug)]
pub(crate) struct DeviceAtomic {
    request: AtomicRequest,
    word: Remote,
    /// What a loop takes the word to hold.
    guess: u64,
    /// The peer that it is done for, and that peer's operation or 0.
    asker: Option<(EndpointId, u64)>,
}

impl DeviceAtomic {
    pub fn new(request: AtomicRequest, word: Remote, asker: Option<(EndpointId, u64)>) -> Self {
        Self { request, word, guess: 0, asker }
    }

    fn is_loop(&self) -> bool {
        !matches!(self.request.op, AtomicOp::Add(_) | AtomicOp::CompareSwap { .. })
    }

    fn next_try(&self) -> Atomic {
        match self.request.op {
            AtomicOp::Add(operand) => Atomic::Add(operand),
            AtomicOp::CompareSwap { expected, new } => Atomic::CompareSwap { expected, new },
            _ => Atomic::CompareSwap { expected: self.guess, new: self.request.applied_to(self.guess) },
        }
    }
}

fn atomic_of(ledger: &Ledger, op: OpId) -> &DeviceAtomic {
    let Then::Device(atomic) = &ledger.ops[op.0].then else { unreachable!("a device's operation") };
    atomic
}

/// Queues the first try. Nothing passes a loop, so that a flush of the lane covers it. Nor does anything pass a peer's
/// operation, so that those take effect in the order posted.
pub(crate) fn start(ledger: &mut Ledger, op: OpId, endpoint: EndpointId) {
    ledger.start(op, endpoint, Queue::Ordered, Work::Device { op });
    let atomic = atomic_of(ledger, op);
    if atomic.is_loop() || atomic.asker.is_some() {
        ledger.endpoints.push(endpoint, Queue::Ordered, Work::Await { op });
    }
}

pub(crate) fn post(sender: &mut Sender<'_>, op: OpId) -> Step {
    let atomic = atomic_of(sender.ledger, op);
    let post = sender.lane.open(sender.ports).atomic(atomic.next_try(), atomic.word, op.token());
    sender.posted(op, post)
}

/// Tries again, or hands on the old value.
pub(crate) fn returned(ledger: &mut Ledger, id: OpId, mut atomic: Box<DeviceAtomic>) {
    let op = &mut ledger.ops[id.0];
    let result: Result<u64, Status> = op.result.map(|()| op.tag);
    if let Some(old) = result.ok().filter(|&old| atomic.is_loop() && old != atomic.guess) {
        atomic.guess = old;
        op.then = Then::Device(atomic);
        if let Err(status) = ledger.follow_up(id, Queue::Control, Work::Device { op: id }) {
            ledger.abort(id, status);
        }
        return;
    }
    let Some((peer, to)) = atomic.asker else {
        op.result = result.and_then(|old| op.data.write(&old.to_le_bytes()));
        op.tag = 0;
        return ledger.complete(id);
    };
    match result {
        Ok(old) => super::target::return_value(ledger, peer, to, old, size_of::<u64>()),
        Err(status) => super::target::refuse(ledger, peer, to, status),
    }
    ledger.endpoints.wake(peer);
    ledger.retire(id);
}
