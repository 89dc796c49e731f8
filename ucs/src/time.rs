//! A timer queue and an exponential back-off. Neither reads a clock: the time is an argument.
//!
//! The queue is a binary heap that knows where each timer is, so a timer is moved or cancelled without a search
//! and without allocating. `BinaryHeap` can do neither, and `BTreeSet` cannot reserve memory ahead.

use std::time::{Duration, Instant};

use crate::slots::{SlotId, Slots};

/// Names one timer in a [`Timers`]. It goes stale when the timer is taken or cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimerId(SlotId);

impl TimerId {
    /// Names no timer.
    pub const NONE: Self = Self(SlotId::from_bits(0));
}

#[derive(Debug)]
struct Timer<V, T> {
    at: T,
    id: SlotId,
    value: V,
}

/// Values that each fall due at a time of type `T`, earliest first.
#[derive(Debug)]
pub struct Timers<V, T = Instant> {
    heap: Vec<Timer<V, T>>,
    /// Where in the heap each timer is.
    positions: Slots<u32>,
}

impl<V, T> Default for Timers<V, T> {
    fn default() -> Self {
        Self { heap: Vec::new(), positions: Slots::default() }
    }
}

impl<V, T: Copy + Ord> Timers<V, T> {
    /// Makes room for `additional` more timers, and says whether there was memory for that.
    pub fn try_reserve(&mut self, additional: usize) -> bool {
        self.heap.try_reserve(additional).is_ok() && self.positions.try_reserve(additional)
    }

    /// Adds a timer, beside any others with an equal value.
    pub fn set(&mut self, at: T, value: V) -> TimerId {
        let id = self.positions.insert(0);
        self.heap.push(Timer { at, id, value });
        self.sift(self.heap.len() - 1);
        TimerId(id)
    }

    /// Moves a timer to another time, unless `id` is stale.
    pub fn reset(&mut self, id: TimerId, at: T) {
        if let Some(&position) = self.positions.get(id.0) {
            self.heap[position as usize].at = at;
            self.sift(position as usize);
        }
    }

    /// Removes a timer, unless `id` is stale.
    pub fn cancel(&mut self, id: TimerId) -> Option<V> {
        let position = self.positions.remove(id.0)? as usize;
        let timer = self.heap.swap_remove(position);
        if position < self.heap.len() {
            self.sift(position);
        }
        Some(timer.value)
    }

    /// Whether no timer is set.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.heap.is_empty()
    }

    /// The time of the earliest timer.
    #[inline]
    pub fn deadline(&self) -> Option<T> {
        self.heap.first().map(|timer| timer.at)
    }

    /// The time and the value of the earliest timer, if it is due. It stays set.
    #[inline]
    pub fn peek_due(&self, now: T) -> Option<(T, &V)> {
        self.heap.first().filter(|timer| timer.at <= now).map(|timer| (timer.at, &timer.value))
    }

    /// Removes the earliest timer, if it is due.
    pub fn take_due(&mut self, now: T) -> Option<V> {
        self.peek_due(now)?;
        self.cancel(TimerId(self.heap[0].id))
    }

    /// Moves the timer at `position` up or down until the heap is in order.
    fn sift(&mut self, mut position: usize) {
        let at = self.heap[position].at;
        loop {
            let time = |other: &usize| self.heap[*other].at;
            let parent = position.checked_sub(1).map(|before| before / 2).filter(|up| time(up) > at);
            let children = 2 * position + 1..self.heap.len().min(2 * position + 3);
            let next = parent.or_else(|| children.min_by_key(time).filter(|down| time(down) < at));
            self.heap.swap(position, next.unwrap_or(position));
            self.positions[self.heap[position].id] = position as u32;
            let Some(next) = next else { return };
            position = next;
        }
    }
}

/// Pauses that double, up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    next: Duration,
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// Starts at `first`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first, first, longest }
    }

    /// Starts with no pause at all, and goes on from `first`.
    pub const fn immediate(first: Duration, longest: Duration) -> Self {
        Self { next: Duration::ZERO, first, longest }
    }

    /// The pause before the next try.
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.next;
        self.next = pause.saturating_mul(2).max(self.first).min(self.longest);
        pause
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_earliest_timer_comes_first_whatever_is_set_moved_and_cancelled(
            steps in prop::collection::vec((0..5_u8, 0..100_u32, any::<prop::sample::Index>()), 0..300),
        ) {
            let mut timers = Timers::default();
            // Each timer's value is its index here. One that is gone has no time.
            let mut model: Vec<(TimerId, Option<u32>)> = vec![(TimerId::NONE, None)];
            for (step, time, pick) in steps {
                let earliest = model.iter().filter_map(|&(_, at)| at).min();
                prop_assert_eq!(timers.deadline(), earliest);
                let index = pick.index(model.len());
                match step {
                    0 | 1 => model.push((timers.set(time, model.len()), Some(time))),
                    2 => {
                        timers.reset(model[index].0, time);
                        model[index].1 = model[index].1.and(Some(time));
                    }
                    3 => prop_assert_eq!(timers.cancel(model[index].0), model[index].1.take().and(Some(index))),
                    _ => {
                        let taken = timers.take_due(time).map(|index| model[index].1.take());
                        prop_assert_eq!(taken, earliest.filter(|&at| at <= time).map(Some));
                    }
                }
            }
        }
    }

    #[test]
    fn pauses_double_up_to_the_longest() {
        let pauses = |mut backoff: Backoff| [(); 5].map(|()| backoff.next_pause().as_secs());
        let (first, longest) = (Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!(pauses(Backoff::new(first, longest)), [1, 2, 4, 5, 5]);
        assert_eq!(pauses(Backoff::immediate(first, longest)), [0, 1, 2, 4, 5]);
    }
}
