//! Loads, stores and atomic operations on a checked range of a region: this process's own, or a peer's that is mapped here.
//!
//! Other processes may write those bytes at any time, so they are only ever copied, and never lent as a slice.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use ucs::mem::{Access, Reuse, Span, copy};
use ucs::{Error, Result, Status};

use super::{AnyAtomic, AtomicOp, Cursor, Word};
use crate::mem::{Memory, Region, RemoteKey};

/// Bytes that stay mapped for `'a`, and the right over them that has been checked.
#[derive(Clone, Copy)]
pub(crate) struct Window<'a> {
    span: Span,
    right: Access,
    memory: PhantomData<&'a ()>,
}

impl<'a> Window<'a> {
    /// The `len` bytes at `offset` of a region of this process's. `Unsupported` if the CPU cannot touch them.
    #[inline]
    pub fn local(memory: &'a Memory, offset: u64, len: usize, right: Access) -> Result<Self, Status> {
        let span = memory.range(offset, len as u64, right)?;
        if memory.is_host_accessible {
            Ok(Self { span, right, memory: PhantomData })
        } else {
            Err(Status::Unsupported)
        }
    }

    /// All of such a region, of which its user touches only pages that are committed.
    pub(super) fn whole(memory: &'a Memory, right: Access) -> Result<Self, Status> {
        Self::local(memory, 0, 0, Access::empty())?;
        let window = Self { span: memory.span, right, memory: PhantomData };
        memory.access.contains(right).then_some(window).ok_or(Status::InvalidAddress)
    }

    /// The same of a peer's region, if that is mapped here and its owner has not unmapped it.
    #[inline(always)]
    pub fn remote(key: &'a RemoteKey, offset: u64, len: usize, right: Access) -> Result<Self, Status> {
        let packed = &key.0.packed;
        let view =
            key.0.view.as_ref().filter(|view| packed.access.contains(right) && view.holds(packed.region));
        let span = view.ok_or(Status::InvalidAddress)?.data().get(offset as usize, len);
        Ok(Self { span: span.ok_or(Status::OutOfRange)?, right, memory: PhantomData })
    }

    pub fn address(self) -> u64 {
        self.span.address() as u64
    }

    /// Where its first `len` bytes are, for an access that needs one of `rights`.
    #[inline(always)]
    pub(super) fn start(self, len: usize, rights: Access) -> *mut u8 {
        assert!(len <= self.span.len() && self.right.intersects(rights), "an access within its window");
        self.span.as_ptr()
    }

    /// Copies `bytes` to its front.
    #[inline]
    pub fn write(self, bytes: &[u8]) {
        // SAFETY: `start` gives so many bytes that are mapped and writable, and no slice is part of a region.
        unsafe { copy(bytes.as_ptr(), self.start(bytes.len(), Access::WRITING), bytes.len()) };
    }

    /// The same, in the way that `reuse` finds best.
    #[inline]
    pub fn write_noting(self, bytes: &[u8], reuse: &mut Reuse) {
        let room = Span::new(self.start(bytes.len(), Access::WRITING), bytes.len());
        // SAFETY: `start` gives so many bytes that are mapped and writable, and no slice is part of a region.
        unsafe { Cursor::over(room) }.write_noting(bytes, reuse).expect("contiguous data takes any bytes");
    }

    /// Copies in the rest of `data`, if that is contiguous, and otherwise gives `None`.
    #[inline(always)]
    pub fn put(self, data: &Cursor) -> Option<()> {
        let data = data.rest()?;
        // SAFETY: `start` gives so many bytes that are mapped and writable. The data is valid while its cursor is used,
        // and lies in another mapping.
        unsafe { copy(data.as_ptr(), self.start(data.len(), Access::WRITING), data.len()) };
        Some(())
    }

    /// Fills the rest of `room`, if that is contiguous, and otherwise gives `None`.
    #[inline(always)]
    pub fn get(self, room: &Cursor) -> Option<()> {
        let room = room.rest()?;
        // SAFETY: `start` gives so many bytes that are mapped and readable. The room is valid while its cursor is used,
        // and lies in another mapping.
        unsafe { copy(self.start(room.len(), Access::REMOTE_READ), room.as_ptr(), room.len()) };
        Some(())
    }

