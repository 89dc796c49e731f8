//! `libucs.so.0`: the few calls of UCX's service layer that UCP clients use. It keeps no state.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::ptr;

#[path = "../../../src/status_text.rs"]
mod status_text;

#[allow(non_camel_case_types)]
type ucs_status_t = i8;

unsafe extern "C" {
    fn rucx_log_dispatch();
}

/// Writes a client's log line, which the client has already found to be wanted, to standard error.
///
/// # Safety
/// The arguments are those of `rucx_log_dispatch` in `log.c`, which gets them untouched.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_log_dispatch() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("jmp {}", sym rucx_log_dispatch);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("b {}", sym rucx_log_dispatch);
}

/// Gives a handle that only `uct_worker_create` would use. Nothing lies behind it.
///
/// # Safety
/// `context` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_async_context_create(_mode: c_uint, context: *mut *mut c_void) -> ucs_status_t {
    // SAFETY: the client passes a place for the handle, which can be written.
    unsafe { context.write(ptr::dangling_mut()) };
    0
}

/// Takes back a handle from [`ucs_async_context_create`].
#[unsafe(no_mangle)]
pub extern "C" fn ucs_async_context_destroy(_context: *mut c_void) {}
