//! The loop that turns what the engine has found into callbacks.
//!
//! Each callback runs with no part of the worker borrowed, so it may post, free, and make progress itself.

use ucp::raw::{ConnectionRequest, EndpointId, Notice, Polled};
use ucs::{Error, Status};

use crate::abi::*;
use crate::boundary::{calling_back, report};
use crate::conditions::Condition;
use crate::listener::{Listener, OnRequest};
use crate::request::Request;
use crate::worker::{Entered, Worker, short_or_general};
use crate::{active, completion};

/// Polls the transports and runs the callbacks that are due. Returns how many things happened.
///
/// # Safety
/// The promises about threads and callbacks.
#[inline(always)]
pub unsafe fn progress(worker: &Worker) -> c_uint {
    // SAFETY: the macro enters the worker for `poll`, and both promises are passed on.
    unsafe { short_or_general!(worker, poll_unless_idle, enter_and_poll(worker)) }
}

/// # Safety
/// That of [`poll`].
#[inline(always)]
unsafe extern "C-unwind" fn poll_unless_idle(worker: &Worker) -> c_uint {
    // SAFETY: the worker is entered, and the promise about callbacks is passed on.
    unsafe {
        let mut entered = worker.assume_entered();
        if entered.attended().stays_idle() && entered.postponed().is_empty() { 0 } else { poll(worker) }
    }
}

/// As [`progress`], for a worker that is locked, starved or slept on.
///
/// # Safety
/// The promises about threads and callbacks.
#[inline(never)]
unsafe extern "C-unwind" fn enter_and_poll(worker: &Worker) -> c_uint {
    calling_back(|| {
        // SAFETY: the client keeps to the thread mode, and no loan of the state lasts into its code.
        let Some(mut entered) = (unsafe { worker.try_enter() }) else { return 0 };
        let Worker { sleepers, conditions, .. } = worker;
        sleepers.note_awake(conditions);
        // SAFETY: the worker is entered, and the promise about callbacks is passed on.
        let events = unsafe { if worker.is(Condition::Starved) { resume(worker) } else { poll(worker) } };
        if events > 0 {
            sleepers.after_completion(conditions);
        } else if worker.is(Condition::Armed) {
            sleepers.rearm(conditions, || entered.arm_engine());
        }
        events
    })
}

/// # Safety
/// That of [`Worker::assume_entered`], and the promise about callbacks.
#[inline(never)]
unsafe extern "C-unwind" fn poll(worker: &Worker) -> c_uint {
    // SAFETY: the worker is entered, and the promise about callbacks is passed on.
    calling_back(|| unsafe {
        let (mut events, next) = poll_once(worker);
        if next == Next::Poll {
            events += poll_the_rest(worker);
        }
        let mut entered = worker.assume_entered();
        if (next != Next::Nothing && entered.engine().has_notices()) || !entered.postponed().is_empty() {
            events += deliver(worker);
        }
        events
    })
}

/// The loop is kept apart, so that a progress that needs no second poll does not pay for setting it up.
///
/// # Safety
/// That of [`Worker::assume_entered`], and the promise about callbacks.
#[inline(never)]
unsafe fn poll_the_rest(worker: &Worker) -> c_uint {
    let mut events = 0;
    loop {
        // SAFETY: the worker is entered, and the promise about callbacks is passed on.
        let (more, next) = unsafe { poll_once(worker) };
        events += more;
        if next != Next::Poll {
            return events;
        }
    }
}

/// What is left to do after a poll.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Nothing,
    /// There may be some to deliver.
    Notices,
    Poll,
}

