//! One end of one connection: what each packet and each timeout does to it, and what it sends next.
//!
//! It sends only in [`Connection::transmit`], so one acknowledgement covers a whole batch of arrivals, and
//! rides on data whenever there is some.
#![allow(unsafe_code)]

use std::mem;

use ucs::slots::SlotId;
use ucs::time::TimerId;
use ucs::{Error, Status};
use zerocopy::IntoBytes;

use super::lazy::Lazy;
use super::liveness::{Liveness, Need, Verdict};
use super::notices::{Notice, Payload, Received};
use super::phase::{Cause, Exit, Phase};
use super::reorder::{Place, Refusal, Reorder};
use super::segment::{Segment, Source};
use super::window::{Turn, Window};
use super::{Context, Time};
use crate::ib::ud::device::Device;
use crate::ib::ud::wire::{HEADER_LEN, Header, Kind, MAX_MESSAGE, Name, Origin, Packet, Sender};
use crate::{EpId, Token};

/// The most notices that one step makes, besides those of messages and posts.
const OWN_NOTICES: usize = 4;
/// Room for this many notices is kept from messages, so that probes are still answered when memory has run out.
const SPARE_NOTICES: usize = 16;

/// The other end.
pub(super) struct Peer<R> {
    pub origin: Origin,
    pub host: Box<str>,
    pub route: R,
    /// Unknown until the handshake has given it.
    pub name: Name,
    /// The most bytes of a message in one packet.
    pub room: u16,
}

impl<R> Peer<R> {
    /// What tells the connections of all peers apart.
    pub fn key(&self) -> (Origin, Name) {
        (self.origin, self.name)
    }
}

/// What is being timed for a sample of the round trip.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Timed {
    Nothing,
    Packet(u64),
    Probe(u32),
    Hello,
}

pub(super) struct Connection<R> {
    id: SlotId,
    pub epoch: u64,
    pub peer: Peer<R>,
    pub phase: Phase,
    exit: Exit,
    pub window: Lazy<Window>,
    pub reorder: Lazy<Reorder>,
    liveness: Liveness,
    timed: (Timed, Time),
    /// When a message last went out.
    used: Time,
    /// The hello, welcome, probe or close of its phase is due.
    owes_control: bool,
    /// The owner has closed it.
    pub closed: bool,
    /// It answered `Full`, and is owed a `Writable`.
    pub blocked: bool,
    /// It is in the queue for the device.
    pub queued: bool,
    /// A report of the peer's silence waits for the owner.
    reporting: bool,
    /// The time that `timer` is set for.
    pub alarm: Time,
    pub timer: TimerId,
}

impl<R> Connection<R> {
    pub fn new(id: SlotId, timer: TimerId, epoch: u64, peer: Peer<R>, phase: Phase, now: Time) -> Self {
        Self {
            id,
            epoch,
            peer,
            phase,
            exit: Exit::None,
            window: Lazy::new(),
            reorder: Lazy::new(),
            liveness: Liveness::new(now, epoch as u32),
            timed: (Timed::Nothing, 0),
            used: now,
            owes_control: true,
            closed: false,
            blocked: false,
            queued: false,
            reporting: false,
            alarm: Time::MAX,
            timer,
        }
    }

    #[inline]
    fn packets(&self, len: usize) -> usize {
        let room = usize::from(self.peer.room);
        if len <= room { 1 } else { len.div_ceil(room) }
    }

    #[inline]
    fn has_room(&self, packets: usize) -> bool {
        self.phase == Phase::Open && self.window.has_room(packets)
    }

    /// Whether it takes a message of `len` bytes now, and has the memory for it.
    #[inline]
    pub fn admits<D: Device>(&mut self, len: usize, cx: &mut Context<D>) -> bool {
        let packets = self.packets(len);
        self.has_room(packets)
            && self.window.make()
            && self.window.reserve(packets)
            && self.reserve_notices(2 * packets, cx)
    }

