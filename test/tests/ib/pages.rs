//! Mappings of a test's own, whose protection and pages it can change.

use std::path::Path;
use std::{fs, ptr};

use rucx_test::pattern;
use rustix::mm::{Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mmap_anonymous, mprotect, munmap};
use ucs::mem::Span;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub struct Pages(pub Span);

impl Pages {
    /// `len` bytes of the pattern of `seed`.
    pub fn new(seed: u64, len: usize) -> Self {
        // SAFETY: a new mapping, wherever the kernel likes.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }.unwrap();
        let pages = Self(Span::new(start.cast(), len));
        pages.fill(seed);
        pages
    }

    /// The same in huge pages, which the guest's kernel is told to find on demand.
    pub fn huge(seed: u64, len: usize) -> Self {
        assert!(Path::new("/sys/class/net/roce0").exists(), "this test runs only in contrib/guest");
        fs::write("/proc/sys/vm/nr_overcommit_hugepages", "16").unwrap();
        let flags = MapFlags::PRIVATE | MapFlags::HUGETLB;
        // SAFETY: a new mapping, wherever the kernel likes.
        let pages = Self(Span::new(
            unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }.unwrap().cast(),
            len,
        ));
        pages.fill(seed);
        pages
    }

    pub fn read_only(seed: u64, len: usize) -> Self {
        let pages = Self::new(seed, len);
        // SAFETY: the mapping is ours.
        unsafe { mprotect(pages.0.as_ptr().cast(), len, MprotectFlags::READ) }.unwrap();
        pages
    }

    /// Maps other pages in their place.
    pub fn replace(&self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        unsafe {
            mmap_anonymous(
                self.0.as_ptr().cast(),
                self.0.len(),
                READ_WRITE,
                MapFlags::PRIVATE | MapFlags::FIXED,
            )
        }
        .unwrap();
    }

    /// Has the kernel put fresh pages in their place.
    pub fn discard(&self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        unsafe { madvise(self.0.as_ptr().cast(), self.0.len(), Advice::LinuxDontNeed) }.unwrap();
    }

    pub fn fill(&self, seed: u64) {
        // SAFETY: the mapping is ours, and no transfer is running.
        pattern::fill(seed, unsafe { self.0.as_mut_slice() });
    }

    #[track_caller]
    pub fn check(&self, seed: u64) {
        // SAFETY: the mapping is ours, and no transfer is running.
        pattern::check(seed, self.0.len(), unsafe { self.0.as_slice() });
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { munmap(self.0.as_ptr().cast(), self.0.len()) }.unwrap();
    }
}
