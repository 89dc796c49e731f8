//! The receiving of a stream. Bytes wait in a backlog only while no receive is posted.

use std::collections::VecDeque;

use ucs::Status;
use uct::Messages;

use super::{StreamData, StreamEnd, window};
use crate::core::{
    Core, Endpoint, EndpointId, Entry, Flags, Holder, Owner, Queue, RETURN_FRACTION, Request, RequestId,
    State, Violation,
};
use crate::dt::{Buffer, Cursor, Sink};
use crate::matching::stream::{Receive, Receives, Returned};
use crate::proto::flow::credit::Grant;
use crate::proto::flow::stall::{self, Budget};
use crate::proto::{Message, Payload, Receiver};
use crate::wire::{Encoded, Header};

/// An empty backlog keeps no more room than this.
const IDLE_ROOM: usize = 256 << 10;
/// Shorter messages are taken in faster all at once than each by a call of its own, though they are then copied twice.
const LEAST_LEFT: usize = 1 << 10;

/// The endpoints whose streams have bytes that the user has not been told of. Some may have gone.
#[derive(Default)]
struct Readable(VecDeque<EndpointId>);

/// An endpoint's incoming stream.
#[derive(Default)]
struct Incoming {
    /// Bytes consumed that this side has not given credit back for.
    owed: usize,
    backlog: VecDeque<u8>,
    /// Where in the stream the backlog starts.
    position: u64,
    /// These bytes come before the backlog, and their credit has gone back already.
    returned: Returned,
    receives: Receives,
    /// The last receive that a message has been [placed](place) in.
    placed: Option<RequestId>,
    /// How the incoming stream has ended, after the backlog: in good order, or cut off.
    read_end: Option<Result<(), Status>>,
    /// Whether its endpoint is in [`Readable`].
    is_listed: bool,
}

impl Incoming {
    /// Whether the next bytes to arrive are the next to be received, by a receive that has yet to be posted.
    #[inline]
    fn is_caught_up(&self) -> bool {
        self.backlog.is_empty()
            && self.returned.len() == 0
            && self.receives.front().is_none()
            && self.read_end.is_none()
    }
}

#[inline(always)]
fn state(endpoint: &mut Endpoint) -> &mut Incoming {
    endpoint.states.entry()
}

/// How many bytes wait to be received.
pub(crate) fn backlog(endpoint: &Endpoint) -> usize {
    endpoint.states.get::<Incoming>().map_or(0, |stream| stream.backlog.len() + stream.returned.len())
}

/// Whether a receive that waits for `len` bytes would end at once.
pub(crate) fn has(endpoint: &mut Endpoint, len: usize) -> bool {
    end(endpoint).is_some() || (backlog(endpoint) >= len && state(endpoint).receives.front().is_none())
}

/// If no more bytes will come, what a receive that wants more fails with.
fn end(endpoint: &mut Endpoint) -> Option<Status> {
    if let Some(end) = state(endpoint).read_end {
        return Some(end.err().unwrap_or(Status::ConnectionReset));
    }
    let status = || endpoint.error.as_ref().map_or(Status::ConnectionReset, ucs::Error::status);
    endpoint.flags.intersects(Flags::ENDED | Flags::PEER_LEFT).then(status)
}

/// Puts `id` in the queue for [`next_readable`], if it has bytes waiting and is not there already.
#[inline]
pub(crate) fn list_if_readable(core: &mut Core, id: EndpointId) {
    let Core { endpoints, states, .. } = core;
    let stream = endpoints.get_mut(id).and_then(|endpoint| endpoint.states.get_mut::<Incoming>());
    let Some(stream) = stream.filter(|stream| !stream.is_listed && !stream.backlog.is_empty()) else {
        return;
    };
    stream.is_listed = true;
    let Readable(readable) = states.entry();
    // Where nobody asks, endpoints that have gone would pile up.
    if readable.len() > 2 * endpoints.len() {
        readable.retain(|&id| endpoints.get(id).is_some());
    }
    readable.push_back(id);
}

/// Takes the next of the user's endpoints with bytes waiting out of the queue.
pub(crate) fn next_readable(core: &mut Core) -> Option<EndpointId> {
    loop {
        let id = core.states.entry::<Readable>().0.pop_front()?;
        let Some(endpoint) = core.endpoints.get_mut(id) else { continue };
        state(endpoint).is_listed = false;
        if endpoint.holder == Holder::User && backlog(endpoint) > 0 {
            return Some(id);
        }
    }
}

