//! One block, owned like a `Box<[u8]>`.
//!
//! While it lives, nobody else has its bytes, and its region stays registered.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::local;
use super::store::{Slot, SlotPtr};

/// Registered bytes from a [`BlockPool`](super::BlockPool), which dropping gives back. It may outlive the
/// pool and be dropped on any thread. The bytes never move.
pub struct Block<R> {
    slot: SlotPtr,
    len: usize,
    region: PhantomData<Arc<R>>,
}

impl<R> Block<R> {
    /// # Safety
    /// The caller has taken `slot` from its store, it holds `len` bytes, and its region is an `R`.
    #[inline]
    pub(super) unsafe fn new(slot: SlotPtr, len: usize) -> Self {
        Self { slot, len, region: PhantomData }
    }

    /// The size of its class, which is the most that it can be [resized](Self::resize) to.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.slot().bytes.len()
    }

    /// Changes its length, and none of its bytes.
    ///
    /// # Panics
    /// If `len` is above the [capacity](Self::capacity).
    #[inline]
    pub fn resize(&mut self, len: usize) {
        assert!(len <= self.capacity(), "a block of {} bytes cannot hold {len}", self.capacity());
        self.len = len;
    }

    /// The region that it was cut from, with no lookup.
    #[inline]
    pub fn region(&self) -> &R {
        // SAFETY: the region is an `R`, and lives while any of its slots is out.
        unsafe { &*self.slot().region.cast() }
    }

    #[inline]
    fn slot(&self) -> &Slot {
        // SAFETY: this block has the slot out.
        unsafe { self.slot.get() }
    }
}

impl<R> Deref for Block<R> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the source vouches for the bytes, and they are this block's alone.
        unsafe { self.slot().bytes.slice(0, self.len).as_slice() }
    }
}

impl<R> DerefMut for Block<R> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the source vouches for the bytes, they are this block's alone, and the block is borrowed mutably.
        unsafe { self.slot().bytes.slice(0, self.len).as_mut_slice() }
    }
}

impl<R> AsRef<[u8]> for Block<R> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<R> AsMut<[u8]> for Block<R> {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl<R> Drop for Block<R> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this block has the slot out, and is finished with it.
        unsafe { local::give(self.slot) };
    }
}

impl<R> fmt::Debug for Block<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("address", &self.as_ptr()).field("len", &self.len).finish()
    }
}
