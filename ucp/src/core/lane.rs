//! An endpoint's table of lanes. A lane is one reliable, ordered, two-way connection of a transport.
//!
//! The first is the message lane. All that the peer has to get in order is sent there, and messages come on any.

use std::ops::{Deref, DerefMut};

use ucs::Status;
use uct::{AnySlot, Ep, EpId, Post, Slot, Token};

use super::pending::Pending;
use super::replay::{self, Replay};
use super::{Iface, Ifaces, Queue};

/// Names a lane among those that its endpoint has ever had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LaneId(u32);

impl LaneId {
    /// Whichever lane is the message lane when this is looked up.
    pub const MESSAGES: Self = Self(0);

    /// Whether the lane only carries parts of large messages.
    #[inline]
    pub fn is_rail(self) -> bool {
        self.0 & 1 != 0
    }

    /// Where to answer a message that came on this lane.
    #[inline]
    pub fn for_replies(self) -> Self {
        if self.is_rail() { self } else { Self::MESSAGES }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Connecting,
    Up,
    /// It is to be severed as soon as its transport is free.
    Broken,
    Closing,
    /// Only the message lane is still in the table then. Its queue waits for the lane that takes over.
    Ended,
}

/// What a lane's end means for its endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The endpoint fails, or has to heal.
    Current,
    /// Nothing, since the side that made it has moved its messages to another.
    Left,
    /// Nothing, since a newer one has healed it.
    Replaced,
    /// Nothing, since another route is being tried too, or has won.
    Racing,
    /// Nothing, unless this side's messages were on it: the lane that it stands in for is still there.
    OnDemand,
    /// Its parts are sent again.
    Rail,
}

pub(crate) struct Lane {
    pub id: LaneId,
    pub iface: u8,
    pub ep: EpId,
    /// The position of the far end's domain in the peer's context.
    pub peer_domain: u8,
    /// Whether this side made it.
    pub is_ours: bool,
    pub role: Role,
    pub phase: Phase,
    pub pending: Pending,
    /// On the message lane of an endpoint that heals, what may have to be sent again.
    pub replay: Option<Box<Replay>>,
}

impl Lane {
    /// Takes room for a message of up to `len` bytes, and says how many bytes before those are the lane's own.
    /// `None` if it is full.
    #[inline(always)]
    pub(super) fn reserve<'a>(
        &self,
        ifaces: &'a mut [Iface],
        len: usize,
        token: Token,
    ) -> Result<Option<(AnySlot<'a>, usize)>, Status> {
        let front = match &self.replay {
            Some(replay) if !replay.has_room() => return Ok(None),
            Some(_) => replay::OVERHEAD,
            None => 0,
        };
        Ok(Iface::ep(ifaces, (self.iface, self.ep)).reserve(front + len, token)?.map(|slot| (slot, front)))
    }

    /// Sends the first `len` bytes of such room.
    #[inline]
    pub(super) fn commit(&mut self, mut slot: AnySlot<'_>, len: usize) -> Post {
        if let Some(replay) = &mut self.replay {
            replay.record(&mut slot.bytes()[..len]);
        }
        slot.commit(len)
    }

    /// Whether a message sent now would overtake none that it has to follow.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.pending.front(Queue::Control).is_none() && self.pending.front(Queue::Ordered).is_none()
    }

    /// Has its transport start to [close](Ep::close) it.
    pub fn close(&mut self, ifaces: &mut Ifaces) {
        self.phase = Phase::Closing;
        ifaces.ep(self).close();
    }

    /// Has its transport [sever](Ep::sever) it.
    pub fn sever(&mut self, ifaces: &mut Ifaces) {
        self.phase = Phase::Closing;
        ifaces.ep(self).sever();
    }

    /// Whether its transport has yet to report its end.
    pub fn is_live(&self) -> bool {
        self.phase != Phase::Ended
    }
}

