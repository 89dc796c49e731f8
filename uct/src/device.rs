//! Memory that an accelerator's copies reach, and the CPU may not.
//!
//! A copy may end after the call that has started it. It needs no help to end, and copies that go one way end in order.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;
use ucs::Status;
use ucs::mem::{MemoryType, Span};

use crate::cuda;

/// The bytes that are staged by one copy.
pub const FRAGMENT: usize = 512 << 10;

/// Where a copy's bytes come from and go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyKind {
    /// From the device.
    ToHost,
    /// From the host.
    ToDevice,
    /// From and to devices.
    BetweenDevices,
}

/// One allocation on a device. Any thread may call it.
pub trait DeviceMemory: Send + Sync {
    /// What kind of memory it is.
    fn memory_type(&self) -> MemoryType;

    /// Whether the CPU can touch it too.
    fn is_host_accessible(&self) -> bool {
        false
    }

    /// Room for at least `len` bytes in host memory that its copies reach fast, if there is any to spare.
    fn pinned_fragment(&self, _len: usize) -> Option<Arc<dyn Fragment>> {
        None
    }

    /// Starts a copy to the first span of each of `pairs` from the second, which is as long. One of the two lies in this
    /// allocation. They all end as one.
    ///
    /// # Errors
    /// If the copy has not started, or is over.
    ///
    /// # Safety
    /// Each first span is writable and each second readable, and they are left alone until the result has been dropped.
    unsafe fn start_copy(
        &self,
        kind: CopyKind,
        pairs: &[(Span, Span)],
    ) -> Result<Box<dyn DeviceCopy>, Status>;

    /// Waits until the copies that have been started on it are over.
    fn synchronize(&self);

    /// The allocation, if it is CUDA's.
    fn as_cuda(&self) -> Option<&cuda::Allocation> {
        None
    }
}

/// A copy that has been started. Dropping it waits for its end.
pub trait DeviceCopy: Send {
    /// How it has ended, if it has.
    fn poll(&mut self) -> Option<Result<(), Status>>;

    /// Waits for its end.
    ///
    /// # Errors
    /// Why it has failed.
    fn wait(&mut self) -> Result<(), Status> {
        loop {
            match self.poll() {
                Some(result) => return result,
                None => std::thread::yield_now(),
            }
        }
    }
}

/// Host memory through which a device's bytes are staged.
pub trait Fragment: Send + Sync {
    /// Its bytes, which are readable and writable for as long as it lives.
    fn span(&self) -> Span;
}

/// A fragment that is not pinned.
struct Pageable {
    span: Span,
    _bytes: Vec<u8>,
}

impl Fragment for Pageable {
    fn span(&self) -> Span {
        self.span
    }
}

/// Spans that make up one buffer, each with its allocation unless it is the host's.
#[derive(Clone, Default)]
pub struct DeviceSpans(SmallVec<[Part; 1]>);

#[derive(Clone)]
struct Part {
    /// Where it ends in the buffer.
    end: usize,
    span: Span,
    memory: Option<Arc<dyn DeviceMemory>>,
}

impl DeviceSpans {
    /// Adds a span at the end.
    #[doc(hidden)]
    pub fn push(&mut self, span: Span, memory: Option<Arc<dyn DeviceMemory>>) {
        self.0.push(Part { end: self.len() + span.len(), span, memory });
    }

    /// The bytes in all spans.
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |part| part.end)
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first allocation.
    #[doc(hidden)]
    pub fn memory(&self) -> Option<&Arc<dyn DeviceMemory>> {
        self.0.iter().find_map(|part| part.memory.as_ref())
    }

    /// The type of the first span that is not the host's.
    pub fn memory_type(&self) -> MemoryType {
        self.memory().map_or(MemoryType::Host, |memory| memory.memory_type())
    }

    /// Its span and the allocation of that, if it has no other.
    #[doc(hidden)]
    pub fn only(&self) -> Option<(Span, &dyn DeviceMemory)> {
        let [Part { span, memory: Some(memory), .. }] = &self.0[..] else { return None };
        Some((*span, &**memory))
    }

    /// Room to stage `len` of its bytes.
    ///
    /// # Errors
    /// `NoMemory`.
    #[doc(hidden)]
    pub fn fragment(&self, len: usize) -> Result<Arc<dyn Fragment>, Status> {
        if let Some(pinned) = self.memory().and_then(|memory| memory.pinned_fragment(len)) {
            return Ok(pinned);
        }
        let mut bytes = <u8 as zerocopy::FromZeros>::new_vec_zeroed(len).map_err(|_| Status::NoMemory)?;
        Ok(Arc::new(Pageable { span: Span::of_mut(&mut bytes), _bytes: bytes }))
    }

    /// Starts to copy its bytes at `offset` to `host`, or the other way. The CPU copies those that are the host's at once.
    ///
    /// # Errors
    /// If a copy has not started. Those before it are then over.
    ///
    /// # Safety
    /// Both sides can be read or written as `kind` needs, and are left alone until the result has been dropped.
    #[doc(hidden)]
    pub unsafe fn start_copies(&self, kind: CopyKind, offset: usize, host: Span) -> Result<Copies, Status> {
        let (mut copies, first) = (Copies::default(), self.0.partition_point(|part| part.end <= offset));
        let parts = self.0[first..].iter().filter(|part| !part.span.is_empty());
        let mut parts = parts.take_while(|part| part.end - part.span.len() < offset + host.len()).peekable();
        let mut pairs = SmallVec::<[_; 1]>::new();
        while let Some(Part { end, span, memory }) = parts.next() {
            let start = offset.max(end - span.len());
            let len = (offset + host.len()).min(*end) - start;
            let (ours, theirs) =
                (span.slice(span.len() - (end - start), len), host.slice(start - offset, len));
            let (to, from) = if kind == CopyKind::ToHost { (theirs, ours) } else { (ours, theirs) };
            let Some(memory) = memory else {
                // SAFETY: the caller promises both sides, which are equally long.
                unsafe { ucs::mem::copy(from.as_ptr(), to.as_ptr(), len) };
                continue;
            };
            pairs.extend((len > 0).then_some((to, from)));
            let goes_on =
                parts.peek().and_then(|next| next.memory.as_ref()).is_some_and(|it| Arc::ptr_eq(it, memory));
            if !goes_on && !pairs.is_empty() {
                // SAFETY: the caller promises both sides, which are equally long.
                copies.running.push(unsafe { memory.start_copy(kind, &std::mem::take(&mut pairs)) }?);
            }
        }
        Ok(copies)
    }
}

impl fmt::Debug for DeviceSpans {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceSpans({} bytes in {} parts)", self.len(), self.0.len())
    }
}

/// Copies that count as one.
#[derive(Default)]
pub struct Copies {
    running: SmallVec<[Box<dyn DeviceCopy>; 1]>,
    failure: Option<Status>,
}

impl Copies {
    /// Whether a poll has found them all over.
    pub fn are_over(&self) -> bool {
        self.running.is_empty()
    }
}

impl DeviceCopy for Copies {
    fn poll(&mut self) -> Option<Result<(), Status>> {
        while let Some(copy) = self.running.last_mut() {
            self.failure = copy.poll()?.err().or(self.failure);
            self.running.pop();
        }
        Some(self.failure.map_or(Ok(()), Err))
    }
}
