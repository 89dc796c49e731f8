//! Keeps a forked child from holding its parent's devices open.
//!
//! The kernel destroys a process's queue pairs when the last descriptor and the last mapping of its device file have
//! gone. A child that kept them would have the card answer for a parent that is dead.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{fs, ptr};

use rustix::fs::{Mode, OFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::Process;

/// What a child gives up. It is locked across `fork`.
struct Held {
    descriptors: Vec<RawFd>,
    /// The mappings of device files, as of the last `fork`. Only libibverbs knows when it makes one.
    mappings: Vec<Range<usize>>,
}

fn held() -> MutexGuard<'static, Held> {
    static HELD: Mutex<Held> = Mutex::new(Held { descriptors: Vec::new(), mappings: Vec::new() });
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// The lock, while this thread forks.
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Held>>>> = const { Cell::new(None) };
}

/// A device's descriptor, which children do not get for as long as this lives.
pub(super) struct NotInherited(RawFd, Process);

impl NotInherited {
    /// `fd` stays open until the result is dropped.
    pub fn new(fd: RawFd) -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers do not unwind, and the C library forgets them if this library is unloaded.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
        held().descriptors.push(fd);
        Self(fd, Process::current())
    }
}

impl Drop for NotInherited {
    fn drop(&mut self) {
        if self.1.is_current() {
            held().descriptors.retain(|&fd| fd != self.0);
        }
    }
}

extern "C" fn before() {
    let mut held = held();
    held.mappings.clear();
    if !held.descriptors.is_empty() {
        let maps = fs::read("/proc/self/maps").unwrap_or_default();
        held.mappings.extend(String::from_utf8_lossy(&maps).lines().filter_map(device_mapping));
    }
    FORKING.set(Some(ManuallyDrop::new(held)));
}

fn device_mapping(line: &str) -> Option<Range<usize>> {
    let (range, _) = line.split_once(' ').filter(|(_, rest)| rest.contains(" /dev/infiniband/uverbs"))?;
    let (start, end) = range.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

/// What cannot be replaced stays as it is, which only delays the news of the parent's death.
extern "C" fn in_child() {
    let Some(mut held) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    for range in held.mappings.drain(..) {
        let (start, rights) = (ptr::without_provenance_mut(range.start), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: these pages are the parent's queues and doorbells, which a child must not use.
        let _ = unsafe { mmap_anonymous(start, range.len(), rights, MapFlags::PRIVATE | MapFlags::FIXED) };
    }
    for fd in held.descriptors.drain(..) {
        if let Ok(null) = rustix::fs::open(c"/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()) {
            // SAFETY: the number stays open, and a child calls no verb on what it inherited.
            unsafe { libc::dup3(null.as_raw_fd(), fd, libc::O_CLOEXEC) };
        }
    }
}
