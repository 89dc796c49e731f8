//! An endpoint pair's two streams of bytes, and the sending of them.
//!
//! A sender stops when its receiver's backlog could be full. Each stream ends on its own, when its writer shuts it or
//! closes the endpoint.

mod receive;

pub(crate) use receive::*;
use ucs::Status;

use super::flow::stall;
use super::fragments::{self, Framing};
use super::{Handler, Proto};
use crate::core::{Cost, Endpoint, Operation, Protocol, Queue, RequestId, Sender, Short, State, Step};
use crate::dt::Cursor;
use crate::wire::headers;

headers! {
    /// The next bytes of the stream.
    13 => StreamData {},
    /// The stream has no more bytes. With an error, it was cut off in the middle of a send.
    25 => StreamEnd { result: Result<(), Status> },
}

/// A stream can always have this much under way, however small the budget.
const LEAST_WINDOW: usize = 4096;

pub(crate) struct Streams;

impl Proto for Streams {
    const MESSAGES: &[Handler] = &[Handler::of::<StreamData>(), Handler::of::<StreamEnd>()];

    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        match operation {
            Operation::Stream => {
                let len = tx.request(id).len;
                tx.endpoint().counters.count(Protocol::Stream, len);
                tx.submit(id, Write);
            }
            Operation::StreamEnd => tx.submit(id, Shutdown),
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// An endpoint's outgoing stream.
#[derive(Default)]
struct Outgoing {
    /// Bytes sent that the peer has not yet given credit back for.
    unreturned: usize,
    /// What the peer has stretched its window by.
    extra_window: usize,
    /// How it ends after the sends that have been posted: in good order, or cut off.
    end: Option<Result<(), Status>>,
}

impl Outgoing {
    /// How many more bytes it may have under way to a worker with this budget.
    fn room(&self, budget: u64) -> usize {
        window(budget as usize).saturating_add(self.extra_window).saturating_sub(self.unreturned)
    }
}

/// How many bytes a stream may have under way to a worker with this budget.
pub(super) fn window(budget: usize) -> usize {
    budget.max(LEAST_WINDOW)
}

/// Refuses a send on a stream that has ended.
pub(crate) fn check_open(endpoint: &Endpoint) -> Result<(), Status> {
    let end = endpoint.states.get::<Outgoing>().and_then(|stream| stream.end);
    end.map_or(Ok(()), |end| end.and(Err(Status::NotConnected)))
}

/// Refuses later sends, and fails if the stream has been cut off.
pub(crate) fn shut(endpoint: &mut Endpoint) -> Result<(), Status> {
    *endpoint.states.entry::<Outgoing>().end.get_or_insert(Ok(()))
}

/// Whether the stream is open, and `len` bytes fit its window and would pass none that has waited for room.
#[inline]
pub(crate) fn takes(endpoint: &mut Endpoint, len: usize) -> bool {
    let stream: &Outgoing = endpoint.states.entry();
    stream.end.is_none()
        && len <= stream.room(endpoint.peer.budget)
        && endpoint.lanes.first().is_none_or(|lane| lane.pending.front(Queue::Aside).is_none())
}

/// Takes `len` bytes of that window.
#[inline]
pub(crate) fn note_sent(endpoint: &mut Endpoint, len: usize) {
    endpoint.states.entry::<Outgoing>().unreturned += len;
}

pub(crate) fn short(data: Cursor) -> Short<'static, StreamData> {
    Short { header: StreamData {}, prefix: &[], data, cost: Cost::NOTHING, protocol: Protocol::Stream }
}

pub(super) fn credit_returned(endpoint: &mut Endpoint, len: usize) {
    if let Some(stream) = endpoint.states.get_mut::<Outgoing>() {
        stream.unreturned = stream.unreturned.saturating_sub(len);
    }
}

/// Lets the outgoing stream have so many more bytes under way.
pub(super) fn widen(endpoint: &mut Endpoint, extra: usize) {
    if let Some(stream) = endpoint.states.get_mut::<Outgoing>() {
        stream.extra_window = stream.extra_window.saturating_add(extra);
    }
}

/// Whether a request whose turn has come is behind some of the stream's that wait for credit.
fn is_behind(tx: &mut Sender<'_>) -> bool {
    tx.queue == Queue::Ordered && tx.lane().pending.front(Queue::Aside).is_some()
}

struct Write;

impl State for Write {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        let (before, endpoint) = (tx.request(id).data.remaining(), tx.endpoint());
        let stream: &Outgoing = endpoint.states.entry();
        let (most, end) = (stream.room(endpoint.peer.budget), stream.end);
        if is_behind(tx) || (most == 0 && tx.queue == Queue::Ordered) {
            return Step::Aside;
        } else if let Some(Err(status)) = end {
            return Step::Over(Err(status));
        } else if before == 0 {
            return Step::Over(Ok(()));
        } else if most == 0 {
            stall::watch(tx);
            return Step::Stuck;
        }
        let step =
            fragments::send(tx, id, Framing { most, ..Framing::new(|_| StreamData {}, |_| StreamData {}) });
        let request = &tx.core.requests[id];
        let endpoint = &mut tx.core.endpoints[tx.to];
        note_sent(endpoint, before - request.data.remaining());
        if let (Step::Over(_), result @ Err(_), 1..) = (&step, request.result, request.data.offset()) {
            // Part of the send has gone, so whatever followed would be read as the rest of it.
            endpoint.states.entry::<Outgoing>().end = Some(result);
            tx.core.reply(tx.to, StreamEnd { result });
        }
        step
    }
}

struct Shutdown;

impl State for Shutdown {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        if is_behind(tx) { Step::Aside } else { tx.say(id, StreamEnd { result: Ok(()) }, &[]) }
    }
}
