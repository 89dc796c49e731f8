//! The header that lies just before each request pointer that C holds.
//!
//! Storing the final status hands the request to the client, which may at once free it or, if the memory is its
//! own, let that vanish. So nothing reads or writes the header after that store, except to pool one that the
//! client has already given up.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI8, Ordering};

use ucp::raw::{Completion, EndpointId, OpId};
use ucs::mem::{Pool, PoolParams};
use ucs::{Result, Status};

use crate::abi::*;
use crate::boundary::code;
use crate::datatype::{self, Packer};
use crate::worker::{Condition, Entered, Worker};

/// What an operation is, which tells the type of its callback.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Send,
    TagReceive,
    StreamReceive,
    AmReceive,
    OneSided,
    Flush,
    Close,
    ForcedClose,
}

impl Kind {
    /// Whether it reports the failures that are [`Unheard`].
    #[inline(always)]
    pub fn flushes(self) -> bool {
        matches!(self, Self::Flush | Self::Close)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::TagReceive => "tag receive",
            Self::StreamReceive => "stream receive",
            Self::AmReceive => "active message receive",
            Self::OneSided => "one-sided operation",
            Self::Flush => "flush",
            Self::Close | Self::ForcedClose => "close",
        }
    }
}

/// Who frees a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// The memory is the client's.
    Client,
    /// It is the pool's, and the client has yet to give it back.
    Lent,
    /// It is the pool's, and is back there or goes back on completion.
    Pool,
}

/// How an operation ended.
#[derive(Clone, Copy)]
pub struct Outcome {
    pub result: Result<(), Status>,
    pub endpoint: EndpointId,
    pub info: ucp_tag_recv_info_t,
}

impl Outcome {
    /// Of an operation on `length` bytes that the engine had no part in.
    pub fn local(result: Result<(), Status>, length: usize) -> Self {
        Self { result, endpoint: EndpointId::NONE, info: ucp_tag_recv_info_t { sender_tag: 0, length } }
    }
}

impl From<Completion> for Outcome {
    #[inline(always)]
    fn from(Completion { result, endpoint, tag, len, .. }: Completion) -> Self {
        Self { result, endpoint, info: ucp_tag_recv_info_t { sender_tag: tag, length: len } }
    }
}

/// Whom to tell when an operation ends.
#[derive(Clone, Copy)]
pub struct Callback {
    pub function: ucp_request_callback_t,
    pub user_data: *mut c_void,
}

impl Callback {
    pub const NONE: Self =
        Self { function: ucp_request_callback_t { send: None }, user_data: ptr::null_mut() };

    #[inline(always)]
    unsafe fn call(self, kind: Kind, request: *mut c_void, status: ucs_status_t, info: ucp_tag_recv_info_t) {
        let Self { function, user_data } = self;
        // SAFETY: each member is a function pointer or null, and the client set the one for this kind.
        unsafe {
            let Some(send) = function.send else { return };
            match kind {
                Kind::TagReceive => function.recv.unwrap_unchecked()(request, status, &{ info }, user_data),
                Kind::StreamReceive | Kind::AmReceive => {
                    function.recv_stream.unwrap_unchecked()(request, status, info.length, user_data);
                }
                Kind::Send | Kind::OneSided | Kind::Flush | Kind::Close | Kind::ForcedClose => {
                    send(request, status, user_data)
                }
            }
        }
    }
}

/// The header. Its cells change only while the worker is entered.
#[repr(C)]
pub struct Request {
    worker: *const Worker,
    op: OpId,
    callback: Cell<Callback>,
    packer: Cell<Option<NonNull<Packer>>>,
    info: Cell<ucp_tag_recv_info_t>,
    status: AtomicI8,
    kind: Kind,
    owner: Cell<Owner>,
}

// Open MPI puts this many bytes on its stack for each blocking call, and needs them to keep its alignment.
const _: () = assert!(size_of::<Request>() == 64);

