//! A datagram queue pair with its receive buffers and its send slots. Nothing here is reliable.
//!
//! Sends are numbered by tickets, and finish in that order. Fewer than half of the slots are ever left
//! without a signalled send behind them, so a full queue always frees itself. A queue pair that fails is started again
//! under the same number, so the address that peers hold stays good.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::address::{Link, PortAddress};
use super::buffers::Slab;
use super::completions::{Completions, explain};
use super::port::Port;
use super::resolver::Route;
use super::verbs::{AsyncEvent, Completion, Cq, Qp, QpSizes, Receive, Sge, Work};

/// The same for all our queue pairs: it keeps out other programs' datagrams, and is no secret.
const QKEY: u32 = 0x7275_6378;
/// Every datagram is received behind room for a global route header.
const GRH_LEN: usize = 40;
/// Marks the id of a send.
const SEND: u64 = 1 << 63;

/// The ticket of a send that would fail again, and why.
pub(crate) type Blame = (u64, Error);

/// A peer's datagram queue pair.
#[derive(Clone)]
pub(crate) struct Destination {
    pub route: Arc<Route>,
    pub qp: u32,
}

/// A datagram that has arrived. It holds a receive buffer until [`DatagramQp::release`].
#[derive(Debug)]
#[must_use]
pub(crate) struct Datagram {
    /// The number of the queue pair that sent it.
    pub source_qp: u32,
    source_lid: u16,
    slot: usize,
    len: usize,
}

/// How large a [`DatagramQp`] should be. Its completion queue needs room for `sends + receives`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DatagramSizes {
    pub sends: u32,
    pub receives: u32,
    /// The most bytes that one send copies.
    pub head_len: usize,
}

/// Totals of what was asked of a device.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PostCounts {
    pub work_requests: u64,
    pub doorbells: u64,
    pub signalled: u64,
}

impl PostCounts {
    /// Counts one doorbell.
    #[inline]
    pub fn count(&mut self, work_requests: u64, signalled: bool) {
        self.work_requests += work_requests;
        self.doorbells += 1;
        self.signalled += u64::from(signalled);
    }

    /// As [`Iface::counters`](crate::Iface::counters) gives them.
    pub fn named(self) -> Vec<(&'static str, u64)> {
        vec![
            ("work_requests", self.work_requests),
            ("doorbells", self.doorbells),
            ("signalled", self.signalled),
        ]
    }
}

/// A datagram queue pair. It comes first, so that it is destroyed before what it uses.
pub(crate) struct DatagramQp {
    qp: Qp,
    port: Arc<Port>,
    /// The entry of the P_Key table that it was started with.
    pkey_index: u16,
    heads: Slab,
    /// The route of each send from ticket `finished` on, posted or not.
    routes: VecDeque<Arc<Route>>,
    finished: u64,
    unposted: Vec<Work>,
    unsignalled: usize,
    receives: Slab,
    released: Vec<Receive>,
    /// For each receive buffer, whether a [`Datagram`] has it.
    held: Box<[bool]>,
    halted: bool,
    /// How often it has failed, and been started again.
    pub restarts: u64,
    /// It has failed at a send for no reason that the device or the port gave.
    is_suspect: bool,
    pub counts: PostCounts,
}

impl DatagramQp {
    /// A queue pair with all its receives posted. `sizes` must be within the device's limits.
    pub fn new(port: &Arc<Port>, cq: &Arc<Cq>, sizes: DatagramSizes) -> Result<Self> {
        let DatagramSizes { sends, receives, head_len } = sizes;
        let qp = Qp::datagram(
            cq,
            QpSizes { sends, receives, sges: port.device.limits.max_sge.min(2), inline: 128 },
        )?;
        let QpSizes { sends, receives, .. } = qp.sizes;
        let mut this = Self {
            qp,
            port: port.clone(),
            pkey_index: port.pkey_index,
            heads: Slab::new(&port.device, head_len, sends as usize)?,
            routes: VecDeque::new(),
            finished: 0,
            unposted: Vec::new(),
            unsignalled: 0,
            // A datagram that is too long for its buffer would break the queue pair.
            receives: Slab::new(&port.device, GRH_LEN + port.link_mtu, receives as usize)?,
            released: Vec::new(),
            held: vec![false; receives as usize].into(),
            halted: true,
            restarts: 0,
            is_suspect: false,
            counts: PostCounts::default(),
        };
        // These never hold more, so no send has to allocate.
        this.routes.try_reserve_exact(sends as usize).map_err(|_| Status::NoMemory)?;
        this.unposted.try_reserve_exact(sends as usize).map_err(|_| Status::NoMemory)?;
        this.start().map(|()| this)
    }

    /// Starts a queue pair that is halted, and posts every receive buffer that is not held.
    fn start(&mut self) -> Result<()> {
        self.pkey_index = self.port.present_pkey_index().unwrap_or(self.pkey_index);
        self.qp.start(self.port.number, self.pkey_index, QKEY)?;
        (self.halted, self.unsignalled) = (false, 0);
        self.released.clear();
        for slot in 0..self.held.len() {
            if !self.held[slot] {
                self.release_slot(slot);
            }
        }
        self.refill()
    }

