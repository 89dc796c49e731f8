//! Sockets, and what the background thread does with them. Interfaces and [`cm`](crate::cm) share it.
//!
//! Nothing here waits for an owner to poll: results are left in a [mailbox](crate::common::Mailbox).

mod acceptor;
mod blob;
mod connector;
mod exit;
mod linger;
mod link;
mod liveness;
mod tail;
mod vitals;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use acceptor::{Acceptor, Refusal};
pub(crate) use blob::Outgoing;
pub(crate) use connector::{Connector, Unanswered};
pub(crate) use linger::linger;
pub(crate) use link::{Link, MAX_SPANS, Tuning};
pub(crate) use liveness::LivenessMonitor;
pub(crate) use tail::Tail;
pub(crate) use vitals::Offset;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
