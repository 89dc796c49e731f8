//! All the connections of one interface: who a datagram is for, whose turn it is to send, and whose time is up.
//!
//! After anything has touched a connection, it is queued if it has output and its alarm is no later than its
//! deadline. So the work of a call does not grow with the number of idle connections.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use ucs::mem::Span;
use ucs::slots::{SlotId, Slots};
use ucs::time::Timers;
use ucs::{Error, Result, Status};
use zerocopy::IntoBytes;

use super::connection::{Connection, Peer};
use super::epoch::Epochs;
use super::notices::{Notice, Notices, Payload, Received};
use super::phase::Phase;
use super::segment::{Head, MAX_PACKED, Segment, Source};
use super::window::Window;
use super::{Context, Counts, Time, Timing};
use crate::common::reserve;
use crate::ib::framing::{self, PREFIX};
use crate::ib::resolver::Route;
use crate::ib::ud::device::{Buffer, Device, Purpose, Ticket};
use crate::ib::ud::wire::{self, Address, HEADER_LEN, Header, Hello, Kind, Name, Origin, Packet, Sender};
use crate::{EpId, Post, Token};

const NO_HEAD: Head = [0; size_of::<Head>()];
/// A connection with fewer packets than this unacknowledged takes a message even when the pool is empty, so that
/// peers that hold all its buffers cannot stop the others.
const RESERVED_PACKETS: u64 = 4;

/// Where a copied message is written.
enum Place {
    /// Behind a prefix, in the connection's last packet.
    Joined(Span),
    Head(Head),
    Pool(Buffer),
    Heap(Vec<u8>),
}

/// Room for a copied message. Give it to [`Engine::commit`] or [`Engine::unreserve`] before any other call.
pub(in crate::ib::ud) struct Room {
    id: SlotId,
    len: usize,
    place: Place,
}

impl Room {
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        let bytes = match &mut self.place {
            // SAFETY: the device is not given a packet that is still open, and only this room leads past its messages.
            Place::Joined(span) => unsafe { &mut span.as_mut_slice()[PREFIX..] },
            Place::Head(head) => head,
            // SAFETY: the buffer is this room's until it is given back.
            Place::Pool(buffer) => unsafe { buffer.span.as_mut_slice() },
            Place::Heap(bytes) => bytes,
        };
        &mut bytes[..self.len]
    }
}

pub(in crate::ib::ud) struct Engine<D: Device> {
    cx: Context<D>,
    address: Address,
    epochs: Epochs,
    connections: Slots<Connection<D::Route>>,
    /// The accepted connections, by their sender's address, queue pair and name.
    accepted: HashTable<SlotId>,
    hasher: DefaultHashBuilder,
    /// Those with something to send. It has room for all.
    queued: VecDeque<SlotId>,
    /// One for each connection, at its `alarm`, so that setting an alarm never allocates. `Time::MAX` is never.
    timers: Timers<SlotId, Time>,
    /// False once the interface is closing or has failed.
    listening: bool,
}

impl<D: Device> Engine<D> {
    /// `key` is random, and goes to no peer.
    pub fn new(device: D, address: Address, timing: Timing, key: u128) -> Self {
        let cx = Context {
            device,
            notices: Notices::new(),
            counts: Counts::default(),
            timing,
            origin: address.origin,
            now: 0,
            may_hold: false,
        };
        let (connections, accepted, hasher, queued, timers) = Default::default();
        Self {
            cx,
            address,
            epochs: Epochs::new(key),
            connections,
            accepted,
            hasher,
            queued,
            timers,
            listening: true,
        }
    }

    #[inline]
    pub fn device(&mut self) -> &mut D {
        &mut self.cx.device
    }

    pub fn counts(&self) -> Counts {
        self.cx.counts
    }

    pub fn peer(&self, id: SlotId) -> Option<Origin> {
        self.connections.get(id).map(|connection| connection.peer.origin)
    }

    /// Sets the time that later calls go by.
    #[inline]
    pub fn set_time(&mut self, now: Time) {
        self.cx.now = now;
    }

    /// `greeting` is no longer than [`MAX_GREETING`](crate::MAX_GREETING).
    pub fn connect(&mut self, to: Address, greeting: &[u8]) -> Result<SlotId> {
        let (route, mtu) = self.cx.device.route(&to.origin, Purpose::Connect)?;
        let hello = wire::hello(&self.address, &to, greeting, mtu);
        let room = (mtu - HEADER_LEN) as u16;
        let peer = Peer { origin: to.origin, host: to.host, route, name: Name::default(), room };
        self.add(peer, Phase::Connecting(hello.into()))
    }

