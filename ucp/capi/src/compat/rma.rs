//! Older one-sided calls: with a callback, with no request, or blocking.

use super::Param;
use crate::abi::*;
use crate::calls::request::{detach, wait};
use crate::calls::rma::{
    ucp_atomic_op_nbx, ucp_ep_flush_nbx, ucp_get_nbx, ucp_put_nbx, ucp_worker_flush_nbx,
};
use crate::datatype::contiguous;
use crate::endpoint::Endpoint;

/// As `ucp_put_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_put_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &Param::PLAIN.on_send(cb).0)
}

/// The same, with no request: after `UCS_INPROGRESS` it is complete by the next flush.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_put_nbi(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    detach(ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &Param::PLAIN.0))
}

/// The same, and waits until it is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_put(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    wait(Endpoint::of(ep).worker, ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &Param::PLAIN.0))
}

/// As `ucp_get_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_get_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &Param::PLAIN.on_send(cb).0)
}

/// The same, with no request: after `UCS_INPROGRESS` it is complete by the next flush.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_get_nbi(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    detach(ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &Param::PLAIN.0))
}

/// The same, and waits until it is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_get(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    wait(Endpoint::of(ep).worker, ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &Param::PLAIN.0))
}

/// As `ucp_ep_flush_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_flush_nb(
    ep: ucp_ep_h,
    _flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    ucp_ep_flush_nbx(ep, &Param::PLAIN.on_send(cb).0)
}

/// The same, and waits until it is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_flush(ep: ucp_ep_h) -> ucs_status_t {
    wait(Endpoint::of(ep).worker, ucp_ep_flush_nbx(ep, &Param::PLAIN.0))
}

/// As `ucp_worker_flush_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_flush_nb(
    worker: ucp_worker_h,
    _flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    ucp_worker_flush_nbx(worker, &Param::PLAIN.on_send(cb).0)
}

/// The same, and waits until it is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_flush(worker: ucp_worker_h) -> ucs_status_t {
    wait(worker, ucp_worker_flush_nbx(worker, &Param::PLAIN.0))
}

/// Runs `opcode` with the low `size` bytes of `value`.
unsafe fn atomic(
    ep: ucp_ep_h,
    opcode: ucp_atomic_op_t,
    value: u64,
    size: usize,
    (address, rkey): (u64, ucp_rkey_h),
    param: Param,
) -> ucs_status_ptr_t {
    let narrow = value as u32;
    let operand =
        if size == size_of::<u32>() { (&raw const narrow).cast() } else { (&raw const value).cast() };
    let param =
        ucp_request_param_t { datatype: contiguous(size), ..param.with(UCP_OP_ATTR_FIELD_DATATYPE).0 };
    ucp_atomic_op_nbx(ep, opcode, operand, 1, address, rkey, &param)
}

/// Starts an atomic operation on a word of `op_size` bytes, which is complete by the next flush.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_atomic_post(
    ep: ucp_ep_h,
    opcode: ucp_atomic_post_op_t,
    value: u64,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    let opcode = match opcode {
        UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
        _ => UCP_ATOMIC_OP_LAST,
    };
    detach(atomic(ep, opcode, value, op_size, (remote_addr, rkey), Param::PLAIN)).min(UCS_OK)
}

/// As `ucp_atomic_op_nbx`, with `result` for the reply buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_atomic_fetch_nb(
    ep: ucp_ep_h,
    opcode: ucp_atomic_fetch_op_t,
    value: u64,
    result: *mut c_void,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // The two enumerations number the operations alike.
    atomic(ep, opcode, value, op_size, (remote_addr, rkey), Param::PLAIN.reply(result).on_send(cb))
}

/// Runs `opcode` on a word as wide as `result`, and waits for the old value.
unsafe fn fetch<W: Into<u64>>(
    ep: ucp_ep_h,
    opcode: ucp_atomic_op_t,
    value: W,
    place: (u64, ucp_rkey_h),
    result: *mut W,
) -> ucs_status_t {
    wait(
        Endpoint::of(ep).worker,
        atomic(ep, opcode, value.into(), size_of::<W>(), place, Param::PLAIN.reply(result.cast())),
    )
}

/// Adds to a 32-bit word, by the next flush.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_atomic_add32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add.into(), size_of::<u32>(), remote_addr, rkey)
}

/// Adds to a 32-bit word, and waits for its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_atomic_fadd32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    fetch(ep, UCP_ATOMIC_OP_ADD, add, (remote_addr, rkey), result)
}

/// Replaces a 32-bit word, and waits for its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_atomic_swap32(
    ep: ucp_ep_h,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    fetch(ep, UCP_ATOMIC_OP_SWAP, swap, (remote_addr, rkey), result)
}

/// Replaces a 32-bit word if it equals `compare`, and waits for its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_atomic_cswap32(
    ep: ucp_ep_h,
    compare: u32,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    result.write(swap);
    fetch(ep, UCP_ATOMIC_OP_CSWAP, compare, (remote_addr, rkey), result)
}

/// Adds to a 64-bit word, by the next flush.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_atomic_add64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add, size_of::<u64>(), remote_addr, rkey)
}

/// Adds to a 64-bit word, and waits for its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_atomic_fadd64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    fetch(ep, UCP_ATOMIC_OP_ADD, add, (remote_addr, rkey), result)
}

/// Replaces a 64-bit word, and waits for its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_atomic_swap64(
    ep: ucp_ep_h,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    fetch(ep, UCP_ATOMIC_OP_SWAP, swap, (remote_addr, rkey), result)
}

/// Replaces a 64-bit word if it equals `compare`, and waits for its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_atomic_cswap64(
    ep: ucp_ep_h,
    compare: u64,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    result.write(swap);
    fetch(ep, UCP_ATOMIC_OP_CSWAP, compare, (remote_addr, rkey), result)
}
