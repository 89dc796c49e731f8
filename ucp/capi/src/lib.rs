//! `libucp.so.0`: UCX's C API on rucx's engine.
//!
//! `abi` declares the C types. `calls` holds the exported functions, and `compat` the older ones, which adapt
//! their arguments to those. The other modules are what the handles point to.
//!
//! # Safety
//! Every `unsafe` here rests on one promise, which is the C caller's: it keeps the API's contract. Handles are
//! live and used as their worker's thread mode allows, a pointer is valid for the fields that its mask names,
//! and a buffer is left alone until its operation ends. A function needs no more than that unless it says so.
#![allow(unsafe_code)]

mod abi;
mod boundary;
#[allow(
    unsafe_op_in_unsafe_fn,
    reason = "nearly each line follows a caller's pointer, under the one promise"
)]
mod calls;
#[allow(unsafe_op_in_unsafe_fn, reason = "as for `calls`")]
mod compat;
mod context;
mod datatype;
mod device;
mod endpoint;
mod handlers;
mod listener;
mod loans;
mod operation;
mod request;
mod reserve;
mod sleep;
mod status_text;
mod worker;

use abi::{c_void, ucs_status_t};

/// Where `libucm.so.0` passes on a range that is being unmapped. It neither allocates nor blocks.
#[unsafe(no_mangle)]
pub extern "C" fn rucx_memory_unmapped(address: *mut c_void, length: usize) {
    ucs::rcache::memory_unmapped(address.addr(), length);
}
