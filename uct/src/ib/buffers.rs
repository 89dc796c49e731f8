//! The transports' own registered memory: slabs of equal buffers, and a pool that grows by slabs.
//!
//! Only the local device can reach it. Drop the queue pairs that use a slab before the slab.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use ucs::mem::Span;
use ucs::{Error, Result, Status};

use super::memlock;
use super::verbs::abi::IBV_ACCESS_LOCAL_WRITE;
use super::verbs::{Device, Mr, Sge};

const CACHE_LINE: usize = 64;

/// One buffer of a slab. Whoever holds it keeps track of whether the device is using it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub span: Span,
    pub key: u32,
}

impl Buffer {
    /// Its first `len` bytes, for a work request.
    #[inline]
    pub fn sge(self, len: usize) -> Sge {
        Sge::new(self.span.slice(0, len), self.key)
    }
}

struct Mapping(Span);

impl Drop for Mapping {
    fn drop(&mut self) {
        ucs::rcache::memory_unmapped(self.0.address(), self.0.len());
        // SAFETY: it is a whole mapping of our own, and its buffers are not used after their slab.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

/// Equal buffers under one registration, each starting on a cache line. They start out as zeros.
pub(crate) struct Slab {
    mr: Mr,
    mapping: Mapping,
    buffer_len: usize,
}

impl Slab {
    pub fn new(device: &Arc<Device>, buffer_len: usize, count: usize) -> Result<Self> {
        let len = buffer_len.next_multiple_of(CACHE_LINE) * count;
        let doing = || format!("cannot register {len} bytes of buffers with {}", device.name);
        // SAFETY: a new mapping, wherever the kernel likes.
        let start = unsafe {
            mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
        };
        let mapping = Mapping(Span::new(start.map_err(|cause| Error::os(doing(), cause))?.cast(), len));
        // SAFETY: the memory is ours, and outlives the registration.
        let register = || unsafe { Mr::new(device, mapping.0, IBV_ACCESS_LOCAL_WRITE) };
        let mr = memlock::persist(len, || register().map_err(|cause| Error::os(doing(), cause)))?;
        Ok(Self { mr, mapping, buffer_len })
    }

    /// # Panics
    /// If there are no more than `index` buffers.
    #[inline]
    pub fn buffer(&self, index: usize) -> Buffer {
        let offset = index * self.buffer_len.next_multiple_of(CACHE_LINE);
        Buffer { span: self.mapping.0.slice(offset, self.buffer_len), key: self.mr.local_key }
    }
}

/// Buffers to take and give back. The one given back last is taken first, being warm in the cache.
pub(crate) struct BufferPool {
    free: Vec<Buffer>,
    slabs: Vec<Slab>,
    buffer_len: usize,
    max_slabs: usize,
    device: Arc<Device>,
}

impl BufferPool {
    /// Buffers in each slab.
    pub const GROWTH: usize = 32;

    /// A pool with one slab, which grows to about `max` buffers.
    pub fn new(device: &Arc<Device>, buffer_len: usize, max: usize) -> Result<Self> {
        let max_slabs = max.div_ceil(Self::GROWTH);
        let mut pool =
            Self { free: Vec::new(), slabs: Vec::new(), buffer_len, max_slabs, device: device.clone() };
        pool.grow().map(|()| pool)
    }

    /// `None` if all are taken and the pool cannot grow. Once it has failed to, it stays at its size.
    #[inline]
    pub fn take(&mut self) -> Option<Buffer> {
        if self.free.is_empty() && self.slabs.len() < self.max_slabs && self.grow().is_err() {
            self.max_slabs = self.slabs.len();
        }
        self.free.pop()
    }

    #[inline]
    pub fn give(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    /// How many are out.
    #[inline]
    pub fn taken(&self) -> usize {
        self.slabs.len() * Self::GROWTH - self.free.len()
    }

    /// The most that can be out.
    #[inline]
    pub fn limit(&self) -> usize {
        self.max_slabs * Self::GROWTH
    }

    /// False if [`take`](Self::take) would certainly give nothing.
    #[inline]
    pub fn can_take(&self) -> bool {
        !self.free.is_empty() || self.slabs.len() < self.max_slabs
    }

    #[cold]
    fn grow(&mut self) -> Result<()> {
        self.slabs.try_reserve(1).map_err(|_| Status::NoMemory)?;
        self.free.try_reserve((self.slabs.len() + 1) * Self::GROWTH).map_err(|_| Status::NoMemory)?;
        let slab = Slab::new(&self.device, self.buffer_len, Self::GROWTH)?;
        self.free.extend((0..Self::GROWTH).rev().map(|index| slab.buffer(index)));
        self.slabs.push(slab);
        Ok(())
    }
}
