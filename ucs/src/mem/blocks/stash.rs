//! The free blocks that one thread keeps for itself.
//!
//! That thread changes the stacks with plain loads and stores. Others count them, and an exhausted pool may
//! [`reclaim`] them. When the pool closes it seizes what it counts; from then on the thread answers only for pushes
//! that came later. This is no `lock_api` lock, since it takes no atomic instruction and a reclaimer pays for one
//! `membarrier` across all the stashes.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering, compiler_fence};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use rustix::thread::{MembarrierCommand, membarrier};

use super::store::{Slot, SlotPtr};

struct Stack {
    len: AtomicUsize,
    slots: Box<[AtomicPtr<Slot>]>,
    /// Whether its thread is changing it.
    in_use: AtomicBool,
    /// Whether its thread has to leave it to [`reclaim`].
    frozen: AtomicBool,
}

impl Stack {
    /// Runs `change` on the stack's own thread, unless the stack is frozen.
    #[inline]
    fn unless_frozen<T>(&self, change: impl FnOnce() -> Option<T>) -> Option<T> {
        self.in_use.store(true, Ordering::Relaxed);
        // The barrier in `reclaim` makes this a full fence: either it sees `in_use`, or this sees `frozen`.
        compiler_fence(Ordering::SeqCst);
        // Acquire: pairs with the Release that ends `reclaim`.
        let changed = if self.frozen.load(Ordering::Acquire) { None } else { change() };
        // Release: pairs with the Acquire in `reclaim`.
        self.in_use.store(false, Ordering::Release);
        changed
    }

    #[inline]
    fn pop(&self) -> Option<SlotPtr> {
        let top = self.len.load(Ordering::Relaxed).checked_sub(1)?;
        self.len.store(top, Ordering::Relaxed);
        NonNull::new(self.slots[top].load(Ordering::Relaxed)).map(SlotPtr)
    }
}

pub(super) struct Stash {
    stacks: Box<[CachePadded<Stack>]>,
    closed: AtomicBool,
    /// How many slots the pool seized. It is held while slots leave in bulk, so that none is counted twice.
    seized: Mutex<usize>,
}

impl Stash {
    pub fn new(capacities: impl Iterator<Item = usize>) -> Self {
        let stack = |capacity| Stack {
            len: 0.into(),
            slots: (0..capacity).map(|_| AtomicPtr::default()).collect(),
            in_use: false.into(),
            frozen: false.into(),
        };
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
        stack.unless_frozen(|| stack.pop())
    }

    /// Keeps `slot`, unless the stack is full or frozen, or the pool is closed.
    #[inline]
    pub fn push(&self, class: usize, slot: SlotPtr) -> bool {
        let stack = &self.stacks[class];
        let pushed = stack.unless_frozen(|| {
            let len = stack.len.load(Ordering::Relaxed);
            let place = stack.slots.get(len).filter(|_| !self.is_closed())?;
            place.store(slot.0.as_ptr(), Ordering::Relaxed);
            // Release: pairs with the Acquire in `len`.
            stack.len.store(len + 1, Ordering::Release);
            Some(())
        });
        pushed.is_some()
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

/// Empties `stashes` from any thread, and passes each class and its slots to `give`. It takes none where the kernel
/// refuses `membarrier`. The pool is not closing, and only one thread at a time does this.
pub(super) fn reclaim(stashes: &[Arc<Stash>], give: impl Fn(usize, &[SlotPtr])) {
    let holds_some = |stash: &&Arc<Stash>| (0..stash.classes()).any(|class| stash.len(class) > 0);
    // With its lock held, a stash's thread cannot end and leave frozen slots behind.
    let locked = Vec::from_iter(stashes.iter().filter(holds_some).map(|stash| (stash, stash.seized.lock())));
    if locked.is_empty() || membarrier(MembarrierCommand::RegisterPrivateExpedited).is_err() {
        return;
    }
    let stacks = || locked.iter().flat_map(|(stash, _)| stash.stacks.iter().enumerate());
    stacks().for_each(|(_, stack)| stack.frozen.store(true, Ordering::SeqCst));
    let is_ordered = membarrier(MembarrierCommand::PrivateExpedited).is_ok();
    for (class, stack) in stacks() {
        if is_ordered {
            // Acquire: pairs with the Release in `unless_frozen`.
            while stack.in_use.load(Ordering::Acquire) {
                std::thread::yield_now();
            }
            give(class, &Vec::from_iter(std::iter::from_fn(|| stack.pop())));
        }
        // Release: pairs with the Acquire in `unless_frozen`.
        stack.frozen.store(false, Ordering::Release);
    }
}
