//! The free blocks that one thread keeps for itself.
//!
//! Only that thread changes the stacks, with plain loads and stores. Others only count them. When the
//! pool closes it seizes what it counts; from then on the thread answers only for pushes that came later.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use super::store::{Slot, SlotPtr};

struct Stack {
    len: AtomicUsize,
    slots: Box<[AtomicPtr<Slot>]>,
}

pub(super) struct Stash {
    stacks: Box<[CachePadded<Stack>]>,
    closed: AtomicBool,
    /// How many slots the pool seized. It is held while slots leave in bulk, so that none is counted twice.
    seized: Mutex<usize>,
}

impl Stash {
    pub fn new(capacities: impl Iterator<Item = usize>) -> Self {
        let stack =
            |capacity| Stack { len: 0.into(), slots: (0..capacity).map(|_| AtomicPtr::default()).collect() };
        Self {
            stacks: capacities.map(stack).map(Into::into).collect(),
            closed: false.into(),
            seized: 0.into(),
        }
    }

    pub fn classes(&self) -> usize {
        self.stacks.len()
    }

    pub fn capacity(&self, class: usize) -> usize {
        self.stacks[class].slots.len()
    }

    pub fn len(&self, class: usize) -> usize {
        // Acquire: pairs with the Release in `push`, so a counted block is no longer in use.
        self.stacks[class].len.load(Ordering::Acquire)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// Takes the slot that was pushed last. The pool must not be closing meanwhile.
    #[inline]
    pub fn pop(&self, class: usize) -> Option<SlotPtr> {
        let stack = &self.stacks[class];
        let top = stack.len.load(Ordering::Relaxed).checked_sub(1)?;
        stack.len.store(top, Ordering::Relaxed);
        NonNull::new(stack.slots[top].load(Ordering::Relaxed)).map(SlotPtr)
    }

    /// Keeps `slot`, unless the stack is full or the pool is closed.
    #[inline]
    pub fn push(&self, class: usize, slot: SlotPtr) -> bool {
        let stack = &self.stacks[class];
        let len = stack.len.load(Ordering::Relaxed);
        let Some(place) = stack.slots.get(len).filter(|_| !self.is_closed()) else { return false };
        place.store(slot.0.as_ptr(), Ordering::Relaxed);
        // Release: pairs with the Acquire in `len`.
        stack.len.store(len + 1, Ordering::Release);
        true
    }

    /// Takes all but `keep` slots, or none if the pool is closed.
    pub fn spill(&self, class: usize, keep: usize) -> Vec<SlotPtr> {
        let _not_closing = self.seized.lock();
        let count = if self.is_closed() { 0 } else { self.len(class).saturating_sub(keep) };
        (0..count).filter_map(|_| self.pop(class)).collect()
    }

    /// Closes the stash, and returns how many slots the caller now answers for.
    pub fn seize(&self) -> usize {
        let mut seized = self.seized.lock();
        self.closed.store(true, Ordering::Relaxed);
        let total = (0..self.classes()).map(|class| self.len(class)).sum();
        total - std::mem::replace(&mut *seized, total)
    }
}
