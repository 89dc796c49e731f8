//! The layout of a connection's shared memory: control words, then a ring for each direction.
//!
//! All zeros is the state of a new connection, so no page is touched, or takes memory, before it is used.
#![allow(unsafe_code)]

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use crossbeam_utils::CachePadded;
use rustix::mm::{Advice, madvise};
use ucs::sys::fork::WipeOnFork;
use ucs::sys::memfd::Memfd;
use ucs::{Error, Result, Status};

use super::direct::CLOSED;
use super::job::Job;
use super::location::SharedLocation;
use super::ring::{self, Memory, Word};
use crate::permit::ACCESSING;

/// The unit of the layout. Nothing relies on it being the size of a page.
const PAGE: usize = 4096;
/// The value of the activity word during a cross-memory put.
const PUTTING: u64 = ACCESSING + 1;

/// The words that go with one side's ring and transfers. Those used by different paths share no line.
#[repr(C)]
pub(super) struct Control {
    /// The producer loads it for each message, and it seldom changes.
    bell: CachePadded<AtomicU64>,
    consumed: CachePadded<AtomicU64>,
    waiter: CachePadded<AtomicU64>,
    /// Whether this side has closed, and the other flags of [`direct`](super::direct).
    pub(super) state: CachePadded<AtomicU64>,
    /// [`PUTTING`] or [`ACCESSING`] while this side may be touching the other's memory for an operation of its own.
    pub(super) activity: CachePadded<AtomicU64>,
    /// The transfer that this side has started.
    pub(super) job: Job,
    /// This side's tactic, in which the other has a part.
    tactic: CachePadded<AtomicU64>,
    location: CachePadded<SharedLocation>,
    /// With the location, which is seldom looked at, keeps the beacon from being fetched along with the words above.
    _apart: [u8; 384],
    beacon: CachePadded<AtomicU64>,
    _also_apart: [u8; 384],
}

const _: () =
    assert!(2 * size_of::<Control>() <= PAGE && ring::is_large_enough(*Segment::RING_SIZES.start()));

/// A side that closes sets its `state` and then loads the other's `activity`; a side that writes does the
/// reverse. All four are SeqCst, so the writer sees the close or the closer sees the write.
impl Control {
    pub(super) fn is_closed(&self) -> bool {
        self.state.load(Ordering::SeqCst) & CLOSED != 0
    }

    pub(super) fn set_putting(&self, is_putting: bool) {
        self.activity.store(if is_putting { PUTTING } else { 0 }, Ordering::SeqCst);
    }

    pub(super) fn is_active(&self) -> bool {
        self.activity.load(Ordering::SeqCst) != 0
    }

    /// Whether it is in a cross-memory put, at whose end it wakes a waiter. The end of a direct access wakes nobody.
    pub(super) fn is_putting(&self) -> bool {
        self.activity.load(Ordering::SeqCst) == PUTTING
    }
}

/// Which end of the connection this process holds.
#[derive(Clone, Copy, Debug)]
enum Side {
    Connector = 0,
    Acceptor = 1,
}

/// A connection's shared memory, as one side sees it.
#[derive(Debug)]
pub(super) struct Segment {
    mapping: WipeOnFork,
    ring_size: u32,
    side: Side,
}

impl Segment {
    pub(super) const RING_SIZES: RangeInclusive<usize> = 64 << 10..=1 << 30;

    /// The memory of a new connection, and the descriptor to pass to the acceptor.
    pub(super) fn create(ring_size: usize) -> Result<(Self, Memfd)> {
        let memfd = Memfd::new("rucx-rings", Self::ring_offset(ring_size, 2))?;
        Ok((Self::map(&memfd, ring_size, Side::Connector)?, memfd))
    }

    /// The memory that a connector passed.
    pub(super) fn attach(memfd: &Memfd, ring_size: usize) -> Result<Self> {
        Self::map(memfd, ring_size, Side::Acceptor)
    }

