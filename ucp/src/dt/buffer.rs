//! A request's data, with whatever keeps it valid, and the posts that lend it to a transport.
//!
//! A request keeps its buffer until each of its posts has completed. That is what makes lending the bytes sound.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use ucs::Status;
use ucs::mem::{Access, Copier, Gate, Reuse, Span, SpanList};
use uct::cuda::Import;
use uct::device::{DeviceSpans, Fragment};
use uct::{
    AnyEp, Direction, Ep, Local, Md, Post, RegisterFlags, RegisterRequest, Registration, Remote, Token,
};

use super::staging::Staging;
use super::{Copied, Cursor, Sink};
use crate::mem::{ByAddress, Context, Memory, Region, register};

/// Scattered data whose spans are shorter than this on average is filled faster by a copy than by the kernel.
const LEAST_PLACED_SPAN: usize = 128;

pub(crate) struct Buffer {
    cursor: Cursor,
    /// Before `memory`, so that its registration goes first.
    extras: Option<Box<Extras>>,
    /// The region that the bytes lie in.
    memory: Option<Arc<Memory>>,
    /// Whether they are moved for a peer, so that their owner may unmap them at any time.
    is_gated: bool,
}

#[derive(Default)]
struct Extras {
    registration: Option<Registration>,
    /// The bytes, if they are the engine's own.
    owned: Vec<u8>,
    /// The copies of a device's bytes, from the first on.
    staging: Option<Staging>,
    /// The bytes, if they are part of another buffer's staging.
    _fragment: Option<Arc<dyn Fragment>>,
    /// The list that the cursor walks, if it is the buffer's own. It is on the heap, and outlives the staging.
    _list: (Vec<Span>, Vec<DeviceSpans>),
    /// What stands before the bytes, in place of their region's gate.
    gate: Option<Arc<Gate>>,
}

/// The bytes of a buffer that the rest of a message is to be read into.
pub(crate) struct Placement(SpanList);

impl From<Cursor> for Buffer {
    #[inline]
    fn from(cursor: Cursor) -> Self {
        Self::in_memory(cursor, None)
    }
}

impl Deref for Buffer {
    type Target = Cursor;

    #[inline]
    fn deref(&self) -> &Cursor {
        &self.cursor
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut Cursor {
        &mut self.cursor
    }
}

impl Buffer {
    /// The user's data, which keeps `region` alive if it does lie there.
    #[inline]
    pub fn new(cursor: Cursor, region: Option<&Region>, context: &Context) -> Self {
        Self::in_memory(cursor, region.and_then(|region| region.memory_holding(cursor.addresses()?, context)))
    }

    #[inline]
    fn in_memory(cursor: Cursor, memory: Option<Arc<Memory>>) -> Self {
        Self { cursor, extras: None, memory, is_gated: false }
    }

    /// Room for `len` bytes of the engine's own.
    pub fn owned(len: usize) -> Result<Self, Status> {
        let mut owned = <u8 as zerocopy::FromZeros>::new_vec_zeroed(len).map_err(|_| Status::NoMemory)?;
        // SAFETY: the buffer owns the bytes, which do not move with their vector.
        let cursor = unsafe { Cursor::over(Span::of_mut(&mut owned)) };
        Ok(Self { extras: Some(Box::new(Extras { owned, ..Extras::default() })), ..cursor.into() })
    }

    /// A copy of `bytes`, to be read.
    pub fn copy_of(bytes: &[u8]) -> Result<Self, Status> {
        let buffer = Self::owned(bytes.len())?;
        { buffer.cursor }.write(bytes).map(|()| buffer)
    }

    /// Takes the bytes of a buffer that is [owned](Self::owned), and leaves it empty.
    pub fn take_owned(&mut self) -> Vec<u8> {
        std::mem::replace(self, Cursor::EMPTY.into()).extras.map(|extras| extras.owned).unwrap_or_default()
    }

    /// A range of a region that a peer has asked for with `right`.
    pub fn gated(memory: &Arc<Memory>, offset: u64, len: usize, right: Access) -> Result<Self, Status> {
        // SAFETY: the range is mapped until the gate closes, and each use of a gated buffer enters that first.
        let cursor = unsafe { Cursor::over(memory.range(offset, len as u64, right)?) }.in_memory(memory);
        Ok(Self { cursor, extras: None, memory: Some(memory.clone()), is_gated: true })
    }

