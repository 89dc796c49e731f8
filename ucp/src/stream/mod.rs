//! An endpoint pair's two streams of bytes.
//!
//! Bytes wait in a backlog only while no receive is posted, and the sender stops when the backlog could be full.
//! Each stream ends on its own, when its writer shuts it or closes the endpoint.

mod receives;
mod returned;

use std::collections::VecDeque;

use receives::{Receive, Receives};
use returned::Returned;
use ucs::Status;

use crate::Protocol;
use crate::data::{Cursor, Sink, Source};
use crate::engine::endpoint::{Endpoint, Holder};
use crate::engine::inbound::Violation;
use crate::engine::ledger::Ledger;
use crate::engine::op::Op;
use crate::engine::work::{Queue, Sender, Step, Work};
use crate::engine::{EndpointId, OpId};
use crate::proto::credit::RETURN_FRACTION;
use crate::proto::pieces::{self, Wrapping};
use crate::proto::stall::{self, Budget};
use crate::wire::Header;
use crate::wireup::closing;

/// A stream can always have this much under way, however small the budget.
const LEAST_WINDOW: usize = 4096;
/// An empty backlog keeps no more room than this.
const IDLE_ROOM: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Stream {
    /// Bytes sent that the peer has not yet given credit back for.
    pub unreturned: usize,
    /// What the peer has stretched its window by.
    extra_window: usize,
    /// Bytes consumed that this side has not given credit back for.
    owed: usize,
    backlog: VecDeque<u8>,
    /// Where in the stream the backlog starts.
    position: u64,
    /// These bytes come before the backlog, and their credit has gone back already.
    returned: Returned,
    receives: Receives,
    /// How the incoming stream has ended, after the backlog: in good order, or cut off.
    read_end: Option<Result<(), Status>>,
    /// The same for the outgoing stream, after the sends that are queued.
    write_end: Option<Result<(), Status>>,
    /// Whether its endpoint is in [`Ledger::readable`].
    is_listed: bool,
}

fn state(endpoint: &mut Endpoint) -> &mut Stream {
    endpoint.stream.get_or_insert_default()
}

/// How many bytes wait to be received.
pub(crate) fn backlog(endpoint: &Endpoint) -> usize {
    endpoint.stream.as_ref().map_or(0, |stream| stream.backlog.len() + stream.returned.len())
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
    let endpoint = ledger.endpoints.open(to)?;
    if let Some(end) = state(endpoint).write_end {
        return Err(end.err().unwrap_or(Status::NotConnected));
    }
    endpoint.counters.count(Protocol::Stream, source.cursor.len());
    let op = ledger.insert(Op { unsent: true, ..Op::new(cookie, source.cursor) }, source.region);
    ledger.start(op, to, Queue::Ordered, Work::Stream { op });
    Ok(op)
}

/// Ends the outgoing stream, behind the sends that are queued.
pub(crate) fn queue_shutdown(ledger: &mut Ledger, to: EndpointId, cookie: u64) -> Result<OpId, Status> {
    (*state(ledger.endpoints.open(to)?).write_end.get_or_insert(Ok(())))?;
    let op = ledger.insert(Op::new(cookie, Cursor::EMPTY), None);
    ledger.start(op, to, Queue::Ordered, Work::Say { header: Header::StreamEnd { status: 0 }, op });
    Ok(op)
}

/// How many more bytes the peer has room for.
fn credit(endpoint: &mut Endpoint) -> usize {
    let window = window(endpoint.peer.budget as usize).saturating_add(state(endpoint).extra_window);
    window.saturating_sub(state(endpoint).unreturned)
}

/// Lets the outgoing stream have so many more bytes under way.
pub(crate) fn widen(endpoint: &mut Endpoint, extra: usize) {
    if let Some(stream) = &mut endpoint.stream {
        stream.extra_window = stream.extra_window.saturating_add(extra);
    }
}

/// How much of the incoming stream's window is taken.
pub(crate) fn outstanding(endpoint: &Endpoint) -> usize {
    endpoint.stream.as_ref().map_or(0, |stream| stream.backlog.len() + stream.owed)
}

/// Whether `work`, whose turn has come, is the stream's and has to wait for credit, or behind some that does.
#[inline]
pub(crate) fn has_to_wait(endpoint: &mut Endpoint, work: &Work) -> bool {
    let is_behind = |endpoint: &Endpoint| endpoint.queues.front(Queue::Stream).is_some();
    match work {
        Work::Stream { .. } => is_behind(endpoint) || credit(endpoint) == 0,
        Work::Say { header: Header::StreamEnd { .. }, .. } => is_behind(endpoint),
        _ => false,
    }
}

