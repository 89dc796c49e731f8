//! An `rc_verbs` interface with a record of its events, and a fake fabric that checks itself when it is dropped.

use std::collections::{HashMap, VecDeque};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use rucx_test::{pattern, transport, wait};
use ucs::config::Table;
use ucs::mem::{Access, Span};
use ucs::{Error, Result, Status};
use uct::ib::Options;
use uct::ib::fake::{Card, Fabric};
use uct::{
    AnyEp, AnyIface, Ep, EpId, Event, Iface, IfaceParams, Local, Md, Post, RegisterFlags, RegisterRequest,
    Registration, Remote, Token, Transport,
};

/// How long a peer may stay silent.
pub const TIMEOUT: Duration = Duration::from_secs(3);

/// Options by name, without `UCX_`.
pub type Settings<'a> = &'a [(&'a str, &'a str)];

/// A fabric on which no rule may be broken and nothing may be left.
#[derive(Default)]
pub struct Strict(Fabric);

impl Strict {
    pub fn domains(&self, cards: &[Card], settings: Settings<'_>) -> Result<Vec<Arc<dyn Md>>> {
        let mut options = Options::default();
        settings.iter().for_each(|(name, value)| options.set(name, value).unwrap());
        self.0.host(cards, &options)
    }

    pub fn domain(&self, card: Card, settings: Settings<'_>) -> Arc<dyn Md> {
        self.domains(&[card], settings).unwrap().remove(0)
    }

    pub fn node(&self, card: Card, settings: Settings<'_>) -> Node {
        Node::open(self.domain(card, settings))
    }

    /// Two hosts on InfiniBand, with cards `a` and `b`.
    pub fn pair(&self, settings: Settings<'_>) -> (Node, Node) {
        (self.node(Card::infiniband("a", 1), settings), self.node(Card::infiniband("b", 2), settings))
    }
}

impl Deref for Strict {
    type Target = Fabric;

    fn deref(&self) -> &Fabric {
        &self.0
    }
}

impl Drop for Strict {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.violations(), [""; 0]);
            wait::until("every verbs object to be destroyed", || self.objects() == 0);
        }
    }
}

/// The domain of the guest's Soft-RoCE device.
pub fn soft_roce() -> Arc<dyn Md> {
    transport::domain(&transport::options(Transport::Rc)).0
}

/// Registers memory that the test keeps for as long as the result.
pub fn register(md: &dyn Md, span: Span, rights: Access, flags: RegisterFlags) -> Result<Registration> {
    // SAFETY: every test keeps its memory, and leaves it to the device while transfers run.
    unsafe { md.register(span, RegisterRequest::new(rights, flags)) }
}

pub fn local(span: Span, registration: &Registration) -> Local<'static> {
    Local::new(span, Some(registration.local_key.at(span.address() as u64).unwrap().0))
}

pub fn remote(span: Span, registration: &Registration) -> Remote {
    let address = span.address() as u64;
    Remote { address, key: registration.remote_key.at(address).unwrap().0 }
}

pub struct Node {
    pub iface: AnyIface,
    pub md: Arc<dyn Md>,
    pub accepted: VecDeque<EpId>,
    pub messages: VecDeque<(EpId, Vec<u8>)>,
    pub results: HashMap<Token, Result<u64, Status>>,
    pub ended: HashMap<EpId, Option<Error>>,
    /// Endpoints that answered `Full`, and have not been told that they may have room.
    blocked: Vec<EpId>,
    last_token: u64,
}

impl Node {
    pub fn open(md: Arc<dyn Md>) -> Self {
        Self::open_with(md, 0, TIMEOUT)
    }

    /// On the port that is number `index` among those that have `rc_verbs`.
    pub fn open_with(md: Arc<dyn Md>, index: usize, peer_timeout: Duration) -> Self {
        let resource =
            md.resources().into_iter().filter(|resource| resource.transport == Transport::Rc).nth(index);
        let mut params = IfaceParams::default();
        (params.peer_timeout, params.wakeup) = (peer_timeout, true);
        let iface = md.open_iface(&resource.unwrap(), &params).unwrap();
        let (accepted, messages, results, ended, blocked) = Default::default();
        Self { iface, md, accepted, messages, results, ended, blocked, last_token: 0 }
    }

