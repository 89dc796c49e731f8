//! One connection, from its dial or hello to its `Ended`.
//!
//! `Ended` is queued only when every post has completed, the ring of a peer that went first has been
//! drained, and the peer can no longer write this process's memory. By then its ring has left the inbox.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::Shutdown;
use ucs::{Error, Status};

use super::channel::Channel;
use super::copier::Copier;
use super::dial::Dial;
use super::doorbell::{self, Button, Doorbell};
use super::hub::{Hub, Notice, Tether};
use super::inbox::Inbox;
use super::socket::Note;
use crate::EpId;

/// The most packets that one call takes from a socket.
const BATCH: usize = 16;
/// How often a sleeper looks at a peer that is in the middle of a direct access.
const LOOK_EVERY: Duration = Duration::from_millis(1);

enum Stage {
    Dialing(Box<Dial>),
    Open,
    /// The peer has let go, and its ring may still hold messages.
    Draining,
    /// This side has let go, and the peer may be in the middle of a copy.
    Stopping,
    /// `Ended` is queued.
    Over,
}

pub(super) struct Link {
    pub(super) channel: Box<Channel>,
    pub(super) copier: Option<Box<Copier>>,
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
    /// Its ring has to be read, and there was no memory to put it in the inbox.
    must_heat: bool,
    /// It is in the interface's list of links to [advance](Self::advance).
    pub(super) listed: bool,
}

