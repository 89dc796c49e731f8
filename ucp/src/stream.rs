//! An endpoint pair's two streams of bytes.
//!
//! Bytes wait in a backlog only while no receive is posted, and the sender stops when the backlog could be full.

use std::collections::VecDeque;

use ucs::Status;

use crate::Protocol;
use crate::data::{Sink, Source};
use crate::engine::endpoint::{Endpoint, Holder};
use crate::engine::inbound::Violation;
use crate::engine::ledger::Ledger;
use crate::engine::op::Op;
use crate::engine::work::{Queue, Sender, Step, Work};
use crate::engine::{EndpointId, OpId};
use crate::proto::credit::RETURN_FRACTION;
use crate::proto::pieces::{self, Wrapping};
use crate::wire::Header;

/// A stream can always have this much under way, however small the budget.
const LEAST_WINDOW: usize = 4096;
/// An empty backlog keeps no more room than this.
const IDLE_ROOM: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Stream {
    /// Bytes sent that the peer has not yet given credit back for.
    pub unreturned: usize,
    /// Bytes consumed that this side has not.
    owed: usize,
    backlog: VecDeque<u8>,
    /// Each holds its operation, which is content with any whole number of the unit beside it.
    receives: VecDeque<(OpId, usize)>,
    /// Whether its endpoint is in [`Ledger::readable`].
    is_listed: bool,
}

fn state(endpoint: &mut Endpoint) -> &mut Stream {
    endpoint.stream.get_or_insert_default()
}

/// How many bytes wait to be received.
pub(crate) fn backlog(endpoint: &Endpoint) -> usize {
    endpoint.stream.as_ref().map_or(0, |stream| stream.backlog.len())
}

/// Puts `id` in the queue for [`next_readable`], if it has bytes waiting and is not there already.
pub(crate) fn list_if_readable(ledger: &mut Ledger, id: EndpointId) {
    let Ledger { endpoints, readable, .. } = ledger;
    let stream = endpoints.get_mut(id).and_then(|endpoint| endpoint.stream.as_mut());
    let Some(stream) = stream.filter(|stream| !stream.is_listed && !stream.backlog.is_empty()) else {
        return;
    };
    stream.is_listed = true;
    // Where nobody asks, endpoints that have gone would pile up.
    if readable.len() > 2 * endpoints.len() {
        readable.retain(|&id| endpoints.get(id).is_some());
    }
    readable.push_back(id);
}

/// Takes the next of the user's endpoints with bytes waiting out of the queue.
pub(crate) fn next_readable(ledger: &mut Ledger) -> Option<EndpointId> {
    loop {
        let id = ledger.readable.pop_front()?;
        let Some(endpoint) = ledger.endpoints.get_mut(id) else { continue };
        state(endpoint).is_listed = false;
        if endpoint.holder == Holder::User && backlog(endpoint) > 0 {
            return Some(id);
        }
    }
}

pub(crate) fn queue_send(
    ledger: &mut Ledger,
    to: EndpointId,
    source: Source<'_>,
    cookie: u64,
) -> Result<OpId, Status> {
    ledger.endpoints.open(to)?.counters.count(Protocol::Stream, source.cursor.len());
    let op = ledger.insert(Op { unsent: true, ..Op::new(cookie, source.cursor) }, source.region);
    ledger.start(op, to, Queue::Stream, Work::Stream { op });
    Ok(op)
}

/// Sends as much of the next piece as there is credit for.
pub(crate) fn send(sender: &mut Sender<'_>, id: OpId) -> Step {
    let endpoint = &mut sender.ledger.endpoints[sender.endpoint];
    let most = (endpoint.peer.budget as usize).max(LEAST_WINDOW).saturating_sub(state(endpoint).unreturned);
    let before = sender.ledger.ops[id.0].data.remaining();
    if before == 0 {
        return Step::Over(Ok(()));
    } else if most == 0 {
        return Step::Stuck;
    }
    let step = pieces::send(
        sender,
        id,
        Wrapping { most, failure: |header, _| header, ..Wrapping::plain(|_| Header::Stream {}) },
    );
    let sent = before - sender.ledger.ops[id.0].data.remaining();
    state(&mut sender.ledger.endpoints[sender.endpoint]).unreturned += sent;
    step
}

