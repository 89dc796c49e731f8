//! What operations read and write, and who holds it meanwhile. All of the safe API's `unsafe` is here.
//!
//! A buffer is asked for its bytes once for each operation, outside the engine. They then stay where they are for as
//! long as the buffer is neither used nor dropped, even if it is moved or forgotten. [`post`] and [`request`] see to
//! it that it is neither, until the operation is over.
#![allow(unsafe_code)]

mod contiguous;
mod lease;
mod lent;
mod packed;
mod pool;
pub(super) mod post;
mod region;
mod request;
mod vectored;

use std::any::Any;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;

pub use lease::{Grantable, Lease};
pub use lent::{Lent, Reference};
pub use packed::Packed;
pub use pool::{Block, BlockPool};
pub use region::RegionSlice;
pub use request::Request;
use smallbox::{SmallBox, smallbox};
use ucs::slots::SlotId;
use ucs::{Error, Result, Status};
pub use vectored::Vectored;

use super::shared::state::State;
use crate::Mode;
use crate::dt::Cursor;
use crate::raw::{Engine, Sink, Source};
use crate::worker::HoldsEngine;

/// What a send or a put reads.
///
/// | Buffer | Note |
/// |---|---|
/// | `Vec<u8>`, `String`, `Bytes`, `BytesMut` | |
/// | `Box<T>`, `Arc<T>` with `T: AsRef<[u8]>` | Any foreign owner. Its destructor runs after the last use |
/// | [`Block`](crate::Block), [`Region`](crate::Region), [`RegionSlice`] | Registered already. A region may be on a GPU |
/// | `[u8; N]` | Copied, so meant for a few bytes |
/// | [`Vectored`], [`Packed`] | Several parts; callbacks |
/// | A reference to one of those, `&[u8]`, `&str`, `&[IoSlice]` | For blocking calls and scopes, unless `'static` |
#[diagnostic::on_unimplemented(note = "put any other `AsRef<[u8]>` in a `Box` or an `Arc`")]
pub trait SendBuffer: Readable {}

impl<B: Readable> SendBuffer for B {}

/// What a receive or a get writes. Its room is its length, not its capacity, and its length never changes.
///
/// | Buffer | Note |
/// |---|---|
/// | `Vec<u8>`, `BytesMut` | |
/// | `Box<T>` with `T: AsRef<[u8]> + AsMut<[u8]>` | Any foreign owner. Its destructor runs after the last use |
/// | [`Block`](crate::Block), [`Region`](crate::Region), [`RegionSlice`] | Registered already. A region may be on a GPU |
/// | [`Vectored`], [`Packed`] | Several parts; callbacks |
/// | `&mut` of one of those, `&mut [u8]`, `&mut [u8; N]`, `&mut [IoSliceMut]` | For blocking calls and scopes |
#[diagnostic::on_unimplemented(note = "put any other `AsMut<[u8]>` in a `Box`")]
pub trait ReceiveBuffer: Writable {}

impl<B: Writable> ReceiveBuffer for B {}

/// A buffer that an operation may keep after the call that started it: one that borrows nothing, or one that a
/// [`Scope`](crate::Scope) has lent.
#[diagnostic::on_unimplemented(
    note = "borrowed buffers go to the `_blocking` calls, or through `Scope::lend`"
)]
pub trait Owned: Keepable {}

impl<B: Keepable> Owned for B {}

/// Where a send finds its bytes.
pub enum Origin<'a> {
    InPlace(Source<'a>),
    /// Inside the buffer itself, and so they have to be copied.
    Moving(&'a [u8]),
}

pub trait Readable: Send + Sized {
    /// # Safety
    /// The buffer is neither used nor dropped, and what it borrows lives, until the operation is over.
    unsafe fn origin(&mut self) -> Result<Origin<'_>>;
}

pub trait Writable: Send + Sized {
    /// # Safety
    /// The buffer is neither used nor dropped, and what it borrows lives, until the operation is over.
    unsafe fn sink(&mut self) -> Result<Sink<'_>>;
}

/// Any buffer. What a request holds is derived from this, which must not ask for `'static`: the compiler forgets
/// lifetimes when it asks whether a future is `Send`.
pub trait Buffer {}

/// A receive's buffer as it was posted, through which its message can be read back.
#[derive(Clone, Copy)]
pub struct Room(pub(super) Cursor);

// SAFETY: a shared reference gives only a copy, and only whoever owns the receive reads through that.
unsafe impl Sync for Room {}

impl Default for Room {
    #[inline]
    fn default() -> Self {
        Self(Cursor::EMPTY)
    }
}

// SAFETY: it is the address of a field.
unsafe impl<M: Mode> HoldsEngine for State<M> {
    fn engine(this: NonNull<Self>) -> NonNull<Engine> {
        this.map_addr(|address| address.saturating_add(std::mem::offset_of!(Self, engine))).cast()
    }
}

/// Names a scope.
#[derive(Clone, Copy, Debug)]
pub struct Loan {
    /// Its worker's [serial number](super::shared::state::State::serial).
    pub(super) worker: u64,
    pub(super) scope: SlotId,
}

pub trait Keepable: Buffer + Send + Sized {
    /// The scope that has to wait for its operation.
    #[inline]
    fn loan(&self) -> Option<Loan> {
        None
    }

    /// The buffer for the worker to keep, if there is anything to keep.
    fn erase(parked: Parked<Self>) -> Option<Erased>;
}

/// A [`Parked`] buffer of any type. None of ours needs an allocation for it.
pub type Erased = SmallBox<dyn Any + Send, [usize; 6]>;

/// A buffer that an operation may be using. Moving a bare `Box` or `&mut` would claim that nothing else points
/// to its bytes; moving this does not.
pub struct Parked<B>(MaybeUninit<B>);

impl<B> Parked<B> {
    #[inline]
    pub(super) fn new(buffer: B) -> Self {
        Self(MaybeUninit::new(buffer))
    }

    #[inline]
    pub(super) fn get(&mut self) -> &mut B {
        // SAFETY: it is initialised until it is dropped or consumed.
        unsafe { self.0.assume_init_mut() }
    }

    #[inline]
    pub(super) fn into_inner(self) -> B {
        // SAFETY: it is initialised, and will not be dropped.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B: Send + 'static> Parked<B> {
    #[inline]
    pub(super) fn erase(self) -> Option<Erased> {
        Some(smallbox!(self))
    }
}

impl<B> Drop for Parked<B> {
    fn drop(&mut self) {
        // SAFETY: `new` initialised it, and `into_inner` keeps this from running.
        unsafe { self.0.assume_init_drop() }
    }
}

/// Room for a message whose length is only a peer's word, and so must not abort the process.
pub(super) fn zeroed(len: usize) -> Result<Vec<u8>> {
    <u8 as zerocopy::FromZeros>::new_vec_zeroed(len)
        .map_err(|_| Error::new(Status::NoMemory, format!("cannot allocate {len} bytes for a message")))
}
