//! The short receive, and progress that hands what it finds straight to the engine's owner.
//!
//! It serves every transport, thread mode and API. It either does its whole job, or leaves the message for its protocol.

use ucs::mem::{SMALL, cache};
use ucs::sys::background;
use uct::{Iface, Messages, Peek};

use super::Engine;
use crate::core::{ActiveMessage, Completion, Core, Endpoint, EndpointId, Notice, Owners, Requests};
use crate::matching::{Matcher, Plain, PostedReceives, Receive};
use crate::proto::eager::{AmFirst, Tag};
use crate::wire::Header;

/// After a message, another from a near core is likely within so many idle polls. Those are kept from running ahead
/// of each other, and later ones are left cheap.
const CAREFUL_POLLS: u16 = 16;
/// After so many, no answer is on its way, and making polls cheap is worth a few instructions at the next message.
const POLLS_BEFORE_LULL: u16 = 64;

/// What [`Engine::poll_with`] found.
#[derive(Debug)]
#[must_use]
pub enum Polled<T = Completion> {
    /// A receive has its data. Poll again, unless it was the `last` that was posted.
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

impl Polled {
    pub(super) fn into_notice(self) -> Option<Notice> {
        match self {
            Self::Received { completion, .. } => Some(Notice::Completed(completion)),
            Self::Active { message, .. } => Some(Notice::ActiveMessage(message)),
            Self::Over(_) => None,
        }
    }
}

/// Making progress.
impl Engine {
    /// Polls each transport once, and returns how many events there were. Notices may wait even if that is 0.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn progress(&mut self) -> usize {
        let mut events = 0;
        loop {
            let (notice, last) = match self.step(Some) {
                Polled::Received { completion, last } => (Notice::Completed(completion), last),
                Polled::Active { message, .. } => (Notice::ActiveMessage(message), false),
                Polled::Over(more) => return events + more,
            };
            self.core.notify(notice);
            events += 1;
            if last {
                return events;
            }
        }
    }

    /// As [`progress`](Self::progress), but breaks off to hand over a short active message at once. The completion of a
    /// short receive, which has succeeded on contiguous data, goes to `take`, and it breaks off for what that returns.
    #[inline(always)]
    pub fn poll_with<T>(&mut self, take: impl FnMut(Completion) -> Option<T>) -> Polled<T> {
        if !self.core.has_notices() {
            self.step(take)
        } else {
            std::hint::cold_path();
            Polled::Over(self.progress_from(0))
        }
    }

    /// Follows a poll that found nothing, and says whether the lull can stand for the next ones.
    #[inline(always)]
    pub(super) fn begins_lull(&mut self) -> bool {
        self.idle_polls > POLLS_BEFORE_LULL && self.restart_lull()
    }

    #[inline(never)]
    fn restart_lull(&mut self) -> bool {
        let Self { ifaces, connections, lull, idle_polls, .. } = self;
        lull.restart();
        *idle_polls = idle_polls.saturating_add(lull.skipped().into());
        !self.has_other_work
            && !self.core.has_notices()
            && connections.cm.as_ref().is_none_or(|cm| cm.lull(lull))
            && ifaces.open.iter_mut().all(|iface| iface.transport.lull(lull))
    }

    /// Goes on with a round. The first interface is the one that is likeliest to have messages at a peek.
    #[inline(always)]
    fn step<T>(&mut self, take: impl FnMut(Completion) -> Option<T>) -> Polled<T> {
        let Self { ifaces, core, matcher, connections, has_other_work: false, idle_polls, awaited, .. } =
            self
        else {
            return Polled::Over(self.progress_from(0));
        };
        let Some((first, others)) = ifaces.open.split_first_mut() else { return Polled::Over(0) };
        let next = match first.transport.peek() {
            Peek::Messages(messages) => {
                (*idle_polls, *awaited) = (0, 0);
                if let Some(polled) = receive_short(messages, &first.owners, core, matcher, take) {
                    return polled;
                }
                None
            }
            Peek::Idle
                if others.iter().all(|iface| iface.transport.is_idle())
                    && connections.cm.as_ref().is_none_or(|cm| cm.is_idle()) =>
            {
                *idle_polls = idle_polls.wrapping_add(1);
                if *idle_polls <= CAREFUL_POLLS {
                    cache::end_look();
                    if *idle_polls == 0 {
                        background::let_run();
                        matcher.payloads.shrink();
                    }
                }
                return Polled::Over(0);
            }
            Peek::Idle => Some(1),
            Peek::Unknown => Some(0),
        };
        Polled::Over(match next {
            Some(next) => self.progress_from(next),
            None => self.receive_peeked(),
        })
    }
}

/// Acts on the first of `messages`, and on more if they are tagged, where that takes no queue and no search.
/// `None` if it has done nothing. Each completion goes to `take`, and it stops at one that this returns.
#[inline(always)]
pub(super) fn receive_short<T>(
    messages: impl Messages,
    owners: &Owners,
    core: &mut Core,
    matcher: &mut Matcher,
    take: impl FnMut(Completion) -> Option<T>,
) -> Option<Polled<T>> {
    let (from, _) = owners.get(messages.ep())?;
    let endpoint = core.endpoints.get_mut(from).filter(|endpoint| endpoint.is_receptive())?;
    if Tag::read(messages.front()).is_some() {
        return fill(messages, (from, endpoint), &mut matcher.posted, &mut core.requests, take);
    }
    let (header, payload) = AmFirst::read(messages.front()).filter(|(header, payload)| {
        payload.len().checked_sub(header.header_len as usize) == Some(header.len)
    })?;
    let (mut message, data) = header.open(&mut matcher.spares, (from, endpoint), payload).ok()?;
    message.fill(data);
    endpoint.counters.count_received(data.len());
    let last = messages.is_first();
    let _ = messages.consume();
    Some(Polled::Active { message, last })
}

/// Copies tagged messages into the receives that were posted first, for as long as they match. `None` if none did.
#[inline(always)]
fn fill<T>(
    mut messages: impl Messages,
    (from, endpoint): (EndpointId, &mut Endpoint),
    posted: &mut PostedReceives,
    requests: &mut Requests,
    mut take: impl FnMut(Completion) -> Option<T>,
) -> Option<Polled<T>> {
    let mut count = 0;
    while let Some((Tag { tag }, payload)) = Tag::read(messages.front())
        && let Some(receive @ &Receive { request, plain: Some(Plain { cookie, room }), .. }) = posted.oldest()
        && receive.fits(tag)
        && payload.len() <= room.cursor().len()
        && endpoint.credit.owe_quietly(payload.len())
    {
        let last = posted.drop_oldest();
        requests.retire(request);
        endpoint.counters.count_received(payload.len());
        let (len, order) = (payload.len(), posted.arrivals);
        // Compiled twice, so that only a copy which makes a call has to save the registers.
        let result = if len <= SMALL {
            room.cursor().write(payload)
        } else {
            std::hint::cold_path();
            room.cursor().write(payload)
        };
        let rest = messages.consume();
        if let Some(completion) =
            take(Completion { cookie, request, result, endpoint: from, tag, len, order })
        {
            return Some(Polled::Received { completion, last });
        }
        count += 1;
        let Some(rest) = (if last { None } else { rest() }) else { break };
        messages = rest;
    }
    (count > 0).then_some(Polled::Over(count))
}
