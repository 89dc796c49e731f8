//! The shapes of the calls to the engine that a [`Post`](super::buffer::post::Post) completes and makes.

use ucs::Status;

use super::shared::records::Records;
use crate::raw::{Engine, Posted, Sink, Source};

pub(super) type Answer = Result<Posted, Status>;

/// A call to the engine that still lacks its source and its cookie.
pub(super) trait Reads: FnOnce(&mut Engine, Source<'_>, u64) -> Answer {}
impl<F: FnOnce(&mut Engine, Source<'_>, u64) -> Answer> Reads for F {}

/// A call to the engine that still lacks its sink and its cookie.
pub(super) trait Writes: FnOnce(&mut Engine, Sink<'_>, u64) -> Answer {}
impl<F: FnOnce(&mut Engine, Sink<'_>, u64) -> Answer> Writes for F {}

/// A call to the engine that sends its source there and then, or else does nothing and returns false.
pub(super) trait Tries: FnOnce(&mut Engine, Source<'_>) -> bool {}
impl<F: FnOnce(&mut Engine, Source<'_>) -> bool> Tries for F {}

/// A whole call to the engine, apart from its cookie. It may stage bytes.
pub(super) trait Starts: FnOnce(&mut Engine, &mut Records, u64) -> Answer {}
impl<F: FnOnce(&mut Engine, &mut Records, u64) -> Answer> Starts for F {}

/// These give a closure its signature, and a place for its attribute.
#[inline]
pub(super) fn reads(call: impl Reads) -> impl Reads {
    call
}

#[inline]
pub(super) fn writes(call: impl Writes) -> impl Writes {
    call
}

#[inline]
pub(super) fn tries(call: impl Tries) -> impl Tries {
    call
}