/// How much of the incoming stream's window is taken.
pub(crate) fn outstanding(endpoint: &Endpoint) -> usize {
    endpoint.states.get::<Incoming>().map_or(0, |stream| stream.backlog.len() + stream.owed)
}

/// Makes a [receive] into plain memory if the backlog ends that, and gives the position and the length of what it has taken.
#[inline]
pub(crate) fn receive_at_once(
    core: &mut Core,
    from: EndpointId,
    sink: Sink<'_>,
    unit: usize,
) -> Option<(u64, usize)> {
    let stream = core.endpoints.get_mut(from)?.states.get_mut::<Incoming>()?;
    let (mut room, waiting, position) = (sink.cursor.room()?.cursor(), stream.backlog.len(), stream.position);
    let len = if waiting >= room.len() { room.len() } else { waiting - waiting % unit.max(1) };
    // A backlog that is used up may have room to give back.
    if len == 0 || len == waiting || stream.receives.front().is_some() || stream.returned.len() > 0 {
        return None;
    }
    room.limit(len);
    let (front, back) = stream.backlog.as_slices();
    room.write(front).and_then(|()| if front.len() < len { room.write(back) } else { Ok(()) }).ok()?;
    stream.backlog.drain(..len);
    consumed(core, from, len);
    list_if_readable(core, from);
    Some((position, len))
}

/// The same from `messages` of `from`'s that are still with their transport, if no bytes come before them and the first ends
/// the receive. It takes only whole ones.
#[inline]
pub(crate) fn receive_unpolled(
    core: &mut Core,
    (from, mut messages): (EndpointId, impl Messages),
    sink: Sink<'_>,
    unit: usize,
) -> Option<(u64, usize)> {
    let endpoint =
        core.endpoints.get_mut(from).filter(|it| it.is_receptive() && it.holder == Holder::User)?;
    let position = endpoint.states.get::<Incoming>().filter(|stream| stream.is_caught_up())?.position;
    let mut room = sink.cursor.room()?.cursor();
    while let Some((StreamData {}, bytes)) = StreamData::read(messages.front())
        && ends_receive(&room, bytes.len(), unit.max(1))
    {
        room.write(bytes).expect("contiguous data takes any bytes");
        endpoint.counters.count_received(bytes.len());
        let rest = messages.consume();
        let Some(rest) = (if room.remaining() > 0 { rest() } else { None }) else { break };
        messages = rest;
    }
    let len = Some(room.offset()).filter(|&len| len > 0)?;
    consumed(core, from, len);
    Some((position, len))
}

/// Whether `len` more bytes fit into `room`, and leave its receive content.
#[inline]
fn ends_receive(room: &Cursor, len: usize, unit: usize) -> bool {
    len == room.remaining() || (len < room.remaining() && (room.offset() + len).is_multiple_of(unit))
}

/// Posts a receive, which completes once it is full or holds a whole number of `unit`s.
pub(crate) fn receive(
    core: &mut Core,
    from: EndpointId,
    sink: Sink<'_>,
    unit: usize,
    cookie: u64,
) -> Result<RequestId, Status> {
    let endpoint = core.endpoints.get_mut(from).filter(|endpoint| endpoint.holder != Holder::Released);
    let number = state(endpoint.ok_or(Status::NotConnected)?).receives.try_reserve()?;
    let mut request =
        Request::new(Owner::User { cookie }, Buffer::new(sink.cursor, sink.region, core.context()));
    request.len = 0;
    request.set_state(Posted(number));
    let id = core.add(from, request);
    state(&mut core.endpoints[from]).receives.push(Receive {
        request: id,
        unit: unit.max(1),
        room: sink.cursor,
    });
    serve(core, from);
    Ok(id)
}

/// Gives the posted receives the bytes that wait, and fails those for which no more will come.
fn serve(core: &mut Core, from: EndpointId) {
    while let Some((position, mut bytes)) = state(&mut core.endpoints[from]).returned.pop() {
        let taken = fill(core, from, position, bytes.as_slices().into());
        bytes.drain(..taken);
        if !bytes.is_empty() {
            return state(&mut core.endpoints[from]).returned.insert(position + taken as u64, bytes);
        }
    }
    let mut backlog = std::mem::take(&mut state(&mut core.endpoints[from]).backlog);
    let taken = fill_in_turn(core, from, backlog.as_slices().into());
    backlog.drain(..taken);
    if backlog.is_empty() {
        backlog.shrink_to(IDLE_ROOM);
    }
    let endpoint = &mut core.endpoints[from];
    state(endpoint).backlog = backlog;
    if let Some(status) = end(endpoint) {
        fail_receives(core, from, status);
    }
    if taken > 0 {
        list_if_readable(core, from);
    }
}

