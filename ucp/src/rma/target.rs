//! Doing the accesses that peers ask for in messages.
//!
//! Each is checked against the region as it is now. A refusal goes to the operation that waits, if one does,
//! and otherwise to the peer's next flush.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::Status;
use ucs::mem::{Access, Span};
use uct::{Remote, Transport};

use super::device::DeviceAtomic;
use crate::data::Cursor;
use crate::engine::inbound::{Landing, Payload, Violation};
use crate::engine::ledger::{Errand, Ledger};
use crate::engine::op::{Op, Pinned, Then};
use crate::engine::work::{Queue, Sender, Step, Work};
use crate::engine::{EndpointId, OpId};
use crate::mem::{AtomicRequest, Memory};
use crate::proto::rndv::{self, Exposed};
use crate::proto::transfer::Direction;
use crate::wire::Header;

/// Runs `access` on the bytes that a peer names. The region cannot be unmapped meanwhile.
#[inline(always)]
fn with_range<T>(
    ledger: &Ledger,
    from: EndpointId,
    (region, offset, len): (u64, u64, u64),
    right: Access,
    access: impl FnOnce(&Arc<Memory>, Span) -> Result<T, Status>,
) -> Result<T, Status> {
    if ledger.endpoints[from].wiring.is_revoked {
        return Err(Status::ConnectionReset);
    }
    let memory = ledger.context.0.regions.get(&region).ok_or(Status::InvalidAddress)?;
    access(&memory, memory.range(offset, len, right)?)
}

/// An operation of the engine's own on `memory`, which it has to reach through the gate.
fn serve(ledger: &mut Ledger, from: EndpointId, memory: Arc<Memory>, span: Span, then: Then) -> OpId {
    // SAFETY: the cursor of an operation that serves a peer is used only with a pass from the gate.
    let data = unsafe { Cursor::over(span) };
    let pinned = Some(Box::new(Pinned { registration: None, memory: Some(memory) }));
    let op = ledger.insert(Op { data, pinned, ..Op::internal(then) }, None);
    ledger.bind(op, from);
    op
}

pub(crate) fn note_failure(ledger: &mut Ledger, from: EndpointId, result: Result<(), Status>) {
    if let (Err(status), Some(endpoint)) = (result, ledger.endpoints.get_mut(from)) {
        endpoint.accesses.refused.get_or_insert(status);
    }
}

/// Refuses the access of the peer's operation `op`, which may be 0.
pub(super) fn refuse(ledger: &mut Ledger, from: EndpointId, op: u64, status: Status) {
    if let Some(endpoint) = ledger.endpoints.get_mut(from) {
        endpoint.wiring.drops_messages = endpoint.wiring.is_revoked;
    }
    match op {
        0 => note_failure(ledger, from, Err(status)),
        op => ledger.reply(from, Header::done(op, Err(status))),
    }
}

pub(crate) fn put(
    ledger: &mut Ledger,
    from: EndpointId,
    region: u64,
    offset: u64,
    payload: Payload<'_>,
) -> Landing {
    ledger.endpoints[from].counters.count_received(payload.len());
    let Payload { bytes, rest } = payload;
    let range = (region, offset, payload.len() as u64);
    let landing = with_range(ledger, from, range, Access::REMOTE_WRITE, |memory, span| {
        // Release: pairs with the Acquire in `Region::load`, so that a commit word never shows before earlier puts.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        // SAFETY: the range is mapped and writable, and the bytes are the transport's.
        unsafe { ucs::mem::copy(bytes.as_ptr(), span.as_ptr(), bytes.len()) };
        Ok((rest > 0).then(|| (memory.clone(), span.slice(bytes.len(), rest))))
    });
    match landing {
        Ok(Some((memory, span))) => {
            return Landing::Place { op: serve(ledger, from, memory, span, Then::Landed), span };
        }
        Ok(None) => {}
        Err(status) => refuse(ledger, from, 0, status),
    }
    Landing::Nothing
}

pub(crate) fn get(ledger: &mut Ledger, from: EndpointId, to: u64, range: (u64, u64, u64), exposed: Exposed) {
    let found = ledger.make_room(from).and_then(|()| {
        with_range(ledger, from, range, Access::REMOTE_READ, |memory, span| Ok((memory.clone(), span)))
    });
    match found {
        Ok((memory, span)) => {
            let op = serve(ledger, from, memory, span, Then::Served { to });
            ledger.endpoints[from].accesses.serve(op, false);
            let may_linger = exposed.is_open();
            ledger.endpoints.push(from, Queue::Bulk, Work::Serve { op, to, exposed });
            if may_linger {
                // Gets end in order, so that a flush has only the latest to wait for.
                ledger.endpoints.push(from, Queue::Bulk, Work::Await { op });
            }
        }
        Err(status) => refuse(ledger, from, to, status),
    }
}

