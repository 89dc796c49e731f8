//! All the connections of one interface: who a datagram is for, whose turn it is to send, and whose time is up.
//!
//! After anything has touched a connection, it is queued if it has output and its alarm is no later than its
//! deadline. So the work of a call does not grow with the number of idle connections.
#![allow(unsafe_code)]

use std::collections::{BTreeSet, VecDeque};
use std::mem;

use hashbrown::HashMap;
use ucs::slots::{SlotId, Slots};
use ucs::{Error, Result, Status};

use super::connection::{Connection, Peer};
use super::epoch::Epochs;
use super::liveness::FAREWELL;
use super::notices::{Notice, Notices, Payload};
use super::phase::Phase;
use super::segment::{Head, MAX_PACKED, Segment, Source};
use super::{Context, Counts, Time, Timing};
use crate::ib::ud::device::{Buffer, Device};
use crate::ib::ud::wire::{self, Address, HEADER_LEN, Hello, Name, Origin, Packet};
use crate::{Post, Token};

const NO_HEAD: Head = [0; size_of::<Head>()];

pub(in crate::ib::ud) struct Engine<D: Device> {
    cx: Context<D>,
    address: Address,
    epochs: Epochs,
    connections: Slots<Connection<D::Route>>,
    /// The accepted connections, by their sender's address, queue pair and name.
    accepted: HashMap<(Origin, Name), SlotId>,
    /// Those with something to send, and those that wait for a buffer.
    queued: VecDeque<SlotId>,
    starved: VecDeque<SlotId>,
    alarms: BTreeSet<(Time, SlotId)>,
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
            now: 0,
            may_hold: false,
        };
        let (connections, accepted, queued, starved, alarms) = Default::default();
        Self {
            cx,
            address,
            epochs: Epochs::new(key),
            connections,
            accepted,
            queued,
            starved,
            alarms,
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
        let (route, mtu) = self.cx.device.route(&to.origin)?;
        let hello = wire::hello(&self.address, &to, greeting, mtu);
        let room = (mtu - HEADER_LEN) as u16;
        let peer = Peer { origin: to.origin, host: to.host, route, name: Name::default(), room };
        Ok(self.add(peer, Phase::Connecting(hello.into())))
    }

    fn add(&mut self, peer: Peer<D::Route>, phase: Phase) -> SlotId {
        let id = self.connections.next_id();
        self.connections.insert(Connection::new(id, self.epochs.issue(), peer, phase, self.cx.now));
        self.review(id);
        id
    }

    fn remove(&mut self, id: SlotId) {
        let Some(Connection { alarm, peer, .. }) = self.connections.remove(id) else { return };
        self.alarms.remove(&(alarm, id));
        self.accepted.remove(&(peer.origin, peer.name));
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
            self.alarms.insert((deadline, id));
            self.alarms.remove(&(mem::replace(&mut connection.alarm, deadline), id));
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

    /// Takes a copied message of at most [`MAX_MESSAGE`](wire::MAX_MESSAGE) bytes. Its token completes when it is
    /// first given to the device. Small ones that are taken before then share a packet.
    #[inline]
    pub fn send(
        &mut self,
        id: SlotId,
        max_len: usize,
        token: Token,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<Post, Status> {
        let connection = Self::usable(&mut self.connections, id)?;
        if !connection.has_room(max_len) {
            return self.refuse(id);
        }
        let room = connection.peer.room.into();
        if let Some(last) = connection.window.last().filter(|last| last.takes(max_len, room))
            && let Some(buffer) = last.buffer(|| self.cx.device.take_buffer())
        {
            // SAFETY: it is that segment's buffer.
            unsafe { last.join(buffer, max_len, pack) };
            connection.window.joined(token);
            return Ok(Post::InFlight);
        }
        let (mut head, open) = (NO_HEAD, max_len <= MAX_PACKED);
        if let Some(bytes) = head.get_mut(..max_len) {
            let len = pack(bytes).min(max_len);
            connection.post(Segment { open, ..Segment::new(head, len, None, Source::None, token) });
        } else if let Some(buffer) = self.cx.device.take_buffer() {
            // SAFETY: the buffer is ours until it is given back.
            let len = pack(unsafe { buffer.span.slice(0, max_len).as_mut_slice() }).min(max_len);
            let body = (len > 0).then(|| Buffer { span: buffer.span.slice(0, len), ..buffer });
            connection.post(Segment { open, ..Segment::new(head, 0, body, Source::Pool(buffer), token) });
        } else {
            if !mem::replace(&mut connection.starved, true) {
                self.starved.push_back(id);
            }
            return self.refuse(id);
        }
        self.review(id);
        Ok(Post::InFlight)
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
        if !connection.has_room(header.len() + body.span.len()) {
            return self.refuse(id);
        }
        let mut head = NO_HEAD;
        head[..header.len()].copy_from_slice(header);
        let body = (!body.span.is_empty()).then_some(body);
        connection.post(Segment::new(head, header.len(), body, Source::Caller, token));
        self.review(id);
        Ok(Post::InFlight)
    }

    /// Completes once everything before it has been acknowledged.
    pub fn flush(&mut self, id: SlotId, token: Token) -> Result<Post, Status> {
        let connection = Self::usable(&mut self.connections, id)?;
        if connection.phase != Phase::Open {
            return self.refuse(id);
        } else if connection.window.is_empty() && self.cx.notices.is_empty() {
            return Ok(Post::Done);
        }
        connection.window.flush(token, &mut self.cx.notices);
        self.review(id);
        Ok(Post::InFlight)
    }

    pub fn close(&mut self, id: SlotId) {
        if let Ok(connection) = Self::usable(&mut self.connections, id) {
            connection.close(&mut self.cx);
            self.review(id);
        }
    }

    /// Closes every connection, and accepts no more. A peer has at most [`FAREWELL`] from now to be heard.
    pub fn close_all(&mut self) {
        self.listening = false;
        let hurries = self.cx.timing.timeout > FAREWELL;
        self.cx.timing.timeout = self.cx.timing.timeout.min(FAREWELL);
        for id in Vec::from_iter(self.connections.iter().map(|(id, _)| id)) {
            if hurries {
                self.connections[id].forgive(self.cx.now);
            }
            self.close(id);
            self.review(id);
        }
    }

    /// Ends every connection with `error`, and accepts no more.
    pub fn abort_all(&mut self, error: &Error) {
        self.listening = false;
        for id in Vec::from_iter(self.connections.iter().map(|(id, _)| id)) {
            match &mut self.connections[id] {
                Connection { phase: Phase::Accepting(_), .. } => self.remove(id),
                connection => connection.abort(error, &mut self.cx),
            }
        }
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
                match id.map(|id| (id, &mut self.connections[id])).filter(|(_, end)| end.epoch == epoch.get())
                {
                    Some((id, connection)) if device.came_from(&datagram, &connection.peer.origin) => {
                        let datagram = connection.receive(parsed, datagram, &mut self.cx);
                        self.review(id);
                        return datagram;
                    }
                    Some(_) => counts.invalid += 1,
                    None => counts.stale += 1,
                }
            }
        }
        Some(datagram)
    }

    #[cold]
    fn greet(&mut self, name: Name, Hello { origin, host, greeting }: Hello) {
        if let Some(&id) = self.accepted.get(&(origin, name)) {
            self.cx.counts.duplicates += 1;
            self.connections[id].greeted_again(self.cx.now);
            return self.review(id);
        } else if !self.listening {
            return self.cx.counts.stale += 1;
        }
        match self.cx.device.route(&origin) {
            Ok((route, mtu)) => {
                let peer = Peer { origin, host, route, name, room: (mtu - HEADER_LEN) as u16 };
                let id = self.add(peer, Phase::Accepting(greeting.into()));
                self.accepted.insert((origin, name), id);
            }
            Err(error) => ucs::debug!("ud_verbs cannot answer {host}: {error}"),
        }
    }

    /// When [`expire`](Self::expire) is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.alarms.first().map(|&(time, _)| time)
    }

    /// Runs the timers that are due. Whatever has arrived should be received first.
    #[inline]
    pub fn expire(&mut self) {
        while let Some(&(time, id)) = self.alarms.first().filter(|(time, _)| *time <= self.cx.now) {
            self.alarms.remove(&(time, id));
            self.connections[id].alarm = Time::MAX;
            if self.connections[id].expire(&mut self.cx) {
                self.review(id);
            } else {
                self.remove(id);
            }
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
            if connection.has_output() {
                connection.transmit(&mut self.cx);
                self.review(id);
            }
        }
        if self.cx.notices.settle(&mut self.cx.device) {
            while let Some(id) = self.starved.pop_front() {
                if let Some(connection) = self.connections.get_mut(id) {
                    connection.starved = false;
                    connection.unblock(&mut self.cx);
                    self.review(id);
                }
            }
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
            let mut notice = self.cx.notices.ready.pop_front()?;
            let unwanted = match &mut notice {
                &mut Notice::Message { id, packets, .. } => {
                    self.connections[id].reorder.consume(packets);
                    self.review(id);
                    self.connections[id].closed
                }
                Notice::Writable(id) => self.connections[*id].closed,
                Notice::Ended(id, error) => {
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
            Notice::Message { payload: Payload::Held(datagram), .. } => self.cx.device.release(datagram),
            Notice::Message { payload: Payload::Copied(bytes), .. } => self.cx.notices.recycle(bytes),
            _ => {}
        }
    }
}
