//! The cached regions, by address and by last use.
//!
//! Regions with the same rights and mode share a shelf, where none overlaps another. Only those on one
//! shelf are ever merged, so no byte gains a right that nobody asked for on it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Region;
use super::ranges::Ranges;
use crate::mem::Access;

/// What is asked of a registration, besides its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Kind<M> {
    pub access: Access,
    pub mode: M,
}

impl<M: Eq> Kind<M> {
    #[inline]
    fn serves(&self, wanted: &Self) -> bool {
        self.access.contains(wanted.access) && self.mode == wanted.mode
    }
}

struct Cached<R> {
    region: Arc<Region<R>>,
    /// When it was last used. A hit writes only this, so it needs no exclusive lock.
    used: AtomicU64,
    /// Its time in [`Index::queue`], which is never later.
    queued: u64,
}

/// Where a region is: its shelf and its start.
type Place = (usize, usize);

/// Regions that have left the index. Dropping one may call the device, so do it with no lock held.
pub(super) type Removed<R> = Vec<Arc<Region<R>>>;

pub(super) struct Index<R, M> {
    shelves: Vec<(Kind<M>, Ranges<Cached<R>>)>,
    /// Every region under a time when it was used. Eviction brings the times up to date as it meets them.
    queue: BTreeMap<u64, Place>,
    /// Ticks once for each hit and each insertion.
    clock: AtomicU64,
    insertions: u64,
    bytes: usize,
}

impl<R, M> Default for Index<R, M> {
    fn default() -> Self {
        Self { shelves: Vec::new(), queue: BTreeMap::new(), clock: 0.into(), insertions: 0, bytes: 0 }
    }
}

impl<R, M: Copy + Eq> Index<R, M> {
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn hits(&self) -> u64 {
        self.clock.load(Ordering::Relaxed) - self.insertions
    }

    /// A region that holds `range` and serves `wanted`. It counts as used.
    #[inline]
    pub fn find(&self, range: &Range<usize>, wanted: Kind<M>) -> Option<Arc<Region<R>>> {
        let mut serving = self.shelves.iter().filter(|(kind, _)| kind.serves(&wanted));
        let cached = serving.find_map(|(_, shelf)| shelf.holding(range))?;
        cached.used.store(self.clock.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
        Some(Arc::clone(&cached.region))
    }

    /// `range`, grown to cover the regions of its kind that it overlaps.
    pub fn merged(&self, range: &Range<usize>, wanted: Kind<M>) -> Range<usize> {
        let shelf = self.shelves.iter().filter(|(kind, _)| *kind == wanted);
        (shelf.flat_map(|(_, shelf)| shelf.overlapping(range)))
            .fold(range.clone(), |all, one| all.start.min(one.start)..all.end.max(one.end))
    }

    /// Adds `region`, in place of those that it makes needless and those of its kind that it overlaps.
    /// Returns how many it made needless.
    pub fn insert(&mut self, region: Arc<Region<R>>, kind: Kind<M>, removed: &mut Removed<R>) -> u64 {
        let range = region.span.address()..region.span.end();
        let mut absorbed = 0;
        self.remove_if(&range, removed, |other, old| {
            let needless = kind.serves(other) && range.start <= old.start && old.end <= range.end;
            absorbed += u64::from(needless);
            needless || *other == kind
        });

        let shelf = self.shelves.iter().position(|(other, _)| *other == kind).unwrap_or_else(|| {
            self.shelves.push((kind, Ranges::default()));
            self.shelves.len() - 1
        });
        let now = self.clock.fetch_add(1, Ordering::Relaxed);
        self.insertions += 1;
        self.bytes += range.len();
        self.queue.insert(now, (shelf, range.start));
        self.shelves[shelf].1.insert(range, Cached { region, used: now.into(), queued: now });
        absorbed
    }

    /// Removes the regions that overlap `range`.
    pub fn invalidate(&mut self, range: &Range<usize>, removed: &mut Removed<R>) {
        self.remove_if(range, removed, |_, _| true);
    }

    /// Removes regions, least recently used first, until at most `count` and `bytes` are left. With
    /// `only_idle`, it passes over those that someone holds.
    pub fn evict(&mut self, count: usize, bytes: usize, only_idle: bool, removed: &mut Removed<R>) {
        let mut from = 0;
        while (self.len() > count || self.bytes > bytes)
            && let Some((&queued, &place)) = self.queue.range(from..).next()
        {
            from = queued + 1;
            let cached = self.shelves[place.0].1.get_mut(place.1).expect("a queued region is on its shelf");
            let used = *cached.used.get_mut();
            if used != queued {
                cached.queued = used;
                self.queue.remove(&queued);
                self.queue.insert(used, place);
            } else if !only_idle || Arc::strong_count(&cached.region) == 1 {
                self.remove(place, removed);
            }
        }
    }

    fn remove_if(
        &mut self,
        range: &Range<usize>,
        removed: &mut Removed<R>,
        mut doomed: impl FnMut(&Kind<M>, &Range<usize>) -> bool,
    ) {
        let mut places = Vec::new();
        for (number, (kind, shelf)) in self.shelves.iter().enumerate() {
            places.extend(
                shelf.overlapping(range).filter(|old| doomed(kind, old)).map(|old| (number, old.start)),
            );
        }
        places.into_iter().for_each(|place| self.remove(place, removed));
    }

    fn remove(&mut self, (shelf, start): Place, removed: &mut Removed<R>) {
        let cached = self.shelves[shelf].1.remove(start).expect("a region is in its place");
        self.queue.remove(&cached.queued);
        self.bytes -= cached.region.span.len();
        removed.push(cached.region);
    }
}