    /// Whether there is memory for all the notices that it owes, and `more`.
    #[inline]
    pub fn reserve_notices<D: Device>(&self, more: usize, cx: &mut Context<D>) -> bool {
        cx.notices.reserve(self.window.notices() + OWN_NOTICES + more)
    }

    /// Whether there is memory for one call of [`receive`](Self::receive) or [`transmit`](Self::transmit).
    #[inline]
    pub fn prepare<D: Device>(&mut self, cx: &mut Context<D>) -> bool {
        self.window.make() && self.reorder.make() && self.reserve_notices(0, cx)
    }

    /// Gives back the memory of halves that have carried nothing.
    fn shed(&mut self) {
        self.window.shed();
        self.reorder.shed();
    }

    /// Tells an owner that was refused that there is room for any message again.
    #[inline]
    fn unblock<D: Device>(&mut self, cx: &mut Context<D>) {
        if self.blocked && self.has_room(self.packets(MAX_MESSAGE)) {
            self.blocked = false;
            cx.notices.ready.push(Notice::Writable(EpId(self.id)));
        }
    }

    #[inline]
    pub fn post(&mut self, message: Segment) {
        self.window.push(message, self.peer.room.into());
    }

    /// The peer's hello has come again.
    pub fn greeted_again(&mut self, now: Time) {
        if let Phase::Accepting(_) = self.phase {
            self.owes_control = true;
            self.liveness.heard(now);
        }
    }

    /// Takes a packet that bears this end's epoch. Returns the datagram, unless a message now holds it.
    #[inline]
    pub fn receive<D: Device<Route = R>>(
        &mut self,
        (header, packet): (Header, Packet),
        datagram: D::Datagram,
        cx: &mut Context<D>,
    ) -> Option<D::Datagram> {
        match (&mut self.phase, &packet) {
            // After a stop of this process, the peer may have given up since, so it is greeted again.
            (Phase::Connecting(_), &Packet::Welcome(name))
                if !self.liveness.is_outdated(cx.now, &cx.timing) =>
            {
                self.welcomed(name, cx);
                return Some(datagram);
            }
            (Phase::Connecting(_) | Phase::Over, _)
            | (_, Packet::Welcome(_) | Packet::Hello(_))
            | (Phase::Accepting(_), Packet::Reset) => {
                cx.counts.stale += 1;
                return Some(datagram);
            }
            (_, Packet::Reset) => {
                self.fail(Cause::Reset, cx);
                return Some(datagram);
            }
            (Phase::Accepting(greeting), _) => {
                cx.notices.ready.push(Notice::Accepted(EpId(self.id), mem::take(greeting)));
                (self.phase, self.owes_control) = (Phase::Open, false);
            }
            _ => {}
        }
        self.liveness.heard(cx.now);
        self.take_acknowledgement(&header, &packet, cx);
        match packet {
            Packet::Data => return self.take_data(&header, datagram, cx),
            Packet::Probe(_) => {
                self.liveness.peer_exits |= header.has(Header::EXIT);
                self.reorder.probed(header.seq.get());
            }
            Packet::Ack(_) if header.has(Header::EXIT) && self.exit == Exit::Announcing => {
                self.exit = Exit::None
            }
            Packet::Ack(_) if header.has(Header::NO_MEMORY) => self.liveness.stuck_from(cx.now),
            Packet::Close(_) => {
                // If there is no room, the peer tries again, and gets a reset.
                if cx.device.has_room() {
                    self.send_control(Kind::Closed, 0, 0, &[], cx);
                }
                self.fail(Cause::PeerClosed, cx);
            }
            Packet::Closed if self.phase == Phase::Closing => self.end(None, cx),
            _ => {}
        }
        self.shed();
        Some(datagram)
    }

