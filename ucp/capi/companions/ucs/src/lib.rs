//! `libucs.so.0`: the calls of UCX's service layer that UCP clients use. Its only state is `ucs_global_opts`.
#![allow(unsafe_code)]

mod abi;
#[path = "../../../src/jump.rs"]
mod jump;
mod log;
mod memory;
mod memtype_cache;
mod names;
mod options;
#[path = "../../../src/status_text.rs"]
mod status_text;
mod text;

use std::ptr;

use abi::*;

/// Gives a handle that only `uct_worker_create` would use. Nothing lies behind it.
///
/// # Safety
/// `context` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_async_context_create(_mode: c_uint, context: *mut *mut c_void) -> ucs_status_t {
    // SAFETY: the client passes a place for the handle, which can be written.
    unsafe { context.write(ptr::dangling_mut()) };
    UCS_OK
}

/// Takes back a handle from [`ucs_async_context_create`].
#[unsafe(no_mangle)]
pub extern "C" fn ucs_async_context_destroy(_context: *mut c_void) {}

/// Asks that the library handle no signals, as a JVM needs. rucx never handles any.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_debug_disable_signals() {}

/// The same, for one signal.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_debug_disable_signal(_signum: c_int) {}
