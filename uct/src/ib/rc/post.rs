//! A user's posts on one endpoint.
//!
//! A post that answers `Done` is with the device, which needs no more help to deliver it. The first few posts
//! between two polls go out at once. Later ones are chained, and stay `InFlight` until their doorbell is rung.
#![allow(unsafe_code)]

use ucs::Status;
use ucs::mem::{Span, copy};
use ucs::slots::SlotId;

use super::RcIface;
use super::endpoint::{Endpoint, Link, Phase};
use super::packet::{Header, Kind, MAX_MESSAGE};
use super::requests::{Entry, Purpose};
use super::send_queue::SendQueue;
use super::sender::{Class, Sender};
use super::work_lists::Common;
use crate::ib::buffers::Buffer;
use crate::ib::framing::{self, PREFIX};
use crate::ib::verbs::{Sge, Work};
use crate::slot::check_commit;
use crate::{Atomic, Caps, Direction, Ep, Features, Local, Post, Remote, Run, Slot, Token};

/// The most work requests that wait for one doorbell.
const MAX_CHAIN: usize = 8;
/// The longest packet that is written on the stack, and needs no buffer.
const MAX_DIRECT: usize = 64;

/// A view of one endpoint.
pub(crate) struct RcEp<'a> {
    pub(super) iface: &'a mut RcIface,
    pub(super) id: SlotId,
}

/// An endpoint that has not been closed, and what it posts with.
struct Poster<'a> {
    ep: &'a mut Endpoint,
    common: &'a mut Common,
    caps: &'a Caps,
}

/// Room for one request.
struct Room<'a> {
    link: &'a mut Link,
    sender: &'a mut Sender,
}

impl Room<'_> {
    /// A send that pays one credit.
    #[inline]
    fn packet(&mut self) -> Work {
        Work::send(Header { kind: Kind::Messages, credits: self.link.credits.spend() }.to_word())
    }

    /// # Safety
    /// As for [`SendQueue::push`].
    #[inline]
    unsafe fn push(&mut self, work: Work, purpose: Purpose, token: Token, buffer: Option<Buffer>) {
        // SAFETY: the caller has made the request's memory the entry's buffer, or keeps it until `token` completes.
        unsafe { self.link.queue.push(work, Entry { purpose, token, buffer }, self.sender) };
    }
}

