//! What a `ucp_worker_h` points to, and the loop that turns the engine's notices into callbacks.
//!
//! A callback may call into its worker. So the worker's state is reached only through an [`Entered`], which lends
//! it out between callbacks and never across one. With `UCS_THREAD_MODE_MULTI` that also holds a re-entrant lock.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use ucp::raw::{Engine, Notice, Polled};
use ucs::Result;
use ucs::mem::Pool;

use crate::abi::*;
use crate::context::Context;
use crate::endpoint::{self, Endpoints};
use crate::handlers::{self, Handlers};
use crate::listener::{self, Listeners};
use crate::loans::Loans;
use crate::request::{Outcome, Request, Unheard};
use crate::sleep::{self, Sleepers};

/// What the client said when making a worker.
pub struct Settings {
    pub thread_mode: ucs_thread_mode_t,
    pub name: Option<String>,
    pub client_id: u64,
    pub am_alignment: usize,
}

/// A reason why calls cannot go straight to the engine.
#[derive(Clone, Copy)]
pub enum Condition {
    /// Entering takes the lock.
    Shared = 1,
    /// A thread may be asleep on the descriptor.
    Armed = 2,
    /// Messages wait until there is memory for them.
    Starved = 4,
    /// A datatype's callback is running inside the engine.
    Packing = 8,
}

pub struct Worker {
    pub settings: Settings,
    /// Bits of [`Condition`], so that the fast paths test them all at once. They change only while it is entered.
    conditions: AtomicU8,
    state: UnsafeCell<State>,
    lock: ReentrantMutex<()>,
    pub sleepers: Sleepers,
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
        let sleepers = Sleepers::new(engine.waker());
        let conditions =
            if settings.thread_mode == UCS_THREAD_MODE_MULTI { Condition::Shared as u8 } else { 0 }.into();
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
        Ok(Self {
            settings,
            conditions,
            state: state.into(),
            lock: ReentrantMutex::new(()),
            sleepers,
            context,
        })
    }

    #[inline(always)]
    pub fn is(&self, condition: Condition) -> bool {
        self.conditions.load(Ordering::Relaxed) & condition as u8 != 0
    }

    /// Whether no [`Condition`] holds.
    #[inline(always)]
    pub fn is_direct(&self) -> bool {
        self.conditions.load(Ordering::Relaxed) == 0
    }

    /// The caller has entered the worker.
    pub fn set(&self, condition: Condition, holds: bool) {
        let others = self.conditions.load(Ordering::Relaxed) & !(condition as u8);
        self.conditions.store(if holds { others | condition as u8 } else { others }, Ordering::Relaxed);
    }

    /// Enters for a call that may make work or end a request. Leaving wakes whoever sleeps on the worker.
    ///
    /// # Safety
    /// The client keeps to the thread mode, and no other `Entered` of this thread has the state on loan.
    ///
    /// # Panics
    /// Inside a datatype's callback, before anything has changed.
    #[inline(always)]
    pub unsafe fn enter(&self) -> Entered<'_> {
        // SAFETY: this has the same contract.
        Entered { _wake: Some(WakeOnDrop(self)), ..unsafe { self.enter_quietly() } }
    }

    /// As [`enter`](Self::enter), but wakes nobody.
    #[inline(always)]
    pub unsafe fn enter_quietly(&self) -> Entered<'_> {
        // SAFETY: the client keeps to the thread mode, and the engine is checked not to be on loan.
        let entered = unsafe { self.lock() };
        assert!(!self.is(Condition::Packing), "a datatype's pack or unpack callback may not use its worker");
        entered
    }

    /// As [`enter_quietly`](Self::enter_quietly), for a caller that leaves the engine alone.
    #[inline(always)]
    pub unsafe fn lock(&self) -> Entered<'_> {
        Entered { worker: self, _wake: None, _lock: self.is(Condition::Shared).then(|| self.lock.lock()) }
    }

    /// As [`enter`](Self::enter), for a worker that [is direct](Self::is_direct). It compiles to nothing.
    #[inline(always)]
    pub unsafe fn enter_directly(&self) -> Entered<'_> {
        Entered { worker: self, _wake: None, _lock: None }
    }

    /// Polls the transports and runs the callbacks that are due. Returns how many things happened.
    #[inline(always)]
    pub unsafe fn progress(&self) -> usize {
        // SAFETY: the client keeps to the thread mode, and its callbacks are as it said.
        unsafe {
            if self.is_direct() { self.enter_directly().progress() } else { self.progress_indirectly() }
        }
    }

    #[inline(never)]
    unsafe fn progress_indirectly(&self) -> usize {
        // SAFETY: as in `progress`.
        unsafe {
            let mut worker = self.enter_quietly();
            sleep::note_awake(self);
            let events = if self.is(Condition::Starved) { worker.resume() } else { worker.progress() };
            sleep::after_progress(&mut worker, events);
            events
        }
    }
}

/// One thread's stay in a worker.
pub struct Entered<'a> {
    pub worker: &'a Worker,
    /// Dropped before the lock.
    _wake: Option<WakeOnDrop<'a>>,
    _lock: Option<ReentrantMutexGuard<'a, ()>>,
}

struct WakeOnDrop<'a>(&'a Worker);

impl Drop for WakeOnDrop<'_> {
    #[inline]
    fn drop(&mut self) {
        sleep::wake(self.0);
    }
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

    #[inline(always)]
    unsafe fn progress(&mut self) -> usize {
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
                        last || self.worker.is(Condition::Starved)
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

    /// Delivers what had to wait for memory, as far as there is some now. It takes no more from the transports.
    #[cold]
    unsafe fn resume(&mut self) -> usize {
        // SAFETY: a completion is of a pending request, and the client's callbacks are as it said.
        unsafe { handlers::resume(self) + self.deliver() + self.catch_up() }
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
        while !self.worker.is(Condition::Starved)
            && let Some(notice) = self.engine().next_notice()
        {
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
