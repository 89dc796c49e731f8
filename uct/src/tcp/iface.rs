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
use super::desk::Desk;
use super::device::Device;
use super::ep::TcpEp;
use super::frame::{Frame, MAX_FRAME, MAX_SEND, TooLong};
use super::handshake::Switchboard;
use super::radar::Radar;
use super::table::{Connection, Table};
use crate::common::{Notice, no_wakeup};
use crate::{Arm, Caps, Distance, EpId, Event, Features, Iface, IfaceParams, Transport};

pub(crate) struct TcpIface {
    /// There may be something to do even with no alert from the radar.
    is_awake: bool,
    /// How many events this round has yet to give out; `None` between rounds.
    due: Option<usize>,
    desk: Desk,
    table: Table,
    ready: Vec<(EpId, Interest)>,
    switchboard: Switchboard,
    caps: Caps,
    wakeup: bool,
    maker: u32,
}

impl TcpIface {
    pub(super) fn open(device: &Device, options: &Options, params: &IfaceParams) -> Result<Self> {
        let switchboard = Switchboard::open(device, options, params)?;
        Ok(Self {
            is_awake: false,
            due: None,
            desk: Desk::new(Radar::new(switchboard.mailbox.fd().expect("the mailbox was made with one"))?)?,
            table: Table::default(),
            ready: Vec::new(),
            switchboard,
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
            wakeup: params.wakeup,
            maker: process::id(),
        })
    }

    #[inline]
    fn end_burst(&mut self) {
        let desk = &mut self.desk;
        desk.burst += 1;
        while let Some(id) = desk.held.pop() {
            if let Some(stream) = self.table.stream(id) {
                stream.sender.release(&stream.wire, desk);
                stream.touch(desk);
            }
        }
    }

    fn start_round(&mut self) -> usize {
        self.is_awake = true;
        self.end_burst();
        let desk = &mut self.desk;
        desk.is_armed = false;
        if desk.radar.sweep(&mut self.ready) {
            self.table.read_mail(&self.switchboard, desk);
        }
        for (id, ready) in self.ready.drain(..) {
            let Some(stream) = self.table.stream(id) else { continue };
            if let Err(error) = stream.serve(desk, ready) {
                self.table.fail(desk, id, error);
            } else if desk.radar.has_cooled(&stream.seat) {
                stream.cool(desk);
            }
        }
        if !desk.flushing.is_empty() {
            self.look_at_flushes();
        }
        self.desk.events.len()
    }

    #[inline(never)]
    fn look_at_flushes(&mut self) {
        let (mut flushing, now) = (mem::take(&mut self.desk.flushing), Instant::now());
        flushing.retain(|&id| {
            self.table
                .stream(id)
                .is_some_and(|stream| stream.sender.look_at_flushes(&stream.wire, &mut self.desk, now))
        });
        self.desk.flushing = flushing;
    }

    fn end_round(&mut self) {
        self.due = None;
        self.end_burst();
        self.is_awake =
            !self.desk.events.is_empty() || !self.desk.flushing.is_empty() || self.desk.radar.is_busy();
        if !self.is_awake {
            self.desk.inboxes.trim();
            self.desk.outboxes.trim();
        }
    }

    #[inline(never)]
    fn next_event(&mut self) -> Option<Event<'_>> {
        let mut due = self.due.unwrap_or_else(|| self.start_round());
        while let Some(front) = self.desk.events.front().filter(|_| due > 0) {
            if let &Notice::Message(ep, ()) = front {
                let frame = self.next_frame(ep);
                // The notice stays while more messages may follow.
                if frame.as_ref().is_none_or(|frame| frame.rest > 0) {
                    self.desk.events.pop();
                    due -= 1;
                }
                let Some(Frame { data, rest }) = frame else { continue };
                self.due = Some(due);
                return Some(Event::Message { ep, data: self.table.stream(ep)?.receiver.bytes(data), rest });
            }
            due -= 1;
            self.due = Some(due);
            let notice = match self.desk.pop()? {
                Notice::Writable(ep) if self.table.stream(ep).is_none() => continue,
                Notice::Ended(ep, _) => Notice::Ended(ep, self.remove(ep)),
                notice => notice,
            };
            return Some(self.desk.events.lend(notice));
        }
        self.end_round();
        None
    }

    #[inline]
    fn next_frame(&mut self, id: EpId) -> Option<Frame> {
        let stream = self.table.stream(id)?;
        match stream.receiver.next(&stream.wire, &mut self.desk) {
            Ok(frame) => frame,
            Err(TooLong) => {
                let error = stream.wire.link.explain(Errno::PROTO);
                self.table.fail(&mut self.desk, id, error);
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
        self.switchboard.address.pack()
    }

    fn reach(&self, address: &[u8]) -> Result<Distance> {
        Ok(self.switchboard.routes(&Address::unpack(address)?)?[0].distance)
    }

    fn connect(&mut self, address: &[u8], greeting: &[u8]) -> Result<EpId> {
        self.table.call(&self.switchboard, &Address::unpack(address)?, greeting)
    }

    #[inline(always)]
    fn ep(&mut self, id: EpId) -> TcpEp<'_> {
        self.is_awake = true;
        TcpEp { table: &mut self.table, desk: &mut self.desk, switchboard: &self.switchboard, id }
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Event<'_>> {
        if self.is_idle() { None } else { self.next_event() }
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        !self.is_awake && !self.desk.radar.is_alerted()
    }

    fn peer(&self, id: EpId) -> Option<String> {
        match self.table.slots.get(id.0)? {
            Connection::Open(stream) => Some(stream.wire.link.address.to_string()),
            Connection::Calling(call) => Some(call.link.address.to_string()),
            Connection::Failed(_) | Connection::Closed => None,
        }
    }

    fn arm(&mut self) -> Result<Arm> {
        if !self.wakeup {
            return Err(no_wakeup());
        }
        self.is_awake = true;
        self.end_burst();
        if !self.desk.events.is_empty() {
            return Ok(Arm::Busy);
        }
        self.due = None;
        for id in self.desk.radar.hot() {
            if let Some(stream) = self.table.stream(id) {
                stream.cool(&mut self.desk);
            }
        }
        self.desk.is_armed = self.desk.radar.arm()?;
        Ok(if self.desk.is_armed { Arm::Armed } else { Arm::Busy })
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.desk.radar.fd())
    }

    fn deadline(&self) -> Option<Instant> {
        let next_look = |id: &EpId| match self.table.slots.get(id.0)? {
            Connection::Open(stream) => stream.sender.next_look(),
            _ => None,
        };
        self.desk.flushing.iter().filter_map(next_look).min()
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Desk { counters, radar, .. } = &self.desk;
        vec![
            ("messages_sent", counters.sent),
            ("messages_received", counters.received),
            ("placed_bytes", counters.placed_bytes),
            ("send_calls", counters.writes),
            ("recv_calls", counters.reads),
            ("epoll_waits", radar.waits),
            ("epoll_changes", radar.changes),
            ("system_calls", counters.writes + counters.reads + radar.waits + radar.changes),
        ]
    }
}

impl Drop for TcpIface {
    fn drop(&mut self) {
        // A forked child shares the sockets and the epoll set with its parent, and must not touch them.
        if self.maker == process::id() {
            for index in 0..self.table.slots.positions() {
                if let Some(id) = self.table.slots.id_at(index) {
                    self.table.close(&mut self.desk, EpId(id));
                    while self.desk.pop().is_some() {}
                }
            }
        }
    }
}
