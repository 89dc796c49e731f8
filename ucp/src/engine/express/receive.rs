//! The short receive, and progress that hands what it finds straight to the engine's owner.

use ucs::mem::{SMALL, cache};
use ucs::slots::Slots;
use uct::cm::Cm;
use uct::{Iface, Messages, Peek};

use crate::am::{ActiveMessage, Inbox};
use crate::engine::driver::Driver;
use crate::engine::endpoint::Endpoint;
use crate::engine::ledger::Ledger;
use crate::engine::notice::{Completion, Notice};
use crate::engine::op::Op;
use crate::engine::port::Owners;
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

/// Goes on with a round. The first port is the one that is likeliest to have messages at a peek.
#[inline(always)]
fn step<T>(driver: &mut Driver, take: impl FnMut(Completion) -> Option<T>) -> Polled<T> {
    let Driver { ports, ledger, matcher, inbox, calls, has_chores: false, keen_looks, awaited, .. } = driver
    else {
        return Polled::Over(driver.progress_from(0));
    };
    let Some((first, others)) = ports.split_first_mut() else { return Polled::Over(0) };
    let (mut taken, mut next_port) = (None, 0);
    match first.iface.peek() {
        Peek::Messages(messages) => {
            (*keen_looks, *awaited) = (KEEN_LOOKS, 0);
            taken = receive_short(messages, &first.owners, ledger, &mut matcher.posted, inbox, take);
        }
        Peek::Idle
            if others.iter().all(|port| port.iface.is_idle())
                && calls.cm.as_ref().is_none_or(Cm::is_idle) =>
        {
            if *keen_looks > 0 {
                *keen_looks -= 1;
                cache::end_look();
            }
            return Polled::Over(0);
        }
        Peek::Idle => next_port = 1,
        Peek::Unknown => {}
    }
    let Some(Taken { polled, may_have_queued }) = taken else {
        return Polled::Over(driver.progress_from(next_port));
    };
    if may_have_queued {
        driver.settle();
    }
    polled
}

/// What the short receive did.
pub(in crate::engine) struct Taken<T> {
    pub polled: Polled<T>,
    /// Whether there may be work to do once the transport is no longer borrowed.
    may_have_queued: bool,
}

/// Acts on the first of `messages`, and on more if they are tagged, where that takes no queue and no search.
/// `None` if it has done nothing. Each completion goes to `take`, and it stops at one that this returns.
#[inline(always)]
pub(in crate::engine) fn receive_short<T>(
    messages: impl Messages,
    owners: &Owners,
    ledger: &mut Ledger,
    posted: &mut Posted,
    inbox: &mut Inbox,
    mut take: impl FnMut(Completion) -> Option<T>,
) -> Option<Taken<T>> {
    let (from, _) = owners.get(messages.ep())?;
    let endpoint = ledger.endpoints.get_mut(from).filter(|endpoint| endpoint.is_receptive())?;
    if Header::read_short_tag(messages.front()).is_some() {
        let polled = fill(messages, from, endpoint, posted, &mut ledger.ops, take)?;
        Some(Taken { polled, may_have_queued: false })
    } else if let Some(message) = inbox.arrive_whole(endpoint, from, messages.front()) {
        let last = messages.is_first();
        let _ = messages.consume();
        Some(Taken { polled: Polled::Active { message, last }, may_have_queued: false })
    } else if let Some((to, bytes)) = Header::read_last_data(messages.front()) {
        let completion = rma::initiator::answered(ledger, from, to, bytes)?;
        let _ = messages.consume();
        let polled = take(completion)
            .map_or(Polled::Over(1), |completion| Polled::Received { completion, last: true });
        Some(Taken { polled, may_have_queued: true })
    } else if serve_atomic(ledger, from, messages.front()) {
        let _ = messages.consume();
        Some(Taken { polled: Polled::Over(1), may_have_queued: true })
    } else {
        None
    }
}

/// Copies tagged messages into the receives that were posted first, for as long as they match. `None` if none did.
#[inline(always)]
fn fill<T>(
    mut messages: impl Messages,
    from: EndpointId,
    endpoint: &mut Endpoint,
    posted: &mut Posted,
    ops: &mut Slots<Op>,
    mut take: impl FnMut(Completion) -> Option<T>,
) -> Option<Polled<T>> {
    let mut count = 0;
    while let Some((tag, payload)) = Header::read_short_tag(messages.front())
        && let Some(receive @ &Receive { op, plain: Some(plain), .. }) = posted.oldest()
        && receive.fits(tag)
        && payload.len() <= plain.room.len()
        && endpoint.credit.owe_quietly(payload.len())
    {
        let last = posted.drop_oldest();
        ops.unreserve(op.0);
        endpoint.counters.count_received(payload.len());
        let (len, order) = (payload.len(), posted.arrivals);
        // Compiled twice, so that only a copy which makes a call has to save the registers.
        let result = if len <= SMALL {
            plain.cursor().write(payload)
        } else {
            std::hint::cold_path();
            plain.cursor().write(payload)
        };
        let rest = messages.consume();
        if let Some(completion) =
            take(Completion { cookie: plain.cookie, op, result, endpoint: from, tag, len, order })
        {
            return Some(Polled::Received { completion, last });
        }
        count += 1;
        let Some(rest) = (if last { None } else { rest() }) else { break };
        messages = rest;
    }
    (count > 0).then_some(Polled::Over(count))
}

/// Runs a peer's atomic operation, if that is what `message` is.
#[inline(never)]
fn serve_atomic(ledger: &mut Ledger, from: EndpointId, message: &[u8]) -> bool {
    matches!(Header::read(message), Some((header @ Header::Atomic { .. }, _))
        if rma::target::atomic(ledger, from, header).is_ok())
}
