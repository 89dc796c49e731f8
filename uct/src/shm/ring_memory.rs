//! The layout of one ring in an inbox: a page of control words, and then its lines.
#![allow(unsafe_code)]

use std::ops::RangeInclusive;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use crossbeam_utils::CachePadded;
use rustix::mm::{Advice, madvise};
use ucs::Result;
use ucs::sys::fork::WipeOnFork;
use ucs::sys::memfd::{self, Mapping};

use super::inbox::GRAIN;
use super::ring::{self, Memory, Word};

/// The unit of the layout. Nothing relies on it being the size of a page.
const PAGE: usize = 4096;

/// Words that are used by different paths share no line.
#[repr(C)]
struct Control {
    /// The producer loads it for each message, and it seldom changes.
    bell: CachePadded<AtomicU64>,
    consumed: CachePadded<AtomicU64>,
    waiter: CachePadded<AtomicU64>,
    /// The producer's tactic, in which the consumer has a part.
    tactic: CachePadded<AtomicU64>,
    /// Keeps the beacon from being fetched along with the words above.
    _apart: [u8; 512],
    beacon: CachePadded<AtomicU64>,
}

const _: () = assert!(size_of::<Control>() <= PAGE / 2 && ring::is_large_enough(*RingMemory::SIZES.start()));

/// One side's mapping of a ring.
#[derive(Debug)]
pub(super) struct RingMemory {
    mapping: WipeOnFork,
    size: usize,
}

impl RingMemory {
    pub(super) const SIZES: RangeInclusive<usize> = 64 << 10..=1 << 30;

    /// How much of an inbox a ring of `size` bytes takes.
    pub(super) fn len(size: usize) -> usize {
        (PAGE + size + ring::SLACK).next_multiple_of(GRAIN)
    }

    pub(super) fn new(mapping: Mapping, size: usize) -> Result<Self> {
        assert_eq!(mapping.span().len(), Self::len(size));
        Ok(Self { mapping: WipeOnFork::new(mapping)?, size })
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// # Safety
    /// It is not used once this has been dropped, and only with this size.
    pub(super) unsafe fn ring(&self) -> Ring {
        let start = self.mapping.span().as_ptr();
        Ring { lines: start.wrapping_add(PAGE), control: start.cast() }
    }

    /// Gives the whole ring its pages, in one call rather than a fault for each. An old kernel refuses.
    pub(super) fn populate(&self) {
        // SAFETY: the range is within the mapping, and its contents stay as they are.
        let _ = unsafe {
            madvise(self.mapping.span().as_ptr().cast(), PAGE + self.size, Advice::LinuxPopulateWrite)
        };
    }

    /// Makes it an empty ring again, which takes no memory.
    ///
    /// # Safety
    /// Neither side uses it any more.
    pub(super) unsafe fn clear(self) {
        // SAFETY: the pages are shared and writable, and the caller knows that nobody uses them.
        unsafe { memfd::clear(self.mapping.span()) };
    }
}

/// A ring's words and lines.
#[derive(Debug)]
pub(super) struct Ring {
    lines: *mut u8,
    control: *const Control,
}

// SAFETY: it points into shared pages, which belong to no thread.
unsafe impl Send for Ring {}

impl Ring {
    /// # Safety
    /// None of its words or bytes is used.
    pub(super) unsafe fn none() -> Self {
        Self { lines: ptr::null_mut(), control: ptr::null() }
    }

    /// The producer's [tactic](super::tactics::Tactic). Relaxed: it is only advice.
    pub(super) fn tactic(&self) -> &AtomicU64 {
        // SAFETY: the ring is still mapped.
        unsafe { &(*self.control).tactic }
    }

    /// The line at `offset`, which need not be in the ring.
    #[inline]
    pub(super) fn line(&self, offset: usize) -> *const u8 {
        self.lines.wrapping_add(offset)
    }

    /// The payload that a producer or consumer has placed at `offset`.
    #[inline]
    pub(super) fn payload(&self, offset: usize, len: usize) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.lines.wrapping_add(offset), len)
    }

    #[inline]
    pub(super) fn word(&self, word: Word) -> &AtomicU64 {
        // SAFETY: the ring is still mapped, and a header's offset is a multiple of half a line inside it.
        unsafe {
            match word {
                Word::Header(offset) => AtomicU64::from_ptr(self.lines.add(offset).cast()),
                Word::Consumed => &(*self.control).consumed,
                Word::Beacon => &(*self.control).beacon,
                Word::Bell => &(*self.control).bell,
                Word::Waiter => &(*self.control).waiter,
            }
        }
    }
}

impl Memory for Ring {
    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64 {
        self.word(word).swap(value, order)
    }

    #[inline]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}
