//! Accesses to a peer's region that is mapped into this process: plain loads, stores and atomic instructions.
//!
//! One is over at once, unless a fence puts it behind accesses that took another path. The owner can
//! [revoke](super::revoke) them with no help from this side.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::Status;
use ucs::mem::{Access, Span};
use uct::Ep;

use super::initiator::{Action, Request};
use super::order::{self, Paths};
use crate::data::Cursor;
use crate::engine::endpoint::Endpoint;
use crate::engine::ledger::Ledger;
use crate::engine::notice::{Completion, Posted};
use crate::engine::op::Op;
use crate::engine::port::Port;
use crate::engine::work::{Queue, Sender, Step, Work};
use crate::engine::{EndpointId, OpId};
use crate::mem::KeyInner;
use crate::{Protocol, RemoteKey};

/// An access that waits in a queue.
pub(crate) struct Direct {
    key: Arc<KeyInner>,
    offset: u64,
    action: Action,
}

/// Counts an access to `len` bytes and runs it on their place, if it is allowed and has nothing to wait for.
#[inline(always)]
pub(crate) fn at_once<T>(
    ledger: &mut Ledger,
    to: EndpointId,
    (key, offset, len): (&RemoteKey, u64, usize),
    right: Access,
    access: impl FnOnce(*mut u8) -> T,
) -> Option<T> {
    let packed = &key.0.packed;
    let view =
        key.0.view.as_ref().filter(|view| packed.access.contains(right) && view.holds(packed.region))?;
    let place = view.data().get(offset as usize, len).filter(|place| !place.is_empty())?;
    if right == Access::REMOTE_ATOMIC
        && (packed.atomic_domain.is_some() || !place.address().is_multiple_of(len))
    {
        return None;
    }
    // An endpoint that has a permit is open, and its peer is on this host.
    let endpoint = ledger.endpoints.get_mut(to)?;
    if endpoint.peer.context != packed.context || !endpoint.accesses.order_nothing() {
        return None;
    }
    let result = endpoint.permit.as_mut()?.access(
        #[inline(always)]
        || access(place.as_ptr()),
    );
    result.inspect(|_| endpoint.counters.count(Protocol::DirectAccess, len))
}

/// Runs `access` on the mapped memory of an open endpoint's peer, unless that has closed its end.
pub(super) fn unless_revoked<T>(
    endpoint: &mut Endpoint,
    ports: &mut [Port],
    access: impl FnOnce() -> T,
) -> Result<T, Status> {
    if endpoint.permit.is_none() {
        endpoint.permit = endpoint.lane.and_then(|lane| lane.open(ports).permit());
    }
    endpoint.permit.as_mut().and_then(|permit| permit.access(access)).ok_or(Status::ConnectionReset)
}

/// Does an access that has been checked, with contiguous data, or queues it behind what a fence demands.
#[inline(never)]
pub(super) fn post(ledger: &mut Ledger, ports: &mut [Port], request: Request<'_>) -> Result<Posted, Status> {
    let Request { to, key, offset, action, mut data, region, cookie } = request;
    ledger.endpoints[to].counters.count(Protocol::DirectAccess, action.len(&data));
    order::admit(ledger, to, request.access(Paths::empty(), true));
    if ledger.endpoints[to].accesses.barriers == 0 {
        unless_revoked(&mut ledger.endpoints[to], ports, || run(&key.0, offset, action, &mut data))??;
        return Ok(Posted::Done(Completion::immediate(cookie, to, data.len())));
    }
    let op = ledger.insert(Op::new(cookie, data), region);
    ledger.endpoints[to].accesses.barriers += 1;
    let access = Box::new(Direct { key: key.0.clone(), offset, action });
    ledger.start(op, to, Queue::Ordered, Work::Direct { op, access });
    Ok(Posted::Pending(op))
}

pub(crate) fn run_queued(sender: &mut Sender<'_>, op: OpId, access: &Direct) -> Step {
    sender.ledger.endpoints[sender.endpoint].accesses.barriers -= 1;
    let Ledger { endpoints, ops, .. } = &mut *sender.ledger;
    let result = endpoints.open(sender.endpoint).and_then(|endpoint| {
        unless_revoked(endpoint, sender.ports, || {
            run(&access.key, access.offset, access.action, &mut ops[op.0].data)
        })?
    });
    order::order_direct_accesses();
    Step::Over(result)
}

/// Where `len` bytes of a mapped region are, unless its owner has unmapped it.
pub(super) fn locate(key: &KeyInner, offset: u64, len: usize) -> Result<Span, Status> {
    let view =
        key.view.as_ref().filter(|view| view.holds(key.packed.region)).ok_or(Status::InvalidAddress)?;
    view.data().get(offset as usize, len).ok_or(Status::OutOfRange)
}

fn run(key: &KeyInner, offset: u64, action: Action, data: &mut Cursor) -> Result<(), Status> {
    let (local, remote) = (data.rest().unwrap_or(Span::EMPTY), locate(key, offset, action.len(data))?);
    // SAFETY: the view is mapped with the key's rights, which were checked, as was an atomic word's alignment.
    // The local bytes are promised, and lie in another mapping.
    unsafe {
        match action {
            Action::Put => ucs::mem::copy(local.as_ptr(), remote.as_ptr(), local.len()),
            Action::Get => ucs::mem::copy(remote.as_ptr(), local.as_ptr(), local.len()),
            Action::Atomic(request) if remote.address().is_multiple_of(request.width) => {
                let old = request.run(remote.as_ptr());
                data.write(&old.to_le_bytes()[..request.width])?;
            }
            Action::Atomic(_) => return Err(Status::InvalidParam),
        }
    }
    Ok(())
}
