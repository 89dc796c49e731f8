//! Posting tagged messages, active messages and streams.

use ucs::Status;
use uct::{Iface as _, Messages, Peek};

use super::Engine;
use crate::core::{
    ActiveMessage, AmFlags, Completion, EndpointId, Iface, MessageId, Operation, Posted, RequestId, SendMode,
    Short,
};
use crate::dt::{Cursor, Sink, Source};
use crate::matching::{Arrival, Body, Matcher, Plain};
use crate::proto::eager::{AmFirst, Tag};
use crate::proto::flow::{credit, stall};
use crate::proto::{stream, tag};

/// After so many stream receives that needed no progress, the next waits for one that polls every interface and listener.
const UNPOLLED_RUN: u8 = 64;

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
    /// For [`Engine::receive_message`], if the probe claimed it.
    pub message: MessageId,
}

/// Messages.
impl Engine {
    /// Sends a tagged message. It is complete once `source` may be reused.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn tag_send(
        &mut self,
        to: EndpointId,
        tag: u64,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        if self.tag_send_at_once(to, tag, source) {
            return Ok(Posted::Done(Completion::immediate(cookie, to, source.cursor.len())));
        }
        self.send_tagged(to, (tag, SendMode::Standard), source, cookie)
    }

    /// The same, but below `UCX_RNDV_SEND_NBR_THRESH` it does not wait for its receive, even if that would be faster.
    pub fn tag_send_buffered(
        &mut self,
        to: EndpointId,
        tag: u64,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        self.send_tagged(to, (tag, SendMode::Buffered), source, cookie)
    }

    /// Stands for [`tag_send`](Self::tag_send) if that is over at once and with success. Otherwise it does nothing, and
    /// says so.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn tag_send_at_once(&mut self, to: EndpointId, tag: u64, source: Source<'_>) -> bool {
        Tag::short(tag, source.cursor).send_at_once(&mut self.core, &mut self.ifaces, to)
    }

    #[inline(never)]
    fn send_tagged(
        &mut self,
        to: EndpointId,
        (tag, mode): (u64, SendMode),
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        match Tag::short(tag, source.cursor).post(&mut self.core, &mut self.ifaces, to, cookie) {
            Some(posted) => Ok(posted),
            None => self.post(to, Operation::Tag(mode), (tag, source.cursor, source.region), cookie),
        }
    }

    /// Sends a tagged message. It is complete only once a receive has matched it.
    pub fn tag_send_sync(
        &mut self,
        to: EndpointId,
        tag: u64,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        self.post(to, Operation::Tag(SendMode::Synchronous), (tag, source.cursor, source.region), cookie)
    }

    /// Receives the first message, from any endpoint, whose tag equals `tag` in the bits of `mask`.
    /// A message that is too long fills `sink` and completes with `Truncated`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn tag_receive(&mut self, tag: u64, mask: u64, sink: Sink<'_>, cookie: u64) -> Posted {
        let Self { core, matcher, .. } = self;
        if !matcher.unexpected.is_empty()
            && let Some(message) = matcher.unexpected.find(tag, mask)
        {
            return self.receive_found(message, sink, cookie);
        }
        let has_room = matcher.posted.try_reserve().then_some(()).ok_or(Status::NoMemory);
        match has_room.and_then(|()| core.make_room(EndpointId::NONE)) {
            Ok(()) => Posted::Pending(tag::post(core, matcher, (tag, mask), sink, cookie)),
            Err(status) => refused(cookie, status),
        }
    }

    #[inline(never)]
    fn receive_found(&mut self, message: MessageId, sink: Sink<'_>, cookie: u64) -> Posted {
        self.try_receive_message(message, sink, cookie).unwrap_or_else(|status| refused(cookie, status))
    }

    /// As [`tag_receive`](Self::tag_receive), if that only has to note the receive. Otherwise it does nothing.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn tag_receive_ahead(
        &mut self,
        tag: u64,
        mask: u64,
        sink: Sink<'_>,
        cookie: u64,
    ) -> Option<RequestId> {
        let plain = Plain::of(sink, cookie).filter(|_| self.matcher.unexpected.is_empty())?;
        self.matcher.posted.push_with(tag, mask, plain, || self.core.requests.reserve_vacant())
    }

    /// As [`tag_receive`](Self::tag_receive), if that only has to copy a message which fits. It gives the message's tag and
    /// length, and otherwise does nothing.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn tag_receive_at_once(&mut self, tag: u64, mask: u64, sink: Sink<'_>) -> Option<(u64, usize)> {
        let message = self.matcher.unexpected.find(tag, mask).filter(|&it| !self.is_out_of_turn(it))?;
        let Matcher { unexpected, payloads, .. } = &mut self.matcher;
        let Some(&Arrival {
            tag,
            from,
            len,
            sender: RequestId::NONE,
            body: Body::Inline(_) | Body::Buffered(_),
        }) = unexpected.get(message)
        else {
            return None;
        };
        let mut room = sink.cursor.room().map(|room| room.cursor()).filter(|room| len <= room.len())?;
        self.core.endpoints.get_mut(from)?.credit.release_quietly(len).then_some(())?;
        unexpected.get(message)?.read(|bytes| room.write(bytes)).expect("contiguous data takes any bytes");
        unexpected.discard(message, payloads).map(|_| (tag, len))
    }

    /// The message that [`tag_receive`](Self::tag_receive) would get now. With `claim`, no other receive or probe
    /// finds it, and it has to be given to [`receive_message`](Self::receive_message) or [`discard`](Self::discard).
    pub fn tag_probe(&mut self, tag: u64, mask: u64, claim: bool) -> Option<Probed> {
        let Some(message) = self.matcher.unexpected.find(tag, mask) else {
            self.note_miss();
            return None;
        };
        if self.is_out_of_turn(message) {
            return None;
        } else if claim {
            self.matcher.unexpected.unlist(message);
        }
        self.matcher.unexpected.get(message).map(|it| Probed {
            tag: it.tag,
            len: it.len,
            endpoint: it.from,
            message,
        })
    }

    /// Receives a message that a probe has claimed, or the data that an active message has left with its sender.
    ///
    /// # Errors
    /// `InvalidParam` if it has been received or discarded before. After `NoMemory` it is gone, and its sender fails too.
    pub fn receive_message(
        &mut self,
        message: MessageId,
        sink: Sink<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        self.try_receive_message(message, sink, cookie).inspect_err(|&status| {
            if status == Status::NoMemory {
                self.discard(message, Err(status));
            }
        })
    }

    /// The same, but a failure leaves the message where it is.
    #[inline(always)]
    fn try_receive_message(
        &mut self,
        message: MessageId,
        sink: Sink<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        let has_to_wait = self.is_out_of_turn(message);
        if !has_to_wait
            && let Some(done) = tag::receive_whole(&mut self.core, &mut self.matcher, message, sink, cookie)
        {
            self.settle();
            return Ok(Posted::Done(done));
        }
        let id = tag::receive(&mut self.core, &mut self.matcher, message, sink, cookie)?;
        if has_to_wait {
            // Its notice stays behind the others.
            self.settle();
            self.note_other_work();
            return Ok(Posted::Pending(id));
        }
        Ok(self.finish(Posted::Pending(id)))
    }

    /// Drops such a message unread. Its sender, if it waits, completes with `verdict`.
    pub fn discard(&mut self, message: MessageId, verdict: Result<(), Status>) {
        tag::discard(&mut self.core, &mut self.matcher, message, verdict);
        self.settle();
    }

    /// Sends an active message. `header` is copied, and is at most [`max_am_header`](Self::max_am_header) long.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn am_send(
        &mut self,
        to: EndpointId,
        id: u16,
        header: &[u8],
        source: Source<'_>,
        flags: AmFlags,
        cookie: u64,
    ) -> Result<Posted, Status> {
        if self.am_send_at_once(to, id, header, source, flags) {
            return Ok(Posted::Done(Completion::immediate(cookie, to, source.cursor.len())));
        }
        self.send_active(to, (id, header, flags), source, cookie)
    }

    /// As [`tag_send_at_once`](Self::tag_send_at_once), for [`am_send`](Self::am_send).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn am_send_at_once(
        &mut self,
        to: EndpointId,
        id: u16,
        header: &[u8],
        source: Source<'_>,
        flags: AmFlags,
    ) -> bool {
        let Some(short) = AmFirst::short(id, flags, header, source.cursor) else { return false };
        // Compiled twice, since with no header every offset is a constant.
        match header {
            [] => Short { prefix: &[], ..short }.send_at_once(&mut self.core, &mut self.ifaces, to),
            _ => short.send_at_once(&mut self.core, &mut self.ifaces, to),
        }
    }

    #[inline(never)]
    fn send_active(
        &mut self,
        to: EndpointId,
        (id, header, flags): (u16, &[u8], AmFlags),
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        let short = AmFirst::short(id, flags, header, source.cursor);
        if let Some(posted) = short.and_then(|short| short.post(&mut self.core, &mut self.ifaces, to, cookie))
        {
            return Ok(posted);
        } else if header.len() > self.max_am_header() || flags.contains(AmFlags::EAGER | AmFlags::RENDEZVOUS)
        {
            return Err(Status::InvalidParam);
        }
        self.post(
            to,
            Operation::Active { id, flags, header: header.into() },
            (0, source.cursor, source.region),
            cookie,
        )
    }

    /// The longest header of an active message.
    pub fn max_am_header(&self) -> usize {
        self.ifaces.infos.iter().map(|info| info.caps.max_send).min().unwrap_or(uct::Caps::MIN_SEND)
            - AmFirst::ROOM
    }

    /// Counts an active message that has to wait for the user against its sender's budget, until it is
    /// [let go](Self::let_go).
    pub(crate) fn hold(&mut self, message: &ActiveMessage) {
        credit::hold(&mut self.core, &mut self.matcher, message.endpoint(), message.arrived_len());
        self.note_other_work();
    }

    /// Stops counting such a message.
    pub(crate) fn let_go(&mut self, message: &ActiveMessage) {
        credit::unhold(&mut self.core, &mut self.matcher, message.endpoint(), message.arrived_len());
        self.note_other_work();
    }

    /// Notes that the user has looked for an active message in vain, and so may be waiting for one that is stalled.
    pub(crate) fn note_miss(&mut self) {
        stall::note_miss(&mut self.core);
    }

    /// Takes back an active message that has been dealt with, to reuse its memory.
    #[inline]
    pub fn recycle(&mut self, message: ActiveMessage) {
        self.matcher.spares.recycle(message);
    }

    /// Appends to the endpoint's stream.
    pub fn stream_send(&mut self, to: EndpointId, source: Source<'_>, cookie: u64) -> Result<Posted, Status> {
        if self.stream_send_at_once(to, source) {
            return Ok(Posted::Done(Completion::immediate(cookie, to, source.cursor.len())));
        }
        let (endpoint, len) = (self.core.endpoints.open(to)?, source.cursor.len());
        stream::check_open(endpoint)?;
        if len > 0
            && stream::takes(endpoint, len)
            && let Some(posted) =
                stream::short(source.cursor).post(&mut self.core, &mut self.ifaces, to, cookie)
        {
            stream::note_sent(&mut self.core.endpoints[to], len);
            return Ok(posted);
        }
        self.post(to, Operation::Stream, (0, source.cursor, source.region), cookie)
    }

    /// As [`tag_send_at_once`](Self::tag_send_at_once), for [`stream_send`](Self::stream_send).
    #[inline]
    pub fn stream_send_at_once(&mut self, to: EndpointId, source: Source<'_>) -> bool {
        let (Ok(endpoint), len @ 1..) = (self.core.endpoints.open(to), source.cursor.len()) else {
            return false;
        };
        let is_sent = stream::takes(endpoint, len)
            && stream::short(source.cursor).send_at_once(&mut self.core, &mut self.ifaces, to);
        if is_sent {
            stream::note_sent(&mut self.core.endpoints[to], len);
        }
        is_sent
    }

    /// Ends the endpoint's outgoing stream after the sends so far. Later ones fail with `NotConnected`, while the
    /// incoming stream and all other operations go on.
    pub fn stream_shutdown(&mut self, to: EndpointId, cookie: u64) -> Result<Posted, Status> {
        self.core.make_room(to)?;
        stream::shut(self.core.endpoints.open(to)?)?;
        self.post(to, Operation::StreamEnd, (0, Cursor::EMPTY, None), cookie)
    }

    /// Whether the peer has shut its stream or closed the endpoint, with no byte lost. A receive that fails with
    /// `ConnectionReset` has then met the end of the stream.
    pub fn stream_is_finished(&self, from: EndpointId) -> bool {
        self.core.endpoints.get(from).is_some_and(stream::is_finished)
    }

    /// Receives from the endpoint's stream until `sink` is full, or holds a whole number of `unit` bytes and no more
    /// have arrived. So a `unit` of 1 takes what there is, and `usize::MAX` waits for all. What arrived before the
    /// endpoint failed, or the peer closed it, can still be received; after that the result is the failure, or
    /// `ConnectionReset`.
    #[inline]
    pub fn stream_receive(
        &mut self,
        from: EndpointId,
        sink: Sink<'_>,
        unit: usize,
        cookie: u64,
    ) -> Result<Posted, Status> {
        // Receives end in the order of their bytes, and the user may have yet to hear of an earlier one.
        let is_in_turn = !self.core.has_notices();
        if is_in_turn && let Some((order, len)) = self.stream_receive_at_once(from, sink, unit) {
            self.settle();
            return Ok(Posted::Done(Completion { order, ..Completion::immediate(cookie, from, len) }));
        }
        self.core.make_room(from)?;
        let id = stream::receive(&mut self.core, from, sink, unit, cookie)?;
        self.connect_if_unused(from);
        if !is_in_turn {
            self.settle();
            self.note_other_work();
            return Ok(Posted::Pending(id));
        }
        Ok(self.finish(Posted::Pending(id)))
    }

    /// Makes that receive with no request, if its bytes wait in the backlog or with the first interface.
    #[inline]
    fn stream_receive_at_once(
        &mut self,
        from: EndpointId,
        sink: Sink<'_>,
        unit: usize,
    ) -> Option<(u64, usize)> {
        stream::receive_at_once(&mut self.core, from, sink, unit).or_else(|| {
            let Iface { transport, owners } =
                self.ifaces.open.first_mut().filter(|_| !self.has_other_work)?;
            let Peek::Messages(messages) = transport.peek() else { return None };
            owners.get(messages.ep()).filter(|&(sender, _)| sender == from)?;
            let received = stream::receive_unpolled(&mut self.core, (from, messages), sink, unit)?;
            self.unpolled_receives = self.unpolled_receives.wrapping_add(1);
            if self.unpolled_receives.is_multiple_of(UNPOLLED_RUN) {
                self.untold_events += 1;
                self.note_other_work();
            }
            Some(received)
        })
    }

    /// All bytes of the endpoint's stream that have arrived and not been received, which may be none.
    pub fn stream_take(&mut self, from: EndpointId) -> Result<Vec<u8>, Status> {
        let bytes = stream::take(&mut self.core, from);
        self.settle();
        bytes
    }

    /// One of the user's endpoints whose stream has such bytes, the longest waiting first. It is named again only
    /// once more have arrived, or a receive has taken some and left some.
    pub fn next_readable_stream(&mut self) -> Option<EndpointId> {
        stream::next_readable(&mut self.core)
    }
}

fn refused(cookie: u64, status: Status) -> Posted {
    Posted::Done(Completion { result: Err(status), ..Completion::immediate(cookie, EndpointId::NONE, 0) })
}
