//! Buffers that are registered already.
//!
//! A block yields slices, so its region has no remote rights and is never shown to the user.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use ucs::Result;
use ucs::mem::{Access, BlockOptions, ClassState, RegionSource, Span};

use crate::{Context, MapOptions, Region};

struct PrivateRegions(Context);

// SAFETY: allocated memory is zeroed and writable. No key to it is packed, and no handle leaves this crate.
unsafe impl RegionSource for PrivateRegions {
    type Region = Region;

    fn allocate(&self, len: usize) -> Result<(Span, Region)> {
        let options =
            MapOptions::new().access(Access::LOCAL_READ | Access::LOCAL_WRITE).relaxed_ordering(true);
        self.0.allocate(len, options).map(|region| (region.span(), region))
    }
}

/// Hands out registered [`Block`]s to any thread, and grows by regions that it registers once.
/// Clones share one pool. It displays as a table of its state.
///
/// ```
/// # let context = ucp::Context::builder().config(ucp::Config::default().with("TLS", "self")?).build()?;
/// let pool = ucp::BlockPool::new(&context)?;
/// let mut block = pool.allocate(1000)?;
/// block.fill(7);
/// assert_eq!((block.len(), block.capacity()), (1000, 8192));
/// # Ok::<(), ucp::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BlockPool(Arc<ucs::mem::BlockPool<PrivateRegions>>);

impl BlockPool {
    /// An empty pool for the workers of `context`, with its `UCX_BLOCK_POOL_*` settings.
    ///
    /// # Errors
    /// `InvalidParam` if the settings do not fit together; the message says which.
    pub fn new(context: &Context) -> Result<Self> {
        Self::with_options(context, &context.config().blocks)
    }

    /// The same, with settings of its own.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn with_options(context: &Context, options: &BlockOptions) -> Result<Self> {
        Ok(Self(Arc::new(ucs::mem::BlockPool::new(PrivateRegions(context.clone()), options)?)))
    }

    /// A block of `len` bytes, which are as its last user left them.
    ///
    /// # Errors
    /// `ExceedsLimit` above the largest size, and `NoResource` if the pool is exhausted.
    #[inline]
    pub fn allocate(&self, len: usize) -> Result<Block> {
        self.0.allocate(len).map(Block)
    }

    /// Where the blocks of each size are, smallest first.
    pub fn state(&self) -> Vec<ClassState> {
        self.0.state()
    }
}

impl fmt::Display for BlockPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Registered bytes from a [`BlockPool`], owned like a `Box<[u8]>`. Transfers of it look nothing up.
/// Dropping it, on any thread, gives it back.
pub struct Block(ucs::mem::Block<Region>);

impl Block {
    /// The most that it can be [resized](Self::resize) to.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// Changes its length, and none of its bytes.
    ///
    /// # Panics
    /// If `len` is above the [capacity](Self::capacity).
    #[inline]
    pub fn resize(&mut self, len: usize) {
        self.0.resize(len);
    }

    #[inline]
    pub(super) fn region(&self) -> &Region {
        self.0.region()
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl AsRef<[u8]> for Block {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Block {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
