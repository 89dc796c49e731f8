//! Room for messages: a power of two of slots, which iterations take in turn.
//!
//! A peer or a device may write the memory at any time, so it is only ever copied, never borrowed.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use ucs::mem::Span;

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
}

impl Buffer {
    /// Touches every page, so that no measurement pays for faults or reads the shared page of zeros.
    ///
    /// # Safety
    /// `memory` is page-aligned, readable and writable for as long as the buffer lives, and not borrowed.
    pub unsafe fn new(shape: &Shape, memory: Span) -> Self {
        // SAFETY: the caller gives memory that is writable and not borrowed.
        unsafe { ptr::write_bytes(memory.as_ptr(), 0, memory.len()) };
        let slot =
            |slot| shape.fragments.iter().map(move |&(at, len)| memory.slice(slot * shape.pitch + at, len));
        let spans = (0..shape.slots).flat_map(slot).collect();
        Self { spans, fragments: shape.fragments.len(), pitch: shape.pitch, last_slot: shape.slots - 1 }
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

    /// Copies `bytes` into the iteration's message from `offset` on, as far as they fit.
    pub fn write(&mut self, sequence: u64, mut offset: usize, mut bytes: &[u8]) {
        for span in self.spans(sequence) {
            let skipped = offset.min(span.len());
            let (now, later) = bytes.split_at(bytes.len().min(span.len() - skipped));
            // SAFETY: the range is within the span, which is writable by the promise to `new`.
            unsafe { ptr::copy_nonoverlapping(now.as_ptr(), span.as_ptr().add(skipped), now.len()) };
            (offset, bytes) = (offset - skipped, later);
        }
    }

    /// Fills `out` from the start of the iteration's message.
    #[inline]
    pub fn read(&self, sequence: u64, mut out: &mut [u8]) {
        for span in self.spans(sequence) {
            let (now, later) = out.split_at_mut(out.len().min(span.len()));
            // SAFETY: the range is within the span, which is readable by the promise to `new`.
            unsafe { ucs::mem::copy(span.as_ptr(), now.as_mut_ptr(), now.len()) };
            out = later;
        }
    }

    /// The last byte of the first slot's message, which is not empty.
    #[inline]
    pub fn last_byte(&self) -> &AtomicU8 {
        let last = self.spans(0).iter().rfind(|span| !span.is_empty()).expect("a message with bytes");
        // SAFETY: the byte is within the span, which outlives the borrow by the promise to `new`.
        unsafe { AtomicU8::from_ptr(last.as_ptr().add(last.len() - 1)) }
    }

    /// The word at the start, on which a peer's atomic operations work.
    #[inline]
    pub fn first_word(&self) -> u64 {
        // SAFETY: the memory is aligned and at least a pitch long, by the promise to `new`.
        let word = unsafe { AtomicU64::from_ptr(self.spans[0].as_ptr().cast()) };
        // Nothing else is read on the strength of it, so it needs no ordering.
        word.load(Ordering::Relaxed)
    }
}
