//! Progress that hands a short message straight to the engine's owner.
#![allow(unsafe_code)]

use ucs::mem::{cache, copy};
use ucs::slots::Slots;
use uct::shm::Burst;
use uct::{Glance, Iface};

use crate::am::ActiveMessage;
use crate::engine::driver::Driver;
use crate::engine::endpoint::Endpoint;
use crate::engine::ledger::Ledger;
use crate::engine::notice::{Completion, Notice};
use crate::engine::op::Op;
use crate::engine::{EndpointId, Engine};
use crate::rma;
use crate::tag::{Posted, Receive};
use crate::wire::Header;

/// After a message, another from a near core is likely within so many idle polls. Those are kept from running ahead
/// of each other, and later ones are left cheap.
const KEEN_LOOKS: u8 = 16;

/// What [`Engine::poll`] found.
#[derive(Debug)]
#[must_use]
pub enum Polled<T = Completion> {
    /// An operation has its data. Poll again, unless it was the `last` that was posted.
    Received {
        /// In place of its notice.
        completion: T,
        /// Whether further messages could only be buffered.
        last: bool,
    },
    /// An active message has arrived. Poll again, unless it is likely to be the `last`.
    Active {
        /// In place of its notice.
        message: ActiveMessage,
        /// Whether it seems to have come alone, so that its answer should not wait for another look.
        last: bool,
    },
    /// The round is over or has been left off, after this many more events. Notices may wait.
    Over(usize),
}

/// Making progress.
impl Engine {
    /// Polls each transport once, and returns how many events there were. Notices may wait even if that is 0.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn progress(&mut self) -> usize {
        let mut events = 0;
        loop {
            let (notice, last) = match step(&mut self.driver, Some) {
                Polled::Received { completion, last } => (Notice::Completed(completion), last),
                Polled::Active { message, .. } => (Notice::ActiveMessage(message), false),
                Polled::Over(more) => return events + more,
            };
            self.driver.ledger.notices.push_back(notice);
            events += 1;
            if last {
                return events;
            }
        }
    }

    /// As [`progress`](Self::progress), but breaks off to hand over a short message at once.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn poll(&mut self) -> Polled {
        self.poll_with(Some)
    }

    /// As [`poll`](Self::poll), but hands each such completion to `take`, and breaks off only for what that returns.
    /// The operation has succeeded, and its data is contiguous.
    #[inline(always)]
    pub fn poll_with<T>(&mut self, take: impl FnMut(Completion) -> Option<T>) -> Polled<T> {
        if self.driver.ledger.notices.is_empty() {
            step(&mut self.driver, take)
        } else {
            std::hint::cold_path();
            Polled::Over(self.driver.progress_from(0))
        }
    }
}

/// Goes on with a round. Shared memory, if it is there, is the first port.
#[inline(always)]
fn step<T>(driver: &mut Driver, mut take: impl FnMut(Completion) -> Option<T>) -> Polled<T> {
    let Driver { ports, ledger, matcher, inbox, has_chores: false, keen_looks, awaited, .. } = driver else {
        return Polled::Over(driver.progress_from(0));
    };
    let Some((first, others)) = ports.split_first_mut() else { return Polled::Over(0) };
    let burst = match first.iface.glance() {
        Glance::Messages(burst) => burst,
        Glance::Nothing if others.iter().all(|port| port.iface.is_idle()) => {
            if *keen_looks > 0 {
                *keen_looks -= 1;
                cache::end_look();
            }
            return Polled::Over(0);
        }
        Glance::Nothing => return Polled::Over(driver.progress_from(1)),
        _ => return Polled::Over(driver.progress_from(0)),
    };
    (*keen_looks, *awaited) = (KEEN_LOOKS, 0);
    if let Some((from, _)) = first.owners.get(burst.ep())
        && let Some(endpoint) = ledger.endpoints.get_mut(from).filter(|endpoint| endpoint.is_receptive())
    {
        if Header::read_short_tag(burst.front()).is_some() {
            if let Some(polled) = fill(burst, from, endpoint, &mut matcher.posted, &mut ledger.ops, take) {
                return polled;
            }
        } else if let Some(message) = inbox.arrive_whole(endpoint, from, burst.front()) {
            let last = burst.is_fresh();
            burst.take();
            return Polled::Active { message, last };
        } else if let Some((to, bytes)) = Header::read_last_data(burst.front()) {
            if let Some(completion) = rma::initiator::answered(ledger, from, to, bytes) {
                burst.take();
                driver.settle();
                let Some(completion) = take(completion) else { return Polled::Over(1) };
                return Polled::Received { completion, last: true };
            }
        } else if serve_atomic(ledger, from, burst.front()) {
            burst.take();
            driver.settle();
            return Polled::Over(1);
        }
    }
    Polled::Over(driver.progress_from(0))
}

/// Copies tagged messages into the receives that were posted first, for as long as they match. `None` if none did.
#[inline(always)]
fn fill<T>(
    mut burst: Burst<'_>,
    from: EndpointId,
    endpoint: &mut Endpoint,
    posted: &mut Posted,
    ops: &mut Slots<Op>,
    mut take: impl FnMut(Completion) -> Option<T>,
) -> Option<Polled<T>> {
    /// Takes the receives that have been filled off the queue, also if `take` unwinds.
    struct Filled<'a> {
        posted: &'a mut Posted,
        count: usize,
    }

    impl Drop for Filled<'_> {
        #[inline(always)]
        fn drop(&mut self) {
            self.posted.drop_oldest(self.count);
        }
    }

    let mut filled = Filled { posted, count: 0 };
    let (receives, mut bytes, mut taken) = (filled.posted.in_order(), 0, None);
    while let Some((tag, payload)) = Header::read_short_tag(burst.front())
        && let Some(receive @ &Receive { op, plain: Some(plain), .. }) = receives.get(filled.count)
        && receive.fits(tag)
        && payload.len() <= plain.room.len()
        && endpoint.credit.owe_quietly(payload.len())
    {
        // SAFETY: the receive's memory is promised, and has room for the payload.
        unsafe { copy(payload.as_ptr(), plain.room.as_ptr(), payload.len()) };
        ops.unreserve(op.0);
        let passed = burst.pass();
        (filled.count, bytes) = (filled.count + 1, bytes + payload.len());
        taken = take(Completion {
            cookie: plain.cookie,
            op,
            result: Ok(()),
            endpoint: from,
            tag,
            len: payload.len(),
            order: filled.posted.arrivals + filled.count as u64,
        });
        if taken.is_some() || filled.count == receives.len() {
            break;
        }
        let Some(rest) = passed.rest() else { break };
        burst = rest;
    }
    if filled.count == 0 {
        return None;
    }
    endpoint.counters.count_several_received(filled.count, bytes);
    Some(match taken {
        Some(completion) => Polled::Received { completion, last: filled.count == receives.len() },
        None => Polled::Over(filled.count),
    })
}

/// Runs a peer's atomic operation, if that is what `message` is.
#[inline(never)]
fn serve_atomic(ledger: &mut Ledger, from: EndpointId, message: &[u8]) -> bool {
    matches!(Header::read(message), Some((header @ Header::Atomic { .. }, _))
        if rma::target::atomic(ledger, from, header).is_ok())
}
