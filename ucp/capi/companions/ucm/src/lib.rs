//! `libucm.so.0`: where a client with memory hooks of its own reports what it unmaps. It keeps no state.
//!
//! The registration cache watches memory by itself, so it is right
//! with or without these reports. Where the kernel lets it watch nothing, it relies on a client that promises them.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

#[allow(non_camel_case_types)]
type ucs_status_t = i8;

unsafe extern "C" {
    safe fn rucx_memory_unmapped(address: *mut c_void, length: usize);
    safe fn rucx_unmappings_are_reported(are_reported: bool);
}

const UCM_EVENT_VM_UNMAPPED: c_int = 1 << 17;

/// Reports that a range is being unmapped. It neither allocates nor blocks, so a `munmap` hook may call it.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_vm_munmap(address: *mut c_void, length: usize) {
    rucx_memory_unmapped(address, length);
}

/// Reports that a range was mapped, which the cache has no need to know.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_vm_mmap(_address: *mut c_void, _length: usize) {}

/// Says that the caller will report these events. The cache goes on watching all the same.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_set_external_event(events: c_int) {
    if events & UCM_EVENT_VM_UNMAPPED != 0 {
        rucx_unmappings_are_reported(true);
    }
}

/// Says that the caller will no longer report these events.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_unset_external_event(events: c_int) {
    if events & UCM_EVENT_VM_UNMAPPED != 0 {
        rucx_unmappings_are_reported(false);
    }
}

/// Answers `UCS_OK`: the cache stays right when memory is unmapped, with no hooks.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_events(_events: c_int) -> ucs_status_t {
    0
}

/// Answers `UCS_OK`: the caller's hooks are taken at its word.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_external_events(_events: c_int) -> ucs_status_t {
    0
}
