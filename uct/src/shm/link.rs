//! One connection, from its connect or accept to its `Ended`.
//!
//! `Ended` is queued only when every post has completed, all that was sent by a peer that went first has been
//! delivered, and the peer can no longer write this process's memory.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use ucs::{Error, Status};

use super::channel::Channel;
use super::direct::CLOSED;
use super::lending::{Rings, Share};
use super::queue::Reader;
use super::shared::Shared;
use super::transfers::Transfers;
use super::words::Loan;
use crate::EpId;
use crate::common::Notice;

/// How often a sleeper looks at a peer that is in the middle of a direct access, or of dying.
const LOOK_EVERY: Duration = Duration::from_millis(1);

enum Stage {
    /// The peer's queue has had no room for this hello.
    #[allow(clippy::box_collection, reason = "a thin pointer keeps every link small")]
    Connecting(Box<Vec<u8>>),
    Open,
    /// The peer has closed or died. Its ring, and the queue up to this time, may still hold its messages.
    Draining(u64),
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
    pub(super) error: Option<Box<Error>>,
    /// It answered `Full` to this many bytes, and owes a `Writable`.
    pub(super) blocked: Option<u32>,
    /// The position of the inbox that the peer writes to.
    inbox: u8,
    pub(super) share: Share,
    closed: bool,
    /// The peer has a job that it wants help with.
    pub(super) invited: bool,
    /// It takes no posts until the peer has accepted it.
    pub(super) awaits_accept: bool,
    /// It is in the interface's list of links to [advance](Self::advance).
    pub(super) listed: bool,
}

impl Link {
    /// One that has been accepted, or that has to [greet](Self::greet) its peer next.
    pub(super) fn new(ep: EpId, inbox: usize, channel: Channel, hello: Option<Vec<u8>>) -> Self {
        channel.words.ours().set_index(ep.index());
        Self {
            channel: Box::new(channel),
            transfers: None,
            ep,
            stage: hello.map_or(Stage::Open, |hello| Stage::Connecting(hello.into())),
            error: None,
            blocked: None,
            inbox: inbox as u8,
            share: Share::default(),
            closed: false,
            invited: false,
            awaits_accept: false,
            listed: false,
        }
    }

    /// Sends the hello, if that is still to do and there is room. It fails if the peer is not there to read it.
    pub(super) fn greet(&mut self) -> Result<(), Error> {
        let Stage::Connecting(hello) = &self.stage else { return Ok(()) };
        let is_sent = self.channel.send_hello(hello);
        // The hello's ring and the one in `Links::drop` are ordered, so the peer reads the hello or we see the flag.
        if self
            .channel
            .peer
            .as_ref()
            .is_none_or(|it| !it.is_alive() || it.inbox.header().is_closed.load(SeqCst))
        {
            return Err(self.error_with(Status::Unreachable, "has exited, or has closed its worker"));
        } else if is_sent {
            self.stage = Stage::Open;
        }
        Ok(())
    }

    /// Whether it takes posts now.
    pub(super) fn is_open(&self) -> Result<bool, Status> {
        if self.closed {
            return Err(Status::NotConnected);
        }
        Ok(matches!(self.stage, Stage::Open)
            && (!self.awaits_accept || self.channel.words.theirs().index().is_some()))
    }

