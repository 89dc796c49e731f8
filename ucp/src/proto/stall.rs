//! Stretching a receiver's budgets for a sender that would otherwise wait for ever.
//!
//! Programs rely on buffering: two ranks each send, and only then receive. So a sender that has been out of credit for
//! a while says so, again and again. Its receiver lets it go on if the user takes nothing of its meanwhile and yet
//! waits for something else, which may be behind what is stalled. A receiver that is slow, or waits for nothing, keeps
//! its budgets. It stretches none while it holds its limit beyond them.
//!
//! The data moves to the receiver, and is not buffered by the sender, so that a send that is complete has always left.

use std::time::Duration;

use hashbrown::HashMap;

use super::credit;
use crate::engine::ledger::Ledger;
use crate::engine::port::{self, Port};
use crate::engine::timers::Timer;
use crate::engine::work::Queue;
use crate::engine::{EndpointId, OpId};
use crate::stream;
use crate::tag::Matcher;
use crate::wire::Header;

/// How often a sender that is out of credit looks whether it is stalled.
const PERIOD: Duration = Duration::from_millis(100);
/// A receiver stretches a budget at the earliest when it has heard of a stall so often.
const LEAST_REPORTS: usize = 2;
/// Unless its own sends are stalled too, it waits for one more report for each so many bytes.
const BYTES_A_REPORT: usize = 4 << 20;

/// What an endpoint has a budget for.
#[derive(Clone, Copy)]
pub(crate) enum Budget {
    Tagged,
    Stream,
    Active,
}

/// A sender that is out of credit. It has a timer for as long as it is here.
#[derive(Default)]
struct Watch {
    /// The payload of its sends that were offered for want of credit, and have not been answered.
    deferred: usize,
    /// What that was at the last report, unless there has been none.
    reported: Option<usize>,
    awaits_answer: bool,
}

#[derive(Default)]
pub(crate) struct Stalls {
    watches: HashMap<EndpointId, Watch>,
    /// What each [`Budget`] of an endpoint has been stretched by.
    extras: HashMap<EndpointId, [usize; 3]>,
    /// Whether the user has looked for a message in vain since the last report came.
    pub has_missed: bool,
    /// Whether a peer has stretched a budget for this worker. Its program then relies on buffering, and may wait for
    /// its peers' sends in ways that cannot be seen from here.
    was_let_on: bool,
    has_warned: bool,
}

impl Stalls {
    /// Forgets what an endpoint that has ended was given.
    pub fn forget(&mut self, id: EndpointId) {
        self.extras.remove(&id);
    }
}

/// How much of an endpoint's may wait here.
pub(crate) fn allowance(ledger: &Ledger, id: EndpointId, budget: Budget) -> usize {
    let extra = ledger.stalls.extras.get(&id).map_or(0, |extras| extras[budget as usize]);
    base(ledger, budget).saturating_add(extra)
}

/// Whether `len` is more than that.
#[inline]
pub(crate) fn exceeds(ledger: &Ledger, id: EndpointId, budget: Budget, len: usize) -> bool {
    len > base(ledger, budget) && len > allowance(ledger, id, budget)
}

#[inline]
fn base(ledger: &Ledger, budget: Budget) -> usize {
    let configured = ledger.context.config().unexpected_budget.0;
    if let Budget::Stream = budget { stream::window(configured) } else { configured }
}

/// Notes that an endpoint is out of credit.
#[cold]
pub(crate) fn watch(ledger: &mut Ledger, ports: &[Port], id: EndpointId) {
    ledger.stalls.watches.entry(id).or_insert_with(|| {
        ledger.timers.set(port::now(ports) + PERIOD, id, Timer::Stall);
        Watch::default()
    });
}

/// Notes a send that is offered for want of credit.
pub(crate) fn defer(ledger: &mut Ledger, ports: &[Port], id: OpId) {
    let op = &mut ledger.ops[id.0];
    op.is_deferred = true;
    let (endpoint, len) = (op.endpoint, op.len);
    watch(ledger, ports, endpoint);
    ledger.stalls.watches.entry(endpoint).and_modify(|watch| watch.deferred += len);
}

/// Notes that a send no longer waits for its receive.
#[inline]
pub(crate) fn undefer(ledger: &mut Ledger, id: OpId) {
    let op = &mut ledger.ops[id.0];
    if std::mem::take(&mut op.is_deferred) {
        ledger.stalls.watches.entry(op.endpoint).and_modify(|watch| watch.deferred -= op.len);
    }
}

/// Reports a stall, or stops watching an endpoint that has none.
pub(crate) fn look(ledger: &mut Ledger, ports: &[Port], id: EndpointId) {
    let Some(watch) = ledger.stalls.watches.get_mut(&id) else { return };
    let stalled = ledger.endpoints.open(id).ok().and_then(|endpoint| {
        let has_queued = endpoint.queues.front(Queue::Ordered).is_some();
        let is_blocked = endpoint.queues.front(Queue::Stream).is_some()
            || (has_queued && endpoint.credit.lacks_envelopes());
        (is_blocked || watch.deferred > 0).then_some((&mut endpoint.credit, has_queued, is_blocked))
    });
    let Some((credit, has_queued, is_blocked)) = stalled else {
        ledger.stalls.watches.remove(&id);
        return;
    };
    ledger.timers.set(port::now(ports) + PERIOD, id, Timer::Stall);
    // What is still to go may be just what the receiver waits for.
    let deferred = if has_queued { 0 } else { watch.deferred };
    if watch.awaits_answer || (deferred == 0 && !is_blocked) {
        return;
    }
    let paid = credit.available.min(deferred);
    credit.available -= paid;
    let again = watch.reported.replace(deferred).is_some_and(|before| deferred <= before);
    watch.awaits_answer = true;
    ledger.reply(id, Header::Stalled { deferred: deferred as u64, paid: paid as u64, again: again.into() });
}

