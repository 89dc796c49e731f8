//! From a buffer, a count and a `ucp_datatype_t` to what the engine reads or writes.
//!
//! A generic datatype's state is finished exactly once: when its [`Description`] is dropped.

use std::ptr::NonNull;
use std::{ptr, slice};

use ucp::raw::{DeviceSpans, Sink, Source, Span};
use ucp::{MemoryType, Pack, Region, Unpack};
use ucs::{Error, Status};

use crate::abi::*;
use crate::boundary::refuse;
use crate::conditions::{Condition, Conditions};

/// `ucp_dt_make_contig`.
pub const fn contiguous(size: usize) -> ucp_datatype_t {
    (size as u64) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG
}

/// The datatype of an operation that names none.
pub const BYTES: ucp_datatype_t = contiguous(1);

/// What a generic datatype's handle points to. Its alignment leaves the handle's low bits for the class.
#[derive(Clone, Copy)]
#[repr(align(8))]
pub struct Generic {
    pub ops: ucp_generic_dt_ops_t,
    pub context: *mut c_void,
}

impl Generic {
    pub fn into_datatype(self) -> ucp_datatype_t {
        Box::into_raw(Box::new(self)).expose_provenance() as u64 | UCP_DATATYPE_GENERIC
    }

    /// What `datatype` points to, if it is generic.
    pub fn of(datatype: ucp_datatype_t) -> Option<NonNull<Self>> {
        let address = (datatype & !UCP_DATATYPE_CLASS_MASK) as usize;
        NonNull::new(ptr::with_exposed_provenance_mut(address))
            .filter(|_| datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC)
    }
}

/// One operation's use of a generic datatype. It has its own copy of the callbacks, and so may outlive that.
pub struct Packer {
    ops: ucp_generic_dt_ops_t,
    state: *mut c_void,
    len: usize,
    /// Those of the operation's worker, which outlives it.
    conditions: Option<NonNull<Conditions>>,
}

impl Packer {
    /// Runs a callback during which the engine is borrowed, so that a call from it into the worker is refused.
    fn inside_engine<T>(&self, callback: impl FnOnce() -> T) -> T {
        // SAFETY: the worker outlives its operations.
        let conditions = self.conditions.map(|conditions| unsafe { conditions.as_ref() });
        conditions.inspect(|conditions| conditions.set(Condition::Packing, true));
        let answer = callback();
        conditions.inspect(|conditions| conditions.set(Condition::Packing, false));
        answer
    }
}

impl Pack for Packer {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, Status> {
        let pack = self.ops.pack.ok_or(Status::InvalidParam)?;
        // SAFETY: the client's callback, on its own state, with room as stated.
        match self.inside_engine(|| unsafe { pack(self.state, offset, out.as_mut_ptr().cast(), out.len()) }) {
            len if (1..=out.len()).contains(&len) => Ok(len),
            len => Err(refuse(&format!("a datatype's pack wrote {len} bytes into room for {}", out.len()))),
        }
    }
}

impl Unpack for Packer {
    fn capacity(&self) -> usize {
        self.len
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        let unpack = self.ops.unpack.ok_or(Status::InvalidParam)?;
        // SAFETY: the client's callback, on its own state.
        match self.inside_engine(|| unsafe { unpack(self.state, offset, bytes.as_ptr().cast(), bytes.len()) })
        {
            UCS_OK.. => Ok(()),
            failure => Err(Status::from_code(failure).unwrap_or(Status::Io)),
        }
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        if let Some(finish) = self.ops.finish {
            // SAFETY: the client's callback, on its own state, which nothing uses after this.
            unsafe { finish(self.state) };
        }
    }
}

/// Which way the bytes go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Send,
    Receive,
}

/// What the engine needs besides a client's bytes, for as long as their operation lasts.
pub enum Description {
    Generic(Packer),
    OnDevice(DeviceSpans),
}

/// The type of memory that a client has named for `count` elements, unless it has left that open.
pub fn stated_type(named: ucs_memory_type_t, count: usize) -> ucs::Result<Option<MemoryType>> {
    // The CPU can touch the other types. And 5, 6 and 9 are what older headers mean by UCS_MEMORY_TYPE_UNKNOWN.
    if count > 0 && [UCS_MEMORY_TYPE_ROCM, UCS_MEMORY_TYPE_ZE_DEVICE].contains(&named) {
        let message = format!("rucx has host and CUDA memory, and not the memory type {named}");
        return Err(Error::new(Status::Unsupported, message));
    }
    Ok(MemoryType::ALL.get(named as usize).copied())
}

/// A client's buffer.
#[derive(Clone, Copy)]
pub enum Buffer {
    Contiguous(Span),
    Scattered(*const [Span]),
    /// Owned: [`Buffer::description`] passes it to whoever frees it when the operation ends.
    Described(NonNull<Description>),
}

impl Buffer {
    pub const EMPTY: Self = Self::Contiguous(Span::EMPTY);

