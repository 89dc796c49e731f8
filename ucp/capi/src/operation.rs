//! From an `_nbx` call's parameters to a post, and from the engine's answer to null, a request or a failure.
//!
//! The cookie is the address of the request that the operation would get, so one that ends at once takes none.
//!
//! A call whose usual case takes a few dozen instructions tries that first, in a function of its own that
//! [`post_buffer`](crate::worker::post_buffer) leads to in every thread mode. All else goes through [`Operation::run`].

use std::ptr::{self, NonNull};

use ucp::Region;
use ucp::raw::{Engine, Posted, RequestId, Sink, Source, Span, may_have_device_memory};
use ucs::Status;

use crate::abi::*;
use crate::boundary::{Answer, calling_back, catching, report};
use crate::completion;
use crate::datatype::{self, BYTES, Buffer, Description, Direction};
use crate::request::{Callback, Kind, Outcome, Owner, Request};
use crate::reserve;
use crate::worker::{Entered, Worker};

/// The attributes that keep a buffer from being taken as it is.
const RARE: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;

// SAFETY: zeros are valid for each field.
pub const NO_PARAMS: ucp_request_param_t = unsafe { std::mem::zeroed() };

/// A call's `ucp_request_param_t`. Only the fields that its mask names are ever read.
#[derive(Clone, Copy)]
pub struct Params {
    fields: *const ucp_request_param_t,
    mask: u32,
}

macro_rules! fields {
    ($($name:ident: $type:ty = $($field:ident).+ if $bit:ident else $default:expr;)*) => {$(
        pub fn $name(self) -> $type {
            // SAFETY: the mask names the field, and `new` was promised that such fields can be read.
            if self.has($bit) { unsafe { (*self.fields).$($field).+ } } else { $default }
        }
    )*};
}

impl Params {
    /// # Safety
    /// The promise about parameters: the fields that the mask names can be read for as long as the value is used.
    pub unsafe fn new(fields: *const ucp_request_param_t) -> Self {
        // SAFETY: every version of the struct starts with its mask.
        Self { fields, mask: unsafe { (*fields).op_attr_mask } }
    }

    /// Whether the mask has any of `bits`.
    pub fn has(self, bits: u32) -> bool {
        self.mask & bits != 0
    }

    fields! {
        flags: u32 = flags if UCP_OP_ATTR_FIELD_FLAGS else 0;
        datatype: ucp_datatype_t = datatype if UCP_OP_ATTR_FIELD_DATATYPE else BYTES;
        reply_buffer: *mut c_void = reply_buffer if UCP_OP_ATTR_FIELD_REPLY_BUFFER else ptr::null_mut();
        remote: *const c_void = remote if UCP_OP_ATTR_FIELD_REMOTE else ptr::null();
        remote_count: usize = remote_count if UCP_OP_ATTR_FIELD_REMOTE_COUNT else 0;
        memory_type: ucs_memory_type_t = memory_type if UCP_OP_ATTR_FIELD_MEMORY_TYPE else UCS_MEMORY_TYPE_UNKNOWN;
        memh: ucp_mem_h = memh if UCP_OP_ATTR_FIELD_MEMH else ptr::null_mut();
        request: *mut c_void = request if UCP_OP_ATTR_FIELD_REQUEST else ptr::null_mut();
        function: ucp_request_callback_t = cb if UCP_OP_ATTR_FIELD_CALLBACK else Callback::NONE.function;
        user_data: *mut c_void = user_data if UCP_OP_ATTR_FIELD_USER_DATA else ptr::null_mut();
        tag_info: *mut ucp_tag_recv_info_t = recv_info.tag_info if UCP_OP_ATTR_FIELD_RECV_INFO else ptr::null_mut();
        length: *mut usize = recv_info.length if UCP_OP_ATTR_FIELD_RECV_INFO else ptr::null_mut();
    }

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
    Pending(RequestId),
}

impl Started {
    /// The end of an operation that was tried, and may not wait.
    pub fn if_done(is_done: bool) -> Result<Self, Status> {
        if is_done { Ok(Self::Done(Outcome::local(Ok(()), 0))) } else { Err(Status::NoResource) }
    }
}

