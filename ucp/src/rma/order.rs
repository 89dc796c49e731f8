//! Keeping an endpoint's operations in order: all of them across a fence, and accesses that overlap with none.
//!
//! Order costs nothing while the later operation takes a path on which it cannot overtake the earlier. Otherwise it
//! queues behind a barrier, which is a flush.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use ucs::Status;

use super::flush::{self, Waiter};
use super::ranges::Ranges;
use crate::engine::endpoint::Endpoint;
use crate::engine::ledger::Ledger;
use crate::engine::op::Role;
use crate::engine::work::{Queue, Sender, Step, Work};
use crate::engine::{EndpointId, OpId};

bitflags::bitflags! {
    /// Ways for an access to travel. A direct one is over at once, and has none.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Paths: u8 {
        /// The owner's worker does it on arrival, as it takes a message of the user's.
        const MESSAGE = 1;
        /// The owner's worker reads the bytes some time after.
        const MESSAGE_GET = 1 << 1;
        /// The owner's worker passes it on to its device.
        const RELAYED = 1 << 2;
        /// A device writes, after all its earlier writes.
        const DEVICE_WRITE = 1 << 3;
        /// A device reads, in no known order.
        const DEVICE_GET = 1 << 4;
        /// A device writes, in no known order.
        const DEVICE_OTHER = 1 << 5;
    }
}

impl Paths {
    pub(super) const MESSAGES: Self = Self::MESSAGE.union(Self::MESSAGE_GET).union(Self::RELAYED);
    const DEVICES: Self = Self::MESSAGES.complement();
    const GETS: Self = Self::MESSAGE_GET.union(Self::DEVICE_GET);

    /// The paths whose accesses this one's cannot overtake.
    #[inline]
    fn follows(self) -> Self {
        if self.intersects(Self::MESSAGES) { Self::MESSAGE } else { self & Self::DEVICE_WRITE }
    }

    /// The paths whose accesses to the same bytes this one's does not wait for, unless there is a fence. What a device
    /// does with two accesses is left to it.
    #[inline]
    fn passes(self) -> Self {
        if self.intersects(Self::DEVICES) { Self::DEVICES } else { self.follows() | self & Self::RELAYED }
    }
}

/// An access, as far as its order goes.
pub(super) struct Access {
    pub path: Paths,
    /// Its addresses in the peer.
    pub range: Range<u64>,
    pub writes: bool,
    /// Whether its own completion shows that it is over.
    pub fetches: bool,
    /// Whether other accesses to its region can take a path other than messages.
    pub has_other_paths: bool,
}

/// Accesses of one kind that a later one could overtake.
#[derive(Debug)]
struct Group {
    path: Paths,
    writes: bool,
    fetches: bool,
    ranges: Ranges,
}

/// The accesses that are under way, in both directions. An endpoint has none until it needs it.
#[derive(Debug, Default)]
struct Pending {
    /// The latest get, and the latest relayed atomic operation, that is being done for the peer.
    serving: [Option<OpId>; 2],
    groups: Vec<Group>,
    /// How many operations with [`Role::Fetch`] there are.
    fetches: usize,
}

impl Pending {
    #[inline]
    fn conflicts_with(&mut self, access: &Access) -> bool {
        self.groups.iter_mut().any(|group| {
            (group.writes || access.writes)
                && !access.path.passes().contains(group.path)
                && group.ranges.overlaps(&access.range)
        })
    }

    #[inline]
    fn insert(&mut self, access: Access) {
        let Access { path, writes, fetches, .. } = access;
        let is_its = |group: &Group| (group.path, group.writes, group.fetches) == (path, writes, fetches);
        let index = self.groups.iter().position(is_its).unwrap_or_else(|| {
            self.groups.push(Group { path, writes, fetches, ranges: Ranges::default() });
            self.groups.len() - 1
        });
        self.groups[index].ranges.insert(access.range);
        self.fetches += usize::from(fetches);
    }
}

/// An endpoint's one-sided operations, in both directions.
#[derive(Debug, Default)]
pub(crate) struct Accesses {
    /// The paths of the accesses that are neither known to be over nor behind a barrier.
    pub(super) unflushed: Paths,
    /// Those of them that a fence has followed.
    fenced: Paths,
    pending: Option<Box<Pending>>,
    /// Counts accesses, so that a flush knows whether any came after it.
    pub(super) issued: u32,
    /// The barriers, fences and direct accesses that are queued or under way.
    pub barriers: u32,
    /// A failure that no operation has reported, for the user's next flush.
    pub(super) failure: Option<Status>,
    /// The first of the peer's accesses that was refused since its last flush.
    pub refused: Option<Status>,
}

impl Accesses {
    /// Whether no access that is posted now could have to wait for another.
    #[inline(always)]
    pub fn order_nothing(&self) -> bool {
        self.unflushed.is_empty() && self.barriers == 0
    }

    /// Whether a message that is sent now would break a fence.
    #[inline]
    pub fn hold_messages(&self) -> bool {
        !Paths::MESSAGE.contains(self.fenced)
    }

