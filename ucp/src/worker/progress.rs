//! The loop that polls transports, and gives each event to the part that it concerns.
//!
//! An event borrows its transport, so it is first acted on as far as the core allows. Whatever needs a transport
//! follows once the borrow is over, and before the next event.

use ucs::log::Level;
use ucs::{Error, Status};
use uct::{Event, Iface as _, Messages, Peek, Post, Single, Transport};

use super::short_receive::receive_short;
use super::{Engine, protocols};
use crate::core::{
    ANSWER, Deferred, EndpointId, Flags, Iface, Ifaces, LaneId, RequestId, Sender, send_control,
};
use crate::dt::Placement;
use crate::proto::flow::credit;
use crate::proto::tag::returns;
use crate::proto::{Payload, Receiver, amo};
use crate::wire::greeting::Greeting;

impl Engine {
    /// Runs a round of each interface from `first` on, and then sees to listeners and timers.
    #[inline(never)]
    pub(super) fn progress_from(&mut self, first: usize) -> usize {
        if self.matcher.headroom.is_short() && self.is_starved() {
            return 0;
        }
        let mut events = std::mem::take(&mut self.untold_events);
        for iface in first..self.ifaces.open.len() {
            let found = self.poll_iface(iface);
            if found > 0 && self.ifaces.infos[iface].caps.transport != Transport::Loopback {
                self.awaited = iface as u8;
            }
            events += found;
        }
        if self.core.needs_more_than_polling() || !self.listeners_are_idle() {
            events += self.progress_rest();
        }
        self.note_other_work();
        let (is_idle, awaited) = (events == 0 && !self.core.has_notices(), usize::from(self.awaited));
        if is_idle && self.ifaces.open.get_mut(awaited).is_some_and(|iface| iface.transport.give_way()) {
            // A caller that heard of no event might yield too, before it had seen the peer's answer.
            return self.poll_again(awaited);
        }
        events
    }

    #[inline]
    pub(super) fn listeners_are_idle(&self) -> bool {
        self.connections.cm.as_ref().is_none_or(|cm| cm.is_idle())
    }

    pub(super) fn note_other_work(&mut self) {
        self.has_other_work =
            self.core.needs_more_than_polling() || self.matcher.headroom.is_short() || self.untold_events > 0;
    }

    #[cold]
    fn is_starved(&mut self) -> bool {
        self.matcher.payloads.shrink();
        credit::recover(&mut self.core, &mut self.matcher);
        self.settle();
        self.matcher.headroom.starved
    }

    #[inline(never)]
    fn progress_rest(&mut self) -> usize {
        let mut events = 0;
        if !self.listeners_are_idle() {
            events += self.wireup().poll_listeners();
            self.settle();
        }
        if self.core.has_copies() {
            events += self.core.poll_copies();
            self.settle();
        }
        while self.core.deadline().is_some() && self.core.expire_timer(self.ifaces.now()) {
            self.settle();
            events += 1;
        }
        // The caller may have all that it waited for, and not come back. Another round sends the answers on.
        if self.core.take_held_back() {
            events += (0..self.ifaces.open.len()).map(|iface| self.poll_again(iface)).sum::<usize>();
        }
        events
    }

    /// Runs another round of an interface. That has it write what it holds back.
    #[inline(never)]
    fn poll_again(&mut self, iface: usize) -> usize {
        let events = self.poll_iface(iface);
        self.note_other_work();
        events
    }

    /// The same from within a post. The next progress counts its events, since someone may wait for any of them.
    pub(super) fn poll_within_post(&mut self, iface: usize) {
        self.untold_events += self.poll_again(iface);
        self.note_other_work();
    }

    /// Runs one round of an interface, or the first part of one.
    #[inline(always)]
    fn poll_iface(&mut self, iface: usize) -> usize {
        let mut events = 0;
        loop {
            let Self { ifaces, core, matcher, connections, .. } = self;
            let Iface { transport, owners } = &mut ifaces.open[iface];
            let Some(event) = transport.poll() else { return events };
            events += 1;
            let (expecting, mut is_sated) = (!matcher.posted.is_empty(), false);
            match event {
                Event::Message { ep, data, rest: 0 }
                    if let Some(polled) = receive_short(Single { ep, data }, owners, core, matcher, Some) =>
                {
                    polled.into_notice().into_iter().for_each(|notice| core.notify(notice));
                }
                Event::Message { ep, data, rest } if let Some((from, lane)) = owners.get(ep) => {
                    let mut rx = Receiver::new(core, matcher, from, lane);
                    protocols::dispatch(&mut rx, connections, Payload { bytes: data, rest });
                    Self::answer(&mut rx, ifaces);
                    is_sated = rx.is_sated;
                    if let Some((id, placement)) = rx.placement {
                        self.receive_rest((iface as u8, ep), id, placement);
                    }
                }
                Event::Message { ep, .. } => self.wireup().lane_chosen((iface as u8, ep)),
                Event::Completed { token, result } => {
                    core.post_completed(RequestId::from_bits(token.0), result)
                }
                Event::Writable { ep } if let Some((id, _)) = owners.get(ep) => core.endpoints.wake(id),
                Event::Accepted { ep, greeting } => {
                    let greeting = Greeting::parse(greeting);
                    self.wireup().accept_lane((iface as u8, ep), greeting);
                }
                Event::Ended { ep, error } => {
                    let error = error.cloned();
                    self.wireup().lane_ended(iface as u8, ep, error);
                }
                Event::Silent { ep, error } if let Some((id, lane)) = owners.get(ep) => {
                    let error = error.clone();
                    self.wireup().peer_silent(id, lane, error);
                }
                Event::Silent { ep, .. } => self.wireup().drop_tentative((iface as u8, ep)),
                _ => {}
            }
            self.settle();
            // With the last receive matched and its owner waiting to hear, further messages could only be buffered.
            // They are better left with the transport until more receives have been posted.
            if (expecting && self.matcher.posted.is_empty() && self.core.has_notices())
                || is_sated
                || self.matcher.headroom.starved
            {
                return events;
            }
        }
    }

