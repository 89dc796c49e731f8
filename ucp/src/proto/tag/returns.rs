//! Messages that keep their places in the queue while their bytes are on the way.
//!
//! That is so for one that goes back because nobody will look at the receive that matched it. If it is still arriving, it
//! goes on into the old receive's buffer, and is copied from there when it is whole. It is also so for one that is fetched
//! before any receive has matched it. The next receive waits for either.

use ucs::Status;
use ucs::mem::can_allocate;

use super::{assign, fetch, take_receive};
use crate::core::{Core, Cost, EndpointId, MessageId, Owner, Request, RequestId};
use crate::dt::Buffer;
use crate::matching::{Arrival, Body, Matcher};
use crate::proto::flow::credit;

const UNAWAITED: Body = Body::Returning { waiter: RequestId::NONE };

/// What a receive has learnt of its message.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    pub from: EndpointId,
    pub tag: u64,
    pub len: usize,
    /// Its place in the order of arrival, or in its stream.
    pub order: u64,
}

/// Makes a place for a message, which [`refill`] has to follow. Only if it `is_tagged` can receives match it.
/// `None` if there is no memory.
pub(crate) fn reopen(
    core: &mut Core,
    matcher: &mut Matcher,
    receipt: Receipt,
    is_tagged: bool,
) -> Option<MessageId> {
    let Receipt { from, tag, len, order } = receipt;
    if !matcher.unexpected.try_reserve(1) {
        ucs::error!("lost the message of a dropped receive, because there is no memory to keep it");
        return None;
    }
    let message = matcher
        .unexpected
        .set_aside(Arrival { tag, from, len, sender: RequestId::NONE, body: UNAWAITED }, order);
    if is_tagged {
        match_again(core, matcher, message, tag);
    }
    Some(message)
}

/// If the receive `id` only waits for a message that is being given back, cancels it and leaves the message to the next.
pub(crate) fn pass_on(
    core: &mut Core,
    matcher: &mut Matcher,
    id: RequestId,
    is_tagged: bool,
) -> Option<MessageId> {
    let (message, tag) = (matcher.waiters.remove(&id)?, core.requests[id].tag);
    core.abort(id, Status::Canceled);
    *matcher.unexpected.edit(message)?.2 = UNAWAITED;
    if is_tagged {
        match_again(core, matcher, message, tag);
    }
    Some(message)
}

/// Gives a message to the first posted receive that fits, or else leaves it for a later one.
fn match_again(core: &mut Core, matcher: &mut Matcher, message: MessageId, tag: u64) {
    match take_receive(core, matcher, tag) {
        Some(id) => await_return(core, matcher, message, id),
        None => matcher.unexpected.relist(message),
    }
}

/// Has the receive `id` wait for the bytes of such a message.
pub(super) fn await_return(core: &mut Core, matcher: &mut Matcher, message: MessageId, id: RequestId) {
    matcher.unexpected.unlist(message);
    let &Arrival { from, tag, len, .. } = matcher.unexpected.get(message).expect("a message that waits");
    let (order, _, body) = matcher.unexpected.edit(message).expect("a message that waits");
    (*body, core.requests[id].order) = (Body::Returning { waiter: id }, order);
    assign(core, matcher, id, (from, tag, len));
    matcher.waiters.insert(id, message);
}

/// Gives a reopened message its `bytes`, which with an error are not all. One that `is_lost`, as when its sender has died,
/// fails a receive that has it already and is hidden from any other.
pub(crate) fn refill(
    core: &mut Core,
    matcher: &mut Matcher,
    message: MessageId,
    (bytes, result): (Vec<u8>, Result<(), Status>),
    is_lost: bool,
) {
    let Some((_, is_listed, body)) = matcher.unexpected.edit(message) else { return };
    let Body::Returning { waiter } = std::mem::replace(body, Body::Returned(bytes, result)) else {
        unreachable!("a message is refilled once")
    };
    if waiter == RequestId::NONE && !(is_lost && is_listed) {
        return;
    }
    let (_, arrival) = matcher.unexpected.take(message).expect("a message that waits");
    matcher.waiters.remove(&waiter);
    if core.requests.get(waiter).is_some() {
        let written = arrival.read(|bytes| core.write(waiter, bytes));
        core.release(waiter, written);
    }
}

/// Fetches the messages that `from` has kept only for want of credit, for as long as `credit` and memory last, and returns
/// the credit that is left.
pub(in crate::proto) fn prefetch(
    core: &mut Core,
    matcher: &mut Matcher,
    from: EndpointId,
    mut credit: usize,
) -> usize {
    // As much again, for the requests and for whatever else arrives meanwhile.
    if credit == 0 || !can_allocate(credit.saturating_mul(2)) {
        return credit;
    }
    let mut position = 0;
    while let Some((message, len)) = matcher.unexpected.next_deferred(from, &mut position) {
        if len <= credit
            && let Ok(buffer) = core.make_room(from).and_then(|()| Buffer::owned(len))
        {
            credit -= len;
            core.endpoints[from].credit.buffered += Cost::tagged(len).payload;
            let id = core.add(from, Request::new(Owner::Message(message), buffer));
            fetch(core, id, matcher.unexpected.answer(message, UNAWAITED).into_state());
        }
    }
    credit
}

/// Gives such a message its bytes, or the reason that they could not be fetched. It then waits as an eager one does.
pub(crate) fn prefetched(
    core: &mut Core,
    matcher: &mut Matcher,
    (message, from): (MessageId, EndpointId),
    contents: (Vec<u8>, Result<(), Status>),
) {
    let len = contents.0.len();
    refill(core, matcher, message, contents, false);
    if let Some((_, _, body)) = matcher.unexpected.edit(message)
        && let Body::Returned(bytes, Ok(())) = body
    {
        *body = Body::Buffered(std::mem::take(bytes));
    } else {
        credit::released(core, from, len);
    }
}
