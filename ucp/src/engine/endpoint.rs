//! One end of a pair of endpoints: its lanes, its queues and each protocol's state.
//!
//! All that an endpoint sends goes on one lane, so it arrives in order. It receives on any of its lanes.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use ucs::slots::{SlotId, Slots};
use ucs::{Error, Status};
use uct::{AnyEp, Permit, Token};

use super::OpId;
use super::bound::BoundOps;
use super::counters::Tally;
use super::op::Op;
use super::port::{Lane, Port};
use super::queues::Queues;
use super::recent::{Marks, Recent};
use super::work::{Queue, Work};
use crate::proto::assembly::Assembly;
use crate::proto::cost::Plan;
use crate::proto::credit::Credit;
use crate::proto::meter::Meter;
use crate::proto::replay::LaneSlot;
use crate::rma::order::Accesses;
use crate::stream::Stream;
use crate::wire::greeting::Identity;
use crate::wireup::Wiring;
use crate::wireup::healing::Healing;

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
    /// The engine made it for its own ends.
    Engine,
    /// The user has closed it. It lasts until the peer is done with it too.
    Released,
}

pub(crate) struct Endpoint {
    /// A message shorter than this, header and all, may go straight to the lane. It is 0 while that would
    /// overtake something, and until the lane has taken a post.
    pub short_below: usize,
    /// That lane's permit, from the first access to mapped memory until the endpoint fails.
    pub permit: Option<Permit>,
    /// The lane that it sends on.
    pub lane: Option<Lane>,
    pub ops: BoundOps,
    pub credit: Credit,
    pub counters: Tally,
    pub accesses: Accesses,
    /// How many flushes of it are under way.
    pub flushes: u32,
    pub marks: Marks,
    pub assembly: Option<Assembly>,
    pub stream: Option<Box<Stream>>,
    pub healing: Option<Box<Healing>>,
    pub meter: Option<Box<Meter>>,
    pub queues: Queues,
    /// Whether it is in [`Endpoints::due`].
    due: bool,
    pub peer: Identity,
    pub holder: Holder,
    /// Whether an active message has offered it for replies.
    pub lent: bool,
    /// Whether its user wants it to fail when the peer goes silent, though nothing waits.
    pub watched: bool,
    /// Why it takes no more operations.
    pub error: Option<Error>,
    pub wiring: Wiring,
}

// An endpoint that has carried no traffic has to stay under 1 KiB, with its transport's share.
const _: () = assert!(size_of::<Endpoint>() <= 400);

impl Endpoint {
    pub fn new(peer: Identity, own_budget: usize, holder: Holder, wiring: Wiring) -> Self {
        Self {
            short_below: 0,
            permit: None,
            lane: None,
            ops: BoundOps::default(),
            credit: Credit::new(peer.budget as usize, own_budget),
            counters: Tally::default(),
            accesses: Accesses::default(),
            flushes: 0,
            marks: Marks::empty(),
            assembly: None,
            stream: None,
            healing: None,
            meter: None,
            queues: Default::default(),
            due: false,
            peer,
            holder,
            lent: false,
            watched: false,
            error: None,
            wiring,
        }
    }

    /// Whether the lane that it sends on stays within the host.
    #[inline(always)]
    pub fn is_nearby(&self) -> bool {
        self.lane.is_some_and(|lane| lane.nearby)
    }

    /// The sizes at which its protocols change.
    pub fn plan<'a>(&self, ports: &'a [Port]) -> &'a Plan {
        self.lane.map_or(&Plan::UNCONNECTED, |lane| &lane.traits(ports).plan)
    }

    /// As [`uct::Ep::reserve`] on `lane`, which is the one that it sends on.
    #[inline(always)]
    pub fn reserve<'a>(
        &'a mut self,
        lane: AnyEp<'a>,
        len: usize,
        token: Token,
    ) -> Result<Option<LaneSlot<'a>>, Status> {
        LaneSlot::reserve(lane, self.healing.as_mut().map(|healing| &mut healing.replay), len, token)
    }

    /// Whether a message sent now would overtake nothing that it has to follow.
    #[inline]
    pub fn has_clear_way(&self) -> bool {
        self.queues.have_clear_way() && !self.accesses.hold_messages()
    }

    /// Lets short messages go straight to the lane, now that they would overtake nothing.
    pub fn open_short_way(&mut self, lane: Lane, ports: &[Port]) {
        self.short_below = lane.traits(ports).plan.short_below;
    }

    /// Whether a tagged message can be acted on at once, just as it comes.
    #[inline(always)]
    pub fn is_receptive(&self) -> bool {
        self.wiring.is_receptive() && self.healing.is_none()
    }

    /// Whether nothing is under way in either direction.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.ops.is_empty() && self.queues.len() == 0
    }

    /// Stops it from taking operations. The first reason stands.
    pub fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
        (self.short_below, self.permit) = (0, None);
    }
}

