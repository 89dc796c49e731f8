//! What a `ucp_worker_h` points to, and the ways into it.
//!
//! A callback may call into its worker. So the worker's state is reached only through an [`Entered`], which lends
//! it out between callbacks and never across one. With `UCS_THREAD_MODE_MULTI`, entering takes a re-entrant lock.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use parking_lot::RawMutex;
use parking_lot::lock_api::{GetThreadId, ReentrantMutex, ReentrantMutexGuard};
use ucp::raw::{self, Arm, Attended, ConnectionRequest, EndpointId, Engine, RequestId};
use ucs::Result;
use ucs::mem::Pool;

use crate::abi::*;
use crate::boundary::this_thread;
use crate::conditions::{Condition, Conditions};
use crate::context::Context;
use crate::endpoint::{Endpoint, Endpoints, Record};
use crate::handlers::Handlers;
use crate::listener::Listeners;
use crate::loans::Loans;
use crate::request::{Outcome, Request};
use crate::reserve;
use crate::sleep::Sleepers;

/// What the client said when making a worker.
pub struct Settings {
    pub thread_mode: ucs_thread_mode_t,
    pub name: Option<String>,
    pub client_id: u64,
    pub am_alignment: usize,
    /// Whether it is in the client's own epoll set.
    pub has_event_fd: bool,
}

pub struct Worker {
    pub settings: Settings,
    pub conditions: Conditions,
    state: UnsafeCell<State>,
    lock: ReentrantMutex<RawMutex, ThreadId, ()>,
    pub sleepers: Sleepers,
    pub context: Arc<Context>,
}

/// In place of `parking_lot`'s own, whose thread-local variable costs a shared library a call at each lock.
pub struct ThreadId;

// SAFETY: `this_thread` differs between threads that are alive.
unsafe impl GetThreadId for ThreadId {
    const INIT: Self = Self;

    fn nonzero_thread_id(&self) -> NonZeroUsize {
        this_thread()
    }
}

/// Operations that ended within their calls, and whose requests complete at the next progress.
type Postponed = VecDeque<(NonNull<Request>, Outcome)>;

struct State {
    /// Dropped first, so that nothing touches a request's buffer when the pool goes.
    attended: Attended,
    requests: Pool<Request>,
    /// Those that were given up inside a datatype's callback, where the engine could not be told.
    abandoned: Vec<RequestId>,
    postponed: Postponed,
    endpoints: Endpoints,
    listeners: Listeners,
    handlers: Handlers,
    loans: Loans,
}

impl Worker {
    pub fn new(context: Arc<Context>, settings: Settings) -> Result<Self> {
        let engine = Engine::new(&context.inner)?;
        let (sleepers, conditions) = (Sleepers::new(engine.waker()), Conditions::default());
        conditions.set(Condition::Shared, settings.thread_mode == UCS_THREAD_MODE_MULTI);
        let state = UnsafeCell::new(State {
            attended: Attended::new(engine)?,
            requests: context.client_area.pool()?,
            abandoned: Vec::new(),
            postponed: Postponed::new(),
            endpoints: Endpoints::default(),
            listeners: Listeners::default(),
            handlers: Handlers::default(),
            loans: Loans::default(),
        });
        Ok(Self { settings, conditions, state, lock: ReentrantMutex::new(()), sleepers, context })
    }

    /// # Safety
    /// The promise about handles: the worker is not destroyed during `'a`.
    pub unsafe fn of<'a>(handle: ucp_worker_h) -> &'a Self {
        // SAFETY: a live handle is the address that `ucp_worker_create` boxed a worker at.
        unsafe { &*handle.cast() }
    }

    /// # Safety
    /// The promise about handles: the endpoint is open, and its worker is not destroyed during `'a`.
    pub unsafe fn of_endpoint<'a>(ep: ucp_ep_h) -> &'a Self {
        // SAFETY: both handles are live.
        unsafe { Self::of(Endpoint::of(ep).worker) }
    }