    /// `count` elements of `datatype` at `start`, if that is contiguous and their length fits.
    pub fn span(start: *const c_void, count: usize, datatype: ucp_datatype_t) -> Option<Span> {
        let len = count.checked_mul((datatype >> UCP_DATATYPE_SHIFT) as usize)?;
        (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
            .then_some(Span::new(start.cast_mut().cast(), len))
    }

    /// `count` elements of any `datatype` at `start`. A generic datatype's state starts here.
    ///
    /// # Safety
    /// The promises about handles, for `datatype`, and about callbacks. `conditions` outlives the operation.
    pub unsafe fn new(
        start: *const c_void,
        count: usize,
        datatype: ucp_datatype_t,
        way: Direction,
        conditions: Option<&Conditions>,
    ) -> Result<Self, Status> {
        const { assert!(size_of::<Span>() == size_of::<ucp_dt_iov_t>()) };
        match datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_CONTIG => {
                return Self::span(start, count, datatype)
                    .map(Self::Contiguous)
                    .ok_or_else(|| refuse("its length overflows"));
            }
            UCP_DATATYPE_IOV if count == 0 => return Ok(Self::EMPTY),
            UCP_DATATYPE_IOV => return Ok(Self::Scattered(ptr::slice_from_raw_parts(start.cast(), count))),
            _ => {}
        }
        let generic =
            Generic::of(datatype).ok_or_else(|| refuse("its datatype is not contiguous, iov or generic"))?;
        // SAFETY: a live datatype, and the client's own callbacks on its own buffer.
        unsafe {
            let Generic { ops, context } = generic.read();
            let missing = || refuse("its generic datatype lacks a callback");
            let packed_size = ops.packed_size.ok_or_else(missing)?;
            let state = match way {
                Direction::Send => ops.start_pack.ok_or_else(missing)?(context, start, count),
                Direction::Receive => ops.start_unpack.ok_or_else(missing)?(context, start.cast_mut(), count),
            };
            let conditions = conditions.map(NonNull::from);
            Ok(Self::described(Description::Generic(Packer {
                ops,
                state,
                len: packed_size(state),
                conditions,
            })))
        }
    }

    fn described(description: Description) -> Self {
        Self::Described(Box::leak(Box::new(description)).into())
    }

    /// The same buffer, once it is known whose memory its bytes are. A generic datatype's callbacks see to that themselves.
    ///
    /// # Safety
    /// The promise about buffers.
    #[inline]
    pub unsafe fn locate(self, context: &ucp::Context, stated: Option<MemoryType>) -> ucs::Result<Self> {
        let spans = match &self {
            Self::Contiguous(span) => slice::from_ref(span),
            // SAFETY: the client keeps the list valid.
            Self::Scattered(spans) => unsafe { &**spans },
            Self::Described(_) => return Ok(self),
        };
        Ok(context.locate(spans, stated)?.map_or(self, |spans| Self::described(Description::OnDevice(spans))))
    }

    /// What must be given to [`finish`] once the engine is done with the buffer.
    pub fn description(self) -> Option<NonNull<Description>> {
        if let Self::Described(description) = self { Some(description) } else { None }
    }

    /// Its length once packed.
    ///
    /// # Safety
    /// The promise about buffers, and its description has not been finished.
    pub unsafe fn len(self) -> usize {
        // SAFETY: the client keeps the list valid, and the description is still in its box.
        unsafe {
            match self {
                Self::Contiguous(span) => span.len(),
                Self::Scattered(spans) => (*spans).iter().map(|span| span.len()).sum(),
                Self::Described(description) => match description.as_ref() {
                    Description::Generic(packer) => packer.len,
                    Description::OnDevice(spans) => spans.len(),
                },
            }
        }
    }

    /// The buffer, to be read.
    ///
    /// # Safety
    /// The promise about buffers, and its description is not finished before the operation is over.
    #[inline(always)]
    pub unsafe fn source(self, region: Option<&Region>) -> Source<'_> {
        // SAFETY: the bytes, the list and the description all last until the operation is over, as the engine asks.
        let source = unsafe {
            match self {
                Self::Contiguous(span) => Source::contiguous(span),
                Self::Scattered(spans) => Source::scattered(&*spans),
                Self::Described(mut description) => match description.as_mut() {
                    Description::Generic(packer) => Source::packed(NonNull::from(packer)),
                    Description::OnDevice(spans) => Source::on_device(spans),
                },
            }
        };
        region.map_or(source, |region| source.in_region(region))
    }

    /// The buffer, to be written.
    ///
    /// # Safety
    /// The promise about buffers, and its description is not finished before the operation is over.
    #[inline(always)]
    pub unsafe fn sink(self, region: Option<&Region>) -> Sink<'_> {
        // SAFETY: the bytes, the list and the description all last until the operation is over, as the engine asks.
        let sink = unsafe {
            match self {
                Self::Contiguous(span) => Sink::contiguous(span),
                Self::Scattered(spans) => Sink::scattered(&*spans),
                Self::Described(mut description) => match description.as_mut() {
                    Description::Generic(packer) => Sink::unpacked(NonNull::from(packer)),
                    Description::OnDevice(spans) => Sink::on_device(spans),
                },
            }
        };
        region.map_or(sink, |region| sink.in_region(region))
    }
}

/// Frees a description, which ends a generic datatype's state.
///
/// # Safety
/// It is from [`Buffer::description`], and nothing uses it again.
pub unsafe fn finish(description: Option<NonNull<Description>>) {
    if let Some(description) = description {
        std::hint::cold_path();
        // SAFETY: `Buffer::described` leaked this box.
        drop(unsafe { Box::from_raw(description.as_ptr()) });
    }
}

/// The `count` elements of a C array, which may be null if there are none.
///
/// # Safety
/// The promise about parameters: they can be read during `'a`.
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: an array that is not empty is valid for its stated length.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } }
}