/// Puts back the `bytes` of a receive that is over, the first of which was at `position`.
pub(crate) fn give_back(core: &mut Core, from: EndpointId, position: u64, bytes: Result<Vec<u8>, Status>) {
    let Some(endpoint) = core.endpoints.get_mut(from).filter(|it| it.holder != Holder::Released) else {
        return;
    };
    let stream = state(endpoint);
    let kept = bytes.map(|bytes| stream.returned.restore(position, bytes));
    // A receive that is partly filled has later bytes, and so starts again.
    if let Some(Receive { request: id, room, .. }) = stream.receives.front()
        && let request = &mut core.requests[id]
        && request.len > 0
    {
        request.data.await_copies(true);
        if let Ok(bytes) = request.data.poll_copies(true).and_then(|_| room.read_back(request.len)) {
            stream.returned.restore(request.order, bytes);
            (*request.data, request.len) = (room, 0);
        } else {
            stream.receives.pop();
            core.release(id, Err(Status::Canceled));
        }
    }
    if let Err(status) = kept {
        // What follows the gap must not be read.
        let stream = state(&mut core.endpoints[from]);
        (stream.read_end, stream.backlog, stream.returned) =
            (Some(Err(status)), VecDeque::new(), Returned::default());
    }
    serve(core, from);
}

impl Message for StreamEnd {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        state(rx.endpoint()).read_end.get_or_insert(self.result);
        serve(rx.core, rx.from);
        Ok(())
    }
}

/// Whether the peer has ended its stream in good order.
pub(crate) fn is_finished(endpoint: &Endpoint) -> bool {
    endpoint
        .states
        .get::<Incoming>()
        .and_then(|stream| stream.read_end)
        .map_or(endpoint.is(Flags::PEER_LEFT), |end| end.is_ok())
}

/// Takes the whole backlog.
pub(crate) fn take(core: &mut Core, from: EndpointId) -> Result<Vec<u8>, Status> {
    let endpoint = core.endpoints.get_mut(from).ok_or(Status::NotConnected)?;
    let bytes = Vec::from(std::mem::take(&mut state(endpoint).backlog));
    if bytes.is_empty() {
        core.endpoints.alive(from)?;
    }
    consumed(core, from, bytes.len());
    Ok(bytes)
}

impl Message for StreamData {
    const PLACES: bool = true;

    fn receive(
        self,
        rx: &mut Receiver<'_>,
        payload @ Payload { bytes, .. }: Payload<'_>,
    ) -> Result<(), Violation> {
        if payload.rest > 0 {
            if place(rx, payload).is_none() {
                rx.spill(&Encoded::from(self), payload);
            }
            return Ok(());
        }
        let (core, from) = (&mut *rx.core, rx.from);
        let endpoint = &mut core.endpoints[from];
        endpoint.counters.count_received(bytes.len());
        if endpoint.holder == Holder::Released || state(endpoint).read_end.is_some() {
            consumed(core, from, bytes.len());
            return Ok(());
        }
        let is_awaited = state(endpoint).receives.front().is_some();
        let left = if is_awaited { &bytes[fill_in_turn(core, from, [bytes, &[]])..] } else { bytes };
        if left.is_empty() {
            rx.is_sated =
                bytes.len() >= LEAST_LEFT && state(&mut core.endpoints[from]).receives.front().is_none();
            return Ok(());
        }
        let len = state(&mut core.endpoints[from]).backlog.len() + left.len();
        if stall::exceeds(core, from, Budget::Stream, len) {
            return Err(Violation::NO_CREDIT);
        }
        let backlog = &mut state(&mut core.endpoints[from]).backlog;
        if backlog.try_reserve(left.len()).is_err() && backlog.try_reserve_exact(left.len()).is_err() {
            core.out_of_memory(from, len);
            return Ok(());
        }
        backlog.extend(left);
        list_if_readable(core, from);
        Ok(())
    }
}

