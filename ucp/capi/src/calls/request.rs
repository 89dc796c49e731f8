//! Watching, cancelling and freeing a request.

use std::ffi::CStr;

use crate::abi::*;
use crate::boundary::{explain, field, fill, guard, invalid, write_text};
use crate::request::{Kind, Request};
use crate::sleep;
use crate::status_text::ucs_status_string;

/// Gives `UCS_INPROGRESS`, or how the operation ended. Any thread may call it, and it takes no lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    Request::before(request).as_ref().status()
}

/// The same, and once a tag receive has ended, what it matched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_request_test(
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
pub unsafe extern "C" fn ucp_stream_recv_request_test(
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
pub unsafe extern "C" fn ucp_request_query(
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
            write_text(&format!("{} in host memory: {state}", request.kind().name()), room, size);
        }
        fill!(attr.status if UCP_REQUEST_ATTR_FIELD_STATUS => status);
        fill!(attr.mem_type if UCP_REQUEST_ATTR_FIELD_MEM_TYPE => UCS_MEMORY_TYPE_HOST);
        Ok(())
    })
}

/// Ends a receive that has no message yet with `UCS_ERR_CANCELED`, and calls back before returning. Anything else,
/// a send included, goes on. The request must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_cancel(_worker: ucp_worker_h, request: *mut c_void) {
    guard(|| {
        let request = Request::before(request);
        let mut worker = request.as_ref().worker().enter();
        // MPI libraries take a send that is not cancelled on return to be one that will arrive.
        let is_receive = matches!(request.as_ref().kind(), Kind::TagReceive | Kind::StreamReceive);
        if is_receive && request.as_ref().status() == UCS_INPROGRESS {
            let op = request.as_ref().op();
            worker.engine().cancel(op);
            if let Some(done) = worker.engine().take_completion(op) {
                Request::complete(request, &mut worker, done.into());
                sleep::after_completion(worker.worker);
            }
        }
    })
}

#[inline(always)]
pub unsafe fn release(request: *mut c_void, keep_callback: bool) {
    let request = Request::before(request);
    guard(|| Request::release(request, &mut request.as_ref().worker().lock(), keep_callback))
}

/// Gives a request back. If it is pending, its operation goes on but its callback is dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    if !Request::release_ended(Request::before(request)) {
        free_somehow(request);
    }
}

#[inline(never)]
unsafe extern "C" fn free_somehow(request: *mut c_void) {
    release(request, false);
}