impl Request {
    /// The header of a pending operation.
    #[inline(always)]
    pub fn new(
        worker: *const Worker,
        kind: Kind,
        owner: Owner,
        op: OpId,
        callback: Callback,
        packer: Option<NonNull<Packer>>,
    ) -> Self {
        Self {
            worker,
            op,
            callback: callback.into(),
            packer: packer.into(),
            info: ucp_tag_recv_info_t { sender_tag: 0, length: 0 }.into(),
            status: UCS_INPROGRESS.into(),
            kind,
            owner: owner.into(),
        }
    }

    /// The header, in the client's memory, of an operation that is over.
    #[inline(always)]
    pub fn ended(worker: *const Worker, kind: Kind, outcome: Outcome) -> Self {
        let pending = Self::new(worker, kind, Owner::Client, OpId::NONE, Callback::NONE, None);
        Self { status: code(outcome.result).into(), info: outcome.info.into(), ..pending }
    }

    /// The header before the client's pointer.
    #[inline(always)]
    pub unsafe fn before(request: *mut c_void) -> NonNull<Self> {
        // SAFETY: a request pointer has a header's room before it, in the same allocation.
        unsafe { NonNull::new_unchecked(request.cast::<Self>().sub(1)) }
    }

    /// The client's pointer.
    #[inline(always)]
    pub fn handle(this: NonNull<Self>) -> *mut c_void {
        Pool::trailer(this).cast()
    }

    /// What the engine gives back with the operation's completion.
    #[inline(always)]
    pub fn cookie(this: NonNull<Self>) -> u64 {
        this.expose_provenance().get() as u64
    }

    /// The request with this cookie.
    #[inline(always)]
    pub unsafe fn with_cookie(cookie: u64) -> NonNull<Self> {
        // SAFETY: every cookie that the engine is given is a header's address.
        unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(cookie as usize)) }
    }

    /// Its status, for any thread and with no lock.
    #[inline(always)]
    pub fn status(&self) -> ucs_status_t {
        // Acquire: pairs with the Release in `complete`.
        self.status.load(Ordering::Acquire)
    }

    /// Its status, and once that is final, what it received.
    #[inline(always)]
    pub fn test(&self) -> (ucs_status_t, Option<ucp_tag_recv_info_t>) {
        let status = self.status();
        (status, (status != UCS_INPROGRESS).then(|| self.info.get()))
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn op(&self) -> OpId {
        self.op
    }

    #[inline(always)]
    pub unsafe fn worker<'a>(&self) -> &'a Worker {
        // SAFETY: a request is not used after its worker is destroyed.
        unsafe { &*self.worker }
    }

    /// Ends a pending request of this worker's, and calls back.
    #[inline(always)]
    pub unsafe fn complete(this: NonNull<Self>, worker: &mut Entered<'_>, mut outcome: Outcome) {
        // SAFETY: the header is valid until the status is stored, and `request` is not used after that. No part
        // of the worker is borrowed while the client's code runs.
        unsafe {
            let request = this.as_ref();
            datatype::finish(request.packer.take());
            let (kind, owner, callback) = (request.kind, request.owner.get(), request.callback.get());
            if kind.flushes() {
                outcome.result = worker.unheard().add_to(outcome);
            }
            let status = code(outcome.result);
            request.info.set(outcome.info);
            // Release: pairs with the Acquire in `status`.
            request.status.store(status, Ordering::Release);
            callback.call(kind, Self::handle(this), status, outcome.info);
            if owner == Owner::Pool {
                if let (Kind::OneSided, Err(status)) = (kind, outcome.result) {
                    worker.unheard().record(outcome.endpoint, status);
                }
                worker.requests().put(this);
            }
        }
    }

    /// Notes the success of an operation on contiguous bytes. If storing the status does not end its request,
    /// that is returned, to be [completed](Self::complete) with its [`success`](Self::success).
    #[inline(always)]
    pub unsafe fn succeed(completion: Completion) -> Option<NonNull<Self>> {
        // SAFETY: the request is pending, and is not used once its status is stored. Each member of a callback is
        // a function pointer or null.
        unsafe {
            let this = Self::with_cookie(completion.cookie);
            let request = this.as_ref();
            request.info.set(Outcome::from(completion).info);
            if request.callback.get().function.send.is_some() || request.owner.get() == Owner::Pool {
                return Some(this);
            }
            // Release: pairs with the Acquire in `status`.
            request.status.store(UCS_OK, Ordering::Release);
        }
        None
    }

    /// The outcome that [`succeed`](Self::succeed) has noted.
    #[inline(always)]
    pub fn success(&self) -> Outcome {
        Outcome { info: self.info.get(), ..Outcome::local(Ok(()), 0) }
    }

    /// As [`release`](Self::release), if that needs no lock and only pools the request. Says whether it did.
    #[inline(always)]
    pub unsafe fn release_ended(this: NonNull<Self>) -> bool {
        // SAFETY: as in `release`, and the owner is read only where no other thread can be in the worker.
        unsafe {
            let (request, worker) = (this.as_ref(), this.as_ref().worker());
            let is_plain = worker.is_direct()
                && request.owner.get() == Owner::Lent
                && request.status() != UCS_INPROGRESS;
            if is_plain {
                request.owner.set(Owner::Pool);
                worker.enter_directly().requests().put(this);
            }
            is_plain
        }
    }

    /// Takes a request back from the client. A pending one goes on, and calls back only if `keep_callback`.
    #[inline(always)]
    pub unsafe fn release(this: NonNull<Self>, worker: &mut Entered<'_>, keep_callback: bool) {
        // SAFETY: the client holds the request until this call, and a lent one is from this worker's pool.
        unsafe {
            let request = this.as_ref();
            let pending = request.status() == UCS_INPROGRESS;
            if pending && !keep_callback {
                request.callback.set(Callback::NONE);
            }
            if request.owner.get() == Owner::Lent {
                request.owner.set(Owner::Pool);
                match (pending, worker.worker.is(Condition::Packing)) {
                    (true, _) => {}
                    // The post that is packing may have been promised the pool's next request.
                    (false, true) => worker.requests().put_second(this),
                    (false, false) => worker.requests().put(this),
                }
            }
        }
    }
}

