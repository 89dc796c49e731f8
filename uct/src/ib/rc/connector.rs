//! Connects queue pairs on the background thread, so that neither end's owner has to poll for it.
//!
//! A call ends in exactly one piece of mail, unless it is withdrawn. However often a request is repeated, it
//! makes one connection. The owner takes this lock only to start or withdraw a call.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use parking_lot::Mutex;
use ucs::slots::SlotId;
use ucs::sys::background::{Wait, Watch};
use ucs::sys::host;
use ucs::{Error, Result, Status};

use super::dispatcher::{Dispatcher, Mail};
use super::factory::{Factory, Half};
use super::handshake::{Contact, MAX_DATAGRAM, Message, Peer, Secret, Step, Terms};
use super::retries::{Due, Retries};
use crate::Arm;
use crate::ib::completions::Completions;
use crate::ib::datagram::{DatagramQp, DatagramSizes, Destination};
use crate::ib::port::Port;

/// The most peers' handshakes that can be unfinished. Requests beyond that are ignored, and come again.
const MAX_ANSWERING: usize = 1024;
/// How many finished handshakes are remembered, in case their datagrams come again.
const REMEMBERED: usize = 1024;
/// The most datagrams that wait for room to be sent. More are dropped, as the network might.
const MAX_BACKLOG: usize = 4096;

#[derive(Clone)]
struct Letter {
    to: Destination,
    datagram: Vec<u8>,
}

/// A handshake that we started.
struct Call {
    request: Letter,
    ep: SlotId,
    peer: Peer,
    half: Half,
}

/// A handshake that a peer started.
struct Answer {
    reply: Letter,
    qp: u32,
}

/// The last few numbers that were put in.
#[derive(Default)]
struct Recent(VecDeque<u64>);

impl Recent {
    fn insert(&mut self, call: u64) {
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        self.0.push_back(call);
    }
}

/// The owner's handle. Dropping it stops all handshakes.
pub(super) struct Connector {
    watch: Watch,
    exchange: Arc<Mutex<Exchange>>,
    factory: Arc<Factory>,
    pub own: Peer,
}

impl Connector {
    pub fn start(factory: Factory, dispatcher: Arc<Dispatcher>) -> Result<Self> {
        let (port, limits) = (&factory.port, &factory.port.device.limits);
        let depth = limits.queue_depth.min(limits.cq_depth / 2).min(64);
        let completions = Completions::new(&port.device, depth * 2, true)?;
        let sizes = DatagramSizes { sends: depth, receives: depth, head_len: MAX_DATAGRAM };
        let qp = DatagramQp::new(port, completions.cq(), sizes)?;
        let fd = completions.duplicate_fd()?;
        let contact = Contact { secret: host::secret(), port: port.address, qp: qp.number().into() };
        let own = Peer::new(contact, host::name().as_bytes());
        let factory = Arc::new(factory);
        let exchange = Arc::new(Mutex::new(Exchange {
            qp,
            completions,
            backlog: VecDeque::new(),
            calls: Retries::new(factory.timing.handshake()),
            answers: Retries::new(factory.timing.handshake()),
            heard: HashMap::new(),
            withdrawn: Recent::default(),
            answered: Recent::default(),
            failure: None,
            own: own.clone(),
            factory: factory.clone(),
            dispatcher,
        }));
        let served = exchange.clone();
        let watch = Watch::new(fd, Wait::READABLE.or_until(Instant::now()), move |_| served.lock().serve())?;
        Ok(Self { watch, exchange, factory, own })
    }

    /// Starts to connect endpoint `ep` to `peer`, and returns the call's number.
    pub fn call(&self, ep: SlotId, peer: &Peer, greeting: &[u8]) -> Result<u64> {
        if !self.exchange.lock().reserve() {
            return Err(Status::NoMemory.into());
        }
        let to = destination(&self.factory.port, &peer.contact)?;
        let (half, call, now) = (self.factory.make()?, u64::from_ne_bytes(host::secret()), Instant::now());
        let request =
            Message { step: Step::Request, call, from: self.own.clone(), terms: half.terms, greeting };
        let request = Letter { to, datagram: request.encode(&peer.contact.secret) };
        self.exchange.lock().calls.insert(call, Call { request, ep, peer: peer.clone(), half }, now);
        self.watch.set(Wait::READABLE.or_until(now));
        Ok(call)
    }