    #[cold]
    fn welcomed<D: Device>(&mut self, name: Name, cx: &mut Context<D>) {
        if self.closed {
            return self.end(None, cx);
        }
        self.sample(cx.now);
        (self.peer.name, self.phase) = (name, Phase::Open);
        self.liveness.heard(cx.now);
        self.liveness.restart(cx.now);
        // The peer's owner hears of the connection when this question arrives.
        self.ask(cx.now);
        self.unblock(cx);
    }

    #[inline]
    fn take_acknowledgement<D: Device>(&mut self, header: &Header, packet: &Packet, cx: &mut Context<D>) {
        let Some(mut news) = self.window.acknowledge(header.ack.get(), header.credit.get(), &mut cx.notices)
        else {
            cx.counts.stale += u64::from(matches!(packet, Packet::Ack(_)));
            return;
        };
        let echo = header.has(Header::ECHO).then_some(header.seq.get());
        match (self.timed.0, echo) {
            (Timed::Packet(seq), None) if seq < self.window.acked() => self.sample(cx.now),
            (Timed::Probe(stamp), Some(echo)) if stamp == echo => self.sample(cx.now),
            // The answer that was being timed is lost.
            (_, Some(_)) => self.timed.0 = Timed::Nothing,
            _ => {}
        }
        if let Packet::Ack(sack) = packet {
            news |= (echo.is_some() || !sack.is_empty()) && self.window.select(sack, echo);
        }
        match self.need() {
            Need::Nothing => self.liveness.restart(cx.now),
            Need::Answer { .. } if news => self.liveness.restart(cx.now),
            _ => {}
        }
        self.unblock(cx);
        self.leave_if_drained(cx.now);
    }

    fn sample(&mut self, now: Time) {
        if mem::replace(&mut self.timed.0, Timed::Nothing) != Timed::Nothing {
            self.liveness.rtt.sample(now - self.timed.1);
        }
    }

    #[inline]
    fn take_data<D: Device>(
        &mut self,
        header: &Header,
        datagram: D::Datagram,
        cx: &mut Context<D>,
    ) -> Option<D::Datagram> {
        let has_memory = self.reserve_notices(SPARE_NOTICES, cx);
        let (more, bytes) = (header.has(Header::MORE), &cx.device.bytes(&datagram)[HEADER_LEN..]);
        let mut packed = header.has(Header::PACKED);
        let (mut assembled, datagram) = match self.reorder.place(header) {
            Place::Next if !has_memory => (Err(Refusal::NoMemory), Some(datagram)),
            Place::Next if cx.may_hold && self.reorder.take_whole(more) => {
                let payload = Payload::Held(datagram);
                cx.notices
                    .ready
                    .push(Notice::Message(EpId(self.id), Received { packets: 1, packed, payload }));
                (Ok(None), None)
            }
            Place::Next => (self.reorder.append(more, bytes, || cx.notices.spare()), Some(datagram)),
            Place::Early(seq) => {
                self.reorder.keep(seq, header.flags, bytes);
                return Some(datagram);
            }
            Place::Duplicate => {
                cx.counts.duplicates += 1;
                return Some(datagram);
            }
            Place::Outside => {
                cx.counts.invalid += 1;
                return Some(datagram);
            }
        };
        loop {
            match assembled {
                Ok(Some((bytes, packets))) => {
                    let payload = Payload::Copied(bytes);
                    let packed = packed && packets == 1;
                    cx.notices
                        .ready
                        .push(Notice::Message(EpId(self.id), Received { packets, packed, payload }));
                }
                Ok(None) => {}
                Err(Refusal::NoMemory) => {
                    self.reorder.refuse();
                    return datagram;
                }
                Err(Refusal::Overlong) => {
                    self.fail(Cause::Overlong, cx);
                    return datagram;
                }
            }
            let Some((flags, bytes)) = self.reorder.take_early() else { return datagram };
            packed = flags & Header::PACKED != 0;
            assembled = if self.reserve_notices(SPARE_NOTICES, cx) {
                self.reorder.append(flags & Header::MORE != 0, &bytes, || cx.notices.spare())
            } else {
                Err(Refusal::NoMemory)
            };
        }
    }