    /// `ranges` of a region, each an offset and a length, if it has `right` over them. With a `gate` they are for a peer.
    pub fn ranges(
        memory: &Arc<Memory>,
        gate: Option<&Arc<Gate>>,
        right: Access,
        ranges: impl Iterator<Item = Result<(usize, usize), Status>>,
    ) -> Result<Self, Status> {
        let mut list = (Vec::<Span>::with_capacity(ranges.size_hint().0), Vec::new());
        for range in ranges {
            let (offset, len) = range?;
            let span = memory.range(offset as u64, len as u64, right)?;
            match list.0.last_mut() {
                Some(last) if last.end() == span.address() => {
                    *last = Span::new(last.as_ptr(), last.len() + len)
                }
                _ => {
                    list.0.try_reserve(1).map_err(|_| Status::NoMemory)?;
                    list.0.push(span);
                }
            }
        }
        if let Some(device) = memory.device.as_ref().and_then(DeviceSpans::memory) {
            let on_device = list.1.push_mut(DeviceSpans::default());
            list.0.drain(..).for_each(|span| on_device.push(span, Some(device.clone())));
        }
        // SAFETY: the buffer keeps the list and the memory. That is mapped until the request ends or else until the gate
        // closes, and each use of a gated buffer enters that first.
        let Sink { cursor, .. } =
            unsafe { list.1.first().map_or_else(|| Sink::scattered(&list.0), |it| Sink::on_device(it)) };
        let extras = Extras { _list: list, gate: gate.cloned(), ..Extras::default() };
        Ok(Self {
            cursor,
            extras: Some(Box::new(extras)),
            memory: Some(memory.clone()),
            is_gated: gate.is_some(),
        })
    }

    /// No bytes, for a request that keeps a region's memory and moves those by [runs](super::Runs).
    pub fn keeping(memory: &Arc<Memory>, gate: Option<&Arc<Gate>>) -> Self {
        let extras = gate.map(|gate| Box::new(Extras { gate: Some(gate.clone()), ..Extras::default() }));
        Self { cursor: Cursor::EMPTY, extras, memory: Some(memory.clone()), is_gated: gate.is_some() }
    }

    /// The region that it is known to lie in.
    pub fn memory(&self) -> Option<&Memory> {
        self.memory.as_deref()
    }

    /// What stands before the bytes of a buffer that is for a peer.
    #[inline]
    pub fn gate(&self) -> Option<&Arc<Gate>> {
        let memory = self.memory.as_ref().filter(|_| self.is_gated)?;
        Some(self.extras.as_ref().and_then(|extras| extras.gate.as_ref()).unwrap_or(&memory.gate))
    }

    /// Has `copy` use the cursor, unless there is a gate and that has closed.
    #[inline(always)]
    fn past_gate<T>(&mut self, copy: impl FnOnce(&mut Cursor) -> Result<T, Status>) -> Result<T, Status> {
        let Some(gate) = self.gate() else { return copy(&mut self.cursor) };
        let mut cursor = self.cursor;
        let copied = gate.enter().ok_or(Status::InvalidAddress).and_then(|_pass| copy(&mut cursor));
        self.cursor = cursor;
        copied
    }

    /// Copies its next bytes into `out` as [`Cursor::read_by`] does. `InvalidAddress` if its gate has closed.
    #[inline]
    pub fn read(&mut self, copier: Option<Copier>, out: &mut [u8]) -> Result<usize, Status> {
        if self.is_staged() {
            return self.read_staged(out);
        }
        self.past_gate(|cursor| cursor.read_by(copier, out))
    }

    /// Copies in as much of `bytes` as fits, as [`Cursor::write`] does. A device's copy may end later.
    #[inline]
    pub fn write(&mut self, bytes: &[u8], reuse: &mut Reuse) -> Result<(), Status> {
        let (at, count) = ((self.offset(), self.len()), bytes.len().min(self.remaining()));
        let Some(staging) = self.staging() else {
            return self.past_gate(|cursor| cursor.write_noting(bytes, reuse));
        };
        staging.write(at, &bytes[..count]);
        self.cursor.skip(bytes.len());
        Ok(())
    }

    #[inline]
    fn staging(&mut self) -> Option<&mut Staging> {
        let device = *self.cursor.device()?;
        std::hint::cold_path();
        if self.extras.as_ref().is_none_or(|extras| extras.staging.is_none()) {
            self.extras.get_or_insert_default().staging = Some(Staging::new(device, self.gate().cloned()));
        }
        self.extras.as_mut()?.staging.as_mut()
    }

