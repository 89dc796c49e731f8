//! Elements of one size that never move, for what C code holds by address.
//!
//! The free list is kept outside the elements, so an element comes back exactly as it was put.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::fmt;
use std::ptr::NonNull;

use crate::{Error, Result, Status};

/// The shape of a [`Pool`]'s elements, and how it grows.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PoolParams {
    /// Bytes that follow each `T` at once, and start as zeros. By default none.
    pub trailer: usize,
    /// Each element's alignment, if more than `T`'s. By default a cache line.
    pub align: usize,
    /// Elements added at a time. By default 128.
    pub chunk: usize,
    /// The most elements there can be. By default no limit.
    pub max: usize,
}

impl Default for PoolParams {
    fn default() -> Self {
        Self { trailer: 0, align: 64, chunk: 128, max: usize::MAX }
    }
}

/// Hands out elements, each a `T` and a trailer of bytes, in constant time. The last put is the next got.
///
/// Dropping the pool drops every element, in use or not.
#[doc(alias = "ucs_mpool_t")]
pub struct Pool<T> {
    /// Has room for every element, so that `put` never allocates.
    free: Vec<NonNull<T>>,
    elements: Vec<NonNull<T>>,
    chunks: Vec<(NonNull<u8>, Layout)>,
    element: Layout,
    params: PoolParams,
    init: Box<dyn FnMut(NonNull<u8>) -> T + Send>,
    cleanup: Box<dyn FnMut(NonNull<T>) + Send>,
}

// SAFETY: the pool owns its elements as a `Vec<T>` would, and its hooks are `Send`.
unsafe impl<T: Send> Send for Pool<T> {}

impl<T> Pool<T> {
    /// An empty pool. `init` runs once for each element, when the pool grows: it is given the element's
    /// trailer and returns its `T`. `cleanup` runs once for each, before the pool drops it.
    ///
    /// # Errors
    /// If the alignment is not a power of two, `chunk` is 0, or an element would not fit in memory.
    pub fn new(
        params: PoolParams,
        init: impl FnMut(NonNull<u8>) -> T + Send + 'static,
        cleanup: impl FnMut(NonNull<T>) + Send + 'static,
    ) -> Result<Self> {
        let size = size_of::<T>().saturating_add(params.trailer).max(1);
        let element = Layout::from_size_align(size, params.align)
            .and_then(|layout| layout.align_to(align_of::<T>()))
            .ok()
            .filter(|_| params.chunk > 0)
            .ok_or_else(|| Error::new(Status::InvalidParam, format!("cannot make a pool with {params:?}")))?;
        Ok(Self {
            free: Vec::new(),
            elements: Vec::new(),
            chunks: Vec::new(),
            element: element.pad_to_align(),
            params,
            init: Box::new(init),
            cleanup: Box::new(cleanup),
        })
    }

    /// Takes an element, which stays valid until the pool is dropped.
    ///
    /// # Errors
    /// [`Status::NoResource`] at the pool's limit, and [`Status::NoMemory`] at the system's.
    #[inline]
    pub fn get(&mut self) -> Result<NonNull<T>, Status> {
        let element = self.peek()?;
        self.free.pop();
        Ok(element)
    }

    /// What the next [`get`](Self::get) returns, if nothing is put before it.
    ///
    /// # Errors
    /// As for `get`.
    #[inline]
    pub fn peek(&mut self) -> Result<NonNull<T>, Status> {
        self.peek_spare().map_or_else(|| self.grow(), Ok)
    }

    /// As [`get`](Self::get), unless the pool would have to grow.
    #[inline]
    pub fn get_spare(&mut self) -> Option<NonNull<T>> {
        self.free.pop()
    }

    /// As [`peek`](Self::peek), unless the pool would have to grow.
    #[inline]
    pub fn peek_spare(&self) -> Option<NonNull<T>> {
        self.free.last().copied()
    }

    /// Gives an element back, and leaves its contents alone.
    ///
    /// # Safety
    /// It came from this pool's `get`, has not been put since, and holds a valid `T`.
    #[inline]
    pub unsafe fn put(&mut self, element: NonNull<T>) {
        // SAFETY: the list has room for every element, and this one is not in it.
        unsafe { std::hint::assert_unchecked(self.free.len() < self.free.capacity()) };
        self.free.push(element);
    }

    /// As [`put`](Self::put), but what [`peek`](Self::peek) has returned stays the next.
    ///
    /// # Safety
    /// As for `put`.
    pub unsafe fn put_second(&mut self, element: NonNull<T>) {
        self.free.insert(self.free.len().saturating_sub(1), element);
    }

    /// The address of `element`'s trailer: `size_of::<T>()` bytes on.
    #[inline]
    pub fn trailer(element: NonNull<T>) -> *mut u8 {
        element.as_ptr().wrapping_add(1).cast()
    }

    /// How many elements have been got and not put.
    pub fn in_use(&self) -> usize {
        self.elements.len() - self.free.len()
    }

    #[cold]
    fn grow(&mut self) -> Result<NonNull<T>, Status> {
        let count = self.params.chunk.min(self.params.max - self.elements.len());
        if count == 0 {
            return Err(Status::NoResource);
        }
        let layout = Layout::from_size_align(self.element.size().saturating_mul(count), self.element.align())
            .map_err(|_| Status::NoMemory)?;
        (self.elements.try_reserve(count))
            .and_then(|()| self.free.try_reserve(self.elements.len() + count))
            .and_then(|()| self.chunks.try_reserve(1))
            .map_err(|_| Status::NoMemory)?;
        // SAFETY: neither the count nor an element's size is 0.
        let chunk = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or(Status::NoMemory)?;
        self.chunks.push((chunk, layout));
        for index in (0..count).rev() {
            // SAFETY: the element and its trailer lie in the chunk, aligned for `T`.
            let element = unsafe {
                let element = chunk.add(index * self.element.size()).cast::<T>();
                element.write((self.init)(element.add(1).cast()));
                element
            };
            self.elements.push(element);
            self.free.push(element);
        }
        Ok(chunk.cast())
    }
}

impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        for &element in &self.elements {
            (self.cleanup)(element);
            // SAFETY: `grow` wrote it, and pointers to it are void from here on.
            unsafe { element.drop_in_place() };
        }
        for &(chunk, layout) in &self.chunks {
            // SAFETY: `grow` allocated it with this layout.
            unsafe { alloc::dealloc(chunk.as_ptr(), layout) };
        }
    }
}

impl<T> fmt::Debug for Pool<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("elements", &self.elements.len())
            .field("in_use", &self.in_use())
            .finish()
    }
}
