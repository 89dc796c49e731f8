//! Buffers made of several parts, which travel as one message.

use std::io::{IoSlice, IoSliceMut};

use ucs::Result;
use ucs::mem::Span;

use super::contiguous::{Contiguous, ContiguousMut};
use super::{Buffer, Erased, Keepable, Origin, Parked, Readable, Writable};
use crate::GatherList;
use crate::raw::{Sink, Source};

/// Contiguous buffers that are read or filled one after another. The other side may be cut differently.
///
/// ```
/// let parts = ucp::Vectored::new(vec![b"head".to_vec(), vec![0; 4096]]);
/// assert_eq!(parts.parts().len(), 2);
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "ucp_dt_iov_t")]
pub struct Vectored<B> {
    parts: Vec<B>,
    /// Made anew for each operation.
    spans: Vec<Span>,
}

impl<B> Vectored<B> {
    /// The bytes of each of `parts` in turn.
    pub fn new(parts: Vec<B>) -> Self {
        Self { spans: Vec::with_capacity(parts.len()), parts }
    }

    /// Its parts.
    pub fn parts(&self) -> &[B] {
        &self.parts
    }

    /// Its parts, to change before it is used again.
    pub fn parts_mut(&mut self) -> &mut Vec<B> {
        &mut self.parts
    }

    /// Takes it apart.
    pub fn into_parts(self) -> Vec<B> {
        self.parts
    }

    fn list(&mut self, span_of: impl Fn(&mut B) -> Result<Span>) -> Result<&[Span]> {
        self.spans.clear();
        for part in &mut self.parts {
            self.spans.push(span_of(part)?);
        }
        Ok(&self.spans)
    }
}

impl<B> FromIterator<B> for Vectored<B> {
    fn from_iter<I: IntoIterator<Item = B>>(parts: I) -> Self {
        Self::new(parts.into_iter().collect())
    }
}

impl<B: Contiguous + Send> Readable for Vectored<B> {
    unsafe fn origin(&mut self) -> Result<Origin<'_>> {
        let spans = self.list(|part| Ok(B::extent(part)?.0))?;
        // SAFETY: the list and the parts are on the heap, and their owner is promised to be neither used nor dropped.
        Ok(Origin::InPlace(unsafe { Source::scattered(spans) }))
    }
}

impl<B: ContiguousMut + Send> Writable for Vectored<B> {
    unsafe fn sink(&mut self) -> Result<Sink<'_>> {
        let spans = self.list(|part| Ok(B::extent_mut(part)?.0))?;
        // SAFETY: the list and the parts are on the heap, and their owner is promised to be neither used nor dropped.
        Ok(unsafe { Sink::scattered(spans) })
    }
}

impl<B> Buffer for Vectored<B> {}

impl<B: Send + 'static> Keepable for Vectored<B> {
    fn erase(parked: Parked<Self>) -> Option<Erased> {
        parked.erase()
    }
}

impl<B: Contiguous + Send> Readable for &mut Vectored<B> {
    unsafe fn origin(&mut self) -> Result<Origin<'_>> {
        // SAFETY: the buffer that this refers to is promised for as long as this is.
        unsafe { Vectored::origin(self) }
    }
}

impl<B: ContiguousMut + Send> Writable for &mut Vectored<B> {
    unsafe fn sink(&mut self) -> Result<Sink<'_>> {
        // SAFETY: the buffer that this refers to is promised for as long as this is.
        unsafe { Vectored::sink(self) }
    }
}

impl Buffer for GatherList {}

impl Keepable for GatherList {
    fn erase(parked: Parked<Self>) -> Option<Erased> {
        parked.erase()
    }
}

/// # Safety
/// `T` is one of the standard library's two I/O slices, which have the layout of an `iovec`, as a span has.
unsafe fn as_spans<T>(slices: &[T]) -> &[Span] {
    // SAFETY: `T` has the layout of a span, and the slice keeps its length and lifetime.
    unsafe { std::slice::from_raw_parts(slices.as_ptr().cast(), slices.len()) }
}

macro_rules! io_slices {
    ($([$($generics:tt)*] $read:ty, $write:ty;)*) => {$(
        impl<$($generics)*> Readable for &$read {
            unsafe fn origin(&mut self) -> Result<Origin<'_>> {
                // SAFETY: they are I/O slices. The list and the bytes are borrowed, and promised to outlive the operation.
                Ok(Origin::InPlace(unsafe { Source::scattered(as_spans(&self[..])) }))
            }
        }

        impl<$($generics)*> Writable for &mut $write {
            unsafe fn sink(&mut self) -> Result<Sink<'_>> {
                // SAFETY: they are I/O slices. The list and the bytes are borrowed exclusively, and promised to outlive the
                // operation.
                Ok(unsafe { Sink::scattered(as_spans(&self[..])) })
            }
        }
    )*};
}

io_slices! {
    [] [IoSlice<'_>], [IoSliceMut<'_>];
    [const N: usize] [IoSlice<'_>; N], [IoSliceMut<'_>; N];
}
