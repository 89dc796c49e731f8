//! From an `_nbx` call's parameters to a post, and from the engine's answer to null, a request or a failure.
//!
//! The cookie is the address of the request that the operation would get, so one that ends at once takes none.

use std::ptr::{self, NonNull};

use ucp::Region;
use ucp::raw::{OpId, Posted, Sink, Source, Span};
use ucs::Status;

use crate::abi::*;
use crate::boundary::{Answer, guard, refuse, report};
use crate::datatype::{self, BYTES, Buffer, Direction, Packer};
use crate::request::{Callback, Kind, Outcome, Owner, Request};
use crate::reserve;
use crate::worker::{Entered, Worker};

/// Neither null, nor a request, nor a failure.
const NOT_YET: ucs_status_ptr_t = ptr::dangling_mut();

/// A call's `ucp_request_param_t`. Only the fields that its mask names are ever read.
#[derive(Clone, Copy)]
pub struct Params {
    fields: *const ucp_request_param_t,
    mask: u32,
}

macro_rules! fields {
    ($($name:ident: $type:ty = $($field:ident).+ if $bit:ident else $default:expr;)*) => {$(
        #[inline(always)]
        pub fn $name(self) -> $type {
            // SAFETY: the promise made to `new`.
            if self.has($bit) { unsafe { (*self.fields).$($field).+ } } else { $default }
        }
    )*};
}

impl Params {
    /// # Safety
    /// The fields that the mask names can be read for as long as the value is used.
    #[inline(always)]
    pub unsafe fn new(fields: *const ucp_request_param_t) -> Self {
        // SAFETY: every version of the struct starts with its mask.
        Self { fields, mask: unsafe { (*fields).op_attr_mask } }
    }

    /// Whether the mask has any of `bits`.
    #[inline(always)]
    pub fn has(self, bits: u32) -> bool {
        self.mask & bits != 0
    }

    fields! {
        flags: u32 = flags if UCP_OP_ATTR_FIELD_FLAGS else 0;
        datatype: ucp_datatype_t = datatype if UCP_OP_ATTR_FIELD_DATATYPE else BYTES;
        reply_buffer: *mut c_void = reply_buffer if UCP_OP_ATTR_FIELD_REPLY_BUFFER else ptr::null_mut();
        remote: *const c_void = remote if UCP_OP_ATTR_FIELD_REMOTE else ptr::null();
        remote_count: usize = remote_count if UCP_OP_ATTR_FIELD_REMOTE_COUNT else 0;
        memory_type: ucs_memory_type_t = memory_type if UCP_OP_ATTR_FIELD_MEMORY_TYPE else UCS_MEMORY_TYPE_HOST;
        memh: ucp_mem_h = memh if UCP_OP_ATTR_FIELD_MEMH else ptr::null_mut();
        request: *mut c_void = request if UCP_OP_ATTR_FIELD_REQUEST else ptr::null_mut();
        function: ucp_request_callback_t = cb if UCP_OP_ATTR_FIELD_CALLBACK else Callback::NONE.function;
        user_data: *mut c_void = user_data if UCP_OP_ATTR_FIELD_USER_DATA else ptr::null_mut();
        tag_info: *mut ucp_tag_recv_info_t = recv_info.tag_info if UCP_OP_ATTR_FIELD_RECV_INFO else ptr::null_mut();
        length: *mut usize = recv_info.length if UCP_OP_ATTR_FIELD_RECV_INFO else ptr::null_mut();
    }

    #[inline(always)]
    fn callback(self) -> Callback {
        if self.has(UCP_OP_ATTR_FIELD_CALLBACK) {
            Callback { function: self.function(), user_data: self.user_data() }
        } else {
            Callback::NONE
        }
    }
}

/// What became of a post that was taken.
pub enum Started {
    Done(Outcome),
    Pending(OpId),
}

impl Started {
    /// The end of a send that was tried, and may not wait.
    pub fn if_sent(sent: bool) -> Result<Self, Status> {
        if sent { Ok(Self::Done(Outcome::local(Ok(()), 0))) } else { Err(Status::NoResource) }
    }
}

impl From<Posted> for Started {
    #[inline(always)]
    fn from(posted: Posted) -> Self {
        match posted {
            Posted::Done(completion) => Self::Done(completion.into()),
            Posted::Pending(op) => Self::Pending(op),
        }
    }
}

/// What a post is given.
#[derive(Clone, Copy)]
pub struct Post<'a> {
    pub buffer: Buffer,
    region: Option<&'a Region>,
    pub cookie: u64,
    /// Whether the client forbade it to be left pending.
    pub must_end: bool,
}

impl<'a> Post<'a> {
    /// Refuses an operation that may be left pending, if the client forbade that.
    #[inline(always)]
    pub fn may_wait(self) -> Result<(), Status> {
        if self.must_end { Err(Status::NoResource) } else { Ok(()) }
    }

    #[inline(always)]
    pub unsafe fn source(self) -> Source<'a> {
        // SAFETY: the caller's promise.
        unsafe { self.buffer.source(self.region) }
    }

    #[inline(always)]
    pub unsafe fn sink(self) -> Sink<'a> {
        // SAFETY: the caller's promise.
        unsafe { self.buffer.sink(self.region) }
    }
}

