//! The library's allocator, which sets some memory aside so that running out is an error and not an abort.
//!
//! Rust aborts when a small allocation fails, and even saying why a call failed needs some. So such an allocation is
//! served from the reserve, and whatever would hold more memory calls [`check`] first. Large tables grow with
//! `try_reserve`. The client's own allocations do not pass through here.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use ucs::Status;

/// The reserve is given up a chunk at a time, and never for an allocation that is larger than one.
const CHUNK: Layout = Layout::new::<[u8; 256 << 10]>();

/// They come from `malloc`, so that memory which is freed, but not returned to the system, can refill them.
static CHUNKS: [AtomicPtr<u8>; 16] = [const { AtomicPtr::new(ptr::null_mut()) }; 16];
static IS_FULL: AtomicBool = AtomicBool::new(false);

/// Fails with `NoMemory` if some of the reserve is spent and cannot be had again.
pub fn check() -> Result<(), Status> {
    if IS_FULL.load(Ordering::Relaxed) { Ok(()) } else { refill() }
}

#[cold]
fn refill() -> Result<(), Status> {
    // Set first, so that a chunk which another thread spends meanwhile clears it again.
    IS_FULL.store(true, Ordering::SeqCst);
    for place in CHUNKS.iter().filter(|place| place.load(Ordering::SeqCst).is_null()) {
        // SAFETY: the layout is not empty.
        let chunk = unsafe { System.alloc(CHUNK) };
        if chunk.is_null() {
            IS_FULL.store(false, Ordering::SeqCst);
            return Err(Status::NoMemory);
        }
        free(place.swap(chunk, Ordering::SeqCst));
    }
    Ok(())
}

/// Frees what was taken out of [`CHUNKS`], and says whether that was a chunk.
fn free(chunk: *mut u8) -> bool {
    if !chunk.is_null() {
        // SAFETY: `refill` allocated it with this layout, and the swap that took it out gave it to this thread alone.
        unsafe { System.dealloc(chunk, CHUNK) };
    }
    !chunk.is_null()
}

/// Runs `attempt`, which allocates `size` bytes, and spends chunks until it succeeds.
#[inline]
fn insist(size: usize, attempt: impl Fn() -> *mut u8) -> *mut u8 {
    #[cold]
    fn spend(attempt: impl Fn() -> *mut u8) -> *mut u8 {
        let freed = CHUNKS.iter().filter(|place| free(place.swap(ptr::null_mut(), Ordering::SeqCst)));
        let block = freed.map(|_| attempt()).find(|block| !block.is_null());
        IS_FULL.store(false, Ordering::SeqCst);
        block.unwrap_or(ptr::null_mut())
    }
    let block = attempt();
    if block.is_null() && size <= CHUNK.size() { spend(attempt) } else { block }
}

struct WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

// SAFETY: each call goes to the system's allocator with its arguments unchanged. One that fails changes nothing, and
// so may be repeated.
#[allow(unsafe_op_in_unsafe_fn, reason = "each method has the contract of the one that it calls")]
unsafe impl GlobalAlloc for WithReserve {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        insist(layout.size(), move || System.alloc(layout))
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        insist(layout.size(), move || System.alloc_zeroed(layout))
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        insist(size, move || System.realloc(block, layout, size))
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        System.dealloc(block, layout);
    }
}
