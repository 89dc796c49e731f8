//! A few interfaces of one subject, polled in turn by one thread.

use std::time::Duration;

use rucx_test::node::{Log, Node, message};
use rucx_test::pattern;
use rucx_test::wait::{self, Patience};
use ucs::mem::Span;
use ucs::{Error, Status};
use uct::{
    Access, AnyEp, Caps, EpId, Iface, IfaceParams, Local, Post, RegisterFlags, RegisterRequest, Registration,
    Remote, Token,
};

use crate::subject::{Fabrics, Subject};

/// The peer timeout of tests in which a peer goes away.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    pub node: usize,
    pub ep: EpId,
}

/// Registered memory.
#[derive(Clone)]
pub struct Region {
    pub span: Span,
    pub registration: Registration,
}

impl Region {
    pub fn local(&self, offset: usize, len: usize) -> Local<'static> {
        let span = self.span.slice(offset, len);
        Local::new(span, self.registration.local_key.at(span.address() as u64).map(|(word, _)| word))
    }

    pub fn remote(&self, offset: usize) -> Remote {
        let address = (self.span.address() + offset) as u64;
        Remote { address, key: self.registration.remote_key.at(address).unwrap().0 }
    }

    /// A copy of what it holds now.
    pub fn bytes(&self) -> Vec<u8> {
        // SAFETY: the rig owns the memory, and tests look only when no post is touching it.
        unsafe { self.span.as_slice() }.into()
    }

    pub fn overwrite(&self, seed: u64) {
        // SAFETY: the rig owns the memory, and tests write only when no post is touching it.
        pattern::fill(seed, unsafe { self.span.as_mut_slice() });
    }
}

pub struct Rig {
    pub nodes: Vec<Node>,
    pub subject: Subject,
    pub params: IfaceParams,
    fabrics: Fabrics,
    /// After the nodes, so that it outlives their posts.
    memory: Vec<Vec<u64>>,
}

impl Rig {
    /// No interfaces yet.
    pub fn new(subject: Subject) -> Self {
        let (params, fabrics) = (IfaceParams::default(), Fabrics::new());
        Self { nodes: Vec::new(), subject, params, fabrics, memory: Vec::new() }
    }

    pub fn impatient(subject: Subject) -> Self {
        let mut rig = Self::new(subject);
        rig.params.peer_timeout = SHORT_TIMEOUT;
        rig
    }

    pub fn single(subject: Subject) -> (Self, usize) {
        let mut rig = Self::new(subject);
        let node = rig.open();
        (rig, node)
    }

    /// The connecting and the accepted side of a new connection.
    pub fn pair(subject: Subject) -> (Self, Side, Side) {
        Self::new(subject).paired()
    }

    pub fn paired(mut self) -> (Self, Side, Side) {
        let [client, server] = self.open_two();
        let (client, server) = self.link(client, server);
        (self, client, server)
    }

    pub fn open(&mut self) -> usize {
        let (md, resource) = self.subject.domain(&mut self.fabrics);
        self.nodes.push(Node::new(md.open_iface(&resource, &self.params).unwrap(), md));
        self.nodes.len() - 1
    }

    /// Two nodes that reach each other: on `self`, one node twice.
    pub fn open_two(&mut self) -> [usize; 2] {
        let first = self.open();
        [first, if self.subject == Subject::Loopback { first } else { self.open() }]
    }

    pub fn caps(&self) -> Caps {
        self.nodes[0].iface.caps().clone()
    }

    pub fn log(&mut self, side: Side) -> &mut Log {
        self.nodes[side.node].log(side.ep)
    }

    pub fn unread(&self, side: Side) -> usize {
        self.nodes[side.node].unread(side.ep)
    }

    pub fn connect(&mut self, from: usize, to: usize, greeting: &[u8]) -> Side {
        let address = self.nodes[to].iface.address();
        Side { node: from, ep: self.nodes[from].connect(&address, greeting).unwrap() }
    }

    #[track_caller]
    pub fn accept(&mut self, node: usize) -> (Side, Vec<u8>) {
        let (ep, greeting) = self.get("Accepted", |rig| rig.nodes[node].accepted.pop_front());
        (Side { node, ep }, greeting)
    }

    pub fn link(&mut self, from: usize, to: usize) -> (Side, Side) {
        (self.connect(from, to, b""), self.accept(to).0)
    }

    /// One round of each node that is not paused.
    pub fn round(&mut self) -> usize {
        self.nodes.iter_mut().filter(|node| !node.paused).map(Node::round).sum()
    }

    /// Polls until `attempt` gives a value.
    #[track_caller]
    pub fn get<T>(&mut self, what: &str, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut patience = Patience::new(what);
        loop {
            if let Some(value) = attempt(self) {
                return value;
            }
            if self.round() > 0 {
                patience.progressed();
            } else {
                patience.pause();
            }
        }
    }

