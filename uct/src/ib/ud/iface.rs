//! The interface and its endpoints: limits, rounds, and when to ring the doorbell.
//!
//! The first send after a poll goes out at once. Later ones are chained behind one doorbell, and stay in
//! flight until it rings, so their sender comes back to poll. Small ones among them share a packet.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;
use ucs::mem::Span;
use ucs::sys::host;
use ucs::{Error, Result, Status};

use super::Options;
use super::card::Card;
use super::device::{Buffer, Device};
use super::driver::{Core, Driver};
use super::loss::Lossy;
use super::protocol::{Engine, Notice, Payload, Received, Room, Time, Timing};
use super::wire::{Address, HEADER_LEN, MAX_MESSAGE, Origin};
use crate::ib::completions::Completions;
use crate::ib::datagram::Datagram;
use crate::ib::framing;
use crate::ib::port::Port;
use crate::iface::check_greeting;
use crate::slot::check_commit;
use crate::{
    Arm, Caps, Costs, Distance, Ep, EpId, Event, Features, Iface, IfaceParams, Local, Post, Slot, Token,
    Transport,
};

/// The most messages behind one doorbell.
const CHAIN: u32 = 32;
/// With nothing happening, the clock is read once in this many rounds.
const ROUNDS_PER_LOOK: u32 = 64;

pub(crate) struct UdIface {
    driver: Driver,
    caps: Caps,
    address: Vec<u8>,
    port: Arc<Port>,
    /// How many more events the last batch of completions may give; `None` between rounds.
    budget: Option<usize>,
    /// How many more batches this round may take; 0 once it has emptied the completion queue.
    batches: u32,
    rounds: u32,
    /// How many messages wait for the doorbell; `None` if none was sent since the last poll.
    chained: Option<u32>,
    /// The last event, which the caller borrows.
    current: Option<Notice<Datagram>>,
    /// Its messages that have not been handed out, if it is a packet of several.
    unread: Span,
}

impl UdIface {
    pub(crate) fn open(port: &Arc<Port>, options: &Options, params: &IfaceParams) -> Result<Self> {
        if !(0.0..1.0).contains(&options.drop_rate) {
            let message =
                format!("UCX_UD_DROP_RATE cannot be {}: it takes from 0 to below 1", options.drop_rate);
            return Err(Error::new(Status::InvalidParam, message));
        }
        let card = Card::open(port, options)?;
        let origin = Origin { port: port.address, qp: card.qp.number().into() };
        let address = Address { origin, secret: host::secret(), host: host::name().into() };
        // Far beyond any run, yet safe to add to.
        let nanos = |time: Duration| time.as_nanos().min((Time::MAX / 8).into()) as Time;
        let timeout = options.timeout.unwrap_or(params.peer_timeout);
        let timing = Timing { timeout: nanos(timeout).max(1_000_000), min_wait: nanos(options.min_wait) };
        let device = Lossy::new(card, options.drop_rate, u64::from_ne_bytes(host::secret()));
        let engine = Engine::new(device, address.clone(), timing, u128::from_ne_bytes(host::secret()));
        Ok(Self {
            driver: Driver::start(engine, port, params.may_arm(), timeout)?,
            caps: caps(port),
            address: address.pack(),
            port: port.clone(),
            budget: None,
            batches: 0,
            rounds: 0,
            chained: None,
            current: None,
            unread: Span::EMPTY,
        })
    }

    /// Runs `act` at the present time, and sends at once what it calls for.
    fn at_once<T>(&mut self, act: impl FnOnce(&mut Core) -> T) -> T {
        let mut core = self.driver.lock();
        core.read_clock();
        let outcome = act(&mut core);
        core.transmit();
        drop(core);
        self.driver.posted();
        outcome
    }