impl From<Posted> for Started {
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
    /// Refuses a receive that the client forbade to be left pending, unless `is_at_hand` holds for its bytes.
    #[inline(always)]
    pub fn check_at_hand(self, is_at_hand: impl FnOnce() -> bool) -> Result<(), Status> {
        // SAFETY: the description is not finished before the post has returned.
        let description = self.buffer.description().map(|it| unsafe { it.as_ref() });
        if self.must_end && (matches!(description, Some(Description::OnDevice(_))) || !is_at_hand()) {
            Err(Status::NoResource)
        } else {
            Ok(())
        }
    }

    /// # Safety
    /// The promise about buffers.
    #[inline(always)]
    pub unsafe fn source(self) -> Source<'a> {
        // SAFETY: the client keeps the buffer, and its request keeps the description, until the operation is over.
        unsafe { self.buffer.source(self.region) }
    }

    /// # Safety
    /// The promise about buffers.
    #[inline(always)]
    pub unsafe fn sink(self) -> Sink<'a> {
        // SAFETY: the client keeps the buffer, and its request keeps the description, until the operation is over.
        unsafe { self.buffer.sink(self.region) }
    }
}

/// One `_nbx` call, apart from what the engine is to do.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    worker: &'a Worker,
    pub params: Params,
    kind: Kind,
    start: *const c_void,
    count: usize,
    way: Direction,
}

impl<'a> Operation<'a> {
    /// An operation with no buffer.
    ///
    /// # Safety
    /// All five of the client's promises hold for the call, and the value does not outlive it. The other methods rely
    /// on this.
    pub unsafe fn new(kind: Kind, worker: &'a Worker, params: *const ucp_request_param_t) -> Self {
        // SAFETY: the promise about parameters lasts as long as the call.
        let params = unsafe { Params::new(params) };
        Self { worker, params, kind, start: ptr::null(), count: 0, way: Direction::Send }
    }

    /// The same, reading `count` elements of the datatype in its parameters.
    pub fn reading(self, start: *const c_void, count: usize) -> Self {
        Self { start, count, way: Direction::Send, ..self }
    }

    /// The same, writing them.
    pub fn writing(self, start: *mut c_void, count: usize) -> Self {
        Self { start, count, way: Direction::Receive, ..self }
    }

    /// Its bytes, if they are contiguous and the call has none of the attributes in `unwanted`.
    #[inline(always)]
    fn plain(self, unwanted: u32) -> Option<Span> {
        if !self.params.has(unwanted | UCP_OP_ATTR_FIELD_DATATYPE) {
            Buffer::span(self.start, self.count, BYTES)
        } else if self.params.has(unwanted) {
            None
        } else {
            Buffer::span(self.start, self.count, self.params.datatype())
        }
    }

    /// Tries `post`, which is over if it returns true and has otherwise done nothing. Gives C's answer if it is over.
    ///
    /// # Safety
    /// That of [`Worker::assume_entered`]. Its buffer is the host's.
    #[inline(always)]
    pub unsafe fn at_once(self, post: impl FnOnce(&mut Engine, Span) -> bool) -> Option<ucs_status_ptr_t> {
        // SAFETY: the promises are passed on.
        unsafe {
            self.at_once_with(
                #[inline(always)]
                |engine, span| post(engine, span).then_some((0, span.len())),
            )
        }
    }

    /// The same for a `post` that gives a tag and a length.
    ///
    /// # Safety
    /// That of [`Worker::assume_entered`]. Its buffer is the host's.
    #[inline(always)]
    pub unsafe fn at_once_with(
        self,
        post: impl FnOnce(&mut Engine, Span) -> Option<(u64, usize)>,
    ) -> Option<ucs_status_ptr_t> {
        let span = self.plain(RARE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL)?;
        catching(|| {
            // SAFETY: the worker is entered, and no part of it is on loan.
            let (sender_tag, length) =
                post(&mut *unsafe { self.worker.assume_entered() }.attended().try_enter()?, span)?;
            Some(self.end(Outcome { result: Ok(()), info: ucp_tag_recv_info_t { sender_tag, length } }))
        })
    }

