//! Cutting a batch into parts, and choosing each one's way and lane.
//!
//! Every run is in the plan, or in one part that is under way, until it has moved. A part whose way turns out to be closed,
//! or whose rail fails, comes back to the plan.

use std::collections::VecDeque;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};
use ucs::Status;
use uct::{Direction, Features};

use super::list;
use super::part::{Part, Way, Ways};
use crate::core::{Core, Flags, LaneId, Owner, Queue, Request, RequestId, Sender};
use crate::dt::{Batch, LONGEST_RUN, Section};
use crate::proto::rma::attach;

/// A part has about this many bytes at most, so that no call takes long.
const PART_BYTES: usize = 2 << 20;
/// With the run that takes it past that.
pub(super) const LONGEST_PART: usize = PART_BYTES + LONGEST_RUN;
/// A shorter batch gains less from a second core or rail than the further round trip costs.
pub(crate) const LEAST_SHARED: usize = 256 << 10;
/// The kernel pins pages for each run, so runs that are shorter than this on average go faster in messages.
const LEAST_KERNEL_RUN: usize = 2 << 10;
/// How fast the kernel copies between processes, beside a plain copy.
const KERNEL_SPEED: f64 = 0.6;

/// Runs of one section that have yet to move.
struct Share {
    section: usize,
    runs: Range<usize>,
    /// The part that had them before, if its rail has failed.
    former: Option<RequestId>,
}

/// A way on a lane.
type Route = (Way, LaneId);

pub(super) struct Plan {
    batch: Batch,
    direction: Direction,
    bytes: usize,
    left: VecDeque<Share>,
    /// The ways that no part has found closed.
    open: Ways,
    /// The time that each route needs for what it has been given.
    loads: SmallVec<[(Route, f64); 2]>,
}

/// The ways that are closed to every batch of an endpoint.
#[derive(Default)]
struct Closed(Ways);

impl Plan {
    pub fn new(batch: Batch, direction: Direction) -> Self {
        let shares = batch.sections().iter().enumerate();
        let shares = shares.map(|(section, it)| Share { section, runs: 0..it.runs().len(), former: None });
        let left = shares.filter(|share| !share.runs.is_empty()).collect();
        Self { bytes: batch.byte_len(), batch, direction, left, open: Ways::all(), loads: SmallVec::new() }
    }

    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    /// Whether every run has been given to a part.
    pub fn is_empty(&self) -> bool {
        self.left.is_empty()
    }

    /// Drops the runs that are left. The owner still has to drop the parts of failed rails, which empty lists tell it.
    pub fn give_up(&mut self) {
        self.left.retain(|share| share.former.is_some());
        self.left.iter_mut().for_each(|share| share.runs.end = share.runs.start);
    }

    /// Starts up to `most` parts as children of the request `id`, and returns how many.
    pub fn start_parts(&mut self, tx: &mut Sender<'_>, id: RequestId, most: usize) -> Result<usize, Status> {
        tx.core.make_room(tx.to)?;
        self.open -= tx.endpoint().states.get().map_or(Ways::empty(), |Closed(ways)| *ways);
        let mut parts: SmallVec<[_; 2]> = std::iter::from_fn(|| self.next_part(tx)).take(most).collect();
        // The peer and the devices get their work before this core starts on its own.
        parts.sort_by_key(|(_, part)| part.way == Way::Here);
        let count = parts.len();
        for (lane, part) in parts {
            let mut request = Request::empty(Owner::Parent(id)).on(lane);
            request.len = part.bytes;
            request.set_state(part);
            tx.request(id).hold();
            let child = tx.core.add(tx.to, request);
            tx.core.queue_step(child, lane, Queue::Bulk);
            tx.core.release(child, Ok(()));
        }
        Ok(count)
    }

