//! First-in, first-out lists of slot indices, from which any member can leave in constant time.

use std::hash::Hash;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

const NONE: u32 = u32::MAX;

/// The two ends of a list, or the two neighbours of a member.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pair {
    back: u32,
    forth: u32,
}

impl Default for Pair {
    fn default() -> Self {
        Self { back: NONE, forth: NONE }
    }
}

impl Pair {
    /// The first member of a list, or the one after a member.
    #[inline]
    pub fn next(self) -> Option<usize> {
        (self.forth != NONE).then_some(self.forth as usize)
    }
}

/// The neighbours of each index, which is in at most one list.
#[derive(Default)]
pub(crate) struct Links(Vec<Pair>);

impl Links {
    #[inline]
    pub fn push(&mut self, ends: &mut Pair, index: usize) {
        if index >= self.0.len() {
            self.0.resize(index + 1, Pair::default());
        }
        self.0[index] = Pair { back: ends.back, forth: NONE };
        self.neighbour(ends, ends.back).forth = index as u32;
        ends.back = index as u32;
    }

    #[inline(always)]
    pub fn remove(&mut self, ends: &mut Pair, index: usize) {
        let Pair { back, forth } = self.0[index];
        self.neighbour(ends, back).forth = forth;
        self.neighbour(ends, forth).back = back;
    }

    /// Makes room for the indices below `end`, and says whether there was memory for that.
    #[inline]
    pub fn try_reserve(&mut self, end: usize) -> bool {
        end <= self.0.len() || self.0.try_reserve(end - self.0.len()).is_ok()
    }

    #[inline(always)]
    pub fn iter(&self, ends: Pair) -> impl Iterator<Item = usize> {
        let mut next = ends.next();
        std::iter::from_fn(
            #[inline(always)]
            move || next.inspect(|&index| next = self.0[index].next()),
        )
    }

    /// The list is a ring, with its ends standing where no member does.
    #[inline]
    fn neighbour<'a>(&'a mut self, ends: &'a mut Pair, index: u32) -> &'a mut Pair {
        if index == NONE { ends } else { &mut self.0[index as usize] }
    }
}

/// One list for each key.
pub(crate) struct Chains<K> {
    ends: HashMap<K, Pair>,
    links: Links,
}

impl<K> Default for Chains<K> {
    fn default() -> Self {
        Self { ends: HashMap::new(), links: Links::default() }
    }
}

impl<K: Hash + Eq> Chains<K> {
    /// Makes room for so many more `keys`, and for the indices below `end`. Says whether there was memory for that.
    pub fn try_reserve(&mut self, keys: usize, end: usize) -> bool {
        self.ends.try_reserve(keys).is_ok() && self.links.try_reserve(end)
    }

    /// Adds `index` to the list for `key`, and says whether there was memory for that.
    #[must_use]
    pub fn try_push(&mut self, key: K, index: usize) -> bool {
        let has_room = self.try_reserve(1, index + 1);
        if has_room {
            self.push(key, index);
        }
        has_room
    }

    pub fn push(&mut self, key: K, index: usize) {
        self.links.push(self.ends.entry(key).or_default(), index);
    }

    pub fn remove(&mut self, key: K, index: usize) {
        let Entry::Occupied(mut ends) = self.ends.entry(key) else { unreachable!("a member has a list") };
        self.links.remove(ends.get_mut(), index);
        if ends.get().next().is_none() {
            ends.remove();
        }
    }

    pub fn iter(&self, key: K) -> impl Iterator<Item = usize> {
        self.links.iter(self.ends.get(&key).copied().unwrap_or_default())
    }
}

/// A fixed number of lists, of which each key has one. Keys may share theirs.
pub(crate) struct Buckets {
    ends: Vec<Pair>,
    links: Links,
    /// How many lists have members.
    used: usize,
}

impl Buckets {
    /// At least `count` lists, if there is memory for them.
    pub fn new(count: usize) -> Option<Self> {
        let (mut ends, count) = (Vec::new(), count.max(2).next_power_of_two());
        ends.try_reserve_exact(count).ok()?;
        ends.resize(count, Pair::default());
        Some(Self { ends, links: Links::default(), used: 0 })
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// Fibonacci hashing, which gives consecutive keys lists of their own.
    #[inline(always)]
    fn position(&self, key: u64) -> usize {
        ((key ^ key >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> (u64::BITS - self.ends.len().trailing_zeros())) as usize
    }

    /// Adds `index` to the list for `key`, and says whether there was memory for that.
    #[inline(always)]
    #[must_use]
    pub fn try_push(&mut self, key: u64, index: usize) -> bool {
        let (position, has_room) = (self.position(key), self.links.try_reserve(index + 1));
        if has_room {
            self.used += usize::from(self.ends[position].next().is_none());
            self.links.push(&mut self.ends[position], index);
        }
        has_room
    }

    #[inline(always)]
    pub fn remove(&mut self, key: u64, index: usize) {
        let position = self.position(key);
        self.links.remove(&mut self.ends[position], index);
        self.used -= usize::from(self.ends[position].next().is_none());
    }

    #[inline]
    pub fn iter(&self, key: u64) -> impl Iterator<Item = usize> {
        self.links.iter(self.ends[self.position(key)])
    }
}
