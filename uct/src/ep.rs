//! One reliable, ordered, two-way connection.
//!
//! Each post that answers `InFlight` gets exactly one completion, unless its token is `NONE`.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::Status;
use ucs::mem::{Gate, Span};

use crate::{EpId, Permit, Slot};

/// The caller's name for a post, handed back in [`Event::Completed`](crate::Event::Completed).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

impl Token {
    /// Asks for no completion. Only [`Ep::reserve`] takes it, and such a send counts as complete once it is taken.
    pub const NONE: Self = Self(0);
}

/// What became of a post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Post {
    /// Complete. It arrives even if the caller never polls again, or closes at once.
    Done,
    /// Taken, and complete at its [`Event::Completed`](crate::Event::Completed).
    InFlight,
    /// Not taken, and nothing was done. [`Writable`](crate::Event::Writable) or
    /// [`Ended`](crate::Event::Ended) follows.
    Full,
}

/// This process's side of a zero-copy operation.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Local<'a> {
    /// The bytes.
    pub span: Span,
    /// The bytes that follow those. Only for a message, and only with [`PLACEMENT`](crate::Features::PLACEMENT).
    pub more: &'a [Span],
    /// Their word of [`Registration::local_key`](crate::Registration::local_key), where the domain
    /// [needs registration](crate::MdAttr::needs_registration).
    pub key: Option<u32>,
    /// Entered for each touch of the bytes; only with [`PLACEMENT`](crate::Features::PLACEMENT).
    /// Once it has closed, zeros are sent or the body is dropped, and the post fails with `InvalidAddress`.
    pub gate: Option<&'a Arc<Gate>>,
    /// Whether the CPU may not touch the bytes. Only for a put or a get, with a key from
    /// [`register_device`](crate::Md::register_device).
    pub is_on_device: bool,
}

impl Local<'_> {
    /// `span`, with `key` and no gate.
    #[inline]
    pub const fn new(span: Span, key: Option<u32>) -> Self {
        Self { span, more: &[], key, gate: None, is_on_device: false }
    }

    /// Its span, and then those of `more`.
    #[inline]
    pub fn spans(&self) -> impl Iterator<Item = Span> {
        std::iter::once(self.span).chain(self.more.iter().copied())
    }
}

impl<'a> From<&'a [Span]> for Local<'a> {
    /// `spans`, with no key and no gate.
    #[inline]
    fn from(spans: &'a [Span]) -> Self {
        let (&first, more) = spans.split_first().unwrap_or((&Span::EMPTY, &[]));
        Self { more, ..Self::new(first, None) }
    }
}

/// Which way the bytes of a one-sided operation go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer.
    Get = 0,
    /// To the peer.
    Put = 1,
}

/// One put or get of a [list](Ep::transfer_list).
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// This process's bytes, of which there are some.
    pub span: Span,
    /// As [`Local::key`], or 0 where the domain needs none.
    pub key: u32,
    /// As [`Local::is_on_device`].
    pub is_on_device: bool,
    /// The peer's bytes.
    pub remote: Remote,
}

/// The peer's side of a one-sided operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The address in the peer.
    pub address: u64,
    /// Its word of the peer's [`remote_key`](crate::Registration::remote_key), or 0 where the domain needs none.
    pub key: u32,
}

/// A 64-bit atomic operation that a device runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic {
    /// Adds, and wraps round.
    Add(u64),
    /// Stores `new` if the word holds `expected`.
    CompareSwap {
        /// The value to look for.
        expected: u64,
        /// The value to store.
        new: u64,
    },
}

/// A short-lived view of one endpoint of an interface.
///
/// A post that returns an error did nothing: `NotConnected` on an endpoint that was closed or has ended,
/// `InvalidParam` past a limit in [`Caps`](crate::Caps), `Unsupported` without the feature.
/// An endpoint that has failed but not yet reported `Ended` answers `Full`.
pub trait Ep: Sized {
    /// Room for one message.
    type Slot: Slot;

    /// Takes room for a message of up to `len` bytes, whose [commit](Slot::commit) is a post with `token`.
    /// `None` stands for [`Post::Full`].
    fn reserve(self, len: usize, token: Token) -> Result<Option<Self::Slot>, Status>;

    /// As [`reserve`](Self::reserve), if a few loads show that there is room and that the commit will answer `Done`,
    /// and put the message in the peer's memory, so that no flush has to wait for it.
    /// `None` says nothing about the endpoint, and no event follows it.
    #[inline]
    fn reserve_ready(self, len: usize) -> Option<Self::Slot> {
        let _ = len;
        None
    }

    /// Whether the connection is up, so that it can no longer end with `Unreachable`. It sends nothing.
    ///
    /// After `false`, [`Writable`](crate::Event::Writable) or [`Ended`](crate::Event::Ended) follows. An accepted
    /// endpoint is connected from the start. One that is ending may answer `false` again.
    fn is_connected(&mut self) -> bool;

