//! What this process holds. Tests share a process, so count in a [`Child`](crate::Child).
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// How many descriptors are open.
pub fn descriptors() -> usize {
    let the_listing_itself = 1;
    fs::read_dir("/proc/self/fd").expect("/proc").count() - the_listing_itself
}

/// How many threads are running.
pub fn threads() -> usize {
    fs::read_dir("/proc/self/task").expect("/proc").count()
}

/// How many mappings there are.
pub fn mappings() -> usize {
    fs::read_to_string("/proc/self/maps").expect("/proc").lines().count()
}

/// How many bytes of private and shared memory are resident. Code, which comes in as it is first run, is left out.
pub fn rss() -> usize {
    let status = fs::read_to_string("/proc/self/status").expect("/proc");
    let kib = |name| {
        status.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB")?.trim().parse().ok())
    };
    ["RssAnon:", "RssShmem:"].map(|name| kib(name).expect("a size")).iter().sum::<usize>() << 10
}

/// The CPU time that all threads have used.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("a time that is not negative")
}

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

static HELD: AtomicUsize = AtomicUsize::new(0);

/// What `malloc` spends on a block of `size` bytes.
fn footprint(size: usize) -> usize {
    (size + size_of::<usize>()).next_multiple_of(16).max(32)
}

/// The system's allocator, counting. A test binary installs it with `#[global_allocator]`.
#[derive(Debug)]
pub struct CountingAllocator;

// SAFETY: every call goes to `System` unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HELD.fetch_add(footprint(layout.size()), Ordering::Relaxed);
        // SAFETY: the caller gives a layout whose size is not zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HELD.fetch_add(footprint(layout.size()), Ordering::Relaxed);
        // SAFETY: the caller gives a layout whose size is not zero.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HELD.fetch_add(footprint(size).wrapping_sub(footprint(layout.size())), Ordering::Relaxed);
        // SAFETY: every block comes from `System`, and the caller gives a live one with its layout, and a valid new
        // size.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.fetch_sub(footprint(layout.size()), Ordering::Relaxed);
        // SAFETY: every block comes from `System`, and the caller gives a live one with its layout.
        unsafe { System.dealloc(block, layout) }
    }
}

/// How many bytes all threads have from [`CountingAllocator`]. What C libraries allocate is not among them.
pub fn held() -> usize {
    HELD.load(Ordering::Relaxed)
}

/// How many times this thread allocates during `body`.
///
/// # Panics
/// If [`CountingAllocator`] is not the global allocator.
pub fn allocations(body: impl FnOnce()) -> u64 {
    let unproved = ALLOCATIONS.get();
    drop(std::hint::black_box(Box::new(0)));
    let before = ALLOCATIONS.get();
    assert!(before > unproved, "CountingAllocator is not the global allocator");
    body();
    ALLOCATIONS.get() - before
}