    /// Whether [`transmit`](Self::transmit) has anything to send.
    #[inline]
    pub fn has_output(&self) -> bool {
        let owes = self.owes_control || self.reorder.owes_ack() || self.window.needs_probe();
        (owes || self.window.has_turn()) && self.phase != Phase::Over
    }

    /// Sends what is due, as far as the device has room.
    #[inline]
    pub fn transmit<D: Device<Route = R>>(&mut self, cx: &mut Context<D>) {
        while self.window.has_turn() && cx.device.has_room() && self.send_data(cx) {}
        let asks = self.owes_control || self.window.needs_probe();
        if !asks && !self.reorder.owes_ack() {
            return;
        }
        if asks && cx.device.has_room() {
            self.send_question(cx);
        }
        if self.reorder.owes_ack() && cx.device.has_room() {
            let (sack, echo, flags) = self.reorder.report();
            let exit = if self.liveness.peer_exits { Header::EXIT } else { 0 };
            self.send_control(Kind::Ack, flags | exit, echo, sack.as_bytes(), cx);
            cx.counts.acks += 1;
        }
        self.shed();
    }

    #[inline]
    fn send_data<D: Device<Route = R>>(&mut self, cx: &mut Context<D>) -> bool {
        let oldest = self.window.acked();
        let Some(Turn { segment, seq, again, ack_now }) = self.window.turn() else { return false };
        let flags = segment.flags | if ack_now { Header::ACK_NOW } else { 0 };
        let mut header = header(Kind::Data, flags, self.peer.name, seq as u32);
        self.reorder.stamp(&mut header);
        let head = [header.as_bytes(), &segment.head[..segment.head_len.into()]];
        if let Some(body) = segment.body.filter(|_| segment.unregistered) {
            // SAFETY: the body lies in the memory of its message's last segment, which is still in the window.
            cx.device.push_copy(&self.peer.route, head, unsafe { body.span.as_slice() });
        } else {
            // SAFETY: the window gives the body back only once this ticket has finished.
            segment.ticket =
                segment.ticket.max(unsafe { cx.device.push(&self.peer.route, head, segment.body) });
        }

        if segment.token != Token::NONE && !matches!(segment.source, Source::Caller) {
            let token = mem::replace(&mut segment.token, Token::NONE);
            cx.notices.ready.push(Notice::Completed(token, Ok(0)));
        }
        while let Some(token) = self.window.next_sent() {
            cx.notices.ready.push(Notice::Completed(token, Ok(0)));
        }
        if again {
            // An acknowledgement could now be of either copy, or have waited for this one.
            self.timed.0 = Timed::Nothing;
            cx.counts.retransmits += 1;
            if seq == oldest && self.window.resends() == 1 {
                self.liveness.stuck_from(cx.now);
            }
        } else if ack_now && self.timed.0 == Timed::Nothing {
            self.timed = (Timed::Packet(seq), cx.now);
        }
        if seq == oldest {
            self.liveness.restart(cx.now);
        }
        self.used = cx.now;
        true
    }

    fn send_question<D: Device<Route = R>>(&mut self, cx: &mut Context<D>) {
        self.owes_control = false;
        let own = Name { index: (self.id.index() as u32).into(), epoch: self.epoch.into() };
        let sender = Sender { origin: cx.origin, name: own };
        match &self.phase {
            Phase::Connecting(hello) => {
                self.timed = (if self.liveness.tries == 0 { Timed::Hello } else { Timed::Nothing }, cx.now);
                let header = header(Kind::Hello, 0, own, 0);
                // SAFETY: there is no body.
                unsafe { cx.device.push(&self.peer.route, [header.as_bytes(), hello], None) };
            }
            Phase::Accepting(_) => self.send_control(Kind::Welcome, 0, 0, own.as_bytes(), cx),
            Phase::Closing => self.send_control(Kind::Close, 0, 0, sender.as_bytes(), cx),
            Phase::Open | Phase::Draining => {
                let stamp = self.window.probe();
                // An earlier question keeps its turn, or a round trip longer than the wait would never be measured.
                if self.timed.0 == Timed::Nothing {
                    self.timed = (Timed::Probe(stamp), cx.now);
                }
                let flags = if self.exit == Exit::Announcing { Header::EXIT } else { 0 };
                self.send_control(Kind::Probe, flags, stamp, sender.as_bytes(), cx);
                cx.counts.probes += 1;
            }
            Phase::Over => {}
        }
    }

