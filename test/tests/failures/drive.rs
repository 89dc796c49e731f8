//! Blocking steps for one worker whose peers are other processes, and for two in one process.
//!
//! A message's tag is the seed of its payload.

use rucx_test::wait::Patience;
use rucx_test::{Channel, Child, pattern};
use ucp::raw::{Completion, EndpointId, Posted, Sink, Source, Span};
use ucp::{Context, Protocol, Status, Transport};
use uct::MdCounters;
use uct::ib::fake::{self, Card};
use uct::sim::Network;

use crate::rig::{A, B, Buffer, Node, Rig, config};

pub type Settings<'a> = &'a [(&'a str, &'a str)];

/// `span` as data to send.
pub fn source(span: Span) -> Source<'static> {
    // SAFETY: each test keeps its memory until the operations on it are over, or their engine is gone.
    unsafe { Source::contiguous(span) }
}

/// `span` as room to receive in.
pub fn sink(span: Span) -> Sink<'static> {
    // SAFETY: each test keeps its memory until the operations on it are over, or their engine is gone.
    unsafe { Sink::contiguous(span) }
}

impl Node {
    /// A worker with a card of its own on a fake fabric, which keeps to `transport` unless `settings` say otherwise.
    pub fn plugged(fabric: &fake::Fabric, lid: u16, transport: Transport, settings: Settings<'_>) -> Self {
        let most = if transport == Transport::Rc { "1000000" } else { "0" };
        let config = config(
            transport,
            &[&[("RC_VERBS_MAX_NUM_EPS", most), ("RC_MAX_ON_DEMAND", "0")], settings].concat(),
        );
        let domains = fabric.host(&[Card::infiniband(&format!("fake{lid}"), lid)], &config.transports.ib);
        Self::new(&Context::builder().config(config).domains(domains.unwrap()).build().unwrap())
    }

    /// Swaps addresses with the worker at the other end of `channel`, and connects to it.
    pub fn meet(&mut self, channel: &mut Channel) -> EndpointId {
        channel.send(&self.address());
        self.engine.connect(&channel.recv::<Vec<u8>>()).unwrap()
    }

    /// Makes progress until `attempt` gives a value.
    #[track_caller]
    pub fn get<T>(&mut self, what: &str, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut patience = Patience::new(what);
        loop {
            if let Some(value) = attempt(self) {
                return value;
            }
            if self.turn() { patience.progressed() } else { patience.pause() }
        }
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        self.get(what, |node| done(node).then_some(()));
    }

    /// Makes progress until the other process sends a value.
    #[track_caller]
    pub fn hear<T: rucx_test::Wire>(&mut self, channel: &mut Channel) -> T {
        self.get("word from the other process", |_| channel.try_recv())
    }

    /// How an operation ends. The node then forgets it.
    #[track_caller]
    pub fn wait(&mut self, posted: Posted) -> Completion {
        match posted {
            Posted::Done(completion) => completion,
            Posted::Pending(op) => self.get("a completion", |node| node.completions.remove(&op)),
        }
    }

    /// Waits for an operation that has to work.
    #[track_caller]
    pub fn finish(&mut self, posted: Result<Posted, Status>) -> Completion {
        let completion = self.wait(posted.unwrap());
        assert_eq!(completion.result, Ok(()), "{:?}", self.failures);
        completion
    }

    #[track_caller]
    pub fn send(&mut self, to: EndpointId, seed: u64, len: usize) {
        let mut out = Buffer::pattern(seed, len);
        let send = self.engine.tag_send(to, seed, out.source(), 0);
        self.finish(send);
    }

    #[track_caller]
    pub fn expect(&mut self, seed: u64, len: usize) {
        let mut room = Buffer::room(len);
        let receive = self.engine.tag_receive(seed, !0, room.sink(), 0);
        assert_eq!(self.finish(Ok(receive)).len, len);
        pattern::check(seed, len, room.bytes());
    }

