//! What the transports share. Their timer queue and back-off are in [`ucs::time`], since `ucp` has a use for them too.

mod events;
mod mailbox;

use std::collections::VecDeque;

pub(crate) use events::{EventQueue, Notice};
pub(crate) use mailbox::Mailbox;
use ucs::{Error, Status};

/// Whether `queue` has room for `more` items, or could be given it.
#[inline]
pub(crate) fn reserve<T>(queue: &mut VecDeque<T>, more: usize) -> bool {
    queue.capacity() - queue.len() >= more || queue.try_reserve(more).is_ok()
}

/// What [`Iface::arm`](crate::Iface::arm) fails with, without [`wakeup`](crate::IfaceParams::wakeup).
pub(crate) fn no_wakeup() -> Error {
    Error::new(Status::Unsupported, "the interface was opened without wake-up")
}
