//! A worker's engine: its life, its posts, and the progress that drives every protocol.

mod attempts;
mod batches;
mod dump;
mod endpoints;
mod linger;
mod messages;
mod one_sided;
mod progress;
mod protocols;
mod report;
mod returns;
mod short_receive;
mod sleep;
mod stand_in;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub use endpoints::EndpointOptions;
use linger::Linger;
pub use messages::Probed;
pub use report::{EndpointInfo, Load};
pub use short_receive::Polled;
use sleep::Sleep;
pub use sleep::Waker;
use stand_in::Absence;
pub(crate) use stand_in::HoldsEngine;
pub use stand_in::{Attended, Entered};
use ucs::sys::poller::Poller;
use ucs::{Error, Result, Status};
use uct::{Arm, Iface, Resource};

use crate::core::{
    Completion, Core, EndpointId, Flags, Ifaces, Notice, Operation, Owner, Posted, Request, RequestId, Sender,
};
use crate::dt::{Buffer, Cursor};
use crate::matching::Matcher;
use crate::mem::{Context, Features, Region};
use crate::proto::{select, tag};
use crate::wire::greeting::Identity;
use crate::wireup::{Connections, Wireup};

/// The state of one worker. See the [module](crate::raw) for how it is driven.
///
/// A post that returns an error did nothing. It fails with `NotConnected` on an endpoint that is gone, and with the
/// failure's status on one that has failed.
pub struct Engine {
    /// First, so that transports let go of memory before requests do.
    ifaces: Ifaces,
    core: Core,
    matcher: Matcher,
    connections: Connections,
    /// Whether progress has more to do than poll.
    has_other_work: bool,
    /// How many events there have been that no progress has counted yet.
    untold_events: usize,
    /// How many stream receives have taken their bytes straight from a transport. It wraps around.
    unpolled_receives: u8,
    /// How many polls have found nothing since the last message. It wraps around.
    idle_polls: u16,
    lull: uct::Lull,
    /// The interface that last had an event from another worker, and so is the likeliest to be waited for.
    awaited: u8,
    sleep: Option<Sleep>,
    linger: Linger,
    /// What its stand-in sleeps on, if it has one.
    stand_in_set: Option<Arc<Poller>>,
    absence: Absence,
    is_shut_down: bool,
}

/// Its life, and being driven.
impl Engine {
    /// Opens an interface on each of the context's resources.
    ///
    /// # Errors
    /// If none can be opened.
    #[doc(alias = "ucp_worker_create")]
    pub fn new(context: &Context) -> Result<Self> {
        let ifaces = Ifaces::open(context, |caps, md| select::thresholds(caps, md, context.config()))?;
        let sleep = context.features().contains(Features::WAKEUP).then(|| Sleep::new(&ifaces)).transpose()?;
        let budget = context.config().unexpected_budget.0;
        let host = ucs::sys::host::name().into();
        let me =
            Identity { worker: ifaces.fingerprint(), context: context.0.id, budget: budget as u64, host };
        let largest = ifaces
            .infos
            .iter()
            .map(|info| info.thresholds.rendezvous_from.max(info.thresholds.buffered_below).min(budget))
            .max();
        Ok(Self {
            ifaces,
            core: Core::new(context.clone()),
            matcher: Matcher::new(largest.unwrap_or(0)),
            connections: Connections::new(me),
            has_other_work: false,
            untold_events: 0,
            unpolled_receives: 0,
            idle_polls: 0,
            lull: uct::Lull::default(),
            awaited: 0,
            sleep,
            linger: Linger::default(),
            stand_in_set: None,
            absence: Absence::default(),
            is_shut_down: false,
        })
    }

    /// Its context.
    pub fn context(&self) -> &Context {
        self.core.context()
    }

    /// A random number that tells it from all other workers.
    pub fn id(&self) -> u64 {
        self.connections.me.worker
    }

    /// What a peer needs to connect, and so a secret. With `network_only` it leaves out `self` and `shm`.
    ///
    /// # Errors
    /// None so far: with so many devices that it would be over 4,096 bytes, the least useful are left out.
    pub fn address(&self, network_only: bool) -> Result<Vec<u8>> {
        Ok(self.connections.address(&self.ifaces, network_only).to_bytes())
    }

