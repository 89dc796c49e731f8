//! What every protocol acts on: requests, endpoints, and their lanes.
//!
//! It calls no protocol, and knows them only as the labels of its counters. A protocol hangs its own [`State`] on a request and its own [`States`] on an endpoint, and
//! what it wants sent waits in a lane's pending queue.

mod absence;
mod active;
mod bound;
mod cards;
mod copies;
mod counters;
mod credit;
mod endpoint;
mod iface;
mod lane;
mod lifecycle;
mod notice;
mod operation;
mod order;
mod pending;
mod ranges;
mod recent;
pub(crate) mod replay;
mod request;
mod sender;
mod short;
mod states;

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use absence::Postponed;
pub(crate) use active::Spares;
pub use active::{ActiveMessage, AmFlags, AmPayload, MessageId};
pub use counters::{EndpointCounters, Protocol, Traffic};
pub(crate) use credit::{Cost, Credit, ENVELOPE, INLINE_LEN, RETURN_FRACTION};
pub use endpoint::EndpointId;
pub(crate) use endpoint::{Endpoint, Endpoints, Flags, Holder};
pub(crate) use iface::{Iface, IfaceInfo, Ifaces, Owners, Reason, Thresholds, list_reasons};
pub(crate) use lane::{Lane, LaneId, Phase, Role};
pub use notice::{Completion, ConnectionRequest, Notice, Posted};
pub(crate) use operation::{Action, Operation, RemoteAccess, SendMode};
pub(crate) use order::{Footprint, Paths, order_direct_accesses};
pub(crate) use pending::{Entry, Queue};
pub(crate) use recent::Marks;
pub use replay::HealingCounters;
pub use request::RequestId;
pub(crate) use request::{AnyState, Awaits, Owner, Request, Requests, State, boxed};
pub(crate) use sender::{Sender, Step};
pub(crate) use short::{Short, send_control};
pub(crate) use states::States;
use ucs::time::{TimerId, Timers};
use ucs::{Error, Status};

use crate::mem::Context;
use crate::wire::Encoded;

/// The peer broke the protocol, by sending what this says.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Violation(pub &'static str);

impl Violation {
    pub const NO_HEADER: Self = Self("a message with no valid header");
    pub const NO_CREDIT: Self = Self("more data than it had credit for");
}

/// Work that needs more than the core, and so waits for the worker.
pub(crate) enum Deferred {
    /// Dispatch a message that could not be when it arrived.
    Dispatch { from: EndpointId, lane: LaneId, message: Vec<u8> },
    /// Run an atomic operation through this worker's own device in that domain.
    Relay { request: RequestId, domain: u8 },
    /// Give a message that waits for its receive the bytes that have been fetched for it.
    Refill { message: MessageId, from: EndpointId, bytes: Vec<u8>, result: Result<(), Status> },
}

/// What a timer does to its endpoint, which may have gone. It is given the time.
pub(crate) type Expiry = fn(&mut Core, EndpointId, Instant);

/// What a post counts for in [`Core::work_done`], since a peer is likely to wait for it.
pub(crate) const ANSWER: usize = 256 << 10;

pub(crate) struct Core {
    pub requests: Requests,
    pub endpoints: Endpoints,
    /// The protocols' state for the whole worker.
    pub states: States,
    /// Whether a stand-in is making the progress, so that no code of the user's may run.
    pub is_away: bool,
    /// Counts the worker's returns.
    pub absences: u32,
    /// Grows with the bytes that are received in fragments, and by [`ANSWER`] with each post that a request makes.
    pub work_done: usize,
    /// Of the memory that messages are copied to.
    pub reuse: ucs::mem::Reuse,
    context: Context,
    postponed: Vec<Postponed>,
    notices: VecDeque<Notice>,
    deferred: VecDeque<Deferred>,
    timers: Timers<(EndpointId, Expiry)>,
    /// The requests that wait for a device's copies. Some may have ended.
    copying: BTreeSet<RequestId>,
    /// Whether a transport holds back a message that no request waits for, until its next round.
    has_held_back: bool,
}

impl Core {
    pub fn new(context: Context) -> Self {
        let (requests, endpoints, states, notices, deferred, timers, copying, has_held_back) =
            Default::default();
        let (is_away, absences, work_done, postponed) = Default::default();
        Self {
            requests,
            endpoints,
            states,
            is_away,
            absences,
            work_done,
            reuse: Default::default(),
            context,
            postponed,
            notices,
            deferred,
            timers,
            copying,
            has_held_back,
        }
    }

    #[inline]
    pub fn context(&self) -> &Context {
        &self.context
    }

    #[inline]
    pub fn notify(&mut self, notice: Notice) {
        self.notices.push_back(notice);
    }

