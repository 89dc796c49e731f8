//! The memory through which all of an interface's peers write to it, as its owner or one of them sees it.
//!
//! ```text
//! header | the queue's blocks | slots, one for each connection that a peer has made | rings, which are lent out
//! ```
//!
//! A peer maps the front of it, up to the first chunk of slots, and any other part only when it needs that. All zeros is
//! the state of a new part, so no page is touched, or takes memory, before it is used.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use ucs::mem::Span;
use ucs::sys::fork::WipeOnFork;
use ucs::sys::keeper::{Keeper, Vitals};
use ucs::sys::poller::Signal;
use ucs::sys::segment::{Handle, Kind, Segment};
use ucs::{Error, Result, Status};

use super::Settings;
use super::doorbell::Doorbell;
use super::location::SharedLocation;
use super::queue::{self, Word};
use super::ring::MAX_MESSAGE;
use super::ring_memory::RingMemory;
use super::words::Slot;

/// The most connections that peers can have made to one inbox at a time.
pub(super) const SLOTS: usize = 1 << 16;
/// Slots are mapped so many at a time.
pub(super) const CHUNK: usize = 1 << 10;
/// Parts start at multiples of this, which is a whole number of pages of any size.
pub(super) const GRAIN: usize = 64 << 10;

const BLOCK_LEN: usize = 40 << 10;
const BLOCKS_START: usize = size_of::<Header>().next_multiple_of(4096);
const SLOTS_START: usize = (BLOCKS_START + queue::MAX_BLOCKS * BLOCK_LEN).next_multiple_of(GRAIN);
const RINGS_START: usize = SLOTS_START + SLOTS * size_of::<Slot>();

const _: () =
    assert!(queue::record_len(MAX_MESSAGE) <= BLOCK_LEN && (CHUNK * size_of::<Slot>()).is_multiple_of(GRAIN));
// The owner polls all but `taken` before any peer has had the file system set more than a page aside.
const _: () = assert!(std::mem::offset_of!(Header, taken) <= 4096);

#[repr(C, align(64))]
struct Block {
    holder: AtomicU64,
    fill: AtomicU64,
}

#[repr(C)]
pub(super) struct Header {
    _number: u64,
    secret: [AtomicU64; 2],
    ring_size: AtomicU64,
    pub(super) vitals: Vitals,
    /// The owner takes no more connections.
    pub(super) is_closed: AtomicBool,
    /// Counts the connections that the owner has closed with no way to ring their makers.
    pub(super) refusals: AtomicU32,
    /// Where the owner was last seen.
    pub(super) location: CachePadded<SharedLocation>,
    clock: CachePadded<AtomicU64>,
    /// A peer is short of blocks or slots, some of which dead ones may have left taken.
    pub(super) is_crowded: CachePadded<AtomicBool>,
    pub(super) doorbell: Doorbell,
    blocks: [Block; queue::MAX_BLOCKS],
    /// A bit for each slot.
    taken: [AtomicU64; SLOTS / 64],
}

enum Backing {
    Own {
        /// Dropped first, since it uses the header.
        _keeper: Keeper,
        segment: Segment,
    },
    Peers {
        _front: WipeOnFork,
        /// The later chunks of slots that have been needed, each after its number.
        chunks: Mutex<Vec<(usize, WipeOnFork)>>,
    },
}

pub(super) struct Inbox {
    pub(super) handle: Handle,
    front: *mut u8,
    backing: Backing,
}

// SAFETY: it points into shared pages, which belong to no thread and are reached as atomic words or under a claim.
unsafe impl Send for Inbox {}
// SAFETY: as above.
unsafe impl Sync for Inbox {}

impl Inbox {
    /// A new one, which is alive for as long as this is. A peer's wake-up raises `signal`.
    pub(super) fn create(kind: Kind, settings: Settings, secret: u128, signal: Arc<Signal>) -> Result<Self> {
        let len = RINGS_START + settings.max_rings * RingMemory::len(settings.ring_size);
        let segment = Segment::new(kind, len, RINGS_START)?;
        let front = segment.front().as_ptr();
        // SAFETY: the segment starts with room for a header, all of which is words for which any bits will do.
        let header = unsafe { &*front.cast::<Header>() };
        header.secret[0].store(secret as u64, Relaxed);
        header.secret[1].store((secret >> 64) as u64, Relaxed);
        header.ring_size.store(settings.ring_size as u64, Relaxed);
        // SAFETY: the keeper is dropped before the segment.
        let keeper = unsafe { Keeper::start(&header.vitals, signal) }?;
        Ok(Self { handle: segment.handle(), front, backing: Backing::Own { _keeper: keeper, segment } })
    }

    /// A peer's. It fails with `NotConnected` if that has gone.
    pub(super) fn open(handle: Handle) -> Result<Self> {
        let front = WipeOnFork::new(handle.map(0..chunk_range(0).end)?)?;
        Ok(Self {
            handle,
            front: front.span().as_ptr(),
            backing: Backing::Peers { _front: front, chunks: Mutex::default() },
        })
    }