    /// Takes the round's next notice, and says where a message's bytes are.
    #[inline]
    fn advance(&mut self) -> Option<Span> {
        let (mut core, mut emptied) = (self.driver.lock(), false);
        if let Some(notice) = self.current.take() {
            core.engine.recycle(notice);
        }
        let mut budget = self.budget.take().unwrap_or_else(|| {
            (self.rounds, self.batches) = (self.rounds.wrapping_add(1), Completions::ROUND);
            0
        });
        loop {
            self.current = if budget > 0 { core.engine.next_notice() } else { None };
            if self.current.is_some() || self.batches == 0 {
                break;
            }
            self.chained = None;
            emptied =
                core.pump(self.rounds.is_multiple_of(ROUNDS_PER_LOOK) || self.driver.has_ticked(), true);
            (budget, self.batches) = (core.engine.notices(), if emptied { 0 } else { self.batches - 1 });
        }
        let bytes = self.current.as_ref().map(|notice| match notice {
            Notice::Message(_, Received { payload: Payload::Held(datagram), .. }) => {
                Span::of(&core.card().bytes(datagram)[HEADER_LEN..])
            }
            Notice::Message(_, Received { payload: Payload::Copied(bytes), .. }) => Span::of(bytes),
            _ => Span::EMPTY,
        });
        if bytes.is_some() {
            self.budget = Some(budget - 1);
        } else if self.chained.take().is_some_and(|chained| chained > 0) {
            // What the owner sent in answer to this round's events must not wait for its next visit.
            core.transmit();
        }
        if bytes.is_none() && core.is_unused() {
            self.driver.leave(core);
            return None;
        }
        drop(core);
        // An owner that only hands out events answers no probe, so the background thread must stay on guard.
        if emptied {
            self.driver.polled();
        } else {
            self.driver.posted();
        }
        bytes
    }
}

fn caps(port: &Port) -> Caps {
    // A whole number of full packets, so that a stream of the longest messages wastes none.
    let mtu = port.address.mtu();
    let max_send = (mtu - HEADER_LEN) * (MAX_MESSAGE / mtu);
    // The receiver copies each packet out of its buffer, and a zero-copy send waits for an acknowledgement.
    let costs = Costs {
        latency: 1100.0,
        overhead: 100.0,
        copy_bandwidth: port.bandwidth.min(4.0),
        zcopy_overhead: 400.0,
        zcopy_bandwidth: (port.bandwidth * 0.9).min(7.0),
    };
    Caps {
        transport: Transport::Ud,
        device: port.name.clone(),
        features: Features::DATAGRAMS,
        max_send,
        max_zcopy: max_send,
        max_rma: 0,
        max_unregistered: 0,
        costs,
    }
}

impl Iface for UdIface {
    type Ep<'a> = UdEp<'a>;

    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn reach(&self, address: &[u8]) -> Result<Distance> {
        self.port.reach(&Address::unpack(address)?.origin.port)
    }

    fn connect(&mut self, address: &[u8], greeting: &[u8]) -> Result<EpId> {
        let address = Address::unpack(address)?;
        check_greeting(greeting)?;
        let outcome = self.at_once(|core| match core.failure.clone() {
            Some(failure) => Err(failure.context(core.card().name())),
            None => core.engine.connect(address, greeting).map(EpId),
        });
        self.driver.note_use();
        outcome
    }

    #[inline]
    fn ep(&mut self, id: EpId) -> UdEp<'_> {
        UdEp { iface: self, id }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        if !self.driver.is_used() {
            return None;
        }
        let bytes = if self.unread.is_empty() { self.advance()? } else { self.unread };
        Some(match self.current.as_ref()? {
            &Notice::Message(EpId(id), Received { packed, .. }) => {
                // SAFETY: the bytes are the notice's, which only a later poll recycles.
                let mut data = unsafe { bytes.as_slice() };
                if packed {
                    let (first, rest) = framing::split(data).expect("it was checked as it arrived");
                    (data, self.unread) = (first, Span::of(rest));
                }
                Event::Message { ep: EpId(id), data, rest: 0 }
            }
            notice => notice.as_event(),
        })
    }

    fn sense(&mut self) -> Option<bool> {
        (!self.driver.is_used()).then_some(false)
    }

    fn peer(&self, id: EpId) -> Option<String> {
        self.driver.lock().engine.peer(id.0).map(|origin| origin.to_string())
    }

    fn arm(&mut self) -> Result<Arm> {
        // A wake-up must find a new round, and not the empty end of an old one.
        (self.budget, self.chained) = (None, None);
        if self.unread.is_empty() || self.driver.signal().is_none() {
            self.driver.arm()
        } else {
            Ok(Arm::Busy)
        }
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.driver.signal().map(AsFd::as_fd)
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let mut core = self.driver.lock();
        let (mut counters, counts) = (core.card().counters(), core.engine.counts());
        counters.extend([
            ("retransmits", counts.retransmits),
            ("acks", counts.acks),
            ("probes", counts.probes),
            ("duplicates", counts.duplicates),
            ("stale_packets", counts.stale),
            ("invalid_packets", counts.invalid),
            ("dropped_on_purpose", core.engine.device().dropped),
        ]);
        counters
    }
}

