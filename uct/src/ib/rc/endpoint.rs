//! One endpoint's life, from its handshake to its end.
//!
//! Every way out goes through halting the queue pair and then waiting for one last request to be flushed. By
//! then the device has let go of every buffer, and each packet that arrived is ahead in the completion queue.

use std::io;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ucs::slots::SlotId;
use ucs::{Error, Status};

use super::credits::{Credits, Report};
use super::dispatcher::Established;
use super::exit::LAST_PACKET;
use super::handshake::{Peer, Whereabouts};
use super::packet::{Header, Kind};
use super::requests::Failure;
use super::send_queue::SendQueue;
use super::sender::Class;
use super::work_lists::{Common, Hunger, Listing, WorkLists};
use crate::ib::completions::transfer_error;
use crate::ib::port::Port;
use crate::ib::verbs::Completion;

/// After a peer's goodbye, how long to wait for acknowledgements that it may have overtaken.
const GRACE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Our handshake, which has this number, is not over. There is no link.
    Connecting(u64),
    /// Accepted, but the peer's queue pair may not be ready.
    Accepting,
    Open,
    /// Our goodbye is on its way behind everything that was posted.
    Closing,
    /// The peer has said goodbye, and some of our posts may yet be acknowledged.
    Parting,
    /// The queue pair is in the error state. `marked` once the last request has been posted.
    Halted {
        marked: bool,
    },
    /// Only its last event is left.
    Over,
}

pub(super) struct Link {
    pub queue: SendQueue,
    pub credits: Credits,
}

impl From<Established> for Link {
    fn from(Established { qp, credits }: Established) -> Self {
        Self { queue: SendQueue::new(qp), credits }
    }
}

pub(super) struct Endpoint {
    pub phase: Phase,
    pub link: Option<Link>,
    pub listing: Listing,
    /// Its owner has closed it.
    pub closed: bool,
    /// A post has answered `Full`.
    pub blocked: bool,
    /// The round of the last post, and how many that round has had.
    pub burst: (u32, u32),
    /// The device will take no more receive buffers for it.
    pub drained: bool,
    /// Whether the peer's device has shown life since the last tick.
    heard: bool,
    /// Whether the peer has sent messages since the last [`trim`](Self::trim).
    is_active: bool,
    must_probe: bool,
    /// Its queue gives its memory back once the probe is over.
    resting: bool,
    /// Why it is ending, and whether that is more than a guess. It is boxed to keep idle endpoints small.
    error: Option<Box<(Error, bool)>>,
    pub peer: Whereabouts,
}

impl Endpoint {
    pub fn new(id: SlotId, peer: Peer, phase: Phase, link: Option<Link>) -> Self {
        Self {
            phase,
            link,
            listing: Listing { id, due: false, starved: [false; 2] },
            closed: false,
            blocked: false,
            burst: (0, 0),
            drained: false,
            heard: true,
            is_active: false,
            must_probe: false,
            resting: false,
            error: None,
            peer: peer.into(),
        }
    }

    /// What its `Ended` event says.
    pub fn verdict(&mut self) -> Option<Error> {
        self.error.take().filter(|_| !self.closed).map(|blamed| blamed.0)
    }

    /// How its unfinished posts fail.
    pub fn failure_status(&self) -> Status {
        if self.closed { Status::Canceled } else { Status::ConnectionReset }
    }

    /// Both queue pairs are ready.
    pub fn open(&mut self, lists: &mut WorkLists) {
        if matches!(self.phase, Phase::Connecting(_) | Phase::Accepting) {
            self.phase = Phase::Open;
            self.listing.schedule(lists);
        }
    }

    /// Probes the peer if it has been silent since the last tick.
    pub fn tick(&mut self, lists: &mut WorkLists) {
        if !std::mem::take(&mut self.heard) && self.phase == Phase::Open {
            (self.must_probe, self.resting) = (true, true);
            self.listing.schedule(lists);
        }
    }

    /// Acts on a packet's header. False if its messages are to be dropped.
    #[inline]
    pub fn receive(&mut self, word: Option<u32>, common: &mut Common) -> bool {
        self.heard = true;
        if self.phase == Phase::Accepting {
            self.open(&mut common.lists);
        }
        let Some(link) = &mut self.link else { return false };
        let Some(header) =
            word.and_then(Header::from_word).filter(|header| link.credits.receive(header.credits).is_ok())
        else {
            self.reject(common);
            return false;
        };
        let Report { returned, bonus, given_back, is_last, .. } = header.credits;
        if self.blocked && returned + bonus > 0 || link.credits.must_speak() {
            self.listing.schedule(&mut common.lists);
        }
        if given_back > 0 {
            common.receives.take_back(given_back);
        } else if is_last {
            grow(&mut link.credits, common);
        }
        self.is_active |= header.kind == Kind::Messages && given_back == 0;
        if link.credits.is_all_returned() {
            link.queue.shared.has_messages.store(false, Ordering::Relaxed);
        }
        if matches!(header.kind, Kind::Goodbye | Kind::Exit) {
            self.part(header.kind, common);
        }
        header.kind == Kind::Messages
    }

