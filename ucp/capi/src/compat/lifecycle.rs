//! Older calls on requests, addresses, keys and endpoints.

use std::{mem, ptr};

use super::Param;
use crate::abi::*;
use crate::boundary::{Answer, guard, refuse};
use crate::calls::endpoint::{describe, ucp_ep_close_nbx};
use crate::calls::memory::ucp_memh_pack;
use crate::calls::request::{release, ucp_request_check_status, ucp_tag_recv_request_test, wait};
use crate::calls::worker::ucp_worker_query;
use crate::endpoint::Endpoint;
use crate::request::{Kind, Request};
use crate::worker::Worker;

/// Whether an operation has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    (ucp_request_check_status(request) != UCS_INPROGRESS).into()
}

/// As `ucp_tag_recv_request_test`, for any request. `info` is written only for a tag receive.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    let is_receive = Request::before(request).as_ref().kind == Kind::TagReceive;
    ucp_tag_recv_request_test(request, if is_receive { info } else { ptr::null_mut() })
}

/// As `ucp_request_free`, but a pending request still calls back.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_request_release(request: *mut c_void) {
    release(request, true);
}

/// Returns null, as it does in UCX. `UCP_OP_ATTR_FIELD_REQUEST` takes the caller's own memory.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ucp_request_alloc(_worker: ucp_worker_h) -> *mut c_void {
    ptr::null_mut()
}

/// Gives a worker's address, as `ucp_worker_query` does.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_get_address(
    worker: ucp_worker_h,
    address_p: *mut *mut ucp_address_t,
    address_length_p: *mut usize,
) -> ucs_status_t {
    let mut attr = ucp_worker_attr_t { field_mask: UCP_WORKER_ATTR_FIELD_ADDRESS, ..mem::zeroed() };
    let status = ucp_worker_query(worker, &mut attr);
    (*address_p, *address_length_p) = (attr.address, attr.address_length);
    status
}

/// As `ucp_memh_pack`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_rkey_pack(
    _context: ucp_context_h,
    memh: ucp_mem_h,
    rkey_buffer_p: *mut *mut c_void,
    size_p: *mut usize,
) -> ucs_status_t {
    ucp_memh_pack(memh, &ucp_memh_pack_params_t { field_mask: 0, flags: 0 }, rkey_buffer_p, size_p)
}

/// Frees a packed key.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_rkey_buffer_release(rkey_buffer: *mut c_void) {
    libc::free(rkey_buffer);
}

/// Changes an endpoint's error handler, user data or name, at once. Its peer cannot be changed.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_modify_nb(
    ep: ucp_ep_h,
    params: *const ucp_ep_params_t,
) -> ucs_status_ptr_t {
    guard(|| {
        if (*params).field_mask & (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_SOCK_ADDR) != 0 {
            return Answer::failure(refuse("an endpoint's peer cannot be changed"));
        }
        describe(Worker::of_endpoint(ep), Endpoint::of(ep).id, params);
        ptr::null_mut()
    })
}

/// As `ucp_ep_close_nbx`, with a `ucp_ep_close_mode`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_close_nb(ep: ucp_ep_h, mode: c_uint) -> ucs_status_ptr_t {
    let flags = if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
    ucp_ep_close_nbx(ep, &Param::PLAIN.flags(flags).0)
}

/// Closes an endpoint after a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_disconnect_nb(ep: ucp_ep_h) -> ucs_status_ptr_t {
    ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH)
}

/// The same, and waits for it.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_destroy(ep: ucp_ep_h) {
    wait(Endpoint::of(ep).worker, ucp_disconnect_nb(ep));
}
