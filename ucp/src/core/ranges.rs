//! A set of address ranges that is cheap to add to, and is sorted only when it is asked about.
//!
//! It may come to hold more than was added, and never holds less. An insertion takes 50 instructions, and one into a
//! `rangemap` 664.

use std::collections::BTreeMap;
use std::ops::Range;

/// Ranges are sorted in once there are so many, so that repeated ones take no room.
const MOST_UNSORTED: usize = 4096;
/// Past so many separate ranges, all that lies between them counts too.
const MOST_SORTED: usize = 1 << 16;

#[derive(Debug, Default)]
pub(super) struct Ranges {
    /// From the lowest address to the highest. It is empty if the set is.
    hull: Range<u64>,
    unsorted: Vec<Range<u64>>,
    /// Each end under its start. No two touch.
    sorted: BTreeMap<u64, u64>,
}

impl Ranges {
    #[inline]
    pub fn insert(&mut self, range: Range<u64>) {
        self.hull = match &self.hull {
            hull if hull.is_empty() => range.clone(),
            hull => hull.start.min(range.start)..hull.end.max(range.end),
        };
        if self.unsorted.len() == MOST_UNSORTED {
            self.sort();
        }
        self.unsorted.push(range);
    }

    /// Whether it has a byte of `range`.
    #[inline]
    pub fn overlaps(&mut self, range: &Range<u64>) -> bool {
        if range.end <= self.hull.start || self.hull.end <= range.start {
            return false;
        }
        self.sort();
        self.sorted.range(..range.end).next_back().is_some_and(|(_, &end)| range.start < end)
    }

    #[inline]
    pub fn clear(&mut self) {
        self.hull = 0..0;
        self.unsorted.clear();
        if !self.sorted.is_empty() {
            self.sorted.clear();
        }
    }

    #[inline(never)]
    fn sort(&mut self) {
        for Range { mut start, mut end } in self.unsorted.drain(..) {
            while let Some((&from, &to)) =
                self.sorted.range(..=end).next_back().filter(|(_, to)| start <= **to)
            {
                self.sorted.remove(&from);
                (start, end) = (start.min(from), end.max(to));
            }
            self.sorted.insert(start, end);
        }
        if self.sorted.len() > MOST_SORTED {
            self.sorted = [(self.hull.start, self.hull.end)].into();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn it_overlaps_just_what_was_added(steps in prop::collection::vec((0..9, 0u64..200, 1u64..12), 0..80)) {
            let (mut ranges, mut model) = (Ranges::default(), [false; 212]);
            for (action, start, len) in steps {
                let (range, bytes) = (start..start + len, start as usize..(start + len) as usize);
                match action {
                    0 => {
                        ranges.clear();
                        model.fill(false);
                    }
                    1..4 => {
                        ranges.insert(range);
                        model[bytes].fill(true);
                    }
                    _ => prop_assert_eq!(ranges.overlaps(&range), model[bytes].contains(&true)),
                }
            }
        }
    }

    #[test]
    fn past_its_bound_it_takes_no_more_room_and_forgets_nothing() {
        let (mut ranges, starts) = (Ranges::default(), (0..2 * MOST_SORTED as u64).map(|index| 2 * index));
        starts.clone().for_each(|start| ranges.insert(start..start + 1));
        assert!(ranges.sorted.len() <= MOST_SORTED && ranges.unsorted.len() <= MOST_UNSORTED);
        assert!(starts.step_by(97).all(|start| ranges.overlaps(&(start..start + 1))));
    }
}
