//! Connects queue pairs on the background thread, so that neither end's owner has to poll for it.
//!
//! A handshake that we start has exactly one outcome in the mailbox, unless it is withdrawn. However often a request is
//! repeated, it makes one connection. The owner takes this lock only to start or withdraw one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use parking_lot::Mutex;
use ucs::slots::SlotId;
use ucs::sys::background::{Wait, Watch};
use ucs::sys::host;
use ucs::{Error, Result, Status};

use super::carrier::{Carrier, destination};
use super::dispatcher::{Dispatcher, Mail};
use super::factory::{Factory, Half};
use super::handshake::{Contact, Message, Peer, Secret, Step, Terms};
use super::options::Handshake;
use super::retries::{Due, Retries};
use crate::Arm;
use crate::ib::datagram::Destination;
use crate::ib::resolver::{Purpose, Route};
use crate::ib::verbs::{AsyncEvent, Subscription};

/// The most peers' handshakes that can be unfinished. Requests beyond that are ignored, and come again.
const MAX_INCOMING: usize = 1024;
/// How many finished handshakes are remembered, in case their datagrams come again.
const REMEMBERED: usize = 1024;
/// The most datagrams that wait for room to be sent. More are dropped, as the network might.
const MAX_BACKLOG: usize = 4096;

/// A datagram and its destination.
#[derive(Clone)]
struct Packet {
    /// Of its handshake.
    id: u64,
    to: Destination,
    datagram: Vec<u8>,
}

/// A handshake that we started.
struct Outgoing {
    request: Packet,
    ep: SlotId,
    peer: Peer,
    half: Half,
    /// Why its request could not be sent, the last time that it could not.
    failure: Option<Error>,
}

/// A handshake that a peer started.
struct Incoming {
    reply: Packet,
    qp: u32,
}

/// The last few ids that were put in.
#[derive(Default)]
struct Recent(VecDeque<u64>);

impl Recent {
    fn insert(&mut self, id: u64) {
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        self.0.push_back(id);
    }
}

/// The owner's handle. Dropping it stops all handshakes.
pub(super) struct Connector {
    watch: Watch,
    _changes: Subscription,
    exchange: Arc<Mutex<Exchange>>,
    factory: Arc<Factory>,
    pub own: Peer,
}

impl Connector {
    pub fn start(factory: Factory, handshake: Handshake, dispatcher: Arc<Dispatcher>) -> Result<Self> {
        let (carrier, fd) = Carrier::open(&factory.port, handshake)?;
        let contact =
            Contact { secret: host::secret(), port: factory.port.address, number: carrier.number.into() };
        let own = Peer::new(contact, host::name().as_bytes());
        let factory = Arc::new(factory);
        let exchange = Arc::new(Mutex::new(Exchange {
            carrier,
            backlog: VecDeque::new(),
            unrouted: HashMap::new(),
            outgoing: Retries::new(factory.timing.handshake()),
            incoming: Retries::new(factory.timing.handshake()),
            heard: HashMap::new(),
            withdrawn: Recent::default(),
            answered: Recent::default(),
            own: own.clone(),
            factory: factory.clone(),
            dispatcher,
        }));
        let (served, told, number) = (exchange.clone(), exchange.clone(), factory.port.number);
        let _changes = Subscription::new(&factory.port.device, move |event| {
            match event {
                AsyncEvent::PortChanged(port) | AsyncEvent::PortUp(port) if port == number => {}
                AsyncEvent::QpFailed(qp, _) if qp == contact.number.get() => {}
                _ => return,
            }
            told.lock().carrier.hear(event);
        });
        let watch = Watch::new(fd, Wait::READABLE.or_until(Instant::now()), move |_| served.lock().serve())?;
        Ok(Self { watch, _changes, exchange, factory, own })
    }

    /// Starts to connect endpoint `ep` to `peer`, and returns the handshake's id.
    pub fn connect(&self, ep: SlotId, peer: &Peer, greeting: &[u8]) -> Result<u64> {
        if !self.exchange.lock().reserve() {
            return Err(Status::NoMemory.into());
        }
        self.factory.port.check_address()?;
        let to = destination(&self.factory.port, &self.own.contact, &peer.contact, Purpose::Connect)?;
        let (half, id, now) = (self.factory.make()?, u64::from_ne_bytes(host::secret()), Instant::now());
        let request =
            Message { step: Step::Request, id, from: self.own.clone(), terms: half.terms, greeting };
        let request = Packet { id, to, datagram: request.encode(&peer.contact.secret) };
        let outgoing = Outgoing { request, ep, peer: peer.clone(), half, failure: None };
        self.exchange.lock().outgoing.insert(id, outgoing, now);
        self.watch.set(Wait::READABLE.or_until(now));
        Ok(id)
    }

    /// Gives a handshake up. False if it is too late, and its outcome is in the mailbox.
    pub fn withdraw(&self, id: u64) -> bool {
        let mut exchange = self.exchange.lock();
        let Some(Outgoing { half, .. }) = exchange.outgoing.remove(id) else { return false };
        exchange.forget(id, half);
        true
    }
}

