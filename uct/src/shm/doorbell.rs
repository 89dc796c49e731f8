//! An interface's doorbell page: bits that any peer may set, to name a cold ring that has a record.
//!
//! One word sums up the rest, so a poll reads one line however many rings are cold. A ringer sets its bit
//! before the summary and the owner clears the summary before the bits, so no bit is left unseen.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{iter, mem};

use crossbeam_utils::CachePadded;
use ucs::Result;
use ucs::sys::fork::WipeOnFork;
use ucs::sys::memfd::Memfd;

const WORD_BITS: usize = u64::BITS as usize;
/// Endpoints whose indices differ by a multiple of this share a bit.
pub(super) const BITS: usize = WORD_BITS * WORD_BITS;

/// Every write is SeqCst. A ringer sets `summary` and then loads `asleep`, and an owner that is about to
/// sleep does the reverse, so one of them sees the other.
#[repr(C)]
struct Page {
    summary: CachePadded<AtomicU64>,
    asleep: CachePadded<AtomicU64>,
    words: [AtomicU64; WORD_BITS],
}

impl Page {
    fn map(memfd: &Memfd) -> Result<WipeOnFork> {
        WipeOnFork::new(memfd.map(0, size_of::<Self>(), true)?)
    }

    /// `mapping` came from `map`.
    #[inline]
    fn of(mapping: &WipeOnFork) -> &Self {
        // SAFETY: the mapping is long enough and aligned, and any bits will do for atomic words.
        unsafe { &*mapping.span().as_ptr().cast() }
    }
}

/// The owner's side.
pub(super) struct Doorbell {
    memfd: Memfd,
    mapping: WipeOnFork,
}

impl Doorbell {
    /// A page for an owner that `may_be_armed` already.
    pub(super) fn new(may_be_armed: bool) -> Result<Self> {
        let memfd = Memfd::new("rucx-doorbell", size_of::<Page>())?;
        let mapping = Page::map(&memfd)?;
        Page::of(&mapping).asleep.store(may_be_armed.into(), SeqCst);
        Ok(Self { memfd, mapping })
    }

    #[inline]
    pub(super) fn is_rung(&self) -> bool {
        // Relaxed: `take` does the ordering.
        Page::of(&self.mapping).summary.load(Relaxed) != 0
    }

    /// Clears the bits that were rung, and yields their numbers.
    pub(super) fn take(&self) -> impl Iterator<Item = usize> {
        let page = Page::of(&self.mapping);
        set_bits(page.summary.swap(0, SeqCst)).flat_map(|word| {
            set_bits(page.words[word].swap(0, SeqCst)).map(move |bit| word * WORD_BITS + bit)
        })
    }

    /// Asks the next ringer to write to its socket too, and answers whether it is safe to sleep.
    pub(super) fn arm(&self) -> bool {
        let page = Page::of(&self.mapping);
        page.asleep.store(1, SeqCst);
        page.summary.load(SeqCst) == 0
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.memfd.as_fd()
    }
}

/// A peer's bit of the page.
pub(super) struct DoorbellBit {
    mapping: WipeOnFork,
    bit: usize,
}

impl DoorbellBit {
    pub(super) fn new(page: OwnedFd, bit: u16) -> Result<Self> {
        Ok(Self { mapping: Page::map(&Memfd::from_fd(page)?)?, bit: usize::from(bit) % BITS })
    }

    /// Rings, and answers whether the owner must be woken too.
    #[must_use]
    pub(super) fn ring(&self) -> bool {
        let (page, word) = (Page::of(&self.mapping), self.bit / WORD_BITS);
        page.words[word].fetch_or(1 << (self.bit % WORD_BITS), SeqCst);
        page.summary.fetch_or(1 << word, SeqCst);
        page.asleep.load(SeqCst) != 0 && page.asleep.swap(0, SeqCst) != 0
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let rest = word & word.checked_sub(1)?;
        Some(mem::replace(&mut word, rest).trailing_zeros() as usize)
    })
}