    /// Acts on a message that the first interface has shown at a peek. One that has most likely come alone is a question or
    /// an answer, for which someone waits, so the rest of the round is left for the next call.
    #[inline(never)]
    pub(super) fn receive_peeked(&mut self) -> usize {
        let Self { ifaces, core, matcher, connections, .. } = self;
        let Iface { transport, owners } = &mut ifaces.open[0];
        let mut rx = match transport.peek() {
            Peek::Messages(messages)
                if messages.is_first()
                    && let Some((from, lane)) = owners.get(messages.ep()) =>
            {
                let mut rx = Receiver::new(core, matcher, from, lane);
                protocols::dispatch(&mut rx, connections, Payload { bytes: messages.front(), rest: 0 });
                let _ = messages.consume();
                Some(rx)
            }
            _ => None,
        };
        let Some(rx) = &mut rx else { return self.progress_from(0) };
        Self::answer(rx, ifaces);
        self.settle();
        self.note_other_work();
        1
    }

    /// Sends or queues the answer that a message's handler has left, if any.
    #[inline]
    fn answer(rx: &mut Receiver<'_>, ifaces: &mut Ifaces) {
        if let Some(answer) = &rx.answer {
            rx.core.work_done = rx.core.work_done.wrapping_add(ANSWER);
            if !send_control(&rx.core.endpoints[rx.from], &mut ifaces.open, answer) {
                rx.core.reply(rx.from, *answer);
            }
        }
    }

    /// Has the rest of a message read into a request's data, and then drops the hold that was taken for that.
    #[inline(never)]
    fn receive_rest(&mut self, lane: (u8, uct::EpId), id: RequestId, placement: Placement) {
        let request = &self.core.requests[id];
        match request.data.receive_rest(Iface::ep(&mut self.ifaces.open, lane), placement, id.token()) {
            Ok(Post::InFlight) => {}
            Ok(Post::Done) => self.core.release(id, Ok(())),
            refused => {
                let status = refused.err().unwrap_or(Status::Io);
                self.core.give_up(
                    request.endpoint,
                    Error::from(status).context("cannot read the rest of a message"),
                );
                self.core.release(id, Err(status));
            }
        }
    }

    /// Does all that has been queued and can be done now.
    #[inline]
    pub(super) fn settle(&mut self) {
        if self.core.has_work() {
            self.work();
        }
    }

    #[inline(never)]
    fn work(&mut self) {
        loop {
            if let Some(deferred) = self.core.next_deferred() {
                self.run(deferred);
            } else if let Some(id) = self.core.endpoints.next_woken() {
                let flags = self.core.endpoints[id].flags;
                if !flags.contains(Flags::ENDED)
                    && (flags.contains(Flags::READY) || self.starts_waiting_requests(id))
                {
                    Sender::new(&mut self.core, &mut self.ifaces, id).drain_queues();
                }
                self.wireup().tend(id);
            } else {
                return self.note_other_work();
            }
        }
    }

    /// Takes the first steps of the requests that have waited for an endpoint's lane, if that is up now. Says whether it is.
    #[cold]
    fn starts_waiting_requests(&mut self, to: EndpointId) -> bool {
        if !self.wireup().becomes_ready(to) {
            return false;
        }
        let config = self.context().config();
        if config.proto_info.unwrap_or(config.log_level >= Level::Debug) {
            // In one write, so that the tables of several processes do not mix.
            ucs::log::print(&format!("{}\n", self.describe(to)));
        }
        for id in self.core.requests_of(to) {
            if let Some(operation) = self.core.take_operation(id) {
                let started = (self.core.make_room(to)).and_then(|()| {
                    protocols::start(&mut Sender::new(&mut self.core, &mut self.ifaces, to), id, &operation)
                });
                self.core.release(id, started);
            }
        }
        true
    }

    #[cold]
    fn run(&mut self, deferred: Deferred) {
        match deferred {
            Deferred::Dispatch { from, lane, message } => self.dispatch_whole(from, lane, &message),
            Deferred::Relay { request, domain } => match self.wireup().own_device(domain) {
                Ok(endpoint) => amo::device::start_relayed(&mut self.core, request, endpoint),
                Err(status) => self.core.abort(request, status),
            },
            Deferred::Refill { message, from, bytes, result } => {
                returns::prefetched(&mut self.core, &mut self.matcher, (message, from), (bytes, result));
            }
        }
    }

    fn dispatch_whole(&mut self, from: EndpointId, lane: LaneId, bytes: &[u8]) {
        if self.core.endpoints.alive(from).is_ok() {
            let mut rx = Receiver::new(&mut self.core, &mut self.matcher, from, lane);
            protocols::dispatch(&mut rx, &mut self.connections, Payload { bytes, rest: 0 });
            Self::answer(&mut rx, &mut self.ifaces);
        }
    }
}
