//! Threads that the program cancels. That unwinds from the next cancellation point, which must not be half way through our work.
//!
//! So the data path makes its system calls without the C library, and other work runs [`uncancelled`].
#![allow(unsafe_code)]

use std::ffi::c_int;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
    safe fn pthread_setcancelstate(state: c_int, earlier: &mut c_int) -> c_int;
}

/// Ends this thread here, if it has been cancelled.
#[inline(always)]
pub fn point() {
    pthread_testcancel();
}

/// Runs `work`, which does not unwind, and leaves a cancellation for later.
#[inline(always)]
pub fn uncancelled<T>(work: impl FnOnce() -> T) -> T {
    let mut earlier = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut earlier);
    let result = work();
    pthread_setcancelstate(earlier, &mut 0);
    result
}