    pub(super) fn is_connected(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Draining(_))
    }

    pub(super) fn is_fenced(&self) -> bool {
        self.transfers.as_ref().is_some_and(|transfers| transfers.is_fenced())
    }

    /// Whether it needs [`advance`](Self::advance) each round.
    pub(super) fn is_busy(&self) -> bool {
        match self.stage {
            Stage::Open => self.blocked.is_some() || self.invited || !self.has_no_transfers(),
            Stage::Connecting(_) | Stage::Draining(_) | Stage::Stopping => true,
            Stage::Over => false,
        }
    }

    /// Whether it waits for room in the peer's queue, of which nobody tells.
    fn waits_for_block(&self) -> bool {
        let waits = |len: u32| {
            self.is_open() == Ok(true) && !self.is_fenced() && self.channel.waits_for_block(len as usize)
        };
        matches!(self.stage, Stage::Connecting(_)) || self.blocked.is_some_and(waits)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let peer = self.channel.peer.as_ref()?;
        let will_be_woken =
            peer.is_alive() && (!self.has_no_transfers() || self.channel.words.their_work().is_putting());
        match self.stage {
            Stage::Stopping if !will_be_woken => Some(Instant::now() + LOOK_EVERY),
            _ => self.waits_for_block().then(|| peer.retry_at()),
        }
    }

    /// Asks the peer to ring when there is more to do, and answers whether to sleep.
    pub(super) fn arm(&self) -> bool {
        if self.waits_for_block() {
            self.channel.peer.iter().for_each(|peer| peer.count_pause());
        }
        match self.stage {
            Stage::Connecting(_) | Stage::Over => true,
            Stage::Draining(_) => false,
            Stage::Open | Stage::Stopping => {
                self.channel.expect_wake();
                let transfer_ready =
                    self.transfers.as_ref().is_some_and(|transfers| transfers.is_ready(&self.channel));
                !(transfer_ready || self.invited || self.is_writable() || self.has_stopped())
            }
        }
    }

    /// Does what it can without waiting.
    pub(super) fn advance(&mut self, shared: &mut Shared, rings: &mut Rings) {
        if let Err(error) = self.greet() {
            self.stop(Some(error), shared, rings);
        }
        if !matches!(self.stage, Stage::Open | Stage::Connecting(_)) {
            self.let_peer_go();
        }
        if let Some(transfers) = &mut self.transfers {
            transfers.advance(&mut self.channel, shared);
        }
        if self.is_writable() {
            self.blocked = None;
            shared.notices.push(Notice::Writable(self.ep));
        }
        if let Stage::Draining(time) = self.stage
            && shared.inboxes[usize::from(self.inbox)].reader.has_passed(time)
            && rings.set.is_drained(self.ep)
        {
            rings.abandon(self.ep);
            self.stage = Stage::Stopping;
        }
        if self.has_stopped() {
            rings.collect();
            self.stage = Stage::Over;
            // The reason is filled in at the poll, since the owner may close it before then.
            shared.notices.push(Notice::Ended(self.ep, None));
        }
    }

    /// Acts on what the connection's words say, and on the peer's death.
    pub(super) fn look(&mut self, shared: &mut Shared) {
        if !matches!(self.stage, Stage::Open) {
            return;
        }
        let is_alive = self.channel.peer.as_ref().is_some_and(|peer| peer.is_alive());
        let (status, what) = match self.channel.words.theirs() {
            end if end.has_refused() => (
                Status::Rejected,
                "has no room for the connection (see its warning, `ulimit -v` and `ulimit -n`)",
            ),
            end if end.is_closed() => (Status::ConnectionReset, "closed the connection"),
            _ if !is_alive => (Status::ConnectionReset, "has exited or was killed"),
            _ => {
                if self.channel.words.ours().loan() == Loan::Recalled && self.channel.return_ring(shared) {
                    self.channel.ring_doorbell();
                }
                if self.channel.words.their_work().job.is_inviting() {
                    self.accept_invitation();
                }
                return;
            }
        };
        self.drain(self.error_with(status, what), shared);
    }

    pub(super) fn accept_invitation(&mut self) {
        self.channel.words.their_work().job.accept_invitation();
        self.invited = self.is_open() == Ok(true);
    }

    /// Ends it with `error` once what the peer has sent so far is delivered.
    pub(super) fn drain(&mut self, error: Error, shared: &mut Shared) {
        self.halt(error.status(), shared);
        self.stage = Stage::Draining(Reader::now(&*shared.inboxes[usize::from(self.inbox)].inbox));
        self.error = Some(error.into());
    }

    /// Ends it at the owner's wish.
    pub(super) fn close(&mut self, shared: &mut Shared, rings: &mut Rings) {
        self.stop(None, shared, rings);
        (self.closed, self.error) = (true, None);
    }

    /// Ends it because its peer seems to have written what no peer does.
    pub(super) fn fail_damaged(&mut self, shared: &mut Shared, rings: &mut Rings) {
        let error = self.error_with(Status::Io, "or this one has overwritten the memory that they share");
        self.stop(Some(error), shared, rings);
    }

    /// Stops the connection, with `error` as the reason unless it has one already.
    fn stop(&mut self, error: Option<Error>, shared: &mut Shared, rings: &mut Rings) {
        if matches!(self.stage, Stage::Stopping | Stage::Over) {
            return;
        }
        self.halt(error.as_ref().map_or(Status::Canceled, Error::status), shared);
        rings.abandon(self.ep);
        (self.stage, self.error) = (Stage::Stopping, self.error.take().or(error.map(Box::new)));
    }

    /// Writes nothing more to the peer, and tells it so.
    fn halt(&mut self, status: Status, shared: &mut Shared) {
        self.invited = false;
        if let Some(transfers) = &mut self.transfers {
            transfers.abort(status, &self.channel);
        }
        if !self.channel.words.ours().is_closed() {
            self.channel.return_ring(shared);
            self.channel.words.shut_out(CLOSED);
            self.channel.ring_doorbell();
        }
    }

    /// Forgets a peer that has closed or has finished dying, and so is in the middle of no copy.
    fn let_peer_go(&mut self) {
        let Channel { peer, words, .. } = &mut *self.channel;
        let may_be_copying = words.their_work().is_active() || words.our_work().job.claims().helped;
        if words.theirs().is_closed() {
            *peer = None;
        } else if peer.take_if(|peer| peer.is_gone(may_be_copying)).is_some() {
            words.bury_peer();
        }
    }

    fn has_no_transfers(&self) -> bool {
        self.transfers.as_ref().is_none_or(|transfers| transfers.is_idle())
    }

    fn is_writable(&self) -> bool {
        self.is_open() == Ok(true)
            && self.blocked.is_some_and(|len| !self.is_fenced() && self.channel.has_room(len as usize))
    }

    fn has_stopped(&self) -> bool {
        let Channel { peer, words, .. } = &*self.channel;
        matches!(self.stage, Stage::Stopping)
            && self.has_no_transfers()
            && peer.as_ref().is_none_or(|peer| peer.is_alive() && !words.their_work().is_active())
    }

    pub(super) fn peer_name(&self) -> Option<String> {
        let pid = self.channel.peer.as_ref()?.pid;
        Some(pid.map_or_else(|| "a process of another container".into(), |pid| format!("process {pid}")))
    }

    pub(super) fn error_with(&self, status: Status, what: &str) -> Error {
        let peer = self.peer_name().unwrap_or("the peer".into());
        Error::new(status, format!("shm on memory: {peer} {what}"))
    }
}

// A table that doubles may hold twice as many slots as links, each with its key.
const _: () = assert!(2 * (size_of::<Option<Link>>() + size_of::<u64>()) + size_of::<Channel>() < 320);
