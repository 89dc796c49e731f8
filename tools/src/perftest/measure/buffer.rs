//! Room for messages: a power of two of slots, which iterations take in turn.
//!
//! A peer or a device may write the memory at any time, so it is only ever copied, never borrowed.
#![allow(unsafe_code)]

use std::cell::OnceCell;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use ucp::raw::{DeviceSpans, Sink, Source, Span};
use ucp::{Context, Error, MemoryType, Region, Result};

use crate::perftest::spec::Spec;

/// Where a buffer's slots and fragments lie, before it has memory.
pub struct Shape {
    /// Each fragment's offset in its slot, and its length.
    fragments: Vec<(usize, usize)>,
    pitch: usize,
    slots: usize,
}

impl Shape {
    /// With `scattered` a message has the fragments of `spec`, and otherwise one. All iterations share a slot, as
    /// they do in UCX's tool, unless their contents matter.
    pub fn new(spec: &Spec, scattered: bool) -> Self {
        let lengths = if scattered { spec.fragments.clone() } else { vec![spec.size()] };
        let (mut fragments, mut next, mut end) = (Vec::new(), 0, 0);
        for len in lengths {
            fragments.push((next, len));
            (next, end) = (next + len.max(spec.stride), next + len);
        }
        let slots = if spec.verify { spec.window.next_power_of_two() } else { 1 };
        Self { fragments, pitch: end.max(1).next_multiple_of(64), slots }
    }

    /// How much memory it takes.
    pub fn len(&self) -> usize {
        self.pitch * self.slots
    }
}

pub struct Buffer {
    /// The fragments of the first slot, then those of the second, and so on.
    spans: Vec<Span>,
    fragments: usize,
    pitch: usize,
    last_slot: usize,
    device: Option<OnDevice>,
}

/// What a buffer in a GPU's memory has besides.
struct OnDevice {
    region: Region,
    /// For each slot.
    slots: Vec<DeviceSpans>,
    /// Of the first copy that has failed.
    failure: OnceCell<Error>,
}

impl OnDevice {
    /// Runs `copy` with the offset of `address` in the region.
    #[cold]
    fn copy(&self, address: usize, copy: impl FnOnce(&Region, usize) -> Result<()>) {
        if let Err(error) = copy(&self.region, address - self.region.span().address()) {
            self.failure.get_or_init(|| error);
        }
    }
}

impl Buffer {
    /// Touches every page, so that no measurement pays for faults or reads the shared page of zeros.
    ///
    /// # Safety
    /// `memory` is page-aligned, readable and writable for as long as the buffer lives, and not borrowed.
    pub unsafe fn new(shape: &Shape, memory: Span) -> Self {
        // SAFETY: the caller gives memory that is writable and not borrowed.
        unsafe { ptr::write_bytes(memory.as_ptr(), 0, memory.len()) };
        Self::over(shape, memory)
    }

    /// A buffer in `region`, which has as many bytes as `shape` takes.
    ///
    /// # Safety
    /// The region is new, and lives as long as the buffer.
    pub unsafe fn in_region(shape: &Shape, context: &Context, region: &Region) -> Result<Self> {
        if region.memory_type() == MemoryType::Host {
            // SAFETY: the region's pages are aligned, writable and not borrowed.
            return Ok(unsafe { Self::new(shape, region.span()) });
        }
        let buffer = Self::over(shape, region.span());
        let locate = |slot| Ok(context.locate(buffer.spans(slot), None)?.unwrap_or_default());
        let slots = (0..buffer.slots()).map(locate).collect::<Result<_>>()?;
        Ok(Self {
            device: Some(OnDevice { region: region.clone(), slots, failure: OnceCell::new() }),
            ..buffer
        })
    }

    fn over(shape: &Shape, memory: Span) -> Self {
        let slot =
            |slot| shape.fragments.iter().map(move |&(at, len)| memory.slice(slot * shape.pitch + at, len));
        let spans = (0..shape.slots).flat_map(slot).collect();
        Self {
            spans,
            fragments: shape.fragments.len(),
            pitch: shape.pitch,
            last_slot: shape.slots - 1,
            device: None,
        }
    }

