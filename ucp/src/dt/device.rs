//! Memory that the CPU cannot touch, and staging it through host memory a fragment at a time.
//!
//! A device's copy may finish after the call that started it. Its fragment stays put until then.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::NonNull;

use ucs::Status;
use ucs::mem::{MemoryType, Span};

/// A source is staged in fragments of this length, and so many ahead of the wire.
const FRAGMENT: usize = 512 << 10;
const DEPTH: usize = 4;
/// A sink has at most so many of the wire's fragments in flight.
const MOST_WRITES: usize = 64;

/// A buffer that only its device's copies reach. They end in the order started, and with no help from any worker.
///
/// The [stand-in](crate::raw::Attended) calls it too, on its own thread.
pub trait DeviceMemory {
    /// What kind of memory it is.
    fn memory_type(&self) -> MemoryType;

    /// How many bytes it has.
    fn size(&self) -> usize;

    /// Starts to copy the bytes at `offset` to `host`.
    ///
    /// # Errors
    /// If the copy has not started.
    ///
    /// # Safety
    /// `host` is writable, and is left alone until [`poll`](Self::poll) has reported the copy.
    unsafe fn start_read(&mut self, offset: usize, host: Span) -> Result<(), Status>;

    /// Starts to copy `host` to `offset`.
    ///
    /// # Errors
    /// If the copy has not started.
    ///
    /// # Safety
    /// `host` is readable, and is left alone until [`poll`](Self::poll) has reported the copy.
    unsafe fn start_write(&mut self, offset: usize, host: Span) -> Result<(), Status>;

    /// How the oldest copy that has not been reported has ended, if it has. It then touches `host` no more.
    fn poll(&mut self) -> Option<Result<(), Status>>;
}

/// How far a buffer's copies have got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Copied {
    /// A sink has all that was written to it, or a source's next bytes can be read.
    Done,
    InFlight,
}

/// The fragments between a device's buffer and the wire. Dropping it waits for its copies.
pub(super) struct Staging {
    /// Promised until its request is over.
    device: NonNull<dyn DeviceMemory>,
    /// Oldest first. Only a source keeps any whose copies are over.
    fragments: VecDeque<Vec<u8>>,
    /// How many of the last of them are being copied.
    in_flight: usize,
    /// For a source: where its next fragment starts, and how much of the first has been read.
    reading: Option<(usize, usize)>,
    result: Result<(), Status>,
}

// SAFETY: whoever promised the device's buffer to an engine promised it to whichever thread has the engine.
unsafe impl Send for Staging {}

impl Staging {
    /// # Safety
    /// The value behind `device` is valid, and otherwise left alone, for as long as this lives.
    pub unsafe fn new(device: NonNull<dyn DeviceMemory>) -> Self {
        Self { device, fragments: VecDeque::new(), in_flight: 0, reading: None, result: Ok(()) }
    }

    fn device(&mut self) -> &mut dyn DeviceMemory {
        // SAFETY: `new` was promised that the value is valid, and that nothing else uses it.
        unsafe { self.device.as_mut() }
    }

    /// Has `start` begin a copy on a new fragment of `len` bytes, unless a copy has failed.
    fn start(
        &mut self,
        len: usize,
        start: impl FnOnce(&mut dyn DeviceMemory, &mut [u8]) -> Result<(), Status>,
    ) {
        self.result = self.result.and_then(|()| {
            let mut fragment =
                <u8 as zerocopy::FromZeros>::new_vec_zeroed(len).map_err(|_| Status::NoMemory)?;
            start(self.device(), &mut fragment)?;
            self.fragments.push_back(fragment);
            self.in_flight += 1;
            Ok(())
        });
    }

    /// Starts to copy `bytes` to `offset`. With too many copies in flight, it first waits for one.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        while self.poll() == Ok(Copied::InFlight) && self.in_flight >= MOST_WRITES {
            std::hint::spin_loop();
        }
        self.start(bytes.len(), |device, fragment| {
            fragment.copy_from_slice(bytes);
            // SAFETY: the fragment's bytes are kept, and left alone, until its copy has been reported.
            unsafe { device.start_write(offset, Span::of(fragment)) }
        });
    }

    /// Starts to copy the next of a source's first `len` bytes, as far ahead as it may.
    pub fn read_ahead(&mut self, len: usize) {
        let (mut offset, read) = self.reading.unwrap_or_default();
        while offset < len && self.fragments.len() < DEPTH && self.result.is_ok() {
            let count = FRAGMENT.min(len - offset);
            // SAFETY: the fragment's bytes are kept, and left alone, until its copy has been reported.
            self.start(count, |device, fragment| unsafe {
                device.start_read(offset, Span::of_mut(fragment))
            });
            offset += count;
        }
        self.reading = Some((offset, read));
    }

    /// Copies a source's next bytes into `out`, up to the end of their fragment, and returns how many.
    pub fn read(&mut self, out: &mut [u8]) -> Result<usize, Status> {
        self.result?;
        let has_arrived = self.fragments.len() > self.in_flight;
        let (Some(fragment), Some((_, read)), true) =
            (self.fragments.front(), &mut self.reading, has_arrived)
        else {
            return Ok(0);
        };
        let count = out.len().min(fragment.len() - *read);
        out[..count].copy_from_slice(&fragment[*read..][..count]);
        *read += count;
        if *read == fragment.len() {
            *read = 0;
            self.fragments.pop_front();
        }
        Ok(count)
    }

    /// Takes the reports of the copies that are over. A failure is told only once none is in flight.
    pub fn poll(&mut self) -> Result<Copied, Status> {
        while self.in_flight > 0
            && let Some(result) = self.device().poll()
        {
            (self.in_flight, self.result) = (self.in_flight - 1, self.result.and(result));
            self.fragments.pop_front_if(|_| self.reading.is_none());
        }
        let can_be_read = self.result.is_ok() && self.fragments.len() > self.in_flight;
        if self.in_flight == 0 || can_be_read {
            self.result.map(|()| Copied::Done)
        } else {
            Ok(Copied::InFlight)
        }
    }

    /// Waits until no copy is in flight.
    pub fn wait(&mut self) -> Result<(), Status> {
        while self.in_flight > 0 {
            _ = self.poll();
            std::hint::spin_loop();
        }
        self.result
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        _ = self.wait();
    }
}