    fn send_control<D>(&mut self, kind: Kind, flags: u8, seq: u32, rest: &[u8], cx: &mut Context<D>)
    where
        D: Device<Route = R>,
    {
        let mut header = header(kind, flags, self.peer.name, seq);
        self.reorder.stamp(&mut header);
        // SAFETY: there is no body.
        unsafe { cx.device.push(&self.peer.route, [header.as_bytes(), rest], None) };
    }

    #[inline]
    fn need(&self) -> Need {
        match self.phase {
            Phase::Closing => Need::Farewell,
            Phase::Open if !self.window.is_outstanding() && self.exit == Exit::Announcing => Need::Farewell,
            Phase::Open if !self.window.is_outstanding() && !self.blocked => Need::Nothing,
            _ => Need::Answer { resends: self.window.resends() },
        }
    }

    /// When [`expire`](Self::expire) is next due.
    #[inline]
    pub fn deadline<D: Device>(&self, cx: &Context<D>) -> Time {
        match self.phase {
            Phase::Over => Time::MAX,
            Phase::Accepting(_) => self.liveness.expiry(&cx.timing),
            _ => self.liveness.deadline(self.need(), &cx.timing),
        }
    }

    /// Does what the time calls for, `late` after its alarm. False if this end was never confirmed, and is to be
    /// forgotten.
    pub fn expire<D: Device>(&mut self, late: Time, cx: &mut Context<D>) -> bool {
        if cx.now - self.used >= cx.timing.timeout / 8 {
            self.window.made().into_iter().for_each(Window::rest);
            self.reorder.made().into_iter().for_each(Reorder::rest);
        }
        let due = cx.now >= self.deadline(cx);
        self.liveness.excuse(cx.now, late, &cx.timing);
        match self.phase {
            _ if !due => {}
            Phase::Accepting(_) => return cx.now < self.deadline(cx),
            Phase::Connecting(_) if self.closed => self.end(None, cx),
            _ => match self.liveness.judge(cx.now, self.need(), &cx.timing) {
                Verdict::Ask => self.ask(cx.now),
                Verdict::StopAsking if self.phase == Phase::Closing => self.end(None, cx),
                Verdict::StopAsking => self.exit = Exit::None,
                Verdict::Silent if mem::replace(&mut self.reporting, true) => {}
                Verdict::Silent => {
                    let error = self.name_ends(&explain(Cause::Silence, cx), cx);
                    cx.notices.ready.push(Notice::Silent(EpId(self.id), error));
                }
                Verdict::Dead if self.liveness.peer_exits => self.fail(Cause::PeerExited, cx),
                Verdict::Dead if matches!(self.phase, Phase::Connecting(_)) => self.fail(Cause::NoAnswer, cx),
                Verdict::Dead => self.give_up(Cause::Silence, cx),
                Verdict::Undeliverable => self.give_up(Cause::Undeliverable, cx),
            },
        }
        true
    }

    /// Takes a report of silence on its way to the owner, and says whether it is still true and wanted.
    pub fn confirm_silence(&mut self) -> bool {
        self.reporting = false;
        self.phase == Phase::Open && self.liveness.is_silent()
    }

