//! Batches: a list of puts or of gets with one completion, and perhaps a notification after it.
//!
//! A batch is [planned](plan) as parts, each a child request that moves some runs by one [way](part::Way) on one lane. A
//! part is over only once its bytes are in place, so the notification needs no fence, and a flush only has to wait.

mod list;
mod part;
mod plan;
mod posting;
mod serve;

use part::Part;
pub(crate) use plan::LEAST_SHARED;
use plan::Plan;
pub(super) use serve::{has_posts, stop};
use ucs::Status;
use uct::Direction;

use super::eager::Eager;
use super::rndv::Rendezvous;
use super::{Handler, Proto, flush};
use crate::core::{
    Core, Footprint, LaneId, Operation, Owner, Paths, Queue, Request, RequestId, SendMode, Sender, State,
    Step,
};
use crate::dt::{Batch, Buffer};

/// The most parts that one batch has under way.
const WINDOW: usize = 16;

pub(crate) struct Batches;

impl Proto for Batches {
    const MESSAGES: &[Handler] =
        &[Handler::of::<list::List>(), Handler::of::<list::ListData>(), Handler::of::<list::ListAbort>()];

    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        let Operation::Batch(batch, direction) = operation else { return Ok(false) };
        start(tx, id, batch, *direction).map(|()| true)
    }
}

#[inline(never)]
fn start(tx: &mut Sender<'_>, id: RequestId, batch: &Batch, direction: Direction) -> Result<(), Status> {
    let keys = batch.sections().iter().map(|section| &section.key);
    if !keys.clone().all(|key| tx.endpoint().takes(key)) {
        return Err(Status::InvalidParam);
    }
    let ranges = keys.map(|key| key.reach(0, key.len()));
    let range = ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
    let writes = direction == Direction::Put;
    let path = if writes { Paths::BATCH_PUT } else { Paths::BATCH_GET };
    flush::admit_batch(tx, Footprint { path, range, writes, fetches: true, has_other_paths: true });
    let plan = Plan::new(batch.clone(), direction);
    tx.submit(id, Batching { plan, stage: Stage::Queued, parts: 0, is_queued: true });
    Ok(())
}

struct Batching {
    plan: Plan,
    stage: Stage,
    /// How many are under way.
    parts: usize,
    /// Whether it has a step to come.
    is_queued: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Behind the user's earlier requests.
    Queued,
    Moving,
    /// All its bytes are in place, or it has failed.
    Over,
}

impl Batching {
    /// Lets flushes and later accesses go on.
    fn end_access(&mut self, core: &mut Core, id: RequestId) {
        match std::mem::replace(&mut self.stage, Stage::Over) {
            Stage::Over => return,
            Stage::Moving => core.endpoints[core.requests[id].endpoint].accesses.awaited -= 1,
            Stage::Queued => {}
        }
        flush::fetched(core, id);
    }

    /// Sends the notification eagerly, and ahead of the flushes that have waited for the batch. One for which there is no
    /// credit has to wait for its receive, and goes on by itself.
    fn notify(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Result<(), Status> {
        let Some((tag, message)) = self.plan.batch().notification() else { return Ok(()) };
        tx.core.make_room(tx.to)?;
        let mut request = Request::new(Owner::Batch(id), Buffer::copy_of(message)?);
        request.tag = *tag;
        let (child, send) = (tx.core.add(tx.to, request), Operation::Tag(SendMode::Standard));
        let started = flush::ahead_of_flushes(tx, |tx| {
            if !Eager::start_tagged(tx, child, SendMode::Standard) {
                tx.request(child).owner = Owner::Nobody;
                return Rendezvous::start(tx, child, &send).map(drop);
            }
            Ok(())
        });
        let waits = matches!(tx.request(child).owner, Owner::Batch(_));
        if waits {
            tx.request(id).hold();
        }
        tx.core.release(child, started);
        self.end_access(tx.core, id);
        started
    }
}

impl State for Batching {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        if self.stage == Stage::Queued {
            tx.endpoint().accesses.awaited += 1;
            self.stage = Stage::Moving;
        }
        self.is_queued = false;
        let has_failed = tx.request(id).result.is_err();
        if has_failed {
            self.plan.give_up();
        }
        Step::Over(match self.plan.is_empty() {
            true if has_failed || self.parts > 0 => Ok(()),
            true => self.notify(tx, id),
            false => self.plan.start_parts(tx, id, WINDOW - self.parts).map(|count| self.parts += count),
        })
    }

    fn child_ended(
        &mut self,
        core: &mut Core,
        id: RequestId,
        (child_id, child): (RequestId, &Request),
    ) -> Result<(), Status> {
        let Some(part) = child.state::<Part>() else { return child.result };
        self.parts -= 1;
        let verdict = self.plan.part_ended(core, (child_id, child), part);
        if verdict.is_err() {
            self.plan.give_up();
        }
        let has_more = !self.plan.is_empty() || (self.parts == 0 && verdict.is_ok());
        if has_more && !std::mem::replace(&mut self.is_queued, true) {
            core.queue_step(id, LaneId::MESSAGES, Queue::Control);
        }
        verdict
    }

    fn finish(&mut self, core: &mut Core, id: RequestId) {
        self.end_access(core, id);
    }
}
