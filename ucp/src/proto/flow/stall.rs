//! Stretching a receiver's budgets for a sender that would otherwise wait for ever.
//!
//! Programs rely on buffering: two ranks each send, and only then receive. So a sender that has been out of credit for
//! a while says so, again and again. Its receiver lets it go on if the user takes nothing of its meanwhile and yet
//! waits for something else, which may be behind what is stalled. A receiver that is slow, or waits for nothing, keeps
//! its budgets. It stretches none while it holds its limit beyond them.
//!
//! The data moves to the receiver, and is not buffered by the sender, so that a send that is complete has always left.

use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::credit::{self, Grant};
use crate::core::{Core, EndpointId, Queue, Request, RequestId, Sender, Violation};
use crate::proto::tag::returns;
use crate::proto::{Message, Payload, Receiver, stream};
use crate::wire::headers;

headers! {
    /// The sender is out of credit, and has been since its last such report if this is `again`. It has kept `deferred`
    /// bytes for want of it, and gives up `paid` of its credit for them.
    29 => Stalled { deferred: usize, paid: usize, again: bool },
    /// Answers `Stalled` with credit for tagged payload, and with how much wider the stream's window has become.
    30 => StallAnswer { tag: usize, stream: usize, is_stretched: bool },
}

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

impl Budget {
    const ALL: [Self; 3] = [Self::Tagged, Self::Stream, Self::Active];
}

/// A sender that is out of credit. It has a timer for as long as it is here.
#[derive(Default)]
struct Watch {
    /// The payload of its sends that use rendezvous for want of credit, and have not been answered.
    deferred: usize,
    /// What that was at the last report, unless there has been none.
    reported: Option<usize>,
    awaits_answer: bool,
}

#[derive(Default)]
struct Stalls {
    watches: HashMap<EndpointId, Watch>,
    /// What each [`Budget`] of an endpoint has been stretched by.
    extras: HashMap<EndpointId, [usize; 3]>,
    /// Whether the user has looked for a message in vain since the last report came.
    has_missed: bool,
    /// Whether a peer has stretched a budget for this worker. Its program then relies on buffering, and may wait for
    /// its peers' sends in ways that cannot be seen from here.
    was_let_on: bool,
    has_warned: bool,
}

fn stalls(core: &mut Core) -> &mut Stalls {
    core.states.entry()
}

/// Notes that the user has looked for a message in vain, and so may be waiting for one that is stalled.
#[inline]
pub(crate) fn note_miss(core: &mut Core) {
    stalls(core).has_missed = true;
}

/// Forgets what an endpoint that has ended was given.
pub(crate) fn forget(core: &mut Core, id: EndpointId) {
    stalls(core).extras.remove(&id);
}

/// How much of an endpoint's may wait here.
fn allowance(core: &Core, id: EndpointId, budget: Budget) -> usize {
    let extras = core.states.get::<Stalls>().and_then(|stalls| stalls.extras.get(&id));
    base(core, budget).saturating_add(extras.map_or(0, |extras| extras[budget as usize]))
}

/// Whether `len` is more than that.
#[inline]
pub(in crate::proto) fn exceeds(core: &Core, id: EndpointId, budget: Budget, len: usize) -> bool {
    len > base(core, budget) && len > allowance(core, id, budget)
}

#[inline]
fn base(core: &Core, budget: Budget) -> usize {
    let configured = core.context().config().unexpected_budget.0;
    if let Budget::Stream = budget { stream::window(configured) } else { configured }
}

/// Notes that an endpoint is out of credit.
#[cold]
pub(in crate::proto) fn watch(tx: &mut Sender<'_>) {
    if stalls(tx.core).watches.try_insert(tx.to, Watch::default()).is_ok() {
        tx.core.set_timer(tx.now() + PERIOD, tx.to, look);
    }
}

/// Notes a send that uses rendezvous for want of credit.
pub(in crate::proto) fn defer(tx: &mut Sender<'_>, id: RequestId) {
    watch(tx);
    let len = tx.request(id).len;
    stalls(tx.core).watches.entry(tx.to).and_modify(|watch| watch.deferred += len);
}

/// Notes that such a send no longer waits for its receive.
pub(in crate::proto) fn undefer(core: &mut Core, id: RequestId) {
    let Request { endpoint, len, .. } = core.requests[id];
    stalls(core).watches.entry(endpoint).and_modify(|watch| watch.deferred -= len);
}

/// Reports a stall, or stops watching an endpoint that has none.
fn look(core: &mut Core, id: EndpointId, now: Instant) {
    let watches = &mut core.states.entry::<Stalls>().watches;
    let Some(watch) = watches.get_mut(&id) else { return };
    let stalled = core.endpoints.open(id).ok().and_then(|endpoint| {
        let has_queued = |queue| endpoint.lanes[0].pending.front(queue).is_some();
        let (has_ordered, has_aside) = (has_queued(Queue::Ordered), has_queued(Queue::Aside));
        let is_blocked = has_aside || (has_ordered && endpoint.credit.lacks_envelopes());
        (is_blocked || watch.deferred > 0).then_some((&mut endpoint.credit, has_ordered, is_blocked))
    });
    let Some((credit, has_ordered, is_blocked)) = stalled else {
        watches.remove(&id);
        return;
    };
    // While requests are queued, the receiver may be waiting for one of those, and not for a deferred send.
    let deferred = if has_ordered { 0 } else { watch.deferred };
    if !watch.awaits_answer && (deferred > 0 || is_blocked) {
        let paid = credit.available.min(deferred);
        credit.available -= paid;
        let again = watch.reported.replace(deferred).is_some_and(|before| deferred <= before);
        watch.awaits_answer = true;
        core.reply(id, Stalled { deferred, paid, again });
    }
    core.set_timer(now + PERIOD, id, look);
}

