//! Handing active messages to the client's handlers.
//!
//! No message is dropped for want of memory. The worker is starved instead: it delivers and polls no more, so that
//! senders wait, until the client has freed some.

use std::ptr;

use ucp::raw::{ActiveMessage, AmPayload, EndpointId, Span};
use ucs::Status;

use crate::abi::*;
use crate::loans::Lent;
use crate::worker::{Condition, Entered};

#[derive(Clone, Copy)]
pub enum Handler {
    Newer(
        unsafe extern "C" fn(
            *mut c_void,
            *const c_void,
            usize,
            *mut c_void,
            usize,
            *const ucp_am_recv_param_t,
        ) -> ucs_status_t,
    ),
    Older(unsafe extern "C" fn(*mut c_void, *mut c_void, usize, ucp_ep_h, c_uint) -> ucs_status_t),
}

/// A handler and its argument.
type Entry = (Handler, *mut c_void);

#[derive(Default)]
pub struct Handlers {
    /// Each id's entry.
    entries: Vec<Option<Entry>>,
    /// The next message, if there was no memory to deliver it with.
    stalled: Option<ActiveMessage>,
    has_warned: bool,
}

impl Handlers {
    #[inline(always)]
    fn get(&self, id: u16) -> Option<Entry> {
        *self.entries.get(usize::from(id))?
    }

    pub fn set(&mut self, id: u16, handler: Option<Handler>, arg: *mut c_void) -> Result<(), Status> {
        let (id, entries) = (usize::from(id), &mut self.entries);
        entries.try_reserve((id + 1).saturating_sub(entries.len())).map_err(|_| Status::NoMemory)?;
        entries.resize(entries.len().max(id + 1), None);
        entries[id] = handler.map(|handler| (handler, arg));
        Ok(())
    }
}

/// Whether there is memory for what one more message may leave behind.
fn has_room(worker: &mut Entered<'_>) -> bool {
    worker.loans().have_room() && worker.endpoints().make_room().is_ok()
}

#[cold]
fn starve(worker: &mut Entered<'_>) {
    worker.worker.set(Condition::Starved, true);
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

/// Lets a starved worker go on if there is memory now. Returns how many messages that has delivered.
pub unsafe fn resume(worker: &mut Entered<'_>) -> usize {
    if !has_room(worker) {
        return 0;
    }
    worker.worker.set(Condition::Starved, false);
    let Some(message) = worker.handlers().stalled.take() else { return 0 };
    // SAFETY: the client's handlers are as it said.
    unsafe { deliver(worker, message) };
    worker.handlers().stalled.is_none().into()
}

#[inline(never)]
fn keep_data(worker: &mut Entered<'_>, message: &mut ActiveMessage) {
    worker.loans().lend(message.take_data());
    starve_if_full(worker);
}

#[cold]
fn first_reply_handle(worker: &mut Entered<'_>, id: EndpointId) -> ucp_ep_h {
    let owner = worker.worker;
    let handle = worker.endpoints().record(owner, id).handle.as_ptr();
    starve_if_full(worker);
    handle
}

/// Runs the handler of `message`.
#[inline(always)]
pub unsafe fn deliver(worker: &mut Entered<'_>, mut message: ActiveMessage) {
    match (worker.handlers().get(message.id()), message.payload()) {
        (Some(handler), AmPayload::Arrived(bytes))
            if bytes.as_ptr().addr() & (worker.worker.settings.am_alignment - 1) == 0 =>
        {
            let data = bytes.as_ptr().cast_mut().cast();
            // SAFETY: the caller's promise.
            if unsafe { call(worker, handler, &message, data, Lent::Bytes(Span::of(bytes))) }
                == Some(UCS_INPROGRESS)
            {
                keep_data(worker, &mut message);
            }
            worker.engine().recycle(message);
        }
        // SAFETY: the client's handlers are as it said.
        _ => unsafe { deliver_apart(worker, message) },
    }
}

/// The same, where the message's own buffer cannot hold the data pointer.
#[inline(never)]
unsafe fn deliver_apart(worker: &mut Entered<'_>, message: ActiveMessage) {
    let (handler, payload) = (worker.handlers().get(message.id()), message.payload());
    let (handler, copy) = match (handler, payload) {
        (None, _) | (Some((Handler::Older(_), _)), AmPayload::Offered(_)) => {
            return refuse(worker, &message, handler.is_some());
        }
        (Some(handler), AmPayload::Arrived(bytes)) => {
            (handler, aligned_copy(bytes, worker.worker.settings.am_alignment))
        }
        (Some(handler), AmPayload::Offered(_)) => (handler, aligned_copy(&[], 1)),
    };
    let Some((storage, start)) = copy else {
        worker.handlers().stalled = Some(message);
        return starve(worker);
    };
    let lent = match payload {
        AmPayload::Arrived(bytes) => Lent::Bytes(Span::new(start, bytes.len())),
        AmPayload::Offered(offer) => Lent::Offer(offer),
    };
    // SAFETY: the client's handler is as it said, and `storage` holds the data until the loan ends.
    match (unsafe { call(worker, handler, &message, start.cast(), lent) }, lent) {
        (Some(UCS_INPROGRESS), _) => {
            worker.loans().keep(start.cast(), lent, storage);
            starve_if_full(worker);
        }
        (Some(answer), Lent::Offer(offer)) => {
            let refusal = (answer < UCS_OK).then(|| Status::from_code(answer).unwrap_or(Status::Rejected));
            worker.engine().discard(offer, refusal.map_or(Ok(()), Err));
        }
        _ => {}
    }
    worker.engine().recycle(message);
}

/// Calls a handler with `data` on loan, and gives its answer unless it has ended the loan itself.
#[inline(always)]
unsafe fn call(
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
            Some(record) => record.handle.as_ptr(),
            None => first_reply_handle(worker, message.endpoint()),
        };
    }
    worker.loans().begin_handler(data, lent);
    let (header, len) = (message.header(), message.len());
    // SAFETY: the client's callback, with no part of the worker borrowed.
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
    if let AmPayload::Offered(offer) = message.payload() {
        worker.engine().discard(offer, Err(Status::Rejected));
    }
}
