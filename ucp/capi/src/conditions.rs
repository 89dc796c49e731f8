//! The reasons why a call cannot go straight to its worker's engine, in one word so that one test covers them all.
//!
//! They change only while the worker is entered. Another thread may read them at any time, and then always finds
//! [`Condition::Shared`].

use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Clone, Copy)]
pub enum Condition {
    /// Entering takes the lock.
    Shared = 1,
    /// A thread may be asleep on the descriptor.
    Armed = 2,
    /// Messages wait until there is memory for them.
    Starved = 4,
    /// A datatype's callback is running inside the engine.
    Packing = 8,
    /// The worker is shared, and some thread has tried to sleep on it.
    HasSleepers = 16,
    /// Requests were given up inside a datatype's callback, and the engine has yet to be told.
    HasAbandoned = 32,
}

#[derive(Default)]
pub struct Conditions(AtomicUsize);

impl Conditions {
    pub fn is(&self, condition: Condition) -> bool {
        self.0.load(Ordering::Relaxed) & condition as usize != 0
    }

    /// Whether none holds, and `other` is 0.
    #[inline(always)]
    pub fn are_none_with(&self, other: usize) -> bool {
        self.0.load(Ordering::Relaxed) | other == 0
    }

    #[inline(always)]
    pub fn are_none_but(&self, ignored: &[Condition]) -> bool {
        self.0.load(Ordering::Relaxed) & ignored.iter().fold(!0, |mask, &it| mask & !(it as usize)) == 0
    }

    pub fn set(&self, condition: Condition, holds: bool) {
        let others = self.0.load(Ordering::Relaxed) & !(condition as usize);
        self.0.store(if holds { others | condition as usize } else { others }, Ordering::Relaxed);
    }
}