    /// Fails if a copy from or to a GPU has.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.device.as_ref().and_then(|device| device.failure.get()).cloned().map_or(Ok(()), Err)
    }

    pub fn slots(&self) -> u64 {
        self.last_slot as u64 + 1
    }

    #[inline]
    pub fn slot(&self, sequence: u64) -> usize {
        sequence as usize & self.last_slot
    }

    /// Where the iteration's slot starts.
    #[inline]
    pub fn offset(&self, sequence: u64) -> u64 {
        (self.slot(sequence) * self.pitch) as u64
    }

    #[inline]
    pub fn spans(&self, sequence: u64) -> &[Span] {
        &self.spans[self.slot(sequence) * self.fragments..][..self.fragments]
    }

    /// The iteration's message, to be read.
    ///
    /// # Safety
    /// The buffer outlives the operation, and its slot is left alone meanwhile.
    #[inline]
    pub unsafe fn source(&self, sequence: u64) -> Source<'static> {
        // SAFETY: the lists are the buffer's, which the caller keeps.
        unsafe {
            match &self.device {
                Some(device) => Source::on_device(&device.slots[self.slot(sequence)]),
                None => Source::scattered(self.spans(sequence)),
            }
        }
    }

    /// The same, to be written.
    ///
    /// # Safety
    /// As for [`source`](Self::source).
    #[inline]
    pub unsafe fn sink(&self, sequence: u64) -> Sink<'static> {
        // SAFETY: the lists are the buffer's, which the caller keeps.
        unsafe {
            match &self.device {
                Some(device) => Sink::on_device(&device.slots[self.slot(sequence)]),
                None => Sink::scattered(self.spans(sequence)),
            }
        }
    }

    /// Copies `bytes` into the iteration's message from `offset` on, as far as they fit.
    pub fn write(&mut self, sequence: u64, mut offset: usize, mut bytes: &[u8]) {
        for span in self.spans(sequence) {
            let skipped = offset.min(span.len());
            let (now, later) = bytes.split_at(bytes.len().min(span.len() - skipped));
            match &self.device {
                Some(device) => device.copy(span.address() + skipped, |region, at| region.write(at, now)),
                // SAFETY: the range is within the span, which is writable by the promise to `new`.
                None => unsafe {
                    ptr::copy_nonoverlapping(now.as_ptr(), span.as_ptr().add(skipped), now.len())
                },
            }
            (offset, bytes) = (offset - skipped, later);
        }
    }

    /// Fills `out` from the start of the iteration's message.
    #[inline]
    pub fn read(&self, sequence: u64, mut out: &mut [u8]) {
        for span in self.spans(sequence) {
            let (now, later) = out.split_at_mut(out.len().min(span.len()));
            match &self.device {
                Some(device) => device.copy(span.address(), |region, at| region.read(at, now)),
                // SAFETY: the range is within the span, which is readable by the promise to `new`.
                None => unsafe { ucs::mem::copy(span.as_ptr(), now.as_mut_ptr(), now.len()) },
            }
            out = later;
        }
    }

    /// Where the last byte of the first slot's message is. That is not empty.
    #[inline]
    fn last_byte(&self) -> *mut u8 {
        let last = self.spans(0).iter().rfind(|span| !span.is_empty()).expect("a message with bytes");
        last.as_ptr().wrapping_add(last.len() - 1)
    }

    /// Sets that byte. The put that follows on this thread is what reads it.
    #[inline]
    pub fn set_mark(&mut self, mark: u8) {
        match &self.device {
            Some(device) => device.copy(self.last_byte().addr(), |region, at| region.write(at, &[mark])),
            // SAFETY: the byte is within a span, which is writable by the promise to `new`.
            None => unsafe { AtomicU8::from_ptr(self.last_byte()) }.store(mark, Ordering::Relaxed),
        }
    }

    #[inline]
    pub fn mark(&self) -> u8 {
        let Some(device) = &self.device else {
            // SAFETY: the byte is within a span, which is readable by the promise to `new`.
            // Acquire: pairs with the flush that a verifying counterpart does between the payload and the mark.
            return unsafe { AtomicU8::from_ptr(self.last_byte()) }.load(Ordering::Acquire);
        };
        let mut mark = [0];
        device.copy(self.last_byte().addr(), |region, at| region.read(at, &mut mark));
        mark[0]
    }

    /// The word at the start, on which a peer's atomic operations work.
    #[inline]
    pub fn first_word(&self) -> u64 {
        // SAFETY: the memory is aligned and at least a pitch long, and the CPU can touch any that takes atomic operations.
        let word = unsafe { AtomicU64::from_ptr(self.spans[0].as_ptr().cast()) };
        // Nothing else is read on the strength of it, so it needs no ordering.
        word.load(Ordering::Relaxed)
    }
}
