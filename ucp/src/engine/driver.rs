//! The loop that polls transports, and gives each event to the part that it concerns.
//!
//! An event borrows its transport, so it is first acted on as far as the ledger allows. Whatever needs a transport
//! follows once the borrow is over, and before the next event.
#![allow(unsafe_code)]

use ucs::mem::Span;
use ucs::{Error, Status};
use uct::{Ep, EpId, Event, Iface, Local, Post, Single, Transport};

use super::endpoint::Holder;
use super::express::{Polled, receive_short};
use super::inbound::Receiver;
use super::ledger::{Errand, Ledger};
use super::notice::Notice;
use super::port::{Lane, Port};
use super::timers::Timer;
use super::totals::Totals;
use super::work::Sender;
use super::{EndpointId, OpId};
use crate::am::Inbox;
use crate::proto::stall;
use crate::rma;
use crate::tag::Matcher;
use crate::wire::Header;
use crate::wire::greeting::Greeting;
use crate::wireup::calls::{self, Calls};
use crate::wireup::closing::{self, Closer};
use crate::wireup::pairing::Pairing;
use crate::wireup::{healing, rails};

/// What an event leaves to be done with its transport.
enum Sequel {
    None,
    Place { lane: Lane, op: OpId, span: Span },
    Accepted { ep: EpId, greeting: Option<Greeting> },
    Ended { ep: EpId, error: Option<Error> },
    Silent { id: EndpointId, lane: Lane, error: Error },
}

/// The parts of an engine.
pub(super) struct Driver {
    /// First, so that transports let go of memory before operations do.
    pub ports: Vec<Port>,
    pub ledger: Ledger,
    pub matcher: Matcher,
    pub inbox: Inbox,
    pub pairing: Pairing,
    pub calls: Calls,
    pub totals: Totals,
    /// Whether a transport holds back a message that no operation waits for.
    pub held_back: bool,
    /// Whether progress has more to do than poll the ports.
    pub has_chores: bool,
    /// How many more idle polls expect a message at any moment.
    pub keen_looks: u8,
    /// The port that last had an event from another worker, and so is the likeliest to be waited for.
    pub awaited: u8,
}