    fn add(&mut self, peer: Peer<D::Route>, phase: Phase) -> Result<SlotId> {
        let id = self.connections.next_id();
        if !(self.connections.try_reserve(1)
            && self
                .accepted
                .try_reserve(1, |&id| self.hasher.hash_one(self.connections[id].peer.key()))
                .is_ok()
            && reserve(&mut self.queued, self.connections.len() + 1)
            && self.timers.try_reserve(1))
        {
            return Err(Status::NoMemory.into());
        }
        let timer = self.timers.set(Time::MAX, id);
        self.connections.insert(Connection::new(id, timer, self.epochs.issue(), peer, phase, self.cx.now));
        self.review(id);
        Ok(id)
    }

    fn remove(&mut self, id: SlotId) {
        let Some(Connection { peer, timer, .. }) = self.connections.remove(id) else { return };
        self.timers.cancel(timer);
        _ = self
            .accepted
            .find_entry(self.hasher.hash_one(peer.key()), |&it| it == id)
            .map(|entry| entry.remove());
    }

    /// Runs `act` for each connection, which it may remove.
    fn for_each(&mut self, mut act: impl FnMut(&mut Self, SlotId)) {
        for index in 0..self.connections.positions() {
            self.connections.id_at(index).into_iter().for_each(|id| act(self, id));
        }
    }

    /// Restores the invariant for a connection that was touched.
    #[inline]
    fn review(&mut self, id: SlotId) {
        let connection = &mut self.connections[id];
        if !connection.queued && connection.has_output() {
            connection.queued = true;
            self.queued.push_back(id);
        }
        // An alarm that is too early is left, since under traffic the deadline keeps moving away.
        let deadline = connection.deadline(&self.cx);
        if deadline < connection.alarm {
            connection.alarm = deadline.max(self.cx.now).min(connection.alarm);
            self.timers.reset(connection.timer, connection.alarm);
        }
    }

    /// The connection, unless the owner has closed it or has heard of its end.
    #[inline]
    fn usable(
        connections: &mut Slots<Connection<D::Route>>,
        id: SlotId,
    ) -> Result<&mut Connection<D::Route>, Status> {
        connections.get_mut(id).filter(|connection| !connection.closed).ok_or(Status::NotConnected)
    }

    #[cold]
    fn refuse(&mut self, id: SlotId) -> Result<Post, Status> {
        self.connections[id].blocked = true;
        self.review(id);
        Ok(Post::Full)
    }

    /// As [`Ep::is_connected`](crate::Ep::is_connected).
    pub fn is_connected(&mut self, id: SlotId) -> bool {
        let is_open = Self::usable(&mut self.connections, id).map(|it| it.phase == Phase::Open);
        if is_open == Ok(false) {
            _ = self.refuse(id);
        }
        is_open == Ok(true)
    }

    /// Takes room for a copied message of at most [`MAX_MESSAGE`](wire::MAX_MESSAGE) bytes, or answers `None` for
    /// `Full`. Small ones share a packet until that is first given to the device.
    #[inline]
    pub fn reserve(&mut self, id: SlotId, len: usize) -> Result<Option<Room>, Status> {
        let connection = Self::usable(&mut self.connections, id)?;
        let place = if !connection.admits(len, &mut self.cx) {
            None
        } else if let Some(last) = connection.window.joinable(len, connection.peer.room.into())
            && let Some(buffer) = last.buffer(|| self.cx.device.take_buffer())
        {
            // SAFETY: the segment is joinable, and that is its buffer.
            Some(Place::Joined(unsafe { last.pack(buffer) }))
        } else if len <= NO_HEAD.len() {
            Some(Place::Head(NO_HEAD))
        } else {
            self.cx.device.take_buffer().map(Place::Pool).or_else(|| Self::place_on_heap(connection, len))
        };
        match place {
            Some(place) => Ok(Some(Room { id, len, place })),
            None => self.refuse(id).map(|_| None),
        }
    }

