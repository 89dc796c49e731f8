//! A ring of records from one producer to one consumer, and how each side wakes the other.
//!
//! A record starts on a cache line, or half-way along one after a record that was packed, with an 8-byte header: the stamp
//! of its lap, its length and its stride. The consumer finds a record by its stamp alone and never writes the lines,
//! so the producer sees to it that *the word after the newest record never holds the stamp of its lap*. A record that
//! starts before the ring's end runs on into slack behind it, and the next starts a new lap. The producer can also
//! end a lap early. All-zero memory is an empty ring.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use ucs::mem::cache::LINE;

#[cfg(test)]
mod loom_model;

/// The longest message: a 32 KiB fragment and its header.
pub(super) const MAX_MESSAGE: usize = (32 << 10) + crate::Caps::MAX_HEADER;
/// How far a record can run past the ring's end.
pub(super) const SLACK: usize = record_len(MAX_MESSAGE);

/// The longest message that shares one line with its header.
pub(super) const ONE_LINE: usize = LINE - HEADER;

/// The longest message whose lines can all be fetched at once.
pub(super) const FEW_LINES: usize = ONE_LINE + 8 * LINE;

const HALF_LINE: usize = LINE / 2;
const HEADER: usize = size_of::<u64>();
/// The length in the header of a marker, which has no payload and is not for the transport's user.
const MARKER: usize = u16::MAX as usize;
/// The consumer reports its position this many times a whole lap, and at least once in so many bytes.
const REPORTS: usize = 32;
const MOST_UNREPORTED: usize = 8 << 10;
/// The stride of a lap's last record, which leads past the end of any ring.
const NEW_LAP: usize = (HALF_LINE as u32).wrapping_neg() as usize;

const _: () = assert!(MAX_MESSAGE < MARKER);

/// Whether a ring of `capacity` has room for the longest message once all in it has been consumed.
pub(super) const fn is_large_enough(capacity: usize) -> bool {
    capacity - capacity / REPORTS >= SLACK + 2 * LINE
}

/// In whole lines.
pub(super) const fn record_len(payload: usize) -> usize {
    (HEADER + payload + LINE - 1) & !(LINE - 1)
}

/// The stamp of the lap that starts at `position`. Never 0, since that is a multiple of a line.
const fn stamp(position: u64) -> u32 {
    !(position as u32)
}

/// A word that both sides see.
#[derive(Clone, Copy, Debug)]
pub(super) enum Word {
    /// The first word of the record at this offset, which is below the capacity.
    Header(usize),
    /// A position before which the consumer needs nothing any more.
    Consumed,
    /// A copy of that, which the producer reads only to time its way.
    Beacon,
    /// Not 0 while the consumer may be asleep and wants to hear of the next record.
    Bell,
    /// Not 0 while the producer may be asleep and wants to hear of what the consumer does.
    Waiter,
}

/// Where a ring lives: shared pages, or a model of them.
pub(super) trait Memory {
    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64;
    /// A sequentially consistent fence.
    fn fence(&self);
}

/// One side's place in a ring.
#[derive(Debug)]
struct Cursor {
    /// Where the next record starts, which is below the capacity.
    offset: usize,
    /// The offset at which this side has next to look at the other. It may lie in the next lap.
    limit: usize,
    capacity: usize,
    /// The position at which this lap began, with every lap counting as the capacity.
    lap: u64,
    /// The stamp of this lap.
    stamp: u32,
}

impl Cursor {
    fn new(capacity: usize, limit: usize) -> Self {
        assert!(capacity.is_power_of_two() && capacity >= 2 * LINE);
        Self { offset: 0, limit, capacity, lap: 0, stamp: stamp(0) }
    }

    fn report_interval(&self) -> usize {
        MOST_UNREPORTED.min(self.capacity / REPORTS)
    }

    fn position(&self) -> u64 {
        self.lap + self.offset as u64
    }

    #[inline]
    fn start_lap(&mut self) {
        self.lap += self.capacity as u64;
        (self.offset, self.limit, self.stamp) =
            (0, self.limit.saturating_sub(self.capacity), stamp(self.lap));
    }
}

/// The writing side.
#[derive(Debug)]
pub(super) struct Producer<M> {
    pub(super) memory: M,
    /// A payload is known to fit if its length plus the offset is below the limit.
    cursor: Cursor,
    /// A record that reaches this offset is the last of its lap.
    lap_end: usize,
    /// A shorter payload takes only half a line.
    packs_below: u32,
    consumer_sleeps: bool,
}

