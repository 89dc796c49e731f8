//! The interface: its rounds of polling, its sleep, and its last effort to deliver when it is dropped.
//!
//! A round first does what endpoints have asked for and takes one batch of completions, and then hands out
//! events. It repeats that while batches are full. At its end it posts what was chained meanwhile. While there is no
//! mail, it takes no lock and reads no clock. While there are no queue pairs either, it does not poll the device.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ucs::mem::Span;
use ucs::slots::SlotId;
use ucs::sys::background::{Wait, Watch};
use ucs::sys::poller::{Interest, Poller};
use ucs::{Error, Result, Status};

use super::carrier::check_kinds;
use super::connector::Connector;
use super::dispatcher::Dispatcher;
use super::endpoint::{Endpoint, Phase};
use super::exit::{Exit, FAREWELL};
use super::factory::Factory;
use super::handshake::Peer;
use super::options::{Options, Sizes, Timing};
use super::packet::{MAX_MESSAGE, MAX_PACKET};
use super::post::RcEp;
use super::receive::ReceiveQueue;
use super::send_queue::SEND;
use super::sender::Sender;
use super::table::Table;
use super::work_lists::Common;
use crate::common::{Notice, no_wakeup};
use crate::ib::buffers::BufferPool;
use crate::ib::completions::Completions;
use crate::ib::port::Port;
use crate::ib::verbs::{Completion, Process, Qp, QpSizes, Receive};
use crate::ib::{exit, framing, memlock};
use crate::iface::check_greeting;
use crate::{Arm, Caps, Costs, Distance, EpId, Event, Features, Iface, IfaceParams, Transport};

/// The most events in a round, besides its messages.
const MAX_NOTICES: u32 = 1024;
/// Each SGE takes 16 bytes of every request in a queue, and with this many a request still fits in 256.
const MAX_SGES: u32 = 12;

/// A packet whose messages are being handed out.
struct Reading {
    ep: SlotId,
    buffer: u64,
    rest: Span,
}

/// Reliable connections on one port.
pub(crate) struct RcIface {
    /// These two come first, so that the background thread has let go before anything else is dropped.
    connector: Connector,
    /// Raises the mailbox's flag at `next_tick`.
    timer: Watch,
    pub(super) table: Table,
    pub(super) caps: Caps,
    completions: Completions,
    /// How many more notices this round may hand out, or `None` between rounds.
    round: Option<u32>,
    /// How many more batches this round may take; 0 once it has emptied the completion queue.
    batches: u32,
    reading: Option<Reading>,
    /// Receive buffers to post again.
    spent: Vec<Receive>,
    timing: Timing,
    next_tick: Option<Instant>,
    /// The last round left no queue pair and no completion. Only mail or a `connect` changes that.
    is_unused: bool,
    /// The completion channel and the mailbox's signal.
    poller: Option<Poller>,
    _exit: Arc<Exit>,
    maker: Process,
}

