//! Writes to standard error without harm to the program: no lock, and no `SIGPIPE`.
#![allow(unsafe_code)]

use std::{io, mem, ptr};

use rustix::io::{Errno, retry_on_intr};

/// Writes `text` with one call, or drops it. `Stderr`'s lock is not used, because another thread may have
/// held it when the process forked.
pub(crate) fn write(text: &str) {
    // SAFETY: zeros are a valid signal set and a valid time, and every pointer is to a local or null.
    unsafe {
        let (mut pipe, mut before) = mem::zeroed();
        libc::sigaddset(&raw mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const pipe, &raw mut before);
        if retry_on_intr(|| rustix::io::write(io::stderr(), text.as_bytes())) == Err(Errno::PIPE) {
            libc::sigtimedwait(&raw const pipe, ptr::null_mut(), &mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut());
    }
}