    /// Polls for a while, in which something must not happen.
    pub fn linger(&mut self) {
        wait::keep(Duration::from_millis(30), || (0..8).for_each(|_| _ = self.round()));
    }

    /// Makes a post. After `Full` it tries again only once `Writable` or `Ended` has come.
    #[track_caller]
    pub fn post(
        &mut self,
        side: Side,
        mut post: impl FnMut(&mut AnyEp<'_>, Token) -> Result<Post, Status>,
    ) -> Result<Token, Status> {
        loop {
            match self.nodes[side.node].try_post(side.ep, &mut post)? {
                (Post::Full, _) => self.get("Writable", |rig| (!rig.log(side).blocked).then_some(())),
                (_, token) => return Ok(token),
            }
        }
    }

    #[track_caller]
    pub fn finish(&mut self, side: Side, token: Token) -> Result<u64, Status> {
        self.get("a completion", |rig| rig.nodes[side.node].results.get(&token).copied())
    }

    /// Makes a post, and waits until it is over.
    #[track_caller]
    pub fn run(
        &mut self,
        side: Side,
        post: impl FnMut(&mut AnyEp<'_>, Token) -> Result<Post, Status>,
    ) -> Result<u64, Status> {
        let token = self.post(side, post)?;
        self.finish(side, token)
    }

    /// Posts the first `len` bytes of the pattern of `seed`.
    #[track_caller]
    pub fn send(&mut self, side: Side, seed: u64, len: usize) -> Token {
        self.post(side, message(seed, len)).unwrap()
    }

    /// Posts messages with the seeds from 0 until `side` stays full, and returns their tokens.
    /// The first is complete, however long the connection took to come up.
    pub fn flood(&mut self, side: Side, len: usize) -> Vec<Token> {
        let (mut tokens, mut refusals) = (vec![self.send(side, 0, len)], 0);
        self.finish(side, tokens[0]).unwrap();
        while refusals < 40 {
            let seed = tokens.len() as u64;
            match self.nodes[side.node].try_post(side.ep, message(seed, len)).unwrap() {
                (Post::Full, _) if self.subject == Subject::Loopback => break,
                (Post::Full, _) => {
                    refusals += 1;
                    (0..8).for_each(|_| _ = self.round());
                    std::thread::sleep(Duration::from_micros(200));
                }
                (_, token) => {
                    tokens.push(token);
                    refusals = 0;
                }
            }
            assert!(tokens.len() * len < 64 << 20, "the transport buffers without bound");
        }
        tokens
    }

    #[track_caller]
    pub fn recv(&mut self, side: Side) -> Vec<u8> {
        self.get("a message", |rig| {
            let node = &mut rig.nodes[side.node];
            let (message, ended) = (node.take_message(side.ep), node.ended.get(&side.ep));
            assert!(message.is_some() || ended.is_none(), "ended before a message: {ended:?}");
            message
        })
    }

    #[track_caller]
    pub fn expect(&mut self, side: Side, seed: u64, len: usize) {
        pattern::check(seed, len, &self.recv(side));
    }

    /// Asserts that a message gets through each way.
    #[track_caller]
    pub fn exchange(&mut self, one: Side, other: Side) {
        for (seed, from, to) in [(901, one, other), (902, other, one)] {
            self.send(from, seed, 100);
            self.expect(to, seed, 100);
        }
    }

    pub fn close(&mut self, side: Side) {
        self.nodes[side.node].close(side.ep);
    }

    #[track_caller]
    pub fn ended(&mut self, side: Side) -> Option<Error> {
        self.get("Ended", |rig| rig.nodes[side.node].ended.get(&side.ep).cloned())
    }

    /// Drops the interface of `node`. An idle one takes its place.
    pub fn drop_node(&mut self, node: usize) {
        self.open();
        self.nodes.swap_remove(node);
    }

    /// Aligned memory that holds the pattern of `seed`, registered with the domain of `side`.
    pub fn region(&mut self, side: Side, seed: u64, len: usize, rights: Access) -> Region {
        self.memory.push(vec![0; len.div_ceil(8)]);
        let span = Span::new(self.memory.last_mut().unwrap().as_mut_ptr().cast(), len);
        let request = RegisterRequest::new(rights, RegisterFlags::EXACT);
        // SAFETY: the rig keeps the memory for longer than its interfaces.
        let registration = unsafe { self.nodes[side.node].md.register(span, request) }.unwrap();
        let region = Region { span, registration };
        region.overwrite(seed);
        region
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.nodes.clear();
        let violations = self.fabrics.violations();
        assert!(violations.is_empty() || std::thread::panicking(), "{violations:#?}");
    }
}
