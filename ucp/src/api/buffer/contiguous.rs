//! Buffers whose bytes lie in one span.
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
pub struct Extent<'a>(pub(super) Span, pub(super) Option<&'a Region>);

pub trait Contiguous {
    /// Whether the bytes are inside the value.
    const MOVES: bool = false;

    fn extent(&self) -> Result<Extent<'_>>;
}

pub trait ContiguousMut: Contiguous {
    fn extent_mut(&mut self) -> Result<Extent<'_>>;
}

impl<B: Contiguous + Send> Readable for B {
    #[inline]
    unsafe fn origin(&mut self) -> Result<Origin<'_>> {
        let Extent(span, region) = B::extent(self)?;
        if B::MOVES {
            // SAFETY: the bytes are the buffer's own, and it is borrowed.
            return Ok(Origin::Moving(unsafe { span.as_slice() }));
        }
        // SAFETY: the bytes lie outside the buffer, which is promised to be neither used nor dropped meanwhile.
        let source = unsafe { Source::contiguous(span) };
        Ok(Origin::InPlace(region.map_or(source, |region| source.in_region(region))))
    }
}

impl<B: ContiguousMut + Send> Writable for B {
    #[inline]
    unsafe fn sink(&mut self) -> Result<Sink<'_>> {
        const { assert!(!B::MOVES) };
        let Extent(span, region) = B::extent_mut(self)?;
        // SAFETY: the bytes lie outside the buffer and may be written. It is promised to be neither used nor dropped.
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
            #[inline]
            fn extent(&self) -> Result<Extent<'_>> {
                Ok(Extent(Span::of(self.as_ref()), None))
            }
        }
    )*};
}

macro_rules! plain_mut {
    ($($buffer:ty),*) => {$(
        impl ContiguousMut for $buffer {
            #[inline]
            fn extent_mut(&mut self) -> Result<Extent<'_>> {
                Ok(Extent(Span::of_mut(self), None))
            }
        }
    )*};
}

plain!([u8], str, Vec<u8>, String, Bytes, BytesMut);
plain_mut!([u8], Vec<u8>, BytesMut);

impl<const N: usize> Contiguous for [u8; N] {
    const MOVES: bool = true;

    #[inline]
    fn extent(&self) -> Result<Extent<'_>> {
        self.as_slice().extent()
    }
}

impl<const N: usize> ContiguousMut for &mut [u8; N] {
    #[inline]
    fn extent_mut(&mut self) -> Result<Extent<'_>> {
        self.as_mut_slice().extent_mut()
    }
}

impl<T: AsRef<[u8]> + ?Sized> Contiguous for Box<T> {
    #[inline]
    fn extent(&self) -> Result<Extent<'_>> {
        T::as_ref(self).extent()
    }
}

impl<T: AsRef<[u8]> + AsMut<[u8]> + ?Sized> ContiguousMut for Box<T> {
    #[inline]
    fn extent_mut(&mut self) -> Result<Extent<'_>> {
        T::as_mut(self).extent_mut()
    }
}

impl<T: AsRef<[u8]> + ?Sized> Contiguous for Arc<T> {
    #[inline]
    fn extent(&self) -> Result<Extent<'_>> {
        T::as_ref(self).extent()
    }
}

impl<T: Contiguous + ?Sized> Contiguous for &T {
    #[inline]
    fn extent(&self) -> Result<Extent<'_>> {
        T::extent(self)
    }
}

impl<T: Contiguous + ?Sized> Contiguous for &mut T {
    #[inline]
    fn extent(&self) -> Result<Extent<'_>> {
        T::extent(self)
    }
}

impl<T: ContiguousMut + ?Sized> ContiguousMut for &mut T {
    #[inline]
    fn extent_mut(&mut self) -> Result<Extent<'_>> {
        T::extent_mut(self)
    }
}

impl Contiguous for Block {
    #[inline]
    fn extent(&self) -> Result<Extent<'_>> {
        Ok(Extent(Span::of(self), Some(self.region())))
    }
}

impl ContiguousMut for Block {
    #[inline]
    fn extent_mut(&mut self) -> Result<Extent<'_>> {
        Ok(Extent(Span::of_mut(self), Some(self.region())))
    }
}
