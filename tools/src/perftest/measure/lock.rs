//! The lock of `-M multi`.
//!
//! It is the kind that `libucp.so.0` takes round each call on a `UCS_THREAD_MODE_MULTI` worker. As in UCX's tool
//! each thread has a worker of its own, so what is measured is the cost of a lock that nobody else wants.

use std::cell::Cell;

use parking_lot::ReentrantMutex;

use crate::perftest::cli::ThreadLevel;

/// A worker's lock, if its thread level needs one, which guards a count of its uses.
pub struct Lock(Option<ReentrantMutex<Cell<u64>>>);

impl Lock {
    pub fn new(level: ThreadLevel) -> Self {
        Self((level == ThreadLevel::Multi).then(ReentrantMutex::default))
    }

    /// Makes `call` with the lock held.
    #[inline]
    pub fn around<T>(&self, call: impl FnOnce() -> T) -> T {
        let _held = self.0.as_ref().map(ReentrantMutex::lock).inspect(|count| count.set(count.get() + 1));
        call()
    }

    /// How many calls have been made with it held.
    pub fn count(&self) -> u64 {
        self.0.as_ref().map_or(0, |lock| lock.lock().get())
    }
}
