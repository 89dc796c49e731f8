//! Giving tagged messages to their receives, whichever protocol brings the bytes.
//!
//! A message is matched when its envelope arrives, or if it is buffered, when its last fragment has. No later message of
//! its sender can come between, so each sender's messages match in the order sent.

pub(crate) mod returns;

use ucs::Status;
use ucs::mem::MemoryType;

use super::flow::credit;
use super::fragments::Fin;
use super::{Handler, Message, Payload, Proto, Receiver};
use crate::core::{
    AnyState, Awaits, Completion, Core, EndpointId, Entry, Flags, INLINE_LEN, LaneId, MessageId, Notice,
    Owner, Queue, Request, RequestId, State, Violation, boxed,
};
use crate::dt::{Buffer, Sink};
use crate::matching::{Arrival, Body, Matcher, Plain, Receive};
use crate::wire::headers;

headers! {
    /// Takes back a tagged message, if no receive has matched it.
    11 => Withdraw { from: RequestId },
}

pub(crate) struct Withdrawal;

impl Proto for Withdrawal {
    const MESSAGES: &[Handler] = &[Handler::of::<Withdraw>()];
}

/// Asks for a send back, if it waits for its receive and `may` still be.
pub(super) fn withdraw(core: &mut Core, id: RequestId, may: &mut bool) {
    let Request { endpoint, awaits, .. } = core.requests[id];
    if awaits != Awaits::Nothing && std::mem::take(may) {
        // Behind the message itself, which may still be going out in fragments.
        core.queue(endpoint, Queue::Ordered, Entry::Message(Withdraw { from: id }.into(), RequestId::NONE));
    }
}

impl Message for Withdraw {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        if let Some(message) = rx.matcher.unexpected.find_sent(rx.from, self.from) {
            discard(rx.core, rx.matcher, message, Err(Status::Canceled));
        }
        Ok(())
    }
}

/// Whether the user's messages from this peer are dropped. If so, a `sender` that waits is told.
#[inline]
pub(super) fn is_dropped(rx: &mut Receiver<'_>, sender: RequestId) -> bool {
    let is_dropped = rx.endpoint().is(Flags::DROPS_MESSAGES);
    if is_dropped && sender != RequestId::NONE {
        rx.core.reply(rx.from, Fin { to: sender, result: Err(Status::ConnectionReset) });
    }
    is_dropped
}

fn add_receive(core: &mut Core, sink: Sink<'_>, cookie: u64) -> RequestId {
    let data = Buffer::new(sink.cursor, sink.region, core.context());
    core.requests.insert(Request::new(Owner::User { cookie }, data))
}

/// Posts a receive for which no message waits.
#[inline]
pub(crate) fn post(
    core: &mut Core,
    matcher: &mut Matcher,
    (tag, mask): (u64, u64),
    sink: Sink<'_>,
    cookie: u64,
) -> RequestId {
    let plain = Plain::of(sink, cookie);
    let id = if plain.is_some() { core.requests.reserve() } else { add_receive(core, sink, cookie) };
    matcher.posted.push(tag, mask, id, plain);
    id
}

/// The request of a receive that is no longer posted.
fn request_of(core: &mut Core, receive: Receive) -> RequestId {
    if let Some(Plain { cookie, room }) = receive.plain {
        core.requests.fill(receive.request, Request::new(Owner::User { cookie }, room.cursor()));
    }
    receive.request
}

/// Takes the receive that a message with `tag` goes to. It has one hold.
pub(super) fn take_receive(core: &mut Core, matcher: &mut Matcher, tag: u64) -> Option<RequestId> {
    let id = request_of(core, matcher.posted.take(tag)?);
    core.requests[id].order = matcher.posted.arrivals;
    Some(id)
}

/// Ends a receive, if it is still posted.
pub(crate) fn cancel(core: &mut Core, matcher: &mut Matcher, id: RequestId) {
    if let Some(receive) = matcher.posted.remove(id) {
        request_of(core, receive);
        core.requests[id].len = 0;
        core.abort(id, Status::Canceled);
    }
}

/// Gives a receive its envelope: the message's endpoint, tag and length.
pub(super) fn assign(
    core: &mut Core,
    matcher: &mut Matcher,
    id: RequestId,
    (from, tag, len): (EndpointId, u64, usize),
) {
    let request = &mut core.requests[id];
    (request.tag, request.len) = (tag, len);
    if let Owner::User { cookie } = request.owner {
        matcher.tees.widen(&mut request.data, cookie, len);
    }
    core.bind(id, from);
}

/// Has a receive tell its `sender`, unless that is none, once it has the bytes.
pub(super) fn acknowledge_later(core: &mut Core, id: RequestId, sender: RequestId) {
    struct Acknowledge(RequestId);

    impl State for Acknowledge {
        fn finish(&mut self, core: &mut Core, id: RequestId) {
            core.acknowledge(id, Fin { to: self.0, result: Ok(()) });
        }
    }

    if sender != RequestId::NONE {
        core.requests[id].set_state(Acknowledge(sender));
    }
}

