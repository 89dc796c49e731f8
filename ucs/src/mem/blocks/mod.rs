//! A pool of buffers that are registered already, in a few sizes.
//!
//! It grows by regions, each registered once and cut into blocks of one size. A region is released when
//! none of its blocks is in use, and either the pool is gone or another size needs the memory.
#![allow(unsafe_code)]

mod block;
mod local;
mod stash;
mod store;

use std::fmt;
use std::sync::Arc;

pub use block::Block;
use store::Store;

use super::Span;
use crate::config::{Size, Value};
use crate::{Error, Result, Status};

crate::options! {
    /// The sizes and limits of a pool of registered blocks.
    pub struct BlockOptions {
        /// The sizes of the blocks, smallest first. Each is a multiple of 64 bytes.
        pub sizes: Vec<Size> = ("BLOCK_POOL_SIZES", "8k,64k,2m"),
        /// How much memory the pool registers at a time.
        pub region_size: Size = ("BLOCK_POOL_REGION_SIZE", "4m"),
        /// The most memory that the pool registers in all.
        pub max_size: Size = ("BLOCK_POOL_MAX_SIZE", "4g"),
        /// How many free lists each size has, so that threads seldom share one.
        pub buckets: u16 = ("BLOCK_POOL_BUCKETS", "4"),
        /// How many bytes of each size a thread keeps for itself, up to 64 blocks. 0 keeps none.
        pub thread_cache: Size = ("BLOCK_POOL_THREAD_CACHE", "4m"),
    }
}

impl BlockOptions {
    /// Checks that the options fit together.
    ///
    /// # Errors
    /// Which does not, and why.
    pub fn check(&self) -> Result<()> {
        let Self { sizes, region_size, max_size, buckets, .. } = self;
        let list = sizes.print();
        let largest = sizes.last().copied().unwrap_or_default();
        let why = if sizes.is_empty() {
            "SIZES is empty: give at least one size".into()
        } else if sizes.iter().any(|size| size.0 == 0 || !size.0.is_multiple_of(64)) {
            format!("SIZES is {list}: each size must be a multiple of 64, and not 0")
        } else if !sizes.is_sorted_by(|smaller, larger| smaller < larger) {
            format!("SIZES is {list}: each size must be larger than the one before")
        } else if *region_size < largest || *region_size == Size::INF {
            format!("REGION_SIZE is {region_size}: it must be finite and hold the largest block, {largest}")
        } else if max_size < region_size {
            format!("MAX_SIZE is {max_size}: it must hold a region, {region_size}")
        } else if *buckets == 0 {
            "BUCKETS is 0: there must be at least one".into()
        } else {
            return Ok(());
        };
        Err(Error::new(Status::InvalidParam, format!("UCX_BLOCK_POOL_{why}")))
    }
}

/// Where a [`BlockPool`] gets registered memory.
///
/// # Safety
/// The span that `allocate` returns is initialised and writable, and stays so while its region lives.
/// Nothing touches it but through the blocks; in particular no peer may write it.
pub unsafe trait RegionSource {
    /// Owns the memory, and knows its keys.
    type Region: Send + Sync + 'static;

    /// Allocates and registers at least `len` bytes. Blocks are aligned as the span is, up to 64 bytes.
    ///
    /// # Errors
    /// If the memory cannot be had or registered.
    fn allocate(&self, len: usize) -> Result<(Span, Self::Region)>;
}

/// Hands out [`Block`]s to any thread. A thread reuses what it has freed without a lock or an atomic
/// read-modify-write. It displays as a table of its state.
pub struct BlockPool<S: RegionSource> {
    store: Arc<Store>,
    source: S,
}

impl<S: RegionSource> BlockPool<S> {
    /// An empty pool.
    ///
    /// # Errors
    /// If the options do not [fit together](BlockOptions::check).
    pub fn new(source: S, options: &BlockOptions) -> Result<Self> {
        options.check()?;
        Ok(Self { store: Store::new(options), source })
    }

    /// A block of `len` bytes, from the smallest size that holds them. They are as its last user left them.
    ///
    /// # Errors
    /// [`Status::ExceedsLimit`] if `len` is above the largest size, [`Status::NoResource`] if the pool is
    /// exhausted, or the source's error.
    #[inline]
    pub fn allocate(&self, len: usize) -> Result<Block<S::Region>> {
        let class = self.store.class_for(len)?;
        let slot = local::take(&self.store, class, &|len| {
            self.source.allocate(len).map(|(span, region)| (span, Arc::new(region) as _))
        })?;
        // SAFETY: the slot is ours now, it holds `len` bytes, and its region came from our source.
        Ok(unsafe { Block::new(slot, len) })
    }

    /// The region that holds all of `span`, and the span's offset in it.
    ///
    /// # Errors
    /// [`Status::InvalidAddress`] if those are not this pool's bytes.
    pub fn region_of(&self, span: Span) -> Result<(Arc<S::Region>, usize)> {
        let found = self.store.region_of(span);
        found.and_then(|(region, offset)| Some((region.downcast().ok()?, offset))).ok_or_else(|| {
            let message =
                format!("the {} bytes at {:p} are not from this block pool", span.len(), span.as_ptr());
            Error::new(Status::InvalidAddress, message)
        })
    }

    /// The state of each size, smallest first. It is exact while no other thread uses the pool.
    pub fn state(&self) -> Vec<ClassState> {
        self.store.state()
    }
}

impl<S: RegionSource> Drop for BlockPool<S> {
    fn drop(&mut self) {
        self.store.close();
    }
}

impl<S: RegionSource> fmt::Display for BlockPool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "    size  regions   in use   cached     free")?;
        for ClassState { size, regions, in_use, cached, free } in self.state() {
            writeln!(f, "{:>8} {regions:>8} {in_use:>8} {cached:>8} {free:>8}", Size(size))?;
        }
        let (registered, limit) = self.store.usage();
        write!(f, "registered {registered} of at most {limit}")
    }
}

impl<S: RegionSource> fmt::Debug for BlockPool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BlockPool").field(&self.state()).finish()
    }
}

/// Where the blocks of one size are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClassState {
    /// The size of each block.
    pub size: usize,
    /// How many regions were cut into blocks of this size.
    pub regions: usize,
    /// Blocks that the program holds.
    pub in_use: usize,
    /// Blocks that threads keep for themselves.
    pub cached: usize,
    /// Blocks that any thread can have.
    pub free: usize,
}
