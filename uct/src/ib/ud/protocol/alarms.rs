//! The time at which each connection is next due, earliest first.
//!
//! It is a binary heap that knows where each entry is, so that setting an alarm never allocates.

use ucs::slots::SlotId;

use super::Time;

#[derive(Default)]
pub(super) struct Alarms {
    heap: Vec<(Time, SlotId)>,
    /// For each slot that has an alarm, its position in the heap.
    positions: Vec<u32>,
}

impl Alarms {
    /// Gives `id` an alarm that is not set. False if there is no memory for it.
    pub fn add(&mut self, id: SlotId) -> bool {
        let missing = (id.index() + 1).saturating_sub(self.positions.len());
        if self.heap.try_reserve(1).is_err() || self.positions.try_reserve(missing).is_err() {
            return false;
        }
        self.positions.resize(self.positions.len() + missing, 0);
        self.positions[id.index()] = self.heap.len() as u32;
        self.heap.push((Time::MAX, id));
        true
    }

    /// Forgets `id`, which was added.
    pub fn remove(&mut self, id: SlotId) {
        let at = self.positions[id.index()] as usize;
        self.heap.swap_remove(at);
        if let Some(&moved) = self.heap.get(at) {
            self.sift(at, moved);
        }
    }

    /// Sets the alarm of `id`, which was added. `Time::MAX` is never.
    pub fn set(&mut self, id: SlotId, time: Time) {
        self.sift(self.positions[id.index()] as usize, (time, id));
    }

    /// The earliest alarm that is set.
    #[inline]
    pub fn first(&self) -> Option<(Time, SlotId)> {
        self.heap.first().copied().filter(|&(time, _)| time != Time::MAX)
    }

    /// Stores `entry` at position `at`, or as far above or below that as the order needs.
    fn sift(&mut self, mut at: usize, entry: (Time, SlotId)) {
        loop {
            let parent = at.checked_sub(1).map(|before| before / 2).filter(|&up| self.heap[up].0 > entry.0);
            let children = 2 * at + 1..self.heap.len().min(2 * at + 3);
            let child =
                || children.min_by_key(|&down| self.heap[down].0).filter(|&down| self.heap[down].0 < entry.0);
            let Some(next) = parent.or_else(child) else { return self.put(at, entry) };
            self.put(at, self.heap[next]);
            at = next;
        }
    }

    fn put(&mut self, at: usize, entry: (Time, SlotId)) {
        self.heap[at] = entry;
        self.positions[entry.1.index()] = at as u32;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn the_first_alarm_is_the_earliest_whatever_is_set_and_removed() {
        let (mut alarms, mut model, mut random) =
            (Alarms::default(), BTreeMap::new(), fastrand::Rng::with_seed(1));
        for _ in 0..5000 {
            let id = SlotId::from_bits(random.u64(..40));
            if model.contains_key(&id) && random.bool() {
                model.remove(&id);
                alarms.remove(id);
            } else {
                let time = random.u64(..100);
                assert!(model.insert(id, time).is_some() || alarms.add(id));
                alarms.set(id, time);
            }
            assert_eq!(alarms.first().map(|(time, _)| time), model.values().min().copied());
            assert!(alarms.first().is_none_or(|(time, id)| model[&id] == time));
        }
    }
}