impl RcIface {
    pub(crate) fn open(port: &Arc<Port>, options: &Options, params: &IfaceParams) -> Result<Self> {
        let (device, mut sizes, timing) = (
            &port.device,
            Sizes::fit(options, port, params.expected_peers)?,
            Timing::new(options, params.peer_timeout, port.device.limits.is_software),
        );
        let completions = Completions::new(device, sizes.send_total + sizes.receives, params.may_arm())?;
        let receives = Arc::new(ReceiveQueue::new(device, &sizes)?);
        let sges = device.limits.max_sge.min(MAX_SGES);
        let wanted = QpSizes { sends: sizes.send_queue, receives: 0, sges, inline: sizes.inline };
        let qp_sizes = Qp::reliable_sizes(completions.cq(), &receives.srq, wanted)?;
        sizes.send_queue = qp_sizes.sends;
        let dispatcher =
            Arc::new(Dispatcher::new(params.may_arm(), [completions.cq().id(), receives.srq.id()])?);
        device.subscribe(Arc::<Dispatcher>::downgrade(&dispatcher));
        let mut poller = None;
        if let (Some(channel), Some(signal)) = (completions.fd(), dispatcher.mailbox.fd()) {
            let poller = poller.insert(Poller::new()?);
            poller.add(channel, 0, Interest::READ)?;
            poller.add(signal, 0, Interest::READ)?;
        }
        let pool = BufferPool::new(device, MAX_PACKET, sizes.send_total as usize)?;
        let sender = Sender {
            events: Default::default(),
            pool,
            sizes,
            outstanding: 0,
            riding: 0,
            counts: Default::default(),
        };
        let (lists, hunger) = Default::default();
        let common =
            Common { sender, lists, port: port.clone(), receives: receives.clone(), hunger, failures: 0 };
        let factory = Factory {
            port: port.clone(),
            cq: completions.cq().clone(),
            receives: receives.clone(),
            sizes: qp_sizes,
            timing,
            rationing: params.rationing,
        };
        let (cq, name) = (completions.cq().clone(), port.name.clone());
        let exit = Arc::new(Exit::new(cq, dispatcher.clone(), name));
        exit::register(Arc::<Exit>::downgrade(&exit));
        let flag = dispatcher.clone();
        Ok(Self {
            timer: Watch::timer(Wait::PARKED, move || {
                flag.mailbox.raise();
                Some(Wait::PARKED)
            })?,
            connector: Connector::start(factory, options.handshake, dispatcher.clone())?,
            table: Table::new(common, dispatcher),
            caps: caps(port),
            completions,
            round: None,
            batches: 0,
            reading: None,
            spent: Vec::new(),
            timing,
            next_tick: None,
            is_unused: true,
            poller,
            _exit: exit,
            maker: Process::current(),
        })
    }

    pub(super) fn close(&mut self, id: SlotId) {
        let Some(ep) = self.table.endpoints.get_mut(id).filter(|ep| !ep.closed) else { return };
        ep.closed = true;
        match ep.phase {
            Phase::Connecting(handshake) if self.connector.withdraw(handshake) => self.table.end(id),
            // Its goodbye must go out even if the owner never polls again.
            Phase::Connecting(_) | Phase::Accepting => {
                self.table.read_mail();
                self.table.service(id);
            }
            _ => self.table.service(id),
        }
    }

    #[inline]
    fn take_batch(&mut self) {
        let lists = &mut self.table.common.lists;
        lists.round = lists.round.wrapping_add(1);
        self.repost_if_due();
        self.table.rebalance_if_due();
        if self.table.dispatcher.mailbox.is_raised() || !self.table.common.lists.parting.is_empty() {
            self.read_mail_and_clock();
        }
        if self.table.has_work() {
            self.table.work();
        }
        self.batches -= 1;
        match self.completions.fill() {
            Ok(false) => return,
            Ok(true) => {}
            Err(error) => self.fail(error),
        }
        self.batches = 0;
        self.table.destroy_drained();
    }

    /// Ends every endpoint, and refuses new ones.
    #[cold]
    fn fail(&mut self, error: Error) {
        self.table.broken.get_or_insert(error);
        self.table.end_all();
    }

    #[inline]
    fn repost_if_due(&mut self) {
        if self.spent.len() >= self.table.common.receives.refill() {
            self.repost();
        }
    }

    fn repost(&mut self) {
        // SAFETY: the events that borrowed these buffers are gone, since `self` is borrowed again.
        if let Err(cause) = unsafe { self.table.common.receives.post(&mut self.spent) } {
            self.fail(Error::os("cannot post receive buffers", cause));
        }
        self.spent.clear();
    }

    /// Reads the mail and the clock.
    #[cold]
    fn read_mail_and_clock(&mut self) {
        self.table.read_mail();
        // Before the clock is read, so that a tick that comes after that raises the flag again.
        self.table.dispatcher.mailbox.lower();
        let now = Instant::now();
        self.table.finish_parting(now);
        if self.next_tick.take_if(|tick| *tick <= now).is_some() {
            self.table.tick();
            memlock::release_stale();
        }
        if self.next_tick.is_none() && !self.table.is_idle() {
            // The workers of a job start together, and should not all probe at the same moments.
            let tick = self.timing.tick() / 256 * fastrand::u32(192..=256);
            self.timer.set(Wait::until(*self.next_tick.insert(now + tick)));
        }
    }

