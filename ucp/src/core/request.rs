//! One operation under way, and the table of them all.
//!
//! A request is idle when nothing holds it and it awaits nothing from the peer. Each entry in a pending queue holds it,
//! and so do each post that a transport has in flight and each of its children.

use std::any::Any;
use std::ops::{Index, IndexMut};

use smallbox::{SmallBox, smallbox};
use ucs::Status;
use ucs::slots::{SlotId, Slots};
use uct::Token;

use super::bound::Neighbours;
use super::{Core, EndpointId, LaneId, MessageId, Sender, Step};
use crate::dt::{Buffer, Cursor};
use crate::wire::field_as;

/// Names a pending request, and nothing once that has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(SlotId);

impl RequestId {
    /// Names no request.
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

    #[inline]
    pub(crate) const fn index(self) -> usize {
        self.0.index()
    }

    #[inline]
    pub(crate) const fn token(self) -> Token {
        Token(self.to_bits())
    }
}

field_as!(RequestId as u64, RequestId::to_bits, RequestId::from_bits);

/// What a protocol keeps for one request, and how it takes that forward.
///
/// While one of these methods runs, the request is without its state. It gets it back unless it has been given another.
pub(crate) trait State: Any + Send {
    /// Posts the next part of the request, which has come to the front of a pending queue.
    fn step(&mut self, _tx: &mut Sender<'_>, _id: RequestId) -> Step {
        Step::Over(Ok(()))
    }

    /// Runs when the request has become idle, also if it has failed or been aborted. It ends unless this queues more.
    fn finish(&mut self, _core: &mut Core, _id: RequestId) {}

    /// Takes the user's wish to cancel the request, and says whether it can end at once.
    fn cancel(&mut self, core: &mut Core, id: RequestId) -> bool {
        core.requests[id].is_unsent
    }

    /// Takes the end of a request whose [parent](Owner::Parent) this is, and returns what that means for this one.
    fn child_ended(
        &mut self,
        _core: &mut Core,
        _id: RequestId,
        child: (RequestId, &Request),
    ) -> Result<(), Status> {
        child.1.result
    }

    /// What the peer has to do while the request [awaits](Awaits::Fin) it, for a dump.
    fn peer_has_to(&self) -> &'static str {
        "match it"
    }
}

/// Any protocol's state. That of the usual ones takes no allocation.
pub(crate) type AnyState = SmallBox<dyn State, [usize; 5]>;

#[inline]
pub(crate) fn boxed(state: impl State) -> AnyState {
    smallbox!(state)
}

/// Which answers of the peer's may name a request. Any other is a violation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaits {
    Nothing,
    /// Word that the peer's part is over.
    Fin,
    /// All of its bytes as messages.
    Data,
    /// Those, or word that the peer has written the bytes itself.
    DataOrFin,
}

/// Who hears of a request's end.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Owner {
    User {
        cookie: u64,
    },
    Nobody,
    /// A request that it is a part of, and holds meanwhile.
    Parent(RequestId),
    /// The same for a batch whose notification it is, which is a whole message.
    Batch(RequestId),
    /// A message that waits for its receive, and gets the request's own buffer.
    Message(MessageId),
}

pub(crate) struct Request {
    pub owner: Owner,
    pub data: Buffer,
    pub endpoint: EndpointId,
    /// Where its messages go and its answers come from. It fails when that lane does.
    pub lane: LaneId,
    /// The message's tag, a part's offset, or what a device's atomic operation returned.
    pub tag: u64,
    /// For a receive, its message's place in the order of arrival, or its first byte's in the stream.
    pub order: u64,
    /// The length to report.
    pub len: usize,
    /// The first thing that went wrong.
    pub result: Result<(), Status>,
    pub awaits: Awaits,
    /// Whether it is a send of which nothing has left.
    pub is_unsent: bool,
    /// Whether its posts are puts or gets, which are not repeated when a lane heals.
    pub is_one_sided: bool,
    /// Whether its result is final, and it lasts only until its last message is on its way.
    pub(super) is_decided: bool,
    /// Whether its user will not look at its result, so that the next flush has to report a failure.
    pub(super) is_abandoned: bool,
    pub(super) holds: u32,
    pub(super) neighbours: Neighbours,
    pub state: Option<AnyState>,
}

const _: () = assert!(size_of::<Request>() <= 192);

impl Request {
    /// A request with one hold, which is its maker's.
    #[inline]
    pub fn new(owner: Owner, data: impl Into<Buffer>) -> Self {
        let data = data.into();
        Self {
            owner,
            len: data.len(),
            data,
            endpoint: EndpointId::NONE,
            lane: LaneId::MESSAGES,
            tag: 0,
            order: 0,
            result: Ok(()),
            awaits: Awaits::Nothing,
            is_unsent: false,
            is_one_sided: false,
            is_decided: false,
            is_abandoned: false,
            holds: 1,
            neighbours: Neighbours::default(),
            state: None,
        }
    }

