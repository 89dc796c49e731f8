//! `libucp.so.0`: UCX's C API on rucx's engine.
#![allow(unsafe_code, unused_imports)]

mod abi;
mod status_text;

use abi::ucs_status_t;

/// Where `libucm.so.0` passes on an unmapped range.
#[unsafe(no_mangle)]
pub extern "C" fn rucx_memory_unmapped(_address: *mut abi::c_void, _length: usize) {}