    #[inline]
    fn complete(&mut self, completion: &Completion) {
        let id = self.table.find(completion.qp());
        let Table { endpoints, common, .. } = &mut self.table;
        let ep = id.and_then(|id| endpoints.get_mut(id));
        if completion.id() & SEND != 0 {
            return ep.into_iter().for_each(|ep| ep.complete(completion, common));
        }
        if let Some(ep) = ep {
            if !completion.succeeded() {
                ep.fail_by(completion, common);
            } else if ep.receive(completion.immediate(), common)
                && let Some(rest) = common.receives.buffer(completion.id()).span.get(0, completion.received())
            {
                self.reading = Some(Reading { ep: ep.listing.id, buffer: completion.id(), rest });
                return;
            }
        }
        self.spent.push(common.receives.request(completion.id()));
    }

    /// The next message of the packet being read. After the last, it lets go of the packet.
    #[inline]
    fn read(&mut self) -> Option<(SlotId, Span)> {
        let reading = self.reading.as_mut()?;
        let Table { endpoints, common, .. } = &mut self.table;
        if let Some(ep) = endpoints.get_mut(reading.ep).filter(|ep| !ep.closed) {
            // SAFETY: the device has finished with the buffer, and it is not posted again before it is spent.
            match framing::split(unsafe { reading.rest.as_slice() }) {
                Some((message, rest)) => {
                    reading.rest = Span::of(rest);
                    return Some((reading.ep, Span::of(message)));
                }
                None if reading.rest.is_empty() => ep.consume(common),
                None => ep.reject(common),
            }
        }
        self.spent.push(common.receives.request(reading.buffer));
        self.reading = None;
        None
    }
}

fn caps(port: &Port) -> Caps {
    let limits = &port.device.limits;
    let mut features = Features::empty();
    features.set(Features::RMA | Features::CHECKED_RMA, limits.reads > 0);
    features.set(Features::ATOMIC, limits.atomics);
    Caps {
        transport: Transport::Rc,
        device: port.name.clone(),
        features,
        max_send: MAX_MESSAGE,
        max_zcopy: if limits.max_sge >= 2 { MAX_MESSAGE } else { 0 },
        max_rma: port.max_transfer,
        max_unregistered: MAX_MESSAGE.min(port.max_transfer),
        costs: Costs {
            latency: 1000.0,
            overhead: 75.0,
            // The copy at each end takes its turn with the wire.
            copy_bandwidth: 1.0 / (1.0 / port.bandwidth + 1.0 / 10.0),
            zcopy_overhead: 150.0,
            zcopy_bandwidth: port.bandwidth,
        },
    }
}

impl Iface for RcIface {
    type Ep<'a> = RcEp<'a>;