/// Posts a receive, which completes once it is full or holds a whole number of `unit`s.
pub(crate) fn receive(
    ledger: &mut Ledger,
    from: EndpointId,
    sink: Sink<'_>,
    unit: usize,
    cookie: u64,
) -> Result<OpId, Status> {
    ledger
        .endpoints
        .get(from)
        .filter(|endpoint| endpoint.holder != Holder::Released)
        .ok_or(Status::NotConnected)?;
    let op = ledger.insert(Op { len: 0, ..Op::new(cookie, sink.cursor) }, None);
    ledger.bind(op, from);
    let stream = state(&mut ledger.endpoints[from]);
    stream.receives.push_back((op, unit.max(1)));
    let mut backlog = std::mem::take(&mut stream.backlog);
    let (front, back) = backlog.as_slices();
    let consumed = fill(ledger, from, [front, back]);
    backlog.drain(..consumed);
    if backlog.is_empty() {
        backlog.shrink_to(IDLE_ROOM);
    }
    let endpoint = &mut ledger.endpoints[from];
    state(endpoint).backlog = backlog;
    if endpoint.wiring.ended || endpoint.wiring.peer_left {
        let status = endpoint.error.as_ref().map_or(Status::ConnectionReset, ucs::Error::status);
        fail_receives(ledger, from, status);
    }
    if consumed > 0 {
        list_if_readable(ledger, from);
    }
    Ok(op)
}

/// Takes the whole backlog.
pub(crate) fn take(ledger: &mut Ledger, from: EndpointId) -> Result<Vec<u8>, Status> {
    let endpoint = ledger.endpoints.get_mut(from).ok_or(Status::NotConnected)?;
    let bytes = Vec::from(std::mem::take(&mut state(endpoint).backlog));
    if bytes.is_empty() {
        ledger.endpoints.alive(from)?;
    }
    consumed(ledger, from, bytes.len());
    Ok(bytes)
}

pub(crate) fn arrive(ledger: &mut Ledger, from: EndpointId, bytes: &[u8]) -> Result<(), Violation> {
    let window = window(ledger);
    let endpoint = &mut ledger.endpoints[from];
    endpoint.counters.count_received(bytes.len());
    if endpoint.holder == Holder::Released {
        consumed(ledger, from, bytes.len());
        return Ok(());
    }
    let left = &bytes[fill(ledger, from, [bytes, &[]])..];
    let backlog = &mut state(&mut ledger.endpoints[from]).backlog;
    if backlog.len() + left.len() > window {
        return Err(Violation("more data than it had credit for"));
    }
    backlog.extend(left);
    list_if_readable(ledger, from);
    Ok(())
}

/// Gives the bytes of `parts` to the posted receives, and returns how many they took.
fn fill(ledger: &mut Ledger, from: EndpointId, mut parts: [&[u8]; 2]) -> usize {
    let mut total = 0;
    while let Some(&(id, unit)) = state(&mut ledger.endpoints[from]).receives.front() {
        let op = &mut ledger.ops[id.0];
        let (filled, mut result) = (op.data.offset(), Ok(()));
        let reach = filled + parts.iter().map(|part| part.len()).sum::<usize>();
        // Bytes past the last whole unit are left for the next receive, unless this one has no whole unit yet.
        let end = if reach >= op.data.len() || reach < unit {
            reach.min(op.data.len())
        } else {
            reach - reach % unit
        };
        for part in &mut parts {
            let taken = part
                .split_off(..end.saturating_sub(op.data.offset()).min(part.len()))
                .expect("a length within the part");
            result = result.and(op.data.write(taken));
            total += taken.len();
        }
        op.len = op.data.offset();
        if op.data.remaining() > 0 && (op.len == 0 || !op.len.is_multiple_of(unit)) {
            break;
        }
        state(&mut ledger.endpoints[from]).receives.pop_front();
        ledger.release(id, result);
    }
    consumed(ledger, from, total);
    total
}

fn consumed(ledger: &mut Ledger, from: EndpointId, len: usize) {
    let lump = window(ledger) / RETURN_FRACTION;
    let stream = state(&mut ledger.endpoints[from]);
    stream.owed += len;
    if stream.owed >= lump {
        let stream = std::mem::take(&mut stream.owed) as u64;
        ledger.reply(from, Header::Credit { tag: 0, stream, offers: 0 });
    }
}

fn window(ledger: &Ledger) -> usize {
    ledger.context.config().unexpected_budget.0.max(LEAST_WINDOW)
}

/// Takes `op` out of the posted receives, and says whether it was there.
pub(crate) fn unpost(endpoint: &mut Endpoint, op: OpId) -> bool {
    let Some(stream) = &mut endpoint.stream else { return false };
    stream
        .receives
        .iter()
        .position(|&(posted, _)| posted == op)
        .and_then(|at| stream.receives.remove(at))
        .is_some()
}

/// Ends every posted receive, with the bytes that it has.
pub(crate) fn fail_receives(ledger: &mut Ledger, from: EndpointId, status: Status) {
    let receives = ledger.endpoints[from].stream.as_mut().map(|stream| std::mem::take(&mut stream.receives));
    receives.into_iter().flatten().for_each(|(op, _)| ledger.release(op, Err(status)));
}

/// Drops what nobody will read any more.
pub(crate) fn abandon(ledger: &mut Ledger, from: EndpointId) {
    if ledger.endpoints[from].stream.is_some() {
        fail_receives(ledger, from, Status::Canceled);
        drop(take(ledger, from));
    }
}