    /// Tries `post`, which is pending if it returns an operation and has otherwise done nothing. Gives C's answer if
    /// it is pending.
    ///
    /// # Safety
    /// That of [`Worker::assume_entered`]. Its buffer is the host's.
    #[inline(always)]
    pub unsafe fn ahead(
        self,
        post: impl FnOnce(&mut Engine, Span, u64) -> Option<RequestId>,
    ) -> Option<ucs_status_ptr_t> {
        let span = self.plain(RARE)?;
        catching(|| {
            // SAFETY: the worker is entered, and no part of it is on loan.
            let mut worker = unsafe { self.worker.assume_entered() };
            let (request, owner) = match self.own_request() {
                Some(request) => (request, Owner::Client),
                None => (worker.requests().get_spare()?, Owner::Lent),
            };
            let op = worker
                .attended()
                .try_enter()
                .and_then(|mut engine| post(&mut engine, span, Request::cookie(request)));
            if op.is_none() && owner == Owner::Lent {
                // SAFETY: it has just been taken from this pool, and is unchanged.
                unsafe { worker.requests().put(request) };
            }
            // SAFETY: the request is the client's room for it, or has been taken from the pool.
            Some(unsafe { self.occupy(request, owner, op?, None) })
        })
    }

    /// Enters the worker, runs `post`, and gives C its answer.
    #[inline(always)]
    pub fn run(
        self,
        post: impl FnOnce(&mut Entered<'_>, Post<'_>) -> Result<Started, Status>,
    ) -> ucs_status_ptr_t {
        calling_back(|| {
            // SAFETY: `new` had the promise about threads, and a call from C finds no part of the worker on loan.
            let Some(worker) = (unsafe { self.worker.try_enter() }) else { return self.fail(Status::Io) };
            let mut worker = worker.waking();
            let prepared = match self.plain(RARE).filter(|_| !may_have_device_memory()) {
                Some(span) => {
                    Post { buffer: Buffer::Contiguous(span), region: None, cookie: 0, must_end: false }
                }
                None => match Self::prepare(
                    self.worker,
                    self.params.fields,
                    (self.start, self.count),
                    self.kind,
                    self.way,
                ) {
                    Ok(prepared) => prepared,
                    Err(status) => return self.fail(status),
                },
            };
            self.start(&mut worker, prepared, post)
        })
    }

