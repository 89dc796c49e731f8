//! `libucp.so.0`: UCX's C API on rucx's engine.
//!
//! Each module imports only from those after it:
//!
//! | Modules | Hold |
//! |---|---|
//! | `resources`, `log` | What `libuct.so.0` and `libucs.so.0` pass on |
//! | `compat`, `calls`, `device` | The exported functions. The older ones, in `compat`, adapt their arguments to the newer |
//! | `operation`, `progress`, `active`, `completion` | The way down from a post, and the way up to a callback |
//! | `worker` | A worker's state, and its lock |
//! | `sleep`, `handlers`, `listener`, `endpoint`, `loans`, `context`, `request`, `datatype`, `conditions` | The parts of that state. They know their worker only by its C handle |
//! | `boundary`, `reserve`, `status_text`, `jump`, `abi` | Conversions, the allocator, and the C types |
//!
//! # Safety
//! The C API's contract is five promises of the client's. The exported functions rely on all of them, and every other
//! `unsafe` names the ones that it needs.
//!
//! | Promise | The client |
//! |---|---|
//! | Handles | Passes only handles and requests that this library gave it, and has not destroyed or freed |
//! | Threads | Uses a worker from one thread at a time, unless it was made with `UCS_THREAD_MODE_MULTI` |
//! | Parameters | Passes pointers that are valid for their stated lengths, and for the fields that their masks name |
//! | Buffers | Leaves an operation's buffer, and any request memory of its own, valid and alone until the operation ends |
//! | Callbacks | Gives functions of the declared types, which are sound with the arguments that it gave for them |
#![allow(unsafe_code)]

mod abi;
mod active;
mod boundary;
#[allow(unsafe_op_in_unsafe_fn, reason = "nearly each line follows a pointer of the client's")]
mod calls;
#[allow(unsafe_op_in_unsafe_fn, reason = "as for `calls`")]
mod compat;
mod completion;
mod conditions;
mod context;
mod datatype;
mod device;
mod endpoint;
mod handlers;
mod jump;
mod listener;
mod loans;
mod log;
mod operation;
mod progress;
mod request;
mod reserve;
mod resources;
mod sleep;
mod status_text;
mod worker;

use abi::{c_void, ucs_status_t};

/// Where `libucm.so.0` passes on whether the client reports all that it unmaps.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn rucx_unmappings_are_reported(are_reported: bool) {
    ucs::rcache::unmappings_are_reported(are_reported);
}

/// Where `libucm.so.0` passes on a range that is being unmapped. It neither allocates nor blocks.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn rucx_memory_unmapped(address: *mut c_void, length: usize) {
    ucs::rcache::memory_unmapped(address.addr(), length);
}
