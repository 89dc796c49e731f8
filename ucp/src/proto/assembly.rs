//! The eager message that an endpoint is in the middle of receiving.
//!
//! A tagged one looks for its receive at each piece, and is buffered only until it finds one.

use ucs::Status;

use super::stall::{self, Budget};
use super::{credit, pieces};
use crate::am::ActiveMessage;
use crate::engine::inbound::{Landing, Payload, Violation};
use crate::engine::ledger::Ledger;
use crate::engine::notice::Notice;
use crate::engine::op::Then;
use crate::engine::{EndpointId, OpId};
use crate::tag::{self, Arrival, Body, Matcher};
use crate::wire::Header;
use crate::wireup::closing;

pub(crate) struct Assembly {
    /// The bytes still to come.
    missing: usize,
    target: Target,
}

enum Target {
    /// A receive, on which the assembly has a hold.
    Receive(OpId),
    Unmatched(Box<Unmatched>),
    /// A tagged message of which no piece has been taken yet.
    Announced {
        tag: u64,
        sender_op: u64,
    },
    Active(ActiveMessage),
}

struct Unmatched {
    tag: u64,
    sender_op: u64,
    len: usize,
    buffer: Vec<u8>,
}

fn begin(ledger: &mut Ledger, from: EndpointId, missing: usize, target: Target) -> Result<(), Violation> {
    let assembly = &mut ledger.endpoints[from].assembly;
    if assembly.is_some() {
        return Err(Violation("a message in the middle of another"));
    }
    *assembly = Some(Assembly { missing, target });
    Ok(())
}

pub(crate) fn begin_tagged(
    ledger: &mut Ledger,
    from: EndpointId,
    tag: u64,
    len: usize,
    sender_op: u64,
) -> Result<(), Violation> {
    if stall::exceeds(ledger, from, Budget::Tagged, credit::price(len)) {
        return Err(Violation("more data than it had credit for"));
    }
    begin(ledger, from, len, Target::Announced { tag, sender_op })
}

/// Goes on with an active message that lacks its last `missing` bytes.
pub(crate) fn begin_active(
    ledger: &mut Ledger,
    from: EndpointId,
    message: ActiveMessage,
    missing: usize,
) -> Result<(), Violation> {
    begin(ledger, from, missing, Target::Active(message))
}

/// Takes the next piece.
pub(crate) fn piece(
    ledger: &mut Ledger,
    matcher: &mut Matcher,
    from: EndpointId,
    payload: Payload<'_>,
) -> Result<Landing, Violation> {
    let fits = |assembly: &mut Assembly| payload.len() <= assembly.missing;
    let assembly =
        ledger.endpoints[from].assembly.take_if(fits).ok_or(Violation("a piece that no message lacks"))?;
    let (mut missing, mut target) = (assembly.missing, look_for_receive(ledger, matcher, from, assembly));
    let landing = match &mut target {
        Target::Receive(op) => pieces::land(ledger, *op, payload),
        _ if payload.rest > 0 => None,
        Target::Unmatched(message) => {
            message.buffer.reserve_exact(missing);
            message.buffer.extend_from_slice(payload.bytes);
            Some(Landing::Nothing)
        }
        Target::Active(message) => {
            if !message.extend(payload.bytes) {
                closing::out_of_memory(ledger, from, message.len());
                return Ok(Landing::Nothing);
            }
            Some(Landing::Nothing)
        }
        Target::Announced { .. } => unreachable!("it has looked for its receive"),
    };
    if landing.is_some() {
        missing -= payload.len();
    }
    match target {
        _ if missing > 0 => ledger.endpoints[from].assembly = Some(Assembly { missing, target }),
        Target::Receive(op) => ledger.release(op, Ok(())),
        Target::Unmatched(message) => {
            let Unmatched { tag, sender_op, len, buffer } = *message;
            matcher.keep(Arrival { tag, from, len, sender_op, body: Body::Buffered(buffer) });
        }
        Target::Active(message) => {
            ledger.endpoints[from].counters.count_received(message.len());
            ledger.notices.push_back(Notice::ActiveMessage(message));
        }
        Target::Announced { .. } => unreachable!("it has looked for its receive"),
    }
    Ok(landing.unwrap_or(Landing::Spill(Header::More {})))
}

fn look_for_receive(
    ledger: &mut Ledger,
    matcher: &mut Matcher,
    from: EndpointId,
    assembly: Assembly,
) -> Target {
    match assembly.target {
        Target::Announced { tag, sender_op } => {
            let len = assembly.missing;
            let Some(op) = matcher.take(ledger, tag) else {
                credit::buffered(ledger, from, len);
                return Target::Unmatched(Box::new(Unmatched { tag, sender_op, len, buffer: Vec::new() }));
            };
            credit::passed_through(ledger, from, len);
            tag::assign(ledger, op, from, tag, len, sender_op);
            Target::Receive(op)
        }
        Target::Unmatched(message) => {
            let Some(op) = matcher.take(ledger, message.tag) else { return Target::Unmatched(message) };
            credit::released(ledger, from, message.len);
            tag::assign(ledger, op, from, message.tag, message.len, message.sender_op);
            pieces::land(ledger, op, Payload { bytes: &message.buffer, rest: 0 });
            Target::Receive(op)
        }
        target => target,
    }
}

/// Drops the message under way, whose sender could not finish it and no longer waits for an answer.
pub(crate) fn abandon(ledger: &mut Ledger, from: EndpointId, verdict: Result<(), Status>) {
    match ledger.endpoints[from].assembly.take().map(|assembly| assembly.target) {
        Some(Target::Receive(op)) => {
            ledger.ops[op.0].then = Then::Complete;
            ledger.release(op, verdict.and(Err(Status::Io)));
        }
        Some(Target::Unmatched(message)) => credit::released(ledger, from, message.len),
        _ => {}
    }
}
