//! A large message in parts, each a rendezvous of its own on one rail.
//!
//! A part's length is in proportion to its rail's speed. A part whose rail fails is offered again on the endpoint
//! itself. The receive is complete when the sender says that every part is, and none is being written.
#![allow(unsafe_code)]

use smallvec::SmallVec;
use ucs::Status;

use super::rndv::{self, Exposed};
use crate::Protocol;
use crate::data::Cursor;
use crate::engine::inbound::Violation;
use crate::engine::ledger::{Errand, Ledger};
use crate::engine::op::{Awaits, Op, Pinned, Role, Then};
use crate::engine::port::Port;
use crate::engine::work::{Queue, Work};
use crate::engine::{EndpointId, OpId};
use crate::wire::Header;
use crate::wireup::rails;

/// A shorter message gains less from a second rail than the further handshake costs.
pub(crate) const LEAST_LEN: usize = 256 << 10;
/// Parts are whole multiples of this, but for the last.
const GRAIN: usize = 4096;

/// Whether `data` is to go to `endpoint` in parts. Rails that are missing are made for later messages.
pub(super) fn applies(ledger: &mut Ledger, ports: &[Port], endpoint: EndpointId, data: Cursor) -> bool {
    if data.len() < LEAST_LEN || data.rest().is_none() {
        return false;
    }
    let endpoints = &ledger.endpoints;
    if rails::are_missing(endpoints, ports, &endpoints[endpoint]) {
        ledger.errands.push_back(Errand::OpenRails(endpoint));
    }
    rails::usable(endpoints, &endpoints[endpoint]).next().is_some()
}

/// Offers the parts of the send `id` to the receive `to`.
pub(super) fn scatter(ledger: &mut Ledger, ports: &[Port], id: OpId, to: u64) {
    let op = &mut ledger.ops[id.0];
    let (own, len) = (op.endpoint, op.data.len());
    op.then = Then::Striped { to };
    let endpoints = &ledger.endpoints;
    let speeds: SmallVec<[_; 4]> = (rails::usable(endpoints, &endpoints[own])
        .chain([(own, &endpoints[own])]))
    .filter_map(|(rail, endpoint)| Some((rail, endpoint.lane?.traits(ports).caps.costs.zcopy_bandwidth)))
    .collect();
    let (total, mut offset) = (speeds.iter().map(|(_, speed)| speed).sum::<f64>(), 0);
    for (rail, speed) in speeds {
        let share =
            if rail == own { len - offset } else { (len as f64 * speed / total) as usize / GRAIN * GRAIN };
        let share = share.min(len - offset);
        offer(ledger, id, rail, offset, share);
        offset += share;
    }
    ledger.endpoints[own].counters.count(Protocol::RendezvousStriped, len);
}

/// An operation on `len` bytes at `offset` of the data of `whole`, which it holds.
fn add_part(ledger: &mut Ledger, whole: OpId, rail: EndpointId, offset: usize, len: usize) -> Option<OpId> {
    let op = &mut ledger.ops[whole.0];
    let span = op.data.whole()?.get(offset, len)?;
    op.parts = op.parts.checked_add(1)?;
    op.holds += 1;
    let memory = op.pinned.as_ref().and_then(|pinned| pinned.memory.clone());
    let pinned = memory.map(|memory| Box::new(Pinned { registration: None, memory: Some(memory) }));
    // SAFETY: the whole is promised, and does not end before its parts do.
    let data = unsafe { Cursor::over(span) };
    let part = ledger
        .insert(Op { tag: offset as u64, role: Role::Part, pinned, ..Op::new(whole.to_bits(), data) }, None);
    ledger.bind(part, rail);
    Some(part)
}

fn offer(ledger: &mut Ledger, whole: OpId, rail: EndpointId, offset: usize, len: usize) {
    let Then::Striped { to } = ledger.ops[whole.0].then else { unreachable!("a send in parts") };
    let op = add_part(ledger, whole, rail, offset, len).expect("a part within its send");
    ledger.ops[op.0].awaits = Awaits::Answer;
    let header =
        Header::PartOffer { to, offset: offset as u64, len: len as u64, op: op.to_bits(), address: 0 };
    ledger.endpoints.push(rail, Queue::Bulk, Work::Offer { op, header, prefix: Box::default() });
}

/// Takes an offer, which came on `rail`, of a part of the receive `to`.
pub(crate) fn offered(
    ledger: &mut Ledger,
    rail: EndpointId,
    header: Header,
    exposed: Exposed,
) -> Result<(), Violation> {
    let Header::PartOffer { to, offset, len, op: sender_op, .. } = header else {
        unreachable!("only parts come here")
    };
    let (whole, sender) = (OpId::from_bits(to), ledger.endpoints[rail].peer.worker);
    let expects_it = |op: &&mut Op| {
        matches!(op.awaits, Awaits::Data | Awaits::Written)
            && ledger.endpoints.get(op.endpoint).is_some_and(|it| it.peer.worker == sender)
    };
    let Some(op) = ledger.ops.get_mut(whole.0).filter(expects_it) else {
        // The rail is slower than the failure of the endpoint, or than the same part by another way.
        ledger.reply(rail, Header::done(sender_op, Err(Status::Canceled)));
        return Ok(());
    };
    op.awaits = Awaits::Written;
    let part = add_part(ledger, whole, rail, offset as usize, len as usize)
        .ok_or(Violation("a part outside its message"))?;
    let queued = rndv::matched(ledger, part, sender_op, exposed);
    ledger.release(part, queued);
    Ok(())
}

/// Passes the end of a part on to its whole.
pub(crate) fn part_ended(ledger: &mut Ledger, part: OpId) {
    let Op { cookie, endpoint: rail, tag: offset, len, result, .. } = ledger.ops[part.0];
    ledger.retire(part);
    let id = OpId::from_bits(cookie);
    let whole = &mut ledger.ops[id.0];
    whole.parts -= 1;
    let own = whole.endpoint;
    let verdict = match (&whole.then, result) {
        (Then::Striped { .. }, Err(_))
            if rail != own && whole.result.is_ok() && ledger.endpoints.alive(own).is_ok() =>
        {
            offer(ledger, id, own, offset as usize, len);
            Ok(())
        }
        (Then::Striped { .. }, result) => result,
        // The receiver goes by the sender's verdict, and counts here only what is left to count.
        (_, Ok(())) => {
            whole.data.skip(len);
            Ok(())
        }
        (_, Err(_)) => Ok(()),
    };
    ledger.release(id, verdict);
}

/// Breaks the rails on which parts of the operation `whole` are under way.
pub(crate) fn break_rails(ledger: &mut Ledger, whole: OpId) {
    if ledger.ops[whole.0].parts > 0 {
        let parts = ledger.ops.iter().filter(|(_, op)| op.role == Role::Part && op.cookie == whole.to_bits());
        ledger.errands.extend(parts.map(|(_, part)| Errand::Break(part.endpoint)));
    }
}
