//! What the [lock](super::lock) is made of. Its model puts loom's in their place.

use std::cell::Cell;
pub(super) use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::atomic::{Ordering, compiler_fence, fence};
pub(super) use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// A full fence, provided that the other side calls [`heavy_fence`].
#[inline]
pub(super) fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}

/// Readies [`heavy_fence`]. That can take the kernel some milliseconds, so it is not done under the lock.
pub(super) fn prepare() {
    // For each thread, so that a forked child's does it again.
    thread_local!(static IS_READY: Cell<bool> = const { Cell::new(false) });
    if !IS_READY.replace(true) {
        _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
    }
}

/// Has each running thread of the process pass a full fence.
pub(super) fn heavy_fence() {
    fence(Ordering::SeqCst);
    if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // The kernel or a filter refuses the call. No processor holds a store back for anything like this long.
        std::thread::sleep(Duration::from_millis(1));
    }
}
