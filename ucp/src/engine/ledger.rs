//! The operations and endpoints of one worker, and what they have led to.
//!
//! Protocols act on this alone while a transport is borrowed. What they want sent waits in an endpoint's queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use ucs::Status;
use ucs::mem::can_allocate;
use ucs::slots::Slots;

use super::endpoint::Endpoints;
use super::notice::{Completion, Notice, Posted};
use super::op::{Awaits, Op, Pinned, Role, Then};
use super::port::Lane;
use super::timers::Timers;
use super::work::{Queue, Work};
use super::{EndpointId, OpId};
use crate::data::Tees;
use crate::proto::stall::{self, Stalls};
use crate::proto::{rndv, stripe};
use crate::tag::Prefetch;
use crate::wire::Header;
use crate::{Context, Region, rma};

/// Memory is looked for once in so many operations, and not at all for the first so many.
const ROOM_STEP: usize = 256;
/// What an operation may allocate besides its slot, such as a key or an active message's header.
const OP_EXTRAS: usize = 1024;

/// A job that needs more of the engine than the ledger.
pub(crate) enum Errand {
    /// Dispatch a message that could not be when it arrived.
    Replay { from: EndpointId, lane: Lane, message: Vec<u8> },
    /// Run an atomic operation through this worker's own device in that domain.
    Relay { op: OpId, domain: u8 },
    /// Give a message the bytes that have been fetched for it.
    Prefetched(Box<Prefetch>, Result<(), Status>),
    /// Make the rails that an endpoint lacks.
    OpenRails(EndpointId),
    /// Close the lanes of an endpoint that has been given an error.
    Break(EndpointId),
}

pub(crate) struct Ledger {
    pub ops: Slots<Op>,
    pub endpoints: Endpoints,
    pub notices: VecDeque<Notice>,
    pub errands: VecDeque<Errand>,
    pub timers: Timers,
    /// Endpoints whose streams have bytes that the user has not been told of. Some may have gone.
    pub readable: VecDeque<EndpointId>,
    pub tees: Tees,
    pub stalls: Stalls,
    pub context: Context,
    /// How many operations there is known to be memory for.
    room: usize,
}

impl Ledger {
    pub fn new(context: Context) -> Self {
        Self {
            ops: Slots::default(),
            endpoints: Endpoints::default(),
            notices: VecDeque::new(),
            errands: VecDeque::new(),
            timers: Timers::default(),
            readable: VecDeque::new(),
            tees: Tees::default(),
            stalls: Stalls::default(),
            context,
            room: 0,
        }
    }

    /// Makes sure that there is memory for one more operation on `endpoint`, which may be none, up to its notice.
    #[inline(always)]
    pub fn make_room(&mut self, endpoint: EndpointId) -> Result<(), Status> {
        if self.ops.len() < ROOM_STEP || self.grow(endpoint) { Ok(()) } else { Err(Status::NoMemory) }
    }

    /// Grows the tables ahead of need, since what happens to an operation after its post cannot be refused.
    #[inline(never)]
    fn grow(&mut self, endpoint: EndpointId) -> bool {
        if self.ops.len() >= self.room {
            // Twice the step, for the operations that the engine starts by itself.
            let found = self.ops.try_reserve(2 * ROOM_STEP)
                && self.notices.try_reserve(self.ops.len() + 2 * ROOM_STEP).is_ok()
                && can_allocate(2 * ROOM_STEP * OP_EXTRAS);
            if !found {
                return false;
            }
            self.room = self.ops.len() + ROOM_STEP;
        }
        self.endpoints.get_mut(endpoint).is_none_or(|endpoint| endpoint.queues.try_reserve())
    }

    /// The id that the next operation gets.
    #[inline(always)]
    pub fn next_op(&self) -> OpId {
        OpId(self.ops.next_id())
    }

    /// Adds an operation, whose data the caller says is in `region`.
    #[inline(always)]
    pub fn insert(&mut self, op: Op, region: Option<&Region>) -> OpId {
        let id = OpId(self.ops.insert(op));
        if let Some(region) = region {
            self.pin(id, region);
        }
        id
    }

    fn pin(&mut self, id: OpId, region: &Region) {
        let op = &mut self.ops[id.0];
        if let Some(memory) = op.data.rest().and_then(|span| region.memory_holding(span, &self.context)) {
            op.pinned = Some(Box::new(Pinned { registration: None, memory: Some(memory) }));
        }
    }