/// Has a message that is still arriving read straight into the first receive, if it fits there and ends that. A receive that
/// may be given back has to be able to stop at any byte, and so takes none.
fn place(rx: &mut Receiver<'_>, payload: Payload<'_>) -> Option<()> {
    let Receive { request: id, unit, .. } = state(rx.endpoint()).receives.front()?;
    let (data, len) = (&rx.core.requests[id].data, payload.len());
    if !ends_receive(data, len, unit) || rx.matcher.gives_back || !rx.land(id, payload) {
        return None;
    }
    rx.endpoint().counters.count_received(len);
    let stream = state(rx.endpoint());
    stream.receives.pop();
    stream.placed = Some(id);
    rx.is_sated = stream.receives.front().is_none();
    rx.core.requests[id].set_state(Placed);
    consumed(rx.core, rx.from, len);
    rx.core.release(id, Ok(()));
    Some(())
}

/// A receive that such a message ends. Its bytes count only if all of them come.
struct Placed;

impl State for Placed {
    fn finish(&mut self, core: &mut Core, id: RequestId) {
        let request = &mut core.requests[id];
        if request.result.is_ok() {
            request.len = request.data.offset();
        }
    }
}

/// As [`fill`], for the next bytes that no receive has had yet.
fn fill_in_turn(core: &mut Core, from: EndpointId, parts: [&[u8]; 2]) -> usize {
    let position = state(&mut core.endpoints[from]).position;
    let taken = fill(core, from, position, parts);
    consumed(core, from, taken);
    taken
}

/// Gives the bytes of `parts`, which start at `position`, to the posted receives, and returns how many they took.
fn fill(core: &mut Core, from: EndpointId, position: u64, mut parts: [&[u8]; 2]) -> usize {
    let mut total = 0;
    while let Some(Receive { request: id, unit, .. }) = state(&mut core.endpoints[from]).receives.front() {
        let request = &mut core.requests[id];
        let (filled, mut result) = (request.data.offset(), Ok(()));
        let reach = filled + parts.iter().map(|part| part.len()).sum::<usize>();
        // Bytes past the last whole unit are left for the next receive, unless this one has no whole unit yet.
        let end = if reach >= request.data.len() || reach < unit {
            reach.min(request.data.len())
        } else {
            reach - reach % unit
        };
        if end > filled {
            let returned = &mut state(&mut core.endpoints[from]).returned;
            returned.note_run(&mut request.order, filled, position + total as u64);
        }
        for part in &mut parts {
            let taken = part
                .split_off(..end.saturating_sub(core.requests[id].data.offset()).min(part.len()))
                .expect("a length within the part");
            result = result.and(core.write(id, taken));
            total += taken.len();
        }
        let request = &mut core.requests[id];
        request.len = request.data.offset();
        if request.data.remaining() > 0 && (request.len == 0 || !request.len.is_multiple_of(unit)) {
            break;
        }
        state(&mut core.endpoints[from]).receives.pop();
        core.release(id, result);
    }
    total
}

#[inline]
fn consumed(core: &mut Core, from: EndpointId, len: usize) {
    let lump = window(core.context().config().unexpected_budget.0) / RETURN_FRACTION;
    if len > 0 {
        core.endpoints[from].credit.stalls = 0;
    }
    let stream = state(&mut core.endpoints[from]);
    (stream.owed, stream.position) = (stream.owed + len, stream.position + len as u64);
    if stream.owed >= lump {
        let stream = std::mem::take(&mut stream.owed);
        core.reply(from, Grant { tag: 0, stream, lumps: 0 });
    }
}

/// A posted receive, under its number among them.
struct Posted(u64);

impl State for Posted {
    fn cancel(&mut self, core: &mut Core, id: RequestId) -> bool {
        state(&mut core.endpoints[core.requests[id].endpoint]).receives.remove(id, self.0)
    }
}

/// Ends every posted receive, with the bytes that it has.
pub(crate) fn fail_receives(core: &mut Core, from: EndpointId, status: Status) {
    while let Some(Receive { request, .. }) =
        core.endpoints[from].states.get_mut::<Incoming>().and_then(|it| it.receives.pop())
    {
        core.release(request, Err(status));
    }
}

/// Drops what nobody will read any more. A receive that the transport is filling cannot be stopped, so a later flush waits for it.
pub(crate) fn abandon(core: &mut Core, from: EndpointId) {
    if let Some(&Incoming { placed, .. }) = core.endpoints[from].states.get() {
        if let Some(id) = placed.filter(|&id| core.requests.is_pending(id)) {
            core.queue(from, Queue::Ordered, Entry::Await(id));
        }
        fail_receives(core, from, Status::Canceled);
        drop(take(core, from));
    }
}