    /// Sends a short and a long message to a peer that [echoes](Self::echo), and checks what comes back.
    #[track_caller]
    pub fn converse(&mut self, with: EndpointId) {
        for len in [8, 300_000] {
            self.send(with, len as u64, len);
            self.expect(len as u64, len);
        }
    }

    /// Sends each message back, until the other process says to stop.
    pub fn echo(&mut self, channel: &mut Channel) {
        while let Some(probed) = self.get("a message to echo", |node| {
            node.engine.tag_probe(0, 0, false).map(Some).or_else(|| channel.try_recv().map(|()| None))
        }) {
            let mut room = Buffer::room(probed.len);
            let receive = self.engine.tag_receive(probed.tag, !0, room.sink(), 0);
            let from = self.finish(Ok(receive)).endpoint;
            let send = self.engine.tag_send(from, probed.tag, room.source(), 0);
            self.finish(send);
        }
    }

    /// The totals of its only memory domain.
    pub fn registrations(&self) -> MdCounters {
        self.engine.context().domains()[0].1
    }

    pub fn bytes_sent_by(&self, endpoint: EndpointId, protocol: Protocol) -> usize {
        self.engine.endpoint_info(endpoint).unwrap().counters.sent_by(protocol).bytes as usize
    }

    pub fn route(&self, endpoint: EndpointId) -> (Transport, String) {
        self.engine.endpoint_info(endpoint).unwrap().route.unwrap()
    }

    /// A named total of its interface of `transport`.
    pub fn counter(&self, transport: Transport, name: &str) -> u64 {
        let all = self.engine.transport_counters();
        let (_, counters) = all.iter().find(|(resource, _)| resource.transport == transport).unwrap();
        counters.iter().find(|(its, _)| *its == name).unwrap().1
    }
}

/// A process with a worker that is [met](Node::meet), and then [echoes](Node::echo).
pub fn spawn_echo(transport: Transport, settings: Settings<'_>) -> Child {
    let settings: Vec<_> =
        settings.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
    Child::spawn((transport, settings), |(transport, settings), parent| {
        let settings: Vec<_> = settings.iter().map(|(name, value)| (&**name, &**value)).collect();
        let mut node = Node::on(transport, &settings);
        node.meet(parent);
        node.echo(parent);
    })
}

impl Rig {
    /// A rig of these two, and the first one's endpoint to the second, which has carried a message.
    pub fn of(nodes: [Node; 2]) -> (Self, EndpointId) {
        let mut rig = Self { nodes: nodes.into(), network: Network::new(0) };
        let endpoint = rig.connect(A, B);
        rig.catch_up(endpoint);
        (rig, endpoint)
    }

    pub fn on(transport: Transport, settings: Settings<'_>) -> (Self, EndpointId) {
        Self::of([A, B].map(|_| Node::on(transport, settings)))
    }

    /// Moves one message from the first node to the second.
    #[track_caller]
    pub fn transfer(&mut self, endpoint: EndpointId, source: Source<'_>, sink: Sink<'_>) {
        let receive = self.engine(B).tag_receive(1, !0, sink, 0);
        let send = self.engine(A).tag_send(endpoint, 1, source, 0);
        self.finish(A, send);
        self.finish(B, Ok(receive));
    }

    /// Sends `source`, and checks that what arrives is `len` bytes of the pattern of `seed`.
    #[track_caller]
    pub fn deliver(&mut self, endpoint: EndpointId, source: Source<'_>, seed: u64, len: usize) {
        let mut room = Buffer::room(len);
        self.transfer(endpoint, source, room.sink());
        pattern::check(seed, len, room.bytes());
    }
}

#[derive(Clone, Copy, Debug)]
#[allow(non_camel_case_types, reason = "a test that has this word in its name runs in the guest")]
pub enum Verbs {
    fake,
    guest,
}

impl Verbs {
    pub fn node(self, fabric: &fake::Fabric, lid: u16, transport: Transport, settings: Settings<'_>) -> Node {
        match self {
            Self::fake => Node::plugged(fabric, lid, transport, settings),
            Self::guest => Node::on(transport, settings),
        }
    }
}