impl Poster<'_> {
    #[inline]
    fn queue(&mut self) -> Option<&mut SendQueue> {
        self.ep.link.as_mut().filter(|_| self.ep.phase == Phase::Open).map(|link| &mut link.queue)
    }

    /// Room for a request, with a credit if it is a `packet`. Without, `Writable` or `Ended` will follow.
    #[inline]
    fn room(&mut self, packet: bool) -> Option<Room<'_>> {
        self.room_to_post(packet, true)
    }

    /// The same, for a request that is `chained` or one that is posted by itself.
    #[inline]
    fn room_to_post(&mut self, packet: bool, chained: bool) -> Option<Room<'_>> {
        let Endpoint { phase, link, listing, blocked, .. } = &mut *self.ep;
        if let (Phase::Open, Some(link)) = (*phase, link)
            && (!packet || link.credits.can_send())
            && listing.find_room(&link.queue, Class::User, self.common)
        {
            if link.queue.reserve(chained, &mut self.common.sender) {
                return Some(Room { link, sender: &mut self.common.sender });
            }
            listing.schedule(&mut self.common.lists);
        }
        *blocked = true;
        None
    }

    /// The same, and a buffer.
    #[inline]
    fn room_and_buffer(&mut self, packet: bool) -> Option<(Room<'_>, Buffer)> {
        self.room(packet)?;
        let Some(buffer) = self.common.sender.pool.take() else {
            self.ep.blocked = true;
            self.ep.listing.starve(Class::User, &mut self.common.lists);
            return None;
        };
        Some((Room { link: self.ep.link.as_mut()?, sender: &mut self.common.sender }, buffer))
    }

    /// How many posts the endpoint has had in this round.
    #[inline]
    fn posts(&self) -> u32 {
        let (round, posts) = self.ep.burst;
        if round == self.common.lists.round { posts } else { 0 }
    }

    /// Counts a post, and says whether it is past those that go out at once.
    #[inline]
    fn count(&mut self) -> bool {
        let earlier = self.posts();
        self.ep.burst = (self.common.lists.round, earlier.saturating_add(1));
        earlier >= self.common.sender.sizes.burst
    }

    /// Whether a packet of `len` bytes goes out at once and alone, copied into its work request.
    #[inline]
    fn goes_directly(&mut self, len: usize) -> bool {
        self.posts() < self.common.sender.sizes.burst
            && self
                .queue()
                .is_some_and(|queue| queue.chained() == 0 && len <= queue.qp().max_inline.min(MAX_DIRECT))
    }

    /// The room that a slot has found.
    #[inline]
    fn reserved(&mut self) -> Room<'_> {
        let link = self.ep.link.as_mut().expect("an endpoint keeps its link while it has a slot");
        Room { link, sender: &mut self.common.sender }
    }

    /// Sends a packet that [goes directly](Self::goes_directly), and has room.
    #[inline]
    fn send_directly(&mut self, packet: &[u8], token: Token) -> Post {
        let mut room = self.reserved();
        let work = room.packet().with(Sge::new(Span::of(packet), 0));
        // SAFETY: the bytes are within the limit, and outlive the call.
        let posted = unsafe { room.link.queue.post_inline(work, room.sender) };
        self.count();
        let Err(cause) = posted else { return Post::Done };
        self.ep.refused(cause, self.common);
        self.common.sender.events.complete(token, Err(Status::Io));
        Post::InFlight
    }

    /// Counts a post, and says whether it should wait in the chain for others.
    #[inline]
    fn defers(&mut self, token: Token) -> bool {
        // Without a token, the owner has no reason to poll, and so might never ring the doorbell.
        let defers = self.count()
            && token != Token::NONE
            && self.queue().is_some_and(|queue| queue.chained() < MAX_CHAIN);
        if defers {
            self.ep.listing.schedule(&mut self.common.lists);
        }
        defers
    }

    /// Finishes a post whose bytes have been copied into the chain.
    #[inline]
    fn finish_copied(&mut self, token: Token) -> Post {
        if self.defers(token)
            && self.ep.link.as_mut().is_some_and(|link| link.queue.gather(token, &mut self.common.sender))
        {
            return Post::InFlight;
        } else if self.ep.ring(self.common) {
            return Post::Done;
        }
        self.common.sender.events.complete(token, Err(Status::Io));
        Post::InFlight
    }

    /// Finishes a post whose token completes with its request.
    #[inline]
    fn finish(&mut self, token: Token) -> Post {
        if !self.defers(token) {
            self.ep.ring(self.common);
        }
        Post::InFlight
    }

    /// Checks a put or get. Returns the key to use, or `None` to go through a buffer.
    fn check_transfer(&self, local: &Local<'_>) -> Result<Option<u32>, Status> {
        let limit = if local.key.is_some() { self.caps.max_rma } else { self.caps.max_unregistered };
        if !self.caps.features.contains(Features::RMA) {
            Err(Status::Unsupported)
        } else if local.span.len() > limit {
            Err(Status::InvalidParam)
        } else {
            Ok(local.key)
        }
    }
}

impl<'a> RcEp<'a> {
    #[inline]
    fn poster(&mut self) -> Result<Poster<'_>, Status> {
        RcEp { iface: &mut *self.iface, id: self.id }.into_poster()
    }

    #[inline]
    fn into_poster(self) -> Result<Poster<'a>, Status> {
        let RcIface { table, caps, .. } = self.iface;
        let ep = table.endpoints.get_mut(self.id).filter(|ep| !ep.closed).ok_or(Status::NotConnected)?;
        Ok(Poster { ep, common: &mut table.common, caps })
    }
}