    /// Keeps a message on the heap, if its connection has little outstanding. Otherwise the connection waits for its
    /// own acknowledgements, and so never for another's peer.
    #[cold]
    fn place_on_heap(connection: &mut Connection<D::Route>, len: usize) -> Option<Place> {
        let mut bytes = Vec::new();
        if connection.window.end() - connection.window.acked() >= RESERVED_PACKETS
            || bytes.try_reserve_exact(len).is_err()
        {
            connection.window.hurry();
            return None;
        }
        bytes.resize(len, 0);
        Some(Place::Heap(bytes))
    }

    /// Takes the first `len` bytes of `room` as a message. Its token completes when it is first given to the device.
    #[inline]
    pub fn commit(&mut self, room: Room, len: usize, token: Token) {
        let (connection, open) = (&mut self.connections[room.id], room.len <= MAX_PACKED);
        match room.place {
            Place::Joined(span) => {
                // SAFETY: the device is not given a packet that is still open, and the room's bytes are no longer lent.
                return connection.window.join(framing::frame(unsafe { span.as_mut_slice() }, len), token);
            }
            Place::Head(head) => {
                connection.post(Segment { open, ..Segment::new(head, len, None, Source::None, token) });
            }
            Place::Pool(buffer) => {
                let body = (len > 0).then(|| Buffer { span: buffer.span.slice(0, len), ..buffer });
                connection
                    .post(Segment { open, ..Segment::new(NO_HEAD, 0, body, Source::Pool(buffer), token) });
            }
            Place::Heap(bytes) => {
                let body = (len > 0).then(|| Buffer { span: Span::of(&bytes[..len]), key: 0 });
                let segment = Segment::new(NO_HEAD, 0, body, Source::Heap(bytes), token);
                connection.post(Segment { unregistered: true, ..segment });
                connection.window.hurry();
            }
        }
        self.review(room.id);
    }

    /// Gives up `room`.
    #[cold]
    pub fn unreserve(&mut self, room: Room) {
        if let Place::Pool(buffer) = room.place {
            self.cx.device.give_buffer(buffer);
        }
    }

    /// Takes a message that is within the limits, and whose token completes when it has been acknowledged.
    ///
    /// # Safety
    /// The body stays readable, unchanged and registered until then, or until the engine is dropped.
    pub unsafe fn send_zcopy(
        &mut self,
        id: SlotId,
        header: &[u8],
        body: Buffer,
        token: Token,
    ) -> Result<Post, Status> {
        let connection = Self::usable(&mut self.connections, id)?;
        if !connection.admits(header.len() + body.span.len(), &mut self.cx) {
            return self.refuse(id);
        }
        let mut head = NO_HEAD;
        head[..header.len()].copy_from_slice(header);
        let body = (!body.span.is_empty()).then_some(body);
        connection.post(Segment::new(head, header.len(), body, Source::Caller, token));
        self.review(id);
        Ok(Post::InFlight)
    }

    /// Whether a flush of `id` would have nothing to wait for: no packet, and no earlier completion.
    #[inline]
    pub fn is_flushed(&self, id: SlotId) -> bool {
        self.cx.notices.is_empty()
            && self
                .connections
                .get(id)
                .is_some_and(|connection| !connection.closed && connection.window.is_delivered())
    }

    /// Completes once everything before it has been acknowledged, even if the peer has gone since.
    pub fn flush(&mut self, id: SlotId, token: Token) -> Result<Post, Status> {
        if self.is_flushed(id) {
            return Ok(Post::Done);
        }
        let connection = Self::usable(&mut self.connections, id)?;
        let (is_over, is_delivered) = (connection.phase == Phase::Over, connection.window.is_delivered());
        if is_over && !is_delivered || !connection.reserve_notices(1, &mut self.cx) {
            return self.refuse(id);
        } else if is_delivered && !is_over {
            if token != Token::NONE {
                self.cx.notices.after(connection.window.ticket(), Notice::Completed(token, Ok(0)));
            }
        } else if !(connection.window.make() && connection.window.flush(token)) {
            return self.refuse(id);
        }
        self.review(id);
        Ok(Post::InFlight)
    }

    pub fn close(&mut self, id: SlotId) {
        if let Ok(connection) = Self::usable(&mut self.connections, id) {
            connection.close(&mut self.cx);
            self.review(id);
        }
    }

    /// Closes every connection, and accepts no more.
    pub fn close_all(&mut self) {
        self.listening = false;
        self.for_each(Self::close);
    }

