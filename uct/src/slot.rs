//! Room for one message in a transport's own memory.
//!
//! The receiver sees nothing of it before the commit, and nothing at all if the slot is dropped instead.
#![allow(unsafe_code)]

use ucs::mem::{Copier, Span, copy};

use crate::Post;

/// What [`Ep::reserve`](crate::Ep::reserve) gives. Fill it and commit it soon: it may hold a lock.
pub trait Slot: Sized {
    /// As many bytes as were reserved. They may hold an earlier message.
    fn bytes(&mut self) -> &mut [u8];

    /// What fills this slot faster than a plain copy does, if anything.
    #[inline]
    fn copier(&self) -> Option<Copier> {
        None
    }

    /// How many bytes at the front are best written after the others, because the receiver is polling their cache line.
    #[inline]
    fn polled_len(&self) -> usize {
        usize::MAX
    }

    /// Fills the slot with `head_len` bytes that `write_head` makes, followed by `body`, in the order and with the
    /// copier that suit the transport.
    ///
    /// # Safety
    /// `body` is readable and lies outside the slot. The head and the body together are exactly as long as the slot.
    #[inline(always)]
    unsafe fn write(&mut self, head_len: usize, write_head: impl FnOnce(&mut [u8]), body: Span) {
        let (copier, polled_len, bytes) = (self.copier(), self.polled_len(), self.bytes());
        let (is_split, out) = (bytes.len() > polled_len, bytes.as_mut_ptr());
        let last = if is_split { polled_len.saturating_sub(head_len) } else { body.len() };
        // SAFETY: the head and the body fill the slot exactly, and `last` is within the body, so each range below is
        // within the slot or the readable body. Those two do not overlap.
        unsafe {
            if is_split {
                let (from, to) = (body.as_ptr().wrapping_add(last), out.add(head_len + last));
                match copier {
                    Some(copier) => copier(from, to, body.len() - last),
                    None => copy(from, to, body.len() - last),
                }
            }
            write_head(std::slice::from_raw_parts_mut(out, head_len));
            copy(body.as_ptr(), out.add(head_len), last);
        }
    }

    /// Sends the first `len` bytes as one message. It never answers `Full`.
    ///
    /// # Panics
    /// If that is more than was reserved.
    fn commit(self, len: usize) -> Post;
}

/// The check that [`Slot::commit`] starts with.
#[inline(always)]
pub(crate) fn check_commit(len: usize, reserved: usize) {
    assert!(len <= reserved, "a commit of more bytes than were reserved");
}
