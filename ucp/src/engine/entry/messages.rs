//! Posting tagged messages, active messages and streams.

use ucs::Status;
use uct::Post;

use crate::am::{self, ActiveMessage, AmFlags, Envelope};
use crate::data::{Sink, Source};
use crate::engine::driver::Driver;
use crate::engine::express::Short;
use crate::engine::notice::{Completion, Posted};
use crate::engine::{EndpointId, Engine, OpId};
use crate::proto::{credit, eager};
use crate::rma::order;
use crate::stream;
use crate::tag::{self, MessageId, Probed};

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
        self.send_tagged(to, tag, source, cookie)
    }

    #[inline(never)]
    fn send_tagged(
        &mut self,
        to: EndpointId,
        tag: u64,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        let short = Short::tagged(tag, source.cursor);
        match eager::send_unqueued(&mut self.driver.ledger, &mut self.driver.ports, to, short, cookie) {
            Some(posted) => Ok(posted),
            None => self.queue_tagged(to, (tag, false), source, cookie),
        }
    }

    /// Sends a short contiguous message whole, if that can be done now, and says whether it was. No notice follows.
    pub fn try_tag_send(&mut self, to: EndpointId, tag: u64, source: Source<'_>) -> Result<bool, Status> {
        self.try_send(to, Short::tagged(tag, source.cursor))
    }

    /// As [`try_tag_send`](Self::try_tag_send), for an active message.
    pub fn try_am_send(
        &mut self,
        to: EndpointId,
        id: u16,
        header: &[u8],
        source: Source<'_>,
        flags: AmFlags,
    ) -> Result<bool, Status> {
        Envelope { id, header, flags }
            .short(source.cursor)
            .map_or(Ok(false), |short| self.try_send(to, short))
    }

    /// Gets an endpoint ready for a message that is about to be queued.
    #[inline]
    fn admit_message(&mut self, to: EndpointId) -> Result<(), Status> {
        self.driver.ledger.make_room(to)?;
        order::admit_message(&mut self.driver.ledger, to);
        Ok(())
    }

    fn try_send(&mut self, to: EndpointId, short: Short<'_>) -> Result<bool, Status> {
        order::admit_message(&mut self.driver.ledger, to);
        credit::refill(&mut self.driver.ledger, to, short.cost.envelopes);
        self.driver.settle();
        let Driver { ledger, ports, .. } = &mut self.driver;
        Ok(match eager::send_unheard(ledger, ports, to, short)? {
            Some((lane, Post::InFlight)) => {
                self.driver.poll_again(lane.port.into());
                true
            }
            taken => taken.is_some(),
        })
    }

    /// Sends a tagged message. It is complete only once a receive has matched it.
    pub fn tag_send_sync(
        &mut self,
        to: EndpointId,
        tag: u64,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        self.queue_tagged(to, (tag, true), source, cookie)
    }

    #[inline(never)]
    fn queue_tagged(
        &mut self,
        to: EndpointId,
        how: (u64, bool),
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        self.admit_message(to)?;
        let op = tag::send::queue(&mut self.driver.ledger, &self.driver.ports, to, how, source, cookie)?;
        Ok(self.finish(Posted::Pending(op)))
    }

    /// Receives the first message, from any endpoint, whose tag equals `tag` in the bits of `mask`.
    /// A message that is too long fills `sink` and completes with `Truncated`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn tag_receive(&mut self, tag: u64, mask: u64, sink: Sink<'_>, cookie: u64) -> Posted {
        let Driver { ledger, matcher, .. } = &mut self.driver;
        let refused = |status| {
            Posted::Done(Completion {
                result: Err(status),
                ..Completion::immediate(cookie, EndpointId::NONE, 0)
            })
        };
        if !matcher.unexpected.is_empty()
            && let Some(message) = matcher.unexpected.find(tag, mask)
        {
            return self.try_receive_message(message, sink, cookie).unwrap_or_else(refused);
        }
        let has_room = matcher.posted.try_reserve().then_some(()).ok_or(Status::NoMemory);
        match has_room.and_then(|()| ledger.make_room(EndpointId::NONE)) {
            Ok(()) => Posted::Pending(matcher.post(ledger, tag, mask, sink, cookie)),
            Err(status) => refused(status),
        }
    }

    /// As [`tag_receive`](Self::tag_receive), if that only has to note the receive. Otherwise it does nothing.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn tag_receive_ahead(&mut self, tag: u64, mask: u64, sink: Sink<'_>, cookie: u64) -> Option<OpId> {
        let Driver { ledger, matcher, .. } = &mut self.driver;
        matcher.post_ahead(ledger, tag, mask, sink, cookie)
    }

    /// The message that [`tag_receive`](Self::tag_receive) would get now. With `claim`, no other receive or probe
    /// finds it, and it has to be given to [`receive_message`](Self::receive_message) or [`discard`](Self::discard).
    pub fn tag_probe(&mut self, tag: u64, mask: u64, claim: bool) -> Option<Probed> {
        let probed = self.driver.matcher.probe(tag, mask, claim);
        self.driver.ledger.stalls.has_missed |= probed.is_none();
        probed
    }

    /// Receives a message that a probe has claimed, or the data that an active message offers.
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
    #[inline(never)]
    fn try_receive_message(
        &mut self,
        message: MessageId,
        sink: Sink<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        let Driver { ledger, matcher, .. } = &mut self.driver;
        let posted = matcher.receive(ledger, message, sink, cookie)?;
        Ok(self.finish(posted))
    }

    /// Drops such a message unread. Its sender, if it waits, completes with `verdict`.
    pub fn discard(&mut self, message: MessageId, verdict: Result<(), Status>) {
        self.driver.matcher.discard(&mut self.driver.ledger, message, verdict);
        self.driver.settle();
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
        self.send_active(to, Envelope { id, header, flags }, source, cookie)
    }

    #[inline(never)]
    fn send_active(
        &mut self,
        to: EndpointId,
        envelope: Envelope<'_>,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        if let Some(short) = envelope.short(source.cursor)
            && let Some(posted) =
                eager::send_unqueued(&mut self.driver.ledger, &mut self.driver.ports, to, short, cookie)
        {
            return Ok(posted);
        }
        self.admit_message(to)?;
        let op = am::queue(&mut self.driver.ledger, &self.driver.ports, to, envelope, source, cookie)?;
        Ok(self.finish(Posted::Pending(op)))
    }

    /// The longest header of an active message.
    pub fn max_am_header(&self) -> usize {
        am::max_header(&self.driver.ports)
    }

    /// Counts an active message that has to wait for the user against its sender's budget, until it is
    /// [let go](Self::let_go).
    pub(crate) fn hold(&mut self, message: &ActiveMessage) {
        let Driver { ledger, matcher, .. } = &mut self.driver;
        credit::hold(ledger, matcher, message.endpoint(), message.arrived_len());
        self.driver.note_chores();
    }

    /// Stops counting such a message.
    pub(crate) fn let_go(&mut self, message: &ActiveMessage) {
        let Driver { ledger, matcher, .. } = &mut self.driver;
        credit::unhold(ledger, matcher, message.endpoint(), message.arrived_len());
        self.driver.note_chores();
    }

    /// Notes that the user has looked for an active message in vain, and so may be waiting for one that is stalled.
    pub(crate) fn note_miss(&mut self) {
        self.driver.ledger.stalls.has_missed = true;
    }

    /// Takes back an active message that has been dealt with, to reuse its memory.
    #[inline]
    pub fn recycle(&mut self, message: ActiveMessage) {
        self.driver.inbox.recycle(message);
    }

    /// Appends to the endpoint's stream.
    pub fn stream_send(&mut self, to: EndpointId, source: Source<'_>, cookie: u64) -> Result<Posted, Status> {
        self.admit_message(to)?;
        let op = stream::queue_send(&mut self.driver.ledger, to, source, cookie)?;
        Ok(self.finish(Posted::Pending(op)))
    }

    /// Ends the endpoint's outgoing stream after the sends so far. Later ones fail with `NotConnected`, while the
    /// incoming stream and all other operations go on.
    pub fn stream_shutdown(&mut self, to: EndpointId, cookie: u64) -> Result<Posted, Status> {
        self.admit_message(to)?;
        let op = stream::queue_shutdown(&mut self.driver.ledger, to, cookie)?;
        Ok(self.finish(Posted::Pending(op)))
    }

    /// Whether the peer has shut its stream or closed the endpoint, with no byte lost. A receive that fails with
    /// `ConnectionReset` has then met the end of the stream.
    pub fn stream_is_finished(&self, from: EndpointId) -> bool {
        self.driver.ledger.endpoints.get(from).is_some_and(stream::is_finished)
    }

    /// Receives from the endpoint's stream until `sink` is full, or holds a whole number of `unit` bytes and no more
    /// have arrived. So a `unit` of 1 takes what there is, and `usize::MAX` waits for all. What arrived before the
    /// endpoint failed, or the peer closed it, can still be received; after that the result is the failure, or
    /// `ConnectionReset`.
    pub fn stream_receive(
        &mut self,
        from: EndpointId,
        sink: Sink<'_>,
        unit: usize,
        cookie: u64,
    ) -> Result<Posted, Status> {
        self.driver.ledger.make_room(from)?;
        let op = stream::receive(&mut self.driver.ledger, from, sink, unit, cookie)?;
        Ok(self.finish(Posted::Pending(op)))
    }

    /// All bytes of the endpoint's stream that have arrived and not been received, which may be none.
    pub fn stream_take(&mut self, from: EndpointId) -> Result<Vec<u8>, Status> {
        let bytes = stream::take(&mut self.driver.ledger, from);
        self.driver.settle();
        bytes
    }

    /// One of the user's endpoints whose stream has such bytes, the longest waiting first. It is named again only
    /// once more have arrived, or a receive has taken some and left some.
    pub fn next_readable_stream(&mut self) -> Option<EndpointId> {
        stream::next_readable(&mut self.driver.ledger)
    }
}