    /// Starts to deliver what was posted so far, and to tell each peer that this process is exiting.
    pub fn exit(&mut self) {
        self.for_each(|engine, id| {
            engine.connections[id].exit(engine.cx.now);
            engine.review(id);
        });
    }

    /// Whether an exiting process has to wait.
    pub fn delays_exit(&self) -> bool {
        self.connections.iter().any(|(_, connection)| connection.delays_exit())
    }

    /// Ends every connection with `error`, and accepts no more.
    pub fn abort_all(&mut self, error: &Error) {
        self.listening = false;
        self.for_each(|engine, id| match &mut engine.connections[id] {
            Connection { phase: Phase::Accepting(_), .. } => engine.remove(id),
            connection => connection.abort(error, &mut engine.cx),
        });
    }

    /// Ends the connection whose packet the device refused under `ticket`, and would refuse again.
    pub fn abort_sender(&mut self, ticket: Ticket, error: &Error) {
        let sender = self.connections.iter_mut().find(|(_, connection)| connection.window.has_ticket(ticket));
        sender.into_iter().for_each(|(_, connection)| connection.abort(error, &mut self.cx));
    }

    /// Whether the owner has heard the end of every connection.
    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    /// Takes a datagram. With `may_hold`, a message can stay in it until the owner has read that.
    #[inline]
    pub fn receive(&mut self, datagram: D::Datagram, may_hold: bool) {
        self.cx.may_hold = may_hold;
        if let Some(datagram) = self.dispatch(datagram) {
            self.cx.device.release(datagram);
        }
    }

    #[inline]
    fn dispatch(&mut self, datagram: D::Datagram) -> Option<D::Datagram> {
        let Context { device, counts, .. } = &mut self.cx;
        match wire::parse(device.bytes(&datagram), &self.address.secret) {
            Some((header, Packet::Hello(hello))) if device.came_from(&datagram, &hello.origin) => {
                self.greet(header.name, *hello);
            }
            None | Some((_, Packet::Hello(_))) => counts.invalid += 1,
            Some(parsed) => {
                let Name { index, epoch } = parsed.0.name;
                let id = self.connections.id_at(index.get() as usize);
                let end = id.map(|id| (id, &mut self.connections[id]));
                match end.filter(|(_, end)| end.epoch == epoch.get() && end.phase != Phase::Over) {
                    Some((id, connection)) if device.came_from(&datagram, &connection.peer.origin) => {
                        if connection.prepare(&mut self.cx) {
                            let datagram = connection.receive(parsed, datagram, &mut self.cx);
                            self.review(id);
                            return datagram;
                        }
                    }
                    Some(_) => counts.invalid += 1,
                    None => {
                        counts.stale += 1;
                        if let Packet::Probe(sender) | Packet::Close(sender) = parsed.1
                            && device.came_from(&datagram, &sender.origin)
                        {
                            self.reset(sender);
                        }
                    }
                }
            }
        }
        Some(datagram)
    }

    /// Tells a peer that its connection is over. A port that we have never talked to gets no answer.
    #[cold]
    fn reset(&mut self, Sender { origin, name }: Sender) {
        let device = &mut self.cx.device;
        if let Some(route) = device.known_route(&origin).filter(|_| device.has_room()) {
            let header = Header { kind: Kind::Reset as u8, name, ..Header::default() };
            // SAFETY: there is no body.
            unsafe { device.push(&route, [header.as_bytes(), &[]], None) };
        }
    }

    #[cold]
    fn greet(&mut self, name: Name, Hello { origin, host, greeting }: Hello) {
        let hash = self.hasher.hash_one((origin, name));
        if let Some(&id) = self.accepted.find(hash, |&id| self.connections[id].peer.key() == (origin, name)) {
            self.cx.counts.duplicates += 1;
            self.connections[id].greeted_again(self.cx.now);
            return self.review(id);
        } else if !self.listening {
            return self.cx.counts.stale += 1;
        }
        let added = self.cx.device.route(&origin, Purpose::Answer).and_then(|(route, mtu)| {
            let peer = Peer { origin, host, route, name, room: (mtu - HEADER_LEN) as u16 };
            self.add(peer, Phase::Accepting(greeting.into()))
        });
        match added {
            Ok(id) => {
                _ = self
                    .accepted
                    .insert_unique(hash, id, |&id| self.hasher.hash_one(self.connections[id].peer.key()))
            }
            Err(error) => ucs::debug!("ud_verbs cannot answer {origin}: {error}"),
        }
    }