/// An engine's endpoints, and which of them have something to do.
#[derive(Default)]
pub(crate) struct Endpoints {
    slots: Slots<Endpoint>,
    due: VecDeque<EndpointId>,
    recent: Recent,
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

    /// Notes that an endpoint has something for a flush or a fence to see to.
    #[inline(always)]
    pub fn touch(&mut self, id: EndpointId) {
        if !self[id].marks.is_all() {
            self.list_as_recent(id);
        }
    }

    #[inline(never)]
    fn list_as_recent(&mut self, id: EndpointId) {
        let marks = std::mem::replace(&mut self[id].marks, Marks::all());
        self.recent.add(id, marks);
    }

    /// The endpoints that have been touched since the last call.
    pub fn take_unflushed(&mut self) -> Vec<EndpointId> {
        let mut ids = std::mem::take(&mut self.recent.unflushed);
        ids.retain(|id| self.slots.get_mut(id.0).map(|it| it.marks -= Marks::UNFLUSHED).is_some());
        ids
    }

    /// An endpoint that has been touched since this last returned it.
    #[inline]
    pub fn next_unfenced(&mut self) -> Option<&mut Endpoint> {
        let id =
            std::iter::from_fn(|| self.recent.unfenced.pop()).find(|id| self.slots.get(id.0).is_some())?;
        let endpoint = &mut self[id];
        endpoint.marks -= Marks::UNFENCED;
        Some(endpoint)
    }

    #[inline(always)]
    pub fn get(&self, id: EndpointId) -> Option<&Endpoint> {
        self.slots.get(id.0)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.slots.get_mut(id.0)
    }

    /// The endpoint, if it takes new operations.
    #[inline(always)]
    pub fn open(&mut self, id: EndpointId) -> Result<&mut Endpoint, Status> {
        let endpoint = self.get_mut(id).ok_or(Status::NotConnected)?;
        match &endpoint.error {
            None => Ok(endpoint),
            Some(error) => Err(error.status()),
        }
    }

    /// The endpoint, if work queued on it will either be done or be failed by its end.
    #[inline]
    pub fn alive(&mut self, id: EndpointId) -> Result<&mut Endpoint, Status> {
        let endpoint = self.get_mut(id).ok_or(Status::ConnectionReset)?;
        match &endpoint.error {
            Some(error) if endpoint.wiring.ended => Err(error.status()),
            _ => Ok(endpoint),
        }
    }

    /// Queues `work`, unless the endpoint has ended.
    #[inline(always)]
    pub fn push(&mut self, id: EndpointId, queue: Queue, work: Work) {
        if let Ok(endpoint) = self.alive(id) {
            endpoint.queues.edit(queue).push_back(work);
            endpoint.short_below = 0;
            if !std::mem::replace(&mut endpoint.due, true) {
                self.due.push_back(id);
            }
            self.touch(id);
        }
    }

    /// Has the endpoint's queues looked at.
    pub fn wake(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.slots.get_mut(id.0).filter(|endpoint| !endpoint.due) {
            endpoint.due = true;
            self.due.push_back(id);
        }
    }

    #[inline(always)]
    pub fn any_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn next_due(&mut self) -> Option<EndpointId> {
        std::iter::from_fn(|| self.due.pop_front())
            .find(|id| self.slots.get_mut(id.0).map(|it| it.due = false).is_some())
    }

    /// Counts an operation out. Queued work may have waited for it, and so may closing or changing lanes.
    #[inline]
    pub fn op_ended(&mut self, ops: &mut Slots<Op>, op: OpId) {
        let id = ops[op.0].endpoint;
        let Some(endpoint) = self.get_mut(id) else { return };
        endpoint.ops.remove(ops, op);
        if endpoint.queues.await_any()
            || (endpoint.ops.is_empty() && endpoint.wiring.waits_for_idle(endpoint.holder))
        {
            self.wake(id);
        }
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

    #[inline(always)]
    fn index(&self, id: EndpointId) -> &Endpoint {
        &self.slots[id.0]
    }
}

impl IndexMut<EndpointId> for Endpoints {
    #[inline(always)]
    fn index_mut(&mut self, id: EndpointId) -> &mut Endpoint {
        &mut self.slots[id.0]
    }
}
