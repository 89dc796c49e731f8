//! Sending a message without waiting for its receive: in one go if it is short, and otherwise in pieces.

use ucs::Status;
use uct::{Ep, Post, Token};

use super::credit::Cost;
use super::pieces::{self, Wrapping};
use super::{credit, replay};
use crate::Protocol;
use crate::data::Cursor;
use crate::engine::endpoint::Endpoint;
use crate::engine::ledger::Ledger;
use crate::engine::notice::{Completion, Posted};
use crate::engine::op::Op;
use crate::engine::port::{Lane, Port};
use crate::engine::work::{Sender, Step};
use crate::engine::{EndpointId, OpId};
use crate::wire::Header;

/// A message that may be short enough to go straight into the transport.
#[derive(Clone, Copy)]
pub(crate) struct Short<'a> {
    pub header: Header,
    /// Bytes between the header and the data.
    pub prefix: &'a [u8],
    pub data: Cursor,
    pub cost: Cost,
    /// What to count it as.
    pub protocol: Protocol,
}

impl Short<'_> {
    /// Its length, header and all, if its data is contiguous and that is below `limit`.
    #[inline(always)]
    fn len_below(self, limit: usize) -> Option<usize> {
        Some(self.data.rest()?.len().saturating_add(self.header.len() + self.prefix.len()))
            .filter(|&len| len < limit)
    }

    /// The same for `lane`, with room to spare for a number.
    fn len_on(self, lane: Lane, ports: &[Port]) -> Option<usize> {
        self.len_below(lane.traits(ports).plan.short_below.saturating_sub(replay::OVERHEAD))
    }

    /// Pays for it and counts it, now that it has been taken.
    #[inline(always)]
    fn charge(self, endpoint: &mut Endpoint) {
        endpoint.credit.pay(self.cost);
        endpoint.counters.count(self.protocol, self.data.len());
    }

    /// Fills `out`, which is just as long as the message.
    #[inline(always)]
    fn write(self, out: &mut [u8]) -> usize {
        let (before, after) = self.header.write(out).split_at_mut(self.prefix.len());
        before.copy_from_slice(self.prefix);
        self.data.copy_contiguous(after);
        out.len()
    }

    #[inline(always)]
    pub fn tagged(tag: u64, data: Cursor) -> Self {
        Self {
            header: Header::Tag { tag },
            prefix: &[],
            data,
            cost: Cost::tagged(data.len()),
            protocol: Protocol::Short,
        }
    }
}

/// Hands a message to the lane if that takes it now, with no operation that the user hears of.
pub(crate) fn try_copy(
    ledger: &mut Ledger,
    ports: &mut [Port],
    to: EndpointId,
    short: Short<'_>,
) -> Result<Option<(Lane, Post)>, Status> {
    let endpoint = ledger.endpoints.open(to)?;
    let Some(lane) = endpoint.lane.filter(|_| endpoint.has_clear_way()) else { return Ok(None) };
    let heals = endpoint.healing.is_some();
    let len =
        if heals { short.len_on(lane, ports) } else { short.len_below(lane.traits(ports).plan.short_below) };
    let Some(len) = len.filter(|_| endpoint.credit.covers(short.cost)) else { return Ok(None) };
    // With no token, the lane knows that nobody will wait for it.
    let post = endpoint.send(lane.open(ports), len, Token::NONE, |out| short.write(out));
    let Ok(post @ (Post::Done | Post::InFlight)) = post else { return Ok(None) };
    short.charge(endpoint);
    // Only a post can show that a new lane is up.
    endpoint.wiring.connected();
    if !heals {
        endpoint.open_short_way(lane, ports);
    }
    ledger.endpoints.touch(to);
    Ok(Some((lane, post)))
}

/// The path of most messages: no queue, and no operation unless the transport holds the message back.
/// `None` if the message cannot go this way now, in which case nothing was done.
#[inline(always)]
pub(crate) fn try_short(
    ledger: &mut Ledger,
    ports: &mut [Port],
    to: EndpointId,
    short: Short<'_>,
    cookie: u64,
) -> Option<Posted> {
    ledger.make_room(EndpointId::NONE).ok()?;
    let id = ledger.next_op();
    let endpoint = ledger.endpoints.get_mut(to)?;
    let len = short.len_below(endpoint.short_below).filter(|_| endpoint.credit.covers(short.cost))?;
    let lane = endpoint.lane?;
    let post = lane.open(ports).send(
        len,
        id.token(),
        #[inline(always)]
        |out| short.write(out),
    );
    let posted = match post.ok()? {
        Post::Done => Posted::Done(Completion::immediate(cookie, to, short.data.len())),
        Post::InFlight => Posted::Pending(id),
        Post::Full => return None,
    };
    short.charge(endpoint);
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
        && let Some(len) = short.len_on(sender.lane, sender.ports)
    {
        let endpoint = &mut sender.ledger.endpoints[sender.endpoint];
        let post = endpoint.send(sender.lane.open(sender.ports), len, op.token(), |out| short.write(out));
        return sender.sent(op, post);
    }
    let (header, prefix) = first.map_or((Header::More {}, &[][..]), |header| (header, prefix));
    let step = pieces::send(sender, op, Wrapping { prefix, ..Wrapping::plain(|_| header) });
    if !matches!(step, Step::Stuck) {
        *first = None;
    }
    step
}
