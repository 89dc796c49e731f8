//! An operation's data as a run of messages, and that run back into an operation's data.
#![allow(unsafe_code)]

use ucs::Status;
use ucs::mem::Access;
use uct::{Ep, Features, Local, Post, RegisterFlags, Slot};

use super::replay;
use crate::engine::inbound::{Landing, Payload, Violation};
use crate::engine::ledger::Ledger;
use crate::engine::op::{Awaits, Op, Then};
use crate::engine::port::Traits;
use crate::engine::work::{Sender, Step};
use crate::engine::{EndpointId, OpId};
use crate::wire::Header;

/// How to wrap the next piece of an operation's data.
pub(crate) struct Wrapping<'a, H> {
    /// The header, given whether the piece is known to end the data, and to be good.
    pub header: H,
    /// Bytes between the header and the piece.
    pub prefix: &'a [u8],
    /// The most that the piece may hold.
    pub most: usize,
    /// What to send instead if the data cannot be read.
    pub failure: fn(Header, Status) -> Header,
}

impl<H: Fn(bool) -> Header> Wrapping<'_, H> {
    /// With no prefix and no limit. A failure abandons whatever eager message is under way.
    pub fn plain(header: H) -> Self {
        Self {
            header,
            prefix: &[],
            most: usize::MAX,
            failure: |_, status| Header::Abandon { status: status.code() },
        }
    }
}

/// Sends the next piece of `id`'s data, which may be empty.
pub(crate) fn send(
    sender: &mut Sender<'_>,
    id: OpId,
    wrapping: Wrapping<'_, impl Fn(bool) -> Header>,
) -> Step {
    let traits = sender.lane.traits(sender.ports);
    let may_lend = wrapping.prefix.is_empty() && sender.ledger.endpoints[sender.endpoint].healing.is_none();
    let step = match may_lend.then(|| zero_copy_piece(traits, &mut sender.ledger.ops[id.0])).flatten() {
        Some(piece) => send_in_place(sender, id, piece, &wrapping),
        None => send_copy(sender, id, &wrapping),
    };
    let op = &sender.ledger.ops[id.0];
    match step {
        Step::Over(Ok(())) if op.data.remaining() > 0 && op.result.is_ok() => Step::More,
        step => step,
    }
}

/// How much of `remaining` bytes goes into a piece with this much `room`.
fn cut(remaining: usize, room: usize) -> usize {
    /// No piece ends inside an element of a basic type, which MPICH cannot unpack in two parts.
    const ELEMENT: usize = 32;

    if remaining <= room || room < ELEMENT { remaining.min(room) } else { room / ELEMENT * ELEMENT }
}

/// The most that the next zero-copy send can take, if one pays.
fn zero_copy_piece(traits: &Traits, op: &mut Op) -> Option<Local<'static>> {
    if op.data.remaining() < traits.plan.zcopy_from
        || (op.served_memory().is_some() && !traits.has(Features::PLACEMENT))
    {
        return None;
    }
    let unregistered = traits.needs_keys() && op.registration().is_none();
    if unregistered && op.data.offset() == 0 {
        traits.register(op, Access::LOCAL_READ, RegisterFlags::empty());
    }
    super::transfer::local_run(op, traits.caps.max_zcopy - uct::Caps::MAX_HEADER)
        .filter(|piece| piece.key.is_some() || !traits.needs_keys())
}

fn send_in_place(
    sender: &mut Sender<'_>,
    id: OpId,
    piece: Local<'_>,
    wrapping: &Wrapping<'_, impl Fn(bool) -> Header>,
) -> Step {
    let op = &sender.ledger.ops[id.0];
    let mut piece = Local::new(
        piece.span.slice(0, cut(op.data.remaining(), piece.span.len()).min(wrapping.most)),
        piece.key,
    );
    piece.gate = op.served_memory().map(|memory| &memory.gate);
    let header = (wrapping.header)(piece.span.len() == op.data.remaining() && piece.gate.is_none());
    let mut bytes = [0; uct::Caps::MAX_HEADER];
    header.write(&mut bytes);
    let len = piece.span.len();
    // SAFETY: the operation's memory and registration stay until the post has released its hold.
    let post =
        unsafe { sender.lane.open(sender.ports).send_zcopy(&bytes[..header.len()], piece, id.token()) };
    let step = sender.sent(id, post);
    if let Step::Over(Ok(())) = step {
        sender.ledger.ops[id.0].data.skip(len);
    }
    step
}

