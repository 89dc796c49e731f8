//! Datatypes: the user's side of a transfer, and the only code that copies it.
//!
//! Data is contiguous, a list of spans, callbacks, or a device's. Every protocol reads a [`Source`] and writes a [`Sink`] front to
//! back, through a [`Cursor`].
#![allow(unsafe_code)]

mod atomic;
pub(crate) mod attach;
mod batch;
mod buffer;
mod cursor;
mod gather;
mod runs;
mod staging;
mod tee;
mod window;

use std::ptr::NonNull;

pub(crate) use atomic::AnyAtomic;
pub use atomic::{AtomicOp, Word};
pub use batch::{Batch, Segment};
pub(crate) use batch::{LONGEST_RUN, Section, local_right, remote_right};
pub(crate) use buffer::{Buffer, Placement};
use cursor::Shape;
pub(crate) use cursor::{Cursor, Room};
pub use gather::GatherList;
pub(crate) use gather::Parts;
pub(crate) use runs::Runs;
use staging::OnDevice;
pub(crate) use staging::{Copied, DEPTH as STAGING_DEPTH};
pub(crate) use tee::Tees;
use ucs::Status;
use ucs::mem::{MemoryType, Span};
pub(crate) use uct::Direction;
use uct::device::DeviceSpans;
pub(crate) use window::Window;

use crate::mem::Region;

/// Data that turns itself into a message, a fragment at a time.
#[doc(alias = "ucp_generic_dt_ops_t")]
pub trait Pack {
    /// The length of the whole message.
    fn packed_len(&self) -> usize;

    /// Writes the bytes from `offset` into the front of `out`, and returns how many: at least one.
    ///
    /// # Errors
    /// An error fails this send, and its receive if one has matched it.
    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, Status>;
}

/// Data that fills itself from a message, a fragment at a time and in order.
pub trait Unpack {
    /// The longest message that it takes.
    fn capacity(&self) -> usize;

    /// Takes the bytes at `offset`, which may start and end anywhere.
    ///
    /// # Errors
    /// An error fails this receive, and the rest of the message is dropped.
    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status>;
}

/// What an operation reads.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub(crate) cursor: Cursor,
    pub(crate) region: Option<&'a Region>,
}

/// What an operation writes.
#[derive(Clone, Copy)]
pub struct Sink<'a> {
    pub(crate) cursor: Cursor,
    pub(crate) region: Option<&'a Region>,
}

macro_rules! spans_and_regions {
    ($name:ident) => {
        impl<'a> $name<'a> {
            /// The bytes of `span`.
            ///
            /// # Safety
            /// The promise of the [module](crate::raw).
            #[inline]
            pub const unsafe fn contiguous(span: Span) -> Self {
                Self { cursor: Cursor::new(Shape::Contiguous(span.as_ptr()), span.len()), region: None }
            }

            /// The bytes of each of `spans` in turn. A `ucp_dt_iov_t` has the layout of a span.
            ///
            /// # Safety
            /// The promise of the [module](crate::raw), for the list as well as the bytes.
            #[inline]
            pub unsafe fn scattered(spans: &[Span]) -> Self {
                let shape = match spans {
                    [] => Shape::Contiguous(std::ptr::null_mut()),
                    [only] => Shape::Contiguous(only.as_ptr()),
                    _ => Shape::Scattered { span: spans.as_ptr(), skip: 0 },
                };
                Self { cursor: Cursor::new(shape, spans.iter().map(|span| span.len()).sum()), region: None }
            }

            /// The bytes of `spans`, as [`Context::locate`](crate::Context::locate) gives them.
            ///
            /// # Safety
            /// The promise of the [module](crate::raw), for the list as well as the bytes.
            pub unsafe fn on_device(spans: &DeviceSpans) -> Self {
                let shape = Shape::Device(OnDevice { spans: spans.into(), start: 0 });
                Self { cursor: Cursor::new(shape, spans.len()), region: None }
            }

            /// What kind of memory it is.
            pub fn memory_type(&self) -> MemoryType {
                self.cursor.memory_type()
            }

            /// Says that the bytes lie in `region`, which saves a lookup, and keeps it alive meanwhile.
            /// It has no effect if they do not. Contiguous bytes in a region of device memory are taken as such.
            #[inline]
            pub fn in_region(self, region: &'a Region) -> Self {
                Self { cursor: self.cursor.in_memory(region.memory()), region: Some(region) }
            }
        }
    };
}

spans_and_regions!(Source);
spans_and_regions!(Sink);

impl Source<'_> {
    /// Fills `out` with its first bytes, as a send would.
    ///
    /// # Errors
    /// `Truncated` if it has too few, or why a device's copy has failed.
    #[inline]
    pub fn read(mut self, out: &mut [u8]) -> Result<(), Status> {
        if self.cursor.read(out)? < out.len() { Err(Status::Truncated) } else { Ok(()) }
    }

    /// Whatever `pack` writes.
    ///
    /// # Safety
    /// The promise of the [module](crate::raw), for the value behind `pack`.
    pub unsafe fn packed(pack: NonNull<dyn Pack>) -> Self {
        // SAFETY: the caller promises that the value is valid, and otherwise left alone.
        let len = unsafe { pack.as_ref() }.packed_len();
        Self { cursor: Cursor::new(Shape::Packed(pack), len), region: None }
    }
}

impl Sink<'_> {
    /// Writes `bytes` as a receive would.
    ///
    /// # Errors
    /// `Truncated` if they do not all fit, or what an [`Unpack`] returns.
    pub fn fill(mut self, bytes: &[u8]) -> Result<(), Status> {
        self.cursor.write(bytes)?;
        if bytes.len() > self.cursor.len() { Err(Status::Truncated) } else { Ok(()) }
    }

    /// Whatever `unpack` takes.
    ///
    /// # Safety
    /// The promise of the [module](crate::raw), for the value behind `unpack`.
    pub unsafe fn unpacked(unpack: NonNull<dyn Unpack>) -> Self {
        // SAFETY: the caller promises that the value is valid, and otherwise left alone.
        let len = unsafe { unpack.as_ref() }.capacity();
        Self { cursor: Cursor::new(Shape::Unpacked(unpack), len), region: None }
    }
}
