//! A TCP interface that keeps a record of its events.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rucx_test::{pattern, wait};
use ucs::config::Table;
use ucs::{Error, Result, Status};
use uct::seal::Seal;
use uct::{AnyIface, Ep, EpId, Event, Iface, IfaceParams, Post, Token, setup};

/// The shortest peer timeout that TCP can keep.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(2);
/// The length of the messages that fill a connection.
pub const FILLER: usize = 16_000;

pub struct Peer {
    pub iface: AnyIface,
    pub accepted: Vec<EpId>,
    pub messages: Vec<Vec<u8>>,
    pub completed: Vec<(u64, Result<u64, Status>)>,
    pub ended: Vec<Option<Error>>,
}

impl Peer {
    pub fn new() -> Self {
        Self::with(&[])
    }

    pub fn with(settings: &[(&str, &str)]) -> Self {
        Self::open("lo", wait::DEADLINE, settings).unwrap()
    }

    pub fn open(device: &str, peer_timeout: Duration, settings: &[(&str, &str)]) -> Result<Self> {
        let mut options = setup::Options::default();
        for (name, value) in [("TLS", "tcp"), ("NET_DEVICES", device)].iter().chain(settings) {
            options.set(name, value)?;
        }
        let domain = setup::discover(&options)?.domains.remove(0);
        let [resource] = &domain.resources()[..] else { panic!("more than {device} was opened") };
        let mut params = IfaceParams::default();
        (params.wakeup, params.peer_timeout) = (true, peer_timeout);
        let iface = domain.open_iface(resource, &params)?;
        Ok(Self { iface, accepted: vec![], messages: vec![], completed: vec![], ended: vec![] })
    }

    /// One with the shortest timeout.
    pub fn impatient(device: &str) -> Self {
        Self::open(device, SHORT_TIMEOUT, &[]).unwrap()
    }

    /// Two interfaces on loopback, and the first one's endpoint to the second, which has accepted it.
    pub fn pair() -> (Self, Self, EpId) {
        let (mut client, mut server) = (Self::new(), Self::new());
        let ep = client.connect(&server.iface.address());
        server.accept();
        (client, server, ep)
    }

    /// An endpoint that is up.
    pub fn connect(&mut self, address: &[u8]) -> EpId {
        let ep = self.iface.connect(address, b"hello").unwrap();
        self.until("the connection", |peer| {
            assert!(peer.ended.is_empty(), "{:?}", peer.ended);
            peer.iface.ep(ep).flush(Token(u64::MAX)) != Ok(Post::Full)
        });
        ep
    }

    pub fn accept(&mut self) -> EpId {
        self.until("a peer", |peer| !peer.accepted.is_empty());
        self.accepted.remove(0)
    }

    /// The error that the next endpoint ends with.
    pub fn failure(&mut self) -> Error {
        self.until("the end", |peer| !peer.ended.is_empty());
        self.ended.remove(0).expect("an error")
    }

    pub fn round(&mut self) {
        while let Some(event) = self.iface.poll() {
            match event {
                Event::Message { data, .. } => self.messages.push(data.to_vec()),
                Event::Completed { token, result } => self.completed.push((token.0, result)),
                Event::Accepted { ep, .. } => self.accepted.push(ep),
                Event::Ended { error, .. } => self.ended.push(error.cloned()),
                _ => {}
            }
        }
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        wait::until(what, || {
            self.round();
            done(self)
        });
    }

    pub fn receive(&mut self, count: usize) -> Vec<Vec<u8>> {
        self.until("messages", |peer| peer.messages.len() >= count);
        std::mem::take(&mut self.messages)
    }

    pub fn send(&mut self, ep: EpId, token: u64, bytes: &[u8]) -> Post {
        let pack = |room: &mut [u8]| {
            room.copy_from_slice(bytes);
            bytes.len()
        };
        self.iface.ep(ep).send(bytes.len(), Token(token), pack).unwrap()
    }

    /// Sends patterns 0, 1, 2... to a peer that is not reading, until one stays in flight.
    /// Returns how many were reported complete.
    pub fn fill(&mut self, ep: EpId) -> usize {
        let mut done = 0;
        while self.send(ep, 1, &pattern::bytes(done as u64, FILLER)) == Post::Done {
            done += 1;
            self.round();
        }
        done
    }

    /// Checks that at least the first `count` messages of a `fill` arrive.
    pub fn drain(&mut self, count: usize) {
        for (seed, message) in self.receive(count).iter().enumerate() {
            pattern::check(seed as u64, FILLER, message);
        }
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.iface.counters().iter().find(|(other, _)| *other == name).expect("a known counter").1
    }

    /// How much the counter `name` grows during `body`.
    pub fn counting(&mut self, name: &str, body: impl FnOnce(&mut Self)) -> u64 {
        let before = self.counter(name);
        body(self);
        self.counter(name) - before
    }

    /// Where it listens, as its address says.
    pub fn sockets(&self) -> Vec<SocketAddr> {
        let address = self.iface.address();
        let unpack = |&[ref ip @ .., low, high]: &[u8; 18]| {
            let ip: IpAddr = Ipv6Addr::from(*ip).to_canonical();
            SocketAddr::new(ip, u16::from_le_bytes([low, high]))
        };
        address[Seal::HEADER_LEN + IDENTITY_LEN..].as_chunks().0.iter().map(unpack).collect()
    }
}

/// An address is this much, starting with the secret, and then its sockets.
const IDENTITY_LEN: usize = 42;
pub const SECRET_LEN: usize = 16;

pub const fn seal(magic: &[u8; 2]) -> Seal {
    Seal { name: "blob", magic: *magic, version: 1, max_body: u16::MAX }
}
