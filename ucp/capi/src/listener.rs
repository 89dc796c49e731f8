//! What a `ucp_listener_h` and a `ucp_conn_request_h` point to.
//!
//! Each is its worker's until the client destroys, accepts or rejects it, and is freed with the worker otherwise.

use std::net::SocketAddr;
use std::ptr::NonNull;

use hashbrown::HashMap;
use ucp::raw::{CallId, ConnectionRequest, ListenerId};

use crate::abi::*;
use crate::boundary::report;
use crate::worker::{Entered, Worker};

/// Who hears of a client.
#[derive(Clone, Copy)]
pub enum OnCall {
    /// Is given the endpoint.
    Accept(unsafe extern "C" fn(ucp_ep_h, *mut c_void)),
    /// Decides.
    Ask(unsafe extern "C" fn(ucp_conn_request_h, *mut c_void)),
}

#[derive(Clone, Copy)]
pub struct Listener {
    pub worker: NonNull<Worker>,
    pub id: ListenerId,
    pub address: SocketAddr,
    pub on_call: OnCall,
    pub arg: *mut c_void,
}

/// A client that waits to be accepted or rejected.
#[derive(Clone, Copy)]
pub struct Caller {
    pub worker: NonNull<Worker>,
    pub request: ConnectionRequest,
}

/// A value at a fixed address that C holds too, which a `Box` would not allow.
struct Handle<T>(NonNull<T>);

impl<T> Handle<T> {
    fn new(value: T) -> Self {
        Self(Box::leak(Box::new(value)).into())
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[derive(Default)]
pub struct Listeners {
    listeners: HashMap<ListenerId, Handle<Listener>>,
    callers: HashMap<CallId, Handle<Caller>>,
}

impl Listeners {
    pub fn add(&mut self, listener: Listener) -> ucp_listener_h {
        self.listeners.entry(listener.id).or_insert(Handle::new(listener)).0.as_ptr()
    }

    pub fn remove(&mut self, id: ListenerId) {
        self.listeners.remove(&id);
    }

    pub fn remove_caller(&mut self, call: CallId) {
        self.callers.remove(&call);
    }
}

/// Tells the client of a listener that someone has called.
pub unsafe fn called(worker: &mut Entered<'_>, request: ConnectionRequest) {
    let Some(listener) = worker.listeners().listeners.get(&request.listener) else {
        return worker.engine().reject(request.call);
    };
    // SAFETY: the listener is live, and its callback runs with no part of the worker borrowed.
    unsafe {
        let (Listener { on_call, arg, .. }, owner) = (listener.0.read(), worker.worker);
        match on_call {
            OnCall::Ask(callback) => {
                let caller = Handle::new(Caller { worker: owner.into(), request });
                let handle = worker.listeners().callers.entry(request.call).or_insert(caller).0.as_ptr();
                callback(handle, arg);
            }
            OnCall::Accept(callback) => match worker.engine().accept(request.call) {
                Ok(id) => callback(worker.endpoints().record(owner, id).handle(), arg),
                Err(error) => _ = report("cannot accept a client", &error),
            },
        }
    }
}