    /// Whether all that was posted is known to have worked, or is for a flush under way to report.
    #[inline]
    pub fn are_over(&self) -> bool {
        self.unflushed.is_empty() && self.failure.is_none()
    }

    /// Notes the latest of the peer's gets, or of its relayed atomic operations.
    pub(super) fn serve(&mut self, op: OpId, is_relayed: bool) {
        self.pending.get_or_insert_default().serving[usize::from(is_relayed)] = Some(op);
    }

    /// Those two, which may be over.
    pub(super) fn serving(&self) -> impl Iterator<Item = OpId> + use<> {
        self.pending.as_ref().map_or([None; 2], |pending| pending.serving).into_iter().flatten()
    }

    /// Forgets the accesses so far, which nothing can overtake any more.
    pub(super) fn forget(&mut self) {
        (self.unflushed, self.fenced) = (Paths::empty(), Paths::empty());
        self.pending
            .iter_mut()
            .flat_map(|pending| &mut pending.groups)
            .for_each(|group| group.ranges.clear());
    }
}

/// Notes an access that is about to be posted, and first queues a barrier if it needs one. It returns the role that
/// its operation has to take.
#[inline(always)]
pub(super) fn admit(ledger: &mut Ledger, to: EndpointId, access: Access) -> Role {
    let (accesses, path) = (&mut ledger.endpoints[to].accesses, access.path);
    if !path.follows().contains(accesses.fenced)
        || accesses.pending.as_mut().is_some_and(|pending| pending.conflicts_with(&access))
    {
        raise_barrier(ledger, to);
    }
    if path.is_empty() {
        return Role::Plain;
    }
    ledger.endpoints.touch(to);
    let accesses = &mut ledger.endpoints[to].accesses;
    accesses.unflushed |= path;
    accesses.issued = accesses.issued.wrapping_add(1);
    let can_be_overtaken =
        path.intersects(Paths::GETS | Paths::RELAYED) || (path == Paths::MESSAGE && access.has_other_paths);
    if !can_be_overtaken {
        return Role::Plain;
    }
    let role = if access.fetches { Role::Fetch } else { Role::Plain };
    accesses.pending.get_or_insert_default().insert(access);
    role
}

/// Queues a barrier if a fence demands one before the message that is about to be queued.
#[inline]
pub(crate) fn admit_message(ledger: &mut Ledger, to: EndpointId) {
    if ledger.endpoints.open(to).is_ok_and(|endpoint| endpoint.accesses.hold_messages()) {
        raise_barrier(ledger, to);
    }
}

/// Notes the end of an operation with [`Role::Fetch`].
#[inline]
pub(crate) fn fetched(endpoint: &mut Endpoint) {
    let accesses = &mut endpoint.accesses;
    let pending = accesses.pending.as_mut().expect("an access that was admitted");
    pending.fetches -= 1;
    if pending.fetches == 0 && endpoint.error.is_none() {
        pending.groups.iter_mut().filter(|group| group.fetches).for_each(|group| group.ranges.clear());
        (accesses.unflushed, accesses.fenced) =
            (accesses.unflushed - Paths::GETS, accesses.fenced - Paths::GETS);
    }
}

#[cold]
fn raise_barrier(ledger: &mut Ledger, to: EndpointId) {
    let op = flush::start(ledger, to, Waiter::Barrier, 0);
    ledger.endpoints.push(to, Queue::Ordered, Work::Await { op });
    let accesses = &mut ledger.endpoints[to].accesses;
    accesses.forget();
    accesses.barriers += 1;
}

/// Orders each endpoint's later operations after its earlier ones.
#[inline]
pub(crate) fn fence_all(ledger: &mut Ledger) {
    while let Some(endpoint) = ledger.endpoints.next_unfenced() {
        fence_endpoint(endpoint);
    }
    order_direct_accesses();
}

fn fence_endpoint(endpoint: &mut Endpoint) {
    endpoint.accesses.fenced = endpoint.accesses.unflushed;
    let has_queued =
        [Queue::Ordered, Queue::Stream].iter().any(|&queue| endpoint.queues.front(queue).is_some());
    if has_queued && !matches!(endpoint.queues.edit(Queue::Ordered).back(), Some(Work::Fence)) {
        // Whatever lets the work ahead of it go on will get to it too.
        endpoint.queues.edit(Queue::Ordered).push_back(Work::Fence);
        endpoint.accesses.barriers += 1;
    }
    if has_queued || endpoint.accesses.hold_messages() {
        endpoint.short_below = 0;
    }
}

/// Lets later work pass a fence, once the stream sends before it have left too.
pub(crate) fn pass_fence(sender: &mut Sender<'_>) -> Step {
    let endpoint = &mut sender.ledger.endpoints[sender.endpoint];
    if endpoint.queues.front(Queue::Stream).is_some() {
        return Step::Stuck;
    }
    endpoint.accesses.barriers -= 1;
    order_direct_accesses();
    Step::Over(Ok(()))
}

/// Makes this thread's stores to mapped regions visible before whatever it does next.
#[inline(always)]
pub(crate) fn order_direct_accesses() {
    // SeqCst: pairs with the Acquire in `Region::load`, and with this same fence in the peer.
    fence(Ordering::SeqCst);
}
