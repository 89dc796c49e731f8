//! Threads that the program cancels. That unwinds from the next cancellation point, which must not be half way through our work.
//!
//! So the data path makes its system calls without the C library, or else is [`Uncancelled`].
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

/// Leaves this thread's cancellation for later, while it lives.
pub struct Uncancelled(c_int);

impl Uncancelled {
    /// From now on.
    #[inline(always)]
    pub fn begin() -> Self {
        let mut earlier = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut earlier);
        Self(earlier)
    }
}

impl Drop for Uncancelled {
    #[inline(always)]
    fn drop(&mut self) {
        pthread_setcancelstate(self.0, &mut 0);
    }
}