    pub fn handle(&self) -> ucp_worker_h {
        ptr::from_ref(self).cast_mut().cast()
    }

    pub fn is(&self, condition: Condition) -> bool {
        self.conditions.is(condition)
    }

    /// Enters for a call that may make work or end a request. Leaving wakes whoever sleeps on the worker.
    ///
    /// # Safety
    /// The promise about threads, and no other [`Entered`] of this thread has a part of the state on loan.
    ///
    /// # Panics
    /// Inside a datatype's callback, before anything has changed.
    #[inline(always)]
    pub unsafe fn enter(&self) -> Guard<'_> {
        // SAFETY: `enter_quietly` asks for what this function does.
        unsafe { self.enter_quietly() }.waking()
    }

    /// As [`enter`](Self::enter), but wakes nobody.
    ///
    /// # Safety
    /// The promise about threads, and no other [`Entered`] of this thread has a part of the state on loan.
    #[inline(always)]
    pub unsafe fn enter_quietly(&self) -> Guard<'_> {
        // SAFETY: `try_enter` asks for what this function does.
        unsafe { self.try_enter() }.expect("a worker that is not packing")
    }

    /// The same, but inside a datatype's callback it fails.
    ///
    /// # Safety
    /// The promise about threads, and no other [`Entered`] of this thread has a part of the state on loan.
    #[inline(always)]
    pub unsafe fn try_enter(&self) -> Option<Guard<'_>> {
        // SAFETY: the thread may enter, and the test finds an engine that is on loan.
        let guard = unsafe { self.lock() };
        if self.is(Condition::Packing) {
            std::hint::cold_path();
            ucs::error!("a datatype's pack or unpack callback may not use its worker");
            return None;
        }
        Some(guard)
    }

    /// As [`enter_quietly`](Self::enter_quietly), but works inside a datatype's callback too.
    ///
    /// # Safety
    /// The promise about threads, and the guard is not asked for the engine while [`Condition::Packing`] holds.
    #[inline(always)]
    pub unsafe fn lock(&self) -> Guard<'_> {
        let lock = self.is(Condition::Shared).then(|| self.lock.lock());
        Guard { entered: Entered { worker: self }, sleepers: None, _lock: lock }
    }

    /// Takes the lock of a shared worker, unless another thread has it.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Lock<'_>> {
        if self.is(Condition::Shared) { self.lock.try_lock() } else { None }
    }

    /// # Safety
    /// This thread holds a [`Guard`], or is in the short path of [`short_or_general`]. No other [`Entered`] of this
    /// thread has a part of the state on loan.
    pub unsafe fn assume_entered(&self) -> Entered<'_> {
        Entered { worker: self }
    }
}

/// The body of an exported function that has a short path.
///
/// It calls `$short` with `$worker` entered, if that takes no waiting and no [`Condition`] holds that it would have to
/// act on: it can ignore `Shared`, and the one after `ignoring`. A word after `unless` has to be 0 too. Otherwise it calls
/// `$general`, which enters the worker by itself.
///
/// A function with the same arguments and calling convention is reached by a jump. That is why the lock is taken in a
/// function of its own: a worker with no condition pays for no stack frame here.
macro_rules! short_or_general {
    ($worker:expr, $short:ident, $general:ident($($argument:ident),*) $(, ignoring $ignored:ident)? $(, unless $word:expr)?) => {{
        use $crate::conditions::Condition;

        /// Each argument's name also stands for its type.
        #[allow(non_camel_case_types, clippy::too_many_arguments)]
        #[inline(never)]
        extern "C-unwind" fn out_of_line<$($argument,)* T>(
            $($argument: $argument,)*
            body: impl FnOnce($($argument),*) -> T,
        ) -> T {
            body($($argument),*)
        }

        if $worker.conditions.are_none_with(0 $(| $word)?) {
            $short($($argument),*)
        } else {
            out_of_line($($argument,)* |$($argument),*| {
                let (worker, ignored) = ($worker, [Condition::Shared $(, Condition::$ignored)?]);
                match worker.try_lock() {
                    Some(_lock) if worker.conditions.are_none_but(&ignored) $(&& $word == 0)? => $short($($argument),*),
                    _ => $general($($argument),*),
                }
            })
        }
    }};
}

