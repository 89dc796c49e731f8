//! Bits in an inbox that any peer may set, to name a connection whose shared words have changed.
//!
//! One word sums up the rest. A ringer sets its bit, then the summary, and then advances the queue's clock. The owner
//! clears the summary before the bits, so no bit is left unseen.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{iter, mem};

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

const WORD_BITS: usize = u64::BITS as usize;
/// Endpoints whose indices differ by a multiple of this share a bit.
pub(super) const BITS: usize = WORD_BITS * WORD_BITS;

#[repr(C)]
pub(super) struct Doorbell {
    summary: CachePadded<AtomicU64>,
    words: [AtomicU64; WORD_BITS],
}

impl Doorbell {
    /// Names the endpoint with this index.
    pub(super) fn set(&self, index: usize) {
        let word = index % BITS / WORD_BITS;
        self.words[word].fetch_or(1 << (index % WORD_BITS), SeqCst);
        self.summary.fetch_or(1 << word, SeqCst);
    }

    /// Clears the bits that were set before the clock was last read, and returns their numbers.
    pub(super) fn take(&self) -> SmallVec<[usize; 8]> {
        if self.summary.load(Relaxed) == 0 {
            return SmallVec::new();
        }
        let bits =
            |word: usize| set_bits(self.words[word].swap(0, SeqCst)).map(move |bit| word * WORD_BITS + bit);
        set_bits(self.summary.swap(0, SeqCst)).flat_map(bits).collect()
    }
}

pub(super) fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let rest = word & word.checked_sub(1)?;
        Some(mem::replace(&mut word, rest).trailing_zeros() as usize)
    })
}
