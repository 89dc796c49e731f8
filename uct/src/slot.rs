//! Room for one message in a transport's own memory.
//!
//! The receiver sees nothing of it before the commit, and nothing at all if the slot is dropped instead.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};

use ucs::Status;
use ucs::mem::{Copier, Span, copy};

use crate::{Ep, Post, Token};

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
#[inline]
pub(crate) fn check_commit(len: usize, reserved: usize) {
    assert!(len <= reserved, "a commit of more bytes than were reserved");
}

/// Memory in which a slot of any type stays while it is filled. An enum of all of them would be copied at each move.
#[repr(align(16))]
pub(crate) struct Parking(MaybeUninit<[u8; 192]>);

impl Default for Parking {
    fn default() -> Self {
        Self(MaybeUninit::uninit())
    }
}

/// Owns the slot in a [`Parking`]. It takes a plain copy to suit that slot.
pub(crate) struct Parked<'a> {
    bytes: *mut [u8],
    slot: *mut (),
    /// Commits so many bytes of the slot, or drops it.
    finish: unsafe fn(*mut (), Option<usize>) -> Option<Post>,
    borrows: PhantomData<&'a mut Parking>,
}

impl Parking {
    /// As [`Ep::reserve`].
    #[inline(never)]
    pub(crate) fn reserve<'a, E: Ep<Slot: 'a>>(
        &'a mut self,
        ep: E,
        len: usize,
        token: Token,
    ) -> Result<Option<Parked<'a>>, Status> {
        /// # Safety
        /// `slot` leads to an `S`, which is not used again.
        unsafe fn finish<S: Slot>(slot: *mut (), len: Option<usize>) -> Option<Post> {
            // SAFETY: the caller gives up the `S` that is there.
            let slot = unsafe { slot.cast::<S>().read() };
            len.map(|len| slot.commit(len))
        }

        const { assert!(size_of::<E::Slot>() <= size_of::<Self>() && align_of::<E::Slot>() <= align_of::<Self>()) };
        let Some(reserved) = ep.reserve(len, token)? else { return Ok(None) };
        let slot = self.0.as_mut_ptr().cast::<E::Slot>();
        // SAFETY: the memory is large enough and aligned, and is borrowed for as long as the slot is in it.
        let bytes = unsafe {
            slot.write(reserved);
            (*slot).bytes()
        };
        Ok(Some(Parked { bytes, slot: slot.cast(), finish: finish::<E::Slot>, borrows: PhantomData }))
    }
}

impl Slot for Parked<'_> {
    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: they were borrowed from the slot, which has been neither moved nor used since.
        unsafe { &mut *self.bytes }
    }

    #[inline]
    fn commit(self, len: usize) -> Post {
        let parked = ManuallyDrop::new(self);
        // SAFETY: `finish` was made for this slot's type, and the slot's owner is not dropped.
        unsafe { (parked.finish)(parked.slot, Some(len)) }.expect("a commit has an answer")
    }
}

impl Drop for Parked<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `finish` was made for this slot's type, and this is the slot's last use.
        unsafe { (self.finish)(self.slot, None) };
    }
}