/// The handshakes in progress.
struct Exchange {
    carrier: Carrier,
    backlog: VecDeque<Packet>,
    /// The requests whose way back is being looked for, by id. Until it is known, joining a queue pair would wait for it.
    unrouted: HashMap<u64, (Arc<Route>, Vec<u8>)>,
    outgoing: Retries<Outgoing>,
    incoming: Retries<Incoming>,
    /// When each interface that we are connecting to last replied.
    heard: HashMap<Secret, Instant>,
    withdrawn: Recent,
    answered: Recent,
    own: Peer,
    factory: Arc<Factory>,
    dispatcher: Arc<Dispatcher>,
}

impl Exchange {
    /// Whether the tables have memory for one more handshake, and for the outcomes of all.
    fn reserve(&mut self) -> bool {
        self.outgoing.reserve() && self.incoming.reserve() && self.dispatcher.reserve(self.outgoing.len() + 1)
    }

    /// One bounded turn on the background thread.
    fn serve(&mut self) -> Option<Wait> {
        let now = Instant::now();
        match self.turn(now) {
            Ok(Arm::Busy) => Some(Wait::READABLE.or_until(now)),
            Ok(Arm::Armed) => {
                let lacks_route =
                    !self.unrouted.is_empty() || (!self.backlog.is_empty() && self.carrier.has_room());
                let look = lacks_route.then(|| now + Route::POLL);
                let next =
                    [self.outgoing.deadline(), self.incoming.deadline(), look].into_iter().flatten().min();
                Some(next.map_or(Wait::READABLE, |next| Wait::READABLE.or_until(next)))
            }
            Err(error) => {
                self.dispatcher.post(Mail::Broken(error));
                None
            }
        }
    }

    fn turn(&mut self, now: Instant) -> Result<Arm> {
        for datagram in self.carrier.receive()? {
            self.receive(&datagram, now);
        }
        self.repeat(now);
        self.take_routes(now);
        self.backlog.retain(|packet| !self.carrier.send(packet.id, &packet.to, &packet.datagram));
        for (id, error) in self.carrier.unsent.drain(..) {
            match self.outgoing.get_mut(id) {
                Some(outgoing) => outgoing.failure = Some(error),
                None => ucs::debug!("rc_verbs cannot answer a peer: {error}"),
            }
        }
        if self.backlog.is_empty() {
            self.backlog.shrink_to_fit();
        }
        self.carrier.arm()
    }

    /// Goes on with the handshakes whose routes have been found, and ends those whose routes have not.
    fn take_routes(&mut self, now: Instant) {
        let known = Vec::from_iter(self.unrouted.extract_if(|_, (route, _)| route.outcome().is_some()));
        for (_, (route, request)) in known {
            match route.outcome() {
                Some(Err(error)) => ucs::debug!("rc_verbs cannot answer a request: {error}"),
                _ => self.receive(&request, now),
            }
        }
        if self.unrouted.is_empty() {
            self.unrouted.shrink_to_fit();
        }
        for _ in 0..self.backlog.len() {
            let Some(packet) = self.backlog.pop_front() else { break };
            let Some(Err(error)) = packet.to.route.outcome() else {
                self.backlog.push_back(packet);
                continue;
            };
            if let Some(outgoing) = self.outgoing.remove(packet.id) {
                self.give_up(packet.id, outgoing, &error.to_string());
            }
        }
    }

    fn receive(&mut self, datagram: &[u8], now: Instant) {
        let Some(message) = Message::decode(datagram, &self.own.contact.secret) else { return };
        let id = message.id;
        match message.step {
            Step::Request => self.answer(message, datagram, now),
            Step::Reply => self.conclude(&message, now),
            Step::Refuse => {
                if let Some(refused) = self.outgoing.remove(id) {
                    self.give_up(id, refused, "the peer could not make a queue pair; see its log");
                }
            }
            Step::Ready | Step::Withdraw => {
                if let Some(Incoming { qp, .. }) = self.incoming.remove(id) {
                    self.answered.insert(id);
                    self.dispatcher.post(match message.step {
                        Step::Ready => Mail::Ready(qp),
                        _ => Mail::Failed(qp, "the peer closed the connection before it was up"),
                    });
                }
            }
        }
    }