/// It is empty until the endpoint is used.
#[derive(Default)]
pub(crate) struct Lanes {
    all: Vec<Lane>,
    /// How many there have been.
    count: u32,
}

impl Lanes {
    /// Adds a lane, which is the message lane if it is the first.
    pub fn add(&mut self, (iface, ep): (u8, EpId), peer_domain: u8, is_ours: bool, role: Role) -> LaneId {
        self.count = self.count % (u32::MAX / 2) + 1;
        let id = LaneId(2 * self.count + u32::from(role == Role::Rail));
        let phase = if is_ours { Phase::Connecting } else { Phase::Up };
        let (pending, replay) = Default::default();
        self.all.reserve_exact(1);
        self.all.push(Lane { id, iface, ep, peer_domain, is_ours, role, phase, pending, replay });
        id
    }

    #[inline]
    pub fn position(&self, id: LaneId) -> Option<usize> {
        self.all.iter().position(|lane| id == LaneId::MESSAGES || lane.id == id)
    }

    #[inline]
    pub fn get(&self, id: LaneId) -> Option<&Lane> {
        self.all.get(self.position(id)?)
    }

    #[inline]
    pub fn get_mut(&mut self, id: LaneId) -> Option<&mut Lane> {
        self.position(id).map(|position| &mut self.all[position])
    }

    /// Whether `id` is the message lane just now.
    pub fn carries_messages(&self, id: LaneId) -> bool {
        self.position(id) == Some(0)
    }

    /// Those whose ends have yet to be reported.
    pub fn live(&self) -> impl Iterator<Item = &Lane> {
        self.all.iter().filter(|lane| lane.is_live())
    }

    /// The lane that could carry messages and was made by this side, or else by the peer.
    pub fn current(&self, is_ours: bool) -> Option<&Lane> {
        self.live().find(|lane| lane.role == Role::Current && lane.is_ours == is_ours)
    }

    /// The rails that this side has made and that are up, apart from any on the message lane's device.
    pub fn rails(&self) -> impl Iterator<Item = &Lane> {
        let is_usable =
            |lane: &&Lane| lane.is_ours && lane.phase == Phase::Up && lane.iface != self.all[0].iface;
        self.all.iter().filter(|lane| lane.role == Role::Rail).filter(is_usable)
    }

    #[inline]
    pub fn replay(&self) -> Option<&Replay> {
        self.all.first()?.replay.as_deref()
    }

    pub fn replay_mut(&mut self) -> Option<&mut Replay> {
        self.all.first_mut()?.replay.as_deref_mut()
    }

    /// Whether no message is left that only healing would deliver.
    #[inline]
    pub fn are_delivered(&self) -> bool {
        self.replay().is_none_or(Replay::is_delivered)
    }

    /// How many entries their queues have together.
    pub fn queued(&self) -> usize {
        self.all.iter().map(|lane| lane.pending.len()).sum()
    }

    /// Makes `id` the message lane, with all that waits to be sent or sent again.
    pub(super) fn move_messages_to(&mut self, id: LaneId) {
        let Some(position @ 1..) = self.position(id) else { return };
        self.all.swap(0, position);
        let [new, old] = self.all.get_disjoint_mut([0, position]).expect("two lanes");
        new.pending.prepend(std::mem::take(&mut old.pending));
        new.replay = old.replay.take();
        if !old.is_live() {
            self.all.remove(position);
        }
    }

    /// Notes the end of a lane, and returns what waited for it unless it is the message lane.
    pub fn end(&mut self, id: LaneId) -> Pending {
        match self.position(id).expect("a lane that has not ended") {
            0 => {
                self.all[0].phase = Phase::Ended;
                Pending::default()
            }
            position => self.all.remove(position).pending,
        }
    }
}

impl Deref for Lanes {
    type Target = [Lane];

    #[inline]
    fn deref(&self) -> &[Lane] {
        &self.all
    }
}

impl DerefMut for Lanes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Lane] {
        &mut self.all
    }
}