/// Sends as much of the next piece as there is credit for.
pub(crate) fn send(sender: &mut Sender<'_>, id: OpId) -> Step {
    let most = credit(&mut sender.ledger.endpoints[sender.endpoint]);
    let before = sender.ledger.ops[id.0].data.remaining();
    if let Some(Err(status)) = state(&mut sender.ledger.endpoints[sender.endpoint]).write_end {
        return Step::Over(Err(status));
    } else if before == 0 {
        return Step::Over(Ok(()));
    } else if most == 0 {
        stall::watch(sender.ledger, sender.ports, sender.endpoint);
        return Step::Stuck;
    }
    let step = pieces::send(
        sender,
        id,
        Wrapping { most, failure: |header, _| header, ..Wrapping::plain(|_| Header::Stream {}) },
    );
    let sent = before - sender.ledger.ops[id.0].data.remaining();
    state(&mut sender.ledger.endpoints[sender.endpoint]).unreturned += sent;
    let op = &sender.ledger.ops[id.0];
    if let Err(status) = if let Step::Over(result) = step { op.result.and(result) } else { Ok(()) }
        && op.data.offset() > 0
    {
        // Part of the send has gone, so whatever followed would be read as the rest of it.
        state(&mut sender.ledger.endpoints[sender.endpoint]).write_end = Some(Err(status));
        sender.ledger.reply(sender.endpoint, Header::StreamEnd { status: status.code() });
    }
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
    let endpoint = ledger.endpoints.get_mut(from).filter(|endpoint| endpoint.holder != Holder::Released);
    let number = state(endpoint.ok_or(Status::NotConnected)?).receives.try_reserve()?;
    let op = ledger.insert(Op { len: 0, tag: number, ..Op::new(cookie, sink.cursor) }, None);
    ledger.bind(op, from);
    state(&mut ledger.endpoints[from]).receives.push(Receive { op, unit: unit.max(1), room: sink.cursor });
    serve(ledger, from);
    Ok(op)
}

/// Gives the posted receives the bytes that wait, and fails those for which no more will come.
fn serve(ledger: &mut Ledger, from: EndpointId) {
    while let Some((position, mut bytes)) = state(&mut ledger.endpoints[from]).returned.pop() {
        let taken = fill(ledger, from, position, bytes.as_slices().into());
        bytes.drain(..taken);
        if !bytes.is_empty() {
            return state(&mut ledger.endpoints[from]).returned.insert(position + taken as u64, bytes);
        }
    }
    let mut backlog = std::mem::take(&mut state(&mut ledger.endpoints[from]).backlog);
    let taken = fill_in_turn(ledger, from, backlog.as_slices().into());
    backlog.drain(..taken);
    if backlog.is_empty() {
        backlog.shrink_to(IDLE_ROOM);
    }
    let endpoint = &mut ledger.endpoints[from];
    state(endpoint).backlog = backlog;
    if let Some(end) = state(endpoint).read_end {
        fail_receives(ledger, from, end.err().unwrap_or(Status::ConnectionReset));
    } else if endpoint.wiring.ended || endpoint.wiring.peer_left {
        let status = endpoint.error.as_ref().map_or(Status::ConnectionReset, ucs::Error::status);
        fail_receives(ledger, from, status);
    }
    if taken > 0 {
        list_if_readable(ledger, from);
    }
}

/// Puts back the `bytes` of a receive that is over, the first of which was at `position`.
pub(crate) fn give_back(
    ledger: &mut Ledger,
    from: EndpointId,
    position: u64,
    bytes: Result<Vec<u8>, Status>,
) {
    let Some(endpoint) = ledger.endpoints.get_mut(from).filter(|it| it.holder != Holder::Released) else {
        return;
    };
    let stream = state(endpoint);
    let kept = bytes.map(|bytes| stream.returned.restore(position, bytes));
    // A receive that is partly filled has later bytes, and so starts again.
    if let Some(Receive { op: id, room, .. }) = stream.receives.front()
        && let op = &mut ledger.ops[id.0]
        && op.len > 0
    {
        if let Ok(bytes) = room.read_back(op.len) {
            stream.returned.restore(op.order, bytes);
            (op.data, op.len) = (room, 0);
        } else {
            stream.receives.pop();
            ledger.release(id, Err(Status::Canceled));
        }
    }
    if let Err(status) = kept {
        // What follows the gap must not be read.
        let stream = state(&mut ledger.endpoints[from]);
        (stream.read_end, stream.backlog, stream.returned) =
            (Some(Err(status)), VecDeque::new(), Returned::default());
    }
    serve(ledger, from);
}