/// One `_nbx` call, apart from what the engine is to do.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    pub worker: &'a Worker,
    pub params: Params,
    kind: Kind,
    start: *const c_void,
    count: usize,
    way: Direction,
}

impl<'a> Operation<'a> {
    /// An operation with no buffer.
    #[inline(always)]
    pub unsafe fn new(kind: Kind, worker: &'a Worker, params: *const ucp_request_param_t) -> Self {
        // SAFETY: the caller's promise.
        let params = unsafe { Params::new(params) };
        Self { worker, params, kind, start: ptr::null(), count: 0, way: Direction::Send }
    }

    /// The same, reading `count` elements of the datatype in its parameters.
    #[inline(always)]
    pub fn reading(self, start: *const c_void, count: usize) -> Self {
        Self { start, count, way: Direction::Send, ..self }
    }

    /// The same, writing them.
    #[inline(always)]
    pub fn writing(self, start: *mut c_void, count: usize) -> Self {
        Self { start, count, way: Direction::Receive, ..self }
    }

    /// Its bytes, if they are contiguous and nothing else about the call needs looking into.
    #[inline(always)]
    fn plain(self) -> Option<Span> {
        const RARE: u32 =
            UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
        let buffer = if self.params.has(RARE | UCP_OP_ATTR_FIELD_DATATYPE) {
            Buffer::contiguous(self.start, self.count, self.params.datatype())
                .filter(|_| !self.params.has(RARE))
        } else {
            Buffer::contiguous(self.start, self.count, BYTES)
        };
        match buffer {
            Some(Buffer::Contiguous(span)) if self.worker.is_direct() => Some(span),
            _ => None,
        }
    }

    /// Tries `post`, which is over if it returns true and has otherwise done nothing. Says whether C's answer is null.
    #[inline(always)]
    pub unsafe fn at_once(self, post: impl FnOnce(&mut Entered<'_>, Span) -> bool) -> bool {
        let Some(span) = self.plain().filter(|_| !self.params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)) else {
            return false;
        };
        // SAFETY: the caller's promise.
        unsafe {
            guard(
                #[inline(always)]
                || {
                    let over = post(&mut self.worker.enter_directly(), span);
                    if over { self.end(Outcome::local(Ok(()), span.len())) } else { NOT_YET }
                },
            )
            .is_null()
        }
    }

    /// Tries `post`, which is pending if it returns an operation and has otherwise done nothing.
    #[inline(always)]
    pub unsafe fn ahead(
        self,
        post: impl FnOnce(&mut Entered<'_>, Span, u64) -> Option<OpId>,
    ) -> Option<ucs_status_ptr_t> {
        let span = self.plain()?;
        // SAFETY: the caller's promise.
        let answer = guard(
            #[inline(always)]
            || unsafe {
                let worker = &mut self.worker.enter_directly();
                let Some(request) = self.own_request().or_else(|| worker.requests().peek_spare()) else {
                    return NOT_YET;
                };
                post(worker, span, Request::cookie(request))
                    .map_or(NOT_YET, |op| self.occupy(worker, request, op, None))
            },
        );
        (answer != NOT_YET).then_some(answer)
    }

    /// The request that the operation gets if it needs one.
    #[inline(always)]
    unsafe fn next_request(self, worker: &mut Entered<'_>) -> Result<NonNull<Request>, Status> {
        // While memory is short, what frees some may draw on the reserve, and nothing else may pile up.
        // SAFETY: a request that the parameters name has a header's room before it.
        match (unsafe { self.own_request() }, self.kind) {
            (Some(request), Kind::Send | Kind::OneSided) => reserve::check().map(|()| request),
            (Some(request), _) => Ok(request),
            (None, Kind::Close | Kind::ForcedClose) => worker.requests().peek(),
            (None, _) => (worker.requests().peek_spare())
                .map_or_else(|| reserve::check().and_then(|()| worker.requests().peek()), Ok),
        }
    }

    /// The request that the client has brought.
    #[inline(always)]
    unsafe fn own_request(self) -> Option<NonNull<Request>> {
        // SAFETY: the caller's promise.
        self.params.has(UCP_OP_ATTR_FIELD_REQUEST).then(|| unsafe { Request::before(self.params.request()) })
    }

    /// Runs `post`, and gives C its answer. `post` is compiled twice: in line for contiguous bytes on a direct
    /// worker, and apart for all else.
    #[inline(always)]
    pub unsafe fn run(
        self,
        post: impl FnOnce(&mut Entered<'_>, Post<'_>) -> Result<Started, Status>,
    ) -> ucs_status_ptr_t {
        guard(
            #[inline(always)]
            || {
                // SAFETY: the caller's promise.
                unsafe {
                    match self.plain() {
                        Some(span) => {
                            let plain = Post {
                                buffer: Buffer::Contiguous(span),
                                region: None,
                                cookie: 0,
                                must_end: false,
                            };
                            self.start(&mut self.worker.enter_directly(), plain, post)
                        }
                        _ => self.run_apart(post),
                    }
                }
            },
        )
    }

    /// As [`run`](Self::run), with `post` compiled once.
    #[inline(never)]
    pub unsafe fn run_apart(
        self,
        post: impl FnOnce(&mut Entered<'_>, Post<'_>) -> Result<Started, Status>,
    ) -> ucs_status_ptr_t {
        // SAFETY: the caller's promise.
        guard(|| unsafe {
            let mut worker = self.worker.enter();
            match self.prepare() {
                Ok(prepared) => self.start(&mut worker, prepared, post),
                Err(status) => self.fail(status),
            }
        })
    }

    unsafe fn prepare<'r>(self) -> Result<Post<'r>, Status> {
        if !matches!(self.params.memory_type(), UCS_MEMORY_TYPE_HOST | UCS_MEMORY_TYPE_UNKNOWN) {
            return Err(report(
                self.kind.name(),
                &ucs::Error::new(Status::Unsupported, "rucx moves only host memory"),
            ));
        }
        let must_end = self.params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
        if must_end && self.params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            return Err(refuse("it has both FORCE_IMM_CMPL and NO_IMM_CMPL"));
        }
        // SAFETY: the caller's promise.
        unsafe {
            let buffer = match self.kind {
                Kind::Flush | Kind::Close | Kind::ForcedClose => Buffer::EMPTY,
                _ => {
                    Buffer::new(self.start, self.count, self.params.datatype(), self.way, Some(self.worker))?
                }
            };
            Ok(Post { buffer, region: self.params.memh().as_ref(), cookie: 0, must_end })
        }
    }