    #[inline]
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        self.connector.own.to_address()
    }

    fn reach(&self, address: &[u8]) -> Result<Distance> {
        let peer = Peer::from_address(address)?.contact;
        let distance = self.table.common.port.reach(&peer.port)?;
        check_kinds(&self.connector.own.contact, &peer).map(|()| distance)
    }

    fn connect(&mut self, address: &[u8], greeting: &[u8]) -> Result<EpId> {
        check_greeting(greeting)?;
        let peer = Peer::from_address(address)?;
        if let Some(obstacle) = self.table.common.port.address.obstacle(&peer.contact.port) {
            return Err(Error::new(Status::Unreachable, obstacle));
        }
        if let Some(error) = &self.table.broken {
            return Err(error.clone().context(&self.caps.device));
        }
        if !self.table.reserve() {
            return Err(Status::NoMemory.into());
        }
        self.is_unused = false;
        let id = self.table.endpoints.next_id();
        let handshake = self.connector.connect(id, &peer, greeting)?;
        Ok(EpId(self.table.endpoints.insert(Endpoint::new(id, peer, Phase::Connecting(handshake), None))))
    }

    #[inline]
    fn ep(&mut self, id: EpId) -> RcEp<'_> {
        RcEp { iface: self, id: id.0 }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        if self.round.is_none() {
            if self.is_unused && !self.table.dispatcher.mailbox.is_raised() {
                return None;
            }
            self.is_unused = false;
            (self.round, self.batches) = (Some(MAX_NOTICES), Completions::ROUND);
            self.take_batch();
        }
        loop {
            if !self.table.common.sender.events.is_empty() {
                self.round = self.round?.checked_sub(1);
                self.round?;
                let notice = self.table.common.sender.events.pop()?;
                if let Notice::Ended(ep, _) = notice {
                    self.table.endpoints.remove(ep.0);
                }
                return Some(self.table.common.sender.events.lend(notice));
            }
            if let Some((ep, message)) = self.read() {
                // SAFETY: its buffer is posted again only by a later call, when the event is gone.
                return Some(Event::Message { ep: EpId(ep), data: unsafe { message.as_slice() }, rest: 0 });
            }
            self.repost_if_due();
            let Some(completion) = self.completions.pop() else {
                if self.batches > 0 {
                    self.take_batch();
                    continue;
                }
                (self.round, self.is_unused) = (None, self.table.is_idle());
                // What the owner chained during this round must not wait for its next visit.
                if !self.table.common.lists.due.is_empty() {
                    self.table.work();
                }
                return None;
            };
            self.complete(&completion);
        }
    }

    fn sense(&mut self) -> Option<bool> {
        (self.round.is_none() && self.is_unused && !self.table.dispatcher.mailbox.is_raised())
            .then_some(false)
    }

    fn peer(&self, id: EpId) -> Option<String> {
        Some(self.table.endpoints.get(id.0)?.peer.port.to_string())
    }

    fn arm(&mut self) -> Result<Arm> {
        if self.poller.is_none() {
            return Err(no_wakeup());
        }
        // The owner hears of a failure from its endpoints.
        let armed = self.completions.arm().unwrap_or_else(|error| {
            self.fail(error);
            Arm::Armed
        });
        // Whatever is left of this round can start the next, which then looks at the device and the clock.
        self.round = None;
        let Table { dispatcher, common, .. } = &self.table;
        dispatcher.mailbox.raise();
        let unread = self.reading.as_ref().is_some_and(|reading| !reading.rest.is_empty());
        if armed == Arm::Busy || unread || !common.sender.events.is_empty() || dispatcher.mailbox.len() > 0 {
            return Ok(Arm::Busy);
        }
        // Peers may be waiting for the buffers and credits that this frees.
        self.read();
        if !self.spent.is_empty() {
            self.repost();
        }
        self.table.work();
        Ok(if self.table.has_work() || !self.table.common.sender.events.is_empty() {
            Arm::Busy
        } else {
            Arm::Armed
        })
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.poller.as_ref().map(AsFd::as_fd)
    }

    fn deadline(&self) -> Option<Instant> {
        self.next_tick.into_iter().chain(self.table.common.lists.parting.front().map(|&(time, _)| time)).min()
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let mut counters = self.table.common.sender.counts.named();
        counters.push(("receive_buffers", self.table.common.receives.len() as u64));
        counters.push(("failed_queue_pairs", self.table.common.failures));
        counters.push(self.completions.yields());
        counters
    }
}

impl Drop for RcIface {
    /// Closes every endpoint, and waits until the peers' devices have what was posted.
    ///
    /// Every packet has a buffer waiting for it, so the device reports within half the timeout, whatever a peer does.
    fn drop(&mut self) {
        if !self.maker.is_current() {
            return;
        }
        let mut last_busy = Instant::now();
        for turn in 0_u64.. {
            for index in 0..self.table.endpoints.positions() {
                self.table.endpoints.id_at(index).into_iter().for_each(|id| self.close(id));
            }
            let now = Instant::now();
            while self.poll().is_some() {}
            let mut links = self.table.endpoints.iter().filter_map(|(_, ep)| ep.link.as_ref());
            if links.any(|link| link.queue.shared.is_delivering()) {
                last_busy = now;
            } else if self.table.endpoints.is_empty() || now > last_busy + FAREWELL {
                break;
            }
            if turn < 100 {
                thread::yield_now();
            } else {
                thread::sleep(Duration::from_micros(200));
            }
        }
        self.table.dispatcher.forget_all();
    }
}
