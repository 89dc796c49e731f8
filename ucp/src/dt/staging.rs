//! Staging a device's bytes through fragments of host memory, so that its copies overlap with the wire.
//!
//! A source is copied some fragments ahead. A sink's fragment is copied once it is full, or its request has nothing more to
//! wait for. A fragment stays put until its copies have ended.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use ucs::Status;
use ucs::mem::{Gate, Span};
use uct::cuda::Import;
use uct::device::{Copies, CopyKind, DeviceCopy, DeviceSpans, FRAGMENT, Fragment};

/// How many of one buffer's fragments are being copied at a time.
pub(crate) const DEPTH: usize = 4;

/// How far a buffer's copies have got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Copied {
    /// A sink has all that was written to it, or a source's next bytes can be read.
    Done,
    InFlight,
}

/// Data of which some is a device's. It is promised for as long as its cursor is used.
#[derive(Clone, Copy)]
pub(super) struct OnDevice {
    pub spans: NonNull<DeviceSpans>,
    /// Where it starts in those.
    pub start: usize,
}

impl OnDevice {
    pub fn spans(&self) -> &DeviceSpans {
        // SAFETY: they are promised for as long as this is used.
        unsafe { self.spans.as_ref() }
    }

    /// # Safety
    /// As for [`DeviceSpans::start_copies`].
    pub unsafe fn start_copies(self, kind: CopyKind, offset: usize, host: Span) -> Result<Copies, Status> {
        // SAFETY: the caller leaves `host` alone until the copies have been dropped.
        unsafe { self.spans().start_copies(kind, self.start + offset, host) }
    }
}

/// Bytes, and the fragment that they are in.
type Arrived<'a> = (Span, &'a Arc<dyn Fragment>);

/// The bytes from `offset` of the data, at the front of a fragment.
struct Stage {
    /// First, since dropping them waits for their end.
    copies: Copies,
    fragment: Arc<dyn Fragment>,
    offset: usize,
    len: usize,
}

/// The fragments between a device's buffer and the wire. Dropping it waits for its copies.
pub(super) struct Staging {
    data: OnDevice,
    /// Entered for the start of each copy. Whoever closes it then waits for those that have started.
    gate: Option<Arc<Gate>>,
    /// Oldest first. Only a source keeps any whose copies are over.
    stages: VecDeque<Stage>,
    /// For a source: where its next fragment starts.
    read_to: Option<usize>,
    /// For a sink: the fragment that is being filled, and how many of its last bytes a transport is to read in.
    filling: Option<(Stage, usize)>,
    /// A copy from another process's buffer.
    pulling: Option<(Box<dyn DeviceCopy>, Import)>,
    result: Result<(), Status>,
}

// SAFETY: whoever promised the data to an engine promised it to whichever thread has the engine.
unsafe impl Send for Staging {}

impl Staging {
    pub fn new(data: OnDevice, gate: Option<Arc<Gate>>) -> Self {
        let (stages, read_to, filling, pulling) = Default::default();
        Self { data, gate, stages, read_to, filling, pulling, result: Ok(()) }
    }

    /// An empty stage with room for `len` bytes, unless a copy has failed.
    fn stage(&mut self, offset: usize, len: usize) -> Option<Stage> {
        let fragment = self.result.and_then(|()| self.data.spans().fragment(len));
        let fragment = fragment.inspect_err(|&status| self.result = Err(status)).ok()?;
        Some(Stage { copies: Copies::default(), fragment, offset, len: 0 })
    }

    fn start(&mut self, kind: CopyKind, mut stage: Stage) {
        self.result = self.result.and_then(|()| {
            let _pass =
                self.gate.as_ref().map(|gate| gate.enter().ok_or(Status::InvalidAddress)).transpose()?;
            // SAFETY: the stage keeps its fragment, and leaves it alone, until its copies have ended.
            stage.copies = unsafe {
                self.data.start_copies(kind, stage.offset, stage.fragment.span().slice(0, stage.len))
            }?;
            self.stages.push_back(stage);
            Ok(())
        });
    }

    /// Starts to copy the next of a source's bytes, which has been read up to `offset` of `len`.
    pub fn read_ahead(&mut self, offset: usize, len: usize) {
        while self.stages.pop_front_if(|stage| stage.offset + stage.len <= offset).is_some() {}
        let mut next = self.read_to.unwrap_or(offset);
        while next < len
            && self.stages.len() < DEPTH
            && let count = FRAGMENT.min(len - next)
            && let Some(stage) = self.stage(next, count)
        {
            self.start(CopyKind::ToHost, Stage { len: count, ..stage });
            next += count;
        }
        self.read_to = Some(next);
    }

