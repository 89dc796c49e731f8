//! Writes to the log's descriptor without harm to the program: no lock, and no `SIGPIPE`.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::{mem, ptr};

use rustix::io::{Errno, retry_on_intr};

/// A standard stream, or a file that is never closed.
static DESCRIPTOR: AtomicI32 = AtomicI32::new(libc::STDERR_FILENO);

/// Where text can go.
pub(crate) enum Output {
    Stdout,
    Stderr,
    File(File),
}

/// Sends later text to `output`. An earlier file stays open, since another thread may be writing to it.
pub(crate) fn choose(output: Output) {
    let descriptor = match output {
        Output::Stdout => libc::STDOUT_FILENO,
        Output::Stderr => libc::STDERR_FILENO,
        Output::File(file) => file.into_raw_fd(),
    };
    DESCRIPTOR.store(descriptor, Ordering::Relaxed);
}

/// Writes `text` with one call, or drops it. `Stderr`'s lock is not used, because another thread may have
/// held it when the process forked.
pub(crate) fn write(text: &str) {
    // SAFETY: nothing of ours closes the descriptor. Zeros are a valid signal set and a valid time, and every pointer
    // is to a local or null.
    unsafe {
        let output = BorrowedFd::borrow_raw(DESCRIPTOR.load(Ordering::Relaxed));
        let (mut pipe, mut before) = mem::zeroed();
        libc::sigaddset(&raw mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const pipe, &raw mut before);
        if retry_on_intr(|| rustix::io::write(output, text.as_bytes())) == Err(Errno::PIPE) {
            libc::sigtimedwait(&raw const pipe, ptr::null_mut(), &mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut());
    }
}