    /// Whether its bytes go through copies that may end later.
    #[inline]
    pub fn is_staged(&self) -> bool {
        self.cursor.device().is_some()
    }

    /// Starts the copies that a source's next reads need, and says whether it [needs any](Self::is_staged).
    #[inline]
    pub fn read_ahead(&mut self) -> bool {
        let (offset, len) = (self.offset(), self.len());
        self.staging().map(|staging| staging.read_ahead(offset, len)).is_some()
    }

    #[cold]
    fn read_staged(&mut self, out: &mut [u8]) -> Result<usize, Status> {
        let Some(mut arrived) = self.staged_part(out.len())? else { return Ok(0) };
        arrived.read(None, out).inspect(|&count| self.cursor.skip(count))
    }

    /// Up to `most` of a source's next bytes, as far as they have arrived in one fragment. It does not pass over them.
    pub fn staged_part(&self, most: usize) -> Result<Option<Self>, Status> {
        let staging = self.extras.as_ref().and_then(|extras| extras.staging.as_ref());
        Ok(staging.map_or(Ok(None), |staging| staging.arrived(self.offset()))?.map(|(span, fragment)| {
            // SAFETY: the part keeps the fragment, which is not written again.
            let cursor = unsafe { Cursor::over(span.slice(0, span.len().min(most))) };
            let extras = Extras { _fragment: Some(fragment.clone()), ..Extras::default() };
            Self { extras: Some(Box::new(extras)), ..cursor.into() }
        }))
    }

    /// Starts to fill a device's buffer from `import`, and says whether it could.
    pub fn pull(&mut self, import: Import) -> bool {
        // SAFETY: the staging drops the copy first, and is dropped when the request ends.
        let Ok(copy) = (unsafe { self.start_ipc(&import, false) }) else { return false };
        self.staging().map(|staging| staging.pull(copy, import)).is_some()
    }

    /// How far its copies have got, or why they have failed. A sink's request `is_sound` unless it has failed.
    pub fn poll_copies(&mut self, is_sound: bool) -> Result<Copied, Status> {
        let staging = self.extras.as_mut().and_then(|extras| extras.staging.as_mut());
        staging.map_or(Ok(Copied::Done), |staging| staging.poll(is_sound))
    }

    /// Waits until they are over. A failure is left for [`poll_copies`](Self::poll_copies).
    pub fn await_copies(&mut self, is_sound: bool) {
        while self.poll_copies(is_sound) == Ok(Copied::InFlight) {
            std::thread::yield_now();
        }
    }

    /// `range` of contiguous data, for a request that holds this buffer's.
    pub fn part(&self, range: Range<usize>) -> Option<Self> {
        // SAFETY: the whole stays valid until its request ends, which is after the request that holds it.
        let cursor = unsafe { Cursor::over(self.whole()?.get(range.start, range.len())?) };
        Some(Self::in_memory(cursor, self.memory.clone()))
    }

    /// Ends it. If it was the last to hold a region's memory, it returns that, whose destructor is the user's code.
    #[inline]
    pub fn release(self) -> Option<Box<Memory>> {
        drop(self.extras);
        Arc::into_inner(self.memory?).map(Box::new)
    }

    pub fn registration(&self) -> Option<&Registration> {
        self.extras.as_ref()?.registration.as_ref()
    }

    /// Readies the rest of it for zero-copy posts with `rights` in `md`, which has the position `domain` in its context.
    /// Says whether that worked. If it did not, the bytes can still be copied.
    pub fn register(
        &mut self,
        (md, domain): (&dyn Md, u8),
        regions: &ByAddress,
        rights: Access,
        flags: RegisterFlags,
    ) -> bool {
        let Some(span) = self.addresses().filter(|span| !span.is_empty()) else { return false };
        if !md.attr().needs_registration {
            return !self.is_staged();
        }
        let serves = |registration: &&Registration| registration.granted.contains(rights);
        if self.memory.is_none() && !self.is_staged() {
            self.memory = regions.find(span, |memory| {
                // The key is for the whole region, which has to be open to peers anyway.
                memory.access.contains(rights & Access::REMOTE)
                    && memory.local(domain).filter(serves).is_some()
            });
        }
        let (device, request) = (self.cursor.on_device(), RegisterRequest::new(rights, flags));
        let extras = self.extras.get_or_insert_default();
        extras.registration =
            match self.memory.as_ref().and_then(|memory| memory.local(domain)).filter(serves) {
                Some(registration) => Some(registration.clone()),
                // SAFETY: the bytes may be used with these rights until the request ends, which drops the registration.
                None => unsafe { register(md, span, device.map(|(_, memory)| memory), request) }
                    .inspect_err(|error| {
                        ucs::debug!("copying {} bytes that cannot be registered: {error}", span.len())
                    })
                    .ok(),
            };
        extras.registration.is_some()
    }