impl Driver {
    pub fn closer(&mut self) -> Closer<'_> {
        let Self { ledger, ports, pairing, calls, totals, .. } = self;
        Closer { ledger, ports, pairing, calls, totals }
    }

    /// Runs a round of each port from `first` on, and then does the chores.
    #[inline(never)]
    pub fn progress_from(&mut self, first: usize) -> usize {
        if self.matcher.headroom.is_short() && self.is_starved() {
            return 0;
        }
        let mut events = 0;
        for port in first..self.ports.len() {
            let found = self.poll(port);
            if found > 0 && self.ports[port].iface.caps().transport != Transport::Loopback {
                self.awaited = port as u8;
            }
            events += found;
        }
        if self.held_back
            || self.calls.cm.as_ref().is_some_and(|cm| !cm.is_idle())
            || !self.ledger.timers.is_empty()
        {
            events += self.progress_rest();
        }
        self.note_chores();
        let (is_idle, awaited) = (events == 0 && self.ledger.notices.is_empty(), usize::from(self.awaited));
        if is_idle && self.ports.get_mut(awaited).is_some_and(|port| port.iface.give_way()) {
            // A caller that heard of no event might yield too, before it had seen the peer's answer.
            return self.poll_again(awaited);
        }
        events
    }

    /// With the last receive matched and its owner waiting to hear, further messages could only be buffered.
    /// They are better left with the transport until more receives have been posted.
    #[inline(always)]
    fn had_enough(&self, expecting: bool) -> bool {
        (expecting && self.matcher.posted.is_empty() && !self.ledger.notices.is_empty())
            || self.matcher.headroom.starved
    }

    pub fn note_chores(&mut self) {
        self.has_chores =
            self.held_back || !self.ledger.timers.is_empty() || self.matcher.headroom.is_short();
    }

    #[cold]
    fn is_starved(&mut self) -> bool {
        self.matcher.headroom.recover(&mut self.ledger, &mut self.matcher.unexpected);
        self.settle();
        self.matcher.headroom.starved
    }

    #[inline(never)]
    fn progress_rest(&mut self) -> usize {
        let mut events = 0;
        if self.calls.cm.is_some() {
            events += calls::poll(&mut self.closer());
            self.settle();
        }
        while !self.ledger.timers.is_empty()
            && let Some((endpoint, timer)) = self.ledger.timers.take_due(super::port::now(&self.ports))
        {
            match timer {
                Timer::Wiring => self.closer().timer_due(endpoint),
                Timer::Stall => stall::look(&mut self.ledger, &self.ports, endpoint),
            }
            self.settle();
            events += 1;
        }
        // The caller may have all that it waited for, and not come back. Another round sends the answers on.
        if std::mem::take(&mut self.held_back) {
            events += (0..self.ports.len()).map(|port| self.poll_again(port)).sum::<usize>();
        }
        events
    }

    /// Runs another round of a port. That has it write what it holds back.
    #[inline(never)]
    pub fn poll_again(&mut self, port: usize) -> usize {
        let events = self.poll(port);
        self.note_chores();
        events
    }

    /// Closes every transport, and ends every endpoint and operation.
    pub fn shut_down(&mut self) {
        self.settle();
        let live: Vec<_> =
            self.ledger.endpoints.iter().filter(|(_, it)| !it.wiring.ended).map(|(id, _)| id).collect();
        for endpoint in live.iter().map(|&id| &self.ledger.endpoints[id]) {
            self.totals.add(endpoint, &self.ports);
            if let Some(lane) = endpoint.lane.filter(|_| endpoint.healing.is_some()) {
                healing::say_gone(lane, &mut self.ports);
            }
        }
        self.ports.clear();
        for id in live {
            let endpoint = &mut self.ledger.endpoints[id];
            endpoint.fail(Status::Canceled.into());
            endpoint.holder = Holder::Released;
            self.pairing.forget(&self.ledger, id);
            self.closer().end(id);
        }
        self.ledger.errands.clear();
        let posted: Vec<_> = self.matcher.posted.iter().map(|receive| receive.op).collect();
        posted.into_iter().for_each(|op| _ = self.matcher.cancel(&mut self.ledger, op));
        (self.matcher, self.calls) = (Matcher::new(0), Calls::default());
        let left: Vec<_> = self.ledger.ops.iter().map(|(id, _)| OpId(id)).collect();
        left.into_iter().for_each(|op| self.ledger.abort(op, Status::Canceled));
        let destination = &self.ledger.context.config().stats_dest;
        if !destination.is_empty() {
            self.totals.publish(destination);
        }
    }

    /// Runs one round of a port, or the first part of one.
    #[inline(always)]
    fn poll(&mut self, index: usize) -> usize {
        let mut events = 0;
        loop {
            let Self { ports, ledger, matcher, inbox, .. } = self;
            let Port { iface, owners, .. } = &mut ports[index];
            let Some(event) = iface.poll() else { return events };
            events += 1;
            let expecting = !matcher.posted.is_empty();
            if let Event::Message { ep, data, rest: 0 } = event
                && let Some(taken) =
                    receive_short(Single { ep, data }, owners, ledger, &mut matcher.posted, inbox, Some)
            {
                match taken.polled {
                    Polled::Received { completion, .. } => {
                        ledger.notices.push_back(Notice::Completed(completion))
                    }
                    Polled::Active { message, .. } => {
                        ledger.notices.push_back(Notice::ActiveMessage(message))
                    }
                    Polled::Over(_) => {}
                }
            } else if let Event::Message { ep, data, rest: 0 } = event
                && let Some((tag, payload)) = Header::read_short_tag(data)
                && let Some((from, _)) =
                    owners.get(ep).filter(|&(from, _)| ledger.endpoints[from].is_receptive())
            {
                // It needs a search, or has to be kept. That is common enough to skip the dispatch for.
                matcher.arrive(ledger, from, tag, payload);
            } else {
                let sequel = take(event, owners, Receiver { ledger, matcher, inbox });
                self.follow(index as u8, sequel);
            }
            self.settle();
            if self.had_enough(expecting) {
                return events;
            }
        }
    }

    #[inline(never)]
    fn follow(&mut self, port: u8, sequel: Sequel) {
        match sequel {
            Sequel::None => {}
            Sequel::Place { lane, op, span } => {
                let mut target = Local::new(span, None);
                target.gate = self.ledger.ops[op.0].served_memory().map(|memory| &memory.gate);
                // SAFETY: the span is the operation's, which has a hold for this post, or is behind the gate.
                match unsafe { lane.open(&mut self.ports).receive_rest(target, op.token()) } {
                    Ok(Post::InFlight) => {}
                    Ok(Post::Done) => self.ledger.release(op, Ok(())),
                    refused => {
                        let status = refused.err().unwrap_or(Status::Io);
                        let error = Error::from(status).context("cannot read the rest of a message");
                        let from = self.ledger.ops[op.0].endpoint;
                        closing::give_up(&mut self.ledger, from, error);
                        self.ledger.release(op, Err(status));
                    }
                }
            }
            Sequel::Accepted { ep, greeting } => {
                if let Some(id) = self.pairing.accept(&mut self.ledger, &mut self.ports, port, ep, greeting) {
                    self.calls.hang_up(&mut self.ledger.endpoints[id]);
                }
            }
            Sequel::Ended { ep, error } => self.closer().lane_ended(port, ep, error),
            Sequel::Silent { id, lane, error } => self.closer().peer_silent(id, lane, error),
        }
    }

    /// Does all that has been queued and can be done now.
    #[inline(always)]
    pub fn settle(&mut self) {
        if self.ledger.endpoints.any_due() || !self.ledger.errands.is_empty() {
            self.work();
        }
    }

    #[inline(never)]
    fn work(&mut self) {
        loop {
            if let Some(errand) = self.ledger.errands.pop_front() {
                self.run(errand);
            } else if let Some(id) = self.ledger.endpoints.next_due() {
                let endpoint = &self.ledger.endpoints[id];
                if let Some(lane) = endpoint.lane.filter(|_| !endpoint.wiring.ended) {
                    let mut sender = Sender {
                        ledger: &mut self.ledger,
                        ports: &mut self.ports,
                        endpoint: id,
                        lane,
                        held_back: false,
                    };
                    sender.pump();
                    self.held_back |= sender.held_back;
                }
                self.closer().tidy(id);
            } else {
                return self.note_chores();
            }
        }
    }

    #[cold]
    fn run(&mut self, errand: Errand) {
        let Self { ledger, matcher, inbox, ports, pairing, .. } = self;
        match errand {
            Errand::Replay { from, lane, message } => {
                if ledger.endpoints.alive(from).is_ok() {
                    Receiver { ledger, matcher, inbox }.dispatch(from, lane, &message, 0);
                }
            }
            Errand::Relay { op, domain } => match pairing.own_device(ledger, ports, domain) {
                Ok(endpoint) => rma::device::start(ledger, op, endpoint),
                Err(status) => ledger.abort(op, status),
            },
            Errand::Prefetched(prefetch, result) => matcher.prefetched(ledger, *prefetch, result),
            Errand::OpenRails(id) => rails::open(&mut self.closer(), id),
            Errand::Break(id) => self.closer().abort(id, Status::Io.into()),
        }
    }
}

/// Acts on an event as far as can be done without its transport.
#[inline(never)]
fn take(event: Event<'_>, owners: &super::port::Owners, mut receiver: Receiver<'_>) -> Sequel {
    match event {
        Event::Message { ep, data, rest } => {
            if let Some((from, lane)) = owners.get(ep)
                && let Some((op, span)) = receiver.dispatch(from, lane, data, rest)
            {
                return Sequel::Place { lane, op, span };
            }
        }
        Event::Completed { token, result } => {
            receiver.ledger.post_completed(OpId::from_bits(token.0), result)
        }
        Event::Writable { ep } => {
            if let Some((id, _)) = owners.get(ep) {
                receiver.ledger.endpoints.wake(id);
            }
        }
        Event::Accepted { ep, greeting } => {
            return Sequel::Accepted { ep, greeting: Greeting::parse(greeting) };
        }
        Event::Ended { ep, error } => return Sequel::Ended { ep, error: error.cloned() },
        Event::Silent { ep, error } => {
            if let Some((id, lane)) = owners.get(ep) {
                return Sequel::Silent { id, lane, error: error.clone() };
            }
        }
        _ => {}
    }
    Sequel::None
}