    #[inline]
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    #[inline]
    pub fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }

    /// The notices that wait, oldest first.
    pub fn notices(&self) -> &VecDeque<Notice> {
        &self.notices
    }

    pub fn defer(&mut self, work: Deferred) {
        self.deferred.push_back(work);
    }

    pub fn next_deferred(&mut self) -> Option<Deferred> {
        self.deferred.pop_front()
    }

    /// Whether there is deferred work, or an endpoint has been woken.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.endpoints.any_woken() || !self.deferred.is_empty()
    }

    pub fn set_timer(&mut self, at: Instant, endpoint: EndpointId, expiry: Expiry) -> TimerId {
        self.timers.set(at, (endpoint, expiry))
    }

    pub fn cancel_timer(&mut self, timer: TimerId) {
        self.timers.cancel(timer);
    }

    /// Notes that a transport holds back a message that no request waits for.
    pub fn hold_back(&mut self) {
        self.has_held_back = true;
    }

    /// When the next timer expires.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.deadline()
    }

    /// Runs one timer that has expired, and says whether there was one.
    pub fn expire_timer(&mut self, now: Instant) -> bool {
        self.timers.take_due(now).map(|(endpoint, expiry)| expiry(self, endpoint, now)).is_some()
    }

    /// Whether progress has more to do than poll once.
    #[inline]
    pub fn needs_more_than_polling(&self) -> bool {
        self.has_held_back || !self.timers.is_empty() || self.has_copies()
    }

    /// Whether the transports need another round, to send what they have held back since the last call.
    pub fn take_held_back(&mut self) -> bool {
        std::mem::take(&mut self.has_held_back)
    }

    /// Puts `entry` in a queue of one of an endpoint's lanes, with a hold of its own on its request.
    ///
    /// # Errors
    /// Why the endpoint or the lane is no longer there.
    #[inline]
    pub fn push(&mut self, to: EndpointId, lane: LaneId, queue: Queue, entry: Entry) -> Result<(), Status> {
        let endpoint = self.endpoints.alive(to)?;
        let lane = endpoint.lanes.get_mut(lane).ok_or(Status::ConnectionReset)?;
        if let Some(request) = entry.held_request() {
            self.requests[request].hold();
        }
        lane.pending.edit(queue).push_back(entry);
        endpoint.short_below = 0;
        self.endpoints.wake(to);
        self.endpoints.touch(to);
        Ok(())
    }

    /// Queues a request's next step on `lane`, or fails it.
    pub fn queue_step(&mut self, id: RequestId, lane: LaneId, queue: Queue) {
        let queued = self.push(self.requests[id].endpoint, lane, queue, Entry::Step(id));
        self.requests[id].note(queued);
    }

    /// Queues a message that a request lasts for, or fails it.
    pub fn queue_message(&mut self, id: RequestId, queue: Queue, message: impl Into<Encoded>) {
        let Request { endpoint, lane, .. } = self.requests[id];
        let queued = self.push(endpoint, lane, queue, Entry::Message(message.into(), id));
        self.requests[id].note(queued);
    }

    /// Queues what no request waits for on an endpoint's message lane, if the endpoint is still there.
    #[inline]
    pub fn queue(&mut self, to: EndpointId, queue: Queue, entry: Entry) {
        debug_assert!(entry.held_request().is_none());
        _ = self.push(to, LaneId::MESSAGES, queue, entry);
    }

    /// The same, for a control message.
    #[inline]
    pub fn reply(&mut self, to: EndpointId, message: impl Into<Encoded>) {
        self.queue(to, Queue::Control, Entry::Message(message.into(), RequestId::NONE));
    }

    /// The same on any lane, if that is still there.
    pub fn reply_on(&mut self, to: EndpointId, lane: LaneId, message: impl Into<Encoded>) {
        _ = self.push(to, lane, Queue::Control, Entry::Message(message.into(), RequestId::NONE));
    }

    /// Fails an endpoint that cannot go on without losing or mixing up bytes, and has its lanes closed.
    #[cold]
    pub fn give_up(&mut self, id: EndpointId, error: Error) {
        self.endpoints[id].fail(error);
        self.endpoints.raise(id, Flags::WANTS_CLOSING);
    }

    /// Gives up on a peer that has broken the protocol.
    #[cold]
    pub fn violated(&mut self, id: EndpointId, Violation(what): Violation) {
        let message = format!("{} broke the protocol: it sent {what}", self.endpoints[id].peer);
        self.stop_listening(id, Error::new(Status::Io, message));
    }

    /// Gives up on a peer of which `len` bytes have been polled that there is no memory for.
    #[cold]
    pub fn out_of_memory(&mut self, id: EndpointId, len: usize) {
        let peer = &self.endpoints[id].peer;
        let message = format!("there is no memory for {len} bytes from {peer} (see `ulimit -v`)");
        self.stop_listening(id, Error::new(Status::NoMemory, message));
    }

    fn stop_listening(&mut self, id: EndpointId, error: Error) {
        ucs::warn!("{error}");
        self.endpoints[id].flags |= Flags::DEAF;
        self.give_up(id, error);
    }
}
