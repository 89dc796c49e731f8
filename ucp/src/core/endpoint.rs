//! One end of a pair of endpoints, and the table of them all.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use ucs::slots::{SlotId, Slots};
use ucs::{Error, Status};
use uct::{EpId, Permit};

use super::bound::BoundRequests;
use super::counters::Counters;
use super::lane::Lanes;
use super::order::Accesses;
use super::recent::Recent;
use super::{Credit, Entry, LaneId, Marks, Queue, States};
use crate::mem::RemoteKey;
use crate::wire::greeting::Identity;

/// Names an endpoint of one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId(SlotId);

impl EndpointId {
    /// Names no endpoint.
    pub const NONE: Self = Self::from_bits(0);

    /// The id as a number.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0.to_bits()
    }

    /// The id with these bits.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(SlotId::from_bits(bits))
    }

    /// A small number that no other live endpoint of the engine has.
    #[inline]
    pub const fn index(self) -> usize {
        self.0.index()
    }
}

/// Whether the user has a handle to an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    /// The peer made it, and the next connect to that peer claims it.
    Nobody,
    User,
    /// The engine made it, to reach its own device.
    Engine,
    /// The user has closed it. It lasts until the peer is done with it too.
    Released,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Flags: u32 {
        /// The peer has broken the protocol, so nothing more of it is believed.
        const DEAF = 1;
        /// An access has been refused as `REVOKED`. The peer's later messages are dropped, as they may tell of it.
        const DROPS_MESSAGES = 1 << 1;
        /// The peer is moving to another lane, and what comes there waits until the old one has run dry.
        const HOLDS_MESSAGES = 1 << 2;
        /// It rebuilds a message lane that breaks.
        const HEALS = 1 << 3;
        /// It was made by address, and makes no lane until it is used.
        const UNUSED = 1 << 4;
        /// Its message lane is known for good, so protocols can be chosen.
        const READY = 1 << 5;
        /// That lane stays within the host, or is expected to.
        const NEARBY = 1 << 6;
        /// Its last lane has ended.
        const ENDED = 1 << 7;
        /// The peer's user has closed the other end, and all its requests are over.
        const PEER_LEFT = 1 << 8;
        /// The peer may no longer reach regions through it.
        const REVOKED = 1 << 9;
        /// An active message has offered it for replies.
        const LENT = 1 << 10;
        /// Its user wants it to fail when the peer goes silent, though nothing waits.
        const WATCHED = 1 << 11;
        /// One of its queues waits for the end of a request.
        const AWAITS_REQUEST = 1 << 12;
        /// It is among those that have been woken.
        const WOKEN = 1 << 13;
        /// Wireup is to give it its first lane.
        const WANTS_LANE = 1 << 14;
        /// Wireup is to make the rails that it lacks.
        const WANTS_RAILS = 1 << 15;
        /// Wireup is to move it to the lane that the peer made, once it is idle.
        const WANTS_MERGE = 1 << 16;
        /// Wireup is to close its lanes.
        const WANTS_CLOSING = 1 << 17;
        /// A timer of wireup's has expired.
        const TIMED_OUT = 1 << 18;
        /// Wireup is to close the lane that it has left for good.
        const LEFT_LANE = 1 << 19;
        /// One of its queues waits until the worker is back.
        const AWAITS_WORKER = 1 << 20;
        /// The peer's heap is not reached by cross-memory attach, because its worker is polling or that is refused.
        const NO_ATTACH = 1 << 21;
        /// The peer has been asked whether its worker is polling, and has not answered.
        const ASKED_PRESENCE = 1 << 22;
        /// The peer was last told that this worker is polling.
        const SAID_PRESENT = 1 << 23;
        /// It has started on datagrams, and has a route for a queue pair.
        const MAY_DEMAND = 1 << 24;
        /// Wireup is to make that, since it has work for a device.
        const WANTS_QUEUE_PAIR = 1 << 25;
        /// Wireup is to note that it has made another run of posts.
        const MADE_RUN = 1 << 26;
        /// Wireup has a step to take towards its lane on demand, or away from it.
        const CHANGES_LANES = 1 << 27;
        /// It has had a lane on demand, so the peer may be sending on any of its lanes.
        const SHARES_LANES = 1 << 28;
        /// It has a new message lane, on which it has yet to say so.
        const MOVING = 1 << 29;
        /// It has told the peer that its user has closed it.
        const SAID_BYE = 1 << 30;
        /// A lane that it was sending on has broken, though it may have failed before for the end of another.
        const LOST_LINK = 1 << 31;
    }
}

impl Flags {
    /// Clears `flag`, and says whether it was set.
    #[inline]
    pub fn take(&mut self, flag: Self) -> bool {
        let was_set = self.contains(flag);
        self.remove(flag);
        was_set
    }
}

