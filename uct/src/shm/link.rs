//! One connection, from its connect or accept to its `Ended`.
//!
//! `Ended` is queued only when every post has completed, the ring of a peer that went first has been
//! drained, and the peer can no longer write this process's memory. By then its ring has left the ring set.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::Shutdown;
use ucs::{Error, Status};

use super::channel::Channel;
use super::connector::Connector;
use super::doorbell::{self, Doorbell, DoorbellBit};
use super::ring_set::RingSet;
use super::shared::{Peer, Shared};
use super::socket::Note;
use super::transfers::Transfers;
use crate::EpId;
use crate::common::Notice;

/// The most packets that one call takes from a socket.
const BATCH: usize = 16;
/// How often a sleeper looks at a peer that is in the middle of a direct access.
const LOOK_EVERY: Duration = Duration::from_millis(1);

enum Stage {
    Connecting(Box<Connector>),
    Open,
    /// The peer has closed or died, and its ring may still hold messages.
    Draining,
    /// This side has closed, and the peer may be in the middle of a copy.
    Stopping,
    /// `Ended` is queued.
    Over,
}

pub(super) struct Link {
    pub(super) channel: Box<Channel>,
    pub(super) transfers: Option<Box<Transfers>>,
    ep: EpId,
    stage: Stage,
    /// Why it is ending, unless the owner closed it.
    pub(super) error: Option<Error>,
    /// It answered `Full` to this many bytes, and owes a `Writable`.
    pub(super) blocked: Option<u32>,
    closed: bool,
    /// It was accepted, or its owner has been told that it is connected.
    pub(super) is_up: bool,
    /// The peer has a job that it wants help with.
    pub(super) invited: bool,
    doorbell_sent: bool,
    /// It takes no posts until the peer has accepted it.
    awaits_pong: bool,
    /// Its ring has to be read, and there was no memory to put it in the ring set.
    must_heat: bool,
    /// It is in the interface's list of links to [advance](Self::advance).
    pub(super) listed: bool,
}

impl Link {
    /// A link whose `connector` is not done, or that must be [opened](Self::open) next.
    pub(super) fn new(ep: EpId, channel: Channel, connector: Option<Box<Connector>>) -> Self {
        Self {
            channel: Box::new(channel),
            transfers: None,
            ep,
            stage: connector.map_or(Stage::Open, Stage::Connecting),
            error: None,
            blocked: None,
            closed: false,
            is_up: false,
            invited: false,
            doorbell_sent: false,
            awaits_pong: false,
            must_heat: false,
            listed: false,
        }
    }

    /// Opens it on `peer`, whose socket is in the poller.
    pub(super) fn open(&mut self, peer: Peer, shared: &mut Shared, rings: &mut RingSet) {
        let was_gone = peer.was_gone();
        (self.channel.peer, self.stage) = (Some(peer), Stage::Open);
        if was_gone {
            self.peer_gone(shared, rings);
        }
    }

    /// The same, for a link that this side has made.
    ///
    /// An owner that connects and sends in a loop would never have to poll, or to wait for the peer, and so would never
    /// learn that its earlier connections are over. So with many connections to one process, a new one waits
    /// to be accepted.
    pub(super) fn open_connected(&mut self, peer: Peer, shared: &mut Shared, rings: &mut RingSet) {
        self.awaits_pong = peer.is_one_of_many() && peer.socket.notify(Note::Ping).is_ok();
        self.open(peer, shared, rings);
    }

    /// Whether it takes posts now.
    pub(super) fn is_open(&self) -> Result<bool, Status> {
        if self.closed {
            Err(Status::NotConnected)
        } else {
            Ok(matches!(self.stage, Stage::Open) && !self.awaits_pong)
        }
    }

    /// Whether it is connected. From then on, a refusal by the peer is no longer `Unreachable`.
    pub(super) fn confirm(&mut self) -> bool {
        self.is_up |= self.is_open() == Ok(true) || matches!(self.stage, Stage::Draining);
        self.is_up
    }

    pub(super) fn is_fenced(&self) -> bool {
        self.transfers.as_ref().is_some_and(|transfers| transfers.is_fenced())
    }

