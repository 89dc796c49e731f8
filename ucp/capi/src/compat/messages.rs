//! Older calls for tagged messages, active messages and streams.

use std::ptr;

use super::Param;
use crate::abi::*;
use crate::boundary::{code, guard, status_of};
use crate::calls::am::ucp_am_send_nbx;
use crate::calls::stream::{ucp_stream_recv_nbx, ucp_stream_send_nbx};
use crate::calls::tag::{ucp_tag_msg_recv_nbx, ucp_tag_recv_nbx, ucp_tag_send_nbx, ucp_tag_send_sync_nbx};
use crate::handlers::Handler;
use crate::worker::Worker;

/// As `ucp_tag_send_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    ucp_tag_send_nbx(ep, buffer, count, tag, &Param::of(datatype).on_send(cb).0)
}

/// The same, with the caller's memory for the request, which is to be polled after `UCS_INPROGRESS`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_send_nbr(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    let param = Param::of(datatype).request(req).with(UCP_OP_ATTR_FLAG_FAST_CMPL);
    status_of(ucp_tag_send_nbx(ep, buffer, count, tag, &param.0))
}

/// As `ucp_tag_send_sync_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_send_sync_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    ucp_tag_send_sync_nbx(ep, buffer, count, tag, &Param::of(datatype).on_send(cb).0)
}

/// As `ucp_tag_recv_nbx`, but it always returns a request and calls back, perhaps before it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    ucp_tag_recv_nbx(
        worker,
        buffer,
        count,
        tag,
        tag_mask,
        &Param::of(datatype).on_tag(cb).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).0,
    )
}

/// The same, with the caller's memory for the request, which is to be polled after `UCS_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_recv_nbr(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    let param = Param::of(datatype).request(req).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    status_of(ucp_tag_recv_nbx(worker, buffer, count, tag, tag_mask, &param.0)).min(UCS_OK)
}

/// As `ucp_tag_msg_recv_nbx`, but it always returns a request and calls back, perhaps before it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_msg_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    message: ucp_tag_message_h,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    ucp_tag_msg_recv_nbx(
        worker,
        buffer,
        count,
        message,
        &Param::of(datatype).on_tag(cb).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).0,
    )
}

/// Sets or removes a handler that takes whole eager messages, and sees no header.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_set_am_handler(
    worker: ucp_worker_h,
    id: u16,
    cb: ucp_am_callback_t,
    arg: *mut c_void,
    _flags: u32,
) -> ucs_status_t {
    guard(|| code(Worker::of(worker).enter_quietly().handlers().set(id, cb.map(Handler::Older), arg)))
}

/// Sends an eager active message with no header.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_am_send_nb(
    ep: ucp_ep_h,
    id: u16,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let param =
        Param::of(datatype).on_send(cb).flags(flags & UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER);
    ucp_am_send_nbx(ep, id.into(), ptr::null(), 0, buffer, count, &param.0)
}

/// As `ucp_stream_send_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_stream_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    flags: c_uint,
) -> ucs_status_ptr_t {
    ucp_stream_send_nbx(ep, buffer, count, &Param::of(datatype).on_send(cb).flags(flags).0)
}

/// As `ucp_stream_recv_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_stream_recv_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_stream_recv_callback_t,
    length: *mut usize,
    flags: c_uint,
) -> ucs_status_ptr_t {
    ucp_stream_recv_nbx(ep, buffer, count, length, &Param::of(datatype).on_stream(cb).flags(flags).0)
}
