//! Engines on a network that loses, repeats and reorders, and a clock that jumps to whatever is due next.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

use ucs::mem::Span;
use ucs::slots::SlotId;
use ucs::{Error, Status};

use super::allocator::refusing;
use super::fabric::{Datagram, Nic, origin};
use crate::EpId;
use crate::ib::framing;
use crate::ib::ud::device::Buffer;
use crate::ib::ud::protocol::{Engine, Notice, Payload, Received, Time, Timing};
use crate::ib::ud::wire::{Address, HEADER_LEN, Kind};
use crate::{Post, Token};

pub const MICRO: Time = 1000;
pub const MILLI: Time = 1000 * MICRO;
pub const TIMEOUT: Time = 3000 * MILLI;

/// The message with this number and length.
pub fn message(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = number.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()[1..].repeat(len.div_ceil(7));
    bytes.truncate(len);
    bytes
}

impl Datagram {
    pub fn is(&self, kind: Kind) -> bool {
        self.bytes[0] == kind as u8
    }
}

/// What an owner has heard about one end.
#[derive(Debug, Default)]
pub struct Log {
    pub messages: Vec<Vec<u8>>,
    pub blocked: bool,
    /// When it was told that the peer is silent.
    pub silences: Vec<Time>,
    pub ended: Option<(Time, Option<Error>)>,
}

pub struct Node {
    pub engine: Engine<Nic>,
    pub address: Address,
    /// Whether the owner reads its notices. The protocol runs regardless.
    pub reading: bool,
    /// Whether the process runs at all.
    pub alive: bool,
    /// What its device has taken while it is stopped.
    backlog: Option<Vec<Datagram>>,
    pub out_of_memory: bool,
    pub accepted: Vec<(SlotId, Vec<u8>)>,
    pub logs: BTreeMap<SlotId, Log>,
    pub results: BTreeMap<u64, Result<u64, Status>>,
    /// Each post in flight: its end, and the memory that it lent.
    pub lent: BTreeMap<u64, (SlotId, Vec<u8>)>,
}

impl Node {
    fn read(&mut self, now: Time) {
        while let Some(notice) = self.engine.next_notice() {
            match &notice {
                Notice::Message(EpId(id), Received { packed, payload, .. }) => {
                    let bytes = match payload {
                        Payload::Held(datagram) => &datagram.bytes[HEADER_LEN..],
                        Payload::Copied(bytes) => bytes,
                    };
                    let first = if *packed { framing::split(bytes) } else { Some((bytes, &[][..])) };
                    let messages = std::iter::successors(first, |(_, rest)| framing::split(rest));
                    self.live(*id).messages.extend(messages.map(|(message, _)| message.into()));
                }
                Notice::Completed(token, result) => {
                    let (_, memory) = self.lent.remove(&token.0).expect("one completion for each post");
                    assert!(!self.engine.device().reads(Span::of(&memory)));
                    self.results.insert(token.0, *result);
                }
                Notice::Writable(EpId(id)) => self.live(*id).blocked = false,
                Notice::Accepted(EpId(id), greeting) => {
                    assert!(self.logs.insert(*id, Log::default()).is_none());
                    self.accepted.push((*id, greeting.to_vec()));
                }
                Notice::Silent(EpId(id), _) => self.live(*id).silences.push(now),
                Notice::Ended(EpId(id), error) => {
                    assert!(
                        self.lent.values().all(|(owner, _)| owner != id),
                        "completions come before Ended"
                    );
                    self.live(*id).ended = Some((now, error.clone()));
                }
            }
            self.engine.recycle(notice);
        }
    }

    fn live(&mut self, id: SlotId) -> &mut Log {
        self.logs.get_mut(&id).filter(|log| log.ended.is_none()).expect("after Accepted, and before Ended")
    }
}

/// A node's number, and one of its ends.
pub type Side = (usize, SlotId);
type Filter = Box<dyn FnMut(&Datagram) -> bool>;

