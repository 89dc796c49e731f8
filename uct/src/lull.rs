//! A run of polls that find nothing, each told by a few loads.
//!
//! A program that tests its requests between small pieces of work spends most of its polls so.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// What others have to change before some idle interfaces have anything to do. Each [adds](crate::Iface::lull) its part.
#[derive(Debug, Default)]
pub struct Lull {
    /// Each with its value meanwhile.
    words: Vec<(NonNull<AtomicU64>, u64)>,
    /// They are down meanwhile.
    flags: Vec<NonNull<AtomicBool>>,
    /// How many polls it has stood in for, and may.
    polls: u8,
    most_polls: u8,
    /// How many the one before it stood in for.
    skipped: u8,
}

// SAFETY: it points only to atomics, which belong to no thread.
unsafe impl Send for Lull {}

impl Lull {
    /// Forgets what it has watched.
    pub fn restart(&mut self) {
        self.words.clear();
        self.flags.clear();
        (self.skipped, self.polls, self.most_polls) = (self.polls, 0, u8::MAX);
    }

    /// How many polls it stood in for between its last two restarts.
    pub fn skipped(&self) -> u8 {
        self.skipped
    }

    /// Whether one more poll would find nothing. It is then counted as made.
    ///
    /// # Safety
    /// Nothing that has added to it since its restart has been used or dropped since then.
    #[inline(always)]
    pub unsafe fn holds(&mut self) -> bool {
        // SAFETY: their owners still keep them. Relaxed: after a change, a poll loads them again.
        let holds = unsafe {
            self.polls < self.most_polls
                && self.words.iter().all(|(word, value)| word.as_ref().load(Relaxed) == *value)
                && self.flags.iter().all(|flag| !flag.as_ref().load(Relaxed))
        };
        self.polls += u8::from(holds);
        holds
    }

    /// Has it end once `word`, which must not move, is other than `value`. False if there is no memory for that.
    pub(crate) fn watch(&mut self, word: &AtomicU64, value: u64) -> bool {
        self.words.try_reserve(1).map(|()| self.words.push((word.into(), value))).is_ok()
    }

    /// The same, once `flag` is up.
    pub(crate) fn watch_flag(&mut self, flag: &AtomicBool) -> bool {
        self.flags.try_reserve(1).map(|()| self.flags.push(flag.into())).is_ok()
    }

    /// Has it end after so many polls.
    pub(crate) fn limit(&mut self, polls: u8) {
        self.most_polls = self.most_polls.min(polls);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_ends_at_a_change_of_anything_that_it_watches_and_at_its_limit() {
        let (word, flag) = (AtomicU64::new(7), AtomicBool::new(false));
        let mut lull = Lull::default();
        let mut polls = || {
            lull.restart();
            assert!(lull.watch(&word, 7) && lull.watch_flag(&flag));
            lull.limit(3);
            lull.limit(9);
            // SAFETY: both outlive it.
            let polls = (0..10).take_while(|_| unsafe { lull.holds() }).count();
            (polls, lull.skipped())
        };
        assert_eq!(polls(), (3, 0));
        flag.store(true, Relaxed);
        assert_eq!(polls(), (0, 3));
        flag.store(false, Relaxed);
        word.store(8, Relaxed);
        assert_eq!(polls(), (0, 0));
    }
}
