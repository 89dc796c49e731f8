//! What a `ucp_worker_h` points to, and the loop that turns the engine's notices into callbacks.
//!
//! A callback may call into its worker. So the worker's state is reached only through an [`Entered`], which lends
//! it out between callbacks and never across one. With `UCS_THREAD_MODE_MULTI` that also holds a re-entrant lock.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use ucp::raw::{Arm, Engine, Notice, Polled, Waker};
use ucs::Result;
use ucs::mem::Pool;

use crate::abi::*;
use crate::context::Context;
use crate::endpoint::{self, Endpoints};
use crate::handlers::{self, Handlers, Loans};
use crate::listener::{self, Listeners};
use crate::request::{Outcome, Request, Unheard};

/// What the client said when making a worker.
pub struct Settings {
    pub thread_mode: ucs_thread_mode_t,
    pub name: Option<String>,
    pub client_id: u64,
    pub am_alignment: usize,
}

pub struct Worker {
    pub settings: Settings,
    state: UnsafeCell<State>,
    lock: ReentrantMutex<()>,
    /// Outside the state, since any thread may use it in any mode.
    pub waker: Result<Waker>,
    pub context: Arc<Context>,
}

/// Operations that ended within their calls, and whose requests complete at the next progress.
type Postponed = VecDeque<(NonNull<Request>, Outcome)>;

struct State {
    /// Dropped first, so that nothing touches a request's buffer when the pool goes.
    engine: Engine,
    requests: Pool<Request>,
    unheard: Unheard,
    postponed: Postponed,
    endpoints: Endpoints,
    listeners: Listeners,
    handlers: Handlers,
    loans: Loans,
}

impl Worker {
    pub fn new(context: Arc<Context>, settings: Settings) -> Result<Self> {
        let engine = Engine::new(&context.inner)?;
        let waker = engine.waker();
        let state = State {
            engine,
            requests: context.client_area.pool()?,
            unheard: Unheard::default(),
            postponed: Postponed::new(),
            endpoints: Endpoints::default(),
            listeners: Listeners::default(),
            handlers: Handlers::default(),
            loans: Loans::default(),
        };
        Ok(Self { settings, state: state.into(), lock: ReentrantMutex::new(()), waker, context })
    }

    /// Whether entering takes the lock.
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.settings.thread_mode == UCS_THREAD_MODE_MULTI
    }

    /// # Safety
    /// The client keeps to the thread mode, and no other `Entered` of this thread has the state on loan.
    #[inline(always)]
    pub unsafe fn enter(&self) -> Entered<'_> {
        Entered { worker: self, _lock: self.is_shared().then(|| self.lock.lock()) }
    }

    /// As [`enter`](Self::enter), for a worker that is not shared. No trace of the lock is compiled in.
    #[inline(always)]
    pub unsafe fn enter_unshared(&self) -> Entered<'_> {
        Entered { worker: self, _lock: None }
    }

    /// Runs `body` entered, so that a worker that is not shared pays one branch for the lock.
    #[inline(always)]
    pub unsafe fn with<T>(&self, body: impl FnOnce(&mut Entered<'_>) -> T) -> T {
        #[inline(never)]
        unsafe fn locked<T>(worker: &Worker, body: impl FnOnce(&mut Entered<'_>) -> T) -> T {
            // SAFETY: the caller's promise.
            body(&mut unsafe { worker.enter() })
        }
        // SAFETY: the caller's promise.
        unsafe { if self.is_shared() { locked(self, body) } else { body(&mut self.enter_unshared()) } }
    }
}

/// One thread's stay in a worker.
pub struct Entered<'a> {
    pub worker: &'a Worker,
    _lock: Option<ReentrantMutexGuard<'a, ()>>,
}

macro_rules! parts {
    ($($part:ident: $type:ty),*) => {$(
        #[inline(always)]
        pub fn $part(&mut self) -> &mut $type {
            // SAFETY: no other thread is in the worker, and this loan ends before a callback enters it again.
            unsafe { &mut (*self.worker.state.get()).$part }
        }
    )*};
}

impl Entered<'_> {
    parts!(
        engine: Engine, requests: Pool<Request>, unheard: Unheard, postponed: Postponed,
        endpoints: Endpoints, listeners: Listeners, handlers: Handlers, loans: Loans
    );

    /// Polls the transports and runs the callbacks that are due. Returns how many things happened.
    #[inline(always)]
    pub unsafe fn progress(&mut self) -> usize {
        let mut events = 0;
        // SAFETY: a completion is of a pending request, and the client's callbacks are as it said.
        unsafe {
            loop {
                let polled = self.engine().poll_with(
                    #[inline(always)]
                    |completion| Request::succeed(completion),
                );
                let last = match polled {
                    Polled::Received { completion: request, last } => {
                        Request::complete(request, self, request.as_ref().success());
                        last
                    }
                    Polled::Active { message, last } => {
                        handlers::deliver(self, message);
                        last
                    }
                    Polled::Over(more) => break events += more,
                };
                events += 1;
                if last {
                    break;
                }
            }
            if self.engine().has_notices() || !self.postponed().is_empty() {
                events += self.deliver() + self.catch_up();
            }
        }
        events
    }

    /// Prepares to sleep, unless there is progress to make.
    pub fn arm(&mut self) -> Result<Arm> {
        if self.postponed().is_empty() { self.engine().arm() } else { Ok(Arm::Busy) }
    }

    #[inline(never)]
    unsafe fn catch_up(&mut self) -> usize {
        let mut count = 0;
        while let Some((request, outcome)) = self.postponed().pop_front() {
            count += 1;
            // SAFETY: the request is pending, and this worker's.
            unsafe { Request::complete(request, self, outcome) };
        }
        count
    }

    /// Acts on each of the engine's notices, and returns how many there were.
    #[inline(never)]
    unsafe fn deliver(&mut self) -> usize {
        let mut count = 0;
        while let Some(notice) = self.engine().next_notice() {
            count += 1;
            // SAFETY: a completion is of a pending request, and the client's callbacks are as it said.
            unsafe {
                match notice {
                    Notice::Completed(done) => {
                        Request::complete(Request::with_cookie(done.cookie), self, done.into())
                    }
                    Notice::ActiveMessage(message) => handlers::deliver(self, message),
                    notice => self.deliver_rare(notice),
                }
            }
        }
        count
    }

    #[cold]
    unsafe fn deliver_rare(&mut self, notice: Notice) {
        // SAFETY: the caller's promise.
        unsafe {
            match notice {
                Notice::EndpointFailed { endpoint, error } => endpoint::failed(self, endpoint, &error),
                Notice::ConnectionRequest(request) => listener::called(self, request),
                // A client may have kept a reply endpoint, so its handle outlives it.
                _ => {}
            }
        }
    }
}
