//! A position in the user's data.
//!
//! A cursor exists only for memory that was promised to the engine, and never leaves its first `len` bytes.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use ucs::Status;
use ucs::mem::{Copier, MemoryType, Reuse, Span, SpanList, copy};
use uct::Slot;
use uct::cuda::{Cuda, Export, Import};
use uct::device::{CopyKind, DeviceCopy, DeviceMemory};

use super::staging::OnDevice;
use super::tee::Tee;
use super::{Pack, Unpack};
use crate::mem::Memory;

#[derive(Clone, Copy)]
pub(super) enum Shape {
    Contiguous(*mut u8),
    /// The span that holds the next byte, and how far into it that is.
    Scattered {
        span: *const Span,
        skip: usize,
    },
    Packed(NonNull<dyn Pack>),
    Unpacked(NonNull<dyn Unpack>),
    /// The CPU may not touch it, so [`Cursor::rest`] has no span for it.
    Device(OnDevice),
    /// The tee lives until its receive is over.
    Teed(*mut Tee),
}

#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    shape: Shape,
    len: usize,
    /// Bytes read or written so far. Those that a full sink dropped count too.
    offset: usize,
}

// SAFETY: whoever promised the memory to an engine promised it to whichever thread has the engine.
unsafe impl Send for Cursor {}

/// The contiguous bytes that a cursor has yet to reach, in two words.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Room(Span);

impl Room {
    #[inline]
    pub fn cursor(self) -> Cursor {
        Cursor::new(Shape::Contiguous(self.0.as_ptr()), self.0.len())
    }
}

impl Cursor {
    pub const EMPTY: Self = Self::new(Shape::Contiguous(ptr::null_mut()), 0);

    #[inline]
    pub(super) const fn new(shape: Shape, len: usize) -> Self {
        Self { shape, len, offset: 0 }
    }

    /// Stands for `len` bytes that are moved in another way. None is left to read or write.
    pub const fn spent(len: usize) -> Self {
        Self { shape: Shape::Scattered { span: ptr::null(), skip: 0 }, len, offset: len }
    }

