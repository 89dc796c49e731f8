//! Nodes on TCP.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rucx_test::{Node, pattern, wait};
use ucs::config::Table;
use ucs::{Error, Result, Status};
use uct::seal::Seal;
use uct::{AnyEp, Ep, EpId, Iface, IfaceParams, Post, Token, setup};

/// The shortest peer timeout that TCP can keep.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(2);
/// The length of the messages that fill a connection.
pub const FILLER: usize = 16_000;

pub fn open() -> Node {
    open_with(&[])
}

pub fn open_with(settings: &[(&str, &str)]) -> Node {
    open_on("lo", wait::DEADLINE, settings).unwrap()
}

pub fn open_on(device: &str, peer_timeout: Duration, settings: &[(&str, &str)]) -> Result<Node> {
    let mut options = setup::Options::default();
    for (name, value) in [("TLS", "tcp"), ("NET_DEVICES", device)].iter().chain(settings) {
        options.set(name, value)?;
    }
    let domain = setup::discover(&options)?.domains.remove(0);
    let [resource] = &domain.resources()[..] else { panic!("more than {device} was opened") };
    let mut params = IfaceParams::default();
    (params.wakeup, params.peer_timeout) = (true, peer_timeout);
    Ok(Node::new(domain.open_iface(resource, &params)?, domain))
}

/// One with the shortest timeout.
pub fn impatient(device: &str) -> Node {
    open_on(device, SHORT_TIMEOUT, &[]).unwrap()
}

/// Two interfaces on loopback, and the first one's endpoint to the second, which has accepted it.
pub fn pair() -> (Node, Node, EpId) {
    let (mut client, mut server) = (open(), open());
    let ep = client.establish(&server.iface.address());
    server.accept();
    (client, server, ep)
}

/// What these tests do with a node, beyond what all do.
pub trait TcpNode {
    /// An endpoint that is up.
    fn establish(&mut self, address: &[u8]) -> EpId;

    /// The error that the next endpoint ends with.
    fn next_failure(&mut self) -> Error;

    /// Waits for at least `count` messages, and takes all that there are.
    fn receive(&mut self, count: usize) -> Vec<Vec<u8>>;

    /// Makes one try to send `bytes`.
    fn send_bytes(&mut self, ep: EpId, bytes: &[u8]) -> Post;

    /// The same with `Token::NONE`.
    fn send_untracked(&mut self, ep: EpId, bytes: &[u8]) -> Post;

    /// Sends patterns 0, 1, 2... to a peer that is not reading, until one stays in flight.
    /// Returns how many were reported complete.
    fn fill(&mut self, ep: EpId) -> usize;

    /// Checks that at least the first `count` messages of a `fill` arrive.
    fn drain(&mut self, count: usize);

    /// How much the counter `name` grows during `body`.
    fn counting(&mut self, name: &str, body: impl FnOnce(&mut Node)) -> u64;

    /// Where it listens, as its address says.
    fn sockets(&self) -> Vec<SocketAddr>;
}

impl TcpNode for Node {
    fn establish(&mut self, address: &[u8]) -> EpId {
        let ep = self.connect(address, b"hello").unwrap();
        self.until("the connection", |node| {
            assert!(node.ended.is_empty(), "{:?}", node.ended);
            node.try_post(ep, |ep, token| ep.flush(token)).unwrap().0 != Post::Full
        });
        ep
    }

    fn next_failure(&mut self) -> Error {
        let ep = self.get("the end", |node| node.ended.keys().next().copied());
        self.failure(ep)
    }

    fn receive(&mut self, count: usize) -> Vec<Vec<u8>> {
        self.until("messages", |node| node.messages.len() >= count);
        self.messages.drain(..).map(|(_, data)| data).collect()
    }

    fn send_bytes(&mut self, ep: EpId, bytes: &[u8]) -> Post {
        self.try_post(ep, |ep, token| send(ep, token, bytes)).unwrap().0
    }

    fn send_untracked(&mut self, ep: EpId, bytes: &[u8]) -> Post {
        send(&mut self.iface.ep(ep), Token::NONE, bytes).unwrap()
    }

    fn fill(&mut self, ep: EpId) -> usize {
        let mut done = 0;
        while self.try_send(ep, done as u64, FILLER) == Post::Done {
            done += 1;
            self.round();
        }
        done
    }

    fn drain(&mut self, count: usize) {
        for (seed, message) in self.receive(count).iter().enumerate() {
            pattern::check(seed as u64, FILLER, message);
        }
    }

    fn counting(&mut self, name: &str, body: impl FnOnce(&mut Node)) -> u64 {
        let before = self.counter(name);
        body(self);
        self.counter(name) - before
    }

    fn sockets(&self) -> Vec<SocketAddr> {
        let address = self.iface.address();
        let (mut rest, mut sockets) = (&address[Seal::HEADER_LEN + IDENTITY_LEN..], Vec::new());
        while let Some(&[flags, low, high]) = rest.split_off(..3) {
            let ip: IpAddr = match flags & 1 {
                0 => <[u8; 4]>::try_from(rest.split_off(..4).unwrap()).unwrap().into(),
                _ => <[u8; 16]>::try_from(rest.split_off(..16).unwrap()).unwrap().into(),
            };
            sockets.push(SocketAddr::new(ip, u16::from_le_bytes([low, high])));
        }
        sockets
    }
}

fn send(ep: &mut AnyEp<'_>, token: Token, bytes: &[u8]) -> Result<Post, Status> {
    ep.send(bytes.len(), token, |room| {
        room.copy_from_slice(bytes);
        bytes.len()
    })
}

/// An address is this much, starting with the secret, and then its sockets.
const IDENTITY_LEN: usize = 42;
pub const SECRET_LEN: usize = 16;

pub const fn seal(magic: &[u8; 2]) -> Seal {
    Seal { name: "blob", magic: *magic, version: 1, max_body: u16::MAX }
}
