//! Buffers whose bytes lie in one piece.
//!
//! Apart from an array, each keeps its bytes outside itself, so that moving it leaves them in place.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use ucs::mem::{Access, Span};
use ucs::{Error, Result, Status};

use super::{Buffer, Erased, Keepable, Origin, Parked, Readable, Writable};
use crate::raw::{Sink, Source};
use crate::{Block, Region};

/// A span, and the region that is known to hold it.
pub struct Piece<'a>(pub(super) Span, pub(super) Option<&'a Region>);

pub trait Contiguous {
    /// Whether the bytes are inside the value.
    const MOVES: bool = false;

    fn piece(&self) -> Result<Piece<'_>>;
}

pub trait ContiguousMut: Contiguous {
    fn piece_mut(&mut self) -> Result<Piece<'_>>;
}

impl<B: Contiguous + Send> Readable for B {
    #[inline(always)]
    unsafe fn origin(&mut self) -> Result<Origin<'_>> {
        let Piece(span, region) = B::piece(self)?;
        if B::MOVES {
            // SAFETY: the bytes are the buffer's own, and it is borrowed.
            return Ok(Origin::Moving(unsafe { span.as_slice() }));
        }
        // SAFETY: the caller's promise.
        let source = unsafe { Source::contiguous(span) };
        Ok(Origin::InPlace(region.map_or(source, |region| source.in_region(region))))
    }
}

impl<B: ContiguousMut + Send> Writable for B {
    #[inline(always)]
    unsafe fn sink(&mut self) -> Result<Sink<'_>> {
        const { assert!(!B::MOVES) };
        let Piece(span, region) = B::piece_mut(self)?;
        // SAFETY: the caller's promise.
        let sink = unsafe { Sink::contiguous(span) };
        Ok(region.map_or(sink, |region| sink.in_region(region)))
    }
}

impl<B: Contiguous> Buffer for B {}

impl<B: Contiguous + Send + 'static> Keepable for B {
    #[inline]
    fn erase(parked: Parked<Self>) -> Option<Erased> {
        parked.erase()
    }
}

macro_rules! plain {
    ($($buffer:ty),*) => {$(
        impl Contiguous for $buffer {
            #[inline(always)]
            fn piece(&self) -> Result<Piece<'_>> {
                Ok(Piece(Span::of(self.as_ref()), None))
            }
        }
    )*};
}

macro_rules! plain_mut {
    ($($buffer:ty),*) => {$(
        impl ContiguousMut for $buffer {
            #[inline(always)]
            fn piece_mut(&mut self) -> Result<Piece<'_>> {
                Ok(Piece(Span::of_mut(self), None))
            }
        }
    )*};
}

plain!([u8], str, Vec<u8>, String, Bytes, BytesMut);
plain_mut!([u8], Vec<u8>, BytesMut);

impl<const N: usize> Contiguous for [u8; N] {
    const MOVES: bool = true;

    #[inline(always)]
    fn piece(&self) -> Result<Piece<'_>> {
        self.as_slice().piece()
    }
}

impl<const N: usize> ContiguousMut for &mut [u8; N] {
    #[inline(always)]
    fn piece_mut(&mut self) -> Result<Piece<'_>> {
        self.as_mut_slice().piece_mut()
    }
}

impl<T: AsRef<[u8]> + ?Sized> Contiguous for Box<T> {
    #[inline(always)]
    fn piece(&self) -> Result<Piece<'_>> {
        T::as_ref(self).piece()
    }
}

impl<T: AsRef<[u8]> + AsMut<[u8]> + ?Sized> ContiguousMut for Box<T> {
    #[inline(always)]
    fn piece_mut(&mut self) -> Result<Piece<'_>> {
        T::as_mut(self).piece_mut()
    }
}

impl<T: AsRef<[u8]> + ?Sized> Contiguous for Arc<T> {
    #[inline(always)]
    fn piece(&self) -> Result<Piece<'_>> {
        T::as_ref(self).piece()
    }
}

impl<T: Contiguous + ?Sized> Contiguous for &T {
    #[inline(always)]
    fn piece(&self) -> Result<Piece<'_>> {
        T::piece(self)
    }
}

impl<T: Contiguous + ?Sized> Contiguous for &mut T {
    #[inline(always)]
    fn piece(&self) -> Result<Piece<'_>> {
        T::piece(self)
    }
}

impl<T: ContiguousMut + ?Sized> ContiguousMut for &mut T {
    #[inline(always)]
    fn piece_mut(&mut self) -> Result<Piece<'_>> {
        T::piece_mut(self)
    }
}

impl Contiguous for Block {
    #[inline(always)]
    fn piece(&self) -> Result<Piece<'_>> {
        Ok(Piece(Span::of(self), Some(self.region())))
    }
}

impl ContiguousMut for Block {
    #[inline(always)]
    fn piece_mut(&mut self) -> Result<Piece<'_>> {
        Ok(Piece(Span::of_mut(self), Some(self.region())))
    }
}

/// Part of a [`Region`], as a buffer. It shares the region's registration, and keeps the region mapped.
#[derive(Clone, Debug)]
pub struct RegionSlice {
    region: Region,
    span: Span,
}

impl Region {
    /// The bytes in `range`, to send from or receive into with no lookup.
    ///
    /// # Errors
    /// `OutOfRange` if they are not all inside.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<RegionSlice> {
        Ok(RegionSlice { span: narrow(self.span(), range)?, region: self.clone() })
    }

    #[inline(always)]
    fn piece_of(&self, span: Span, right: Access) -> Result<Piece<'_>> {
        if self.access().contains(right) { Ok(Piece(span, Some(self))) } else { Err(self.lacks(right)) }
    }

    #[cold]
    fn lacks(&self, right: Access) -> Error {
        Error::new(Status::InvalidAddress, format!("cannot use {self:?} as a buffer that needs {right:?}"))
    }
}

impl RegionSlice {
    /// The bytes in `range` of this slice.
    ///
    /// # Errors
    /// `OutOfRange` if they are not all inside.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { span: narrow(self.span, range)?, region: self.region.clone() })
    }

    /// The region that it is part of.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Where it starts in its region.
    pub fn offset(&self) -> usize {
        self.span.address() - self.region.span().address()
    }

    /// Its length.
    pub fn len(&self) -> usize {
        self.span.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.span.is_empty()
    }
}

#[inline]
fn narrow(span: Span, range: impl RangeBounds<usize>) -> Result<Span> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => span.len(),
    };
    end.checked_sub(start).and_then(|len| span.get(start, len)).ok_or_else(|| {
        Error::new(Status::OutOfRange, format!("cannot slice {start}..{end} from {} bytes", span.len()))
    })
}

impl Contiguous for Region {
    #[inline(always)]
    fn piece(&self) -> Result<Piece<'_>> {
        self.piece_of(self.span(), Access::LOCAL_READ)
    }
}

impl ContiguousMut for Region {
    #[inline(always)]
    fn piece_mut(&mut self) -> Result<Piece<'_>> {
        self.piece_of(self.span(), Access::LOCAL_WRITE)
    }
}

impl Contiguous for RegionSlice {
    #[inline(always)]
    fn piece(&self) -> Result<Piece<'_>> {
        self.region.piece_of(self.span, Access::LOCAL_READ)
    }
}

impl ContiguousMut for RegionSlice {
    #[inline(always)]
    fn piece_mut(&mut self) -> Result<Piece<'_>> {
        self.region.piece_of(self.span, Access::LOCAL_WRITE)
    }
}