    /// Gives a call up. False if it is too late, and its outcome is in the mailbox.
    pub fn withdraw(&self, call: u64) -> bool {
        let mut exchange = self.exchange.lock();
        let Some(Call { half, .. }) = exchange.calls.remove(call) else { return false };
        exchange.withdrawn.insert(call);
        self.factory.discard(half);
        true
    }
}

fn destination(port: &Port, contact: &Contact) -> Result<Destination> {
    Ok(Destination { route: port.route(&contact.port)?, qp: contact.qp.get() })
}

/// The handshakes in progress.
struct Exchange {
    qp: DatagramQp,
    completions: Completions,
    backlog: VecDeque<Letter>,
    calls: Retries<Call>,
    answers: Retries<Answer>,
    /// When each interface that we are calling last replied.
    heard: HashMap<Secret, Instant>,
    withdrawn: Recent,
    answered: Recent,
    /// Why no handshake works any more. Connections that are up do not depend on that.
    failure: Option<Error>,
    own: Peer,
    factory: Arc<Factory>,
    dispatcher: Arc<Dispatcher>,
}

impl Exchange {
    /// Whether the tables have memory for one more handshake, and for the outcomes of all.
    fn reserve(&mut self) -> bool {
        self.calls.reserve() && self.answers.reserve() && self.dispatcher.reserve(self.calls.len() + 1)
    }

    /// One bounded turn on the background thread.
    fn serve(&mut self) -> Option<Wait> {
        let now = Instant::now();
        match self.turn(now) {
            Ok(Arm::Busy) => Some(Wait::READABLE.or_until(now)),
            Ok(Arm::Armed) => {
                let next = self.calls.deadline().into_iter().chain(self.answers.deadline()).min();
                Some(next.map_or(Wait::READABLE, |next| Wait::READABLE.or_until(next)))
            }
            Err(error) => {
                self.dispatcher.post(Mail::Broken(error));
                None
            }
        }
    }

    fn turn(&mut self, now: Instant) -> Result<Arm> {
        self.completions.fill();
        while let Some(completion) = self.completions.pop() {
            if let Some(datagram) = self.qp.complete(&completion) {
                let bytes = self.qp.bytes(&datagram).to_vec();
                self.qp.release(datagram);
                if let Some(message) = Message::decode(&bytes, &self.own.contact.secret) {
                    self.receive(message, now);
                }
            } else if !completion.succeeded()
                && let Err(error) = self.qp.recover(&completion, &self.factory.port)
            {
                self.failure.get_or_insert(error);
            }
        }
        self.qp.refill()?;
        self.repeat(now);
        while let Some(letter) = self.backlog.front()
            && self.qp.push(&letter.to, &[&letter.datagram]).is_some()
        {
            self.backlog.pop_front();
        }
        if self.backlog.is_empty() {
            self.backlog.shrink_to_fit();
        }
        self.qp.ring(true)?;
        self.completions.arm()
    }

    fn receive(&mut self, message: Message<'_>, now: Instant) {
        let call = message.call;
        match message.step {
            Step::Request => self.answer(message, now),
            Step::Reply => self.conclude(&message, now),
            Step::Refuse => {
                if let Some(refused) = self.calls.remove(call) {
                    self.give_up(call, refused, "the peer could not make a queue pair; see its log");
                }
            }
            Step::Ready | Step::Withdraw => {
                if let Some(Answer { qp, .. }) = self.answers.remove(call) {
                    self.answered.insert(call);
                    self.dispatcher.post(match message.step {
                        Step::Ready => Mail::Ready(qp),
                        _ => Mail::Failed(qp, "the peer closed the connection before it was up"),
                    });
                }
            }
        }
    }