    fn next_part(&mut self, tx: &mut Sender<'_>) -> Option<(LaneId, Part)> {
        let Share { section: index, runs, former } = self.left.pop_front()?;
        let section = self.batch.sections()[index].clone();
        let (mut ways, mut routes) = (self.open, smallvec![((Way::Lane, LaneId::MESSAGES), 1.0)]);
        if tx.info.has(Features::KERNEL_RMA) && section.byte_len() / section.runs().len() < LEAST_KERNEL_RUN {
            ways -= Ways::OFFER;
        }
        match former {
            // Only a list tells the owner to drop the former part.
            Some(_) => ways = Ways::empty(),
            None => routes = self.routes(tx, &section, ways),
        }
        let load = |route| self.loads.iter().find(|(it, _)| *it == route).map_or(0.0, |(_, load)| *load);
        let &(route, speed) = routes.iter().min_by(|a, b| load(a.0).total_cmp(&load(b.0)))?;
        let share = self.bytes as f64 * speed / routes.iter().map(|(_, speed)| speed).sum::<f64>();
        let (way, lane) = route;
        let count = if way == Way::Here { runs.len() } else { runs.len().min(list::capacity(tx.infos)) };
        let (taken, bytes) = section.take(runs.start..runs.start + count, PART_BYTES.min(share as usize + 1));
        match self.loads.iter_mut().find(|(it, _)| *it == route) {
            Some((_, load)) => *load += bytes as f64 / speed,
            None => self.loads.push((route, bytes as f64 / speed)),
        }
        if taken.end < runs.end {
            self.left.push_front(Share { section: index, runs: taken.end..runs.end, former });
        }
        Some((lane, Part::new((index, section), (taken, bytes), self.direction, (way, ways), former)))
    }

    /// The routes that share a section's runs, each with its speed beside the others'.
    fn routes(&self, tx: &mut Sender<'_>, section: &Section, ways: Ways) -> SmallVec<[(Route, f64); 2]> {
        let (here, lane) = ((Way::Here, LaneId::MESSAGES), (Way::Lane, LaneId::MESSAGES));
        let (key, is_shared) = (&section.key.0, self.bytes >= LEAST_SHARED);
        if !tx.endpoint().is(Flags::NEARBY) {
            let lanes = &tx.core.endpoints[tx.to].lanes;
            let lanes = lanes.first().into_iter().chain(lanes.rails().filter(|_| is_shared));
            let speed = |iface| tx.infos[usize::from(iface)].caps.costs.zcopy_bandwidth.max(f64::EPSILON);
            return lanes.map(|it| ((Way::Lane, it.id.for_replies()), speed(it.iface))).collect();
        } else if section.region.memory().device.is_some() {
            let has_ipc = key.packed.ipc.is_some() && ways.contains(Ways::HERE);
            return smallvec![(if has_ipc { here } else { lane }, 1.0)];
        }
        let is_mapped = key.view.is_some();
        if !ways.contains(Ways::HERE) || !(is_mapped || key.may_attach) {
            return smallvec![(lane, 1.0)];
        }
        let is_polling = (is_shared || !is_mapped) && attach::is_peer_polling(tx);
        match (is_polling, ways.contains(Ways::OFFER) && tx.info.has(Features::KERNEL_RMA)) {
            (true, true) if is_shared => {
                smallvec![(lane, if is_mapped { KERNEL_SPEED } else { 1.0 }), (here, 1.0)]
            }
            (true, false) if !is_mapped => smallvec![(lane, 1.0)],
            _ => smallvec![(here, 1.0)],
        }
    }

    /// Takes the end of a part, and returns what that means for the batch.
    pub fn part_ended(
        &mut self,
        core: &mut Core,
        (id, child): (RequestId, &Request),
        part: &Part,
    ) -> Result<(), Status> {
        let Ok(endpoint) = core.endpoints.open(child.endpoint) else {
            if child.result.is_err() {
                self.left.clear();
            }
            return child.result;
        };
        let Err(status) = child.result else {
            // The peer knows the endpoint by now, and so can take rails for it.
            if self.bytes >= LEAST_SHARED && !endpoint.is(Flags::NEARBY) {
                core.endpoints.raise(child.endpoint, Flags::WANTS_RAILS);
            }
            return Ok(());
        };
        let closed = if status == Status::Unsupported { part.way_taken() } else { Ways::empty() };
        if closed.is_empty() && !child.lane.is_rail() {
            return Err(status);
        } else if closed == Ways::OFFER && endpoint.is(Flags::NEARBY) {
            endpoint.states.entry::<Closed>().0 |= closed;
        }
        self.open -= closed;
        let former = child.lane.is_rail().then_some(id).or(part.former);
        self.left.push_front(Share { section: part.index, runs: part.runs.clone(), former });
        Ok(())
    }
}
