//! Active messages: an id, a header and data, handed to the receiver with no receive posted.
//!
//! Short data comes with the message. Long data stays with the sender until the receiver asks for it.

use std::fmt;

use ucs::Status;

use crate::Protocol;
use crate::data::{Cursor, Source};
use crate::engine::endpoint::Endpoint;
use crate::engine::express::Short;
use crate::engine::inbound::{Landing, Payload, Violation};
use crate::engine::ledger::Ledger;
use crate::engine::notice::Notice;
use crate::engine::op::{Awaits, Op};
use crate::engine::port::{Lane, Port};
use crate::engine::work::{Queue, Work};
use crate::engine::{EndpointId, OpId};
use crate::proto::credit::Cost;
use crate::proto::{assembly, rndv};
use crate::tag::{Arrival, Body, Matcher, MessageId};
use crate::wire::Header;

/// What a transport's message has to hold besides the user's header: ours, and a key.
const ENVELOPE_ROOM: usize = 384;
/// Every transport carries a header this long.
const LEAST_MAX_HEADER: usize = uct::Caps::MIN_SEND - ENVELOPE_ROOM;
/// How many emptied messages are kept for reuse, and the most data that one keeps room for.
const SPARES: (usize, usize) = (64, 64 << 10);
/// The most room that is made for data on the sender's word alone.
const TRUSTED_LEN: usize = 1 << 20;

bitflags::bitflags! {
    /// How to send an active message.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct AmFlags: u8 {
        /// Offer the receiver an endpoint to reply on.
        const REPLY = 1;
        /// Send the data with the message, whatever its size.
        const EAGER = 1 << 1;
        /// Keep the data here until the receiver asks for it, whatever its size.
        const RENDEZVOUS = 1 << 2;
    }
}

/// Where an active message's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AmPayload<'a> {
    /// Here. It does not move while the message lives, and is aligned as `malloc` aligns.
    Arrived(&'a [u8]),
    /// With the sender, whose send completes once this has been given to
    /// [`receive_message`](crate::raw::Engine::receive_message) or [`discard`](crate::raw::Engine::discard).
    Offered(MessageId),
}

/// An active message that has arrived. [`recycle`](crate::raw::Engine::recycle) saves the next one's allocation.
pub struct ActiveMessage(Box<Contents>);

struct Contents {
    id: u16,
    from: EndpointId,
    reply: bool,
    header: Vec<u8>,
    data: Vec<u8>,
    len: usize,
    offer: Option<MessageId>,
}

impl ActiveMessage {
    /// The id that the sender gave it.
    #[inline]
    pub fn id(&self) -> u16 {
        self.0.id
    }

    /// Where it came from. Only with [`AmFlags::REPLY`] is the end of that endpoint announced.
    #[inline]
    pub fn endpoint(&self) -> EndpointId {
        self.0.from
    }

    /// Whether it was sent with [`AmFlags::REPLY`].
    #[inline]
    pub fn wants_reply(&self) -> bool {
        self.0.reply
    }

    /// The sender's header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.0.header
    }

    /// The length of its data.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no data.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its data.
    #[inline]
    pub fn payload(&self) -> AmPayload<'_> {
        self.0.offer.map_or(AmPayload::Arrived(&self.0.data), AmPayload::Offered)
    }

    /// Takes the data that has arrived. The buffer is a real allocation even if it is empty.
    pub fn take_data(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0.data)
    }

    /// Notes where its data can be received now.
    pub(crate) fn set_offer(&mut self, offer: MessageId) {
        self.0.offer = Some(offer);
    }

    #[cold]
    fn fresh() -> Self {
        let (from, header, data) = (EndpointId::NONE, Vec::new(), Vec::new());
        Self(Box::new(Contents { id: 0, from, reply: false, header, data, len: 0, offer: None }))
    }

    /// Adds to its data, and says whether there was memory for that.
    pub(crate) fn extend(&mut self, bytes: &[u8]) -> bool {
        self.0.data.try_reserve(bytes.len()).map(|()| self.0.data.extend_from_slice(bytes)).is_ok()
    }

    /// How many bytes came with it.
    pub(crate) fn arrived_len(&self) -> usize {
        self.0.header.len() + if self.0.offer.is_none() { self.0.len } else { 0 }
    }
}

impl fmt::Debug for ActiveMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveMessage")
            .field("id", &self.id())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

/// Makes the messages that arrive, from those that the user has given back.
#[derive(Default)]
pub(crate) struct Inbox {
    spares: Vec<ActiveMessage>,
}

impl Inbox {
    #[inline]
    pub fn recycle(&mut self, message: ActiveMessage) {
        if self.spares.len() < SPARES.0 && message.0.data.capacity() <= SPARES.1 {
            self.spares.push(message);
        }
    }

    /// Takes a transport's message, if it is a whole active message.
    #[inline(always)]
    pub fn arrive_whole(
        &mut self,
        endpoint: &mut Endpoint,
        from: EndpointId,
        bytes: &[u8],
    ) -> Option<ActiveMessage> {
        let (Header::AmFirst { id, reply, header_len, len }, payload) = Header::read(bytes)? else {
            return None;
        };
        let (user_header, data) =
            payload.split_at_checked(header_len as usize).filter(|(_, data)| data.len() as u64 == len)?;
        let mut message = self.blank(id, from, reply != 0, user_header, data.len());
        ucs::mem::refill(&mut message.0.data, data);
        endpoint.lent |= reply != 0;
        endpoint.counters.count_received(data.len());
        Some(message)
    }

