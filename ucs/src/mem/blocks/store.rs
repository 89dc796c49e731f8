//! What all threads of a block pool share: its regions, and the free blocks in buckets.
//!
//! A slot is *out* while a block or a thread's stash has it. A region and its slots live while any of
//! those is out, and the store itself until the pool is closed and no slot is out.

use std::any::Any;
use std::collections::BTreeMap;
use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, RwLock};

use super::stash::{self, Stash};
use super::{BlockOptions, ClassState};
use crate::config::Size;
use crate::mem::Span;
use crate::{Error, Result, Status};

/// The most blocks of one size in a thread's stash.
const MAX_STASHED: usize = 64;

type AnyRegion = Arc<dyn Any + Send + Sync>;
/// Allocates a region of at least the given length.
pub(super) type Source<'a> = &'a dyn Fn(usize) -> Result<(Span, AnyRegion)>;

/// Describes one block, and never changes.
pub(super) struct Slot {
    pub bytes: Span,
    pub class: usize,
    pub region: *const (),
    pub store: *const Store,
    /// Its slab's `free`.
    free: Arc<AtomicUsize>,
}

// SAFETY: a slot is only read, and both the region and the store are `Send` and `Sync`.
unsafe impl Send for Slot {}
// SAFETY: a slot never changes, and both the region and the store are `Sync`.
unsafe impl Sync for Slot {}

#[derive(Clone, Copy)]
pub(super) struct SlotPtr(pub NonNull<Slot>);

// SAFETY: it stands for a `&Slot`.
unsafe impl Send for SlotPtr {}
// SAFETY: it stands for a `&Slot`, and `Slot` is `Sync`.
unsafe impl Sync for SlotPtr {}

impl SlotPtr {
    /// # Safety
    /// The slot is out during `'a`.
    #[inline]
    pub unsafe fn get<'a>(self) -> &'a Slot {
        // SAFETY: a slot lives while it is out.
        unsafe { self.0.as_ref() }
    }
}

/// A region and the blocks cut from it.
struct Slab {
    bytes: Span,
    class: usize,
    slots: Vec<Slot>,
    /// How many of its slots are in buckets. It changes only under a bucket's lock.
    free: Arc<AtomicUsize>,
    region: AnyRegion,
}

impl Slab {
    fn is_idle(&self) -> bool {
        self.free.load(Ordering::Relaxed) == self.slots.len()
    }
}

/// Calls `count` for each run of `slots` that are of one slab, with that slab's `free` and the run's length.
fn count_runs(slots: &[SlotPtr], count: impl Fn(&AtomicUsize, usize, Ordering) -> usize) {
    // SAFETY: each caller has the slots out.
    let free = |slot: &SlotPtr| unsafe { &*slot.get().free };
    for run in slots.chunk_by(|one, next| std::ptr::eq(free(one), free(next))) {
        count(free(&run[0]), run.len(), Ordering::Relaxed);
    }
}

struct Class {
    size: usize,
    /// How many a thread's stash holds.
    stashed: usize,
    buckets: Box<[CachePadded<Mutex<Vec<SlotPtr>>>]>,
}

pub(super) struct Store {
    classes: Box<[Class]>,
    region_size: usize,
    max_size: usize,
    /// Bytes in all slabs. Whoever grows the pool holds it.
    registered: Mutex<usize>,
    slabs: RwLock<BTreeMap<usize, Slab>>,
    /// The threads' stashes, or `None` once the pool is closed.
    stashes: Mutex<Option<Vec<Arc<Stash>>>>,
    next_bucket: AtomicUsize,
    /// The slots that are out, and one more until the pool is closed.
    holds: CachePadded<AtomicUsize>,
    /// Keeps the store alive for those holds.
    itself: Mutex<Option<Arc<Self>>>,
}

impl Store {
    pub fn new(options: &BlockOptions) -> Arc<Self> {
        let class = |&Size(size)| Class {
            size,
            stashed: (options.thread_cache.0 / size).min(MAX_STASHED),
            buckets: (0..options.buckets).map(|_| CachePadded::default()).collect(),
        };
        let store = Arc::new(Self {
            classes: options.sizes.iter().map(class).collect(),
            region_size: options.region_size.0,
            max_size: options.max_size.0,
            registered: Mutex::new(0),
            slabs: RwLock::default(),
            stashes: Mutex::new(Some(Vec::new())),
            next_bucket: AtomicUsize::new(0),
            holds: AtomicUsize::new(1).into(),
            itself: Mutex::new(None),
        });
        *store.itself.lock() = Some(Arc::clone(&store));
        store
    }

