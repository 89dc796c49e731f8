//! A large message in parts, each a rendezvous of its own on one rail.
//!
//! A part's length is in proportion to its rail's speed. The receiver counts the bytes itself, and succeeds only with
//! all of them. It acknowledges each part on the endpoint's own lane, which the endpoint's end cannot overtake. Until
//! then the sender keeps the part, and offers it again on that lane if its rail fails.
#![allow(unsafe_code)]

use std::ops::Range;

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

/// The most parts of one message: one for each device.
const MOST_PARTS: usize = u8::MAX as usize;

/// What either side knows of a message that goes in parts.
#[derive(Debug)]
pub(crate) struct Stripes {
    /// The whole operation on the other side.
    peer_op: u64,
    /// The parts under way. Each has a hold on the whole.
    pub parts: SmallVec<[OpId; 4]>,
    /// The receiver's count: the ranges that are in its buffer, none of which overlap. The sender has none.
    arrived: Option<Vec<Range<usize>>>,
}

impl Stripes {
    fn has(&self, range: &Range<usize>) -> bool {
        self.arrived.iter().flatten().any(|arrived| arrived == range)
    }

    fn arrived_len(&self) -> usize {
        self.arrived.iter().flatten().map(Range::len).sum()
    }
}

fn stripes(ledger: &mut Ledger, whole: OpId) -> &mut Stripes {
    let Then::Striped(stripes) = &mut ledger.ops[whole.0].then else { unreachable!("a message in parts") };
    stripes
}

/// The bytes of its whole that a part stands for.
fn range_of(part: &Op) -> Range<usize> {
    part.tag as usize..part.tag as usize + part.len
}

/// The parts of `whole` that are under way for the bytes at `offset`.
fn parts_at(ledger: &Ledger, whole: OpId, offset: usize) -> impl Iterator<Item = OpId> {
    let parts = ledger.ops[whole.0].parts().iter().copied();
    parts.filter(move |part| range_of(&ledger.ops[part.0]).start == offset)
}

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
    op.then = Then::Striped(Box::new(Stripes { peer_op: to, parts: SmallVec::new(), arrived: None }));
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
        if share > 0 {
            offer(ledger, id, rail, offset..offset + share);
        }
        offset += share;
    }
    ledger.endpoints[own].counters.count(Protocol::RendezvousStriped, len);
}

/// An operation on `range` of the data of `whole`, which it holds.
fn add_part(ledger: &mut Ledger, whole: OpId, rail: EndpointId, range: Range<usize>) -> Option<OpId> {
    let op = &mut ledger.ops[whole.0];
    let span = op.data.whole()?.get(range.start, range.len())?;
    op.holds += 1;
    let memory = op.pinned.as_ref().and_then(|pinned| pinned.memory.clone());
    let pinned = memory.map(|memory| Box::new(Pinned { registration: None, memory: Some(memory) }));
    // SAFETY: the memory of the whole stays valid until that ends, which is after its parts have.
    let data = unsafe { Cursor::over(span) };
    let part = Op { tag: range.start as u64, role: Role::Part, pinned, ..Op::new(whole.to_bits(), data) };
    let part = ledger.insert(part, None);
    ledger.bind(part, rail);
    stripes(ledger, whole).parts.push(part);
    Some(part)
}

fn offer(ledger: &mut Ledger, whole: OpId, rail: EndpointId, range: Range<usize>) {
    let (to, offset, len) = (stripes(ledger, whole).peer_op, range.start as u64, range.len() as u64);
    let op = add_part(ledger, whole, rail, range).expect("a part within its send");
    ledger.ops[op.0].awaits = Awaits::Answer;
    let header = Header::PartOffer { to, whole: whole.to_bits(), offset, len, op: op.to_bits(), address: 0 };
    ledger.endpoints.push(rail, Queue::Bulk, Work::Offer { op, header, prefix: Box::default() });
}