    /// The oldest thing that has happened. Any call that takes `&mut self` can add some.
    #[inline]
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.absence.early_notices = self.absence.early_notices.saturating_sub(1);
        self.core.next_notice()
    }

    /// Takes the completion of `request` out of turn, if it waits among the notices.
    pub fn take_completion(&mut self, request: RequestId) -> Option<Completion> {
        self.core.take_completion(request)
    }

    /// Whether [`next_notice`](Self::next_notice) has one.
    #[inline]
    pub fn has_notices(&self) -> bool {
        self.core.has_notices()
    }

    /// Prepares to sleep on [`fd`](Self::fd). After `Busy`, make progress and try again.
    ///
    /// # Errors
    /// `Unsupported` without [`Features::WAKEUP`], as for the next two.
    pub fn arm(&mut self) -> Result<Arm> {
        let is_busy = self.is_busy();
        let sleep = self.sleep.as_mut().ok_or_else(Sleep::missing)?;
        if is_busy {
            return Ok(Arm::Busy);
        }
        self.absence.is_armed = true;
        sleep.arm(&mut self.ifaces, self.connections.cm.as_mut(), self.core.deadline())
    }

    /// Whether progress has something to do, whatever the transports have.
    fn is_busy(&self) -> bool {
        self.core.has_notices() || self.core.has_copies() || self.untold_events > 0
    }

    /// The descriptor that becomes readable once the engine is armed and has something to do. It never changes.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.sleep.as_ref().map(Sleep::fd).ok_or_else(Sleep::missing)
    }

    /// What other threads wake it with.
    pub fn waker(&self) -> Result<Waker> {
        self.sleep.as_ref().map(Sleep::waker).ok_or_else(Sleep::missing)
    }

    /// Asks for `request` to complete with `Canceled`. That works at once for a receive that has no message yet and for a
    /// send of which nothing has left; and for a tagged send that waits for its receive, once the peer has made
    /// progress, if it is still unmatched then. Any other goes on.
    pub fn cancel(&mut self, request: RequestId) {
        match self.core.requests.get(request) {
            Some(bound) if self.core.endpoints.get(bound.endpoint).is_some() => self.core.cancel(request),
            _ => tag::cancel(&mut self.core, &mut self.matcher, request),
        }
        self.settle();
    }

    /// Says that nobody will look at the result of `request`, so that its endpoint's next flush has to report a failure.
    /// Its completion still comes.
    pub fn abandon(&mut self, request: RequestId) {
        self.core.abandon(request);
    }

    /// Has each request of the user's keep its position in the table after its completion, until
    /// [`release_position`](Self::release_position). The safe API keeps its part of a request at that position.
    pub(crate) fn keep_positions(&mut self) {
        self.core.requests.keeps_positions = true;
    }

    /// The position that the next request is likely to get.
    #[inline]
    pub(crate) fn next_position(&self) -> usize {
        self.core.requests.next_id().index()
    }

    /// Takes a position for an operation that was over within its post, unless there is no memory.
    pub(crate) fn take_position(&mut self) -> Option<usize> {
        self.core.make_room(EndpointId::NONE).ok()?;
        let id = self.core.requests.reserve();
        self.core.requests.retire(id);
        Some(id.index())
    }

    #[inline]
    pub(crate) fn release_position(&mut self, position: usize) {
        self.core.requests.release_position(position);
    }

    /// Fails the endpoint that `request` is waiting on, if there is one, with `error`. It then completes
    /// whatever the peer does, unless that is stopped in the middle of writing to its memory.
    pub fn abort(&mut self, request: RequestId, error: Error) {
        if let Some(endpoint) = self.core.requests.get(request).map(|request| request.endpoint) {
            self.wireup().abort(endpoint, error);
            self.settle();
        }
    }

    /// Closes every transport, and completes every request with `Canceled`; the notices remain to be taken.
    /// Sends that were complete still arrive. Dropping the engine does the same.
    pub fn shut_down(&mut self) {
        if std::mem::replace(&mut self.is_shut_down, true) {
            return;
        }
        self.settle();
        self.wireup().shut_down();
        while self.core.next_deferred().is_some() {}
        let posted: Vec<_> = self.matcher.posted.iter().map(|receive| receive.request).collect();
        posted.into_iter().for_each(|id| tag::cancel(&mut self.core, &mut self.matcher, id));
        self.matcher.clear();
        let left: Vec<_> = self.core.requests.iter().map(|(id, _)| id).collect();
        left.into_iter().for_each(|id| self.core.abort(id, Status::Canceled));
    }

    /// Each open interface's transport and device, and its named totals.
    pub fn transport_counters(&self) -> Vec<(Resource, Vec<(&'static str, u64)>)> {
        self.ifaces.iter().map(|(_, transport, info)| (info.resource.clone(), transport.counters())).collect()
    }

    fn wireup(&mut self) -> Wireup<'_> {
        Wireup { core: &mut self.core, ifaces: &mut self.ifaces, connections: &mut self.connections }
    }

    /// Makes the request for an operation on an endpoint, and takes its first step as soon as there is a lane.
    #[inline(never)]
    fn post(
        &mut self,
        to: EndpointId,
        operation: Operation<'_>,
        (tag, data, region): (u64, Cursor, Option<&Region>),
        cookie: u64,
    ) -> Result<Posted, Status> {
        let is_ready = self.core.endpoints.open(to)?.is(Flags::READY);
        self.core.make_room(to)?;
        let mut request = Request::new(Owner::User { cookie }, Buffer::new(data, region, self.context()));
        (request.tag, request.is_unsent) = (tag, operation.can_be_cancelled());
        let id = self.core.add(to, request);
        if is_ready {
            let started =
                protocols::start(&mut Sender::new(&mut self.core, &mut self.ifaces, to), id, &operation);
            if let Err(status) = started {
                self.core.discard(id);
                self.settle();
                return Err(status);
            }
            self.core.release(id, Ok(()));
        } else {
            self.core.wait_for_lane(id, operation);
            self.connect_if_unused(to);
        }
        Ok(self.finish(Posted::Pending(id)))
    }

    /// Does what a post has queued, and says whether that has ended its request.
    #[inline]
    fn finish(&mut self, posted: Posted) -> Posted {
        self.settle();
        match posted {
            Posted::Pending(id) => {
                self.has_other_work |= self.core.has_copies();
                self.core.outcome(id)
            }
            done => done,
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shut_down();
    }
}
