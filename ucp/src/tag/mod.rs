//! Tagged messages: where receives and arrivals meet.
//!
//! A message is matched when its envelope arrives, or if it is buffered, when its last piece has. No later
//! message of its sender can come between, so each sender's messages match in the order sent.

mod groups;
mod headroom;
mod indices;
mod line;
mod posted;
mod prefetch;
mod returns;
pub(crate) mod send;
mod unexpected;

use hashbrown::HashMap;
use headroom::Headroom;
use posted::Plain;
pub(crate) use posted::{Posted, Receive};
pub(crate) use prefetch::Prefetch;
pub(crate) use returns::Receipt;
use ucs::Status;
pub use unexpected::MessageId;
use unexpected::Unexpected;
pub(crate) use unexpected::{Arrival, Body};

use crate::data::{Cursor, Sink};
use crate::engine::ledger::Ledger;
use crate::engine::notice::{self, Completion, Notice};
use crate::engine::op::{Op, Then};
use crate::engine::{EndpointId, OpId};
use crate::proto::{credit, rndv};
use crate::wire::Header;

/// A payload up to this long is kept in its envelope, and takes no credit.
pub(crate) const INLINE_LEN: usize = 32;

/// How many entries a search looks at before it turns to an index.
const SCAN_LIMIT: usize = 8;

/// A message that a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probed {
    /// The sender's tag.
    pub tag: u64,
    /// The message's length.
    pub len: usize,
    /// Where it came from.
    pub endpoint: EndpointId,
    /// For [`Engine::receive_message`](crate::raw::Engine::receive_message), if the probe claimed it.
    pub message: MessageId,
}

pub(crate) struct Matcher {
    pub posted: Posted,
    pub unexpected: Unexpected,
    pub headroom: Headroom,
    /// The receives that wait for a message which is [being given back](returns).
    waiters: HashMap<OpId, MessageId>,
}

impl Matcher {
    /// `largest` is the longest message that is expected to be buffered.
    pub fn new(largest: usize) -> Self {
        Self {
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            headroom: Headroom::new(largest),
            waiters: HashMap::new(),
        }
    }

    /// Keeps a message until its receive is posted.
    pub fn keep(&mut self, arrival: Arrival) {
        let len = arrival.bytes().map_or(0, <[u8]>::len);
        self.unexpected.push(arrival, self.posted.arrivals);
        self.headroom.spend(&mut self.unexpected, len);
    }

    /// Posts a receive for which no message waits.
    #[inline(always)]
    pub fn post(&mut self, ledger: &mut Ledger, tag: u64, mask: u64, sink: Sink<'_>, cookie: u64) -> OpId {
        let plain = Plain::of(sink, cookie);
        let op = match plain {
            Some(_) => OpId(ledger.ops.reserve()),
            None => ledger.insert(Op::new(cookie, sink.cursor), sink.region),
        };
        self.posted.push(tag, mask, op, plain);
        op
    }

    /// As [`post`](Self::post), if no message at all waits and nothing has to be allocated.
    #[inline(always)]
    pub fn post_ahead(
        &mut self,
        ledger: &mut Ledger,
        tag: u64,
        mask: u64,
        sink: Sink<'_>,
        cookie: u64,
    ) -> Option<OpId> {
        let plain = Plain::of(sink, cookie).filter(|_| self.unexpected.is_empty())?;
        self.posted.push_with(tag, mask, plain, || ledger.ops.reserve_vacant().map(OpId))
    }

    /// Takes the receive that a message with `tag` goes to.
    pub fn take(&mut self, ledger: &mut Ledger, tag: u64) -> Option<OpId> {
        let op = operation(ledger, self.posted.take(tag)?);
        ledger.ops[op.0].order = self.posted.arrivals;
        Some(op)
    }

    /// Ends a receive that is still posted, and says whether it was.
    pub fn cancel(&mut self, ledger: &mut Ledger, op: OpId) -> bool {
        let Some(receive) = self.posted.remove(op) else { return false };
        operation(ledger, receive);
        ledger.ops[op.0].len = 0;
        ledger.abort(op, Status::Canceled);
        true
    }