/// Whether `op` is with the same worker as `endpoint`.
fn shares_peer(ledger: &Ledger, op: &Op, endpoint: EndpointId) -> bool {
    ledger
        .endpoints
        .get(op.endpoint)
        .is_some_and(|it| it.peer.worker == ledger.endpoints[endpoint].peer.worker)
}

/// Takes an offer, which came on `rail`, of a part of the receive `to`.
pub(crate) fn offered(
    ledger: &mut Ledger,
    rail: EndpointId,
    header: Header,
    exposed: Exposed,
) -> Result<(), Violation> {
    let Header::PartOffer { to, whole: peer_op, offset, len, op: sender_op, .. } = header else {
        unreachable!("only parts come here")
    };
    let (whole, range) = (OpId::from_bits(to), offset as usize..offset.saturating_add(len) as usize);
    let lacks_it = |op: &Op| match (op.awaits, &op.then) {
        (Awaits::Parts, Then::Striped(stripes)) => !stripes.has(&range),
        (Awaits::Data | Awaits::Written, Then::Complete) => op.role == Role::Plain && op.data.offset() == 0,
        _ => false,
    };
    if !ledger.ops.get(whole.0).is_some_and(|op| lacks_it(op) && shares_peer(ledger, op, rail)) {
        // The same part has come by another way, or the receive has failed with its endpoint.
        if ledger.ops.get(whole.0).is_none() || parts_at(ledger, whole, range.start).next().is_none() {
            ledger.reply(rail, Header::PartDone { to: peer_op, offset, status: 0 });
        }
        return Ok(());
    }
    let op = &mut ledger.ops[whole.0];
    let own = op.endpoint;
    if std::mem::replace(&mut op.awaits, Awaits::Parts) != Awaits::Parts {
        op.then =
            Then::Striped(Box::new(Stripes { peer_op, parts: SmallVec::new(), arrived: Some(Vec::new()) }));
    }
    if !fits(ledger, whole, &range) {
        return Err(Violation("a part that overlaps another"));
    }
    // A part comes twice only once its sender has lost the rail, which this side may be slow to notice.
    let former = parts_at(ledger, whole, range.start).next().map(|part| ledger.ops[part.0].endpoint);
    match former {
        Some(_) if rail != own => {
            ledger.errands.push_back(Errand::Break(rail));
            return Ok(());
        }
        Some(former) if former == own => return Err(Violation("the same part twice")),
        Some(former) => ledger.errands.push_back(Errand::Break(former)),
        None => {}
    }
    let part = add_part(ledger, whole, rail, range).ok_or(Violation("a part outside its message"))?;
    let queued = rndv::matched(ledger, part, sender_op, exposed);
    ledger.release(part, queued);
    Ok(())
}

/// Whether a receive can take `range`: each part that it knows of is the same, or has no byte in common.
fn fits(ledger: &Ledger, whole: OpId, range: &Range<usize>) -> bool {
    let Then::Striped(stripes) = &ledger.ops[whole.0].then else { unreachable!("a message in parts") };
    let under_way = stripes.parts.iter().map(|part| range_of(&ledger.ops[part.0]));
    let mut known = stripes.arrived.iter().flatten().cloned().chain(under_way);
    !range.is_empty()
        && known.clone().count() < 2 * MOST_PARTS
        && known.all(|it| it == *range || it.end <= range.start || range.end <= it.start)
}

/// Takes the receiver's word on the part at `offset` of the send `to`. The word can come twice.
pub(crate) fn acknowledged(
    ledger: &mut Ledger,
    from: EndpointId,
    to: u64,
    offset: u64,
    verdict: Result<(), Status>,
) {
    let whole = OpId::from_bits(to);
    let is_its_send = |op: &&Op| {
        matches!(&op.then, Then::Striped(stripes) if stripes.arrived.is_none())
            && shares_peer(ledger, op, from)
    };
    let Some(own) = ledger.ops.get(whole.0).filter(is_its_send).map(|op| op.endpoint) else { return };
    let Some(id) = parts_at(ledger, whole, offset as usize).next() else { return };
    let Op { endpoint: rail, awaits, len, .. } = ledger.ops[id.0];
    if awaits == Awaits::Nothing || (from != own && from != rail) {
        return;
    }
    // On a rail, it says only that the receive is no more. What became of that is for the own lane to tell.
    let verdict = if from == own { verdict } else { Err(Status::Canceled) };
    if awaits == Awaits::Answer && verdict.is_ok() {
        ledger.endpoints[rail].counters.count(Protocol::RendezvousGet, len);
    }
    ledger.heard(id, verdict);
}