pub(crate) struct Endpoint {
    /// A message shorter than this, header and all, may go straight to the message lane. It is 0 while that would
    /// overtake something.
    pub short_below: usize,
    /// That lane's interface and its endpoint there, unless `short_below` is 0.
    pub short_way: Option<(u8, EpId)>,
    /// Allows loads and stores to the peer's mapped memory. It is asked for at the first of them.
    pub permit: Option<Permit>,
    pub flags: Flags,
    pub holder: Holder,
    pub marks: Marks,
    /// Counts its posts. Each time that it wraps is the end of a run.
    posts: u8,
    pub lanes: Lanes,
    pub requests: BoundRequests,
    pub credit: Credit,
    pub counters: Counters,
    pub accesses: Accesses,
    /// The protocols' state for this endpoint.
    pub states: States,
    pub peer: Arc<Identity>,
    /// Why it takes no more requests.
    pub error: Option<Error>,
}

// A worker may have a hundred thousand that it never uses.
const _: () = assert!(size_of::<Endpoint>() <= 256);

impl Endpoint {
    pub fn new(peer: Arc<Identity>, own_budget: usize, holder: Holder) -> Self {
        let (
            short_below,
            short_way,
            permit,
            flags,
            marks,
            lanes,
            requests,
            counters,
            accesses,
            states,
            error,
        ) = Default::default();
        let credit = Credit::new(peer.budget as usize, own_budget);
        Self {
            short_below,
            short_way,
            permit,
            flags,
            holder,
            marks,
            posts: 0,
            lanes,
            requests,
            credit,
            counters,
            accesses,
            states,
            peer,
            error,
        }
    }

    #[inline]
    pub fn is(&self, flags: Flags) -> bool {
        self.flags.contains(flags)
    }

    /// Whether `key` is of its peer's context, or that is not known until a listener has answered.
    #[inline]
    pub fn takes(&self, key: &RemoteKey) -> bool {
        self.peer.context == key.0.packed.context || self.peer.worker == 0
    }

    /// Whether a message can be acted on at once, just as it comes.
    #[inline]
    pub fn is_receptive(&self) -> bool {
        !self.flags.intersects(Flags::DEAF | Flags::DROPS_MESSAGES | Flags::HOLDS_MESSAGES | Flags::HEALS)
    }

    /// Whether a message sent now would overtake nothing that it has to follow.
    #[inline]
    pub fn has_clear_way(&self) -> bool {
        self.is(Flags::READY)
            && self.error.is_none()
            && self.lanes[0].is_clear()
            && !self.accesses.hold_messages()
    }

    /// Whether nothing is under way in either direction.
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.lanes.queued() == 0
    }

    /// Whether something is to happen once it is idle.
    #[inline]
    pub fn waits_for_idle(&self) -> bool {
        self.holder == Holder::Released
            || (self.holder == Holder::Nobody && self.is(Flags::PEER_LEFT))
            || self.flags.intersects(Flags::WANTS_MERGE | Flags::CHANGES_LANES)
    }

    /// Stops it from taking requests. The first reason stands.
    pub fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
        (self.short_below, self.permit) = (0, None);
    }

    /// Notes that an access of its peer's has been refused.
    pub fn note_refusal(&mut self) {
        self.flags.set(Flags::DROPS_MESSAGES, self.is(Flags::REVOKED));
    }

    /// Makes `lane` the message lane, with all that waits to be sent or sent again.
    pub fn move_messages_to(&mut self, lane: LaneId) {
        self.lanes.move_messages_to(lane);
        (self.short_below, self.permit) = (0, None);
    }

    /// Orders its later requests after its earlier ones. It has to be ready.
    pub fn fence(&mut self) {
        self.accesses.fence();
        let pending = &mut self.lanes[0].pending;
        let has_queued = [Queue::Ordered, Queue::Aside].iter().any(|&queue| pending.front(queue).is_some());
        if has_queued && !matches!(pending.edit(Queue::Ordered).back(), Some(Entry::Fence)) {
            // Whatever lets the entries ahead of it go on will get to it too.
            pending.edit(Queue::Ordered).push_back(Entry::Fence);
            self.accesses.barriers += 1;
        }
        if has_queued || self.accesses.hold_messages() {
            self.short_below = 0;
        }
    }
}

/// An engine's endpoints, and which of them have something to do.
#[derive(Default)]
pub(crate) struct Endpoints {
    slots: Slots<Endpoint>,
    woken: VecDeque<EndpointId>,
    recent: Recent,
    /// A failure for the worker's next flush, which no endpoint is there to keep.
    pub failure: Option<Status>,
}

impl Endpoints {
    pub fn insert(&mut self, endpoint: Endpoint) -> EndpointId {
        EndpointId(self.slots.insert(endpoint))
    }