/// Takes the peer's word that it will write no more.
pub(crate) fn ended(ledger: &mut Ledger, from: EndpointId, verdict: Result<(), Status>) {
    state(&mut ledger.endpoints[from]).read_end.get_or_insert(verdict);
    serve(ledger, from);
}

/// Whether the peer has ended its stream in good order.
pub(crate) fn is_finished(endpoint: &Endpoint) -> bool {
    endpoint
        .stream
        .as_ref()
        .and_then(|stream| stream.read_end)
        .map_or(endpoint.wiring.peer_left, |end| end.is_ok())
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
    let endpoint = &mut ledger.endpoints[from];
    endpoint.counters.count_received(bytes.len());
    if endpoint.holder == Holder::Released || state(endpoint).read_end.is_some() {
        consumed(ledger, from, bytes.len());
        return Ok(());
    }
    let left = &bytes[fill_in_turn(ledger, from, [bytes, &[]])..];
    let len = state(&mut ledger.endpoints[from]).backlog.len() + left.len();
    if stall::exceeds(ledger, from, Budget::Stream, len) {
        return Err(Violation("more data than it had credit for"));
    }
    let backlog = &mut state(&mut ledger.endpoints[from]).backlog;
    if backlog.try_reserve(left.len()).is_err() && backlog.try_reserve_exact(left.len()).is_err() {
        closing::out_of_memory(ledger, from, len);
        return Ok(());
    }
    backlog.extend(left);
    list_if_readable(ledger, from);
    Ok(())
}

/// As [`fill`], for the next bytes that no receive has had yet.
fn fill_in_turn(ledger: &mut Ledger, from: EndpointId, parts: [&[u8]; 2]) -> usize {
    let position = state(&mut ledger.endpoints[from]).position;
    let taken = fill(ledger, from, position, parts);
    consumed(ledger, from, taken);
    taken
}

/// Gives the bytes of `parts`, which start at `position`, to the posted receives, and returns how many they took.
fn fill(ledger: &mut Ledger, from: EndpointId, position: u64, mut parts: [&[u8]; 2]) -> usize {
    let mut total = 0;
    while let Some(Receive { op: id, unit, .. }) = state(&mut ledger.endpoints[from]).receives.front() {
        let op = &mut ledger.ops[id.0];
        let (filled, mut result) = (op.data.offset(), Ok(()));
        let reach = filled + parts.iter().map(|part| part.len()).sum::<usize>();
        // Bytes past the last whole unit are left for the next receive, unless this one has no whole unit yet.
        let end = if reach >= op.data.len() || reach < unit {
            reach.min(op.data.len())
        } else {
            reach - reach % unit
        };
        if end > filled {
            let returned = &mut state(&mut ledger.endpoints[from]).returned;
            returned.note_run(&mut op.order, filled, position + total as u64);
        }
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
        op.tag = 0;
        state(&mut ledger.endpoints[from]).receives.pop();
        ledger.release(id, result);
    }
    total
}

fn consumed(ledger: &mut Ledger, from: EndpointId, len: usize) {
    let lump = window(ledger.context.config().unexpected_budget.0) / RETURN_FRACTION;
    if len > 0 {
        ledger.endpoints[from].credit.stalls = 0;
    }
    let stream = state(&mut ledger.endpoints[from]);
    (stream.owed, stream.position) = (stream.owed + len, stream.position + len as u64);
    if stream.owed >= lump {
        let stream = std::mem::take(&mut stream.owed) as u64;
        ledger.reply(from, Header::Credit { tag: 0, stream, lumps: 0 });
    }
}

/// How many bytes a stream may have under way to a worker with this budget.
pub(crate) fn window(budget: usize) -> usize {
    budget.max(LEAST_WINDOW)
}

/// Takes `op` out of the posted receives, and says whether it was there. Its tag is its `number` among them.
pub(crate) fn unpost(endpoint: &mut Endpoint, op: OpId, number: u64) -> bool {
    endpoint.stream.as_mut().is_some_and(|stream| stream.receives.remove(op, number))
}

/// Ends every posted receive, with the bytes that it has.
pub(crate) fn fail_receives(ledger: &mut Ledger, from: EndpointId, status: Status) {
    while let Some(Receive { op, .. }) =
        ledger.endpoints[from].stream.as_mut().and_then(|it| it.receives.pop())
    {
        ledger.ops[op.0].tag = 0;
        ledger.release(op, Err(status));
    }
}

/// Drops what nobody will read any more.
pub(crate) fn abandon(ledger: &mut Ledger, from: EndpointId) {
    if ledger.endpoints[from].stream.is_some() {
        fail_receives(ledger, from, Status::Canceled);
        drop(take(ledger, from));
    }
}