    /// It takes the operation's fields one by one. As a whole that would be built in memory for every call, and read back
    /// in a way that stalls the processor.
    #[inline(never)]
    fn prepare(
        worker: &'a Worker,
        fields: *const ucp_request_param_t,
        (start, count): (*const c_void, usize),
        kind: Kind,
        way: Direction,
    ) -> Result<Post<'a>, Status> {
        // SAFETY: these are the parameters that `new` had its promise about.
        let params = unsafe { Params::new(fields) };
        let explain = |error| report(kind.name(), &error);
        let stated = datatype::stated_type(params.memory_type(), count).map_err(explain)?;
        let must_end = params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
        if must_end && params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) && !matches!(kind, Kind::Flush | Kind::Close)
        {
            return Err(Status::NoResource);
        }
        let (datatype, conditions) = (params.datatype(), Some(&worker.conditions));
        // SAFETY: `new` had the promise about handles, which covers the datatype and the mapping, and that about
        // callbacks. A worker outlives its operations.
        unsafe {
            let buffer = match kind {
                Kind::Flush | Kind::Close => Buffer::EMPTY,
                _ => Buffer::new(start, count, datatype, way, conditions)?,
            };
            let (context, region) = (&worker.context.inner, params.memh().as_ref());
            let stated = match (buffer, region) {
                (Buffer::Contiguous(span), Some(region)) if region.span().contains(span) => {
                    Some(region.memory_type())
                }
                _ => stated,
            };
            Ok(Post { buffer: buffer.locate(context, stated).map_err(explain)?, region, cookie: 0, must_end })
        }
    }

    #[inline(always)]
    fn start(
        self,
        worker: &mut Entered<'_>,
        prepared: Post<'_>,
        post: impl FnOnce(&mut Entered<'_>, Post<'_>) -> Result<Started, Status>,
    ) -> ucs_status_ptr_t {
        let description = prepared.buffer.description();
        let started = self.next_request(worker).and_then(|request| {
            Ok((request, post(worker, Post { cookie: Request::cookie(request), ..prepared })?))
        });
        let outcome = match started {
            Ok((request, Started::Pending(op))) => {
                return self.take_request(worker, request, op, description);
            }
            Ok((request, Started::Done(outcome))) if self.params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) => {
                let handle = self.take_request(worker, request, RequestId::NONE, description);
                if self.kind == Kind::AmReceive && worker.postponed().try_reserve(1).is_ok() {
                    // UCXX loses a callback that comes before this call has returned.
                    worker.postponed().push_back((request, outcome));
                } else {
                    // SAFETY: the request has just become pending, and `new` had the promise about callbacks.
                    unsafe { completion::complete(worker, request, outcome) };
                }
                return handle;
            }
            Ok((_, Started::Done(outcome))) => outcome,
            Err(status) => Outcome::local(Err(status), 0),
        };
        // SAFETY: the operation is not pending, so the engine is done with the description.
        unsafe { datatype::finish(description) };
        self.end(outcome)
    }

    /// The request that the operation gets if it needs one.
    #[inline(always)]
    fn next_request(self, worker: &mut Entered<'_>) -> Result<NonNull<Request>, Status> {
        // While memory is short, what frees some may draw on the reserve, and nothing else may pile up.
        match (self.own_request(), self.kind) {
            (Some(request), Kind::Send | Kind::OneSided) => reserve::check().map(|()| request),
            (Some(request), _) => Ok(request),
            (None, Kind::Close) => worker.requests().peek(),
            (None, _) => (worker.requests().peek_spare())
                .map_or_else(|| reserve::check().and_then(|()| worker.requests().peek()), Ok),
        }
    }

    /// Gives the operation the `request` that [`next_request`](Self::next_request) has named.
    #[inline(always)]
    fn take_request(
        self,
        worker: &mut Entered<'_>,
        request: NonNull<Request>,
        op: RequestId,
        description: Option<NonNull<Description>>,
    ) -> ucs_status_ptr_t {
        let owner = if self.params.has(UCP_OP_ATTR_FIELD_REQUEST) {
            Owner::Client
        } else {
            let taken = worker.requests().get_spare();
            debug_assert!(taken == Some(request), "the pool changed during a post");
            Owner::Lent
        };
        // SAFETY: the request is the client's room for it, or has been taken from the pool.
        unsafe { self.occupy(request, owner, op, description) }
    }

    /// The request that the client has brought.
    fn own_request(self) -> Option<NonNull<Request>> {
        // SAFETY: by the promise about parameters, such a request has a header's room before it.
        self.params.has(UCP_OP_ATTR_FIELD_REQUEST).then(|| unsafe { Request::before(self.params.request()) })
    }

    /// Writes the header of a pending operation, and returns the client's pointer.
    ///
    /// # Safety
    /// Nothing else uses the room at `request`.
    #[inline(always)]
    unsafe fn occupy(
        self,
        request: NonNull<Request>,
        owner: Owner,
        op: RequestId,
        description: Option<NonNull<Description>>,
    ) -> ucs_status_ptr_t {
        let header =
            Request::new(self.worker.handle(), self.kind, owner, op, self.params.callback(), description);
        // SAFETY: the room is this operation's, and whatever it held needs no drop.
        unsafe { request.write(header) };
        Request::handle(request)
    }

    /// The answer for an operation that is over within its call, and so has no callback.
    #[inline(always)]
    fn end(self, outcome: Outcome) -> ucs_status_ptr_t {
        // SAFETY: by the promise about parameters, the client's request and `recv_info` can be written.
        unsafe {
            if let Some(request) = self.own_request() {
                // Open MPI polls its own request whatever the call returns.
                request.write(Request::ended(self.worker.handle(), self.kind, outcome));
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
    pub fn fail(self, status: Status) -> ucs_status_ptr_t {
        self.end(Outcome::local(Err(status), 0))
    }
}
