//! What a `ucp_ep_h` points to, and a worker's table of them.
//!
//! An endpoint has one handle, whether the client made it or was lent it for replies. The handle lasts until the
//! client closes it or destroys the worker, so using one whose peer has gone is an error and never a fault.

use std::ptr::NonNull;

use hashbrown::HashMap;
use ucp::raw::EndpointId;
use ucs::{Error, Status};

use crate::abi::*;
use crate::boundary::Handle;
use crate::worker::{Entered, Worker};

/// The handle. It never changes, so that posts read it with no lock.
pub struct Endpoint {
    pub id: EndpointId,
    worker: NonNull<Worker>,
}

impl Endpoint {
    #[inline(always)]
    pub unsafe fn worker<'a>(&self) -> &'a Worker {
        // SAFETY: a handle is freed with its worker at the latest.
        unsafe { self.worker.as_ref() }
    }
}

/// A handle, and what the client has said about its endpoint.
pub struct Record {
    pub handle: Handle<Endpoint>,
    pub name: Option<String>,
    /// What the error handler and `ucp_stream_worker_poll` are given: the `user_data` or the handler's `arg`,
    /// whichever came last.
    pub arg: *mut c_void,
    /// Whether a `user_data` was ever given. Without one, a query answers null.
    pub has_user_data: bool,
    pub on_error: ucp_err_handler_cb_t,
}

#[derive(Default)]
pub struct Endpoints(HashMap<EndpointId, Record>);

impl Endpoints {
    /// Makes room for an endpoint of the client's and for a reply endpoint, which cannot be refused.
    pub fn make_room(&mut self) -> Result<(), Status> {
        self.0.try_reserve(2).map_err(|_| Status::NoMemory)
    }

    #[inline(always)]
    pub fn get(&self, id: EndpointId) -> Option<&Record> {
        self.0.get(&id)
    }

    /// The record of the endpoint `id` of `worker`, made if there is none.
    pub fn record(&mut self, worker: &Worker, id: EndpointId) -> &mut Record {
        self.0.entry(id).or_insert_with(|| Record {
            handle: Handle::new(Endpoint { id, worker: worker.into() }),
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

/// Tells the client that an endpoint has failed, unless it has closed that meanwhile.
pub unsafe fn failed(worker: &mut Entered<'_>, id: EndpointId, error: &Error) {
    let Some(record) = worker.endpoints().get(id) else { return };
    let (ep, handler) = (record.handle.as_ptr(), record.on_error.map(|callback| (callback, record.arg)));
    // At the end of a job, peers that leave first are no news.
    if handler.is_some() || error.status() == Status::ConnectionReset {
        ucs::info!("{error}");
    } else {
        ucs::error!("{error}");
    }
    if let Some((callback, arg)) = handler {
        // SAFETY: the client's callback, with no part of the worker borrowed.
        unsafe { callback(arg, ep, error.status().code()) };
    }
}
