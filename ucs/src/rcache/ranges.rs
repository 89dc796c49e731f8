//! Values under address ranges that do not overlap, found by any address inside in O(log n).

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Debug)]
pub(super) struct Ranges<T> {
    /// Each range's end and value, under its start.
    tree: BTreeMap<usize, (usize, T)>,
}

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self { tree: BTreeMap::new() }
    }
}

impl<T> Ranges<T> {
    pub fn len(&self) -> usize {
        self.tree.len()
    }

    /// The value whose range holds all of `range`.
    #[inline]
    pub fn holding(&self, range: &Range<usize>) -> Option<&T> {
        let (_, (end, value)) = self.tree.range(..=range.start).next_back()?;
        (range.end <= *end).then_some(value)
    }

    /// The ranges that share an address with `range`, last first.
    pub fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let before_end = self.tree.range(..range.end).rev();
        before_end.map(|(&start, &(end, _))| start..end).take_while(|found| found.end > range.start)
    }

    /// Adds a range that overlaps no other.
    pub fn insert(&mut self, range: Range<usize>, value: T) {
        debug_assert!(!range.is_empty() && self.overlapping(&range).next().is_none());
        self.tree.insert(range.start, (range.end, value));
    }

    pub fn get_mut(&mut self, start: usize) -> Option<&mut T> {
        self.tree.get_mut(&start).map(|(_, value)| value)
    }

    pub fn remove(&mut self, start: usize) -> Option<T> {
        self.tree.remove(&start).map(|(_, value)| value)
    }
}

impl Ranges<()> {
    /// Takes `hole` out, and keeps what lies on either side of it.
    pub fn punch(&mut self, hole: &Range<usize>) {
        for hit in self.overlapping(hole).collect::<Vec<_>>() {
            self.remove(hit.start);
            for rest in [hit.start..hole.start, hole.end..hit.end] {
                if !rest.is_empty() {
                    self.insert(rest, ());
                }
            }
        }
    }
}