    pub fn remove(&mut self, id: EndpointId) -> Option<Endpoint> {
        let endpoint = self.slots.remove(id.0);
        self.recent.prune(self.slots.len(), |id| self.slots.get(id.0).is_some());
        endpoint
    }

    /// Notes a post of an endpoint's, which leaves something for a flush or a fence to see to.
    #[inline]
    pub fn touch(&mut self, id: EndpointId) {
        let endpoint = &mut self[id];
        endpoint.posts = endpoint.posts.wrapping_add(1);
        if !endpoint.marks.is_all() || endpoint.posts == 0 {
            self.list_as_recent(id);
        }
    }

    #[inline(never)]
    fn list_as_recent(&mut self, id: EndpointId) {
        let marks = std::mem::replace(&mut self[id].marks, Marks::all());
        self.recent.add(id, marks);
        if self[id].posts == 0 && self[id].is(Flags::MAY_DEMAND) {
            self.raise(id, Flags::MADE_RUN);
        }
    }

    /// Keeps a failure that nobody else will hear of for the next flush of `id`, or of the worker if that is gone.
    pub fn fail_next_flush(&mut self, id: EndpointId, result: Result<(), Status>) {
        let Some(status) = result.err().filter(|&status| status != Status::Canceled) else { return };
        if let Some(endpoint) = self.get_mut(id) {
            endpoint.accesses.failure.get_or_insert(status);
            self.touch(id);
        } else {
            self.failure.get_or_insert(status);
        }
    }

    /// The endpoints that have been touched since the last call.
    pub fn take_unflushed(&mut self) -> Vec<EndpointId> {
        let mut ids = std::mem::take(&mut self.recent.unflushed);
        ids.retain(|id| self.slots.get_mut(id.0).map(|it| it.marks -= Marks::UNFLUSHED).is_some());
        ids
    }

    /// An endpoint that has been touched since this last returned it.
    #[inline]
    pub fn next_unfenced(&mut self) -> Option<EndpointId> {
        std::iter::from_fn(|| self.recent.unfenced.pop())
            .find(|id| self.slots.get_mut(id.0).map(|it| it.marks -= Marks::UNFENCED).is_some())
    }

    #[inline]
    pub fn get(&self, id: EndpointId) -> Option<&Endpoint> {
        self.slots.get(id.0)
    }

    #[inline]
    pub fn get_mut(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.slots.get_mut(id.0)
    }

    /// The endpoint, if it takes new requests.
    #[inline]
    pub fn open(&mut self, id: EndpointId) -> Result<&mut Endpoint, Status> {
        let endpoint = self.get_mut(id).ok_or(Status::NotConnected)?;
        match &endpoint.error {
            None => Ok(endpoint),
            Some(error) => Err(error.status()),
        }
    }

    /// The endpoint, if what is queued on it will either be sent or be failed by its end.
    #[inline]
    pub fn alive(&mut self, id: EndpointId) -> Result<&mut Endpoint, Status> {
        let endpoint = self.get_mut(id).ok_or(Status::ConnectionReset)?;
        match &endpoint.error {
            Some(error) if endpoint.is(Flags::ENDED) => Err(error.status()),
            _ => Ok(endpoint),
        }
    }

    /// Has the worker look at an endpoint's queues and flags.
    #[inline]
    pub fn wake(&mut self, id: EndpointId) {
        self.raise(id, Flags::empty());
    }

    /// Sets `flags`, and wakes the endpoint if it is still there.
    #[inline]
    pub fn raise(&mut self, id: EndpointId, flags: Flags) {
        let Some(endpoint) = self.slots.get_mut(id.0) else { return };
        if !endpoint.is(Flags::WOKEN) {
            self.woken.push_back(id);
        }
        endpoint.flags |= flags | Flags::WOKEN;
    }

    #[inline]
    pub(super) fn any_woken(&self) -> bool {
        !self.woken.is_empty()
    }

    pub fn next_woken(&mut self) -> Option<EndpointId> {
        std::iter::from_fn(|| self.woken.pop_front())
            .find(|id| self.slots.get_mut(id.0).map(|it| it.flags -= Flags::WOKEN).is_some())
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// The most that there have been at once.
    pub fn peak(&self) -> usize {
        self.slots.positions()
    }

    pub fn iter(&self) -> impl Iterator<Item = (EndpointId, &Endpoint)> {
        self.slots.iter().map(|(id, endpoint)| (EndpointId(id), endpoint))
    }
}

impl Index<EndpointId> for Endpoints {
    type Output = Endpoint;

    #[inline]
    fn index(&self, id: EndpointId) -> &Endpoint {
        &self.slots[id.0]
    }
}

impl IndexMut<EndpointId> for Endpoints {
    #[inline]
    fn index_mut(&mut self, id: EndpointId) -> &mut Endpoint {
        &mut self.slots[id.0]
    }
}