    /// When [`expire`](Self::expire) is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.timers.deadline().filter(|&time| time != Time::MAX)
    }

    /// Runs the timers that are due. Whatever has arrived should be received first.
    #[inline]
    pub fn expire(&mut self) {
        let now = self.cx.now;
        while let Some((time, &id)) = self.timers.peek_due(now) {
            let connection = &mut self.connections[id];
            if !connection.reserve_notices(0, &mut self.cx) {
                connection.alarm = now + self.cx.timing.timeout / 16;
            } else if connection.expire(now - time, &mut self.cx) {
                connection.alarm = connection.deadline(&self.cx).max(now + 1);
                self.review(id);
            } else {
                self.remove(id);
                continue;
            }
            let Connection { timer, alarm, .. } = self.connections[id];
            self.timers.reset(timer, alarm);
        }
    }

    /// Whether [`transmit`](Self::transmit) may have something to send.
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.queued.is_empty()
    }

    /// Gives the device what is due, as far as it has room, and takes back what it has finished with.
    #[inline]
    pub fn transmit(&mut self) {
        while let Some(id) = self.queued.pop_front_if(|_| self.cx.device.has_room()) {
            let Some(connection) = self.connections.get_mut(id) else { continue };
            connection.queued = false;
            // Without memory, it is queued again at its alarm.
            if connection.has_output() && connection.prepare(&mut self.cx) {
                match self.cx.device.check(&connection.peer.route) {
                    Some(Ok(())) => {
                        connection.transmit(&mut self.cx);
                        self.review(id);
                    }
                    outcome => self.lacks_route(id, outcome.and_then(Result::err)),
                }
            }
        }
        self.cx.notices.settle(&mut self.cx.device);
    }

    /// Ends a connection whose route has met with `failure`, or else has it queued again soon.
    #[cold]
    fn lacks_route(&mut self, id: SlotId, failure: Option<Error>) {
        match (&mut self.connections[id], failure) {
            (connection, None) => {
                connection.alarm = connection.alarm.min(self.cx.now + Route::POLL.as_nanos() as Time);
                self.timers.reset(connection.timer, connection.alarm);
            }
            (Connection { phase: Phase::Accepting(_), peer, .. }, Some(error)) => {
                ucs::debug!("ud_verbs cannot answer {}: {error}", peer.origin);
                self.remove(id);
            }
            (connection, Some(error)) => connection.abort(&error, &mut self.cx),
        }
    }

    /// At most how many notices are ready.
    #[inline]
    pub fn notices(&self) -> usize {
        self.cx.notices.ready.len()
    }

    /// The next thing for the owner to hear. Give it to [`recycle`](Self::recycle) afterwards.
    #[inline]
    pub fn next_notice(&mut self) -> Option<Notice<D::Datagram>> {
        loop {
            if let &Notice::Ended(EpId(id), _) = self.cx.notices.ready.front()?
                && let Some(token) = self.connections[id].window.made().and_then(Window::next_late_flush)
            {
                return Some(Notice::Completed(token, Ok(0)));
            }
            let mut notice = self.cx.notices.ready.pop()?;
            let unwanted = match &mut notice {
                &mut Notice::Message(EpId(id), Received { packets, .. }) => {
                    self.connections[id].reorder.consume(packets);
                    self.review(id);
                    self.connections[id].closed
                }
                Notice::Writable(EpId(id)) => self.connections[*id].closed,
                Notice::Silent(EpId(id), _) => !self.connections[*id].confirm_silence(),
                Notice::Ended(EpId(id), error) => {
                    error.take_if(|_| self.connections[*id].closed);
                    self.remove(*id);
                    false
                }
                Notice::Completed(..) | Notice::Accepted(..) => false,
            };
            if !unwanted {
                return Some(notice);
            }
            self.recycle(notice);
        }
    }

    #[inline]
    pub fn recycle(&mut self, notice: Notice<D::Datagram>) {
        match notice {
            Notice::Message(_, Received { payload: Payload::Held(datagram), .. }) => {
                self.cx.device.release(datagram)
            }
            Notice::Message(_, Received { payload: Payload::Copied(bytes), .. }) => {
                self.cx.notices.recycle(bytes)
            }
            _ => {}
        }
    }
}