    /// Runs `atomic` on its first word, and returns the value before. `InvalidParam` if that is not aligned.
    #[inline(always)]
    pub fn atomic(self, atomic: AnyAtomic) -> Result<u64, Status> {
        if !self.span.address().is_multiple_of(atomic.width()) {
            return Err(Status::InvalidParam);
        }
        // SAFETY: `start` gives a word that is mapped and writable, and it is aligned.
        Ok(unsafe { atomic.run(self.start(atomic.width(), Access::WRITING)) })
    }
}

impl Region {
    /// Copies the bytes at `offset` into `out`. Each byte that a peer or another thread writes meanwhile may be
    /// old or new.
    ///
    /// # Errors
    /// `OutOfRange`, or `InvalidAddress` without [`Access::LOCAL_READ`].
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        if self.memory().device.is_some() {
            return self
                .copy_on_device((offset, out.len()), Access::LOCAL_READ, |data| data.read(out).map(drop));
        }
        let span = self.window(offset, out.len(), Access::LOCAL_READ)?.span;
        // SAFETY: the window is mapped, readable and as long as `out`, and no slice is part of a region.
        unsafe { copy(span.as_ptr(), out.as_mut_ptr(), out.len()) };
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Errors
    /// `OutOfRange`, or `InvalidAddress` without [`Access::LOCAL_WRITE`].
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        if self.memory().device.is_some() {
            return self.copy_on_device((offset, bytes.len()), Access::LOCAL_WRITE, |data| data.write(bytes));
        }
        self.window(offset, bytes.len(), Access::LOCAL_WRITE).map(|window| window.write(bytes))
    }

    #[cold]
    fn copy_on_device(
        &self,
        (offset, len): (usize, usize),
        right: Access,
        copy: impl FnOnce(&mut Cursor) -> Result<(), Status>,
    ) -> Result<()> {
        let span = self.memory().range(offset as u64, len as u64, right);
        // SAFETY: the region is borrowed until the copy has ended.
        span.and_then(|span| copy(&mut unsafe { Cursor::over(span) }.in_memory(self.memory())))
            .map_err(|status| self.refusal(status, offset, len, right))
    }

    /// Reads the aligned word at `offset` whole. What its writer put before a fence is then visible too.
    ///
    /// # Errors
    /// As for [`read`](Self::read), `InvalidParam` if it is not aligned, and `Unsupported` in a GPU's memory.
    #[inline]
    pub fn load(&self, offset: usize) -> Result<u64> {
        let word =
            self.window(offset, size_of::<u64>(), Access::LOCAL_READ)?.span.as_ptr().cast::<AtomicU64>();
        if !word.is_aligned() {
            return Err(misaligned(offset, size_of::<u64>()));
        }
        // SAFETY: the word is mapped and aligned, and a relaxed load is allowed on read-only pages.
        let value = unsafe { &*word }.load(Ordering::Relaxed);
        // Acquire: pairs with the Release before each put to a mapped region.
        fence(Ordering::Acquire);
        Ok(value)
    }

    /// Runs `op` on the aligned word at `offset`, atomically with peers' operations, and returns the old value.
    ///
    /// # Errors
    /// As for [`write`](Self::write); `InvalidParam` if it is not aligned; `Unsupported` in a GPU's memory,
    /// and where a device runs the region's atomics, since a CPU's would not be atomic with those: use an endpoint to this worker instead.
    pub fn atomic<W: Word>(&self, offset: usize, op: AtomicOp<W>) -> Result<W> {
        if self.memory().device_atomics.get().is_some() {
            return Err(Error::new(
                Status::Unsupported,
                "a device runs this region's atomics; go through an endpoint",
            ));
        }
        let old = self.window(offset, size_of::<W>(), Access::LOCAL_WRITE)?.atomic(AnyAtomic::new(op));
        old.map(W::from_low_bits).map_err(|_| misaligned(offset, size_of::<W>()))
    }

    #[inline]
    pub(super) fn window(&self, offset: usize, len: usize, right: Access) -> Result<Window<'_>> {
        Window::local(self.memory(), offset as u64, len, right)
            .map_err(|status| self.refusal(status, offset, len, right))
    }

    #[cold]
    fn refusal(&self, status: Status, offset: usize, len: usize, right: Access) -> Error {
        let why = if status == Status::Unsupported { ": only copies reach a GPU's memory" } else { "" };
        Error::new(
            status,
            format!("cannot use {len} bytes at offset {offset} with {right:?} in {self:?}{why}"),
        )
    }
}

#[cold]
fn misaligned(offset: usize, width: usize) -> Error {
    Error::new(Status::InvalidParam, format!("offset {offset} is not aligned to {width} bytes"))
}
