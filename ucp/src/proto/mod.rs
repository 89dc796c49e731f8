//! The protocols: how an operation's bytes get across.
//!
//! Each is a [`Proto`], with headers of its own and a [`State`](crate::core::State) for each of its requests. The worker
//! has the list of them.

pub(crate) mod amo;
pub(crate) mod batch;
pub(crate) mod eager;
pub(crate) mod flow;
pub(crate) mod flush;
pub(crate) mod fragments;
pub(crate) mod rma;
pub(crate) mod rndv;
pub(crate) mod select;
pub(crate) mod stream;
pub(crate) mod tag;
mod transfer;

use ucs::Status;

use crate::core::{
    Awaits, Core, Deferred, Endpoint, EndpointId, LaneId, Operation, Owner, Request, RequestId, Sender,
    State, Violation,
};
use crate::dt::{Buffer, Placement};
use crate::matching::Matcher;
use crate::wire::{Encoded, Header};

pub(crate) trait Proto {
    /// The kinds of message that it takes.
    const MESSAGES: &[Handler] = &[];

    /// Takes the first step of the request `id` and answers true, if this is the protocol for `operation` on the lanes
    /// that there are now. The first in the worker's list that does so has the request.
    ///
    /// # Errors
    /// If the operation is refused, with nothing done.
    #[inline]
    fn start(_tx: &mut Sender<'_>, _id: RequestId, _operation: &Operation<'_>) -> Result<bool, Status> {
        Ok(false)
    }
}

/// A kind of message, and what its arrival does.
pub(crate) trait Message: Header {
    /// Whether it can take a payload of which some has yet to be read from the transport.
    const PLACES: bool = false;

    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation>;
}

/// A [`Message`] as an entry of the worker's table.
#[derive(Clone, Copy)]
pub(crate) struct Handler {
    pub kind: u8,
    /// It is given the whole message.
    pub receive: fn(&mut Receiver<'_>, Payload<'_>) -> Result<(), Violation>,
}

impl Handler {
    pub const fn of<M: Message>() -> Self {
        fn receive<M: Message>(rx: &mut Receiver<'_>, message: Payload<'_>) -> Result<(), Violation> {
            let (header, bytes) = M::read(message.bytes).ok_or(Violation::NO_HEADER)?;
            let payload = Payload { bytes, ..message };
            if message.rest > 0 && !M::PLACES {
                rx.spill(&Encoded::from(header), payload);
                return Ok(());
            }
            header.receive(rx, payload)
        }

        Self { kind: M::KIND, receive: receive::<M> }
    }
}

/// Bytes of a message, of which `rest` more have yet to be read from the transport.
#[derive(Clone, Copy)]
pub(crate) struct Payload<'a> {
    pub bytes: &'a [u8],
    pub rest: usize,
}

impl Payload<'_> {
    pub fn len(&self) -> usize {
        self.bytes.len() + self.rest
    }
}

/// What a message acts on. Its transport is still borrowed, so nothing is sent: answers are queued, and bytes that have
/// yet to be read are only given a place.
pub(crate) struct Receiver<'a> {
    pub core: &'a mut Core,
    pub matcher: &'a mut Matcher,
    pub from: EndpointId,
    /// The lane that it came on.
    pub lane: LaneId,
    /// Where its rest goes, and the request that has taken a hold for that.
    pub placement: Option<(RequestId, Placement)>,
    /// The handler's last word, a control message that may then need no queue.
    pub answer: Option<Encoded>,
    /// Whether it has ended a stream's last receive, so that further bytes could only be buffered.
    pub is_sated: bool,
}

impl<'a> Receiver<'a> {
    #[inline]
    pub fn new(core: &'a mut Core, matcher: &'a mut Matcher, from: EndpointId, lane: LaneId) -> Self {
        Self { core, matcher, from, lane, placement: None, answer: None, is_sated: false }
    }

    #[inline]
    pub fn endpoint(&mut self) -> &mut Endpoint {
        &mut self.core.endpoints[self.from]
    }

    /// The request that the message names, if it awaits one of `expected` from this lane.
    #[inline]
    pub fn awaiting(&mut self, id: RequestId, expected: &[Awaits]) -> Option<&mut Request> {
        let (from, lane) = (self.from, self.lane.for_replies());
        self.core
            .requests
            .get_mut(id)
            .filter(|it| it.endpoint == from && it.lane == lane && expected.contains(&it.awaits))
    }

    /// Writes `payload` into a request's data, and says whether it could. Not all data takes the rest of one.
    #[inline]
    pub fn land(&mut self, id: RequestId, payload: Payload<'_>) -> bool {
        if payload.rest > 0 && !self.core.requests[id].data.takes_placement(payload.len()) {
            return false;
        }
        self.core.work_done = self.core.work_done.wrapping_add(payload.len());
        let (written, request) = (self.core.write(id, payload.bytes), &mut self.core.requests[id]);
        request.note(written);
        if payload.rest > 0 {
            request.hold();
            self.placement = request.data.set_aside(payload.rest).map(|placement| (id, placement));
        }
        true
    }

    /// Reads all of `payload` into a buffer, and then dispatches it again after `header`.
    pub fn spill(&mut self, header: &[u8], payload: Payload<'_>) {
        let len = header.len() + payload.len();
        let Ok(buffer) = Buffer::owned(len) else { return self.core.out_of_memory(self.from, len) };
        let id = self.core.add(self.from, Request::new(Owner::Nobody, buffer));
        self.core.requests[id].set_state(Spilled(self.lane));
        self.land(id, Payload { bytes: header, rest: 0 });
        self.land(id, payload);
        self.core.release(id, Ok(()));
    }
}

/// A message that is being read into a buffer of its own, and the lane that it comes on.
struct Spilled(LaneId);

impl State for Spilled {
    fn finish(&mut self, core: &mut Core, id: RequestId) {
        // Only the end of the lane fails it, and that is reported by itself.
        if let Request { endpoint: from, data, result: Ok(()), .. } = &mut core.requests[id] {
            let dispatch = Deferred::Dispatch { from: *from, lane: self.0, message: data.take_owned() };
            core.defer(dispatch);
        }
    }
}
