//! What all threads of a block pool share: its regions, and the free blocks in buckets.
//!
//! A slot is *out* while a block or a thread's stash has it. The regions, the slots and the store itself
//! live until the pool is closed and no slot is out.

use std::any::Any;
use std::collections::BTreeMap;
use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, RwLock};

use super::stash::Stash;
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
}

// SAFETY: a slot is only read, and both the region and the store are `Send` and `Sync`.
unsafe impl Send for Slot {}
// SAFETY: as above.
unsafe impl Sync for Slot {}

#[derive(Clone, Copy)]
pub(super) struct SlotPtr(pub NonNull<Slot>);

// SAFETY: it stands for a `&Slot`.
unsafe impl Send for SlotPtr {}
// SAFETY: as above.
unsafe impl Sync for SlotPtr {}

impl SlotPtr {
    /// # Safety
    /// The slot is out during `'a`.
    #[inline]
    pub unsafe fn get<'a>(self) -> &'a Slot {
        // SAFETY: slots live while any is out.
        unsafe { self.0.as_ref() }
    }
}

/// A region and the blocks cut from it.
struct Slab {
    bytes: Span,
    class: usize,
    slots: Vec<Slot>,
    region: AnyRegion,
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

    /// Takes out between one and `count` slots: from `bucket`, or else another, or else a new region.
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
            let in_turn = buckets[bucket..].iter().chain(&buckets[..bucket]);
            in_turn.map(|free| take_from(&mut free.lock())).find(|taken| !taken.is_empty())
        };
        let taken = search().map(Ok).unwrap_or_else(|| {
            let mut registered = self.registered.lock();
            // Another thread may have grown the pool while this one waited.
            search().map(Ok).unwrap_or_else(|| {
                let mut fresh = self.grow(class, &mut registered, source)?;
                let taken = take_from(&mut fresh);
                buckets[bucket].lock().append(&mut fresh);
                Ok::<_, Error>(taken)
            })
        })?;
        self.holds.fetch_add(taken.len(), Ordering::Relaxed);
        Ok(taken)
    }

    /// Brings in slots that were out.
    pub fn give(&self, class: usize, bucket: usize, slots: &[SlotPtr]) {
        self.classes[class].buckets[bucket].lock().extend(slots);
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
        let slot = |index| Slot {
            bytes: bytes.slice(index * size, size),
            class,
            region: Arc::as_ptr(&region).cast(),
            store: Arc::as_ptr(self),
        };
        let slots: Vec<_> = (0..count).map(slot).collect();
        let fresh = slots.iter().rev().map(|slot| SlotPtr(slot.into())).collect();
        self.slabs.write().insert(bytes.address(), Slab { bytes: bytes.slice(0, len), class, slots, region });
        *registered += len;
        Ok(fresh)
    }

    #[cold]
    fn too_large(&self, len: usize) -> Error {
        let largest = Size(self.classes[self.classes.len() - 1].size);
        let story = format!("no block holds {len} bytes: the largest in UCX_BLOCK_POOL_SIZES is {largest}");
        Error::new(Status::ExceedsLimit, story)
    }

    fn exhausted(&self, class: usize) -> Error {
        let ClassState { size, in_use, cached, .. } = self.state_of(class);
        let story = format!(
            "the pool has no free block of {}: {in_use} are in use, other threads keep {cached}, and it \
             cannot grow; drop some blocks or raise UCX_BLOCK_POOL_MAX_SIZE from {}",
            Size(size),
            Size(self.max_size),
        );
        Error::new(Status::NoResource, story)
    }
}
