//! Delivering what has been written before the process exits.
//!
//! Exit closes every socket abruptly, and the peer's next byte then resets the connection and drops what was still
//! to be sent. So sockets stay open until the peer's kernel has everything, or the peer is gone. That takes as long
//! as the peer takes to read. Input is thrown away meanwhile, so that processes which exit together do not wait
//! for each other.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use rustix::net::Shutdown;
use ucs::sys::fork;

use super::{Link, Offset, liveness};

const FIRST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// How long the process itself waits for peers on this host.
const HAND_OVER_AFTER: Duration = Duration::from_secs(1);
const WARN_AFTER: Duration = Duration::from_secs(10);
/// The most reads of one socket in a pass.
const DISCARDS: usize = 256;

static IS_DISCARDING: AtomicBool = AtomicBool::new(false);

/// Whether input is being thrown away. What another thread has just read may then have come after a gap.
#[inline(always)]
pub(super) fn is_discarding() -> bool {
    // Relaxed: the socket's lock in the kernel orders the store before any read that follows a discard.
    IS_DISCARDING.load(Ordering::Relaxed)
}

/// A connection, and how much of it has to arrive.
struct Owed(Arc<Link>, Offset);

impl Owed {
    fn is_pending(&self) -> bool {
        let Self(link, end) = self;
        discard_input(link) && link.is_delivering() && !link.has_delivered(&link.vitals(), *end)
    }
}

/// Says whether the peer's side is still open.
fn discard_input(link: &Link) -> bool {
    (0..DISCARDS)
        .map(|_| link.discard())
        .find(|read| !matches!(read, Ok(1..)))
        .is_none_or(|read| read.is_ok())
}

pub(super) fn deliver() {
    let links = liveness::all_links();
    let mut owed: Vec<_> =
        links.iter().filter_map(|link| Some(Owed(link.clone(), link.undelivered()?))).collect();
    if owed.is_empty() {
        return;
    }
    IS_DISCARDING.store(true, Ordering::Relaxed);
    let (start, mut pause, mut may_hand_over, mut has_warned) = (Instant::now(), FIRST_PAUSE, true, false);
    loop {
        links.iter().for_each(|link| _ = discard_input(link));
        owed.retain(Owed::is_pending);
        let Some(Owed(first, _)) = owed.first() else { return };
        if start.elapsed() >= HAND_OVER_AFTER
            && owed.iter().all(|Owed(link, _)| link.is_local())
            && mem::take(&mut may_hand_over)
            && hand_over(&owed)
        {
            // Dropping a link would end its connection.
            return mem::forget(owed);
        }
        if start.elapsed() >= WARN_AFTER && !mem::replace(&mut has_warned, true) {
            ucs::warn!("exit waits for {} to receive the messages that were sent to it", first.address);
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Leaves the sockets to a child, since a peer on this host may be waiting for this process to exit before it reads.
/// For a distant peer that would not do: the end of this process may be the end of its container or its job step.
fn hand_over(owed: &[Owed]) -> bool {
    let linger = || {
        owed.iter().for_each(|Owed(link, _)| link.shut(Shutdown::Write));
        while owed.iter().filter(|owed| owed.is_pending()).count() > 0 {
            thread::sleep(LONGEST_PAUSE);
        }
    };
    let sockets = owed.iter().map(|Owed(link, _)| link.as_fd().as_raw_fd()).collect();
    // The children of process 1 die with it.
    // SAFETY: `linger` only sleeps, and makes system calls on these sockets. Each link knows by now that it is local.
    process::id() != 1 && unsafe { fork::leave_behind(sockets, linger) }
}