/// Passes the end of a part on to its whole.
pub(crate) fn part_ended(ledger: &mut Ledger, part: OpId) {
    let op = &ledger.ops[part.0];
    let (whole, rail, range, result) = (OpId::from_bits(op.cookie), op.endpoint, range_of(op), op.result);
    ledger.retire(part);
    let stripes = stripes(ledger, whole);
    stripes.parts.retain(|&mut it| it != part);
    let verdict = match stripes.arrived {
        Some(_) => part_received(ledger, whole, rail, range, result),
        None => part_sent(ledger, whole, rail, range, result),
    };
    ledger.release(whole, verdict);
}

/// Offers a part again if its rail has failed. It returns what the part means for the whole.
fn part_sent(
    ledger: &mut Ledger,
    whole: OpId,
    rail: EndpointId,
    range: Range<usize>,
    result: Result<(), Status>,
) -> Result<(), Status> {
    let own = ledger.ops[whole.0].endpoint;
    if result.is_ok() || rail == own {
        return result;
    }
    ledger.ops[whole.0].result?;
    ledger.endpoints.alive(own)?;
    offer(ledger, whole, own, range);
    Ok(())
}

/// Counts a part and acknowledges it, or has its sender offer it again. It returns what the part means for the whole.
fn part_received(
    ledger: &mut Ledger,
    whole: OpId,
    rail: EndpointId,
    range: Range<usize>,
    result: Result<(), Status>,
) -> Result<(), Status> {
    let (own, len) = (ledger.ops[whole.0].endpoint, ledger.ops[whole.0].data.len());
    if result.is_err() && rail != own {
        ledger.errands.push_back(Errand::Break(rail));
    }
    let stripes = stripes(ledger, whole);
    if result.is_ok() && !stripes.has(&range) {
        stripes.arrived.get_or_insert_default().push(range.clone());
    }
    let (to, is_whole) = (stripes.peer_op, stripes.arrived_len() == len && stripes.parts.is_empty());
    let verdict = match result {
        _ if stripes.has(&range) => Ok(()),
        Err(status) if rail == own => Err(status),
        _ => return Ok(()),
    };
    // The sender may change the bytes once it hears, so no other part may be reading them.
    if verdict.is_ok() && parts_at(ledger, whole, range.start).next().is_some() {
        return Ok(());
    }
    if is_whole || verdict.is_err() {
        ledger.ops[whole.0].awaits = Awaits::Nothing;
    }
    let header = Header::PartDone { to, offset: range.start as u64, status: Header::status(verdict) };
    verdict.and(ledger.follow_up(whole, Queue::Control, Work::Say { header, op: whole }))
}

/// Ends the whole. A receive succeeds if it has counted every byte, whatever became of its acknowledgements.
pub(crate) fn ended(ledger: &mut Ledger, whole: OpId, stripes: &Stripes) {
    let op = &mut ledger.ops[whole.0];
    if stripes.arrived.is_some() {
        op.result =
            if stripes.arrived_len() == op.data.len() { Ok(()) } else { op.result.and(Err(Status::Io)) };
    }
    ledger.complete(whole);
}

/// Breaks the rails on which parts of the operation `whole` are under way.
pub(crate) fn break_rails(ledger: &mut Ledger, whole: OpId) {
    let rails = ledger.ops[whole.0].parts().iter().map(|part| ledger.ops[part.0].endpoint);
    ledger.errands.extend(rails.map(Errand::Break));
}