/// Polls up to the first callback, and runs it. Returns how many things happened, and what is left.
///
/// # Safety
/// That of [`Worker::assume_entered`], and the promise about callbacks.
#[inline(always)]
unsafe fn poll_once(worker: &Worker) -> (c_uint, Next) {
    // SAFETY: the worker is entered, and each completion's cookie is the header of one of its pending requests.
    unsafe {
        let mut entered = worker.assume_entered();
        let mut engine = entered.engine();
        let polled = engine.poll_with(|done| Request::succeed(done));
        let poll_unless = |is_over| if is_over { Next::Notices } else { Next::Poll };
        match polled {
            Polled::Received { completion: request, last } => {
                drop(engine);
                completion::complete(&mut entered, request, request.as_ref().success());
                (1, poll_unless(last))
            }
            Polled::Active { message, last } => {
                drop(engine);
                active::deliver(&mut entered, message);
                (1, poll_unless(last || worker.is(Condition::Starved)))
            }
            Polled::Over(0) if !engine.has_notices() => {
                engine.leave_idle();
                // A program may count on one in a loop of progress, since UCX polls its sockets there.
                ucs::sys::cancel::point();
                (0, Next::Nothing)
            }
            Polled::Over(events) => {
                (events as c_uint, if engine.has_notices() { Next::Notices } else { Next::Nothing })
            }
        }
    }
}

/// Delivers what had to wait for memory, as far as there is some now. It takes no more from the transports.
///
/// # Safety
/// That of [`Worker::assume_entered`], and the promise about callbacks.
#[cold]
unsafe fn resume(worker: &Worker) -> c_uint {
    // SAFETY: the worker is entered, and the promise about callbacks is passed on.
    unsafe { c_uint::from(active::resume(&mut worker.assume_entered())) + deliver(worker) }
}

/// Acts on each of the engine's notices, and then completes the postponed requests. Returns how many there were.
///
/// # Safety
/// That of [`Worker::assume_entered`], and the promise about callbacks.
#[inline(never)]
unsafe fn deliver(worker: &Worker) -> c_uint {
    let mut count = 0;
    // SAFETY: the worker is entered. A completion's cookie and a postponed request are headers of its pending requests.
    unsafe {
        let entered = &mut worker.assume_entered();
        entered.pass_on_abandoned();
        while !worker.is(Condition::Starved)
            && let Some(notice) = entered.next_notice()
        {
            count += 1;
            match notice {
                Notice::Completed(done) => {
                    completion::complete(entered, Request::with_cookie(done.cookie), done.into())
                }
                Notice::ActiveMessage(message) => active::deliver(entered, message),
                Notice::EndpointFailed { endpoint, error } => endpoint_failed(entered, endpoint, error),
                Notice::ConnectionRequest(request) => connection_requested(entered, request),
                // A client may have kept a reply endpoint, so its handle outlives it.
                other => drop(other),
            }
        }
        while let Some((request, outcome)) = entered.postponed().pop_front() {
            count += 1;
            completion::complete(entered, request, outcome);
        }
    }
    count
}

/// Tells the client that an endpoint has failed, unless it has closed that meanwhile.
///
/// # Safety
/// The promise about callbacks.
#[cold]
unsafe fn endpoint_failed(worker: &mut Entered<'_>, id: EndpointId, error: Error) {
    let Some(record) = worker.endpoints().get(id) else { return };
    let (ep, handler) = (record.handle(), record.on_error.map(|callback| (callback, record.arg)));
    // At the end of a job, it is normal for peers to leave first.
    if handler.is_some() || error.status() == Status::ConnectionReset {
        ucs::info!("{error}");
    } else {
        ucs::error!("{error}");
    }
    if let Some((callback, arg)) = handler {
        // SAFETY: the client's callback gets its own argument, with no part of the worker borrowed.
        unsafe { callback(arg, ep, error.status().code()) };
    }
}

/// Tells a listener's owner of a connection request. If the listener has gone, that rejects the client.
///
/// # Safety
/// The promise about callbacks.
#[cold]
unsafe fn connection_requested(worker: &mut Entered<'_>, request: Box<ConnectionRequest>) {
    let Some(listener) = worker.listeners().get(&request.listener) else { return };
    // SAFETY: a listener in the table is live. Its callback gets its own argument, with no part of the worker borrowed.
    unsafe {
        let Listener { on_request, arg, .. } = *listener.as_ptr();
        match on_request {
            OnRequest::Ask(callback) => callback(Box::into_raw(request), arg),
            OnRequest::Accept(callback) => match worker.accept(*request) {
                Ok(id) => callback(worker.record(id).handle(), arg),
                Err(error) => _ = report("cannot accept a client", &error),
            },
        }
    }
}