    /// Makes an operation one of `endpoint`'s, so that it fails when that does.
    #[inline]
    pub fn bind(&mut self, id: OpId, endpoint: EndpointId) {
        self.ops[id.0].endpoint = endpoint;
        if let Some(endpoint) = self.endpoints.get_mut(endpoint) {
            endpoint.ops.push(&mut self.ops, id);
        }
    }

    /// Binds a new operation to `endpoint`, and passes its hold to `work`.
    pub fn start(&mut self, id: OpId, endpoint: EndpointId, queue: Queue, work: Work) {
        self.bind(id, endpoint);
        self.endpoints.push(endpoint, queue, work);
    }

    /// Queues more work for an operation, with a hold of its own.
    ///
    /// # Errors
    /// Why the operation's endpoint is no longer there to do it.
    pub fn follow_up(&mut self, id: OpId, queue: Queue, work: Work) -> Result<(), Status> {
        let op = &mut self.ops[id.0];
        self.endpoints.alive(op.endpoint)?;
        op.holds += 1;
        self.endpoints.push(op.endpoint, queue, work);
        Ok(())
    }

    /// Queues a message that no operation waits for, if the endpoint is still there.
    pub fn reply(&mut self, to: EndpointId, header: Header) {
        self.endpoints.push(to, Queue::Control, Work::Say { header, op: OpId::NONE });
    }

    /// Queues a message under an operation of its own, which lasts until the message is sure to arrive.
    pub fn announce(&mut self, to: EndpointId, header: Header) -> OpId {
        let op = self.insert(Op::internal(Then::Vanish), None);
        self.start(op, to, Queue::Control, Work::Say { header, op });
        op
    }

    /// The operation that a message from `from` names, if it awaits one of `expected`.
    pub fn awaiting(&mut self, from: EndpointId, bits: u64, expected: &[Awaits]) -> Option<(OpId, &mut Op)> {
        let id = OpId::from_bits(bits);
        self.ops
            .get_mut(id.0)
            .filter(|op| op.endpoint == from && expected.contains(&op.awaits))
            .map(|op| (id, op))
    }

    /// Drops one hold.
    #[inline]
    pub fn release(&mut self, id: OpId, result: Result<(), Status>) {
        self.ops[id.0].holds -= 1;
        self.settle(id, result);
    }

    /// Notes that the peer has nothing more to say about an operation.
    pub fn heard(&mut self, id: OpId, result: Result<(), Status>) {
        self.ops[id.0].awaits = Awaits::Nothing;
        self.settle(id, result);
    }

    /// Takes a transport's word that a post is over.
    pub fn post_completed(&mut self, id: OpId, result: Result<u64, Status>) {
        let op = &mut self.ops[id.0];
        if let (Then::Device(_), Ok(value)) = (&op.then, result) {
            op.tag = value;
        }
        if let Some(healing) = self
            .endpoints
            .get_mut(op.endpoint)
            .and_then(|it| it.healing.as_mut().filter(|_| it.error.is_none()))
            && result.is_err()
        {
            // A message will be sent again, and what could not be read will be asked for.
            healing.replay.counters.stale += 1;
            let was_read = matches!(op.then, Then::Fetched { .. });
            return self.release(id, if was_read { Err(Status::Unsupported) } else { Ok(()) });
        }
        // The transport knows only that we closed the lane; the endpoint knows why.
        let cause = || self.endpoints.get(op.endpoint)?.error.as_ref().map(ucs::Error::status);
        let result = result
            .map_err(|status| if status == Status::Canceled { cause().unwrap_or(status) } else { status });
        self.release(id, result.map(drop));
    }

    /// Fails the operations of an endpoint whose lanes have all ended, so that no transport holds any.
    pub fn abort_all(&mut self, endpoint: EndpointId, status: Status) {
        for _ in 0..self.endpoints[endpoint].ops.len() {
            let Some(id) = self.endpoints[endpoint].ops.rotate(&self.ops) else { return };
            stripe::break_rails(self, id);
            self.abort(id, status);
        }
    }

    /// Ends an operation that no queue or transport holds any longer, whatever it awaits. Its parts go first.
    pub fn abort(&mut self, id: OpId, status: Status) {
        let Some(op) = self.ops.get_mut(id.0) else { return };
        (op.holds, op.awaits) = (op.parts().len() as u32, Awaits::Nothing);
        self.settle(id, Err(status));
    }

    /// What a post that started operation `id` answers.
    pub fn outcome(&mut self, id: OpId) -> Posted {
        match self.take_completion(id) {
            Some(completion) => Posted::Done(completion),
            None => Posted::Pending(id),
        }
    }