impl Link {
    /// A link that must still `dial`, or must be [tied](Self::tie) next.
    pub(super) fn new(ep: EpId, channel: Channel, dial: Option<Box<Dial>>) -> Self {
        Self {
            channel: Box::new(channel),
            copier: None,
            ep,
            stage: dial.map_or(Stage::Open, Stage::Dialing),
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

    /// Opens it on `tether`, whose socket is in the poller.
    pub(super) fn tie(&mut self, tether: Tether, hub: &mut Hub, inbox: &mut Inbox) {
        let stillborn = tether.is_stillborn();
        (self.channel.tether, self.stage) = (Some(tether), Stage::Open);
        if stillborn {
            self.lose(hub, inbox);
        }
    }

    /// The same, for a link that this side has dialed.
    ///
    /// An owner that connects and sends in a loop would never have to poll, or to wait for the peer, and so would never
    /// learn that its earlier connections are over. So a connection that joins a crowd waits to be accepted.
    pub(super) fn tie_dialed(&mut self, tether: Tether, hub: &mut Hub, inbox: &mut Inbox) {
        self.awaits_pong = tether.is_in_a_crowd() && tether.socket.notify(Note::Ping).is_ok();
        self.tie(tether, hub, inbox);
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
        self.copier.as_ref().is_some_and(|copier| copier.is_fenced())
    }

    /// Whether it needs [`advance`](Self::advance) each round.
    pub(super) fn is_busy(&self) -> bool {
        match self.stage {
            Stage::Open => self.blocked.is_some() || self.invited || self.must_heat || !self.is_copier_idle(),
            Stage::Dialing(_) | Stage::Draining | Stage::Stopping => true,
            Stage::Over => false,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.stage {
            Stage::Dialing(dial) => Some(dial.retry_at),
            Stage::Stopping if self.is_copier_idle() && !self.channel.segment.theirs().is_putting() => {
                Some(Instant::now() + LOOK_EVERY)
            }
            _ => None,
        }
    }

    /// Asks the peer to write to the socket when there is more to do, and answers whether to sleep.
    pub(super) fn arm(&self) -> bool {
        match self.stage {
            Stage::Dialing(_) | Stage::Over => true,
            Stage::Draining => false,
            Stage::Open if self.must_heat => false,
            Stage::Open | Stage::Stopping => {
                self.channel.producer.expect_wake();
                let copier_ready = self.copier.as_ref().is_some_and(|copier| copier.is_ready(&self.channel));
                !(copier_ready || self.invited || self.is_writable() || self.has_stopped())
            }
        }
    }

    /// Does what it can without waiting.
    pub(super) fn advance(&mut self, hub: &mut Hub, inbox: &mut Inbox) {
        if let Stage::Dialing(dial) = &mut self.stage
            && dial.retry_at <= Instant::now()
        {
            match dial.attempt(self.ep, hub) {
                Ok(Some(tether)) => self.tie_dialed(tether, hub, inbox),
                Ok(None) => {}
                Err(error) => self.stop(Some(error.with_status(Status::Unreachable)), inbox),
            }
        }
        if let Some(copier) = &mut self.copier {
            copier.advance(&mut self.channel, hub);
        }
        if self.is_writable() {
            self.blocked = None;
            hub.notices.push_back(Notice::Writable(self.ep));
        }
        if self.must_heat {
            self.heat(inbox);
        }
        if matches!(self.stage, Stage::Draining) && !self.must_heat && inbox.is_drained(self.ep) {
            inbox.remove(self.ep);
            self.stage = Stage::Stopping;
        }
        if self.has_stopped() {
            self.channel.tether.take().into_iter().for_each(|tether| hub.untie(tether));
            self.stage = Stage::Over;
            hub.notices.push_back(Notice::Ended(self.ep));
        }
    }

    /// Reads what the peer wrote to the socket.
    pub(super) fn hear(&mut self, hub: &mut Hub, inbox: &mut Inbox) {
        let mut buffer = [0; 3];
        for _ in 0..BATCH {
            let Some(tether) = &self.channel.tether else { return };
            let Some(packet) = tether.socket.receive(&mut buffer) else { return };
            let Some((&note, rest)) = packet.bytes.split_first() else { return self.lose(hub, inbox) };
            match Note::from_byte(note) {
                Some(Note::Record) => self.heat(inbox),
                Some(Note::Doorbell) => {
                    // Without the page, the socket goes on doing its job.
                    let button = |(page, &bit)| Button::new(page, u16::from_le_bytes(bit)).ok().map(Box::new);
                    self.channel.button = packet.fd.zip(rest.first_chunk()).and_then(button);
                }
                Some(Note::Refused) => {
                    let used = self.is_up || self.channel.producer.position() > 0 || self.copier.is_some();
                    let status = if used { Status::Rejected } else { Status::Unreachable };
                    let error = self.story(status, "refused the connection; its address may be out of date");
                    self.stop(Some(error), inbox);
                }
                Some(Note::Ping) => {
                    // A peer that has gone needs no answer, and what it sent is still to be read.
                    if let Err(cause @ (Errno::NOMEM | Errno::NOBUFS)) = tether.socket.notify(Note::Pong) {
                        self.stop(Some(Error::os("shm on memory: cannot answer a new peer", cause)), inbox);
                    }
                }
                Some(Note::Pong) => self.awaits_pong = false,
                Some(Note::Wake) | None => {}
            }
        }
    }

    /// Notes that the peer has closed or died. Either way it is in the middle of no copy.
    pub(super) fn lose(&mut self, hub: &mut Hub, inbox: &mut Inbox) {
        if matches!(self.stage, Stage::Open) {
            let closed = self.channel.segment.theirs().is_closed();
            let what = if closed { "closed the connection" } else { "has exited or was killed" };
            self.error = Some(self.story(Status::ConnectionReset, what));
            self.heat(inbox);
            self.halt(Status::ConnectionReset);
            self.stage = Stage::Draining;
        }
        self.channel.tether.take().into_iter().for_each(|tether| hub.untie(tether));
    }

    /// Ends it at the owner's wish.
    pub(super) fn close(&mut self, hub: &mut Hub, inbox: &mut Inbox) {
        self.stop(None, inbox);
        (self.closed, self.error) = (true, None);
        // Its descriptor does not wait for the owner to poll.
        if self.has_stopped() {
            self.channel.tether.take().into_iter().for_each(|tether| hub.untie(tether));
        }
    }

    /// Ends it because its ring holds something that is not a record.
    pub(super) fn condemn(&mut self, inbox: &mut Inbox) {
        let error = self.story(Status::Io, "or this one has overwritten the memory that they share");
        self.stop(Some(error), inbox);
    }

    /// Gives the peer the page to ring once its ring has gone cold.
    pub(super) fn send_doorbell(&mut self, page: &Doorbell) {
        if let Some(tether) = self.channel.tether.as_ref().filter(|_| !self.doorbell_sent) {
            let [low, high] = ((self.ep.index() % doorbell::BITS) as u16).to_le_bytes();
            self.doorbell_sent =
                tether.socket.send_with(&[Note::Doorbell as u8, low, high], page.as_fd()).is_ok();
        }
    }

    /// Lets go of the connection, with `error` as the reason unless it has one already.
    pub(super) fn stop(&mut self, error: Option<Error>, inbox: &mut Inbox) {
        if matches!(self.stage, Stage::Stopping | Stage::Over) {
            return;
        }
        self.halt(error.as_ref().map_or(Status::Canceled, Error::status));
        inbox.remove(self.ep);
        if let Some(tether) = &self.channel.tether {
            self.channel.segment.close();
            // The other half stays open, to hear when the peer has finished a copy.
            tether.socket.shut(Shutdown::Write);
        }
        (self.stage, self.error) = (Stage::Stopping, self.error.take().or(error));
    }

    fn halt(&mut self, status: Status) {
        self.channel.producer.stall();
        self.invited = false;
        if let Some(copier) = &mut self.copier {
            copier.abort(status, &self.channel);
        }
    }

    fn heat(&mut self, inbox: &mut Inbox) {
        // SAFETY: every way from these stages to `Over`, when the link is dropped, takes it out of the inbox.
        let consumer = || unsafe { self.channel.consumer() };
        self.must_heat =
            matches!(self.stage, Stage::Open | Stage::Draining) && !inbox.heat(self.ep, consumer);
    }

    fn is_copier_idle(&self) -> bool {
        self.copier.as_ref().is_none_or(|copier| copier.is_idle())
    }

    fn is_writable(&self) -> bool {
        self.is_open() == Ok(true)
            && self
                .blocked
                .is_some_and(|len| !self.is_fenced() && self.channel.producer.has_room(len as usize))
    }

    fn has_stopped(&self) -> bool {
        matches!(self.stage, Stage::Stopping)
            && self.is_copier_idle()
            && (self.channel.tether.is_none() || !self.channel.segment.theirs().is_active())
    }

    pub(super) fn peer(&self) -> Option<String> {
        self.channel.tether.as_ref().map(|tether| format!("process {}", tether.pid()))
    }

    fn story(&self, status: Status, what: &str) -> Error {
        let peer = self.peer().unwrap_or("the peer".into());
        Error::new(status, format!("shm on memory: {peer} {what}"))
    }
}

// A table that doubles may hold twice as many slots as links, each with its key.
const _: () = assert!(2 * (size_of::<Option<Link>>() + size_of::<u64>()) + size_of::<Channel>() < 400);