    #[inline]
    pub fn class_for(&self, len: usize) -> Result<usize> {
        self.classes.iter().position(|class| len <= class.size).ok_or_else(|| self.too_large(len))
    }

    /// Takes out between one and `count` slots: from `bucket`, or else another, or else a new region. If the pool cannot
    /// grow, it takes back what threads have stashed, and then the memory of other sizes' idle regions.
    pub fn take(
        self: &Arc<Self>,
        class: usize,
        bucket: usize,
        count: usize,
        source: Source<'_>,
    ) -> Result<Vec<SlotPtr>> {
        let buckets = &self.classes[class].buckets;
        let take_from = |free: &mut Vec<SlotPtr>| free.split_off(free.len().saturating_sub(count));
        let search = || {
            buckets[bucket..].iter().chain(&buckets[..bucket]).find_map(|free| {
                let mut free = free.lock();
                let taken = take_from(&mut free);
                count_runs(&taken, AtomicUsize::fetch_sub);
                (!taken.is_empty()).then_some(taken)
            })
        };
        let grow = |registered: &mut usize| {
            let mut fresh = self.grow(class, registered, source)?;
            let taken = take_from(&mut fresh);
            self.put(class, bucket, &fresh);
            Ok::<_, Error>(taken)
        };
        let taken = search().map(Ok).unwrap_or_else(|| {
            let registered = &mut *self.registered.lock();
            // Another thread may have grown the pool while this one waited.
            search().map(Ok).unwrap_or_else(|| grow(registered)).or_else(|error| {
                let stashes = self.stashes.lock().clone().unwrap_or_default();
                stash::reclaim(&stashes, |class, slots| self.give(class, bucket, slots));
                match search() {
                    Some(taken) => Ok(taken),
                    None if self.release_idle(class, registered) => grow(registered),
                    None => Err(error),
                }
            })
        })?;
        self.holds.fetch_add(taken.len(), Ordering::Relaxed);
        Ok(taken)
    }

    /// Brings in slots that were out.
    pub fn give(&self, class: usize, bucket: usize, slots: &[SlotPtr]) {
        self.put(class, bucket, slots);
        self.release(slots.len());
    }

    /// Drops `count` holds. The caller has an `Arc` of its own, since they may be the last.
    pub fn release(&self, count: usize) {
        // AcqRel: the last release pairs with all others, so every use of a block is over.
        if count > 0 && self.holds.fetch_sub(count, Ordering::AcqRel) == count {
            let slabs = mem::take(&mut *self.slabs.write());
            drop((slabs, self.itself.lock().take()));
        }
    }

    /// A stash for one more thread, and that thread's bucket, unless the pool is closed.
    pub fn join(&self) -> Option<(Arc<Stash>, usize)> {
        let mut stashes = self.stashes.lock();
        let stashes = stashes.as_mut()?;
        let stash = Arc::new(Stash::new(self.classes.iter().map(|class| class.stashed)));
        stashes.retain(|stash| Arc::strong_count(stash) > 1);
        stashes.push(Arc::clone(&stash));
        Some((stash, self.next_bucket.fetch_add(1, Ordering::Relaxed) % self.classes[0].buckets.len()))
    }

    /// Ends allocation, and writes off what threads have stashed, so that idle ones keep no region alive.
    pub fn close(&self) {
        let stashes = self.stashes.lock().take().unwrap_or_default();
        self.release(1 + stashes.iter().map(|stash| stash.seize()).sum::<usize>());
    }

    pub fn region_of(&self, span: Span) -> Option<(AnyRegion, usize)> {
        let slabs = self.slabs.read();
        let (start, slab) = slabs.range(..=span.address()).next_back()?;
        slab.bytes.contains(span).then(|| (Arc::clone(&slab.region), span.address() - start))
    }