    /// Asks for credits back if the peer is not using its window, or if that is over twice that of a `hungry` one.
    pub fn trim(&mut self, hungry: u16, lists: &mut WorkLists) {
        let most = if std::mem::take(&mut self.is_active) { 2 * hungry } else { 1 };
        if let Some(link) = self.link.as_mut().filter(|link| link.credits.window() > most) {
            link.credits.ask_back();
            self.listing.schedule(lists);
        }
    }

    /// Notes that all the messages of a packet have been read.
    #[inline]
    pub fn consume(&mut self, common: &mut Common) {
        let Some(link) = &mut self.link else { return };
        if link.credits.consume().is_err() {
            self.reject(common);
        } else if link.credits.must_repay() {
            self.listing.schedule(&mut common.lists);
        }
    }

    /// Ends it because of a packet that no sound peer sends.
    #[cold]
    pub fn reject(&mut self, common: &mut Common) {
        self.fail_because("the peer sent a malformed packet, or one that it had no credit for", true, common);
    }

    /// The peer has closed or is exiting. One that is exiting may still send, and a probe finds out when it has gone.
    #[cold]
    fn part(&mut self, kind: Kind, common: &mut Common) {
        if let Some(Link { queue, .. }) = &mut self.link {
            queue.shared.peer_has_left.store(true, Ordering::Relaxed);
            if queue.shared.is_delivered() {
                queue.requests.finish_flushes(&mut common.sender);
            }
        }
        if kind == Kind::Exit {
            return;
        }
        self.blame(
            self.explain(Status::ConnectionReset, "the peer closed the connection", &common.port),
            true,
        );
        if matches!(self.phase, Phase::Open | Phase::Closing) {
            self.phase = Phase::Parting;
            common.lists.parting.push_back((Instant::now() + GRACE, self.listing.id));
            self.listing.schedule(&mut common.lists);
        }
    }

    /// Acts on the completion of one of its own requests.
    #[inline]
    pub fn complete(&mut self, completion: &Completion, common: &mut Common) {
        self.heard = true;
        let failure = (!completion.succeeded()).then(|| self.fail_by(completion, common));
        if let Some(link) = self.link.as_mut().filter(|_| completion.id() != LAST_PACKET) {
            link.queue.requests.retire(completion.id(), failure, &mut common.sender);
            if failure.is_none() && !link.queue.requests.has_transfers() {
                link.queue.shared.has_messages.store(false, Ordering::Relaxed);
                link.queue.shared.has_accesses.store(false, Ordering::Relaxed);
            }
            if std::mem::take(&mut self.resting) {
                link.queue.rest();
            }
            if self.blocked
                || self.must_probe
                || self.phase != Phase::Open
                || link.credits.must_repay()
                || link.credits.must_speak()
                || self.closed
            {
                self.listing.schedule(&mut common.lists);
            }
        }
    }

    /// Ends it because of a failed completion, and says how the posts that this retires end.
    #[cold]
    pub fn fail_by(&mut self, completion: &Completion, common: &mut Common) -> Failure {
        let flushed = completion.was_flushed();
        if !flushed || self.error.is_none() && !self.closed {
            let error = transfer_error(&common.port, &self.peer, completion);
            let has_left = |link: &Link| link.queue.shared.peer_has_left.load(Ordering::Relaxed);
            // Only of a peer that has said that it is exiting does silence show that it has gone.
            let is_gone = error.status() == Status::PeerTimeout && self.link.as_ref().is_some_and(has_left);
            self.blame(if is_gone { error.with_status(Status::ConnectionReset) } else { error }, !flushed);
        }
        self.halt(common);
        let others = self.failure_status();
        let cause =
            self.error.as_deref().filter(|_| !self.closed).map_or(others, |(error, _)| error.status());
        Failure {
            last: if flushed { others } else { cause },
            earlier: flushed.then_some(others),
            flush: cause,
        }
    }

    /// Ends it with an error that gives the two ends' names, and then `why`. It stands only if nothing `certain` comes.
    #[cold]
    pub fn fail_because(&mut self, why: &str, certain: bool, common: &mut Common) {
        self.blame(self.explain(Status::Io, why, &common.port), certain);
        self.halt(common);
    }

    fn explain(&self, status: Status, why: &str, port: &Port) -> Error {
        Error::new(status, format!("{} to {}: {why}", port.name, self.peer))
    }

    /// Records why it is ending. The first certain cause stands.
    pub fn blame(&mut self, error: Error, certain: bool) {
        if self.error.as_deref().is_none_or(|&(_, was_certain)| certain && !was_certain) {
            self.error = Some(Box::new((error, certain)));
        }
    }