/// The same for a call that ends no request, and so has nothing to tell the threads that sleep at times.
macro_rules! post {
    ($($call:tt)*) => {
        $crate::worker::short_or_general!($($call)*, ignoring HasSleepers)
    };
}

/// The same for a post with a buffer, which `$short` takes for the host's.
macro_rules! post_buffer {
    ($($call:tt)*) => {
        $crate::worker::short_or_general!($($call)*, ignoring HasSleepers, unless ucp::raw::may_have_device_memory_as_word())
    };
}

pub(crate) use {post, post_buffer, short_or_general};

pub type Lock<'a> = ReentrantMutexGuard<'a, RawMutex, ThreadId, ()>;

/// Keeps a thread in a worker until it is dropped.
pub struct Guard<'a> {
    entered: Entered<'a>,
    /// Those that it wakes then.
    sleepers: Option<&'a Sleepers>,
    _lock: Option<Lock<'a>>,
}

impl Guard<'_> {
    /// The same, as from [`Worker::enter`].
    #[inline(always)]
    pub fn waking(mut self) -> Self {
        self.sleepers = Some(&self.worker.sleepers);
        self.pass_on_abandoned();
        self
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(sleepers) = self.sleepers {
            sleepers.wake(&self.worker.conditions);
        }
    }
}

impl<'a> Deref for Guard<'a> {
    type Target = Entered<'a>;

    fn deref(&self) -> &Entered<'a> {
        &self.entered
    }
}

impl DerefMut for Guard<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.entered
    }
}

/// A worker that this thread is in, and no other.
pub struct Entered<'a> {
    pub worker: &'a Worker,
}

macro_rules! parts {
    ($($part:ident: $type:ty),*) => {$(
        pub fn $part(&mut self) -> &mut $type {
            // SAFETY: no other thread is in the worker, and this loan ends before a callback enters it again.
            unsafe { &mut (*self.worker.state.get()).$part }
        }
    )*};
}

impl Entered<'_> {
    parts!(
        attended: Attended, requests: Pool<Request>, abandoned: Vec<RequestId>, postponed: Postponed,
        endpoints: Endpoints, listeners: Listeners, handlers: Handlers, loans: Loans
    );

    /// The engine, which its stand-in keeps out of for as long as the result lives.
    #[inline]
    pub fn engine(&mut self) -> raw::Entered<'_> {
        self.attended().enter()
    }

    /// The engine's next notice. The engine is left before anything acts on that.
    #[inline]
    pub fn next_notice(&mut self) -> Option<raw::Notice> {
        self.engine().next_notice()
    }

    /// Tells the engine of the requests that were given up inside a datatype's callback.
    #[inline]
    pub fn pass_on_abandoned(&mut self) {
        while let Some(request) = self.abandoned().pop() {
            self.worker.conditions.set(Condition::HasAbandoned, false);
            self.engine().abandon(request);
        }
    }

    /// The record of the endpoint `id`, made if there is none.
    pub fn record(&mut self, id: EndpointId) -> &mut Record {
        let worker = self.worker.handle();
        self.endpoints().record(worker, id)
    }

    /// Accepts a client if there is memory for it, and else rejects it.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        reserve::check().and_then(|()| self.endpoints().make_room())?;
        self.engine().accept(request)
    }

    /// Arms the engine, unless callbacks or messages wait above it.
    pub fn arm_engine(&mut self) -> Result<Arm> {
        if self.is_busy() { Ok(Arm::Busy) } else { self.engine().arm() }
    }

    /// Whether progress has something to do, whatever the engine has.
    pub fn is_busy(&mut self) -> bool {
        !self.postponed().is_empty() || self.worker.is(Condition::Starved)
    }
}
