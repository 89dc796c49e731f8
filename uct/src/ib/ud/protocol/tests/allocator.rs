//! The system's allocator, which counts what each thread frees, and can refuse a thread everything.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;

thread_local! {
    pub static FREED: Cell<usize> = const { Cell::new(0) };
    static REFUSING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` with or without memory.
pub fn refusing<T>(refuses: bool, body: impl FnOnce() -> T) -> T {
    let before = REFUSING.replace(refuses);
    let outcome = body();
    REFUSING.set(before);
    outcome
}

struct Allocator;

// SAFETY: every call fails, or goes to `System` unchanged.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller gives a layout whose size is not zero.
        if REFUSING.get() { ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller gives a layout whose size is not zero.
        if REFUSING.get() { ptr::null_mut() } else { unsafe { System.alloc_zeroed(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        FREED.set(FREED.get().wrapping_add(layout.size()));
        // SAFETY: every block comes from `System`, and the caller gives a live one with its layout.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;
