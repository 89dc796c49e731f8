//! The bytes that a connection reads into, or writes from.

use std::ops::{Deref, DerefMut};

use zerocopy::FromZeros;

/// The size of a buffer, for either direction.
pub(super) const BUFFER: usize = 128 << 10;

const PAGE: usize = 4096;
/// Where in a page a buffer starts. The kernel's own copy of a stream tends to start early in one, and on some
/// processors a copy is several times slower if it lands just a few bytes further into its page.
const PLACE: usize = 43 * 64;

/// [`BUFFER`] bytes, which start as zeros.
pub(super) struct Buffer {
    room: Box<[u8]>,
    start: usize,
}

impl Buffer {
    /// `None` if there is no memory for it.
    pub fn new() -> Option<Self> {
        let room = <[u8]>::new_box_zeroed_with_elems(BUFFER + PAGE).ok()?;
        Some(Self { start: PLACE.wrapping_sub(room.as_ptr().addr()) % PAGE, room })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.room[self.start..][..BUFFER]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.room[self.start..][..BUFFER]
    }
}