    /// The number that peers send to.
    pub fn number(&self) -> u32 {
        self.qp.number
    }

    pub fn is_halted(&self) -> bool {
        self.halted
    }

    /// How many more sends can be pushed.
    #[inline]
    pub fn room(&self) -> usize {
        if self.halted { 0 } else { self.qp.sizes.sends as usize - self.routes.len() }
    }

    /// The device is done with every send whose ticket is below this.
    #[inline]
    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// Queues a datagram of the parts of `head`, which are copied, for the next [`ring`](Self::ring).
    /// Returns its ticket, or `None` without room or an address handle. It must fit the path's MTU.
    #[inline]
    pub fn push(&mut self, to: &Destination, head: &[&[u8]]) -> Option<u64> {
        // SAFETY: there is no payload.
        unsafe { self.push_with(to, head, Sge::default()) }
    }

    /// The same, followed by `payload`, which is not copied. Both together need a device that takes two SGEs.
    ///
    /// # Safety
    /// The payload stays readable and registered until its ticket has finished, or `self` is dropped.
    #[inline]
    pub unsafe fn push_with(&mut self, to: &Destination, head: &[&[u8]], payload: Sge) -> Option<u64> {
        let handle = to.route.handle().filter(|_| self.room() > 0)?;
        let ticket = self.finished + self.routes.len() as u64;
        let buffer = self.heads.buffer((ticket % u64::from(self.qp.sizes.sends)) as usize);
        // SAFETY: the send that last used this slot has finished.
        let (bytes, mut len) = (unsafe { buffer.span.as_mut_slice() }, 0);
        for part in head {
            bytes[len..len + part.len()].copy_from_slice(part);
            len += part.len();
        }
        let mut work = Work::datagram(handle, to.qp, QKEY).with(buffer.sge(len)).with(payload);
        work.set_id(SEND | ticket);
        work.inline_up_to(self.qp.max_inline);
        self.unposted.push(work);
        self.routes.push_back(to.route.clone());
        Some(ticket)
    }

    /// Posts what was pushed, with one doorbell. With `signal`, a completion will say that all of it finished.
    ///
    /// # Errors
    /// If the device refuses, after which the queue pair is of no use.
    #[inline]
    pub fn ring(&mut self, signal: bool) -> Result<()> {
        let count = self.unposted.len();
        let Some(last) = self.unposted.last_mut() else { return Ok(()) };
        self.unsignalled += count;
        let signal = signal || self.unsignalled >= self.qp.sizes.sends as usize / 2;
        if signal {
            last.signal();
            self.unsignalled = 0;
        }
        self.counts.count(count as u64, signal);
        // SAFETY: heads and routes are kept until their tickets finish, and payloads by the caller.
        let posted = unsafe { self.qp.post(&mut self.unposted) };
        self.unposted.clear();
        posted.map_err(|cause| Error::os("cannot post a datagram", cause))
    }

    /// Accounts for one of this queue pair's completions, and gives the datagram if it is an arrival.
    /// A send that failed has finished, like one that the network lost. After any failure, [`recover`](Self::recover).
    #[inline]
    pub fn complete(&mut self, completion: &Completion) -> Option<Datagram> {
        if completion.id() & SEND != 0 {
            let finished = (completion.id() & !SEND) + 1;
            self.routes.drain(..finished.saturating_sub(self.finished) as usize);
            self.finished = self.finished.max(finished);
            return None;
        }
        let slot = completion.id() as usize;
        if completion.succeeded() {
            self.held[slot] = true;
            let len = completion.received().saturating_sub(GRH_LEN);
            return Some(Datagram {
                source_qp: completion.source_qp(),
                source_lid: completion.source_lid(),
                slot,
                len,
            });
        }
        // A queue pair that has failed would flush the buffer again at once, for ever.
        if !completion.was_flushed() {
            self.release_slot(slot);
        }
        None
    }

    /// Makes later sends work after `completion`, which came from `completions`, has failed. If a send was itself at
    /// fault, returns its ticket and its error.
    ///
    /// # Errors
    /// If the queue pair cannot be started again.
    #[cold]
    pub fn recover(
        &mut self,
        completion: &Completion,
        completions: &mut Completions,
    ) -> Result<Option<Blame>> {
        let (is_send, is_software) = (completion.id() & SEND != 0, self.port.device.limits.is_software);
        // A card stops only the send queue, and flushes what was behind the failure. Soft-RoCE fails the whole queue pair,
        // and may report even the send at fault as flushed.
        if self.halted || is_send == completion.was_flushed() && !(is_send && is_software) {
            return Ok(None);
        }
        let mut send = is_send.then_some(*completion);
        if !is_send || self.qp.resume().is_err() {
            send = send.or(self.restart_after(&explain(&self.port, completion), completions)?);
        }
        Ok(send.and_then(|send| self.blame(&send)))
    }

