//! What a `ucp_ep_h` points to, and a worker's table of them.
//!
//! An endpoint has one handle, whether the client made it or was lent it for replies. The handle lasts until the
//! client closes it or destroys the worker, so using one whose peer has gone is an error and never a fault.

use hashbrown::HashMap;
use ucp::raw::EndpointId;
use ucs::Status;

use crate::abi::*;
use crate::boundary::Handle;

/// What the handle points to. It never changes, so that posts read it with no lock.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub id: EndpointId,
    pub worker: ucp_worker_h,
}

impl Endpoint {
    /// # Safety
    /// The promise about handles: the endpoint has not been closed, nor its worker destroyed.
    pub unsafe fn of(handle: ucp_ep_h) -> Self {
        // SAFETY: a live handle is the address of the endpoint in a `Record`.
        unsafe { *handle.cast() }
    }
}

/// A handle, and what the client has said about its endpoint.
pub struct Record {
    endpoint: Handle<Endpoint>,
    pub name: Option<String>,
    /// What the error handler and `ucp_stream_worker_poll` are given: the `user_data` or the handler's `arg`,
    /// whichever came last.
    pub arg: *mut c_void,
    /// Whether a `user_data` was ever given. Without one, a query answers null.
    pub has_user_data: bool,
    pub on_error: ucp_err_handler_cb_t,
}

impl Record {
    pub fn handle(&self) -> ucp_ep_h {
        self.endpoint.as_ptr().cast()
    }
}

#[derive(Default)]
pub struct Endpoints(HashMap<EndpointId, Record>);

impl Endpoints {
    /// Makes room for an endpoint of the client's and for a reply endpoint, which cannot be refused.
    pub fn make_room(&mut self) -> Result<(), Status> {
        self.0.try_reserve(2).map_err(|_| Status::NoMemory)
    }

    pub fn get(&self, id: EndpointId) -> Option<&Record> {
        self.0.get(&id)
    }

    /// The record of the endpoint `id` of `worker`, made if there is none.
    pub fn record(&mut self, worker: ucp_worker_h, id: EndpointId) -> &mut Record {
        self.0.entry(id).or_insert_with(|| Record {
            endpoint: Handle::new(Endpoint { id, worker }),
            name: None,
            arg: std::ptr::null_mut(),
            has_user_data: false,
            on_error: None,
        })
    }

    /// Frees the endpoint's handle.
    pub fn remove(&mut self, id: EndpointId) {
        self.0.remove(&id);
    }
}