    /// Takes the room in `/dev/shm` that a peer would take when it maps this one, which is this process's own.
    pub(super) fn set_front_aside(&self) -> Result<()> {
        self.segment().map_or(Ok(()), |segment| segment.set_aside(0..chunk_range(0).end))
    }

    /// `None` unless it is this process's own.
    pub(super) fn segment(&self) -> Option<&Segment> {
        if let Backing::Own { segment, .. } = &self.backing { Some(segment) } else { None }
    }

    #[inline]
    pub(super) fn header(&self) -> &Header {
        // SAFETY: the front is mapped while `self` lives, and any bits will do for a header.
        unsafe { &*self.front.cast() }
    }

    pub(super) fn clock(&self) -> &AtomicU64 {
        &self.header().clock
    }

    pub(super) fn has_secret(&self, secret: u128) -> bool {
        let [low, high] = self.header().secret.each_ref().map(|word| u128::from(word.load(Relaxed)));
        high << 64 | low == secret
    }

    /// The bytes at `offset` in the queue's row of blocks.
    pub(super) fn payload(&self, offset: usize, len: usize) -> Span {
        Span::new(self.front.wrapping_add(BLOCKS_START + offset), len)
    }

    /// Takes the lowest slot that is free, for a connection to this peer's inbox.
    pub(super) fn take_slot(&self) -> Result<usize> {
        for (position, word) in self.header().taken.iter().enumerate() {
            // The owner reads a slot that is taken, so its chunk is mapped, and so set aside, before.
            if word.load(Relaxed) != u64::MAX {
                self.slot(position * 64)?;
            }
            // Acquire: pairs with the Release in `free_slot`.
            if let Ok(before) = word.fetch_update(Acquire, Relaxed, |bits| Some(bits | bits.checked_add(1)?))
            {
                return Ok(position * 64 + before.trailing_ones() as usize);
            }
        }
        Err(Error::new(
            Status::ExceedsLimit,
            format!("it has {SLOTS} connections already, which is the limit"),
        ))
    }

    /// Gives back a slot that is all zeros.
    pub(super) fn free_slot(&self, index: usize) {
        // Release: pairs with the Acquire in `take_slot`.
        self.header().taken[index / 64].fetch_and(!(1 << (index % 64)), Release);
    }

    pub(super) fn taken_slots(&self) -> impl Iterator<Item = usize> {
        let words = self.header().taken.iter().enumerate();
        words.flat_map(|(position, word)| {
            super::doorbell::set_bits(word.load(Acquire)).map(move |bit| position * 64 + bit)
        })
    }

    /// The slot at `index`, which is below [`SLOTS`]. It fails only in a peer's inbox.
    pub(super) fn slot(&self, index: usize) -> Result<&Slot> {
        assert!(index < SLOTS);
        let slot = match &self.backing {
            Backing::Peers { chunks, .. } if index >= CHUNK => {
                let (mut chunks, number) = (chunks.lock(), index / CHUNK);
                let known = chunks.iter().position(|(known, _)| *known == number);
                if known.is_none() {
                    chunks.push((number, WipeOnFork::new(self.handle.map(chunk_range(number))?)?));
                }
                chunks[known.unwrap_or(chunks.len() - 1)]
                    .1
                    .span()
                    .as_ptr()
                    .cast::<Slot>()
                    .wrapping_add(index % CHUNK)
            }
            _ => self.front.wrapping_add(SLOTS_START).cast::<Slot>().wrapping_add(index),
        };
        // SAFETY: its chunk stays mapped while `self` lives, and any bits will do for a slot.
        Ok(unsafe { &*slot })
    }

    /// Maps the ring with this number.
    pub(super) fn ring(&self, number: u8) -> Result<RingMemory> {
        let size = self.header().ring_size.load(Relaxed) as usize;
        let start = RINGS_START + usize::from(number) * RingMemory::len(size);
        let range = start..start + RingMemory::len(size);
        let mapping =
            self.segment().map_or_else(|| self.handle.map(range.clone()), |own| own.map(range.clone()))?;
        RingMemory::new(mapping, size)
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        match word {
            Word::Clock => &self.header().clock,
            Word::Holder(block) => &self.header().blocks[block].holder,
            Word::Fill(block) => &self.header().blocks[block].fill,
            // SAFETY: the queue names only aligned words within its blocks, which are mapped while `self` lives.
            Word::Header(offset) => unsafe { AtomicU64::from_ptr(self.payload(offset, 8).as_ptr().cast()) },
        }
    }
}

fn chunk_range(number: usize) -> Range<usize> {
    let len = CHUNK * size_of::<Slot>();
    SLOTS_START + number * len..SLOTS_START + (number + 1) * len
}

impl queue::Memory for Inbox {
    const BLOCKS: usize = queue::MAX_BLOCKS;
    const BLOCK_LEN: usize = BLOCK_LEN;

    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline]
    fn add(&self, word: Word, value: u64) -> u64 {
        self.word(word).fetch_add(value, AcqRel)
    }

    #[inline]
    fn exchange(&self, word: Word, old: u64, new: u64) -> bool {
        self.word(word).compare_exchange(old, new, AcqRel, Relaxed).is_ok()
    }
}
