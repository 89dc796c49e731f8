//! A queue that is contiguous, so that neither end needs arithmetic to wrap round.
//!
//! It starts again at the front whenever it empties, and moves up only when it runs into the back.

use std::ops::Deref;

pub(super) struct Line<T> {
    /// Those from `head` up to `tail` are in the queue.
    items: Vec<T>,
    head: usize,
    tail: usize,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self { items: Vec::new(), head: 0, tail: 0 }
    }
}

impl<T: Copy> Line<T> {
    /// Adds what `make` gives, if there is room at the back without moving anything. Only then is it called.
    #[inline(always)]
    pub fn push_with(&mut self, make: impl FnOnce() -> Option<T>) -> Option<T> {
        let (tail, room) = (self.tail, self.items.get_mut(self.tail)?);
        let item = make()?;
        (*room, self.tail) = (item, tail + 1);
        Some(item)
    }

    #[inline]
    pub fn push(&mut self, item: T) {
        while self.push_with(|| Some(item)).is_none() {
            self.make_room(item);
        }
    }

    /// Sees to it that the next push allocates nothing, and says whether there was memory for that.
    #[inline(always)]
    pub fn try_reserve(&mut self) -> bool {
        self.tail < self.items.len() || self.try_grow()
    }

    #[cold]
    fn try_grow(&mut self) -> bool {
        self.items.try_reserve(Self::room_for(self.len()).saturating_sub(self.items.len())).is_ok()
    }

    fn room_for(len: usize) -> usize {
        2 * len + 8
    }

    /// Leaves at least half of the room free, so that moving costs a constant for each push.
    #[cold]
    fn make_room(&mut self, filler: T) {
        self.items.copy_within(self.head..self.tail, 0);
        (self.head, self.tail) = (0, self.tail - self.head);
        self.items.resize(self.items.len().max(Self::room_for(self.tail)), filler);
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        if self.is_empty() { None } else { self.items.get(self.head) }
    }

    /// Drops the first `count`.
    #[inline(always)]
    pub fn advance(&mut self, count: usize) {
        self.head += count;
        if self.head == self.tail {
            (self.head, self.tail) = (0, 0);
        }
    }

    /// Takes out the one at `position`, at a cost that grows with that.
    #[inline]
    pub fn remove(&mut self, position: usize) -> T {
        let item = self[position];
        if position > 0 {
            self.items.copy_within(self.head..self.head + position, self.head + 1);
        }
        self.advance(1);
        item
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tail == 0
    }
}

impl<T> Deref for Line<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.items[self.head..self.tail]
    }
}
