//! Sending a message without waiting for its receive: in one go if it is short, and otherwise in pieces.

use ucs::Status;
use uct::{Post, Token};

use super::credit::Cost;
use super::pieces::{self, Wrapping};
use super::{credit, replay};
use crate::engine::endpoint::Endpoint;
use crate::engine::express::{Completes, Short};
use crate::engine::ledger::Ledger;
use crate::engine::notice::{Completion, Posted};
use crate::engine::op::Op;
use crate::engine::port::{Lane, Port};
use crate::engine::work::{Sender, Step};
use crate::engine::{EndpointId, OpId};
use crate::wire::Header;

/// What a short message on the endpoint's lane has to be below, whatever is queued.
fn short_limit(endpoint: &Endpoint, ports: &[Port]) -> usize {
    let numbering = if endpoint.healing.is_some() { replay::OVERHEAD } else { 0 };
    endpoint.plan(ports).short_below.saturating_sub(numbering)
}

/// Hands a message to the lane if that takes it now, with no operation that the user hears of.
pub(crate) fn send_unheard(
    ledger: &mut Ledger,
    ports: &mut [Port],
    to: EndpointId,
    short: Short<'_>,
) -> Result<Option<(Lane, Post)>, Status> {
    let endpoint = ledger.endpoints.open(to)?;
    let may_go = endpoint.has_clear_way() && short.is_below(short_limit(endpoint, ports));
    let Some(lane) = endpoint.lane.filter(|_| may_go) else { return Ok(None) };
    // With no token, the lane knows that nobody will wait for it.
    let post = short.send(endpoint, ports, Completes::As(Token::NONE));
    let Ok(post @ (Post::Done | Post::InFlight)) = post else { return Ok(None) };
    endpoint.wiring.connected();
    if endpoint.healing.is_none() {
        endpoint.open_short_way(lane, ports);
    }
    ledger.endpoints.touch(to);
    Ok(Some((lane, post)))
}

/// Sends a message with no queue, and no operation unless the transport holds the message back.
/// `None` if the message cannot go this way now, in which case nothing was done.
#[inline(always)]
pub(crate) fn send_unqueued(
    ledger: &mut Ledger,
    ports: &mut [Port],
    to: EndpointId,
    short: Short<'_>,
    cookie: u64,
) -> Option<Posted> {
    ledger.make_room(EndpointId::NONE).ok()?;
    let id = ledger.next_op();
    let endpoint = ledger.endpoints.get_mut(to).filter(|endpoint| short.is_below(endpoint.short_below))?;
    let posted = match short.send(endpoint, ports, Completes::As(id.token())).ok()? {
        Post::Done => Posted::Done(Completion::immediate(cookie, to, short.data.len())),
        Post::InFlight => Posted::Pending(id),
        Post::Full => return None,
    };
    if !endpoint.marks.is_all() {
        ledger.endpoints.touch(to);
    }
    if let Posted::Pending(_) = posted {
        track(ledger, to, Op::new(cookie, short.data));
    }
    Some(posted)
}

#[inline(never)]
fn track(ledger: &mut Ledger, endpoint: EndpointId, op: Op) {
    let id = ledger.insert(op, None);
    ledger.bind(id, endpoint);
}

/// Sends the next piece of an eager message.
pub(crate) fn send(sender: &mut Sender<'_>, op: OpId, first: &mut Option<Header>, prefix: &[u8]) -> Step {
    let len = sender.ledger.ops[op.0].len;
    let cost = match first {
        None => return send_piece(sender, op, first, prefix),
        Some(Header::TagFirst { .. }) => Cost::tagged(len),
        Some(_) => Cost::active(prefix.len() + len),
    };
    credit::with_envelopes(sender, cost.envelopes, |sender| send_piece(sender, op, first, prefix))
}

fn send_piece(sender: &mut Sender<'_>, op: OpId, first: &mut Option<Header>, prefix: &[u8]) -> Step {
    // A short message that had to wait goes as it would have at once. Its receiver is behind, and that costs it least.
    if let Some(Header::TagFirst { tag, op: 0, .. }) = *first
        && let short = Short::tagged(tag, sender.ledger.ops[op.0].data)
        && let endpoint = &mut sender.ledger.endpoints[sender.endpoint]
        && short.is_below(short_limit(endpoint, sender.ports))
    {
        let paid = Short { cost: Cost::NOTHING, protocol: None, ..short };
        let post = paid.send(endpoint, sender.ports, Completes::As(op.token()));
        return sender.sent(op, post);
    }
    let (header, prefix) = first.map_or((Header::More {}, &[][..]), |header| (header, prefix));
    let step = pieces::send(sender, op, Wrapping { prefix, ..Wrapping::plain(|_| header) });
    if !matches!(step, Step::Stuck) {
        *first = None;
    }
    step
}
