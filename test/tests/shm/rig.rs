//! Nodes on shared memory, and peers for them in other processes.

use rucx_test::child::Body;
use rucx_test::{Channel, Child, Node, Wire, pattern, transport};
use ucs::Status;
use ucs::config::Table;
use ucs::mem::Span;
use uct::{Ep, EpId, Iface, IfaceParams, Local, Post, Remote, Token, Transport};

pub const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Get,
    Put,
}

pub fn open() -> Node {
    open_with(&[], |_| {})
}

/// One that waits on its descriptor, rather than by polling.
pub fn sleepy() -> Node {
    open_with(&[], |params| params.wakeup = true)
}

pub fn open_with(settings: &[(&str, &str)], adjust: impl FnOnce(&mut IfaceParams)) -> Node {
    let (mut options, mut params) = (transport::options(Transport::Shm), IfaceParams::default());
    for (name, value) in settings {
        options.set(name, value).unwrap();
    }
    adjust(&mut params);
    let (domain, resource) = transport::domain(&options);
    let mut node = Node::new(domain.open_iface(&resource, &params).unwrap(), domain);
    node.sleeps = params.wakeup;
    node
}

/// What these tests do with a node, beyond what all do.
pub trait ShmNode {
    /// Runs `body` in a child that is given this node's address, and accepts its connection.
    fn spawn(&mut self, body: Body<Vec<u8>>) -> (Child, EpId);

    /// This node, connected to `address`.
    fn join(self, address: &[u8]) -> (Node, EpId);

    /// Polls until the other process of the test says something.
    fn serve<T: Wire>(&mut self, other: &mut Channel) -> T;

    /// Posts a put or get. The test keeps `local` until it has seen the result, or has dropped the node.
    fn start(&mut self, ep: EpId, way: Way, local: Span, address: u64) -> Token;

    fn copy(&mut self, ep: EpId, way: Way, local: &mut [u8], address: u64) -> Result<u64, Status>;
}

impl ShmNode for Node {
    fn spawn(&mut self, body: Body<Vec<u8>>) -> (Child, EpId) {
        (Child::spawn(self.iface.address(), body), self.accept())
    }

    fn join(mut self, address: &[u8]) -> (Node, EpId) {
        let ep = self.connect(address, b"").unwrap();
        (self, ep)
    }

    fn serve<T: Wire>(&mut self, other: &mut Channel) -> T {
        self.get("the other process", |_| other.try_recv())
    }

    fn start(&mut self, ep: EpId, way: Way, local: Span, address: u64) -> Token {
        let (local, remote) = (Local::new(local, None), Remote { address, key: 0 });
        // SAFETY: the test keeps `local` until the post is over, and the kernel checks both addresses.
        let posted = self.try_post(ep, |ep, token| unsafe {
            if way == Way::Get { ep.get(local, remote, token) } else { ep.put(local, remote, token) }
        });
        match posted {
            Ok((answer, _)) => assert_ne!(answer, Post::Full, "the endpoint is not open"),
            Err(status) => _ = self.results.insert(self.last_token, Err(status)),
        }
        self.last_token
    }

    fn copy(&mut self, ep: EpId, way: Way, local: &mut [u8], address: u64) -> Result<u64, Status> {
        let token = self.start(ep, way, Span::of_mut(local), address);
        self.finish(token)
    }
}

/// The address of `bytes`, for a peer to read or write.
pub fn offer(bytes: &mut [u8]) -> u64 {
    bytes.as_mut_ptr().expose_provenance() as u64
}

/// A child's body: offers `MIB` bytes of pattern 1, polls until told to stop, and says how much it helped.
pub fn host(address: Vec<u8>, parent: &mut Channel) {
    let mut bytes = pattern::bytes(1, MIB);
    let (mut node, _) = open().join(&address);
    parent.send(&offer(&mut bytes));
    node.serve::<()>(parent);
    parent.send(&node.counter("helped_bytes"));
}