    /// Takes a whole message whose sender waits for nothing.
    #[inline]
    pub fn arrive(&mut self, ledger: &mut Ledger, from: EndpointId, tag: u64, payload: &[u8]) {
        let Some(Receive { op, plain, .. }) = self.posted.take(tag) else {
            return self.keep_copy(ledger, from, tag, payload);
        };
        let (cookie, mut data) = match plain {
            Some(plain) => (plain.cookie, plain.cursor()),
            None => (ledger.ops[op.0].cookie, ledger.ops[op.0].data),
        };
        ledger.tees.widen(&mut data, cookie, payload.len());
        let written = data.write(payload).and(data.verdict());
        match plain {
            Some(_) => ledger.ops.unreserve(op.0),
            None => ledger.retire_unbound(op),
        }
        let completion = Completion::received(cookie, op, from, tag, payload.len(), written, data.len());
        ledger.notices.push_back(Notice::Completed(Completion { order: self.posted.arrivals, ..completion }));
        credit::passed_through(ledger, from, payload.len());
    }

    #[inline(never)]
    fn keep_copy(&mut self, ledger: &mut Ledger, from: EndpointId, tag: u64, payload: &[u8]) {
        let body = if payload.len() <= INLINE_LEN {
            let mut inline = [0; INLINE_LEN];
            inline[..payload.len()].copy_from_slice(payload);
            Body::Inline(inline)
        } else {
            Body::Buffered(payload.to_vec())
        };
        credit::buffered(ledger, from, payload.len());
        self.keep(Arrival { tag, from, len: payload.len(), sender_op: 0, body });
    }

    /// Takes an offer.
    pub fn offered(&mut self, ledger: &mut Ledger, arrival: Arrival) {
        match self.take(ledger, arrival.tag) {
            Some(op) => start(ledger, op, arrival),
            None => self.keep(arrival),
        }
    }

    pub fn probe(&mut self, tag: u64, mask: u64, claim: bool) -> Option<Probed> {
        let message = self.unexpected.find(tag, mask)?;
        if claim {
            self.unexpected.unlist(message);
        }
        let arrival = self.unexpected.get(message)?;
        Some(Probed { tag: arrival.tag, len: arrival.len, endpoint: arrival.from, message })
    }

    /// Drops a message that its sender has taken back, unless a receive or a probe has it already.
    pub fn withdraw(&mut self, ledger: &mut Ledger, from: EndpointId, op: u64) {
        if let Some(id) = self.unexpected.find_sent(from, op) {
            self.discard(ledger, id, Err(Status::Canceled));
        }
    }

    /// Receives a message that waits, unless it has been received or discarded before.
    pub fn receive(
        &mut self,
        ledger: &mut Ledger,
        id: MessageId,
        sink: Sink<'_>,
        cookie: u64,
    ) -> Result<notice::Posted, Status> {
        let arrival = self.unexpected.get(id).filter(|it| !it.is_awaited()).ok_or(Status::InvalidParam)?;
        if !arrival.is_all_here() {
            ledger.make_room(arrival.from)?;
        }
        if let Body::Returning { .. } = arrival.body {
            let op = ledger.insert(Op::new(cookie, sink.cursor), sink.region);
            self.await_return(ledger, id, op);
            return Ok(notice::Posted::Pending(op));
        }
        Ok(receive(ledger, self.unexpected.take(id).expect("a message that waits"), sink, cookie))
    }

    /// Drops a message unread. A sender that waits completes with `verdict`.
    pub fn discard(&mut self, ledger: &mut Ledger, id: MessageId, verdict: Result<(), Status>) {
        if self.unexpected.get(id).is_some_and(Arrival::is_awaited) {
            return;
        }
        let Some((_, arrival)) = self.unexpected.take(id) else { return };
        arrival.release_credit(ledger);
        if arrival.sender_op != 0 {
            ledger.reply(arrival.from, Header::done(arrival.sender_op, verdict));
        }
    }
}

impl Plain {
    #[inline(always)]
    fn of(sink: Sink<'_>, cookie: u64) -> Option<Self> {
        sink.cursor.rest().filter(|_| sink.region.is_none()).map(|room| Self { cookie, room })
    }