fn send_copy(sender: &mut Sender<'_>, id: OpId, wrapping: &Wrapping<'_, impl Fn(bool) -> Header>) -> Step {
    /// Enough for the header that reports a failure.
    const LEAST_ROOM: usize = 16;

    let traits = sender.lane.traits(sender.ports);
    let (op, endpoint) = (&mut sender.ledger.ops[id.0], &mut sender.ledger.endpoints[sender.endpoint]);
    let header_len = (wrapping.header)(false).len();
    let front = header_len + wrapping.prefix.len();
    let room = traits.plan.piece_len(op.data.len()).min(traits.caps.max_send - front - replay::OVERHEAD);
    let len = cut(op.data.remaining(), room).min(wrapping.most);
    let gate = op.served_memory().map(|memory| memory.gate.clone());
    let slot = endpoint.reserve(sender.lane.open(sender.ports), (front + len).max(LEAST_ROOM), id.token());
    let post = slot.map(|slot| {
        let Some(mut slot) = slot else { return Post::Full };
        let (copier, out) = (slot.copier(), slot.bytes());
        let pass = gate.as_ref().map(|gate| gate.enter().ok_or(Status::InvalidAddress)).transpose();
        let (header, sent) =
            match op.result.and(pass).and_then(|_pass| op.data.read_by(copier, &mut out[front..front + len]))
            {
                Ok(count) => {
                    out[header_len..front].copy_from_slice(wrapping.prefix);
                    let last = op.data.remaining() == 0;
                    if let (Then::Served { to }, true) = (&mut op.then, last) {
                        // The gate was open for this piece, so it was for all before it: no verdict has to follow.
                        *to = if op.holds == 1 { 0 } else { *to };
                    }
                    ((wrapping.header)(last && !matches!(op.then, Then::Served { to: 1.. })), front + count)
                }
                Err(status) => {
                    op.fail(status);
                    op.awaits = Awaits::Nothing;
                    if let Then::Served { to } = &mut op.then {
                        *to = 0;
                    }
                    let header = (wrapping.failure)((wrapping.header)(false), status);
                    (header, header.len())
                }
            };
        header.write(out);
        slot.commit(sent)
    });
    sender.sent(id, post)
}

/// Sends the next piece that the peer's operation `to` asked for.
pub(crate) fn send_data(sender: &mut Sender<'_>, id: OpId, to: u64) -> Step {
    let failure = |header, status| match header {
        Header::Data { to, .. } => Header::done(to, Err(status)),
        _ => unreachable!("the header is the one below"),
    };
    send(
        sender,
        id,
        Wrapping { failure, ..Wrapping::plain(|last| Header::Data { to, last: u8::from(last) }) },
    )
}

/// Writes a piece into `id`'s data. `None` if part of it has yet to arrive and the data is not contiguous.
pub(crate) fn land(ledger: &mut Ledger, id: OpId, payload: Payload<'_>) -> Option<Landing> {
    let op = &mut ledger.ops[id.0];
    if payload.rest > 0 {
        op.data.rest()?;
    }
    if let Err(status) = op.data.write(payload.bytes) {
        op.fail(status);
    }
    let Some(room) = op.data.rest().filter(|_| payload.rest > 0) else { return Some(Landing::Nothing) };
    op.data.skip(payload.rest);
    op.holds += 1;
    Some(Landing::Place { op: id, span: room.slice(0, room.len().min(payload.rest)) })
}

pub(crate) fn data_arrived(
    ledger: &mut Ledger,
    from: EndpointId,
    to: u64,
    last: bool,
    payload: Payload<'_>,
) -> Result<Landing, Violation> {
    let (id, _) = ledger
        .awaiting(from, to, &[Awaits::Data, Awaits::Written])
        .ok_or(Violation("data that nothing waits for"))?;
    let Some(landing) = land(ledger, id, payload) else {
        return Ok(Landing::Spill(Header::Data { to, last: last.into() }));
    };
    ledger.endpoints[from].counters.received_bytes += payload.len() as u64;
    if last {
        let whole = ledger.ops[id.0].data.remaining() == 0;
        ledger.heard(id, if whole { Ok(()) } else { Err(Status::Io) });
    }
    Ok(landing)
}