    pub fn round(&mut self) {
        while let Some(event) = self.iface.poll() {
            match event {
                Event::Message { ep, data, .. } => self.messages.push_back((ep, data.into())),
                Event::Completed { token, result } => assert!(self.results.insert(token, result).is_none()),
                Event::Accepted { ep, .. } => self.accepted.push_back(ep),
                Event::Writable { ep } => self.blocked.retain(|&other| other != ep),
                Event::Ended { ep, error } => {
                    self.blocked.retain(|&other| other != ep);
                    self.ended.insert(ep, error.cloned());
                }
                _ => panic!("unexpected {event:?}"),
            }
        }
    }

    /// Polls until `attempt` gives a value.
    #[track_caller]
    pub fn get<T>(&mut self, what: &str, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        wait::get(what, || {
            attempt(self).or_else(|| {
                self.round();
                None
            })
        })
    }

    /// Connects to `other`, and returns both endpoints once a message has gone each way.
    #[track_caller]
    pub fn link(&mut self, other: &mut Self) -> (EpId, EpId) {
        let ours = self.iface.connect(&other.iface.address(), b"").unwrap();
        self.send(ours, 1, 8);
        let theirs = other.accept();
        other.expect(theirs, 1, 8);
        other.send(theirs, 2, 8);
        self.expect(ours, 2, 8);
        (ours, theirs)
    }

    #[track_caller]
    pub fn accept(&mut self) -> EpId {
        self.get("Accepted", |node| node.accepted.pop_front())
    }

    /// Makes a post, unless the endpoint is full. After `Full` it tries again only once `Writable` has come.
    #[track_caller]
    pub fn try_post(
        &mut self,
        ep: EpId,
        post: impl FnOnce(&mut AnyEp<'_>, Token) -> Result<Post, Status>,
    ) -> Option<Token> {
        if self.blocked.contains(&ep) {
            return None;
        }
        self.last_token += 1;
        let token = Token(self.last_token);
        match post(&mut self.iface.ep(ep), token).unwrap() {
            Post::Done => _ = self.results.insert(token, Ok(0)),
            Post::InFlight => {}
            Post::Full => self.blocked.push(ep),
        }
        (!self.blocked.contains(&ep)).then_some(token)
    }

    #[track_caller]
    pub fn post(
        &mut self,
        ep: EpId,
        mut post: impl FnMut(&mut AnyEp<'_>, Token) -> Result<Post, Status>,
    ) -> Token {
        self.get("room to post", |node| node.try_post(ep, &mut post))
    }

    #[track_caller]
    pub fn finish(&mut self, token: Token) -> Result<u64, Status> {
        self.get("a completion", |node| node.results.remove(&token))
    }

    #[track_caller]
    pub fn run(
        &mut self,
        ep: EpId,
        post: impl FnMut(&mut AnyEp<'_>, Token) -> Result<Post, Status>,
    ) -> Result<u64, Status> {
        let token = self.post(ep, post);
        self.finish(token)
    }

    /// Sends the first `len` bytes of the pattern of `seed`, and waits until that is complete.
    #[track_caller]
    pub fn send(&mut self, ep: EpId, seed: u64, len: usize) {
        self.run(ep, message(seed, len)).unwrap();
    }

    #[track_caller]
    pub fn expect(&mut self, ep: EpId, seed: u64, len: usize) {
        let (from, data) = self.get("a message", |node| node.messages.pop_front());
        assert_eq!(from, ep);
        pattern::check(seed, len, &data);
    }

    /// Reads `len` bytes of the peer's into registered memory.
    #[track_caller]
    pub fn read(&mut self, ep: EpId, source: Remote, len: usize) -> Result<Vec<u8>, Status> {
        let mut bytes = vec![0; len];
        let span = Span::of_mut(&mut bytes);
        let registration = register(&*self.md, span, Access::LOCAL_WRITE, RegisterFlags::EXACT).unwrap();
        // SAFETY: the target outlives the post, and is not touched until it is over.
        self.run(ep, |ep, token| unsafe { ep.get(local(span, &registration), source, token) }).map(|_| bytes)
    }

    /// Why `ep` ended.
    #[track_caller]
    pub fn failure(&mut self, ep: EpId) -> Error {
        self.get("Ended", |node| node.ended.remove(&ep)).expect("an error")
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.iface.counters().into_iter().find(|counter| counter.0 == name).unwrap().1
    }
}

/// A post of the first `len` bytes of the pattern of `seed`.
pub fn message(seed: u64, len: usize) -> impl FnMut(&mut AnyEp<'_>, Token) -> Result<Post, Status> {
    move |ep, token| {
        ep.send(len, token, |buffer| {
            pattern::fill(seed, buffer);
            len
        })
    }
}
