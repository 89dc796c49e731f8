//! A TCP interface: rounds of polling, and sleep.
//!
//! A round starts with all its reads, and then gives out the events that were queued by then, so it is
//! bounded whatever the owner posts meanwhile. Held sends are written when a round starts or ends.

use std::os::fd::BorrowedFd;
use std::time::Instant;
use std::{mem, process};

use rustix::io::Errno;
use ucs::sys::poller::Interest;
use ucs::{Error, Result};

use super::Options;
use super::address::Address;
use super::device::Device;
use super::ep::TcpEp;
use super::epoll::EpollSet;
use super::frame::{Frame, MAX_FRAME, MAX_SEND, TooLong};
use super::handshake::Handshaker;
use super::shared::Shared;
use super::table::{Connection, Table};
use crate::common::{Notice, no_wakeup};
use crate::{Arm, Caps, Distance, EpId, Event, Features, Iface, IfaceParams, Lull, Transport};

pub(crate) struct TcpIface {
    /// There may be something to do even with no alert from the epoll set.
    is_awake: bool,
    /// How many events this round has yet to give out; `None` between rounds.
    due: Option<usize>,
    shared: Shared,
    table: Table,
    ready: Vec<(EpId, Interest)>,
    handshaker: Handshaker,
    caps: Caps,
    wakeup: bool,
    maker: u32,
}

impl TcpIface {
    pub(super) fn open(device: &Device, options: &Options, params: &IfaceParams) -> Result<Self> {
        let handshaker = Handshaker::open(device, options, params)?;
        Ok(Self {
            is_awake: false,
            due: None,
            shared: Shared::new(EpollSet::new(
                handshaker.mailbox.fd().expect("the mailbox was made with one"),
            )?)?,
            table: Table::default(),
            ready: Vec::new(),
            handshaker,
            caps: Caps {
                transport: Transport::Tcp,
                device: device.name.clone(),
                features: Features::PLACEMENT,
                max_send: MAX_SEND,
                max_zcopy: MAX_FRAME,
                max_rma: 0,
                max_unregistered: 0,
                costs: device.costs(),
            },
            wakeup: params.may_arm(),
            maker: process::id(),
        })
    }

    #[inline]
    fn end_burst(&mut self) {
        let shared = &mut self.shared;
        shared.burst += 1;
        while let Some(id) = shared.held.pop() {
            if let Some(stream) = self.table.stream(id) {
                stream.sender.release(&stream.wire, shared);
                stream.touch(shared);
            }
        }
    }

    fn start_round(&mut self) -> usize {
        self.is_awake = true;
        self.end_burst();
        let shared = &mut self.shared;
        (shared.is_armed, shared.received_before) = (false, shared.counters.received);
        if shared.epoll.sweep(&mut self.ready) {
            self.table.read_mail(&self.handshaker, shared);
        }
        for (id, ready) in self.ready.drain(..) {
            let Some(stream) = self.table.stream(id) else { continue };
            if let Err(error) = stream.serve(shared, ready) {
                self.table.fail(shared, id, error);
            } else if shared.epoll.has_cooled(&stream.entry) {
                stream.cool(shared);
            }
        }
        if !shared.flushing.is_empty() {
            self.look_at_flushes();
        }
        self.shared.events.len()
    }

    #[inline(never)]
    fn look_at_flushes(&mut self) {
        let (mut flushing, now) = (mem::take(&mut self.shared.flushing), Instant::now());
        flushing.retain(|&id| {
            self.table
                .stream(id)
                .is_some_and(|stream| stream.sender.look_at_flushes(&stream.wire, &mut self.shared, now))
        });
        self.shared.flushing = flushing;
    }

    fn end_round(&mut self) {
        self.due = None;
        self.end_burst();
        self.is_awake =
            !self.shared.events.is_empty() || !self.shared.flushing.is_empty() || self.shared.epoll.is_busy();
        if !self.is_awake {
            self.shared.recv_buffers.trim();
            self.shared.send_buffers.trim();
        }
    }

