//! What operations end with. A buffer is handed back whether they worked or not.

use std::{fmt, io};

use ucs::{Error, Status};

use super::buffer::{Buffer, Parked, Room};
use super::report::Success;
use crate::Tag;
use crate::raw::EndpointId;

/// What a [`Request`](crate::Request) gives when it works.
///
/// | Operation | Outcome | Failure |
/// |---|---|---|
/// | Send, put, get | Its buffer `B` | [`Failed<B>`] |
/// | Receive | [`Received<B>`] | [`Failed<B>`] |
/// | Atomic operation that fetches | `u32` or `u64` | [`Error`] |
/// | Any other | `()` | [`Error`] |
pub trait Outcome: Sized + Keeps {
    /// What it gives when it fails.
    type Failure: std::error::Error + Into<Error> + Fails<Self::Kept>;
}

pub trait Fails<Kept> {
    fn new(kept: Kept, error: Error, len: usize) -> Self;
}

impl<B> Fails<Parked<B>> for Failed<B> {
    #[inline]
    fn new(kept: Parked<B>, error: Error, len: usize) -> Self {
        Self { error, buffer: kept.into_inner(), len }
    }
}

impl Fails<()> for Error {
    #[inline]
    fn new((): (), error: Error, _: usize) -> Self {
        error
    }
}

pub trait Keeps {
    /// What the request holds meanwhile.
    type Kept;
    /// Where a receive's message is, so that it can be given back.
    type Room: Copy + Default;
    /// Whether it comes of a receive, which is usually not over at once.
    const IS_RECEIVE: bool = false;

    fn succeed(kept: Self::Kept, success: Success) -> Self;

    #[inline]
    fn room(_: Self::Room) -> Option<Room> {
        None
    }
}

impl<B: Buffer> Keeps for B {
    type Kept = Parked<B>;
    type Room = ();

    #[inline]
    fn succeed(kept: Parked<B>, _: Success) -> B {
        kept.into_inner()
    }
}

impl<B: Buffer> Outcome for B {
    type Failure = Failed<B>;
}

impl<B: Buffer> Keeps for Received<B> {
    type Kept = Parked<B>;
    type Room = Room;
    const IS_RECEIVE: bool = true;

    #[inline]
    fn succeed(kept: Parked<B>, success: Success) -> Self {
        Self::new(kept.into_inner(), success)
    }

    #[inline]
    fn room(room: Room) -> Option<Room> {
        Some(room)
    }
}

impl<B: Buffer> Outcome for Received<B> {
    type Failure = Failed<B>;
}

macro_rules! bufferless {
    ($($outcome:ty: $convert:expr;)*) => {$(
        impl Keeps for $outcome {
            type Kept = ();
            type Room = ();

            #[inline]
            fn succeed((): (), success: Success) -> Self {
                $convert(success.value)
            }
        }

        impl Outcome for $outcome {
            type Failure = Error;
        }
    )*};
}

bufferless! {
    (): |_| ();
    u32: |value| value as u32;
    u64: std::convert::identity;
}

/// A buffer that has received a message.
#[derive(Debug)]
#[doc(alias = "ucp_tag_recv_info_t")]
#[non_exhaustive]
pub struct Received<B> {
    /// The buffer, as long as it was. The message is at its front.
    pub buffer: B,
    /// The message's length.
    pub len: usize,
    /// The sender's tag, if it was a tagged message.
    pub tag: Tag,
    /// The endpoint that it came from.
    pub sender: EndpointId,
}

impl<B> Received<B> {
    #[inline]
    pub(super) fn new(buffer: B, Success { endpoint, value, len, .. }: Success) -> Self {
        Self { buffer, len, tag: Tag(value), sender: endpoint }
    }
}

impl<B: AsRef<[u8]>> Received<B> {
    /// The message.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.buffer.as_ref()[..self.len]
    }
}

impl Received<Vec<u8>> {
    /// The buffer, cut to the message.
    pub fn into_vec(mut self) -> Vec<u8> {
        self.buffer.truncate(self.len);
        self.buffer
    }
}

/// An operation's error, and its buffer. `?` turns it into an [`Error`] or an [`io::Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer, which nothing uses any more.
    pub buffer: B,
    /// The whole length of a message that was `Truncated`, or the bytes that a stream receive did get.
    pub len: usize,
}

impl<B> Failed<B> {
    /// The kind of failure.
    pub fn status(&self) -> Status {
        self.error.status()
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> From<Failed<B>> for io::Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error.into()
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}