    #[inline(always)]
    #[expect(unsafe_code)]
    pub fn cursor(self) -> Cursor {
        // SAFETY: the room is that of a sink, and so is promised until the receive completes.
        unsafe { Cursor::over(self.room) }
    }
}

/// The operation of a receive that is no longer posted.
fn operation(ledger: &mut Ledger, receive: Receive) -> OpId {
    if let Some(plain) = receive.plain {
        ledger.ops.fill(receive.op.0, Op::new(plain.cookie, plain.cursor()));
    }
    receive.op
}

/// Receives `arrival` into `sink`: at once if its bytes are here and its sender waits for nothing.
fn receive(
    ledger: &mut Ledger,
    (order, arrival): (u64, Arrival),
    mut sink: Sink<'_>,
    cookie: u64,
) -> notice::Posted {
    if arrival.is_all_here() {
        let (Arrival { from, tag, len, .. }, data) = (&arrival, &mut sink.cursor);
        ledger.tees.widen(data, cookie, *len);
        let written = arrival.write(data).and(data.verdict());
        arrival.release_credit(ledger);
        let completion = Completion::received(cookie, OpId::NONE, *from, *tag, *len, written, data.len());
        return notice::Posted::Done(Completion { order, ..completion });
    }
    let op = ledger.insert(Op { order, ..Op::new(cookie, sink.cursor) }, sink.region);
    start(ledger, op, arrival);
    notice::Posted::Pending(op)
}

/// Gives the receive `id` its envelope. It keeps its hold.
pub(crate) fn assign(ledger: &mut Ledger, id: OpId, from: EndpointId, tag: u64, len: usize, sender_op: u64) {
    let op = &mut ledger.ops[id.0];
    (op.tag, op.len) = (tag, len);
    ledger.tees.widen(&mut op.data, op.cookie, len);
    if sender_op != 0 {
        op.then = Then::Acknowledge { to: sender_op };
    }
    ledger.bind(id, from);
}

fn start(ledger: &mut Ledger, id: OpId, arrival: Arrival) {
    assign(ledger, id, arrival.from, arrival.tag, arrival.len, arrival.sender_op);
    let result = match arrival.body {
        Body::Offered(exposed) => rndv::matched(ledger, id, arrival.sender_op, exposed),
        Body::Deferred => {
            ledger
                .endpoints
                .get_mut(arrival.from)
                .into_iter()
                .for_each(|endpoint| endpoint.credit.stalls = 0);
            rndv::matched(ledger, id, arrival.sender_op, Default::default())
        }
        _ => {
            arrival.release_credit(ledger);
            arrival.write(&mut ledger.ops[id.0].data)
        }
    };
    ledger.release(id, result);
}

impl Arrival {
    fn bytes(&self) -> Option<&[u8]> {
        match &self.body {
            Body::Inline(bytes) => Some(&bytes[..self.len]),
            Body::Buffered(bytes) | Body::Returned(bytes, _) => Some(bytes),
            Body::Offered(_) | Body::Deferred | Body::Returning { .. } => None,
        }
    }

    /// Writes the bytes that are here to `data`.
    fn write(&self, data: &mut Cursor) -> Result<(), Status> {
        let written = data.write(self.bytes().unwrap_or_default());
        if let Body::Returned(_, Err(status)) = self.body { Err(status) } else { written }
    }

    /// Whether its bytes are here and its sender waits for nothing, so that a receive needs no operation.
    fn is_all_here(&self) -> bool {
        self.bytes().is_some() && self.sender_op == 0
    }

    /// Whether a receive has it already, though it is still here.
    fn is_awaited(&self) -> bool {
        matches!(self.body, Body::Returning { waiter } if waiter != OpId::NONE)
    }

    /// Gives its sender back the credit that its payload holds.
    fn release_credit(&self, ledger: &mut Ledger) {
        if matches!(self.body, Body::Inline(_) | Body::Buffered(_)) {
            credit::released(ledger, self.from, self.len);
        }
    }
}