    /// A source's bytes from `offset` to the end of their fragment, if they have arrived.
    pub fn arrived(&self, offset: usize) -> Result<Option<Arrived<'_>>, Status> {
        self.result?;
        Ok(self.stages.front().filter(|stage| stage.copies.are_over()).and_then(|stage| {
            let skipped = offset.checked_sub(stage.offset)?;
            Some((stage.fragment.span().get(skipped, stage.len.checked_sub(skipped)?)?, &stage.fragment))
        }))
    }

    /// Takes from `least` to `most` bytes of room for `offset` of a sink that has `len` bytes. `None` after a failure.
    fn take_room(&mut self, (offset, len): (usize, usize), least: usize, most: usize) -> Option<Span> {
        let fits = |it: &Stage| it.offset + it.len == offset && it.fragment.span().len() - it.len >= least;
        if !self.filling.as_ref().is_some_and(|(stage, _)| fits(stage)) {
            self.send_off(true);
            self.filling = Some((self.stage(offset, FRAGMENT.min(len - offset).max(least))?, 0));
        }
        let (stage, placed) = self.filling.as_mut()?;
        let room = stage.fragment.span().slice(stage.len, most.min(stage.fragment.span().len() - stage.len));
        (stage.len, *placed) = (stage.len + room.len(), 0);
        Some(room)
    }

    /// Takes `bytes` for `offset` of a sink that has `len` bytes.
    pub fn write(&mut self, (mut offset, len): (usize, usize), mut bytes: &[u8]) {
        while !bytes.is_empty()
            && let Some(room) = self.take_room((offset, len), 1, bytes.len())
        {
            let (now, later) = bytes.split_at(room.len());
            // SAFETY: the room is in a fragment that no copy has yet, and that nothing else has borrowed.
            unsafe { room.as_mut_slice() }.copy_from_slice(now);
            (offset, bytes) = (offset + now.len(), later);
        }
    }

    /// Room into which a transport reads those `count` bytes before the next call. It is empty after a failure.
    pub fn set_aside(&mut self, at: (usize, usize), count: usize) -> Span {
        let room = (count > 0).then(|| self.take_room(at, count, count)).flatten().unwrap_or(Span::EMPTY);
        self.filling.iter_mut().for_each(|(_, placed)| *placed = room.len());
        room
    }

    /// Starts the copy of the fragment that is being filled. With too many in flight, it first waits for one.
    fn send_off(&mut self, has_placed: bool) {
        let Some((mut stage, placed)) = self.filling.take() else { return };
        // What a transport has failed to read in is still some other message's.
        stage.len -= if has_placed { 0 } else { placed };
        self.reap();
        if self.stages.len() >= DEPTH
            && let Some(mut oldest) = self.stages.pop_front()
        {
            self.result = self.result.and(oldest.copies.wait());
        }
        self.start(CopyKind::ToDevice, stage);
    }

    /// Keeps a copy from `import` until it has ended.
    pub fn pull(&mut self, copy: Box<dyn DeviceCopy>, import: Import) {
        self.pulling = Some((copy, import));
    }

    /// Takes the results of the copies that are over, oldest first.
    fn reap(&mut self) {
        while let Some(result) = self.stages.front_mut().and_then(|stage| stage.copies.poll()) {
            self.result = self.result.and(result);
            if self.read_to.is_some() {
                break;
            }
            self.stages.pop_front();
        }
        if let Some(result) = self.pulling.as_mut().and_then(|(copy, _)| copy.poll()) {
            (self.pulling, self.result) = (None, self.result.and(result));
        }
    }

    /// How far the copies have got. A failure is told only once none is in flight. Unless its request `is_sound`, a sink
    /// goes without the bytes that were last [set aside](Self::set_aside).
    pub fn poll(&mut self, is_sound: bool) -> Result<Copied, Status> {
        self.send_off(is_sound);
        self.reap();
        if self.result.is_err() {
            self.stages.clear();
        }
        let is_waiting =
            self.pulling.is_some() || self.stages.front().is_some_and(|it| !it.copies.are_over());
        self.result.map(|()| if is_waiting { Copied::InFlight } else { Copied::Done })
    }
}
