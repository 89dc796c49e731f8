//! Mappings of a test's own, whose pages and protection it can change.

use std::ptr;

use rucx_test::pattern;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use ucp::raw::Span;

pub const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub struct Pages(pub Span);

impl Pages {
    pub fn untouched(len: usize) -> Self {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping, wherever the kernel likes.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }.unwrap();
        Self(Span::new(start.cast(), len))
    }

    /// `len` bytes of the pattern of `seed`.
    pub fn new(seed: u64, len: usize) -> Self {
        let pages = Self::untouched(len);
        fill(seed, pages.0);
        pages
    }
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the mapping is ours.
        unsafe { self.0.as_slice() }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { munmap(self.0.as_ptr().cast(), self.0.len()) }.unwrap();
    }
}

pub fn fill(seed: u64, span: Span) {
    // SAFETY: the pages are the test's own, and no transfer is running.
    pattern::fill(seed, unsafe { span.as_mut_slice() });
}

#[track_caller]
pub fn check(seed: u64, span: Span) {
    // SAFETY: the pages are the test's own, and no transfer is running.
    pattern::check(seed, span.len(), unsafe { span.as_slice() });
}

pub fn make_read_only(span: Span) {
    // SAFETY: the pages are the test's own, and no transfer is running.
    unsafe { mprotect(span.as_ptr().cast(), span.len(), MprotectFlags::READ) }.unwrap();
}

/// Frees the pages, and keeps the addresses from being used again, so that any touch of them faults.
pub fn take_away(span: Span) {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: the pages are the test's own, and no transfer is running.
    unsafe { mmap_anonymous(span.as_ptr().cast(), span.len(), ProtFlags::empty(), flags) }.unwrap();
}
