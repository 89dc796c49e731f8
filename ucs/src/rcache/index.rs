//! The cached regions, by address and by last use.
//!
//! Regions with the same rights and mode share a map, in which none overlaps another. Only those in one
//! map are ever merged, so no byte gains a right that nobody asked for on it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rangemap::RangeMap;

use super::Region;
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

/// When a region was used, by [`Index::clock`]. Relaxed: the index's lock orders every access that matters.
#[derive(Debug, Default)]
pub(super) struct Usage {
    /// A hit writes only this, so it needs no exclusive lock.
    last: AtomicU64,
    /// Its time in [`Index::queue`], which is never later.
    queued: AtomicU64,
}

/// A region in a map. It equals only itself, so the map never joins neighbours.
struct Cached<R>(Arc<Region<R>>);

impl<R> Clone for Cached<R> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<R> PartialEq for Cached<R> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

type Map<R> = RangeMap<usize, Cached<R>>;

/// Where a region is: the number of its map, and its start.
type Place = (usize, usize);

/// Regions that have left the index. Dropping one may call the device, so do it with no lock held.
pub(super) type Removed<R> = Vec<Arc<Region<R>>>;

pub(super) struct Index<R, M> {
    maps: Vec<(Kind<M>, Map<R>)>,
    /// Every region under a time when it was used. Eviction brings the times up to date as it meets them.
    queue: BTreeMap<u64, Place>,
    /// Ticks once for each hit and each insertion.
    clock: AtomicU64,
    insertions: u64,
    bytes: usize,
}

impl<R, M> Default for Index<R, M> {
    fn default() -> Self {
        Self { maps: Vec::new(), queue: BTreeMap::new(), clock: 0.into(), insertions: 0, bytes: 0 }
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
        let mut serving = self.maps.iter().filter(|(kind, _)| kind.serves(&wanted));
        let (_, Cached(region)) = serving
            .find_map(|(_, map)| map.get_key_value(&range.start).filter(|(held, _)| range.end <= held.end))?;
        region.usage.last.store(self.clock.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
        Some(Arc::clone(region))
    }

    /// `range`, grown to cover the regions of its kind that it overlaps.
    pub fn merged(&self, range: &Range<usize>, wanted: Kind<M>) -> Range<usize> {
        let map = self.maps.iter().filter(|(kind, _)| *kind == wanted);
        (map.flat_map(|(_, map)| map.overlapping(range)))
            .fold(range.clone(), |all, (one, _)| all.start.min(one.start)..all.end.max(one.end))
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

        let map = self.maps.iter().position(|(other, _)| *other == kind).unwrap_or_else(|| {
            self.maps.push((kind, RangeMap::new()));
            self.maps.len() - 1
        });
        let now = self.clock.fetch_add(1, Ordering::Relaxed);
        self.insertions += 1;
        self.bytes += range.len();
        self.queue.insert(now, (map, range.start));
        region.usage.last.store(now, Ordering::Relaxed);
        region.usage.queued.store(now, Ordering::Relaxed);
        self.maps[map].1.insert(range, Cached(region));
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
            let region = self.at(place);
            let used = region.usage.last.load(Ordering::Relaxed);
            if used != queued {
                region.usage.queued.store(used, Ordering::Relaxed);
                self.queue.remove(&queued);
                self.queue.insert(used, place);
            } else if !only_idle || Arc::strong_count(region) == 1 {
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
        for (number, (kind, map)) in self.maps.iter().enumerate() {
            places.extend(
                map.overlapping(range)
                    .filter(|(old, _)| doomed(kind, old))
                    .map(|(old, _)| (number, old.start)),
            );
        }
        places.into_iter().for_each(|place| self.remove(place, removed));
    }

    fn at(&self, (map, start): Place) -> &Arc<Region<R>> {
        &self.maps[map].1.get(&start).expect("a region is in its place").0
    }

    fn remove(&mut self, place: Place, removed: &mut Removed<R>) {
        let region = Arc::clone(self.at(place));
        self.maps[place.0].1.remove(region.span.address()..region.span.end());
        self.queue.remove(&region.usage.queued.load(Ordering::Relaxed));
        self.bytes -= region.span.len();
        removed.push(region);
    }
}
