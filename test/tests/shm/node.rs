//! A shared-memory interface with a record of its events, and a peer for it in another process.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use rucx_test::child::Body;
use rucx_test::{Channel, Child, Wire, pattern, transport, wait};
use ucs::config::Table;
use ucs::mem::Span;
use ucs::{Error, Status};
use uct::{AnyIface, Arm, Ep, EpId, Event, Iface, IfaceParams, Local, Post, Remote, Token, Transport};

pub const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Get,
    Put,
}

pub struct Node {
    pub iface: AnyIface,
    pub accepted: VecDeque<EpId>,
    pub messages: VecDeque<(EpId, Vec<u8>)>,
    pub results: HashMap<Token, Result<(), Status>>,
    pub ended: HashMap<EpId, Option<Error>>,
    /// Whether it waits on its descriptor, rather than by polling.
    sleeps: bool,
    last_token: u64,
}

impl Node {
    pub fn new() -> Self {
        Self::with(&[], |_| {})
    }

    pub fn sleepy() -> Self {
        Self::with(&[], |params| params.wakeup = true)
    }

    pub fn with(settings: &[(&str, &str)], adjust: impl FnOnce(&mut IfaceParams)) -> Self {
        let (mut options, mut params) = (transport::options(Transport::Shm), IfaceParams::default());
        for (name, value) in settings {
            options.set(name, value).unwrap();
        }
        adjust(&mut params);
        let (domain, resource) = transport::domain(&options);
        let iface = domain.open_iface(&resource, &params).unwrap();
        let (accepted, messages, results, ended) = Default::default();
        Self { iface, accepted, messages, results, ended, sleeps: params.wakeup, last_token: 0 }
    }

    /// Runs `body` in a child that is given this node's address, and accepts its connection.
    pub fn spawn(&mut self, body: Body<Vec<u8>>) -> (Child, EpId) {
        (Child::spawn(self.iface.address(), body), self.accept())
    }

    /// This node, connected to `address`.
    pub fn join(mut self, address: &[u8]) -> (Self, EpId) {
        let ep = self.connect(address);
        (self, ep)
    }

    pub fn connect(&mut self, address: &[u8]) -> EpId {
        self.iface.connect(address, b"").unwrap()
    }

    pub fn round(&mut self) {
        while let Some(event) = self.iface.poll() {
            match event {
                Event::Message { ep, data, .. } => self.messages.push_back((ep, data.into())),
                Event::Completed { token, result } => {
                    assert!(self.results.insert(token, result.map(drop)).is_none())
                }
                Event::Accepted { ep, .. } => self.accepted.push_back(ep),
                Event::Ended { ep, error } => assert!(self.ended.insert(ep, error.cloned()).is_none()),
                _ => {}
            }
        }
    }

    /// Polls, and sleeps if it is that kind of node, until `attempt` gives a value.
    #[track_caller]
    pub fn until<T>(&mut self, what: &str, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut patience = wait::Patience::new(what);
        loop {
            if let Some(value) = attempt(self) {
                return value;
            }
            if self.sleeps && self.iface.arm().unwrap() == Arm::Armed {
                assert!(self.is_readable(wait::DEADLINE), "slept through {what}");
            } else if !self.sleeps {
                patience.pause();
            }
            self.round();
        }
    }

    pub fn is_readable(&self, timeout: Duration) -> bool {
        wait::is_readable(self.iface.fd().unwrap(), timeout)
    }

    /// Polls until the other process of the test says something.
    pub fn serve<T: Wire>(&mut self, other: &mut Channel) -> T {
        self.until("the other process", |_| other.try_recv())
    }

    pub fn accept(&mut self) -> EpId {
        self.until("a connection", |node| node.accepted.pop_front())
    }

    pub fn try_send(&mut self, ep: EpId, seed: u64, len: usize) -> Post {
        let pack = |room: &mut [u8]| {
            pattern::fill(seed, room);
            len
        };
        self.iface.ep(ep).send(len, Token::NONE, pack).unwrap()
    }

    pub fn send(&mut self, ep: EpId, seed: u64, len: usize) {
        self.until("room", |node| (node.try_send(ep, seed, len) == Post::Done).then_some(()));
    }

    #[track_caller]
    pub fn expect(&mut self, ep: EpId, seed: u64, len: usize) {
        let (from, data) = self.until("a message", |node| node.messages.pop_front());
        assert_eq!(from, ep);
        pattern::check(seed, len, &data);
    }

    /// Waits for `ep` to end, and gives the reason.
    pub fn end(&mut self, ep: EpId) -> Option<Error> {
        self.until("the end", |node| node.ended.remove(&ep))
    }

    /// Posts a put or get. The test keeps `local` until it has seen the result, or has dropped the node.
    pub fn start(&mut self, ep: EpId, way: Way, local: Span, address: u64) -> Token {
        self.last_token += 1;
        let (token, local, remote) =
            (Token(self.last_token), Local::new(local, None), Remote { address, key: 0 });
        let mut ep = self.iface.ep(ep);
        // SAFETY: as above; the kernel checks the addresses.
        match unsafe {
            if way == Way::Get { ep.get(local, remote, token) } else { ep.put(local, remote, token) }
        } {
            Ok(Post::InFlight) => {}
            Ok(Post::Full) => panic!("the endpoint is not open"),
            answer => _ = self.results.insert(token, answer.map(drop)),
        }
        token
    }

    pub fn finish(&mut self, token: Token) -> Result<(), Status> {
        self.until("a completion", |node| node.results.remove(&token))
    }

    pub fn copy(&mut self, ep: EpId, way: Way, local: &mut [u8], address: u64) -> Result<(), Status> {
        let token = self.start(ep, way, Span::of_mut(local), address);
        self.finish(token)
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.iface.counters().into_iter().find(|&(known, _)| known == name).expect("a counter").1
    }
}

/// The address of `bytes`, for a peer to read or write.
pub fn offer(bytes: &mut [u8]) -> u64 {
    bytes.as_mut_ptr().expose_provenance() as u64
}

/// A child's body: offers `MIB` bytes of pattern 1, polls until told to stop, and says how much it helped.
pub fn host(address: Vec<u8>, parent: &mut Channel) {
    let mut bytes = pattern::bytes(1, MIB);
    let (mut node, _) = Node::new().join(&address);
    parent.send(&offer(&mut bytes));
    node.serve::<()>(parent);
    parent.send(&node.counter("helped_bytes"));
}
