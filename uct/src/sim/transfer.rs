//! The posts of a simulated device, and the only code that touches their memory.
//!
//! Memory is touched once, when the post completes, after its key and its gate have been checked.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ucs::Status;
use ucs::mem::{Access, Gate, Span, copy_overlapping};

use crate::{Atomic, Local, Remote};

/// A [`Local`] that can be kept.
pub(super) struct Buffer {
    pub span: Span,
    /// The bytes that follow, for a message.
    more: Vec<Span>,
    pub key: Option<u32>,
    gate: Option<Arc<Gate>>,
    /// What `span` points into, once the poster has its own memory back.
    copy: Option<Vec<u8>>,
}

impl Buffer {
    /// # Safety
    /// Until the buffer is dropped, its bytes may be touched as its post would, while its gate is open.
    pub unsafe fn new(local: Local<'_>) -> Self {
        Self {
            span: local.span,
            more: local.more.into(),
            key: local.key,
            gate: local.gate.cloned(),
            copy: None,
        }
    }

    /// Whether reading it needs neither a key nor a gate, and so cannot fail.
    pub fn is_plain(&self) -> bool {
        self.key.is_none() && self.gate.is_none()
    }

    /// Reads the bytes now, and lets go of the poster's memory.
    fn detach(&mut self) -> Result<(), Status> {
        let mut copy = Vec::new();
        let result = self.append_to(&mut copy);
        (self.span, self.more, self.gate) = (Span::of(self.copy.insert(copy)), Vec::new(), None);
        result
    }

    /// Copies between the buffer and `other`, which is no longer: out of it if `read`, and otherwise into it.
    ///
    /// # Safety
    /// `other` may be written if `read`, and otherwise read.
    unsafe fn copy(&self, mut other: Span, read: bool) -> Result<(), Status> {
        let _pass = self.gate.as_ref().map(|gate| gate.enter().ok_or(Status::InvalidAddress)).transpose()?;
        for &span in std::iter::once(&self.span).chain(&self.more) {
            let ((from, to), len) =
                (if read { (span, other) } else { (other, span) }, other.len().min(span.len()));
            // SAFETY: the caller lets `other` be touched this way, and `new` was allowed our own spans while its gate is
            // open.
            unsafe { copy_overlapping(from.as_ptr(), to.as_ptr(), len) };
            other = other.slice(len, other.len() - len);
        }
        Ok(())
    }

    /// Appends the bytes to `message`, or zeros if the gate has closed.
    pub fn append_to(&self, message: &mut Vec<u8>) -> Result<(), Status> {
        let start = message.len();
        message.resize(start + self.span.len() + self.more.iter().map(|it| it.len()).sum::<usize>(), 0);
        // SAFETY: those bytes of `message` are ours.
        unsafe { self.copy(Span::of_mut(&mut message[start..]), true) }
    }

    /// Fills it with as much of `body` as fits.
    pub fn place(&self, body: &[u8]) -> Result<(), Status> {
        // SAFETY: `body` is readable.
        unsafe { self.copy(Span::of(body), false) }
    }
}

/// An access to the peer's memory.
pub(super) enum OneSided {
    Put(Buffer),
    Get(Buffer),
    Atomic(Atomic),
}

impl OneSided {
    /// The peer's bytes that it touches, and the right that it needs over them.
    pub fn target(&self, remote: Remote) -> (Span, Access) {
        let (len, right) = match self {
            Self::Put(source) => (source.span.len(), Access::REMOTE_WRITE),
            Self::Get(target) => (target.span.len(), Access::REMOTE_READ),
            Self::Atomic(_) => (size_of::<u64>(), Access::REMOTE_ATOMIC),
        };
        (Span::new(remote.address as *mut u8, len), right)
    }

    /// Does it, and returns the completion's value.
    ///
    /// # Safety
    /// The peer has offered or registered the [`target`](Self::target), which for an atomic is aligned.
    pub unsafe fn run(&self, remote: Remote) -> Result<u64, Status> {
        let (target, _) = self.target(remote);
        // SAFETY: the caller knows that the peer, which is in this process, has offered or registered the target, and
        // that an atomic's is aligned.
        unsafe {
            match self {
                Self::Put(source) => source.copy(target, true).map(|()| 0),
                Self::Get(buffer) => buffer.copy(target, false).map(|()| 0),
                Self::Atomic(operation) => Ok(apply(*operation, AtomicU64::from_ptr(target.as_ptr().cast()))),
            }
        }
    }
}

fn apply(operation: Atomic, word: &AtomicU64) -> u64 {
    // AcqRel: pairs with whatever atomic accesses the word's owner makes.
    match operation {
        Atomic::Add(amount) => word.fetch_add(amount, Ordering::AcqRel),
        Atomic::CompareSwap { expected, new } => word
            .compare_exchange(expected, new, Ordering::AcqRel, Ordering::Acquire)
            .unwrap_or_else(|old| old),
    }
}

/// What a post asks for.
pub(super) enum Work {
    /// A message: these bytes, and then the payload's.
    Send(Vec<u8>, Option<Buffer>),
    OneSided(OneSided, Remote),
    Flush,
}

impl Work {
    /// Whether its poster can be done with it before it takes effect.
    pub fn can_complete_early(&self) -> bool {
        matches!(self, Self::Send(..) | Self::OneSided(OneSided::Put(_), _))
    }

    /// Copies what a message or a put has yet to read of its poster's memory.
    pub fn detach(&mut self) -> Result<(), Status> {
        match self {
            Self::Send(_, Some(source)) | Self::OneSided(OneSided::Put(source), _) => source.detach(),
            _ => Ok(()),
        }
    }

    /// Leaves a put or a get only the first half of its bytes.
    pub fn halve(&mut self) {
        if let Self::OneSided(OneSided::Put(buffer) | OneSided::Get(buffer), _) = self {
            buffer.span = buffer.span.slice(0, buffer.span.len() / 2);
        }
    }

    /// The poster's memory that it still uses, and the right that it needs over that.
    pub fn buffer(&self) -> Option<(&Buffer, Access)> {
        match self {
            Self::Send(_, Some(source)) | Self::OneSided(OneSided::Put(source), _) => {
                Some((source, Access::LOCAL_READ))
            }
            Self::OneSided(OneSided::Get(target), _) => Some((target, Access::LOCAL_WRITE)),
            _ => None,
        }
        .filter(|(buffer, _)| buffer.copy.is_none())
    }
}