    /// Takes the notice of an operation's end out of turn.
    #[inline]
    pub fn take_completion(&mut self, id: OpId) -> Option<Completion> {
        if self.ops.is_current(id.0) { None } else { self.take_notice_of(id) }
    }

    #[inline(never)]
    fn take_notice_of(&mut self, id: OpId) -> Option<Completion> {
        let is_its = |notice: &Notice| matches!(notice, Notice::Completed(completion) if completion.op == id);
        match self.notices.iter().rposition(is_its).and_then(|position| self.notices.remove(position)) {
            Some(Notice::Completed(completion)) => Some(completion),
            _ => None,
        }
    }

    #[inline]
    fn settle(&mut self, id: OpId, result: Result<(), Status>) {
        let op = &mut self.ops[id.0];
        if let Err(status) = result
            && !matches!(op.then, Then::CompleteRegardless)
        {
            op.fail(status);
        }
        if op.holds == 0 && op.awaits == Awaits::Nothing {
            self.advance(id);
        }
    }

    /// Takes an operation to its next stage, and ends it if that leaves nothing to wait for.
    fn advance(&mut self, id: OpId) {
        let op = &mut self.ops[id.0];
        let (endpoint, result) = (op.endpoint, op.result);
        let then = std::mem::replace(&mut op.then, Then::Complete);
        match then {
            Then::Complete | Then::CompleteRegardless => return self.complete(id),
            Then::Vanish => {}
            Then::Acknowledge { to } => return self.acknowledge(id, Header::done(to, Ok(()))),
            Then::Fetched { to } => return rndv::fetched(self, id, to),
            Then::Stored { to } => return rndv::stored(self, id, to),
            Then::Striped(stripes) => return stripe::ended(self, id, &stripes),
            Then::Dispatch(spilled) if result.is_ok() => {
                self.errands.push_back(Errand::Replay {
                    from: endpoint,
                    lane: spilled.0,
                    message: spilled.1,
                });
            }
            // Only the end of its lane fails a body that is being read, and that fails the endpoint.
            Then::Dispatch(_) => {}
            Then::Prefetched(prefetch) => self.errands.push_back(Errand::Prefetched(prefetch, result)),
            Then::Landed => rma::target::note_failure(self, endpoint, result),
            Then::Served { to: 0 } => {}
            Then::Served { to } => return rma::target::served(self, id, to),
            Then::Device(atomic) => return rma::device::returned(self, id, atomic),
            Then::Flushed(flush) => return rma::flush::flushed(self, id, flush),
        }
        self.retire(id);
    }

    /// Completes an operation once its last word to the peer is on its way, so that the peer does not wait for
    /// this side to be polled again.
    pub fn acknowledge(&mut self, id: OpId, header: Header) {
        self.ops[id.0].then = Then::CompleteRegardless;
        if self.follow_up(id, Queue::Control, Work::Say { header, op: id }).is_err() {
            self.complete(id);
        }
    }

    /// Ends an operation and tells the user.
    pub fn complete(&mut self, id: OpId) {
        let Op { cookie, endpoint, tag, order, len, result, data, role, .. } = self.ops[id.0];
        match role {
            Role::Part => return stripe::part_ended(self, id),
            Role::Metered(way) => {
                if let Some(meter) = self.endpoints.get_mut(endpoint).and_then(|it| it.meter.as_mut()) {
                    meter.end(len, way, Instant::now());
                }
            }
            Role::Plain | Role::Withdrawable | Role::Fetch => stall::undefer(self, id),
        }
        let completion =
            Completion::received(cookie, id, endpoint, tag, len, result.and(data.verdict()), data.len());
        self.notices.push_back(Notice::Completed(Completion { order, ..completion }));
        self.retire(id);
    }

    /// Ends an operation.
    pub fn retire(&mut self, id: OpId) {
        if let Op { role: Role::Fetch, endpoint, .. } = self.ops[id.0] {
            rma::order::fetched(&mut self.endpoints[endpoint]);
        }
        self.endpoints.op_ended(&mut self.ops, id);
        self.retire_unbound(id);
    }

    /// Ends an operation that has no endpoint.
    #[inline(always)]
    pub fn retire_unbound(&mut self, id: OpId) {
        if let Some(pinned) = self.ops.remove(id.0).and_then(|op| op.pinned) {
            self.unpin(*pinned);
        }
    }

    /// A region's last holder runs the user's destructor, which must not happen in here.
    #[cold]
    fn unpin(&mut self, pinned: Pinned) {
        drop(pinned.registration);
        if let Some(memory) = pinned.memory.and_then(Arc::into_inner) {
            self.notices.push_back(Notice::Released(Box::new(memory)));
        }
    }
}
