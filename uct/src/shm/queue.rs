//! A queue of records from any number of writers to one reader, which no writer can hold up.
//!
//! It is a row of blocks. A writer takes any one that nobody holds, adds a record, publishes that with one store, and
//! lets go. So one that is stopped or dies part of the way keeps one block from the others, and nothing from the reader.
//!
//! A clock orders the blocks' records. Each is stamped with it, and its writer then advances it. *A reader that sees the
//! clock past a stamp also sees all that the same writer published before*, so it takes the lowest stamp first and
//! leaves those that the clock has not passed. The clock is also the one word that the reader polls, and says whether it
//! sleeps. All-zero memory is an empty queue.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use ucs::mem::cache::LINE;

#[cfg(test)]
mod model;

/// The most blocks that a queue can have.
pub(super) const MAX_BLOCKS: usize = u32::BITS as usize;

/// A record starts with its stamp, its key, and its kind and length.
const HEADER: usize = 3 * size_of::<u64>();
/// In the clock's word.
const ASLEEP: u64 = 1;
const TICK: u64 = 2;
/// The holder of a block that is being emptied.
const READER: u64 = u64::MAX;

/// How much of a block a record takes.
pub(super) const fn record_len(payload: usize) -> usize {
    (HEADER + payload).next_multiple_of(LINE)
}

/// A word that all sides see.
#[derive(Clone, Copy, Debug)]
pub(super) enum Word {
    Clock,
    /// Who holds this block, or 0.
    Holder(usize),
    /// How many of this block's bytes are published.
    Fill(usize),
    /// The word at this offset in the row of blocks.
    Header(usize),
}

/// Where a queue lives: shared pages, or a model of them.
pub(super) trait Memory {
    const BLOCKS: usize;
    const BLOCK_LEN: usize;

    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    /// Both acquires and releases, and returns the value before.
    fn add(&self, word: Word, value: u64) -> u64;
    /// Both acquires and releases, and says whether the word held `old`.
    fn exchange(&self, word: Word, old: u64, new: u64) -> bool;
}

/// What a record says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label {
    pub(super) key: u64,
    pub(super) kind: u8,
    pub(super) len: usize,
}

/// Advances the clock, which makes the reader look, and has `wake` wake that if it sleeps.
pub(super) fn ring(memory: &impl Memory, wake: impl FnOnce()) {
    let before = memory.add(Word::Clock, TICK);
    if before & ASLEEP != 0 {
        // In this order, so that the next writer wakes the reader if this one never does.
        wake();
        memory.exchange(Word::Clock, before + TICK, before + TICK - ASLEEP);
    }
}

/// Whether a ring would have to wake the reader.
pub(super) fn is_asleep(memory: &impl Memory) -> bool {
    memory.load(Word::Clock, Relaxed) & ASLEEP != 0
}

/// Whether one of the first `blocks` seems to have room for a payload of `len` bytes.
pub(super) fn has_room<M: Memory>(memory: &M, blocks: usize, len: usize) -> bool {
    (0..blocks).any(|block| seems_free(memory, block, len))
}

fn seems_free<M: Memory>(memory: &M, block: usize, len: usize) -> bool {
    memory.load(Word::Holder(block), Relaxed) == 0 && fits::<M>(memory.load(Word::Fill(block), Relaxed), len)
}

fn fits<M: Memory>(fill: u64, len: usize) -> bool {
    fill as usize + record_len(len) <= M::BLOCK_LEN
}

/// A block that a writer holds. It has to publish or release it, and then [`ring`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub(super) block: usize,
    fill: usize,
}

impl Claim {
    /// Takes one of the first `blocks` for `writer`, with room for a payload of `len` bytes. It tries `first` first.
    pub(super) fn take<M: Memory>(
        memory: &M,
        writer: u64,
        (first, blocks): (usize, usize),
        len: usize,
    ) -> Option<Self> {
        (first..blocks).chain(0..first.min(blocks)).find_map(|block| {
            if !seems_free(memory, block, len) || !memory.exchange(Word::Holder(block), 0, writer) {
                return None;
            }
            let fill = memory.load(Word::Fill(block), Relaxed);
            let claim = Self { block, fill: fill as usize };
            if fits::<M>(fill, len) {
                return Some(claim);
            }
            claim.release(memory);
            None
        })
    }

    /// Where the payload goes in the row of blocks.
    pub(super) fn offset<M: Memory>(self) -> usize {
        self.block * M::BLOCK_LEN + self.fill + HEADER
    }

    pub(super) fn publish<M: Memory>(self, memory: &M, Label { key, kind, len }: Label) {
        let (start, stamp) = (self.offset::<M>() - HEADER, memory.load(Word::Clock, Relaxed) / TICK);
        for (offset, word) in [(0, stamp), (8, key), (16, u64::from(kind) << 32 | len as u64)] {
            memory.store(Word::Header(start + offset), word, Relaxed);
        }
        // Release: pairs with the Acquire in `Reader::start`.
        memory.store(Word::Fill(self.block), (self.fill + record_len(len)) as u64, Release);
        self.release(memory);
    }

    pub(super) fn release(self, memory: &impl Memory) {
        // Release: pairs with the exchange by which the next holder takes it.
        memory.store(Word::Holder(self.block), 0, Release);
    }
}