    /// How much is registered, and how much may be.
    pub fn usage(&self) -> (Size, Size) {
        (Size(*self.registered.lock()), Size(self.max_size))
    }

    pub fn state(&self) -> Vec<ClassState> {
        (0..self.classes.len()).map(|class| self.state_of(class)).collect()
    }

    fn state_of(&self, class: usize) -> ClassState {
        let Class { size, buckets, .. } = &self.classes[class];
        let (regions, blocks) = (self.slabs.read().values().filter(|slab| slab.class == class))
            .fold((0, 0), |(regions, blocks), slab| (regions + 1, blocks + slab.slots.len()));
        let cached = self.stashes.lock().iter().flatten().map(|stash| stash.len(class)).sum();
        let free = buckets.iter().map(|free| free.lock().len()).sum();
        ClassState { size: *size, regions, in_use: blocks.saturating_sub(cached + free), cached, free }
    }

    fn put(&self, class: usize, bucket: usize, slots: &[SlotPtr]) {
        let mut free = self.classes[class].buckets[bucket].lock();
        count_runs(slots, AtomicUsize::fetch_add);
        free.extend(slots);
    }

    /// Releases every region that has no block out, so that `wanted` can have its memory. Says whether there was one.
    fn release_idle(&self, wanted: usize, registered: &mut usize) -> bool {
        let before = *registered;
        for class in (0..self.classes.len()).filter(|&class| class != wanted) {
            let mut slabs = self.slabs.write();
            let mut buckets = Vec::from_iter(self.classes[class].buckets.iter().map(|free| free.lock()));
            let idle = Vec::from_iter(slabs.extract_if(.., |_, slab| slab.class == class && slab.is_idle()));
            // A count of zero marks their slots, since any other slot in a bucket counts at least itself.
            idle.iter().for_each(|(_, slab)| slab.free.store(0, Ordering::Relaxed));
            if !idle.is_empty() {
                // SAFETY: a slot in a bucket is of a slab in `slabs` or in `idle`.
                let is_kept = |slot: &SlotPtr| unsafe { slot.get() }.free.load(Ordering::Relaxed) > 0;
                buckets.iter_mut().for_each(|free| free.retain(is_kept));
            }
            drop(buckets);
            drop(slabs);
            *registered -= idle.iter().map(|(_, slab)| slab.bytes.len()).sum::<usize>();
        }
        *registered < before
    }

    fn grow(
        self: &Arc<Self>,
        class: usize,
        registered: &mut usize,
        source: Source<'_>,
    ) -> Result<Vec<SlotPtr>> {
        let size = self.classes[class].size;
        let count = self.region_size.min(self.max_size - *registered) / size;
        if count == 0 {
            return Err(self.exhausted(class));
        }
        let len = count * size;
        let (bytes, region) = source(len)
            .map_err(|error| error.context(format!("cannot add {} to the block pool", Size(len))))?;
        let free = Arc::default();
        let slot = |index| Slot {
            bytes: bytes.slice(index * size, size),
            class,
            region: Arc::as_ptr(&region).cast(),
            store: Arc::as_ptr(self),
            free: Arc::clone(&free),
        };
        let slots: Vec<_> = (0..count).map(slot).collect();
        let fresh = slots.iter().rev().map(|slot| SlotPtr(slot.into())).collect();
        self.slabs
            .write()
            .insert(bytes.address(), Slab { bytes: bytes.slice(0, len), class, slots, free, region });
        *registered += len;
        Ok(fresh)
    }

    #[cold]
    fn too_large(&self, len: usize) -> Error {
        let largest = Size(self.classes[self.classes.len() - 1].size);
        let message = format!("no block holds {len} bytes: the largest in UCX_BLOCK_POOL_SIZES is {largest}");
        Error::new(Status::ExceedsLimit, message)
    }

    fn exhausted(&self, class: usize) -> Error {
        let ClassState { size, in_use, .. } = self.state_of(class);
        let message = format!(
            "the pool has no free block of {}: {in_use} are in use, and so is each region of another size; \
             drop some blocks or raise UCX_BLOCK_POOL_MAX_SIZE from {}",
            Size(size),
            Size(self.max_size),
        );
        Error::new(Status::NoResource, message)
    }
}
