//! The header that lies just before each request pointer that C holds.
//!
//! Storing the final status hands the request to the client, which may at once free it or, if the memory is its
//! own, let that vanish. So nothing reads or writes the header after that store, except to pool one that the
//! client has already given up.

use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI8, Ordering};

use ucp::raw::{Completion, RequestId};
use ucs::mem::{MemoryType, Pool, PoolParams};
use ucs::{Result, Status};

use crate::abi::*;
use crate::boundary::code;
use crate::datatype::{self, Description};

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
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::TagReceive => "tag receive",
            Self::StreamReceive => "stream receive",
            Self::AmReceive => "active message receive",
            Self::OneSided => "one-sided operation",
            Self::Flush => "flush",
            Self::Close => "close",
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
    pub info: ucp_tag_recv_info_t,
}

impl Outcome {
    /// Of an operation on `length` bytes that the engine had no part in.
    pub fn local(result: Result<(), Status>, length: usize) -> Self {
        Self { result, info: ucp_tag_recv_info_t { sender_tag: 0, length } }
    }
}

impl From<Completion> for Outcome {
    fn from(Completion { result, tag, len, .. }: Completion) -> Self {
        Self { result, info: ucp_tag_recv_info_t { sender_tag: tag, length: len } }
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

    /// # Safety
    /// The promise about callbacks, for an operation of this `kind`.
    #[inline]
    unsafe fn run(self, kind: Kind, request: *mut c_void, status: ucs_status_t, info: ucp_tag_recv_info_t) {
        let Self { function, user_data } = self;
        // SAFETY: each member is a function pointer or null, and the client set the one for this kind.
        unsafe {
            let Some(send) = function.send else { return };
            match kind {
                Kind::TagReceive => function.recv.unwrap_unchecked()(request, status, &{ info }, user_data),
                Kind::StreamReceive | Kind::AmReceive => {
                    function.recv_stream.unwrap_unchecked()(request, status, info.length, user_data);
                }
                Kind::Send | Kind::OneSided | Kind::Flush | Kind::Close => send(request, status, user_data),
            }
        }
    }
}

/// The header. Its cells change only while the worker is entered.
#[repr(C)]
pub struct Request {
    pub worker: ucp_worker_h,
    pub op: RequestId,
    pub callback: Cell<Callback>,
    description: Cell<Option<NonNull<Description>>>,
    info: Cell<ucp_tag_recv_info_t>,
    status: AtomicI8,
    pub kind: Kind,
    /// Its position in [`MemoryType::ALL`]. With 16 bits, it and the two bytes before it fill one word.
    memory_type: u16,
    pub owner: Cell<Owner>,
}

// Open MPI puts this many bytes on its stack for each blocking call, and needs them to keep its alignment.
const _: () = assert!(size_of::<Request>() == 64);

impl Request {
    /// The header of a pending operation.
    pub fn new(
        worker: ucp_worker_h,
        kind: Kind,
        owner: Owner,
        op: RequestId,
        callback: Callback,
        description: Option<NonNull<Description>>,
    ) -> Self {
        Self {
            worker,
            op,
            callback: callback.into(),
            description: description.into(),
            info: ucp_tag_recv_info_t { sender_tag: 0, length: 0 }.into(),
            status: UCS_INPROGRESS.into(),
            kind,
            owner: owner.into(),
            // SAFETY: the description of a pending operation is in its box.
            memory_type: match description.map(|it| unsafe { it.as_ref() }) {
                Some(Description::OnDevice(spans)) => spans.memory_type(),
                _ => MemoryType::Host,
            } as u16,
        }
    }

    /// The header, in the client's memory, of an operation that is over.
    pub fn ended(worker: ucp_worker_h, kind: Kind, outcome: Outcome) -> Self {
        let pending = Self::new(worker, kind, Owner::Client, RequestId::NONE, Callback::NONE, None);
        Self { status: code(outcome.result).into(), info: outcome.info.into(), ..pending }
    }

    /// The header before the client's pointer.
    ///
    /// # Safety
    /// `request` came from this library, or is the client's own with the room that `ucp_context_query` asks for.
    pub unsafe fn before(request: *mut c_void) -> NonNull<Self> {
        // SAFETY: a request pointer has a header's room before it, in the same allocation.
        unsafe { NonNull::new_unchecked(request.cast::<Self>().sub(1)) }
    }

    /// The client's pointer.
    pub fn handle(this: NonNull<Self>) -> *mut c_void {
        Pool::trailer(this).cast()
    }

    /// What the engine gives back with the operation's completion.
    pub fn cookie(this: NonNull<Self>) -> u64 {
        this.expose_provenance().get() as u64
    }

    /// The request with this cookie.
    ///
    /// # Safety
    /// It came from [`cookie`](Self::cookie).
    pub unsafe fn with_cookie(cookie: u64) -> NonNull<Self> {
        // SAFETY: such a cookie is a header's address, and so is not 0.
        unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(cookie as usize)) }
    }

    pub fn memory_type(&self) -> MemoryType {
        MemoryType::ALL[usize::from(self.memory_type)]
    }

    /// Its status, for any thread and with no lock.
    pub fn status(&self) -> ucs_status_t {
        // Acquire: pairs with the Release in `finish` and in `succeed`.
        self.status.load(Ordering::Acquire)
    }

    /// Its status, and once that is final, what it received.
    pub fn test(&self) -> (ucs_status_t, Option<ucp_tag_recv_info_t>) {
        let status = self.status();
        (status, (status != UCS_INPROGRESS).then(|| self.info.get()))
    }

    /// Stores the outcome, and calls back. Returns who owned the request then.
    ///
    /// # Safety
    /// `this` is pending, the engine is done with it, and its worker is entered with no part borrowed. The promise
    /// about callbacks.
    #[inline(always)]
    pub unsafe fn finish(this: NonNull<Self>, outcome: Outcome) -> Owner {
        // SAFETY: the header is valid until the status is stored, and `request` is not used after that.
        unsafe {
            let request = this.as_ref();
            datatype::finish(request.description.take());
            let (kind, owner, callback) = (request.kind, request.owner.get(), request.callback.get());
            let status = code(outcome.result);
            request.info.set(outcome.info);
            // Release: pairs with the Acquire in `status`.
            request.status.store(status, Ordering::Release);
            callback.run(kind, Self::handle(this), status, outcome.info);
            owner
        }
    }

    /// Notes the success of an operation on contiguous bytes. If storing the status does not end its request,
    /// that is returned, to be [finished](Self::finish) with its [`success`](Self::success).
    ///
    /// # Safety
    /// The cookie is that of a pending request, whose worker is entered.
    #[inline]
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
    pub fn success(&self) -> Outcome {
        Outcome { info: self.info.get(), ..Outcome::local(Ok(()), 0) }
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
            Request::new(ptr::null_mut(), Kind::Send, Owner::Pool, RequestId::NONE, Callback::NONE, None)
        };
        // SAFETY: the client's callback gets an area that `init` has prepared. The engine is gone by now, so nothing
        // uses a description that is left.
        let cleanup = move |request: NonNull<Request>| unsafe {
            datatype::finish(request.as_ref().description.take());
            self.cleanup.inspect(|cleanup| cleanup(Request::handle(request)));
        };
        Pool::new(params, init, cleanup)
    }
}
