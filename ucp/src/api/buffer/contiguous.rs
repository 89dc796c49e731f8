//! Buffers whose bytes lie in one piece.
//!
//! Apart from an array, each keeps its bytes outside itself, so that moving it leaves them in place.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use ucs::Result;
use ucs::mem::Span;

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
