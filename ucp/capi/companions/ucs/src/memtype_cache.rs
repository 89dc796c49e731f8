//! UCX's cache of memory types, which it fills by hooking allocations. rucx has no hooks, so the cache is always off.

use crate::abi::*;

/// Answers `UCS_ERR_UNSUPPORTED`, as UCX does with `UCX_MEMTYPE_CACHE=n`.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_memtype_cache_lookup(
    _address: *const c_void,
    _size: usize,
    _mem_info: *mut ucs_memory_info_t,
) -> ucs_status_t {
    UCS_ERR_UNSUPPORTED
}

/// Does nothing, since the cache is off.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_memtype_cache_update(
    _address: *const c_void,
    _size: usize,
    _mem_type: ucs_memory_type_t,
    _sys_dev: ucs_sys_device_t,
    _mem_flags: u8,
) {
}

/// Does nothing, since the cache is off.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_memtype_cache_remove(_address: *const c_void, _size: usize) {}