/// The work that answers the get `to`.
///
/// Cross-memory attach needs no pass from the gate: it only reads the region, and the kernel does that, so an unmap
/// meanwhile can do no more than spoil the answer.
pub(crate) fn plan_answer(sender: &mut Sender<'_>, op: OpId, to: u64, exposed: &mut Exposed) -> Work {
    let keyed_lane = sender.ledger.endpoints[sender.endpoint].wiring.keyed_lane;
    let attaches = keyed_lane.is_some_and(|lane| lane.traits(sender.ports).caps.transport == Transport::Shm);
    match attaches.then(|| rndv::reach(sender, op, Direction::Put, exposed)).flatten() {
        Some(transfer) => Work::Transfer { op, transfer },
        None => Work::Data { op, to },
    }
}

/// Tells the get `to` whether the bytes that it has been given are good.
pub(crate) fn served(ledger: &mut Ledger, id: OpId, to: u64) {
    let op = &mut ledger.ops[id.0];
    op.then = Then::Served { to };
    let is_mapped = op.served_memory().is_some_and(|memory| memory.gate.enter().is_some());
    let (peer, result) = (op.endpoint, op.result);
    if result == Err(Status::Unsupported) {
        // Ahead of the answer to any flush, which waits for this operation.
        return rndv::retry(ledger, id, Queue::Control, Work::Data { op: id, to });
    }
    ledger.reply(peer, Header::done(to, if is_mapped { result } else { Err(Status::InvalidAddress) }));
    ledger.retire(id);
}

/// Takes an `Atomic`. After a violation it has done nothing.
#[inline(always)]
pub(crate) fn atomic(ledger: &mut Ledger, from: EndpointId, header: Header) -> Result<(), Violation> {
    enum Outcome {
        Old(u64),
        ForDevice(u8, Remote),
    }

    let Header::Atomic { op: to, region, offset, code, width, operand, expected } = header else {
        unreachable!("only atomic operations come here")
    };
    let request = AtomicRequest::from_fields(code, width, operand, expected)
        .ok_or(Violation("an unknown atomic operation"))?;
    let width = request.width;
    ledger.endpoints[from].counters.count_received(width);
    let outcome =
        with_range(ledger, from, (region, offset, width as u64), Access::REMOTE_ATOMIC, |memory, word| {
            let address = word.address() as u64;
            match memory.device_atomics.get() {
                _ if !word.address().is_multiple_of(width) => Err(Status::InvalidParam),
                // SAFETY: the word is mapped, writable and aligned.
                None => Ok(Outcome::Old(unsafe { request.run(word.as_ptr()) })),
                Some((domain, key)) => {
                    let (key, _) =
                        key.at(address).filter(|_| width == size_of::<u64>()).ok_or(Status::Unsupported)?;
                    Ok(Outcome::ForDevice(*domain, Remote { address, key }))
                }
            }
        });
    match outcome {
        Ok(Outcome::Old(value)) => return_value(ledger, from, to, value, width),
        Ok(Outcome::ForDevice(domain, word)) => {
            let atomic = DeviceAtomic::new(request, word, Some((from, to)));
            let op = ledger.insert(Op::internal(Then::Device(Box::new(atomic))), None);
            ledger.endpoints[from].accesses.serve(op, true);
            ledger.errands.push_back(Errand::Relay { op, domain });
        }
        Err(status) => refuse(ledger, from, to, status),
    }
    Ok(())
}

/// Gives an atomic operation's old value to the peer's operation `to`, unless that is 0.
#[inline(always)]
pub(super) fn return_value(ledger: &mut Ledger, peer: EndpointId, to: u64, value: u64, width: usize) {
    if to != 0 {
        ledger.endpoints.push(peer, Queue::Control, Work::Value { to, value, width: width as u8 });
    }
}

/// Answers a flush, behind all that is still being done for the peer.
pub(crate) fn flush(ledger: &mut Ledger, from: EndpointId, to: u64) {
    for op in ledger.endpoints[from].accesses.serving() {
        if ledger.ops.get(op.0).is_some() {
            ledger.endpoints.push(from, Queue::Bulk, Work::Await { op });
        }
    }
    ledger.endpoints.push(from, Queue::Bulk, Work::Flushed { to });
}

pub(crate) fn answer_flush(sender: &mut Sender<'_>, to: u64) -> Step {
    let verdict = sender.ledger.endpoints[sender.endpoint].accesses.refused.map_or(Ok(()), Err);
    let step = sender.say(OpId::NONE, Header::done(to, verdict), &[]);
    if !matches!(step, Step::Stuck) {
        sender.ledger.endpoints[sender.endpoint].accesses.refused = None;
    }
    step
}
