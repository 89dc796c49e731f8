//! The latest changes to the address space, written by anyone and read by each cache at its own pace.
//!
//! A writer never waits or allocates. A reader gets a change exactly as it was written, or learns that
//! it is lost.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};

use super::patience::Patience;
use crate::sys::uffd::Change;

/// How many changes a reader may fall behind.
pub(super) const CAPACITY: usize = 4096;

#[derive(Debug, Default)]
struct Slot {
    /// The [`stamp`] of the change that is here, less one while it is being written.
    stamp: AtomicU64,
    start: AtomicUsize,
    end: AtomicUsize,
    unmapped: AtomicBool,
}

fn stamp(position: u64) -> u64 {
    (position + 1) * 2
}

#[derive(Debug)]
pub(super) struct Journal {
    head: AtomicU64,
    slots: Box<[Slot]>,
}

impl Journal {
    pub fn new() -> Self {
        Self { head: AtomicU64::new(0), slots: (0..CAPACITY).map(|_| Slot::default()).collect() }
    }

    /// The position of the next change.
    #[inline]
    pub fn head(&self) -> u64 {
        self.head.load(Ordering::Relaxed)
    }

    pub fn write(&self, change: Change) {
        let position = self.head.fetch_add(1, Ordering::Relaxed);
        let slot = &self.slots[position as usize % CAPACITY];
        let claim = |old: u64| (old.is_multiple_of(2) && old < stamp(position)).then(|| stamp(position) - 1);
        // Acquire: pairs with the last writer's Release below. If a writer from another lap has the slot,
        // it never gets this stamp, and readers take the change for lost.
        if slot.stamp.fetch_update(Ordering::Acquire, Ordering::Relaxed, claim).is_ok() {
            // Release: pairs with the fence in `read`, so who sees a new field sees the claim.
            fence(Ordering::Release);
            slot.start.store(change.range.start, Ordering::Relaxed);
            slot.end.store(change.range.end, Ordering::Relaxed);
            slot.unmapped.store(change.unmapped, Ordering::Relaxed);
            // Release: pairs with the first Acquire in `read`.
            slot.stamp.store(stamp(position), Ordering::Release);
        }
    }

    /// Gives `apply` each change from `position` to the head, which that moves to. `None` stands for all that are left, if
    /// some are lost.
    pub fn replay(&self, position: &mut u64, mut apply: impl FnMut(Option<Change>)) {
        let head = self.head();
        for position in std::mem::replace(position, head)..head {
            let Some(change) = self.read(position) else { return apply(None) };
            apply(Some(change));
        }
    }

    /// The change at `position`, which is before the head, unless it is lost.
    pub fn read(&self, position: u64) -> Option<Change> {
        let slot = &self.slots[position as usize % CAPACITY];
        let mut patience = Patience::default();
        // Acquire: pairs with the Release store in `write`.
        while slot.stamp.load(Ordering::Acquire) < stamp(position) {
            patience.wait().then_some(())?;
        }
        let range = slot.start.load(Ordering::Relaxed)..slot.end.load(Ordering::Relaxed);
        let change = Change { range, unmapped: slot.unmapped.load(Ordering::Relaxed) };
        // Acquire: pairs with the fence in `write`.
        fence(Ordering::Acquire);
        (slot.stamp.load(Ordering::Relaxed) == stamp(position)).then_some(change)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_that_was_overwritten_reads_as_lost() {
        let journal = Journal::new();
        let change = |n: usize| Change { range: n..n + 1, unmapped: n.is_multiple_of(3) };
        (0..=CAPACITY).for_each(|n| journal.write(change(n)));
        assert_eq!(journal.read(0), None);
        assert!((1..=CAPACITY).all(|n| journal.read(n as u64) == Some(change(n))));
    }
}