/// Where a slot's message is written, behind its prefix.
enum Place {
    /// After the messages of the last request in the chain.
    Tail(Span),
    /// Here, since it [goes directly](Poster::goes_directly).
    Inline([u8; MAX_DIRECT]),
    /// In a buffer of the pool, which the slot owns.
    Buffer(Buffer),
}

pub(crate) struct RcSlot<'a> {
    poster: Poster<'a>,
    place: Place,
    len: usize,
    token: Token,
}

impl Place {
    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Inline(bytes) => bytes,
            // SAFETY: a tail belongs to a request that is only chained, and a buffer is fresh from the pool. So the
            // device has neither, and the slot keeps everything else from the interface.
            Self::Tail(span) | Self::Buffer(Buffer { span, .. }) => unsafe { span.as_mut_slice() },
        }
    }
}

impl Slot for RcSlot<'_> {
    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.place.bytes()[PREFIX..][..self.len]
    }

    fn commit(mut self, len: usize) -> Post {
        check_commit(len, self.len);
        let (len, mut room) = (framing::frame(self.place.bytes(), len), self.poster.reserved());
        match self.place {
            Place::Tail(_) => room.link.queue.extend(len),
            Place::Inline(ref bytes) => return self.poster.send_directly(&bytes[..len], self.token),
            Place::Buffer(buffer) => {
                // The buffer is the request's from here on.
                self.place = Place::Tail(Span::EMPTY);
                let work = room.packet().with(buffer.sge(len));
                // SAFETY: the request's memory is its entry's buffer.
                unsafe { room.push(work, Purpose::Messages, Token::NONE, Some(buffer)) };
                room.link.queue.leave_open(buffer, len);
            }
        }
        self.poster.finish_copied(self.token)
    }
}

impl Drop for RcSlot<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Place::Buffer(buffer) = self.place {
            self.poster.common.sender.pool.give(buffer);
        }
    }
}

impl<'a> Ep for RcEp<'a> {
    type Slot = RcSlot<'a>;