/// Takes the peer's report: it has `deferred` bytes on offer, and has `paid` so much credit towards them.
pub(crate) fn reported(
    ledger: &mut Ledger,
    matcher: &mut Matcher,
    from: EndpointId,
    (deferred, paid): (usize, usize),
    again: bool,
) {
    let endpoint = &mut ledger.endpoints[from];
    endpoint.credit.stalls = if again { endpoint.credit.stalls.saturating_add(1) } else { 1 };
    let (reports, withholds) = (usize::from(endpoint.credit.stalls), endpoint.credit.withholds_envelopes());
    let [tagged, stream, active] =
        [Budget::Tagged, Budget::Stream, Budget::Active].map(|budget| allowance(ledger, from, budget));
    // Each budget that is in the way doubles, or grows by all that is on offer.
    let wanted = [
        if deferred > paid { tagged.max(deferred - paid) } else { 0 },
        if stream::outstanding(&ledger.endpoints[from]) >= stream { stream } else { 0 },
        if withholds { active.max(BYTES_A_REPORT) } else { 0 },
    ];
    let is_waiting =
        std::mem::take(&mut ledger.stalls.has_missed) || !ledger.ops.is_empty() || ledger.stalls.was_let_on;
    let is_stalled_too = ledger.stalls.watches.values().any(|watch| watch.reported.is_some());
    let bytes =
        wanted.into_iter().fold(0, usize::saturating_add).min(ledger.context.config().max_unexpected_size.0);
    let patience = LEAST_REPORTS + if is_stalled_too { 0 } else { bytes / BYTES_A_REPORT };
    let given @ [tagged, stream, _] =
        if is_waiting && reports >= patience { stretch(ledger, from, wanted) } else { [0; 3] };
    // A user who is receiving gets to what is on offer soon enough. A search that has found nothing is seldom repeated.
    let unspent = if tagged > 0 || (reports >= LEAST_REPORTS && reports.is_power_of_two()) {
        matcher.prefetch(ledger, from, paid.saturating_add(tagged))
    } else {
        paid
    };
    credit::grant_envelopes(ledger, matcher, from);
    ledger.reply(
        from,
        Header::StallAnswer {
            tag: unspent as u64,
            stream: stream as u64,
            stretched: (given != [0; 3]).into(),
        },
    );
}

/// Stretches an endpoint's budgets as far towards `wanted` as the worker's limit allows, and returns by how much.
fn stretch(ledger: &mut Ledger, id: EndpointId, wanted: [usize; 3]) -> [usize; 3] {
    if wanted == [0; 3] {
        return wanted;
    }
    // What other endpoints were given and no longer use does not count, or senders that take turns would use it all up.
    let others =
        ledger.stalls.extras.keys().filter(|&&other| other != id).map(|&other| excess(ledger, other));
    let taken = others.chain(ledger.stalls.extras.get(&id).into_iter().flatten().copied()).sum();
    let mut room = ledger.context.config().max_unexpected_size.0.saturating_sub(taken);
    let given = wanted.map(|wanted| {
        let given = wanted.min(room);
        room -= given;
        given
    });
    let stalls = &mut ledger.stalls;
    if given != [0; 3] {
        stalls.extras.entry(id).or_default().iter_mut().zip(given).for_each(|(extra, given)| *extra += given);
        ledger.endpoints[id].credit.stalls = 0;
    } else if !std::mem::replace(&mut stalls.has_warned, true) {
        ucs::warn!(
            "{} waits until more of its messages are received, since this worker holds as much as it may \
             (see UCX_UNEXPECTED_BUDGET and UCX_MAX_UNEXPECTED_SIZE)",
            ledger.endpoints[id].peer
        );
    }
    given
}

/// How much of an endpoint's waits here beyond the budgets that it started with.
fn excess(ledger: &Ledger, id: EndpointId) -> usize {
    let Some(endpoint) = ledger.endpoints.get(id) else { return 0 };
    let used = [
        (Budget::Tagged, endpoint.credit.buffered),
        (Budget::Stream, stream::outstanding(endpoint)),
        (Budget::Active, endpoint.credit.held_bytes()),
    ];
    used.into_iter().map(|(budget, used)| used.saturating_sub(base(ledger, budget))).sum()
}

/// Takes the answer to a report: credit for tagged payload, and a wider window for the stream.
pub(crate) fn answered(
    ledger: &mut Ledger,
    from: EndpointId,
    (tag, stream): (usize, usize),
    is_stretched: bool,
) {
    ledger.stalls.watches.entry(from).and_modify(|watch| watch.awaits_answer = false);
    ledger.stalls.was_let_on |= is_stretched;
    stream::widen(&mut ledger.endpoints[from], stream);
    credit::returned(ledger, from, tag, 0, 0);
}