/// Takes a whole message whose sender waits for nothing.
pub(super) fn arrive_whole(rx: &mut Receiver<'_>, tag: u64, bytes: &[u8]) {
    let (from, len) = (rx.from, bytes.len());
    let Some(receive) = rx.matcher.posted.take(tag) else {
        credit::buffered(rx.core, from, len);
        let arrival = |body| Arrival { tag, from, len, sender: RequestId::NONE, body };
        if len <= INLINE_LEN {
            let mut inline = [0; INLINE_LEN];
            inline[..len].copy_from_slice(bytes);
            return rx.matcher.keep(arrival(Body::Inline(inline)));
        }
        let buffer = rx.matcher.payloads.copy_of(bytes);
        return rx.matcher.keep(arrival(Body::Buffered(buffer)));
    };
    let (id, order) = (receive.request, rx.matcher.posted.arrivals);
    if let Some(Plain { cookie, room }) = receive.plain {
        let mut data = room.cursor();
        rx.matcher.tees.widen(&mut data, cookie, len);
        let written = data.write(bytes);
        let completion = Completion {
            result: data.outcome(len, written),
            tag,
            ..Completion::immediate(cookie, from, len)
        };
        rx.core.requests.retire(id);
        rx.core.notify(Notice::Completed(Completion { request: id, order, ..completion }));
    } else {
        rx.core.requests[id].order = order;
        assign(rx.core, rx.matcher, id, (from, tag, len));
        rx.land(id, Payload { bytes, rest: 0 });
        rx.core.release(id, Ok(()));
    }
    credit::passed_through(rx.core, from, len);
}

/// Takes the envelope of a message whose bytes are with the request `sender`. `body` is asked for only if it has to wait.
pub(super) fn arrive_remote<S: State>(
    rx: &mut Receiver<'_>,
    (tag, len, sender): (u64, usize, RequestId),
    state: S,
    body: fn(S) -> Body,
) {
    if is_dropped(rx, sender) {
        return;
    }
    if let Some(id) = take_receive(rx.core, rx.matcher, tag) {
        assign(rx.core, rx.matcher, id, (rx.from, tag, len));
        fetch(rx.core, id, Some(boxed(state)));
    } else {
        rx.matcher.keep(Arrival { tag, from: rx.from, len, sender, body: body(state) });
    }
}

/// Starts a receive on the `state` that fetches its bytes, and drops its hold.
fn fetch(core: &mut Core, id: RequestId, state: Option<AnyState>) {
    let request = &mut core.requests[id];
    request.data.limit(request.len);
    request.state = state;
    if let Some(endpoint) = core.endpoints.get_mut(request.endpoint) {
        (endpoint.counters.received_messages, endpoint.credit.stalls) =
            (endpoint.counters.received_messages + 1, 0);
    }
    core.queue_step(id, LaneId::MESSAGES, Queue::Control);
    core.release(id, Ok(()));
}

/// Receives a message that is all here and whose sender waits for nothing, into the host's memory. Any other is left.
#[inline(always)]
pub(crate) fn receive_whole(
    core: &mut Core,
    matcher: &mut Matcher,
    message: MessageId,
    sink: Sink<'_>,
    cookie: u64,
) -> Option<Completion> {
    let arrival = matcher.unexpected.get(message)?;
    if arrival.bytes().is_none()
        || arrival.sender != RequestId::NONE
        || sink.memory_type() != MemoryType::Host
    {
        return None;
    }
    let (&Arrival { from, tag, len, .. }, mut data) = (arrival, sink.cursor);
    release_credit(core, arrival);
    matcher.tees.widen(&mut data, cookie, arrival.len);
    let written = arrival.read(|bytes| data.write(bytes));
    let order = matcher.unexpected.discard(message, &mut matcher.payloads)?;
    Some(Completion {
        result: data.outcome(len, written),
        tag,
        order,
        ..Completion::immediate(cookie, from, len)
    })
}

/// Receives any message that waits, unless it has been received or discarded before. The request may already be over.
pub(crate) fn receive(
    core: &mut Core,
    matcher: &mut Matcher,
    message: MessageId,
    sink: Sink<'_>,
    cookie: u64,
) -> Result<RequestId, Status> {
    let arrival =
        matcher.unexpected.get(message).filter(|it| !it.is_awaited()).ok_or(Status::InvalidParam)?;
    core.make_room(arrival.from)?;
    if let Body::Returning { .. } = arrival.body {
        let id = add_receive(core, sink, cookie);
        returns::await_return(core, matcher, message, id);
        return Ok(id);
    }
    let (order, arrival) = matcher.unexpected.take(message).expect("a message that waits");
    let envelope = (arrival.from, arrival.tag, arrival.len);
    release_credit(core, &arrival);
    let id = add_receive(core, sink, cookie);
    core.requests[id].order = order;
    assign(core, matcher, id, envelope);
    if arrival.bytes().is_none() {
        fetch(core, id, arrival.into_state());
    } else {
        acknowledge_later(core, id, arrival.sender);
        let written = arrival.read(|bytes| core.requests[id].data.write(bytes, &mut core.reuse));
        core.release(id, written);
    }
    Ok(id)
}

/// Drops a message unread. A sender that waits completes with `result`.
pub(crate) fn discard(
    core: &mut Core,
    matcher: &mut Matcher,
    message: MessageId,
    result: Result<(), Status>,
) {
    if matcher.unexpected.get(message).is_some_and(Arrival::is_awaited) {
        return;
    }
    let Some((_, arrival)) = matcher.unexpected.take(message) else { return };
    release_credit(core, &arrival);
    if arrival.sender != RequestId::NONE {
        core.reply(arrival.from, Fin { to: arrival.sender, result });
    }
}

/// Gives a message's sender back the credit that its payload holds.
#[inline]
fn release_credit(core: &mut Core, arrival: &Arrival) {
    if matches!(arrival.body, Body::Inline(_) | Body::Buffered(_)) {
        credit::released(core, arrival.from, arrival.len);
    }
}
