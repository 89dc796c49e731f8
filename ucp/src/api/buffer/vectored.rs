//! Buffers made of several parts, which travel as one message.

use std::io::{IoSlice, IoSliceMut};

use ucs::Result;
use ucs::mem::Span;

use super::contiguous::{Contiguous, ContiguousMut, Extent};
use super::{Buffer, Erased, Keepable, Origin, Parked, Readable, Writable};
use crate::raw::{DeviceSpans, Sink, Source};
use crate::{Batch, GatherList};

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
    /// The same, if any part is on a device. It is alone in a vector, which can move while a cursor points into it.
    on_device: Vec<DeviceSpans>,
}

impl<B> Vectored<B> {
    /// The bytes of each of `parts` in turn.
    pub fn new(parts: Vec<B>) -> Self {
        Self { spans: Vec::with_capacity(parts.len()), parts, on_device: Vec::new() }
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

    fn list(&mut self, extent_of: impl Fn(&mut B) -> Result<Extent<'_>>) -> Result<()> {
        self.spans.clear();
        self.on_device.clear();
        for part in &mut self.parts {
            let Extent(span, region) = extent_of(part)?;
            let memory = region.and_then(|region| region.memory().device.as_ref()?.memory());
            if memory.is_some() && self.on_device.is_empty() {
                let mut earlier = DeviceSpans::default();
                self.spans.iter().for_each(|&span| earlier.push(span, None));
                self.on_device.push(earlier);
            }
            self.on_device.iter_mut().for_each(|spans| spans.push(span, memory.cloned()));
            self.spans.push(span);
        }
        Ok(())
    }
}

impl<B> FromIterator<B> for Vectored<B> {
    fn from_iter<I: IntoIterator<Item = B>>(parts: I) -> Self {
        Self::new(parts.into_iter().collect())
    }
}

impl<B: Contiguous + Send> Readable for Vectored<B> {
    unsafe fn origin(&mut self) -> Result<Origin<'_>> {
        self.list(|part| B::extent(part))?;
        // SAFETY: the list and the parts are on the heap, and their owner is promised to be neither used nor dropped.
        Ok(Origin::InPlace(unsafe {
            self.on_device.first().map_or_else(|| Source::scattered(&self.spans), |it| Source::on_device(it))
        }))
    }
}

impl<B: ContiguousMut + Send> Writable for Vectored<B> {
    unsafe fn sink(&mut self) -> Result<Sink<'_>> {
        self.list(B::extent_mut)?;
        // SAFETY: the list and the parts are on the heap, and their owner is promised to be neither used nor dropped.
        Ok(unsafe {
            self.on_device.first().map_or_else(|| Sink::scattered(&self.spans), |it| Sink::on_device(it))
        })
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

macro_rules! lists {
    ($($list:ty),*) => {$(
        impl Buffer for $list {}

        impl Keepable for $list {
            fn erase(parked: Parked<Self>) -> Option<Erased> {
                parked.erase()
            }
        }
    )*};
}

lists!(GatherList, Batch);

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
