//! The calls for GPU kernels, which clients such as NIXL must resolve in order to load. None is supported.
//!
//! No header declares them, and they read no argument, so the C calling convention lets them declare none.

use crate::abi::*;

#[unsafe(no_mangle)]
extern "C" fn ucp_device_local_mem_list_create() -> ucs_status_t {
    UCS_ERR_UNSUPPORTED
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_remote_mem_list_create() -> ucs_status_t {
    UCS_ERR_UNSUPPORTED
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_mem_list_release() {}