pub(crate) struct UdEp<'a> {
    iface: &'a mut UdIface,
    id: EpId,
}

/// The locked core, for one post.
struct Poster<'a> {
    core: MutexGuard<'a, Core>,
    /// Dropped after the lock.
    _posted: Posted<'a>,
    chained: &'a mut Option<u32>,
    /// Whether the post rings the doorbell.
    rings: bool,
}

/// Tells the driver of a post.
struct Posted<'a>(&'a Driver);

impl Drop for Posted<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.posted();
    }
}

impl<'a> Poster<'a> {
    #[inline]
    fn new(UdIface { driver, chained, .. }: &'a mut UdIface, token: Token) -> Self {
        // A post that asks for no completion cannot wait for a poll.
        let rings = token == Token::NONE || chained.is_none_or(|chained| chained + 1 >= CHAIN);
        Self { core: driver.lock(), _posted: Posted(driver), chained, rings }
    }

    /// Rings the doorbell, or counts a post that waits for it.
    #[inline]
    fn finish(&mut self, is_full: bool) {
        if self.rings || is_full {
            self.core.read_clock();
            self.core.transmit();
            *self.chained = Some(0);
        } else {
            *self.chained = self.chained.map(|chained| chained + 1);
        }
    }
}

pub(crate) struct UdSlot<'a> {
    poster: Poster<'a>,
    /// `None` once it has been committed.
    room: Option<Room>,
    token: Token,
}

impl Slot for UdSlot<'_> {
    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        self.room.as_mut().map_or(&mut [], Room::bytes)
    }

    fn commit(mut self, len: usize) -> Post {
        check_commit(len, self.bytes().len());
        let (token, post) =
            if self.poster.rings { (Token::NONE, Post::Done) } else { (self.token, Post::InFlight) };
        self.poster.core.engine.commit(self.room.take().expect("a slot is committed once"), len, token);
        self.poster.finish(false);
        post
    }
}

impl Drop for UdSlot<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(room) = self.room.take() {
            self.poster.core.engine.unreserve(room);
        }
    }
}

impl<'a> Ep for UdEp<'a> {
    type Slot = UdSlot<'a>;

    #[inline]
    fn reserve(self, len: usize, token: Token) -> Result<Option<UdSlot<'a>>, Status> {
        if len > self.iface.caps.max_send {
            return Err(Status::InvalidParam);
        }
        let mut poster = Poster::new(self.iface, token);
        let room = poster.core.engine.reserve(self.id.0, len)?;
        if room.is_none() {
            poster.finish(true);
            return Ok(None);
        }
        Ok(Some(UdSlot { poster, room, token }))
    }

    fn is_connected(&mut self) -> bool {
        self.iface.at_once(|core| core.engine.is_connected(self.id.0))
    }

    unsafe fn send_zcopy(&mut self, header: &[u8], payload: Local<'_>, token: Token) -> Result<Post, Status> {
        let Local { span, key, .. } = payload;
        let fits = header.len() <= Caps::MAX_HEADER && span.len() <= self.iface.caps.max_zcopy - header.len();
        let key = key.or(span.is_empty().then_some(0)).filter(|_| fits).ok_or(Status::InvalidParam)?;
        let mut poster = Poster::new(self.iface, token);
        // SAFETY: the caller keeps the payload readable, unchanged and registered until `token` completes.
        let post = unsafe { poster.core.engine.send_zcopy(self.id.0, header, Buffer { span, key }, token) }?;
        poster.finish(post == Post::Full);
        Ok(post)
    }

    fn flush(&mut self, token: Token) -> Result<Post, Status> {
        if self.iface.driver.lock().engine.is_flushed(self.id.0) {
            return Ok(Post::Done);
        }
        self.iface.at_once(|core| core.engine.flush(self.id.0, token))
    }

    fn close(&mut self) {
        if matches!(self.iface.current, Some(Notice::Message(EpId(id), _)) if id == self.id.0) {
            self.iface.unread = Span::EMPTY;
        }
        self.iface.at_once(|core| core.engine.close(self.id.0));
    }
}