    /// Handles a request.
    fn answer(&mut self, request: Message<'_>, datagram: &[u8], now: Instant) {
        let Message { id, from, terms, greeting, .. } = request;
        if self.incoming.len() + self.unrouted.len() >= MAX_INCOMING
            || self.unrouted.contains_key(&id)
            || self.incoming.contains(id)
            || self.answered.0.contains(&id)
            || !self.reserve()
        {
            return;
        }
        let Some(to) = self.way_back(&from) else { return };
        if !to.route.is_found() {
            if self.unrouted.try_reserve(1).is_ok() {
                self.unrouted.insert(id, (to.route, datagram.into()));
            }
            return;
        }
        if self.factory.rationing.is_some_and(|it| it.refuses(greeting, self.factory.receives.peers())) {
            return self.send(self.packet(to, &from, Step::Refuse, id, Terms::default()));
        }
        let joined = self
            .factory
            .make()
            .and_then(|half| Ok((half.terms, self.factory.join(half, &from.contact, terms)?)));
        match joined {
            Ok((terms, established)) => {
                let reply = self.packet(to, &from, Step::Reply, id, terms);
                self.incoming.insert(id, Incoming { reply, qp: established.qp.qp.number }, now);
                self.dispatcher.follow(&established.qp);
                self.dispatcher.post(Mail::Accepted(established, from, greeting.into()));
            }
            Err(error) => {
                ucs::warn!("refusing a connection from {from}: {error}");
                self.send(self.packet(to, &from, Step::Refuse, id, Terms::default()));
            }
        }
    }

    /// Handles a reply, which may be a repeat because our `Ready` was lost.
    fn conclude(&mut self, reply: &Message<'_>, now: Instant) {
        let mut to = None;
        if let Some(Outgoing { request, ep, peer, half, .. }) = self.outgoing.remove(reply.id) {
            self.heard.insert(peer.contact.secret, now);
            to = Some(request.to);
            let outcome = self.factory.join(half, &peer.contact, reply.terms);
            match &outcome {
                Ok(established) => self.dispatcher.follow(&established.qp),
                Err(_) => self.withdrawn.insert(reply.id),
            }
            let outcome = outcome.map_err(|error| self.unreachable(&peer, &error.to_string()));
            self.dispatcher.post(Mail::Connected(ep, outcome));
        }
        if let Some(to) = to.or_else(|| self.way_back(&reply.from)) {
            let step = if self.withdrawn.0.contains(&reply.id) { Step::Withdraw } else { Step::Ready };
            self.send(self.packet(to, &reply.from, step, reply.id, Terms::default()));
        }
    }

    /// Sends what is due, and ends the handshakes that have run out of time.
    fn repeat(&mut self, now: Instant) {
        while let Some(due) =
            self.outgoing.due(now, |outgoing| self.heard.get(&outgoing.peer.contact.secret).copied())
        {
            match due {
                Due::Send(Outgoing { request, .. }) => {
                    let request = request.clone();
                    self.send(request);
                }
                Due::Expired(id, outgoing) => {
                    let failure =
                        self.carrier.failure.as_ref().or(outgoing.failure.as_ref()).map(Error::to_string);
                    let why = self.factory.port.trouble().or(failure.as_deref()).unwrap_or(
                        "no answer; likely cause: the peer has exited or restarted, or the network drops its packets",
                    );
                    self.give_up(id, outgoing, why);
                }
            }
        }
        if self.outgoing.len() == 0 {
            self.heard.clear();
        }
        while let Some(due) = self.incoming.due(now, |_| None) {
            match due {
                Due::Send(Incoming { reply, .. }) => {
                    let reply = reply.clone();
                    self.send(reply);
                }
                // The peer may only be stopped. If it is gone, the first probe finds out.
                Due::Expired(id, Incoming { qp, .. }) => {
                    self.answered.insert(id);
                    self.dispatcher.post(Mail::Ready(qp));
                }
            }
        }
    }

    /// Ends a handshake of ours. Its request goes too, so that nobody looks for a route for that.
    fn forget(&mut self, id: u64, half: Half) {
        self.withdrawn.insert(id);
        self.backlog.retain(|packet| packet.id != id);
        self.factory.discard(half);
    }

    fn give_up(&mut self, id: u64, Outgoing { ep, peer, half, .. }: Outgoing, why: &str) {
        self.forget(id, half);
        self.dispatcher.post(Mail::Connected(ep, Err(self.unreachable(&peer, why))));
    }

    fn way_back(&self, peer: &Peer) -> Option<Destination> {
        destination(&self.factory.port, &self.own.contact, &peer.contact, Purpose::Answer)
            .inspect_err(|error| ucs::debug!("rc_verbs cannot answer {peer}: {error}"))
            .ok()
    }

    fn unreachable(&self, peer: &Peer, why: &str) -> Error {
        Error::new(Status::Unreachable, format!("{} cannot connect to {peer}: {why}", self.factory.port.name))
    }

    fn packet(&self, to: Destination, peer: &Peer, step: Step, id: u64, terms: Terms) -> Packet {
        let message = Message { step, id, from: self.own.clone(), terms, greeting: &[] };
        Packet { id, to, datagram: message.encode(&peer.contact.secret) }
    }

    fn send(&mut self, packet: Packet) {
        let lacks_route = packet.to.route.outcome().is_none();
        let is_repeated = lacks_route && self.backlog.iter().any(|waiting| waiting.id == packet.id);
        if self.backlog.len() < MAX_BACKLOG && !is_repeated {
            self.backlog.push_back(packet);
        }
    }
}
