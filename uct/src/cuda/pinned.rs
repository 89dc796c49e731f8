//! Fragments of host memory that a GPU copies from and to by itself.
//!
//! The pages are ours, and only registered with the driver, so they outlive a context that the application destroys.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::Result;
use ucs::mem::Span;
use ucs::sys::memfd::Mapping;

use super::abi::{CU_MEMHOSTREGISTER_PORTABLE, Driver};
use super::gpu::Gpu;
use crate::device::{FRAGMENT, Fragment};

/// Short messages get short fragments, so that many can be under way.
const LENGTHS: [usize; 2] = [16 << 10, FRAGMENT];
/// The pool grows by so much at a time, up to so many times.
const SLAB: usize = 2 << 20;
const MOST_SLABS: usize = 64;

#[derive(Default)]
pub(super) struct Pool {
    slabs: Vec<Mapping>,
    /// For each of `LENGTHS`.
    free: [Vec<Span>; LENGTHS.len()],
}

impl Pool {
    fn grow(&mut self, gpu: &Gpu, class: usize) -> Result<()> {
        let (slab, _current) = (Mapping::anonymous(SLAB)?, gpu.enter()?);
        let (span, len) = (slab.span(), LENGTHS[class]);
        // SAFETY: the pool keeps the pages until they are no longer registered.
        unsafe { gpu.driver.cuMemHostRegister_v2(span.as_ptr().cast(), SLAB, CU_MEMHOSTREGISTER_PORTABLE) }?;
        self.free[class].extend((0..SLAB).step_by(len).rev().map(|offset| span.slice(offset, len)));
        self.slabs.push(slab);
        Ok(())
    }

    /// # Safety
    /// Its context is current, and no fragment is in use.
    pub unsafe fn unregister(&mut self, driver: &'static Driver) {
        for slab in &self.slabs {
            // SAFETY: each was registered in that context.
            _ = unsafe { driver.cuMemHostUnregister(slab.span().as_ptr().cast()) };
        }
    }
}

pub(super) struct Pinned {
    gpu: Arc<Gpu>,
    class: usize,
    span: Span,
}

impl Pinned {
    /// `None` if the pool has reached its limit, or the driver pins no more.
    pub fn take(gpu: &Arc<Gpu>, len: usize) -> Option<Self> {
        let (class, mut pool) = (LENGTHS.iter().position(|&room| room >= len)?, gpu.pinned.lock());
        if pool.free[class].is_empty()
            && pool.slabs.len() < MOST_SLABS
            && let Err(error) = pool.grow(gpu, class)
        {
            ucs::debug!("staging through memory that is not pinned: {error}");
        }
        pool.free[class].pop().map(|span| Self { gpu: gpu.clone(), class, span })
    }
}

impl Fragment for Pinned {
    fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.gpu.pinned.lock().free[self.class].push(self.span);
    }
}