    /// Goes back to the start of contiguous data, with no registration.
    pub fn restart(&mut self) {
        self.cursor.rewind();
        if let Some(extras) = &mut self.extras {
            extras.registration = None;
        }
    }

    /// How many of its next bytes are contiguous and have the same local key, and that key if it is registered.
    pub fn next_run(&self) -> Option<(usize, Option<u32>)> {
        let Some(registration) = self.registration() else { return Some((self.rest()?.len(), None)) };
        let rest = self.addresses()?;
        registration.local_key.at(rest.address() as u64).map(|(key, run)| (run.min(rest.len()), Some(key)))
    }

    /// Has `post` lend the next `len` bytes of a [run](Self::next_run), and passes over them if it is taken.
    fn lend(
        &mut self,
        len: usize,
        post: impl FnOnce(Local<'_>) -> Result<Post, Status>,
    ) -> Result<Post, Status> {
        let (rest, (_, key)) = self.addresses().zip(self.next_run()).ok_or(Status::InvalidAddress)?;
        let mut local = Local::new(rest.slice(0, len), key);
        local.is_on_device = self.is_staged();
        let post = post(local)?;
        self.cursor.skip(if post == Post::Full { 0 } else { len });
        Ok(post)
    }

    /// Sends `header` and the next `len` bytes as one message, with no copy.
    pub fn send_zcopy(
        &mut self,
        mut ep: AnyEp<'_>,
        header: &[u8],
        len: usize,
        token: Token,
    ) -> Result<Post, Status> {
        let gate = self.gate().cloned();
        let mut send = |spans: &[Span], key| {
            let mut local = Local::from(spans);
            (local.key, local.gate) = (key, gate.as_ref());
            // SAFETY: the bytes and their registration last until the post has completed, or else the gate guards them.
            unsafe { ep.send_zcopy(header, local, token) }
        };
        if self.addresses().is_some() {
            return self.lend(len, |local| send(&[local.span], local.key));
        }
        let spans = self.next_spans(len).ok_or(Status::InvalidAddress)?;
        send(spans.spans(), None).inspect(|&post| self.cursor.skip(if post == Post::Full { 0 } else { len }))
    }

    /// Puts or gets the next `len` bytes. A gated buffer is only put, and only by the kernel, for which an unmap
    /// meanwhile can do no more than spoil the bytes.
    pub fn transfer(
        &mut self,
        mut ep: AnyEp<'_>,
        (direction, remote): (Direction, Remote),
        len: usize,
        token: Token,
    ) -> Result<Post, Status> {
        // SAFETY: the bytes and their registration last until the post has completed, and the peer gave out `remote`.
        self.lend(len, |local| unsafe {
            match direction {
                Direction::Put => ep.put(local, remote, token),
                Direction::Get => ep.get(local, remote, token),
            }
        })
    }

    /// Whether a transport can read the next `len` bytes straight in.
    #[inline]
    pub fn takes_placement(&self, len: usize) -> bool {
        self.rest().is_some()
            || self.is_staged()
            || (!self.calls_back() && self.long_spans(len, LEAST_PLACED_SPAN) == len.min(self.remaining()))
    }

    /// Passes over the next `len` bytes of such a sink, and returns those that there is room for.
    pub fn set_aside(&mut self, len: usize) -> Option<Placement> {
        let (at, count) = ((self.offset(), self.len()), len.min(self.remaining()));
        let room = match self.staging() {
            Some(staging) => SpanList::from_iter([staging.set_aside(at, count)]),
            None => self.next_spans(count)?,
        };
        self.cursor.skip(len);
        Some(Placement(room))
    }

    /// Has the rest of the message that `ep` has just given read into bytes that this buffer has set aside.
    pub fn receive_rest(
        &self,
        mut ep: AnyEp<'_>,
        placement: Placement,
        token: Token,
    ) -> Result<Post, Status> {
        let mut target = Local::from(placement.0.spans());
        target.gate = self.gate();
        // SAFETY: the bytes last until the post has completed, or else the gate guards them.
        unsafe { ep.receive_rest(target, token) }
    }
}
