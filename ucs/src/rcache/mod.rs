//! The registration cache: memory is registered with a device once, and found again by any address in it.
//!
//! A region is cached only while the kernel reports changes to its pages, through userfaultfd. There are no allocator
//! hooks and no patched code, so raw system calls are seen too. Private anonymous memory (the heap, stacks,
//! `MAP_PRIVATE | MAP_ANONYMOUS`, also of huge pages) and static arrays that start as zeros are cached. Files, shared
//! memory and pages that belong to another userfaultfd are not.
//!
//! The kernel does not join new memory to a watched neighbour, so each later `brk` or `mmap` that is sent from may count
//! as one more mapping. Past a quarter of `vm.max_map_count`, new mappings go uncached.
//!
//! The kernel does not report pages replaced by `shmat` with `SHM_REMAP` or by `MADV_GUARD_INSTALL`. A program that does
//! either to memory it has sent from calls [`memory_unmapped`].
//!
//! Regions cover exactly the bytes asked for. Overlapping ones merge if their rights are the same, and a new region
//! replaces those that it covers with all their rights. So no byte ever has a right that nobody asked for on it.
#![allow(unsafe_code)]

mod cache;
mod index;
mod journal;
mod monitor;
mod patience;
mod watched;
mod watcher;

use std::ops::Deref;

#[doc(hidden)]
pub use cache::{Cache, NEVER_CACHED};
pub use monitor::{memory_unmapped, unmappings_are_reported};
#[doc(hidden)]
pub use watcher::Watcher;

use crate::Result;
use crate::config::{Auto, Size, Ternary};
use crate::mem::{Access, Span};

crate::options! {
    /// Whether to cache registrations, and how many.
    pub struct Options {
        /// Whether to keep registrations for reuse. It needs userfaultfd: without it, a context copies
        /// the data or registers it anew each time, and with "yes" warns of that.
        pub enable: Ternary = ("RCACHE_ENABLE", "try"),
        /// The most regions that a device's cache keeps. The least recently used go first.
        pub max_regions: Auto<usize> = ("RCACHE_MAX_REGIONS", "inf"),
        /// The most bytes that a device's cache keeps registered.
        pub max_size: Auto<Size> = ("RCACHE_MAX_SIZE", "inf"),
    }
}

/// Checks that this process may watch its memory, without which nothing is cached.
///
/// # Errors
/// Why it may not.
pub fn probe() -> Result<()> {
    monitor::Monitor::start().map(drop)
}

/// A device that memory is registered with.
#[doc(hidden)]
pub trait Backend {
    /// Keeps memory registered until it is dropped.
    type Registration;
    /// Whatever else sets registrations apart, such as their ordering. A hit needs an equal one.
    type Mode: Copy + Eq;

    /// Registers `span`, which is not empty, with all of `access`.
    ///
    /// # Errors
    /// [`Status::NoMemory`](crate::Status::NoMemory) if dropping other registrations may help. The cache
    /// may try again after any error, so log none.
    ///
    /// # Safety
    /// The device touches only bytes that a caller of [`Cache::get`] has vouched for. The rest of `span`
    /// may even be unmapped.
    unsafe fn register(&self, span: Span, access: Access, mode: Self::Mode) -> Result<Self::Registration>;
}

/// A registration and what it covers. It lives until the cache and its last user have let go.
#[derive(Debug)]
#[doc(hidden)]
pub struct Region<R> {
    registration: R,
    span: Span,
    access: Access,
    usage: index::Usage,
}

impl<R> Region<R> {
    /// The bytes that are registered.
    pub fn span(&self) -> Span {
        self.span
    }

    /// The rights that they are registered with.
    pub fn access(&self) -> Access {
        self.access
    }
}

impl<R> Deref for Region<R> {
    type Target = R;

    fn deref(&self) -> &R {
        &self.registration
    }
}

/// What a cache has done, and what it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Requests answered by a cached region.
    pub hits: u64,
    /// Requests that needed a registration, whether or not it could be cached.
    pub misses: u64,
    /// Regions folded into a larger one, or one with more rights.
    pub merges: u64,
    /// Regions dropped to make room.
    pub evictions: u64,
    /// Regions dropped because their memory went away.
    pub invalidations: u64,
    /// Regions cached now.
    pub regions: usize,
    /// The sum of their lengths.
    pub bytes: usize,
}
