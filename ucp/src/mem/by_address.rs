//! Finds a region by an address in it, for transfers that name none.
//!
//! A program may free memory that it has forgotten to unmap, and get other pages at those addresses. So a region of borrowed
//! memory is listed only for as long as a watch shows its pages to be the same.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use parking_lot::RwLock;
use ucs::mem::Span;
use ucs::rcache::Watcher;

use super::Memory;
use super::region::Backing;

/// A region's start, and its id.
type Place = (usize, u64);

/// Regions by the logarithm of their length. Of those in one class that do not overlap, only the last two before an address
/// can reach it.
#[derive(Default)]
struct Classes(BTreeMap<u32, BTreeMap<Place, Arc<Memory>>>);

/// The places in `class` of regions that may overlap `range`.
fn near(class: u32, range: &Range<usize>) -> RangeInclusive<Place> {
    (range.start.saturating_sub(2_usize.saturating_pow(class + 1)), 0)
        ..=(range.end.saturating_sub(1), u64::MAX)
}

impl Classes {
    fn of(&mut self, memory: &Memory) -> &mut BTreeMap<Place, Arc<Memory>> {
        self.0.entry(memory.span.len().ilog2()).or_default()
    }

    fn find(&self, span: Span, serves: impl Fn(&Memory) -> bool) -> Option<Arc<Memory>> {
        let first = span.address()..span.address() + 1;
        let classes = self.0.range(span.len().checked_ilog2()?..);
        let mut regions = classes.flat_map(|(&class, regions)| regions.range(near(class, &first)).rev());
        regions
            .find(|(_, memory)| memory.span.contains(span) && serves(memory))
            .map(|(_, memory)| memory.clone())
    }

    fn remove_overlapping(&mut self, range: &Range<usize>) {
        for (&class, regions) in self.0.iter_mut().filter(|_| !range.is_empty()) {
            regions
                .extract_if(near(class, range), |_, memory| range.start < memory.span.end())
                .for_each(drop);
        }
    }
}

/// The regions that a device has registered.
#[derive(Default)]
pub(crate) struct ByAddress {
    own: RwLock<Classes>,
    /// With the position up to which the watcher's changes have been applied.
    borrowed: RwLock<(Classes, u64)>,
    watcher: Option<Watcher>,
}

impl ByAddress {
    pub fn new(watches: bool) -> Self {
        Self { watcher: watches.then(|| Watcher::new().ok()).flatten(), ..Self::default() }
    }

    /// The watcher, once all changes so far have been applied.
    fn caught_up(&self) -> Option<&Watcher> {
        let watcher = self.watcher.as_ref()?;
        if watcher.settle()? > self.borrowed.read().1 {
            let (regions, applied) = &mut *self.borrowed.write();
            watcher.replay(applied, |range| regions.remove_overlapping(&range));
        }
        Some(watcher)
    }

    /// Lists `memory`, whose region keeps it alive until it is [removed](Self::remove).
    pub(super) fn insert(&self, memory: &Arc<Memory>) {
        let (place, range) = ((memory.span.address(), memory.id), memory.span.address()..memory.span.end());
        if !matches!(memory.backing, Backing::Borrowed) {
            self.own.write().of(memory).insert(place, memory.clone());
        } else if self.caught_up().is_some_and(|watcher| watcher.watch(&range).is_ok()) {
            self.borrowed.write().0.of(memory).insert(place, memory.clone());
        }
    }

    pub(super) fn remove(&self, memory: &Memory) {
        let place = (memory.span.address(), memory.id);
        if matches!(memory.backing, Backing::Borrowed) {
            self.borrowed.write().0.of(memory).remove(&place);
        } else {
            self.own.write().of(memory).remove(&place);
        }
    }

    /// A region that holds `span` on the pages that are there now, and that `serves`.
    pub fn find(&self, span: Span, serves: impl Fn(&Memory) -> bool) -> Option<Arc<Memory>> {
        if let own @ Some(_) = self.own.read().find(span, &serves) {
            return own;
        }
        // Catching up takes a system call. But to fall too far behind loses changes, and so delists every region.
        let is_due = {
            let (regions, applied) = &*self.borrowed.read();
            regions.find(span, &serves).is_some() || self.watcher.as_ref()?.is_far_ahead_of(*applied)
        };
        is_due.then(|| self.caught_up())??;
        self.borrowed.read().0.find(span, &serves)
    }
}
