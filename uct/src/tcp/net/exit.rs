//! Delivering what has been written before the process exits.
//!
//! Exit closes every socket abruptly, and the peer's next byte then resets the connection and drops what was still
//! to be sent. So sockets stay open until the peer's kernel has everything, or the peer is gone. That takes as long
//! as the peer takes to read, or at most the peer timeout if the program has failed. Input is thrown away meanwhile,
//! so that processes which exit together do not wait for each other.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use rustix::net::Shutdown;
use ucs::sys::{exit, fork};
use ucs::time::Backoff;

use super::{Link, Offset, Tail, liveness};

const FIRST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// How long the process itself waits for peers in its own container.
const HAND_OVER_AFTER: Duration = Duration::from_secs(1);
const WARN_AFTER: Duration = Duration::from_secs(10);
/// The most reads of one socket in a pass.
const DISCARDS: usize = 256;

static IS_DISCARDING: AtomicBool = AtomicBool::new(false);

/// Whether input is being thrown away. What another thread has just read may then have come after a gap.
#[inline]
pub(super) fn is_discarding() -> bool {
    // Relaxed: the socket's lock in the kernel orders the store before any read that follows a discard.
    IS_DISCARDING.load(Ordering::Relaxed)
}

/// A connection, and how much of it has to arrive. That is known once its tail has been written.
struct Owed<'a>(&'a Link, Option<Offset>);

impl Owed<'_> {
    /// Writes more of `tail`, and says whether anything is left to wait for.
    fn advance(&mut self, tail: &mut Tail) -> bool {
        let Self(link, end) = self;
        if end.is_none() {
            match tail.write(link) {
                Ok(true) => *end = link.undelivered(),
                written => return written.is_ok(),
            }
        }
        end.is_some_and(|end| link.is_delivering() && !link.has_delivered(&link.vitals(), end))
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
    let mut owed: Vec<_> = links.iter().map(|link| Owed(link, None)).collect();
    owed.retain_mut(|owed| owed.advance(&mut owed.0.tail()));
    if owed.is_empty() {
        return;
    }
    IS_DISCARDING.store(true, Ordering::Relaxed);
    let (start, mut may_hand_over, mut has_warned) = (Instant::now(), true, false);
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    loop {
        links.iter().for_each(|link| _ = discard_input(link));
        owed.retain_mut(|owed| discard_input(owed.0) && owed.advance(&mut owed.0.tail()));
        if exit::is_failing() {
            owed.retain(|Owed(link, _)| is_worth_waiting_for(link, start.elapsed()));
        }
        let Some(&Owed(first, _)) = owed.first() else { return };
        if start.elapsed() >= HAND_OVER_AFTER
            && owed
                .iter()
                .all(|Owed(link, _)| link.is_local() && link.shares_container.load(Ordering::Relaxed))
            && mem::take(&mut may_hand_over)
            && hand_over(&mut owed)
        {
            // Dropping a link would end its connection.
            return links.iter().for_each(|link| mem::forget(Arc::clone(link)));
        }
        if start.elapsed() >= WARN_AFTER && !mem::replace(&mut has_warned, true) {
            ucs::warn!("exit waits for {} to receive the messages that were sent to it", first.address);
        }
        thread::sleep(backoff.next_pause());
    }
}

/// A program that has failed must not hold up its job.
fn is_worth_waiting_for(link: &Link, waited: Duration) -> bool {
    let has_time = link.monitor.get().is_some_and(|monitor| waited < monitor.timeout());
    if !has_time {
        ucs::warn!("the program has failed, and exits with messages that {} has not taken", link.address);
    }
    has_time
}

/// Leaves the sockets to a child, since a peer in this container may be waiting for this process to exit before it
/// reads. For any other peer that would not do: the end of this process may be the end of its container or its job
/// step.
fn hand_over(owed: &mut [Owed<'_>]) -> bool {
    let sockets = owed.iter().map(|Owed(link, _)| link.as_fd().as_raw_fd()).collect();
    let mut tails: Vec<_> = owed.iter().map(|&Owed(link, _)| link.tail()).collect();
    let step = |(owed, tail): (&mut Owed<'_>, &mut MutexGuard<'_, Tail>)| {
        let is_pending = discard_input(owed.0) && owed.advance(tail);
        if tail.is_written() {
            owed.0.shut(Shutdown::Write);
        }
        is_pending
    };
    let linger = || {
        while owed.iter_mut().zip(&mut tails).map(step).fold(false, |any, is_pending| any | is_pending) {
            thread::sleep(LONGEST_PAUSE);
        }
    };
    // The children of process 1 die with it.
    // SAFETY: `linger` only sleeps, and makes system calls on these sockets. The tails are locked already, and each
    // link knows by now that it is local.
    let has_child = process::id() != 1 && unsafe { fork::leave_behind(sockets, linger) };
    tails.iter_mut().for_each(|tail| tail.is_handed_over = has_child);
    has_child
}