/// The writers that hold blocks just now, each after its block.
pub(super) fn holders<M: Memory>(memory: &M) -> impl Iterator<Item = (usize, u64)> {
    (0..M::BLOCKS)
        .map(|block| (block, memory.load(Word::Holder(block), Relaxed)))
        .filter(|&(_, writer)| writer != 0)
}

/// Frees `block`, if it is still held by `writer`, which can no longer write.
pub(super) fn reclaim(memory: &impl Memory, block: usize, writer: u64) {
    memory.exchange(Word::Holder(block), writer, 0);
}

/// A record in the queue.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    /// Its length is within the block, whatever was written there.
    pub(super) label: Label,
    /// Of its payload, in the row of blocks.
    pub(super) offset: usize,
    block: usize,
}

/// The reading side. It goes through the records in passes.
#[derive(Debug, Default)]
pub(super) struct Reader {
    /// The clock's word as this side last left it. The pass takes the records that were stamped before.
    seen: u64,
    /// Every record that was stamped before this time has been taken.
    done: u64,
    /// How much of each block has been taken, and how much was published when the pass began.
    taken: [u32; MAX_BLOCKS],
    fills: [u32; MAX_BLOCKS],
    /// A bit for each block that may have a record for this pass, or be ready to be emptied.
    open: u32,
}

impl Reader {
    /// What the clock's word holds unless there is news.
    pub(super) fn seen(&self) -> u64 {
        self.seen
    }

    pub(super) fn is_in_pass(&self) -> bool {
        self.open != 0
    }

    /// Starts a pass if the clock has moved, and says whether it has.
    pub(super) fn start<M: Memory>(&mut self, memory: &M) -> bool {
        // Acquire: pairs with the addition in `ring`.
        let mut clock = memory.load(Word::Clock, Acquire);
        if clock == self.seen {
            return false;
        }
        while clock & ASLEEP != 0 {
            let is_cleared = memory.exchange(Word::Clock, clock, clock - ASLEEP);
            clock = if is_cleared { clock - ASLEEP } else { memory.load(Word::Clock, Acquire) };
        }
        self.seen = clock;
        for block in 0..M::BLOCKS {
            // Acquire: pairs with the Release in `Claim::publish`.
            self.fills[block] = memory.load(Word::Fill(block), Acquire).min(M::BLOCK_LEN as u64) as u32;
            self.open |= u32::from(self.fills[block] != 0) << block;
        }
        true
    }

    /// The next record of the pass. The bytes of those that have been skipped are given up now.
    pub(super) fn front<M: Memory>(&mut self, memory: &M) -> Option<Record> {
        let (mut oldest, mut found, mut blocks) = (self.seen / TICK, None, self.open);
        while blocks != 0 {
            let block = blocks.trailing_zeros() as usize;
            blocks &= blocks - 1;
            let (taken, fill) = (self.taken[block] as usize, self.fills[block] as usize);
            let start = block * M::BLOCK_LEN + taken;
            let stamp =
                if taken + HEADER <= fill { memory.load(Word::Header(start), Relaxed) } else { u64::MAX };
            if stamp >= self.seen / TICK {
                self.open &= !(1 << block);
                self.empty_if_spent(memory, block);
            } else if stamp < oldest {
                (oldest, found) = (stamp, Some((block, start, fill - taken - HEADER)));
            }
        }
        self.done = oldest;
        let (block, start, room) = found?;
        let [key, rest] = [8, 16].map(|offset| memory.load(Word::Header(start + offset), Relaxed));
        let label = Label { key, kind: (rest >> 32) as u8, len: room.min(rest as u32 as usize) };
        Some(Record { label, offset: start + HEADER, block })
    }

    /// Moves past the record at the front.
    pub(super) fn skip(&mut self, record: Record) {
        self.taken[record.block] += record_len(record.label.len) as u32;
    }

    /// If a writer holds the block, its ring brings the reader back to it.
    fn empty_if_spent(&mut self, memory: &impl Memory, block: usize) {
        if self.taken[block] >= self.fills[block] && memory.exchange(Word::Holder(block), 0, READER) {
            if memory.load(Word::Fill(block), Relaxed) == u64::from(self.fills[block]) {
                memory.store(Word::Fill(block), 0, Relaxed);
                self.taken[block] = 0;
            }
            // Release: pairs with the exchange in `Claim::take`, after which the bytes are written again.
            memory.store(Word::Holder(block), 0, Release);
        }
    }

    /// A time that is later than the stamp of every record that has been published, rung for or not.
    pub(super) fn now(memory: &impl Memory) -> u64 {
        memory.add(Word::Clock, TICK) / TICK + 1
    }

    /// Whether every record that was stamped before `time` has been taken.
    pub(super) fn has_passed(&self, time: u64) -> bool {
        self.done >= time
    }

    /// Asks to be woken by the next ring, and answers whether it is safe to sleep.
    pub(super) fn arm(&mut self, memory: &impl Memory) -> bool {
        // The tick keeps a writer that woke an earlier sleep from clearing the flag.
        let asleep = (self.seen | ASLEEP) + TICK;
        let is_armed = !self.is_in_pass() && memory.exchange(Word::Clock, self.seen, asleep);
        self.seen = if is_armed { asleep } else { self.seen };
        is_armed
    }
}