    /// Acts on one of the device's events. A port that is down only loses datagrams.
    ///
    /// # Errors
    /// As for [`recover`](Self::recover), whose result this gives too.
    #[cold]
    pub fn hear(&mut self, event: AsyncEvent, completions: &mut Completions) -> Result<Option<Blame>> {
        match event {
            _ if self.halted => Ok(None),
            AsyncEvent::QpFailed(qp, why) if qp == self.number() => {
                let send = self.restart_after(&Error::new(Status::Io, why), completions)?;
                Ok(send.and_then(|send| self.blame(&send)))
            }
            // The queue pair knows only its P_Key's place in the table.
            AsyncEvent::PortChanged(port)
                if port == self.port.number
                    && self.port.present_pkey_index().is_ok_and(|index| index != self.pkey_index) =>
            {
                self.restart(completions).map(|_| None)
            }
            _ => Ok(None),
        }
    }

    /// As [`restart`](Self::restart), for a queue pair that has failed.
    fn restart_after(&mut self, cause: &Error, completions: &mut Completions) -> Result<Option<Completion>> {
        let send = self.restart(completions).map_err(|error| error.context(cause))?;
        self.restarts += 1;
        if self.restarts.is_power_of_two() {
            ucs::warn!("{} has started its datagram queue pair again: {cause}", self.port.name);
        }
        Ok(send)
    }

    /// Why a send that failed would fail again, unless it may only have been lost.
    fn blame(&mut self, send: &Completion) -> Option<Blame> {
        let ticket = send.id() & !SEND;
        if send.blames_request() {
            return Some((ticket, explain(&self.port, send)));
        }
        // Only Soft-RoCE reports a send at fault as flushed. The first time may be a link that is going down.
        let is_unexplained =
            send.was_flushed() && self.port.device.limits.is_software && self.port.trouble().is_none();
        let is_again = is_unexplained && self.is_suspect;
        self.is_suspect = is_unexplained && !is_again;
        let message = "the queue pair keeps failing at this send; likely cause: its buffer is not registered, or there is no \
                       route to the peer";
        is_again.then(|| (ticket, Error::new(Status::Io, message)))
    }

    /// Loses every datagram that is on its way in or out. Returns the first send among them that had failed.
    pub fn restart(&mut self, completions: &mut Completions) -> Result<Option<Completion>> {
        self.halt();
        // Soft-RoCE finds its place in the send queue only in a reset that finds the queue empty.
        self.qp.reset()?;
        let (mut failed_send, mut is_emptied) = (None, false);
        while !is_emptied {
            is_emptied = completions.fill()?;
            while let Some(it) = completions.pop() {
                failed_send = failed_send.or((it.id() & SEND != 0 && !it.succeeded()).then_some(it));
            }
        }
        self.start().map(|()| failed_send)
    }

    #[inline]
    pub fn bytes(&self, datagram: &Datagram) -> &[u8] {
        // SAFETY: the buffer is not posted while its `Datagram` exists.
        unsafe { self.receives.buffer(datagram.slot).span.slice(GRH_LEN, datagram.len).as_slice() }
    }

    /// Whether the network's own headers say that `datagram` came from `port`.
    #[inline]
    pub fn came_from(&self, datagram: &Datagram, port: &PortAddress) -> bool {
        // SAFETY: the buffer is not posted while its `Datagram` exists.
        let header = unsafe { self.receives.buffer(datagram.slot).span.slice(0, GRH_LEN).as_slice() };
        match port.link() {
            Some(Link::InfiniBand) => datagram.source_lid == port.lid.get(),
            // An IPv4 header takes the second half of the room.
            Some(Link::RoceV2) if port.ip().is_ipv4() => header[32..36] == port.gid[12..],
            _ => header[8..24] == port.gid,
        }
    }

    /// Stops, so that every ticket has finished. Datagrams that are held stay readable.
    pub fn halt(&mut self) {
        // Only a device that has died refuses, and that reads nothing either.
        let _ = self.qp.reset();
        self.finished += self.routes.drain(..).len() as u64;
        self.unposted.clear();
        self.halted = true;
    }

    /// Hands a datagram's buffer to the next [`refill`](Self::refill).
    #[inline]
    pub fn release(&mut self, datagram: Datagram) {
        self.held[datagram.slot] = false;
        self.release_slot(datagram.slot);
    }

    #[inline]
    fn release_slot(&mut self, slot: usize) {
        let buffer = self.receives.buffer(slot);
        self.released.push(Receive::new(slot as u64, Sge::new(buffer.span, buffer.key)));
    }

    /// Posts the released buffers again, as one chain.
    ///
    /// # Errors
    /// As for [`ring`](Self::ring).
    #[inline]
    pub fn refill(&mut self) -> Result<()> {
        if self.released.is_empty() || self.halted {
            return Ok(());
        }
        // SAFETY: nothing reads a released buffer, and the slab outlives the queue pair.
        let posted = unsafe { self.qp.post_receives(&mut self.released) };
        self.released.clear();
        posted.map_err(|cause| Error::os("cannot post receives for datagrams", cause))
    }
}