    #[inline(never)]
    fn next_event(&mut self) -> Option<Event<'_>> {
        let mut due = self.due.unwrap_or_else(|| self.start_round());
        while let Some(front) = self.shared.events.front().filter(|_| due > 0) {
            if let &Notice::Message(ep, ()) = front {
                let frame = self.next_frame(ep);
                // The notice stays while more messages may follow.
                if frame.as_ref().is_none_or(|frame| frame.rest > 0) {
                    self.shared.events.pop();
                    due -= 1;
                }
                let Some(Frame { data, rest }) = frame else { continue };
                self.due = Some(due);
                return Some(Event::Message { ep, data: self.table.stream(ep)?.receiver.bytes(data), rest });
            }
            due -= 1;
            self.due = Some(due);
            let notice = match self.shared.pop()? {
                Notice::Writable(ep) if self.table.stream(ep).is_none() => continue,
                Notice::Ended(ep, _) => Notice::Ended(ep, self.remove(ep)),
                notice => notice,
            };
            return Some(self.shared.events.lend(notice));
        }
        self.end_round();
        None
    }

    #[inline]
    fn next_frame(&mut self, id: EpId) -> Option<Frame> {
        let stream = self.table.stream(id)?;
        match stream.receiver.next(&stream.wire, &mut self.shared) {
            Ok(frame) => frame,
            Err(TooLong) => {
                let error = stream.wire.link.explain(Errno::PROTO);
                self.table.fail(&mut self.shared, id, error);
                None
            }
        }
    }

    /// Frees the slot of a connection that has ended, and says why it failed, unless the owner has closed it since.
    #[cold]
    fn remove(&mut self, ep: EpId) -> Option<Error> {
        let Connection::Failed(error) = self.table.slots.remove(ep.0)? else { return None };
        Some(error.context(format_args!("tcp on {}", self.caps.device)))
    }
}

impl Iface for TcpIface {
    type Ep<'a> = TcpEp<'a>;

    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        self.handshaker.address.pack()
    }

    fn reach(&self, address: &[u8]) -> Result<Distance> {
        Ok(self.handshaker.routes(&Address::unpack(address)?)?[0].distance)
    }

    fn connect(&mut self, address: &[u8], greeting: &[u8]) -> Result<EpId> {
        self.table.connect(&self.handshaker, &Address::unpack(address)?, greeting)
    }

    #[inline]
    fn ep(&mut self, id: EpId) -> TcpEp<'_> {
        self.is_awake = true;
        TcpEp { table: &mut self.table, shared: &mut self.shared, handshaker: &self.handshaker, id }
    }

    #[inline]
    fn poll(&mut self) -> Option<Event<'_>> {
        if self.is_idle() { None } else { self.next_event() }
    }

    #[inline]
    fn is_idle(&self) -> bool {
        !self.is_awake && !self.shared.epoll.is_alerted()
    }

    fn sense(&mut self) -> Option<bool> {
        if self.due.is_none() && !self.is_idle() {
            self.due = Some(self.start_round());
        }
        let has_events = !self.shared.events.is_empty();
        if !has_events && self.due.is_some() {
            self.end_round();
        }
        Some(has_events)
    }

    fn lull(&mut self, lull: &mut Lull) -> bool {
        self.is_idle() && lull.watch_flag(self.shared.epoll.alert())
    }

    fn peer(&self, id: EpId) -> Option<String> {
        match self.table.slots.get(id.0)? {
            Connection::Open(stream) => Some(stream.wire.link.address.to_string()),
            Connection::Connecting(attempt) => Some(attempt.link.address.to_string()),
            Connection::Failed(_) | Connection::Closed => None,
        }
    }

    fn arm(&mut self) -> Result<Arm> {
        if !self.wakeup {
            return Err(no_wakeup());
        }
        self.is_awake = true;
        self.end_burst();
        if !self.shared.events.is_empty() {
            return Ok(Arm::Busy);
        }
        self.due = None;
        for id in self.shared.epoll.hot() {
            if let Some(stream) = self.table.stream(id) {
                stream.cool(&mut self.shared);
            }
        }
        self.shared.is_armed = self.shared.epoll.arm()?;
        Ok(if self.shared.is_armed { Arm::Armed } else { Arm::Busy })
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.shared.epoll.fd())
    }

    fn deadline(&self) -> Option<Instant> {
        let next_look = |id: &EpId| match self.table.slots.get(id.0)? {
            Connection::Open(stream) => stream.sender.next_look(),
            _ => None,
        };
        self.shared.flushing.iter().filter_map(next_look).min()
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Shared { counters, epoll, .. } = &self.shared;
        vec![
            ("messages_sent", counters.sent),
            ("messages_received", counters.received),
            ("placed_bytes", counters.placed_bytes),
            ("send_calls", counters.writes),
            ("recv_calls", counters.reads),
            ("epoll_waits", epoll.waits),
            ("epoll_changes", epoll.changes),
            ("system_calls", counters.writes + counters.reads + epoll.waits + epoll.changes),
        ]
    }
}

impl Drop for TcpIface {
    fn drop(&mut self) {
        // A forked child shares the sockets and the epoll set with its parent, and must not touch them.
        if self.maker == process::id() {
            for index in 0..self.table.slots.positions() {
                if let Some(id) = self.table.slots.id_at(index) {
                    self.table.close(&mut self.shared, EpId(id));
                    while self.shared.pop().is_some() {}
                }
            }
        }
    }
}