    /// Blames `error`, of which the whole interface has died.
    pub fn blame_interface(&mut self, error: &Error, port: &Port) {
        let status = if self.link.is_some() { error.status() } else { Status::Unreachable };
        self.blame(
            error.clone().context(format_args!("{} to {}", port.name, self.peer)).with_status(status),
            true,
        );
    }

    /// Puts an open queue pair in the error state, and leaves it to the device to report that as it would a fault.
    /// False if that could not be done.
    pub fn sever(&mut self, common: &mut Common) -> bool {
        let Some(Link { queue, .. }) = self.link.as_mut().filter(|_| self.phase == Phase::Open) else {
            return false;
        };
        if !self.listing.find_room(queue, Class::Control, common) || queue.qp().halt().is_err() {
            return false;
        }
        // An idle queue pair would have nothing to flush.
        queue.push_probe(&mut common.sender);
        self.ring(common);
        true
    }

    /// Stops the queue pair, if it is not stopped yet.
    pub fn halt(&mut self, common: &mut Common) {
        let status = self.failure_status();
        if let Some(link) = &mut self.link
            && !matches!(self.phase, Phase::Halted { .. } | Phase::Over)
        {
            common.failures += u64::from(self.phase == Phase::Open);
            link.queue.drop_chain(status, &mut common.sender);
            if let Err(error) = link.queue.qp().halt() {
                // Then the last request cannot be posted either, and the queue pair is destroyed.
                ucs::debug!("{error}");
            }
            self.phase = Phase::Halted { marked: false };
            self.listing.schedule(&mut common.lists);
        }
    }

    /// Posts what is chained. False if the device refused, which ends the endpoint.
    #[inline]
    pub fn ring(&mut self, common: &mut Common) -> bool {
        let Some(Err(cause)) = self.link.as_mut().map(|link| link.queue.ring(&mut common.sender)) else {
            return true;
        };
        self.refused(cause, common);
        false
    }

    /// Ends it because the device has refused a post.
    #[cold]
    pub fn refused(&mut self, cause: io::Error, common: &mut Common) {
        let doing = format!("{} to {}: cannot post a work request", common.port.name, self.peer);
        self.blame(Error::os(doing, cause).with_status(Status::Io), true);
        self.halt(common);
    }

    /// Does whatever is owed and can be done now.
    pub fn service(&mut self, common: &mut Common) -> Outcome {
        let Some(Link { queue, credits }) = &mut self.link else { return Outcome::Nothing };
        let mut room =
            |queue: &SendQueue, common: &mut Common| self.listing.find_room(queue, Class::Control, common);
        match self.phase {
            Phase::Open if self.closed => {
                if room(queue, common) {
                    queue.fence();
                    queue.push_header(
                        Header { kind: Kind::Goodbye, credits: credits.repay() }.to_word(),
                        &mut common.sender,
                    );
                    queue.signal();
                    self.phase = Phase::Closing;
                }
                self.ring(common);
            }
            Phase::Open => {
                if (credits.must_speak() || credits.must_repay()) && room(queue, common) {
                    let header = match credits.must_speak() {
                        true => Header { kind: Kind::Messages, credits: credits.spend() },
                        false => Header { kind: Kind::Credits, credits: credits.repay() },
                    };
                    queue.push_header(header.to_word(), &mut common.sender);
                }
                // A signalled request that is outstanding is a probe already.
                self.must_probe &= queue.requests.is_empty() || !queue.can_signal_last();
                if self.must_probe && room(queue, common) {
                    queue.push_probe(&mut common.sender);
                    self.must_probe = false;
                }
                if self.ring(common) && std::mem::take(&mut self.blocked) {
                    return Outcome::Writable;
                }
            }
            Phase::Closing if queue.requests.is_empty() => self.halt(common),
            Phase::Parting if !queue.requests.is_awaited() => self.halt(common),
            Phase::Halted { marked: false } if room(queue, common) => {
                queue.push_probe(&mut common.sender);
                self.phase = Phase::Halted { marked: true };
                if queue.ring(&mut common.sender).is_err() {
                    return Outcome::Over;
                }
            }
            Phase::Halted { marked: true } if queue.requests.is_empty() => return Outcome::Over,
            _ => {}
        }
        Outcome::Nothing
    }
}

/// Doubles the window of a peer that has run out of credit, as far as the reserve allows.
fn grow(credits: &mut Credits, common: &mut Common) {
    let window = credits.window();
    let wanted = window.min(common.receives.window - window);
    if wanted > 0 {
        let more = common.receives.lend(wanted);
        credits.grow(more);
        common.hunger = Hunger { count: common.hunger.count + usize::from(more == 0), window };
    }
}

/// What the interface must do after servicing an endpoint.
#[must_use]
pub(super) enum Outcome {
    Nothing,
    Writable,
    /// End it. If any of its requests are left, its queue pair must be destroyed first.
    Over,
}