    /// A cursor on memory of the engine's own, or of a region.
    ///
    /// # Safety
    /// The memory is valid whenever the cursor is used.
    pub(super) unsafe fn over(span: Span) -> Self {
        Self::new(Shape::Contiguous(span.as_ptr()), span.len())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    #[inline]
    pub fn remaining(&self) -> usize {
        self.len.saturating_sub(self.offset)
    }

    /// The bytes still to come, if the data is contiguous.
    #[inline]
    pub fn rest(&self) -> Option<Span> {
        match self.shape {
            Shape::Contiguous(start) => Some(Span::new(start.wrapping_add(self.offset), self.remaining())),
            _ => None,
        }
    }

    #[inline]
    pub fn room(&self) -> Option<Room> {
        self.rest().map(Room)
    }

    /// The same data, as a device's if it is contiguous and `memory` is a device's and holds it.
    #[inline]
    pub(super) fn in_memory(self, memory: &Memory) -> Self {
        let Some(spans) = &memory.device else { return self };
        self.whole().filter(|&span| memory.span.contains(span)).map_or(self, |span| {
            let start = span.address() - memory.span.address();
            Self { shape: Shape::Device(OnDevice { spans: spans.into(), start }), ..self }
        })
    }

    pub fn memory_type(&self) -> MemoryType {
        self.device().map_or(MemoryType::Host, |device| device.spans().memory_type())
    }

    #[inline]
    pub(super) fn device(&self) -> Option<&OnDevice> {
        if let Shape::Device(device) = &self.shape { Some(device) } else { None }
    }

    /// The addresses of the bytes still to come and their allocation, if they are contiguous and a device's.
    #[inline]
    pub fn on_device(&self) -> Option<(Span, &dyn DeviceMemory)> {
        let device = self.device()?;
        let (span, memory) = device.spans().only()?;
        Some((span.get(device.start + self.offset.min(self.len), self.remaining())?, memory))
    }

    /// The addresses of the bytes still to come if they are contiguous, whoever can touch them.
    #[inline]
    pub fn addresses(&self) -> Option<Span> {
        self.rest().or_else(|| self.on_device().map(|(span, _)| span))
    }

    /// As many bytes as it has yet to reach, at `address` of a peer's buffer, if a GPU can copy between the two.
    pub fn import(&self, cuda: &Cuda, export: &Export, address: u64) -> Option<Import> {
        let (span, memory) = self.on_device().filter(|(span, _)| !span.is_empty())?;
        cuda.import(export, (address, span.len()), memory.as_cuda()?)
    }

    /// Starts to copy the bytes still to come from `import`, or with `is_put` to it.
    ///
    /// # Safety
    /// The result is dropped before `import` is, and while the data is promised.
    pub(super) unsafe fn start_ipc(
        &self,
        import: &Import,
        is_put: bool,
    ) -> Result<Box<dyn DeviceCopy>, Status> {
        let fits = |(span, _): &(Span, _)| span.len() == import.span().len();
        let (ours, memory) = self.on_device().filter(fits).ok_or(Status::InvalidParam)?;
        let (to, from) = if is_put { (import.span(), ours) } else { (ours, import.span()) };
        // SAFETY: the two are equally long, and the caller keeps both.
        unsafe { memory.start_copy(CopyKind::BetweenDevices, &[(to, from)]) }
    }

    /// Makes such a copy, and waits for its end.
    pub fn copy_by_ipc(&self, import: &Import, is_put: bool) -> Result<(), Status> {
        // SAFETY: the copy ends here.
        unsafe { self.start_ipc(import, is_put) }?.wait()
    }

    /// Whether using it may run the user's code.
    #[inline]
    pub fn calls_back(&self) -> bool {
        matches!(self.shape, Shape::Packed(_) | Shape::Unpacked(_) | Shape::Teed(_))
    }

    /// Whether what is written to it cannot be read back.
    #[inline(always)]
    pub fn is_opaque(&self) -> bool {
        matches!(self.shape, Shape::Unpacked(_) | Shape::Teed(_))
    }

    /// How a transfer of `len` bytes has ended, whose copies ended with `result`. A [tee](super::tee) puts a failure
    /// off until now.
    #[inline]
    pub fn outcome(&self, len: usize, result: Result<(), Status>) -> Result<(), Status> {
        // SAFETY: the receive is not over, so its tee lives.
        let teed = if let Shape::Teed(tee) = self.shape { unsafe { &*tee }.verdict() } else { Ok(()) };
        result.and(teed).and(if len > self.len { Err(Status::Truncated) } else { Ok(()) })
    }

    /// A copy of the next `len` bytes of a sink, or of as many as there are.
    ///
    /// # Errors
    /// `NoMemory`, or `Unsupported` if it is [opaque](Self::is_opaque).
    pub fn read_back(mut self, len: usize) -> Result<Vec<u8>, Status> {
        if self.is_opaque() {
            return Err(Status::Unsupported);
        }
        let mut bytes = <u8 as zerocopy::FromZeros>::new_vec_zeroed(len.min(self.remaining()))
            .map_err(|_| Status::NoMemory)?;
        self.read(&mut bytes).map(|_| bytes)
    }

    /// All of the data, if it is contiguous.
    pub fn whole(&self) -> Option<Span> {
        Self { offset: 0, ..*self }.rest()
    }

    /// Passes over bytes that are moved in another way.
    #[inline]
    pub fn skip(&mut self, count: usize) {
        if let Shape::Scattered { .. } = self.shape {
            std::hint::cold_path();
            self.walk(count.min(self.remaining()), |_, _| {});
        }
        self.offset += count;
    }

    /// The next `count` bytes, or as many as there are, unless the CPU has no addresses for them.
    pub(super) fn next_spans(mut self, count: usize) -> Option<SpanList> {
        let count = count.min(self.remaining());
        let Shape::Scattered { .. } = self.shape else {
            return Some(SpanList::from_iter([self.rest()?.slice(0, count)]));
        };
        let mut spans = Vec::new();
        self.walk(count, |span, _| spans.push(span));
        Some(SpanList::from_iter(spans))
    }

    /// How many of the next `most` scattered bytes lie in spans that have `least` bytes on average.
    pub fn long_spans(&self, most: usize, least: usize) -> usize {
        /// So many short ones, such as headers, do not count.
        const SPARE: usize = 4;

        let Shape::Scattered { span, skip } = self.shape else { return 0 };
        let (most, mut end, mut count) = (most.min(self.remaining()), 0, 0_usize);
        while end < skip + most && count.saturating_sub(SPARE) * least <= end {
            // SAFETY: bytes remain, so the promised list has not ended.
            (end, count) = (end + unsafe { *span.add(count) }.len(), count + 1);
        }
        end.saturating_sub(skip).min(most)
    }

    /// Goes back to the start of contiguous data.
    pub fn rewind(&mut self) {
        debug_assert!(self.addresses().is_some());
        self.offset = 0;
    }

    /// Ends the data at `len`, if it is longer.
    pub fn limit(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Fills `slot` with `header_len` bytes that `write_header` makes, then `prefix`, and then the bytes still to come.
    /// It stays where it is.
    ///
    /// # Panics
    /// Unless the data is contiguous, and the three are together as long as the slot.
    #[inline(always)]
    pub fn fill_slot(
        &self,
        slot: &mut impl Slot,
        header_len: usize,
        write_header: impl FnOnce(&mut [u8]),
        prefix: &[u8],
    ) {
        let (body, head_len) = (self.rest().expect("contiguous data"), header_len + prefix.len());
        assert!(slot.bytes().len() == head_len + body.len(), "a slot as long as its message");
        // SAFETY: the body is promised memory that is not the transport's, and with the head it fills the slot. The
        // head's last bytes are as many as the prefix has.
        unsafe {
            slot.write(
                head_len,
                #[inline(always)]
                |head| {
                    write_header(&mut head[..header_len]);
                    if !prefix.is_empty() {
                        copy(prefix.as_ptr(), head.as_mut_ptr().add(header_len), prefix.len());
                    }
                },
                body,
            );
        }
    }

    /// Copies the next bytes into `out`, and returns how many. Only a callback may stop short.
    #[inline(always)]
    pub fn read(&mut self, out: &mut [u8]) -> Result<usize, Status> {
        let mut count = out.len().min(self.remaining());
        match self.shape {
            // SAFETY: `count` bytes remain, in promised memory that is not the transport's.
            Shape::Contiguous(start) => unsafe {
                copy(start.wrapping_add(self.offset), out.as_mut_ptr(), count)
            },
            _ => count = self.read_scattered(&mut out[..count])?,
        }
        self.offset += count;
        Ok(count)
    }

    /// The same, by `copier` if there is one and the CPU can reach the data.
    #[inline(always)]
    pub fn read_by(&mut self, copier: Option<Copier>, out: &mut [u8]) -> Result<usize, Status> {
        let count = out.len().min(self.remaining());
        match (copier, self.shape) {
            // SAFETY: `count` bytes remain, in promised memory that is not the transport's.
            (Some(copier), Shape::Contiguous(start)) => unsafe {
                copier(start.wrapping_add(self.offset), out.as_mut_ptr(), count)
            },
            (Some(copier), Shape::Scattered { .. }) => self.read_gathered(copier, &mut out[..count]),
            _ => return self.read(out),
        }
        self.offset += count;
        Ok(count)
    }

    /// Copies in as much of `bytes` as fits. After an error, all further bytes are dropped.
    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Status> {
        let count = bytes.len().min(self.remaining());
        let mut result = Ok(());
        match self.shape {
            // SAFETY: `count` bytes remain, in promised memory that is not the transport's.
            Shape::Contiguous(start) => unsafe {
                copy(bytes.as_ptr(), start.wrapping_add(self.offset), count)
            },
            _ => result = self.write_scattered(&bytes[..count]),
        }
        self.offset += bytes.len();
        result
    }

    /// The same, in the way that `reuse` finds best.
    #[inline]
    pub fn write_noting(&mut self, bytes: &[u8], reuse: &mut Reuse) -> Result<(), Status> {
        let room = self.rest().and_then(|rest| rest.get(0, bytes.len()));
        let Some((room, copier)) = room.and_then(|room| Some((room, reuse.copier(room)?))) else {
            return self.write(bytes);
        };
        // SAFETY: the room is as long as the bytes, in promised memory that is not the transport's.
        unsafe { copier(bytes.as_ptr(), room.as_ptr(), room.len()) };
        self.offset += bytes.len();
        Ok(())
    }

    /// Fills `out` from scattered data by a `copier` that is good only for long runs.
    #[inline(never)]
    fn read_gathered(&mut self, copier: Copier, out: &mut [u8]) {
        let mut room = [MaybeUninit::<u8>::uninit(); 16 << 10];
        for part in out.chunks_mut(room.len()) {
            let room = room.as_mut_ptr().cast::<u8>();
            // SAFETY: each run is promised memory, and together they fill as much of the room as the part has.
            unsafe {
                self.walk(part.len(), |run, at| copy(run.as_ptr(), room.add(at), run.len()));
                copier(room, part.as_mut_ptr(), part.len());
            }
        }
    }

    #[inline(never)]
    fn read_scattered(&mut self, out: &mut [u8]) -> Result<usize, Status> {
        if let Some(device) = self.device() {
            // SAFETY: `out` is borrowed until the copies have ended.
            unsafe { device.start_copies(CopyKind::ToHost, self.offset, Span::of_mut(out)) }?.wait()?;
            return Ok(out.len());
        }
        let Shape::Packed(mut pack) = self.shape else {
            // SAFETY: each run is promised memory, and `at + run.len()` is within `out`.
            self.walk(out.len(), |run, at| unsafe { copy(run.as_ptr(), out[at..].as_mut_ptr(), run.len()) });
            return Ok(out.len());
        };
        if out.is_empty() {
            return Ok(0);
        }
        // What the transport's memory last held may be another peer's message.
        out.fill(0);
        // SAFETY: the value is promised, and nothing else uses it meanwhile.
        let count = unsafe { pack.as_mut() }.pack(self.offset, out)?;
        if (1..=out.len()).contains(&count) { Ok(count) } else { Err(Status::InvalidParam) }
    }

    #[inline(never)]
    fn write_scattered(&mut self, bytes: &[u8]) -> Result<(), Status> {
        if let Shape::Teed(tee) = self.shape {
            // SAFETY: the receive is not over, so its tee lives, and only this cursor uses it.
            unsafe { &mut *tee }.write(bytes);
            return Ok(());
        } else if let Some(device) = self.device() {
            // With no request to keep the copies, they are waited for.
            // SAFETY: `bytes` are borrowed until the copies have ended.
            return unsafe { device.start_copies(CopyKind::ToDevice, self.offset, Span::of(bytes)) }?.wait();
        } else if bytes.is_empty() {
            return Ok(());
        }
        let Shape::Unpacked(mut unpack) = self.shape else {
            // SAFETY: each run is promised memory, and `at + run.len()` is within `bytes`.
            self.walk(bytes.len(), |run, at| unsafe { copy(bytes[at..].as_ptr(), run.as_ptr(), run.len()) });
            return Ok(());
        };
        // SAFETY: the value is promised, and nothing else uses it meanwhile.
        unsafe { unpack.as_mut() }.unpack(self.offset, bytes).inspect_err(|_| self.len = 0)
    }

    /// Gives `each` the runs of the next `count` scattered bytes, and how many came before each.
    fn walk(&mut self, count: usize, mut each: impl FnMut(Span, usize)) {
        let Shape::Scattered { span, skip } = &mut self.shape else {
            unreachable!("sources and sinks never swap")
        };
        let mut done = 0;
        while done < count {
            // SAFETY: bytes remain, so the promised list has not ended.
            let current = unsafe { **span };
            let len = (current.len() - *skip).min(count - done);
            each(current.slice(*skip, len), done);
            done += len;
            *skip += len;
            if *skip == current.len() {
                (*span, *skip) = (span.wrapping_add(1), 0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::dt::{Sink, Source, Span};

    #[test]
    fn fragments_of_any_size_cross_spans_and_skip_empty_ones() {
        let bytes: Vec<u8> = (0..20).collect();
        for run in 1..=21 {
            let (mut first, mut second) = ([0; 7], [0; 11]);
            let from = [Span::of(&bytes[..3]), Span::EMPTY, Span::of(&bytes[3..]), Span::EMPTY];
            let to = [Span::EMPTY, Span::of_mut(&mut first), Span::of_mut(&mut second)];
            // SAFETY: the lists and their bytes outlive the cursors.
            let (mut source, mut sink) =
                unsafe { (Source::scattered(&from).cursor, Sink::scattered(&to).cursor) };
            while source.remaining() > 0 {
                let mut buffer = vec![0; run];
                let count = source.read(&mut buffer).unwrap();
                sink.write(&buffer[..count]).unwrap();
            }
            assert_eq!([&first[..], &second].concat(), bytes[..18]);
            assert_eq!(sink.offset(), 20);
        }
    }
}
