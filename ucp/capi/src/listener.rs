//! What a `ucp_listener_h` points to.
//!
//! A `ucp_conn_request_h` is the engine's request in a box. It belongs to C alone until that accepts or rejects
//! it, which any thread can therefore do.

use std::net::SocketAddr;

use hashbrown::HashMap;
use ucp::raw::ListenerId;

use crate::abi::*;
use crate::boundary::Handle;

/// Who hears of a connection request.
#[derive(Clone, Copy)]
pub enum OnRequest {
    /// Is given the endpoint.
    Accept(unsafe extern "C-unwind" fn(ucp_ep_h, *mut c_void)),
    /// Decides.
    Ask(unsafe extern "C-unwind" fn(ucp_conn_request_h, *mut c_void)),
}

#[derive(Clone, Copy)]
pub struct Listener {
    pub worker: ucp_worker_h,
    pub id: ListenerId,
    pub address: SocketAddr,
    pub on_request: OnRequest,
    pub arg: *mut c_void,
}

/// A worker's listeners, which are freed with it.
pub type Listeners = HashMap<ListenerId, Handle<Listener>>;