impl<M: Memory> Producer<M> {
    /// It starts [stalled](Self::stall), and touches no memory yet.
    pub(super) fn new(memory: M, capacity: usize, consumer_sleeps: bool) -> Self {
        Self { memory, cursor: Cursor::new(capacity, 0), lap_end: capacity, packs_below: 0, consumer_sleeps }
    }

    /// Where a payload of `len` bytes goes, if the last [`refresh`](Self::refresh) left room for it.
    #[inline]
    pub(super) fn reserve(&self, len: usize) -> Option<usize> {
        (len <= MAX_MESSAGE && self.cursor.offset + len < self.cursor.limit)
            .then_some(self.cursor.offset + HEADER)
    }

    /// Learns how much room there is now.
    pub(super) fn refresh(&mut self) {
        self.cursor.limit = self.current_limit();
    }

    /// Keeps laps to about `len` bytes, or to the capacity if that is less.
    pub(super) fn set_lap(&mut self, len: usize) {
        self.lap_end = len.min(self.cursor.capacity);
    }

    /// Says whether two of the shortest records are to share a line.
    pub(super) fn set_packing(&mut self, packs: bool) {
        self.packs_below = if packs { (HALF_LINE - HEADER + 1) as u32 } else { 0 };
    }

    /// Makes `reserve` fail until the next `refresh`.
    pub(super) fn stall(&mut self) {
        self.cursor.limit = 0;
    }

    /// Whether a refresh would find room for `len` bytes.
    pub(super) fn has_room(&self, len: usize) -> bool {
        self.cursor.offset + len < self.current_limit()
    }

    /// It keeps half a line or more free behind the record, for `seal` to inspect.
    fn current_limit(&self) -> usize {
        let consumed = match self.cursor.position() {
            // The pages of an unused ring stay untouched.
            0 => 0,
            // Acquire: pairs with the Release in `Consumer::report`.
            position => self.memory.load(Word::Consumed, Acquire).min(position),
        };
        (consumed + (self.cursor.capacity + 1 - LINE - HEADER) as u64).saturating_sub(self.cursor.lap)
            as usize
    }

    /// It grows with each record published.
    pub(super) fn position(&self) -> u64 {
        self.cursor.position()
    }

    /// Where the next record starts.
    #[inline]
    pub(super) fn offset(&self) -> usize {
        self.cursor.offset
    }

    /// Publishes the first `len` of the reserved bytes, and passes over `gap` more of them. If it answers true,
    /// [take the bell](Self::take_bell).
    #[inline(always)]
    #[must_use]
    pub(super) fn publish(&mut self, len: usize, gap: usize) -> bool {
        self.seal(len + gap, len)
    }

    /// Publishes a marker, stalled or not, given room for 0 bytes. It answers as `publish` does.
    #[must_use]
    pub(super) fn publish_marker(&mut self) -> bool {
        self.seal(0, MARKER)
    }

    #[inline(always)]
    fn seal(&mut self, taken: usize, len: usize) -> bool {
        let (here, stamp) = (self.cursor.offset, self.cursor.stamp);
        let header =
            |stride: usize| ((stride / HALF_LINE) as u64) << 48 | (len as u64) << 32 | u64::from(stamp);
        let (end, mut header_here) = if (taken as u32) < self.packs_below {
            (here + HALF_LINE, header(HALF_LINE))
        } else {
            // Only to keep a branch here, which costs a stream of the shortest messages less than working out both answers.
            std::hint::cold_path();
            (record_len(here + taken), header(record_len(here + taken) - here))
        };
        self.cursor.offset = end;
        if end >= self.lap_end {
            std::hint::cold_path();
            header_here = header(NEW_LAP);
            self.cursor.start_lap();
        }
        // Only reading the next header leaves it in the consumer's cache, where it will be polled.
        let next = Word::Header(self.cursor.offset);
        if self.memory.load(next, Relaxed) as u32 == self.cursor.stamp {
            std::hint::cold_path();
            self.memory.store(next, 0, Relaxed);
        }
        // Release: pairs with the Acquire in `Consumer::peek`.
        self.memory.store(Word::Header(here), header_here, Release);
        if self.consumer_sleeps {
            // Pairs with the fence after `Consumer::set_bell`: we see the bell, or it sees the record.
            self.memory.fence();
        } else {
            // The processor may still miss a bell that is being set. A stand-in looks again for that reason.
            compiler_fence(SeqCst);
        }
        self.is_bell_set()
    }

    /// Whether a record would have to wake the consumer now.
    #[inline(always)]
    pub(super) fn is_bell_set(&self) -> bool {
        self.memory.load(Word::Bell, Relaxed) != 0
    }