    fn map(memfd: &Memfd, ring_size: usize, side: Side) -> Result<Self> {
        if !Self::RING_SIZES.contains(&ring_size) || !ring_size.is_power_of_two() {
            return Err(Error::new(Status::InvalidParam, format!("{ring_size} bytes is not a ring's size")));
        }
        let mapping = WipeOnFork::new(memfd.map(0, Self::ring_offset(ring_size, 2), true)?)?;
        Ok(Self { mapping, ring_size: ring_size as u32, side })
    }

    fn ring_offset(ring_size: usize, index: usize) -> usize {
        PAGE + index * (ring_size + ring::SLACK.next_multiple_of(PAGE))
    }

    pub(super) fn ring_size(&self) -> usize {
        self.ring_size as usize
    }

    /// Tells the peer that this side has closed.
    pub(super) fn close(&self) {
        self.shut_out(CLOSED);
    }

    #[inline]
    pub(super) fn ours(&self) -> &Control {
        self.control(self.side as usize)
    }

    #[inline]
    pub(super) fn theirs(&self) -> &Control {
        self.control(1 - self.side as usize)
    }

    /// The ring that this side writes.
    ///
    /// # Safety
    /// It is not used once the segment has been dropped, and only with this segment's ring size.
    pub(super) unsafe fn outgoing(&self) -> Ring {
        self.ring(self.side as usize)
    }

    /// The ring that this side reads.
    ///
    /// # Safety
    /// As for [`outgoing`](Self::outgoing).
    pub(super) unsafe fn incoming(&self) -> Ring {
        self.ring(1 - self.side as usize)
    }

    /// Gives this side's whole ring its pages, in one call rather than a fault for each. An old kernel refuses.
    pub(super) fn populate(&self) {
        let lines = self.ring(self.side as usize).lines;
        let start = lines.wrapping_sub(lines.addr() % rustix::param::page_size());
        // SAFETY: the range is within the mapping, and its contents stay as they are.
        let _ = unsafe { madvise(start.cast(), self.ring_size(), Advice::LinuxPopulateWrite) };
    }

    /// Whether the other side must be woken to see what this side has just stored.
    pub(super) fn take_waiter(&self) -> bool {
        ring::take_waiter(&self.ring(1 - self.side as usize))
    }

    #[inline]
    fn control(&self, index: usize) -> &Control {
        // SAFETY: the first page holds two, aligned; they are atomic words, for which any bits will do.
        unsafe { &*self.mapping.span().as_ptr().cast::<Control>().add(index) }
    }

    fn ring(&self, index: usize) -> Ring {
        let lines = self.mapping.span().as_ptr().wrapping_add(Self::ring_offset(self.ring_size(), index));
        Ring { lines, control: self.control(index) }
    }
}

/// One ring of a [`Segment`].
#[derive(Debug)]
pub(super) struct Ring {
    lines: *mut u8,
    control: *const Control,
}

// SAFETY: it points into shared pages, which belong to no thread.
unsafe impl Send for Ring {}

impl Ring {
    /// The producer's [tactic](super::tactics::Tactic). Relaxed: it is only advice.
    pub(super) fn tactic(&self) -> &AtomicU64 {
        // SAFETY: the segment is still mapped.
        unsafe { &(*self.control).tactic }
    }

    /// Where the producer was last seen.
    pub(super) fn location(&self) -> &SharedLocation {
        // SAFETY: the segment is still mapped.
        unsafe { &(*self.control).location }
    }

    /// The line at `offset`, which need not be in the ring.
    #[inline]
    pub(super) fn line(&self, offset: usize) -> *const u8 {
        self.lines.wrapping_add(offset)
    }

    /// The payload that a producer or consumer has placed at `offset`.
    #[inline]
    pub(super) fn payload(&self, offset: usize, len: usize) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.lines.wrapping_add(offset), len)
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        // SAFETY: the segment is still mapped, and a header's offset is a multiple of half a line inside the ring.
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
