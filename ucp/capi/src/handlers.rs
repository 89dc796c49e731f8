//! Handing active messages to the client's handlers, and the data that the client has on loan.
//!
//! C names a loan by its data pointer alone. A loan ends once: when its handler returns without keeping it, or when
//! the client receives or releases it, which it may do inside the handler whatever that then returns.

use std::ptr;

use hashbrown::HashMap;
use ucp::raw::{ActiveMessage, AmPayload, MessageId, Span};
use ucs::Status;

use crate::abi::*;
use crate::worker::Entered;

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

/// Each id's entry.
#[derive(Default)]
pub struct Handlers(Vec<Option<Entry>>);

impl Handlers {
    #[inline(always)]
    fn get(&self, id: u16) -> Option<Entry> {
        *self.0.get(usize::from(id))?
    }

    pub fn set(&mut self, id: u16, handler: Option<Handler>, arg: *mut c_void) {
        let id = usize::from(id);
        self.0.resize(self.0.len().max(id + 1), None);
        self.0[id] = handler.map(|handler| (handler, arg));
    }
}

/// What a data pointer stands for.
#[derive(Clone, Copy)]
pub enum Lent {
    Bytes(Span),
    /// Data that is still with its sender.
    Offer(MessageId),
}

/// A loan, and unless its handler is still running, the allocation that its pointer is in.
pub struct Loan {
    pub lent: Lent,
    _storage: Vec<u8>,
}

#[derive(Default)]
pub struct Loans {
    /// Those of the handlers that are running, innermost last. A loan that has ended is `None`.
    running: Vec<(*mut c_void, Option<Lent>)>,
    kept: HashMap<*mut c_void, Loan>,
}

impl Loans {
    /// Lends out `bytes`, which have an allocation even if there are none.
    #[inline(never)]
    pub fn lend(&mut self, mut bytes: Vec<u8>) -> *mut c_void {
        let span = Span::new(bytes.as_mut_ptr(), bytes.len());
        self.keep(span.as_ptr().cast(), Lent::Bytes(span), bytes);
        span.as_ptr().cast()
    }

    fn keep(&mut self, data: *mut c_void, lent: Lent, storage: Vec<u8>) {
        self.kept.insert(data, Loan { lent, _storage: storage });
    }

    /// Ends the loan of `data`, if there is one.
    pub fn end(&mut self, data: *mut c_void) -> Option<Loan> {
        match self.running.iter_mut().find(|(pointer, _)| *pointer == data) {
            Some((_, lent)) => lent.take().map(|lent| Loan { lent, _storage: Vec::new() }),
            None => self.kept.remove(&data),
        }
    }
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
                worker.loans().lend(message.take_data());
            }
        }
        // SAFETY: the caller's promise.
        _ => unsafe { deliver_apart(worker, &message) },
    }
    worker.engine().recycle(message);
}

/// The same, where the message's own buffer cannot hold the data pointer.
#[inline(never)]
unsafe fn deliver_apart(worker: &mut Entered<'_>, message: &ActiveMessage) {
    let handler = worker.handlers().get(message.id());
    let (handler, (storage, start), lent) = match (handler, message.payload()) {
        (None, _) | (Some((Handler::Older(_), _)), AmPayload::Offered(_)) => {
            return refuse(worker, message, handler.is_some());
        }
        (Some(handler), AmPayload::Arrived(bytes)) => {
            let (storage, start) = aligned_copy(bytes, worker.worker.settings.am_alignment);
            (handler, (storage, start), Lent::Bytes(Span::new(start, bytes.len())))
        }
        (Some(handler), AmPayload::Offered(offer)) => (handler, aligned_copy(&[], 1), Lent::Offer(offer)),
    };
    // SAFETY: the caller's promise.
    match (unsafe { call(worker, handler, message, start.cast(), lent) }, lent) {
        (Some(UCS_INPROGRESS), _) => worker.loans().keep(start.cast(), lent, storage),
        (Some(answer), Lent::Offer(offer)) => {
            let refusal = (answer < UCS_OK).then(|| Status::from_code(answer).unwrap_or(Status::Rejected));
            worker.engine().discard(offer, refusal.map_or(Ok(()), Err));
        }
        _ => {}
    }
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
        let owner = worker.worker;
        param.recv_attr |= u64::from(UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
        param.reply_ep = worker.endpoints().record(owner, message.endpoint()).handle.as_ptr();
    }
    worker.loans().running.push((data, Some(lent)));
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
    worker.loans().running.pop()?.1.map(|_| answer)
}

/// An allocation, never empty, and where in it the bytes start.
fn aligned_copy(bytes: &[u8], alignment: usize) -> (Vec<u8>, *mut u8) {
    let mut storage = vec![0; bytes.len() + alignment];
    let lead = storage.as_ptr().addr().wrapping_neg() % alignment;
    storage[lead..][..bytes.len()].copy_from_slice(bytes);
    let start = storage.as_mut_ptr().wrapping_add(lead);
    (storage, start)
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