    /// The same, with no data.
    pub fn empty(owner: Owner) -> Self {
        Self::new(owner, Cursor::EMPTY)
    }

    /// The same request, tied to `lane`.
    pub fn on(self, lane: LaneId) -> Self {
        Self { lane, ..self }
    }

    #[inline]
    pub fn set_state(&mut self, state: impl State) {
        self.state = Some(boxed(state));
    }

    /// Its state, if that is an `S`.
    pub fn state<S: State>(&self) -> Option<&S> {
        (self.state.as_deref()? as &dyn Any).downcast_ref()
    }

    pub(super) fn state_mut<S: State>(&mut self) -> Option<&mut S> {
        (self.state.as_deref_mut()? as &mut dyn Any).downcast_mut()
    }

    /// Takes a hold, which [`Core::release`] drops.
    #[inline]
    pub fn hold(&mut self) {
        self.holds += 1;
    }

    /// How many holds it has.
    pub fn holds(&self) -> usize {
        self.holds as usize
    }

    /// Whether nothing holds it but the step that is running.
    pub fn has_one_hold(&self) -> bool {
        self.holds == 1
    }

    /// Keeps a failure, if it is the first.
    #[inline]
    pub fn note(&mut self, result: Result<(), Status>) {
        if result.is_err() && !self.is_decided {
            self.result = self.result.and(result);
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.holds == 0 && self.awaits == Awaits::Nothing
    }
}

/// A worker's requests, under both APIs. An id has a generation, so a late or forged answer finds nothing.
#[derive(Default)]
pub(crate) struct Requests {
    slots: Slots<Request>,
    /// How many there is known to be memory for.
    pub(super) room: usize,
    /// Whether a user's request keeps its position after its end, until that is [released](Self::release_position).
    pub keeps_positions: bool,
    /// How many positions are so kept.
    kept: usize,
}

impl Requests {
    /// The id that the next request gets.
    #[inline]
    pub fn next_id(&self) -> RequestId {
        RequestId(self.slots.next_id())
    }

    #[inline]
    pub fn insert(&mut self, request: Request) -> RequestId {
        RequestId(self.slots.insert(request))
    }

    /// Takes an id for a request that may never need more than that.
    #[inline]
    pub fn reserve(&mut self) -> RequestId {
        RequestId(self.slots.reserve())
    }

    /// The same, unless the table would have to grow.
    #[inline]
    pub fn reserve_vacant(&mut self) -> Option<RequestId> {
        self.slots.reserve_vacant().map(RequestId)
    }

    /// Gives a reserved id its request.
    #[inline]
    pub fn fill(&mut self, id: RequestId, request: Request) {
        self.slots.fill(id.0, request);
    }

    /// Gives back the reserved id of a request whose end no notice tells of.
    #[inline]
    pub fn unreserve(&mut self, id: RequestId) {
        self.slots.unreserve(id.0);
    }

    /// The same for a request whose end the user is told of.
    #[inline]
    pub fn retire(&mut self, id: RequestId) {
        if self.keeps_positions {
            self.slots.retire(id.0);
            self.kept += 1;
        } else {
            self.unreserve(id);
        }
    }

    /// Frees the position that such a request has kept.
    #[inline]
    pub fn release_position(&mut self, position: usize) {
        if self.keeps_positions {
            self.slots.recycle(position);
            self.kept -= 1;
        }
    }

    /// Whether `id` is reserved or has its request.
    #[inline]
    pub fn is_pending(&self, id: RequestId) -> bool {
        self.slots.is_current(id.0)
    }

    #[inline]
    pub fn get(&self, id: RequestId) -> Option<&Request> {
        self.slots.get(id.0)
    }

    #[inline]
    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Request> {
        self.slots.get_mut(id.0)
    }

    /// How many are pending.
    pub fn len(&self) -> usize {
        self.slots.len() - self.kept
    }

    /// How many positions are taken.
    #[inline]
    pub(super) fn taken(&self) -> usize {
        self.slots.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &Request)> {
        self.slots.iter().map(|(id, request)| (RequestId(id), request))
    }

    #[inline]
    pub(super) fn id_at(&self, position: u32) -> RequestId {
        RequestId(self.slots.id_at(position as usize).expect("a request at that position"))
    }

    /// Takes a request out, and leaves its id reserved.
    #[inline]
    pub(super) fn take(&mut self, id: RequestId) -> Request {
        self.slots.take(id.0).expect("a request that is pending")
    }

    pub(super) fn try_reserve(&mut self, additional: usize) -> bool {
        self.slots.try_reserve(additional)
    }
}

impl Index<RequestId> for Requests {
    type Output = Request;

    #[inline]
    fn index(&self, id: RequestId) -> &Request {
        &self.slots[id.0]
    }
}

impl IndexMut<RequestId> for Requests {
    #[inline]
    fn index_mut(&mut self, id: RequestId) -> &mut Request {
        &mut self.slots[id.0]
    }
}
