//! Allocations under a name. UCX can keep totals by those names, and rucx keeps none.

use crate::abi::*;

#[unsafe(no_mangle)]
extern "C" fn ucs_malloc(size: usize, _name: *const c_char) -> *mut c_void {
    // SAFETY: any size may be asked for.
    unsafe { libc::malloc(size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_free(block: *mut c_void) {
    // SAFETY: the client passes null, or a block from `ucs_malloc` that it has not freed.
    unsafe { libc::free(block) }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_memtrack_allocated(_block: *mut c_void, _size: usize, _name: *const c_char) {}

#[unsafe(no_mangle)]
extern "C" fn ucs_memtrack_releasing(_block: *mut c_void) {}