    /// The right to load and store memory that the peer has mapped too, where the peer is on this host.
    /// It can make the peer's close dearer, so ask only when there is an access to make.
    fn permit(&mut self) -> Option<Permit> {
        None
    }

    /// Refuses later accesses under the peer's [`Permit`], and says whether none is under way any more.
    fn revoke(&mut self) -> bool {
        true
    }

    /// Sends `header`, which is copied, and then `payload`, which is not, as one message.
    ///
    /// # Safety
    /// The payload stays readable, unchanged and registered until the post completes.
    unsafe fn send_zcopy(&mut self, header: &[u8], payload: Local<'_>, token: Token) -> Result<Post, Status> {
        let _ = (header, payload, token);
        Err(Status::Unsupported)
    }

    /// Directs the rest of the message just polled into `target`; bytes past its end are dropped.
    /// It never answers `Full`, and completes before the endpoint's next message.
    ///
    /// # Safety
    /// The target stays writable and otherwise untouched until the post completes.
    unsafe fn receive_rest(&mut self, target: Local<'_>, token: Token) -> Result<Post, Status> {
        let _ = (target, token);
        Err(Status::Unsupported)
    }

    /// Writes the peer's memory. Completion frees `source`. The bytes are in place before any later
    /// message of this endpoint arrives, provided that it is sent after the completion.
    ///
    /// Failing with `Unsupported`, at once or in the completion, means that this peer's memory cannot be
    /// reached in this way; the endpoint still works.
    ///
    /// # Safety
    /// The source stays readable and registered until the post completes, and the peer has offered `target`.
    unsafe fn put(&mut self, source: Local<'_>, target: Remote, token: Token) -> Result<Post, Status> {
        let _ = (source, target, token);
        Err(Status::Unsupported)
    }

    /// As [`put`](Self::put), for the first few of `sources`, one after another. Beside what became of the post, it
    /// returns how many those are: at least one. Each has a key, and together they are no longer than one put may be.
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    unsafe fn put_gathered(
        &mut self,
        sources: &[Local<'_>],
        target: Remote,
        token: Token,
    ) -> Result<(Post, usize), Status> {
        let first = *sources.first().ok_or(Status::InvalidParam)?;
        // SAFETY: the caller promises of each source, and of the target, what `put` asks.
        Ok((unsafe { self.put(first, target, token) }?, 1))
    }

    /// Reads the peer's memory. It fails if the peer closed the endpoint before the last byte was read.
    /// `Unsupported` means the same as for [`put`](Self::put).
    ///
    /// # Safety
    /// The target stays writable, registered and otherwise untouched until the post completes,
    /// and the peer has offered `source`.
    unsafe fn get(&mut self, target: Local<'_>, source: Remote, token: Token) -> Result<Post, Status> {
        let _ = (target, source, token);
        Err(Status::Unsupported)
    }

    /// As a [`put`](Self::put) or a [`get`](Self::get) of each of the first few `runs`, in no known order, with one
    /// completion. Beside what became of the post, it returns how many those are: at least one.
    ///
    /// The peer never does any of the work, so it cannot delay the completion by being stopped. With
    /// [`KERNEL_RMA`](crate::Features::KERNEL_RMA) all bytes have moved when the call returns.
    ///
    /// # Safety
    /// As for each put or get.
    unsafe fn transfer_list(
        &mut self,
        direction: Direction,
        runs: &[Run],
        token: Token,
    ) -> Result<(Post, usize), Status> {
        let &Run { span, key, is_on_device, remote } = runs.first().ok_or(Status::InvalidParam)?;
        let local = Local { is_on_device, ..Local::new(span, Some(key)) };
        // SAFETY: the caller promises of each run what `put` and `get` ask.
        let post = unsafe {
            match direction {
                Direction::Put => self.put(local, remote, token),
                Direction::Get => self.get(local, remote, token),
            }
        };
        Ok((post?, 1))
    }

    /// Runs `operation` on an aligned word of the peer's. It never answers `Done`.
    fn atomic(&mut self, operation: Atomic, target: Remote, token: Token) -> Result<Post, Status> {
        let _ = (operation, target, token);
        Err(Status::Unsupported)
    }

    /// Makes later posts take effect at the peer after earlier ones.
    fn fence(&mut self) {}

    /// Completes after every earlier post has, and once earlier puts are in the peer's memory. On TCP and verbs the peer's
    /// host then has every earlier send too, so that nothing is lost if this process is killed.
    fn flush(&mut self, token: Token) -> Result<Post, Status>;

    /// A hint that the peer sends on `other`, an endpoint of the same interface, and not on this one.
    fn expect_replies_on(&mut self, _other: EpId) {}

    /// Starts to close, without waiting for the peer's owner to poll. No more messages arrive, posts in flight
    /// complete or fail with `Canceled`, and then comes [`Ended`](crate::Event::Ended). Closing twice is harmless.
    fn close(&mut self);

    /// Breaks the connection as a fault would, and waits for nothing from the peer. What has not arrived may be
    /// lost, and `Ended` may have an error. A transport that has no other way closes.
    fn sever(&mut self) {
        self.close();
    }
}