    /// Whether it needs [`advance`](Self::advance) each round.
    pub(super) fn is_busy(&self) -> bool {
        match self.stage {
            Stage::Open => {
                self.blocked.is_some() || self.invited || self.must_heat || !self.has_no_transfers()
            }
            Stage::Connecting(_) | Stage::Draining | Stage::Stopping => true,
            Stage::Over => false,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.stage {
            Stage::Connecting(connector) => Some(connector.retry_at),
            Stage::Stopping if self.has_no_transfers() && !self.channel.segment.theirs().is_putting() => {
                Some(Instant::now() + LOOK_EVERY)
            }
            _ => None,
        }
    }

    /// Asks the peer to write to the socket when there is more to do, and answers whether to sleep.
    pub(super) fn arm(&self) -> bool {
        match self.stage {
            Stage::Connecting(_) | Stage::Over => true,
            Stage::Draining => false,
            Stage::Open if self.must_heat => false,
            Stage::Open | Stage::Stopping => {
                self.channel.producer.expect_wake();
                let transfer_ready =
                    self.transfers.as_ref().is_some_and(|transfers| transfers.is_ready(&self.channel));
                !(transfer_ready || self.invited || self.is_writable() || self.has_stopped())
            }
        }
    }

    /// Does what it can without waiting.
    pub(super) fn advance(&mut self, shared: &mut Shared, rings: &mut RingSet) {
        if let Stage::Connecting(connector) = &mut self.stage
            && connector.retry_at <= Instant::now()
        {
            match connector.attempt(self.ep, shared) {
                Ok(Some(peer)) => self.open_connected(peer, shared, rings),
                Ok(None) => {}
                Err(error) => self.stop(Some(error.with_status(Status::Unreachable)), rings),
            }
        }
        if let Some(transfers) = &mut self.transfers {
            transfers.advance(&mut self.channel, shared);
        }
        if self.is_writable() {
            self.blocked = None;
            shared.notices.push(Notice::Writable(self.ep));
        }
        if self.must_heat {
            self.heat(rings);
        }
        if matches!(self.stage, Stage::Draining) && !self.must_heat && rings.is_drained(self.ep) {
            rings.remove(self.ep);
            self.stage = Stage::Stopping;
        }
        if self.has_stopped() {
            self.channel.peer.take().into_iter().for_each(|peer| shared.disconnect(peer));
            self.stage = Stage::Over;
            // The reason is filled in at the poll, since the owner may close it before then.
            shared.notices.push(Notice::Ended(self.ep, None));
        }
    }

    /// Reads what the peer wrote to the socket.
    pub(super) fn read_socket(&mut self, shared: &mut Shared, rings: &mut RingSet) {
        let mut buffer = [0; 3];
        for _ in 0..BATCH {
            let Some(peer) = &self.channel.peer else { return };
            let Some(packet) = peer.socket.receive(&mut buffer) else { return };
            let Some((&note, rest)) = packet.bytes.split_first() else {
                return self.peer_gone(shared, rings);
            };
            match Note::from_byte(note) {
                Some(Note::Record) => self.heat(rings),
                Some(Note::Doorbell) => {
                    // Without the page, the socket goes on doing its job.
                    let doorbell_bit =
                        |(page, &bit)| DoorbellBit::new(page, u16::from_le_bytes(bit)).ok().map(Box::new);
                    self.channel.doorbell_bit = packet.fd.zip(rest.first_chunk()).and_then(doorbell_bit);
                }
                Some(Note::Refused) => {
                    let used = self.is_up || self.channel.producer.position() > 0 || self.transfers.is_some();
                    let status = if used { Status::Rejected } else { Status::Unreachable };
                    let error =
                        self.error_with(status, "refused the connection; its address may be out of date");
                    self.stop(Some(error), rings);
                }
                Some(Note::Ping) => {
                    // A peer that has gone needs no answer, and what it sent is still to be read.
                    if let Err(cause @ (Errno::NOMEM | Errno::NOBUFS)) = peer.socket.notify(Note::Pong) {
                        self.stop(Some(Error::os("shm on memory: cannot answer a new peer", cause)), rings);
                    }
                }
                Some(Note::Pong) => self.awaits_pong = false,
                Some(Note::Wake) | None => {}
            }
        }
    }

    /// Notes that the peer has closed or died. Either way it is in the middle of no copy.
    pub(super) fn peer_gone(&mut self, shared: &mut Shared, rings: &mut RingSet) {
        if matches!(self.stage, Stage::Open) {
            let closed = self.channel.segment.theirs().is_closed();
            let what = if closed { "closed the connection" } else { "has exited or was killed" };
            self.error = Some(self.error_with(Status::ConnectionReset, what));
            self.heat(rings);
            self.halt(Status::ConnectionReset);
            self.stage = Stage::Draining;
        }
        self.channel.peer.take().into_iter().for_each(|peer| shared.disconnect(peer));
    }

    /// Ends it at the owner's wish.
    pub(super) fn close(&mut self, shared: &mut Shared, rings: &mut RingSet) {
        self.stop(None, rings);
        (self.closed, self.error) = (true, None);
        // Its descriptor does not wait for the owner to poll.
        if self.has_stopped() {
            self.channel.peer.take().into_iter().for_each(|peer| shared.disconnect(peer));
        }
    }

    /// Ends it because its ring holds something that is not a record.
    pub(super) fn fail_damaged(&mut self, rings: &mut RingSet) {
        let error = self.error_with(Status::Io, "or this one has overwritten the memory that they share");
        self.stop(Some(error), rings);
    }

    /// Gives the peer the page to ring once its ring has gone cold.
    pub(super) fn send_doorbell(&mut self, page: &Doorbell) {
        if let Some(peer) = self.channel.peer.as_ref().filter(|_| !self.doorbell_sent) {
            let [low, high] = ((self.ep.index() % doorbell::BITS) as u16).to_le_bytes();
            self.doorbell_sent =
                peer.socket.send_with(&[Note::Doorbell as u8, low, high], page.as_fd()).is_ok();
        }
    }

    /// Stops the connection, with `error` as the reason unless it has one already.
    pub(super) fn stop(&mut self, error: Option<Error>, rings: &mut RingSet) {
        if matches!(self.stage, Stage::Stopping | Stage::Over) {
            return;
        }
        self.halt(error.as_ref().map_or(Status::Canceled, Error::status));
        rings.remove(self.ep);
        if let Some(peer) = &self.channel.peer {
            self.channel.segment.close();
            // The other half stays open, to learn when the peer has finished a copy.
            peer.socket.shut(Shutdown::Write);
        }
        (self.stage, self.error) = (Stage::Stopping, self.error.take().or(error));
    }

    fn halt(&mut self, status: Status) {
        self.channel.producer.stall();
        self.invited = false;
        if let Some(transfers) = &mut self.transfers {
            transfers.abort(status, &self.channel);
        }
    }

    fn heat(&mut self, rings: &mut RingSet) {
        // SAFETY: every way from these stages to `Over`, when the link is dropped, takes it out of the ring set.
        let consumer = || unsafe { self.channel.consumer() };
        self.must_heat =
            matches!(self.stage, Stage::Open | Stage::Draining) && !rings.heat(self.ep, consumer);
    }

    fn has_no_transfers(&self) -> bool {
        self.transfers.as_ref().is_none_or(|transfers| transfers.is_idle())
    }

    fn is_writable(&self) -> bool {
        self.is_open() == Ok(true)
            && self
                .blocked
                .is_some_and(|len| !self.is_fenced() && self.channel.producer.has_room(len as usize))
    }

    fn has_stopped(&self) -> bool {
        matches!(self.stage, Stage::Stopping)
            && self.has_no_transfers()
            && (self.channel.peer.is_none() || !self.channel.segment.theirs().is_active())
    }

    pub(super) fn peer_name(&self) -> Option<String> {
        self.channel.peer.as_ref().map(|peer| format!("process {}", peer.pid()))
    }

    fn error_with(&self, status: Status, what: &str) -> Error {
        let peer = self.peer_name().unwrap_or("the peer".into());
        Error::new(status, format!("shm on memory: {peer} {what}"))
    }
}

// A table that doubles may hold twice as many slots as links, each with its key.
const _: () = assert!(2 * (size_of::<Option<Link>>() + size_of::<u64>()) + size_of::<Channel>() < 400);
