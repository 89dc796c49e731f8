//! Finds the calling thread's stash for a pool, and moves blocks between it and the store.
//!
//! A stash takes half its capacity when empty, gives back half when full, and all when its thread ends.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use super::stash::Stash;
use super::store::{SlotPtr, Source, Store};
use crate::Result;

/// One thread's part in one pool.
struct Local {
    store: Arc<Store>,
    stash: Arc<Stash>,
    bucket: usize,
}

thread_local! {
    static ALL: RefCell<Vec<Rc<Local>>> = const { RefCell::new(Vec::new()) };
    /// The store that this thread used last, and its stash. Both live as long as their `Local`.
    static LAST: Cell<(*const Store, *const Stash)> = const { Cell::new((ptr::null(), ptr::null())) };
}

/// Takes out one slot.
#[inline]
pub(super) fn take(store: &Arc<Store>, class: usize, source: Source<'_>) -> Result<SlotPtr> {
    match with_last(Arc::as_ptr(store), |stash| stash.pop(class)) {
        Some(Some(slot)) => Ok(slot),
        _ => take_slowly(store, class, source),
    }
}

/// Gives back one slot.
///
/// # Safety
/// The caller has it out, and does not use it again.
#[inline]
pub(super) unsafe fn give(slot: SlotPtr) {
    // SAFETY: the slot is out until it is pushed.
    let (store, class) = unsafe { (slot.get().store, slot.get().class) };
    if with_last(store, |stash| stash.push(class, slot)) != Some(true) {
        // SAFETY: the slot is still out, so its store lives, and the pointer came from an `Arc`.
        let store = unsafe {
            Arc::increment_strong_count(store);
            Arc::from_raw(store)
        };
        give_slowly(&store, class, slot);
    }
}

#[inline]
fn with_last<T>(store: *const Store, action: impl FnOnce(&Stash) -> T) -> Option<T> {
    let (last, stash) = LAST.get();
    // SAFETY: a `Local` clears `LAST` before its stash goes, and no action drops one.
    (last == store).then(|| action(unsafe { &*stash }))
}

#[cold]
fn take_slowly(store: &Arc<Store>, class: usize, source: Source<'_>) -> Result<SlotPtr> {
    let Some(local) = find(store) else { return Ok(store.take(class, 0, 1, source)?[0]) };
    if let Some(slot) = local.stash.pop(class) {
        return Ok(slot);
    }
    let mut taken = store.take(class, local.bucket, (local.stash.capacity(class) / 2).max(1), source)?;
    let slot = taken.pop().expect("the store gives at least one slot");
    for spare in taken {
        local.give(class, spare);
    }
    Ok(slot)
}

#[cold]
fn give_slowly(store: &Arc<Store>, class: usize, slot: SlotPtr) {
    match find(store) {
        Some(local) => local.give(class, slot),
        None => store.give(class, 0, &[slot]),
    }
}

/// This thread's part in `store`, unless the pool is closed or the thread is ending.
fn find(store: &Arc<Store>) -> Option<Rc<Local>> {
    // Dropped after the borrow, because a region's destructor may use another pool.
    let mut closed = Vec::new();
    let found = ALL.try_with(|all| {
        let mut all = all.borrow_mut();
        closed.extend(all.extract_if(.., |local| local.stash.is_closed()));
        all.iter().find(|local| Arc::ptr_eq(&local.store, store)).cloned().or_else(|| {
            let (stash, bucket) = store.join()?;
            all.push(Rc::new(Local { store: Arc::clone(store), stash, bucket }));
            all.last().cloned()
        })
    });
    let local = found.ok().flatten()?;
    LAST.set((Arc::as_ptr(&local.store), Arc::as_ptr(&local.stash)));
    Some(local)
}

impl Local {
    fn give(&self, class: usize, slot: SlotPtr) {
        if !self.stash.push(class, slot) {
            let mut spilt = self.stash.spill(class, self.stash.capacity(class) / 2);
            if !self.stash.push(class, slot) {
                spilt.push(slot);
            }
            self.store.give(class, self.bucket, &spilt);
        }
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        LAST.set((ptr::null(), ptr::null()));
        for class in 0..self.stash.classes() {
            self.store.give(class, self.bucket, &self.stash.spill(class, 0));
        }
        // Whatever was pushed while the pool was closing.
        self.store.release(self.stash.seize());
    }
}
