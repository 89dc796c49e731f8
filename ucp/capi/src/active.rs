//! Handing active messages to the client's handlers.
//!
//! No message is dropped for want of memory. The worker is starved instead: it delivers and polls no more, so that
//! senders wait, until the client has freed some.

use std::ptr;

use ucp::raw::{ActiveMessage, AmPayload, EndpointId, Span};
use ucs::Status;

use crate::abi::*;
use crate::conditions::Condition;
use crate::handlers::{Entry, Handler};
use crate::loans::Lent;
use crate::worker::Entered;

/// Whether there is memory for what one more message may leave behind.
fn has_room(worker: &mut Entered<'_>) -> bool {
    worker.loans().have_room() && worker.endpoints().make_room().is_ok()
}

#[cold]
fn starve(worker: &mut Entered<'_>) {
    worker.worker.conditions.set(Condition::Starved, true);
    if !std::mem::replace(&mut worker.handlers().has_warned, true) {
        ucs::warn!(
            "memory is short, so senders will wait until active-message data is released (see `ulimit -v`)"
        );
    }
}

/// Follows a message that has left something behind.
fn starve_if_full(worker: &mut Entered<'_>) {
    if !has_room(worker) {
        starve(worker);
    }
}

/// Lets a starved worker go on if there is memory now. Says whether that has delivered a message.
///
/// # Safety
/// The promise about callbacks.
pub unsafe fn resume(worker: &mut Entered<'_>) -> bool {
    if !has_room(worker) {
        return false;
    }
    worker.worker.conditions.set(Condition::Starved, false);
    let Some(message) = worker.handlers().stalled.take() else { return false };
    // SAFETY: the promise about callbacks is passed on.
    unsafe { deliver(worker, message) };
    worker.handlers().stalled.is_none()
}

#[inline(never)]
fn keep_data(worker: &mut Entered<'_>, message: &mut ActiveMessage) {
    worker.loans().lend(message.take_data());
    starve_if_full(worker);
}

#[cold]
fn first_reply_handle(worker: &mut Entered<'_>, id: EndpointId) -> ucp_ep_h {
    let handle = worker.record(id).handle();
    starve_if_full(worker);
    handle
}

/// Runs the handler of `message`.
///
/// # Safety
/// The promise about callbacks.
#[inline(always)]
pub unsafe fn deliver(worker: &mut Entered<'_>, mut message: ActiveMessage) {
    match (worker.handlers().get(message.id()), message.payload()) {
        (Some(handler), AmPayload::Arrived(bytes))
            if bytes.as_ptr().addr() & (worker.worker.settings.am_alignment - 1) == 0 =>
        {
            let data = bytes.as_ptr().cast_mut().cast();
            // SAFETY: the handler is the client's, and the message holds the data until the loan ends or takes it.
            if unsafe { run_handler(worker, handler, &message, data, Lent::Bytes(Span::of(bytes))) }
                == Some(UCS_INPROGRESS)
            {
                keep_data(worker, &mut message);
            }
            worker.engine().recycle(message);
        }
        // SAFETY: the promise about callbacks is passed on.
        _ => unsafe { deliver_detached(worker, message) },
    }
}

/// The same, where the message's own buffer cannot hold the data pointer.
///
/// # Safety
/// The promise about callbacks.
#[inline(never)]
unsafe fn deliver_detached(worker: &mut Entered<'_>, message: ActiveMessage) {
    let (handler, payload) = (worker.handlers().get(message.id()), message.payload());
    let (handler, copy) = match (handler, payload) {
        (None, _) | (Some((Handler::Older(_), _)), AmPayload::Rendezvous(_)) => {
            return refuse(worker, &message, handler.is_some());
        }
        (Some(handler), AmPayload::Arrived(bytes)) => {
            (handler, aligned_copy(bytes, worker.worker.settings.am_alignment))
        }
        (Some(handler), AmPayload::Rendezvous(_)) => (handler, aligned_copy(&[], 1)),
    };
    let Some((storage, start)) = copy else {
        worker.handlers().stalled = Some(message);
        return starve(worker);
    };
    let lent = match payload {
        AmPayload::Arrived(bytes) => Lent::Bytes(Span::new(start, bytes.len())),
        AmPayload::Rendezvous(remote) => Lent::Rendezvous(remote),
    };
    // SAFETY: the handler is the client's, and `storage` holds the data until the loan ends.
    match (unsafe { run_handler(worker, handler, &message, start.cast(), lent) }, lent) {
        (Some(UCS_INPROGRESS), _) => {
            worker.loans().keep(start.cast(), lent, storage);
            starve_if_full(worker);
        }
        (Some(answer), Lent::Rendezvous(remote)) => {
            let refusal = (answer < UCS_OK).then(|| Status::from_code(answer).unwrap_or(Status::Rejected));
            worker.engine().discard(remote, refusal.map_or(Ok(()), Err));
        }
        _ => {}
    }
    worker.engine().recycle(message);
}

/// Calls a handler with `data` on loan, and gives its answer unless it has ended the loan itself.
///
/// # Safety
/// The promise about callbacks, and `data` stays valid for as long as the loan.
#[inline(always)]
unsafe fn run_handler(
    worker: &mut Entered<'_>,
    (handler, arg): Entry,
    message: &ActiveMessage,
    data: *mut c_void,
    lent: Lent,
) -> Option<ucs_status_t> {
    let flag =
        if let Lent::Bytes(_) = lent { UCP_AM_RECV_ATTR_FLAG_DATA } else { UCP_AM_RECV_ATTR_FLAG_RNDV };
    let mut param = ucp_am_recv_param_t { recv_attr: flag.into(), reply_ep: ptr::null_mut() };
    if message.wants_reply() {
        param.recv_attr |= u64::from(UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
        param.reply_ep = match worker.endpoints().get(message.endpoint()) {
            Some(record) => record.handle(),
            None => first_reply_handle(worker, message.endpoint()),
        };
    }
    worker.loans().begin_handler(data, lent);
    let (header, len) = (message.header(), message.len());
    // SAFETY: the client's callback gets its own argument, with no part of the worker borrowed.
    let answer = unsafe {
        match handler {
            Handler::Newer(handler) => {
                let start = if header.is_empty() { ptr::null() } else { header.as_ptr().cast() };
                handler(arg, start, header.len(), data, len, &param)
            }
            Handler::Older(handler) => handler(arg, data, len, param.reply_ep, UCP_CB_PARAM_FLAG_DATA),
        }
    };
    worker.loans().end_handler().then_some(answer)
}

/// An allocation, never empty, and where in it the bytes start.
fn aligned_copy(bytes: &[u8], alignment: usize) -> Option<(Vec<u8>, *mut u8)> {
    let mut storage = Vec::<u8>::new();
    storage.try_reserve_exact(bytes.len() + alignment).ok()?;
    let lead = storage.as_ptr().addr().wrapping_neg() % alignment;
    storage.resize(lead, 0);
    storage.extend_from_slice(bytes);
    let start = storage.as_mut_ptr().wrapping_add(lead);
    Some((storage, start))
}

/// Drops a message that no handler can take.
#[cold]
fn refuse(worker: &mut Entered<'_>, message: &ActiveMessage, has_handler: bool) {
    let why = if has_handler {
        "a handler from ucp_worker_set_am_handler cannot fetch data; send with UCP_AM_SEND_FLAG_EAGER"
    } else {
        "it has no handler"
    };
    ucs::warn!("an active message with id {} is dropped: {why}", message.id());
    if let AmPayload::Rendezvous(remote) = message.payload() {
        worker.engine().discard(remote, Err(Status::Rejected));
    }
}
