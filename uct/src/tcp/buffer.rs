//! The bytes that a connection reads into, or writes from.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};

use ucs::mem::Span;
use ucs::sys::memfd::Mapping;

/// The size of a buffer, for either direction.
pub(super) const BUFFER: usize = 128 << 10;

/// Where in a page a buffer starts. The kernel's own copy of a stream tends to start early in one, and on some
/// processors a copy is several times slower if it lands just a few bytes further into its page.
const PLACE: usize = 43 * 64;

/// [`BUFFER`] bytes, which start as zeros.
///
/// They are mapped by themselves, so only the pages that are used take memory, and that goes back with the buffer.
/// The allocator would clear all of them, and keep them.
pub(super) struct Buffer(Mapping);

impl Buffer {
    /// `None` if there is no memory for it.
    pub fn new() -> Option<Self> {
        Mapping::anonymous(PLACE + BUFFER).ok().map(Self)
    }

    #[inline]
    fn span(&self) -> Span {
        Span::new(self.0.span().as_ptr().wrapping_add(PLACE), BUFFER)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the pages are this buffer's alone.
        unsafe { self.span().as_slice() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and it is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.span().as_ptr(), BUFFER) }
    }
}