    /// Takes an `AmFirst` or an `AmOffer`.
    #[inline]
    pub fn arrive(
        &mut self,
        ledger: &mut Ledger,
        matcher: &mut Matcher,
        (from, lane): (EndpointId, Lane),
        header: Header,
        payload: &[u8],
    ) -> Result<Landing, Violation> {
        let (Header::AmFirst { id, reply, header_len, len }
        | Header::AmOffer { id, reply, header_len, len, .. }) = header
        else {
            unreachable!("only active messages come here")
        };
        let (user_header, rest) = payload
            .split_at_checked(header_len as usize)
            .ok_or(Violation("a header longer than its message"))?;
        let (len, reply) = (len as usize, reply != 0);
        let mut message = self.blank(id, from, reply, user_header, len);
        ledger.endpoints[from].lent |= reply;
        if let Header::AmOffer { op, address, .. } = header {
            let body = Body::Offered(rndv::exposed(ledger, from, lane, address, rest)?);
            matcher.headroom.spend(&mut matcher.unexpected, user_header.len());
            message.0.offer =
                Some(matcher.unexpected.set_aside(Arrival { tag: 0, from, len, sender_op: op, body }, 0));
        } else {
            // Each piece makes sure of its own room.
            _ = message.0.data.try_reserve_exact(len.clamp(1, TRUSTED_LEN));
            assembly::begin_active(ledger, from, message, len)?;
            return assembly::piece(ledger, matcher, from, Payload { bytes: rest, rest: 0 });
        }
        ledger.notices.push_back(Notice::ActiveMessage(message));
        Ok(Landing::Nothing)
    }

    #[inline(always)]
    fn blank(
        &mut self,
        id: u16,
        from: EndpointId,
        reply: bool,
        user_header: &[u8],
        len: usize,
    ) -> ActiveMessage {
        let mut contents = self.spares.pop().unwrap_or_else(ActiveMessage::fresh).0;
        (contents.id, contents.from, contents.reply, contents.len, contents.offer) =
            (id, from, reply, len, None);
        contents.data.clear();
        contents.header.clear();
        if !user_header.is_empty() {
            ucs::mem::refill(&mut contents.header, user_header);
        }
        ActiveMessage(contents)
    }
}

/// The longest header that every one of `ports` can carry.
pub(crate) fn max_header(ports: &[Port]) -> usize {
    ports.iter().map(|port| port.traits.caps.max_send).min().unwrap_or(uct::Caps::MIN_SEND) - ENVELOPE_ROOM
}

/// What an active message has besides its data.
#[derive(Clone, Copy)]
pub(crate) struct Envelope<'a> {
    pub id: u16,
    pub header: &'a [u8],
    pub flags: AmFlags,
}

impl<'a> Envelope<'a> {
    /// The message as one that could go in one piece, unless its envelope rules that out.
    #[inline(always)]
    pub fn short(self, data: Cursor) -> Option<Short<'a>> {
        let short = Short {
            header: self.first(data.len()),
            prefix: self.header,
            data,
            cost: Cost::active(self.header.len() + data.len()),
            protocol: Some(Protocol::Short),
        };
        self.may_be_short().then_some(short)
    }

    #[inline(always)]
    fn may_be_short(self) -> bool {
        !self.flags.contains(AmFlags::RENDEZVOUS) && self.header.len() <= LEAST_MAX_HEADER
    }

    /// The header of the first piece of an eager message with `len` bytes of data.
    #[inline(always)]
    pub fn first(self, len: usize) -> Header {
        let reply = self.flags.contains(AmFlags::REPLY).into();
        Header::AmFirst { id: self.id, reply, header_len: self.header.len() as u32, len: len as u64 }
    }
}

/// Queues a send of any size.
pub(crate) fn queue(
    ledger: &mut Ledger,
    ports: &[Port],
    to: EndpointId,
    envelope: Envelope<'_>,
    source: Source<'_>,
    cookie: u64,
) -> Result<OpId, Status> {
    let Envelope { id, header, flags } = envelope;
    if header.len() > max_header(ports) || flags.contains(AmFlags::EAGER | AmFlags::RENDEZVOUS) {
        return Err(Status::InvalidParam);
    }
    let (len, op, prefix) = (source.cursor.len(), ledger.next_op(), header.into());
    let endpoint = ledger.endpoints.open(to)?;
    let eager = flags.contains(AmFlags::EAGER)
        || (!flags.contains(AmFlags::RENDEZVOUS) && len < endpoint.plan(ports).rendezvous_from);
    let (awaits, work) = if eager {
        endpoint.counters.count(Protocol::Eager, len);
        (Awaits::Nothing, Work::Eager { op, first: Some(envelope.first(len)), prefix })
    } else {
        let (reply, header_len) = (flags.contains(AmFlags::REPLY).into(), header.len() as u32);
        let header = Header::AmOffer { id, reply, header_len, len: len as u64, op: op.to_bits(), address: 0 };
        (Awaits::Answer, Work::Offer { op, header, prefix })
    };
    ledger.insert(Op { awaits, unsent: true, ..Op::new(cookie, source.cursor) }, source.region);
    ledger.start(op, to, Queue::Ordered, work);
    Ok(op)
}