    fn ask(&mut self, now: Time) {
        self.owes_control = true;
        self.liveness.asked(now);
    }

    pub fn close<D: Device>(&mut self, cx: &mut Context<D>) {
        self.closed = true;
        match self.phase {
            // Without memory for the notice, its timer ends it.
            Phase::Connecting(_) if self.reserve_notices(0, cx) => self.end(None, cx),
            Phase::Open | Phase::Accepting(_) => {
                (self.phase, self.exit) = (Phase::Draining, Exit::None);
                self.window.made().into_iter().for_each(Window::hurry);
                self.leave_if_drained(cx.now);
            }
            _ => {}
        }
    }

    /// Starts to deliver what was posted so far, and then to tell the peer that this process is exiting.
    pub fn exit(&mut self, now: Time) {
        if self.phase == Phase::Open {
            self.exit = Exit::Delivering(self.window.end());
            self.window.made().into_iter().for_each(Window::hurry);
            self.leave_if_drained(now);
        }
    }

    /// Whether an exiting process has to wait for it.
    pub fn delays_exit(&self) -> bool {
        matches!(self.phase, Phase::Draining | Phase::Closing) || self.exit != Exit::None
    }

    /// Starts the farewell of a close or an exit, once everything before that has been acknowledged.
    #[inline]
    fn leave_if_drained(&mut self, now: Time) {
        match self.exit {
            _ if self.phase == Phase::Draining && self.window.is_empty() => self.phase = Phase::Closing,
            Exit::Delivering(end) if self.window.acked() >= end => self.exit = Exit::Announcing,
            _ => return,
        }
        self.liveness.restart(now);
        self.ask(now);
    }

    /// Fails it, with a warning if that loses messages and no owner is left to hear of it.
    #[cold]
    fn give_up<D: Device>(&mut self, cause: Cause, cx: &mut Context<D>) {
        if (self.closed || self.exit != Exit::None) && !self.window.is_empty() {
            let Peer { host, origin, .. } = &self.peer;
            ucs::warn!(
                "{} is closing with messages that {host} ({origin}) has not acknowledged",
                cx.device.name()
            );
        }
        self.fail(cause, cx);
    }

    #[cold]
    fn fail<D: Device>(&mut self, cause: Cause, cx: &mut Context<D>) {
        self.abort(&explain(cause, cx), cx);
    }

    /// Ends the connection with `error`, whose message gets the names of both ends.
    #[cold]
    pub fn abort<D: Device>(&mut self, error: &Error, cx: &mut Context<D>) {
        self.end(Some(self.name_ends(error, cx)), cx);
    }

    fn name_ends<D: Device>(&self, error: &Error, cx: &Context<D>) -> Error {
        let Peer { host, origin, .. } = &self.peer;
        error.clone().context(format_args!("{} to {host} ({origin})", cx.device.name()))
    }

    fn end<D: Device>(&mut self, error: Option<Error>, cx: &mut Context<D>) {
        self.exit = Exit::None;
        if mem::replace(&mut self.phase, Phase::Over) != Phase::Over {
            let status = error.as_ref().filter(|_| !self.closed).map_or(Status::Canceled, Error::status);
            self.window.made().into_iter().for_each(|window| window.abandon(status, &mut cx.notices));
            cx.notices.after(self.window.ticket(), Notice::Ended(EpId(self.id), error));
        }
    }
}

fn explain<D: Device>(cause: Cause, cx: &Context<D>) -> Error {
    let (status, what, likely) = cause.explain();
    let silent = matches!(cause, Cause::NoAnswer | Cause::Silence);
    let likely = silent.then(|| cx.device.trouble()).flatten().unwrap_or(likely);
    Error::new(status, format!("{what}; likely cause: {likely}"))
}

#[inline]
fn header(kind: Kind, flags: u8, name: Name, seq: u32) -> Header {
    Header { kind: kind as u8, flags, name, seq: seq.into(), ..Header::default() }
}
