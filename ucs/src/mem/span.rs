//! A range of addresses that claims nothing about who owns it.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

/// Where memory lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum MemoryType {
    /// Ordinary memory that the CPU can read.
    #[default]
    Host = 0,
    /// A GPU's memory, which only its copies reach.
    Cuda = 1,
    /// CUDA's managed memory, which moves to whoever touches it. As in UCX, that of stream-ordered pools has this name too.
    CudaManaged = 2,
}

impl MemoryType {
    /// All of them, each at the position of its number in UCX.
    pub const ALL: [Self; 3] = [Self::Host, Self::Cuda, Self::CudaManaged];

    /// Its name in UCX.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
            Self::CudaManaged => "cuda-managed",
        }
    }

    /// The one with this name, in any letter case.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name))
    }
}

/// A start and a length, laid out as C's `struct iovec`. Making one is safe; touching its bytes is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a span is only numbers. Whoever touches the bytes answers for which thread does it.
unsafe impl Send for Span {}
// SAFETY: a shared span gives only its address and its length.
unsafe impl Sync for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Self = Self::new(ptr::null_mut(), 0);

    /// The `len` bytes at `start`, which may be null if `len` is 0.
    #[inline]
    pub const fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// The bytes of `slice`, to be read only.
    #[inline]
    pub const fn of(slice: &[u8]) -> Self {
        Self::new(slice.as_ptr().cast_mut(), slice.len())
    }

    /// The bytes of `slice`, to be read or written.
    #[inline]
    pub const fn of_mut(slice: &mut [u8]) -> Self {
        Self::new(slice.as_mut_ptr(), slice.len())
    }

    /// The first byte.
    #[inline]
    pub const fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// The first byte's address.
    #[inline]
    pub fn address(self) -> usize {
        self.start as usize
    }

    /// The address just past the last byte.
    #[inline]
    pub fn end(self) -> usize {
        self.address().saturating_add(self.len)
    }

    /// The number of bytes.
    #[inline]
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether every byte of `other` is in this span.
    #[inline]
    pub fn contains(self, other: Self) -> bool {
        self.address() <= other.address() && other.end() <= self.end()
    }

    /// The `len` bytes from `offset`, if they are all inside.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset)
            .then(|| Self::new(self.start.wrapping_add(offset), len))
    }

    /// The `len` bytes from `offset`.
    ///
    /// # Panics
    /// If they are not all inside.
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        self.get(offset, len).expect("a range inside the span")
    }

    /// Takes the first `count` bytes off `spans`, and returns how many at the front that leaves empty.
    pub(crate) fn advance_all(spans: &mut [Self], mut count: usize) -> usize {
        let has_rest = |span: &mut Self| {
            let taken = count.min(span.len);
            (*span, count) = (Self::new(span.start.wrapping_add(taken), span.len - taken), count - taken);
            !span.is_empty()
        };
        spans.iter_mut().position(has_rest).unwrap_or(spans.len())
    }

    /// The bytes, to read.
    ///
    /// # Safety
    /// They are readable, and nothing writes them during `'a`.
    #[inline]
    pub unsafe fn as_slice<'a>(self) -> &'a [u8] {
        // SAFETY: the caller keeps the bytes readable and unwritten during `'a`. Only an empty span is null.
        unsafe { std::slice::from_raw_parts(self.non_null(), self.len) }
    }

    /// The bytes, to write.
    ///
    /// # Safety
    /// They are writable, and nothing else touches them during `'a`.
    #[inline]
    pub unsafe fn as_mut_slice<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller keeps the bytes writable and otherwise untouched during `'a`. Only an empty span is null.
        unsafe { std::slice::from_raw_parts_mut(self.non_null(), self.len) }
    }

    #[inline]
    fn non_null(self) -> *mut u8 {
        NonNull::new(self.start).unwrap_or(NonNull::dangling()).as_ptr()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_that_overflows_is_outside() {
        let span = Span::of(&[0; 8]);
        assert_eq!(span.get(8, 0).map(Span::len), Some(0));
        assert_eq!(span.get(4, usize::MAX), None);
        assert_eq!(span.get(9, 0), None);
    }
}
