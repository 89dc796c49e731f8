//! Watching, cancelling and freeing a request.

use std::ffi::CStr;

use super::worker::ucp_worker_progress;
use crate::abi::*;
use crate::boundary::{calling_back, catching, explain, field, fill, invalid, status_of, write_text};
use crate::completion;
use crate::request::{Kind, Owner, Request};
use crate::status_text::ucs_status_string;
use crate::worker::{Guard, Worker, post};

/// Gives `UCS_INPROGRESS`, or how the operation ended. Any thread may call it, and it takes no lock.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    Request::before(request).as_ref().status()
}

/// The same, and once a tag receive has ended, what it matched.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    let (status, received) = Request::before(request).as_ref().test();
    if let Some(received) = received.filter(|_| !info.is_null()) {
        info.write(received);
    }
    status
}

/// The same, and once a stream receive has ended, how many bytes it got.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    length_p: *mut usize,
) -> ucs_status_t {
    let (status, received) = Request::before(request).as_ref().test();
    if let Some(received) = received {
        length_p.write(received.length);
    }
    status
}

/// Says what a request is, and how it stands.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_request_query(
    request: *mut c_void,
    attr: *mut ucp_request_attr_t,
) -> ucs_status_t {
    explain("ucp_request_query", || {
        let request = Request::before(request).as_ref();
        let status = request.status();
        if let Some(room) = field!(attr.debug_string if UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let size = field!(attr.debug_string_size if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE)
                .ok_or_else(|| invalid("debug_string has no size"))?;
            let state = CStr::from_ptr(ucs_status_string(status)).to_string_lossy();
            write_text(
                &format!("{} in {} memory: {state}", request.kind.name(), request.memory_type().name()),
                room,
                size,
            );
        }
        fill!(attr.status if UCP_REQUEST_ATTR_FIELD_STATUS => status);
        fill!(attr.mem_type if UCP_REQUEST_ATTR_FIELD_MEM_TYPE => request.memory_type() as ucs_memory_type_t);
        Ok(())
    })
}

/// Ends a receive that has no message yet with `UCS_ERR_CANCELED`, and calls back before returning. Anything else,
/// a send included, goes on. The request must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_request_cancel(_worker: ucp_worker_h, request: *mut c_void) {
    calling_back(|| {
        let request = Request::before(request);
        let owner = Worker::of(request.as_ref().worker);
        let Some(mut worker) = owner.try_enter().map(Guard::waking) else { return };
        // MPI libraries take a send that is not cancelled on return to be one that will arrive.
        let Request { kind, op, .. } = *request.as_ref();
        if matches!(kind, Kind::TagReceive | Kind::StreamReceive)
            && request.as_ref().status() == UCS_INPROGRESS
        {
            worker.engine().cancel(op);
            let done = worker.engine().take_completion(op);
            if let Some(done) = done {
                completion::complete(&mut worker, request, done.into());
                owner.sleepers.after_completion(&owner.conditions);
            }
        }
    })
}

/// Gives a request back. If it is pending, its operation goes on but its callback is dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_request_free(request: *mut c_void) {
    post!(Worker::of(Request::before(request).as_ref().worker), free_short, free(request))
}

#[inline(always)]
unsafe fn free_short(request: *mut c_void) {
    let this = Request::before(request);
    let header = this.as_ref();
    if header.owner.get() == Owner::Lent && header.status() != UCS_INPROGRESS {
        header.owner.set(Owner::Pool);
        Worker::of(header.worker).assume_entered().requests().put(this);
    } else {
        free(request);
    }
}

#[inline(never)]
unsafe extern "C-unwind" fn free(request: *mut c_void) {
    release(request, false);
}

pub unsafe fn release(request: *mut c_void, keep_callback: bool) {
    let request = Request::before(request);
    catching(|| completion::release(&mut Worker::of(request.as_ref().worker).lock(), request, keep_callback))
}

/// Gives up what a call returned, and says whether it is over, pending or has failed.
pub unsafe fn detach(answer: ucs_status_ptr_t) -> ucs_status_t {
    let status = status_of(answer);
    if status == UCS_INPROGRESS {
        ucp_request_free(answer);
    }
    status
}

/// Makes progress until what a call returned is over. Other threads get their turns in the worker.
pub unsafe fn wait(worker: ucp_worker_h, answer: ucs_status_ptr_t) -> ucs_status_t {
    /// After so many idle turns the peer is probably waiting for this core.
    const SPINS: usize = 1024;
    let (mut status, mut idle) = (status_of(answer), 0);
    if status == UCS_INPROGRESS {
        while status == UCS_INPROGRESS {
            idle = if ucp_worker_progress(worker) == 0 { idle + 1 } else { 0 };
            if idle > SPINS {
                std::thread::yield_now();
            }
            status = ucp_request_check_status(answer);
        }
        ucp_request_free(answer);
    }
    status
}
