//! Nodes on `rc_verbs`, and a fake fabric that checks itself when it is dropped.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use rucx_test::{Node, transport, wait};
use ucs::config::Table;
use ucs::mem::{Access, Span};
use ucs::{Result, Status};
use uct::ib::Options;
use uct::ib::fake::{Card, Fabric};
use uct::{
    Ep, EpId, Iface, IfaceParams, Local, Md, RegisterFlags, RegisterRequest, Registration, Remote, Transport,
};

/// How long a peer may stay silent.
pub const TIMEOUT: Duration = Duration::from_secs(3);

/// The transports, under names that do not mark a test on the fake as one for the guest.
pub const CONNECTIONS: Transport = Transport::Rc;
pub const DATAGRAMS: Transport = Transport::Ud;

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
        open(self.domain(card, settings))
    }

    pub fn node_on(&self, transport: Transport, card: Card) -> Node {
        open_on(self.domain(card, &[]), transport, 0, TIMEOUT)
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

pub fn open(md: Arc<dyn Md>) -> Node {
    open_with(md, 0, TIMEOUT)
}

/// On the port that is number `index` among those that have `rc_verbs`.
pub fn open_with(md: Arc<dyn Md>, index: usize, peer_timeout: Duration) -> Node {
    open_on(md, Transport::Rc, index, peer_timeout)
}

/// The same for any transport.
pub fn open_on(md: Arc<dyn Md>, transport: Transport, index: usize, peer_timeout: Duration) -> Node {
    let resource = md.resources().into_iter().filter(|resource| resource.transport == transport).nth(index);
    let mut params = IfaceParams::default();
    (params.peer_timeout, params.wakeup) = (peer_timeout, true);
    Node::new(md.open_iface(&resource.unwrap(), &params).unwrap(), md)
}

/// What these tests do with a node, beyond what all do.
pub trait RcNode {
    /// Connects to `other`, and returns both endpoints once a message has gone each way.
    fn link(&mut self, other: &mut Node) -> (EpId, EpId);

    /// Reads `len` bytes of the peer's into registered memory.
    fn read(&mut self, ep: EpId, source: Remote, len: usize) -> Result<Vec<u8>, Status>;
}

impl RcNode for Node {
    #[track_caller]
    fn link(&mut self, other: &mut Node) -> (EpId, EpId) {
        let ours = self.connect(&other.iface.address(), b"").unwrap();
        self.send(ours, 1, 8);
        let theirs = other.accept();
        other.expect(theirs, 1, 8);
        other.send(theirs, 2, 8);
        self.expect(ours, 2, 8);
        (ours, theirs)
    }

    #[track_caller]
    fn read(&mut self, ep: EpId, source: Remote, len: usize) -> Result<Vec<u8>, Status> {
        let mut bytes = vec![0; len];
        let span = Span::of_mut(&mut bytes);
        let registration = register(&*self.md, span, Access::LOCAL_WRITE, RegisterFlags::EXACT).unwrap();
        // SAFETY: the target outlives the post, and is not touched until it is over.
        self.run(ep, |ep, token| unsafe { ep.get(local(span, &registration), source, token) }).map(|_| bytes)
    }
}