/// The absence of this worker's in which an endpoint's last report came, if any.
#[derive(Default)]
struct LastReport(Option<u32>);

impl Message for Stalled {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let (Self { deferred, paid, again }, Receiver { core, matcher, from, .. }) = (self, rx);
        let (from, absence) = (*from, core.is_away.then_some(core.absences));
        let endpoint = &mut core.endpoints[from];
        let (earlier, credit) = (endpoint.states.entry::<LastReport>(), &mut endpoint.credit);
        // A worker that has made no call since the last report has not been waiting.
        let was_away = std::mem::replace(&mut earlier.0, absence).is_some_and(|it| Some(it) == absence);
        credit.stalls = if again && !was_away { credit.stalls.saturating_add(1) } else { 1 };
        let (reports, withholds) = (usize::from(credit.stalls), credit.withheld_lumps > 0);
        let [tagged, stream, active] = Budget::ALL.map(|budget| allowance(core, from, budget));
        // Each budget that is in the way doubles, or grows by all that is deferred.
        let wanted = [
            if deferred > paid { tagged.max(deferred - paid) } else { 0 },
            if stream::outstanding(&core.endpoints[from]) >= stream { stream } else { 0 },
            if withholds { active.max(BYTES_A_REPORT) } else { 0 },
        ];
        let is_waiting = std::mem::take(&mut stalls(core).has_missed)
            || core.requests.len() > 0
            || stalls(core).was_let_on;
        let is_stalled_too = stalls(core).watches.values().any(|watch| watch.reported.is_some());
        let bytes = wanted
            .into_iter()
            .fold(0, usize::saturating_add)
            .min(core.context().config().max_unexpected_size.0);
        let patience = LEAST_REPORTS + if is_stalled_too { 0 } else { bytes / BYTES_A_REPORT };
        let given @ [tagged, stream, _] =
            if is_waiting && reports >= patience { stretch(core, from, wanted) } else { [0; 3] };
        // Deferred messages are fetched only once the stall has lasted, and then at doubling intervals.
        let tag = if tagged > 0 || (reports >= LEAST_REPORTS && reports.is_power_of_two()) {
            returns::prefetch(core, matcher, from, paid.saturating_add(tagged))
        } else {
            paid
        };
        credit::owe_envelopes(core, matcher, from);
        credit::recover(core, matcher);
        core.reply(from, StallAnswer { tag, stream, is_stretched: given != [0; 3] });
        Ok(())
    }
}

/// Stretches an endpoint's budgets as far towards `wanted` as the worker's limit allows, and returns by how much.
fn stretch(core: &mut Core, id: EndpointId, wanted: [usize; 3]) -> [usize; 3] {
    if wanted == [0; 3] {
        return wanted;
    }
    // What other endpoints were given and no longer use does not count, or senders that take turns would use it all up.
    let extras = core.states.get::<Stalls>().into_iter().flat_map(|stalls| &stalls.extras);
    let taken = extras
        .map(|(&other, extras)| if other == id { extras.iter().sum() } else { excess(core, other) })
        .sum();
    let mut room = core.context().config().max_unexpected_size.0.saturating_sub(taken);
    let given = wanted.map(|wanted| {
        let given = wanted.min(room);
        room -= given;
        given
    });
    let stalls = stalls(core);
    if given != [0; 3] {
        stalls.extras.entry(id).or_default().iter_mut().zip(given).for_each(|(extra, given)| *extra += given);
        core.endpoints[id].credit.stalls = 0;
    } else if !std::mem::replace(&mut stalls.has_warned, true) {
        ucs::warn!(
            "{} waits until more of its messages are received, since this worker holds as much as it may \
             (see UCX_UNEXPECTED_BUDGET and UCX_MAX_UNEXPECTED_SIZE)",
            core.endpoints[id].peer
        );
    }
    given
}

/// How much of an endpoint's waits here beyond the budgets that it started with.
fn excess(core: &Core, id: EndpointId) -> usize {
    let Some(endpoint) = core.endpoints.get(id) else { return 0 };
    let used = [
        (Budget::Tagged, endpoint.credit.buffered),
        (Budget::Stream, stream::outstanding(endpoint)),
        (Budget::Active, endpoint.credit.held_bytes()),
    ];
    used.into_iter().map(|(budget, used)| used.saturating_sub(base(core, budget))).sum()
}

impl Message for StallAnswer {
    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation> {
        let stalls = stalls(rx.core);
        stalls.watches.entry(rx.from).and_modify(|watch| watch.awaits_answer = false);
        stalls.was_let_on |= self.is_stretched;
        stream::widen(rx.endpoint(), self.stream);
        Grant { tag: self.tag, stream: 0, lumps: 0 }.receive(rx, payload)
    }
}