    #[inline(always)]
    unsafe fn start(
        self,
        worker: &mut Entered<'_>,
        prepared: Post<'_>,
        post: impl FnOnce(&mut Entered<'_>, Post<'_>) -> Result<Started, Status>,
    ) -> ucs_status_ptr_t {
        let packer = prepared.buffer.packer();
        // SAFETY: the caller's promise. The engine is done with the packer unless the operation is pending.
        unsafe {
            let started = match self.next_request(worker) {
                Ok(request) => post(worker, Post { cookie: Request::cookie(request), ..prepared })
                    .map(|started| (request, started)),
                Err(status) => Err(status),
            };
            match started {
                Ok((request, Started::Pending(op))) => self.occupy(worker, request, op, packer),
                Ok((request, Started::Done(outcome))) if self.params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) => {
                    let handle = self.occupy(worker, request, OpId::NONE, packer);
                    if self.kind == Kind::AmReceive && worker.postponed().try_reserve(1).is_ok() {
                        // UCXX loses a callback that comes before this call has returned.
                        worker.postponed().push_back((request, outcome));
                    } else {
                        Request::complete(request, worker, outcome);
                    }
                    handle
                }
                Ok((_, Started::Done(mut outcome))) => {
                    datatype::finish(packer);
                    if self.kind.flushes() {
                        outcome.result = worker.unheard().add_to(outcome);
                    }
                    self.end(outcome)
                }
                Err(status) => {
                    datatype::finish(packer);
                    self.fail(status)
                }
            }
        }
    }

    /// Makes `request`, which is the client's memory or the pool's next, that of the operation.
    #[inline(always)]
    unsafe fn occupy(
        self,
        worker: &mut Entered<'_>,
        request: NonNull<Request>,
        op: OpId,
        packer: Option<NonNull<Packer>>,
    ) -> ucs_status_ptr_t {
        let owner = if self.params.has(UCP_OP_ATTR_FIELD_REQUEST) {
            Owner::Client
        } else {
            let taken = worker.requests().get_spare();
            debug_assert!(taken == Some(request), "the pool changed during a post");
            Owner::Lent
        };
        // SAFETY: the header's room is ours, and whatever it held needs no drop.
        unsafe {
            request.write(Request::new(self.worker, self.kind, owner, op, self.params.callback(), packer))
        };
        Request::handle(request)
    }

    /// The answer for an operation that is over within its call, and so has no callback.
    #[inline(always)]
    unsafe fn end(self, outcome: Outcome) -> ucs_status_ptr_t {
        // SAFETY: the caller's promise.
        unsafe {
            if self.params.has(UCP_OP_ATTR_FIELD_REQUEST) {
                // Open MPI polls its own request whatever the call returns.
                Request::before(self.params.request()).write(Request::ended(self.worker, self.kind, outcome));
            }
            match self.kind {
                Kind::TagReceive if !self.params.tag_info().is_null() => {
                    self.params.tag_info().write(outcome.info)
                }
                Kind::AmReceive if !self.params.length().is_null() => {
                    self.params.length().write(outcome.info.length)
                }
                _ => {}
            }
        }
        outcome.result.map_or_else(Answer::failure, |()| ptr::null_mut())
    }

    /// The answer for an operation that did not start.
    #[inline(always)]
    pub unsafe fn fail(self, status: Status) -> ucs_status_ptr_t {
        std::hint::cold_path();
        // SAFETY: the caller's promise.
        unsafe { self.end(Outcome::local(Err(status), 0)) }
    }
}
