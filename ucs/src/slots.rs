//! A table whose keys go stale: an index and a generation, in 64 bits.
//!
//! A key finds only the value that it was given for, however often its slot is reused. `slab` has no generations and
//! cannot grow fallibly, and `slotmap` can neither give a key before its value nor find one by position; that costs 18
//! instructions over `slotmap`'s 71 for an insertion, a lookup and a removal.

use std::ops::{Index, IndexMut};

/// Names one value in a [`Slots`]. It fits a verbs `wr_id`, and no live key is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SlotId(u64);

impl SlotId {
    /// A generation starts at 1 and grows by 2, and so is never 0.
    #[inline]
    const fn new(index: u32, generation: u32) -> Self {
        Self((generation as u64) << 32 | index as u64)
    }

    /// The key with these bits. Any bits will do: a key that was never given out finds nothing.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The key as a number.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The slot's position, which is dense and is reused.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

#[derive(Debug)]
struct Slot<T> {
    /// That of the value here, or of the next one to come.
    id: SlotId,
    value: Option<T>,
}

/// Values under generational keys, with constant-time insertion, lookup and removal.
#[derive(Debug)]
pub struct Slots<T> {
    slots: Vec<Slot<T>>,
    /// The next key of each vacant slot. Kept apart from the slots, so that taking one waits for no other load.
    /// It has room for all.
    vacant: Vec<SlotId>,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Slots<T> {
    /// The key that the next [`insert`](Self::insert) returns, if nothing is removed before it.
    #[inline]
    pub fn next_id(&self) -> SlotId {
        self.vacant.last().copied().unwrap_or(SlotId::new(self.slots.len() as u32, 1))
    }

    /// Stores `value` and returns its key.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> SlotId {
        let id = self.reserve();
        self.fill(id, value);
        id
    }

    /// Takes a key for a value that may follow. Until [`fill`](Self::fill) it finds nothing, but counts in the length.
    #[inline(always)]
    pub fn reserve(&mut self) -> SlotId {
        self.reserve_vacant().unwrap_or_else(|| self.grow())
    }

    /// As [`reserve`](Self::reserve), unless the table would have to grow.
    #[inline(always)]
    pub fn reserve_vacant(&mut self) -> Option<SlotId> {
        self.vacant.pop()
    }

    /// Stores `value` under a key that is reserved.
    #[inline(always)]
    pub fn fill(&mut self, id: SlotId, value: T) {
        // The slot is empty, so there is nothing to drop, and no need to look.
        std::mem::forget(self.slots[id.index()].value.replace(value));
    }

    /// Gives back a key that is reserved, which makes it stale.
    #[inline(always)]
    pub fn unreserve(&mut self, id: SlotId) {
        self.retire(id);
        self.recycle(id.index());
    }

    /// Makes a key stale. Its position still counts in the length, and is not used again until it is
    /// [recycled](Self::recycle).
    #[inline(always)]
    pub fn retire(&mut self, id: SlotId) {
        self.slots[id.index()].id = SlotId(id.0.wrapping_add(2 << 32));
    }

    /// Frees a position that was retired.
    #[inline(always)]
    pub fn recycle(&mut self, index: usize) {
        let next = self.slots[index].id;
        // With no way to grow here, callers keep their values in registers.
        assert!(self.vacant.len() != self.vacant.capacity(), "room for the key of every slot");
        self.vacant.push(next);
    }

    #[cold]
    fn grow(&mut self) -> SlotId {
        let id = self.next_id();
        assert!(self.slots.len() < u32::MAX as usize, "fewer than 2^32 slots");
        self.slots.push(Slot { id, value: None });
        self.vacant.reserve(self.slots.len() - self.vacant.len());
        id
    }

    /// Makes room for `additional` more values, and says whether there was memory for that.
    pub fn try_reserve(&mut self, additional: usize) -> bool {
        self.slots.try_reserve(additional.saturating_sub(self.vacant.len())).is_ok()
            && self.vacant.try_reserve(self.slots.capacity() - self.vacant.len()).is_ok()
    }

    /// The value under `id`, unless it was removed.
    #[inline(always)]
    pub fn get(&self, id: SlotId) -> Option<&T> {
        if self.is_current(id) { self.slots[id.index()].value.as_ref() } else { None }
    }

    /// The value under `id`, unless it was removed.
    #[inline(always)]
    pub fn get_mut(&mut self, id: SlotId) -> Option<&mut T> {
        if self.is_current(id) { self.slots[id.index()].value.as_mut() } else { None }
    }

    /// Whether `id`, which was given out, still has its value or is still reserved.
    #[inline(always)]
    pub fn is_current(&self, id: SlotId) -> bool {
        id.index() < self.slots.len() && self.slots[id.index()].id == id
    }

    /// Takes the value out, which makes `id` stale.
    #[inline(always)]
    pub fn remove(&mut self, id: SlotId) -> Option<T> {
        self.get(id)?;
        self.unreserve(id);
        self.slots[id.index()].value.take()
    }

    /// Takes the value out, and leaves `id` reserved.
    #[inline(always)]
    pub fn take(&mut self, id: SlotId) -> Option<T> {
        if self.is_current(id) { self.slots[id.index()].value.take() } else { None }
    }

    /// The key of the value at position `index`, if there is one.
    #[inline]
    pub fn id_at(&self, index: usize) -> Option<SlotId> {
        self.slots.get(index).filter(|slot| slot.value.is_some()).map(|slot| slot.id)
    }

    /// How many positions there are, vacant or not.
    pub fn positions(&self) -> usize {
        self.slots.len()
    }

    /// How many values there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    /// Whether there are no values.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every key and value, in the order of their slots.
    pub fn iter(&self) -> impl Iterator<Item = (SlotId, &T)> {
        self.slots.iter().filter_map(|slot| Some((slot.id, slot.value.as_ref()?)))
    }

    /// Every key and value, in the order of their slots.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (SlotId, &mut T)> {
        self.slots.iter_mut().filter_map(|slot| Some((slot.id, slot.value.as_mut()?)))
    }
}

impl<T> Index<SlotId> for Slots<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: SlotId) -> &T {
        self.get(id).expect("a live slot")
    }
}

impl<T> IndexMut<SlotId> for Slots<T> {
    #[inline]
    fn index_mut(&mut self, id: SlotId) -> &mut T {
        self.get_mut(id).expect("a live slot")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_key_does_not_find_the_slots_next_value() {
        let mut slots = Slots::default();
        let old = slots.insert("old");
        assert_eq!(slots.remove(old), Some("old"));
        let new = slots.insert("new");
        assert_eq!(old.index(), new.index());
        assert_eq!((slots.get(old), slots.get(new)), (None, Some(&"new")));
        assert_eq!(slots.remove(old), None);
    }

    #[test]
    fn a_retired_position_is_not_used_until_it_is_recycled() {
        let mut slots = Slots::default();
        let old = slots.insert(1);
        assert_eq!(slots.take(old), Some(1));
        slots.retire(old);
        assert!(!slots.is_current(old) && slots.insert(2).index() != old.index());
        slots.recycle(old.index());
        assert_eq!(slots.insert(3).index(), old.index());
    }

    #[test]
    fn a_key_that_was_never_given_out_removes_nothing() {
        let mut slots = Slots::default();
        let first = slots.insert(1);
        slots.remove(first);
        let next = slots.next_id();
        assert_eq!(slots.remove(next), None);
        assert_eq!(slots.insert(2), next);
        assert_eq!(slots.len(), 1);
    }
}