    /// Whether the consumer has to be woken for the records so far. The caller must do it: later ones will not.
    pub(super) fn take_bell(&self) -> bool {
        self.memory.swap(Word::Bell, 0, Relaxed) != 0
    }

    /// Asks to be woken by the consumer's next step. Look again for room before sleeping.
    pub(super) fn expect_wake(&self) {
        self.memory.store(Word::Waiter, 1, Relaxed);
        // Pairs with the fence in `take_waiter`: it sees the request, or we see what it did.
        self.memory.fence();
    }
}

/// Whether the producer must be woken to see what the consumer's side has just stored.
fn take_waiter(memory: &impl Memory) -> bool {
    // Pairs with the fence in `Producer::expect_wake`.
    memory.fence();
    memory.load(Word::Waiter, Relaxed) != 0 && memory.swap(Word::Waiter, 0, Relaxed) != 0
}

/// Where a record's payload lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) offset: usize,
    pub(super) len: usize,
    stride: usize,
}

/// What is next in a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Record {
    /// A message of at most [`MAX_MESSAGE`] bytes.
    Message(Place),
    Marker(Place),
    /// A header that no producer writes.
    Damaged,
}

/// The reading side.
#[derive(Debug)]
pub(super) struct Consumer<M> {
    pub(super) memory: M,
    /// A report is due at its limit.
    cursor: Cursor,
    producer_sleeps: bool,
}

impl<M: Memory> Consumer<M> {
    pub(super) fn new(memory: M, capacity: usize, producer_sleeps: bool) -> Self {
        let mut cursor = Cursor::new(capacity, 0);
        cursor.limit = cursor.report_interval();
        Self { memory, cursor, producer_sleeps }
    }

    /// It grows with each record consumed.
    pub(super) fn position(&self) -> u64 {
        self.cursor.position()
    }

    /// Where the next record starts.
    #[inline]
    pub(super) fn offset(&self) -> usize {
        self.cursor.offset
    }

    /// The offsets of this lap's lines from that of `position` up to that of the next record.
    pub(super) fn lines_since(&self, position: u64) -> impl Iterator<Item = usize> {
        (position.saturating_sub(self.cursor.lap) as usize / LINE..self.cursor.offset / LINE)
            .map(|line| line * LINE)
    }

    /// The oldest record that has not been skipped.
    #[inline(always)]
    pub(super) fn peek(&self) -> Option<Record> {
        let offset = self.cursor.offset;
        // Acquire: pairs with the Release in `Producer::seal`.
        let header = self.memory.load(Word::Header(offset), Acquire);
        if header as u32 != self.cursor.stamp {
            return None;
        }
        let (len, stride) = (
            usize::from((header >> 32) as u16),
            ((header as i64 >> 48) as u32).wrapping_mul(HALF_LINE as u32) as usize,
        );
        let place = Place { offset: offset + HEADER, len, stride };
        Some(match len {
            ..=MAX_MESSAGE if len < stride => Record::Message(place),
            MARKER if stride > 0 => Record::Marker(place),
            _ => Record::Damaged,
        })
    }

    /// Moves past the record just seen, whose bytes stay as they are until the next `report`.
    #[inline]
    pub(super) fn skip(&mut self, place: Place) {
        self.cursor.offset += place.stride;
        if self.cursor.offset >= self.cursor.capacity {
            std::hint::cold_path();
            self.cursor.start_lap();
        }
    }

    /// Whether the producer may be kept waiting unless [`report`](Self::report) is called.
    #[inline]
    pub(super) fn owes_report(&self) -> bool {
        self.cursor.offset >= self.cursor.limit
    }

    /// Gives back the records that were skipped, and answers whether the producer must be woken.
    #[must_use]
    pub(super) fn report(&mut self) -> bool {
        self.cursor.limit = self.cursor.offset + self.cursor.report_interval();
        self.memory.store(Word::Beacon, self.cursor.position(), Relaxed);
        // Release: pairs with the Acquire in `Producer::current_limit`.
        self.memory.store(Word::Consumed, self.cursor.position(), Release);
        // Without the fence this can miss a waiter that is just being set. A stand-in looks again for that reason.
        (self.producer_sleeps || self.memory.load(Word::Waiter, Relaxed) != 0) && take_waiter(&self.memory)
    }

    /// Asks to be told of the next record. Fence and peek before relying on it.
    pub(super) fn set_bell(&self) {
        self.memory.store(Word::Bell, 1, Relaxed);
    }
}