/// The client's own bytes in each pooled request.
#[derive(Clone, Copy)]
pub struct ClientArea {
    pub size: usize,
    pub init: ucp_request_init_callback_t,
    pub cleanup: ucp_request_cleanup_callback_t,
}

impl ClientArea {
    /// A pool of requests with this area.
    pub fn pool(self) -> Result<Pool<Request>> {
        let mut params = PoolParams::default();
        params.trailer = self.size;
        let init = move |area: NonNull<u8>| {
            // SAFETY: the client's callback, on an area of the size that it asked for.
            self.init.inspect(|init| unsafe { init(area.as_ptr().cast()) });
            Request::new(ptr::null(), Kind::Send, Owner::Pool, OpId::NONE, Callback::NONE, None)
        };
        // SAFETY: as above; and the engine is gone by now, so nothing uses a packer that is left.
        let cleanup = move |request: NonNull<Request>| unsafe {
            datatype::finish(request.as_ref().packer.take());
            self.cleanup.inspect(|cleanup| cleanup(Request::handle(request)));
        };
        Pool::new(params, init, cleanup)
    }
}

/// Failures of one-sided operations whose requests the client had given up. The next flush reports the
/// first of each endpoint.
#[derive(Default)]
pub struct Unheard(BTreeMap<u64, Status>);

impl Unheard {
    #[cold]
    fn record(&mut self, endpoint: EndpointId, status: Status) {
        if status != Status::Canceled {
            self.0.entry(endpoint.to_bits()).or_insert(status);
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The result of a flush, of one endpoint or else of all.
    #[inline(always)]
    pub fn add_to(&mut self, flush: Outcome) -> Result<(), Status> {
        if self.is_empty() { flush.result } else { flush.result.and(self.take(flush.endpoint)) }
    }

    #[cold]
    pub fn take(&mut self, endpoint: EndpointId) -> Result<(), Status> {
        let failure = if endpoint == EndpointId::NONE {
            std::mem::take(&mut self.0).into_values().next()
        } else {
            self.0.remove(&endpoint.to_bits())
        };
        failure.map_or(Ok(()), Err)
    }
}
