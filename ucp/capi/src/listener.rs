//! What a `ucp_listener_h` points to, and handing its clients over.
//!
//! A `ucp_conn_request_h` is the engine's request in a box. It belongs to C alone until that accepts or rejects
//! it, which any thread can therefore do.

use std::net::SocketAddr;
use std::ptr::NonNull;

use hashbrown::HashMap;
use ucp::raw::{ConnectionRequest, EndpointId, ListenerId};
use ucs::Result;

use crate::abi::*;
use crate::boundary::{Handle, report};
use crate::reserve;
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

/// A worker's listeners, which are freed with it.
pub type Listeners = HashMap<ListenerId, Handle<Listener>>;

/// Accepts a client if there is memory for it, and else rejects it.
pub fn accept(worker: &mut Entered<'_>, request: ConnectionRequest) -> Result<EndpointId> {
    reserve::check().and_then(|()| worker.endpoints().make_room())?;
    worker.engine().accept(request)
}

/// Tells a listener's owner that a client has called. If the listener has gone, that rejects the client.
pub unsafe fn called(worker: &mut Entered<'_>, request: Box<ConnectionRequest>) {
    let Some(listener) = worker.listeners().get(&request.listener) else { return };
    // SAFETY: the listener is live, and its callback runs with no part of the worker borrowed.
    unsafe {
        let (Listener { on_call, arg, .. }, owner) = (*listener.as_ptr(), worker.worker);
        match on_call {
            OnCall::Ask(callback) => callback(Box::into_raw(request), arg),
            OnCall::Accept(callback) => match accept(worker, *request) {
                Ok(id) => callback(worker.endpoints().record(owner, id).handle.as_ptr(), arg),
                Err(error) => _ = report("cannot accept a client", &error),
            },
        }
    }
}