    /// Handles a request.
    fn answer(&mut self, request: Message<'_>, now: Instant) {
        let Message { call, from, terms, greeting, .. } = request;
        if self.answers.len() >= MAX_ANSWERING
            || self.answers.contains(call)
            || self.answered.0.contains(&call)
            || !self.reserve()
        {
            return;
        }
        let Ok(to) = destination(&self.factory.port, &from.contact) else { return };
        let joined = self
            .factory
            .make()
            .and_then(|half| Ok((half.terms, self.factory.join(half, &from.contact, terms)?)));
        match joined {
            Ok((terms, established)) => {
                let reply = self.letter(to, &from, Step::Reply, call, terms);
                self.answers.insert(call, Answer { reply, qp: established.qp.qp.number }, now);
                self.dispatcher.follow(&established.qp);
                self.dispatcher.post(Mail::Accepted(established, from, greeting.into()));
            }
            Err(error) => {
                ucs::warn!("refusing a connection from {from}: {error}");
                self.send(self.letter(to, &from, Step::Refuse, call, Terms::default()));
            }
        }
    }

    /// Handles a reply, which may be a repeat because our last word was lost.
    fn conclude(&mut self, reply: &Message<'_>, now: Instant) {
        let mut to = None;
        if let Some(Call { request, ep, peer, half }) = self.calls.remove(reply.call) {
            self.heard.insert(peer.contact.secret, now);
            to = Some(request.to);
            let outcome = self.factory.join(half, &peer.contact, reply.terms);
            match &outcome {
                Ok(established) => self.dispatcher.follow(&established.qp),
                Err(_) => self.withdrawn.insert(reply.call),
            }
            let outcome = outcome.map_err(|error| self.unreachable(&peer, &error.to_string()));
            self.dispatcher.post(Mail::Called(ep, outcome));
        }
        if let Some(to) = to.or_else(|| destination(&self.factory.port, &reply.from.contact).ok()) {
            let step = if self.withdrawn.0.contains(&reply.call) { Step::Withdraw } else { Step::Ready };
            self.send(self.letter(to, &reply.from, step, reply.call, Terms::default()));
        }
    }

    /// Sends what is due, and ends the handshakes that have run out of time.
    fn repeat(&mut self, now: Instant) {
        while let Some(due) = self.calls.due(now, |call| self.heard.get(&call.peer.contact.secret).copied()) {
            match due {
                Due::Send(Call { request, .. }) => {
                    let request = request.clone();
                    self.send(request);
                }
                Due::Expired(number, call) if self.failure.is_some() => {
                    self.give_up(number, call, &self.failure.as_ref().map(Error::to_string).unwrap_or_default());
                }
                Due::Expired(number, call) if self.factory.port.is_up() => self.give_up(
                    number,
                    call,
                    "no answer; likely cause: the peer has exited or restarted, or the network drops its packets",
                ),
                Due::Expired(number, call) => self.give_up(number, call, "the local port is down"),
            }
        }
        if self.calls.len() == 0 {
            self.heard.clear();
        }
        while let Some(due) = self.answers.due(now, |_| None) {
            match due {
                Due::Send(Answer { reply, .. }) => {
                    let reply = reply.clone();
                    self.send(reply);
                }
                // The caller may only be stopped. If it is gone, the first probe finds out.
                Due::Expired(call, Answer { qp, .. }) => {
                    self.answered.insert(call);
                    self.dispatcher.post(Mail::Ready(qp));
                }
            }
        }
    }

    fn give_up(&mut self, number: u64, Call { ep, peer, half, .. }: Call, why: &str) {
        self.withdrawn.insert(number);
        self.factory.discard(half);
        self.dispatcher.post(Mail::Called(ep, Err(self.unreachable(&peer, why))));
    }

    fn unreachable(&self, peer: &Peer, why: &str) -> Error {
        Error::new(Status::Unreachable, format!("{} cannot connect to {peer}: {why}", self.factory.port.name))
    }

    fn letter(&self, to: Destination, peer: &Peer, step: Step, call: u64, terms: Terms) -> Letter {
        let message = Message { step, call, from: self.own.clone(), terms, greeting: &[] };
        Letter { to, datagram: message.encode(&peer.contact.secret) }
    }

    fn send(&mut self, letter: Letter) {
        if self.backlog.len() < MAX_BACKLOG {
            self.backlog.push_back(letter);
        }
    }
}