pub struct World {
    pub now: Time,
    pub random: fastrand::Rng,
    pub nodes: Vec<Node>,
    pub mtu: usize,
    pub latency: Time,
    /// The chances that a datagram is lost, comes twice, and is held up.
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
    /// The chance that a device leaves the rest of its queue for later.
    pub sloth: f64,
    /// Node 0 takes this long over each datagram, and has room for this many.
    pub bottleneck: Option<(Time, u64)>,
    busy_until: Time,
    /// Sees each datagram as it is sent, and loses those for which it is true.
    pub drops: Filter,
    /// Every datagram that was sent, while this is `Some`.
    pub trace: Option<Vec<Datagram>>,
    flying: BTreeMap<(Time, u64), Datagram>,
    /// When to visit which node.
    visits: BTreeSet<(Time, usize)>,
    serial: u64,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            now: 0,
            random: fastrand::Rng::with_seed(seed),
            nodes: Vec::new(),
            mtu: 1024,
            latency: 10 * MICRO,
            loss: 0.0,
            duplication: 0.0,
            reordering: 0.0,
            sloth: 0.0,
            bottleneck: None,
            busy_until: 0,
            drops: Box::new(|_| false),
            trace: None,
            flying: BTreeMap::new(),
            visits: BTreeSet::new(),
            serial: 0,
        }
    }

    /// Two nodes and a connection that has gone quiet, with the trace on.
    pub fn pair() -> (Self, Side, Side) {
        let mut world = Self::new(1);
        let (from, to) = (world.add(), world.add());
        let client = world.connect(from, to, b"");
        world.run(MILLI);
        world.trace = Some(Vec::new());
        let server = (to, world.nodes[to].accepted[0].0);
        (world, client, server)
    }

    pub fn add(&mut self) -> usize {
        let node = self.boot(self.nodes.len());
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Puts a new process on the same queue pair.
    pub fn restart(&mut self, node: usize) -> Node {
        let fresh = self.boot(node);
        std::mem::replace(&mut self.nodes[node], fresh)
    }

    fn boot(&mut self, number: usize) -> Node {
        let secret = self.random.u128(..).to_ne_bytes();
        let address = Address { origin: origin(number), secret, host: format!("node{number}").into() };
        let timing = Timing { timeout: TIMEOUT, min_wait: 100 * MICRO };
        let engine = Engine::new(Nic::new(number, self.mtu), address.clone(), timing, self.random.u128(..));
        let (accepted, logs, results, lent) = Default::default();
        Node {
            engine,
            address,
            reading: true,
            alive: true,
            backlog: None,
            out_of_memory: false,
            accepted,
            logs,
            results,
            lent,
        }
    }

    /// Stops a process, whose device goes on taking datagrams.
    pub fn stop(&mut self, node: usize) {
        (self.nodes[node].alive, self.nodes[node].backlog) = (false, Some(Vec::new()));
    }

    pub fn resume(&mut self, node: usize) {
        self.nodes[node].alive = true;
        self.nodes[node].backlog.take().into_iter().flatten().for_each(|datagram| self.inject(datagram, 0));
        self.engine(node);
    }

    /// The engine of `node`, which is visited once the caller has done with it.
    pub fn engine(&mut self, node: usize) -> &mut Engine<Nic> {
        self.visits.insert((self.now, node));
        self.nodes[node].engine.set_time(self.now);
        &mut self.nodes[node].engine
    }

    pub fn log(&self, (node, id): Side) -> &Log {
        &self.nodes[node].logs[&id]
    }

    pub fn connect(&mut self, from: usize, to: usize, greeting: &[u8]) -> Side {
        self.connect_to(from, self.nodes[to].address.clone(), greeting)
    }

    pub fn connect_to(&mut self, from: usize, address: Address, greeting: &[u8]) -> Side {
        let id = self.engine(from).connect(address, greeting).unwrap();
        self.nodes[from].logs.insert(id, Log::default());
        (from, id)
    }

    /// Makes a post that lends `memory`, and returns its token if it was taken.
    fn post(
        &mut self,
        (node, id): Side,
        memory: Vec<u8>,
        post: impl FnOnce(&mut Engine<Nic>, &[u8], Token) -> Result<Post, Status>,
    ) -> Option<u64> {
        self.serial += 1;
        let token = self.serial;
        let (refuses, engine) = (self.nodes[node].out_of_memory, self.engine(node));
        let answer = refusing(refuses, || post(engine, &memory, Token(token))).unwrap();
        let node = &mut self.nodes[node];
        match answer {
            Post::Full => node.live(id).blocked = true,
            Post::Done => _ = node.results.insert(token, Ok(0)),
            Post::InFlight => _ = node.lent.insert(token, (id, memory)),
        }
        (answer != Post::Full).then_some(token)
    }

    pub fn send(&mut self, side: Side, bytes: &[u8]) -> Option<u64> {
        self.post(side, Vec::new(), |engine, _, token| {
            let Some(mut room) = engine.reserve(side.1, bytes.len())? else { return Ok(Post::Full) };
            room.bytes().copy_from_slice(bytes);
            engine.commit(room, bytes.len(), token);
            Ok(Post::InFlight)
        })
    }

    pub fn send_zcopy(&mut self, side: Side, bytes: &[u8]) -> Option<u64> {
        let (header, payload) = bytes.split_at(bytes.len().min(20));
        // SAFETY: the node keeps the payload until the completion.
        self.post(side, payload.into(), |engine, payload, token| unsafe {
            engine.send_zcopy(side.1, header, Buffer { span: Span::of(payload), key: 0 }, token)
        })
    }

    pub fn flush(&mut self, side: Side) -> Option<u64> {
        self.post(side, Vec::new(), |engine, _, token| engine.flush(side.1, token))
    }

    /// Sends a message that no later one joins.
    pub fn send_alone(&mut self, side: Side, bytes: &[u8]) -> Option<u64> {
        self.send(side, bytes).inspect(|_| self.engine(side.0).transmit())
    }

    /// Sends `count` messages of `len` bytes one by one, waiting for `Writable` when it must.
    pub fn stream(&mut self, side: Side, count: u64, len: usize) {
        for number in 0..count {
            while self.send_alone(side, &message(number, len)).is_none() {
                self.until(|world| !world.log(side).blocked);
            }
        }
    }

    /// Waits for the messages of [`stream`](Self::stream), and checks them.
    #[track_caller]
    pub fn expect(&mut self, side: Side, count: u64, len: usize) {
        self.until(|world| world.log(side).messages.len() as u64 >= count);
        assert!(self.log(side).messages.iter().cloned().eq((0..count).map(|number| message(number, len))));
    }

    /// Waits for an end, and returns when it came and why.
    #[track_caller]
    pub fn ended(&mut self, side: Side) -> (Time, Option<Error>) {
        self.until(|world| world.log(side).ended.is_some());
        self.log(side).ended.clone().unwrap()
    }

    /// How many datagrams of `kind` are in the trace.
    pub fn count(&self, kind: Kind) -> usize {
        self.trace.iter().flatten().filter(|datagram| datagram.is(kind)).count()
    }

    /// Makes `datagram` arrive after `delay`, whatever the network is like.
    pub fn inject(&mut self, datagram: Datagram, delay: Time) {
        self.serial += 1;
        self.visits.insert((self.now + delay, datagram.to));
        self.flying.insert((self.now + delay, self.serial), datagram);
    }

    pub fn run(&mut self, time: Time) {
        let end = self.now + time;
        while self.visits.first().is_some_and(|&(time, _)| time <= end) {
            self.step();
        }
        self.now = end;
    }

    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&Self) -> bool) {
        let end = self.now + 20 * TIMEOUT;
        while !done(self) {
            assert!(self.now < end && self.step(), "it does not happen");
        }
    }

    /// Visits the node that is due next, as its driver would. False if none ever is.
    pub fn step(&mut self) -> bool {
        let Some((now, number)) = self.visits.pop_first() else { return false };
        self.now = now;
        while let Some(arrival) = self.flying.first_entry().filter(|arrival| arrival.key().0 <= now) {
            let datagram = arrival.remove();
            let node = &mut self.nodes[datagram.to];
            if node.alive {
                node.engine.set_time(now);
                refusing(node.out_of_memory, || node.engine.receive(datagram, node.reading));
            } else if let Some(backlog) = &mut node.backlog {
                backlog.push(datagram);
            }
        }
        let node = &mut self.nodes[number];
        if !node.alive {
            return true;
        }
        node.engine.set_time(now);
        refusing(node.out_of_memory, || {
            node.engine.expire();
            node.engine.transmit();
        });
        let mut busy = !node.engine.device().is_idle();
        if node.reading {
            node.read(now);
        }
        busy |= node.engine.has_output();
        let next = node.engine.deadline().into_iter().chain(busy.then_some(now + MICRO));
        self.visits.extend(next.map(|time| (time.max(now + 1), number)));
        while self.random.f64() >= self.sloth
            && let Some(datagram) = self.nodes[number].engine.device().emit()
        {
            self.carry(datagram);
        }
        true
    }

    fn carry(&mut self, datagram: Datagram) {
        if let Some(trace) = &mut self.trace {
            trace.push(datagram.clone());
        }
        if (self.drops)(&datagram) || self.random.f64() < self.loss {
            return;
        }
        if let Some((each, room)) = self.bottleneck.filter(|_| datagram.to == 0) {
            let wait = self.busy_until.saturating_sub(self.now);
            if wait < each * room {
                self.busy_until = self.now + wait + each;
                self.inject(datagram, self.latency + wait);
            }
            return;
        }
        let copies = 1 + usize::from(self.random.f64() < self.duplication);
        for copy in std::iter::repeat_n(datagram, copies) {
            // From a little, which only reorders, to long enough to outlive its connection.
            let longest = self.latency << self.random.u32(..12);
            let held = if self.random.f64() < self.reordering { self.random.u64(..longest) } else { 0 };
            self.inject(copy, self.latency + held);
        }
    }
}