    #[inline]
    fn reserve(self, len: usize, token: Token) -> Result<Option<RcSlot<'a>>, Status> {
        let mut poster = self.into_poster()?;
        if len > MAX_MESSAGE {
            return Err(Status::InvalidParam);
        }
        let place = if let Some(queue) = poster.queue().filter(|queue| queue.tail().len() >= PREFIX + len) {
            Some(Place::Tail(queue.tail()))
        } else if poster.goes_directly(PREFIX + len) {
            poster.room_to_post(true, false).map(|_| Place::Inline([0; MAX_DIRECT]))
        } else {
            poster.room_and_buffer(true).map(|(_, buffer)| Place::Buffer(buffer))
        };
        Ok(place.map(|place| RcSlot { poster, place, len, token }))
    }

    fn is_connected(&mut self) -> bool {
        let Ok(Poster { ep, .. }) = self.poster() else { return false };
        ep.blocked |= ep.link.is_none();
        ep.link.is_some()
    }

    unsafe fn send_zcopy(&mut self, header: &[u8], payload: Local<'_>, token: Token) -> Result<Post, Status> {
        let mut poster = self.poster()?;
        let len = header.len().saturating_add(payload.span.len());
        if poster.caps.max_zcopy == 0 {
            return Err(Status::Unsupported);
        }
        let key = payload.key.or(payload.span.is_empty().then_some(0));
        let Some(key) = key.filter(|_| header.len() <= Caps::MAX_HEADER && len <= MAX_MESSAGE) else {
            return Err(Status::InvalidParam);
        };
        let Some((mut room, buffer)) = poster.room_and_buffer(true) else { return Ok(Post::Full) };
        // SAFETY: the buffer is fresh from the pool.
        let (prefix, rest) = unsafe { buffer.span.as_mut_slice() }.split_at_mut(PREFIX);
        prefix.copy_from_slice(&framing::prefix(len));
        rest[..header.len()].copy_from_slice(header);
        let work = room.packet().with(buffer.sge(PREFIX + header.len())).with(Sge::new(payload.span, key));
        // SAFETY: the header is in its buffer, and the caller keeps the payload until `token` completes.
        unsafe { room.push(work, Purpose::Messages, token, Some(buffer)) };
        Ok(poster.finish(token))
    }

    unsafe fn put(&mut self, source: Local<'_>, target: Remote, token: Token) -> Result<Post, Status> {
        let mut poster = self.poster()?;
        let (len, key) = (source.span.len(), poster.check_transfer(&source)?);
        if let Some(key) =
            key.filter(|_| source.is_on_device || len > poster.common.sender.sizes.inline as usize)
        {
            let Some(mut room) = poster.room(false) else { return Ok(Post::Full) };
            // SAFETY: the caller keeps the source until `token` completes.
            unsafe {
                room.push(
                    Work::write(target).with(Sge::new(source.span, key)).on_device(source.is_on_device),
                    Purpose::Transfer,
                    token,
                    None,
                )
            };
            return Ok(poster.finish(token));
        }
        let Some((mut room, buffer)) = poster.room_and_buffer(false) else { return Ok(Post::Full) };
        // SAFETY: the source is readable, and no longer than the buffer, which is then the request's memory.
        unsafe {
            copy(source.span.as_ptr(), buffer.span.as_ptr(), len);
            room.push(
                Work::write(target).with(buffer.sge(len)),
                Purpose::Transfer,
                Token::NONE,
                Some(buffer),
            );
        }
        Ok(poster.finish_copied(token))
    }

    unsafe fn put_gathered(
        &mut self,
        sources: &[Local<'_>],
        target: Remote,
        token: Token,
    ) -> Result<(Post, usize), Status> {
        let mut poster = self.poster()?;
        let len = sources.iter().fold(0, |len: usize, source| len.saturating_add(source.span.len()));
        if !poster.caps.features.contains(Features::RMA) {
            return Err(Status::Unsupported);
        } else if sources.is_empty() || len > poster.caps.max_rma || sources.iter().any(|it| it.key.is_none())
        {
            return Err(Status::InvalidParam);
        }
        let Some((mut room, buffer)) = poster.room_and_buffer(false) else { return Ok((Post::Full, 1)) };
        let taken = &sources[..sources.len().min(room.link.queue.qp().sizes.sges as usize)];
        let sges = taken.iter().filter_map(|source| Some(Sge::new(source.span, source.key?)));
        // SAFETY: the buffer is fresh from the pool, aligned, and kept for the request. The caller keeps the sources
        // until `token` completes.
        unsafe {
            let work = Work::write(target).with_list(sges, buffer.span);
            room.push(work, Purpose::Transfer, token, Some(buffer));
        }
        Ok((poster.finish(token), taken.len()))
    }

    unsafe fn get(&mut self, target: Local<'_>, source: Remote, token: Token) -> Result<Post, Status> {
        let mut poster = self.poster()?;
        if let Some(key) = poster.check_transfer(&target)? {
            let Some(mut room) = poster.room(false) else { return Ok(Post::Full) };
            // SAFETY: the caller keeps the target until `token` completes.
            unsafe {
                room.push(Work::read(source).with(Sge::new(target.span, key)), Purpose::Transfer, token, None)
            };
        } else {
            let Some((mut room, buffer)) = poster.room_and_buffer(false) else { return Ok(Post::Full) };
            let work = Work::read(source).with(buffer.sge(target.span.len()));
            // SAFETY: its memory is its buffer, and the caller keeps the target until `token` completes.
            unsafe { room.push(work, Purpose::CopyTo(target.span), token, Some(buffer)) };
        }
        Ok(poster.finish(token))
    }

    unsafe fn transfer_list(
        &mut self,
        direction: Direction,
        runs: &[Run],
        token: Token,
    ) -> Result<(Post, usize), Status> {
        let mut poster = self.poster()?;
        // The device works on some chains while the next are posted.
        let runs = &runs[..runs.len().min(poster.common.sender.sizes.send_queue.div_ceil(4) as usize)];
        if !poster.caps.features.contains(Features::RMA) {
            return Err(Status::Unsupported);
        } else if runs.is_empty() || runs.iter().any(|run| run.span.len() > poster.caps.max_rma) {
            return Err(Status::InvalidParam);
        }
        let mut count = 0;
        for &Run { span, key, is_on_device, remote } in runs {
            let Some(mut room) = poster.room(false) else { break };
            let work = if direction == Direction::Put { Work::write(remote) } else { Work::read(remote) };
            let work = work.with(Sge::new(span, key)).on_device(is_on_device);
            // SAFETY: the caller keeps the run until `token` completes, which is with a request that is no earlier.
            unsafe { room.push(work, Purpose::Transfer, Token::NONE, None) };
            count += 1;
        }
        if count == 0 {
            return Ok((Post::Full, 1));
        }
        poster.reserved().link.queue.complete_with_last(token);
        poster.ep.ring(poster.common);
        Ok((Post::InFlight, count))
    }

    fn atomic(&mut self, operation: Atomic, target: Remote, token: Token) -> Result<Post, Status> {
        let mut poster = self.poster()?;
        if !poster.caps.features.contains(Features::ATOMIC) {
            return Err(Status::Unsupported);
        } else if !target.address.is_multiple_of(size_of::<u64>() as u64) {
            return Err(Status::InvalidParam);
        }
        let Some((mut room, buffer)) = poster.room_and_buffer(false) else { return Ok(Post::Full) };
        let work = Work::atomic(operation, target).with(buffer.sge(size_of::<u64>()));
        // SAFETY: its memory is its buffer.
        unsafe { room.push(work, Purpose::Fetch, token, Some(buffer)) };
        Ok(poster.finish(token))
    }

    fn fence(&mut self) {
        if let Ok(mut poster) = self.poster() {
            poster.queue().into_iter().for_each(SendQueue::fence);
        }
    }

    fn flush(&mut self, token: Token) -> Result<Post, Status> {
        let mut poster = self.poster()?;
        let Poster { ep, common, .. } = &mut poster;
        // That can be so of an endpoint that the peer has closed, too.
        let flushed =
            ep.link.as_ref().map_or(matches!(ep.phase, Phase::Connecting(_)), |Link { queue, .. }| {
                queue.shared.is_delivered() && !queue.requests.is_awaited()
            });
        if flushed && common.sender.events.is_empty() {
            return Ok(Post::Done);
        } else if !common.sender.reserve_completion()
            || !flushed && ep.link.as_mut().is_some_and(|link| !link.queue.requests.reserve_flush())
        {
            ep.blocked = true;
            ep.listing.schedule(&mut common.lists);
            return Ok(Post::Full);
        } else if flushed {
            // Completions that have not been polled yet must come first.
            common.sender.events.complete(token, Ok(0));
            return Ok(Post::InFlight);
        }
        if !poster.queue().is_some_and(|queue| queue.can_signal_last()) {
            let Some(room) = poster.room(false) else { return Ok(Post::Full) };
            room.link.queue.push_probe(room.sender);
        }
        if let Some(Link { queue, .. }) = &mut poster.ep.link {
            queue.requests.add_flush(token, &mut poster.common.sender);
            if queue.chained() > 0 {
                queue.signal();
            }
        }
        poster.ep.ring(poster.common);
        Ok(Post::InFlight)
    }

    fn close(&mut self) {
        self.iface.close(self.id);
    }

    fn sever(&mut self) {
        if self.poster().is_ok_and(|poster| !poster.ep.sever(poster.common)) {
            self.close();
        }
    }
}
