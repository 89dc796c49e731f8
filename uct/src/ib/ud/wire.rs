//! The layout of addresses and datagrams.
//!
//! Any bytes can be parsed safely, and nothing of a hello is looked at until its secret has matched.

use std::fmt;

use ucs::{Error, Result, Status};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::protocol::Sack;
use crate::MAX_GREETING;
use crate::ib::address::PortAddress;
use crate::ib::framing;

/// The smallest MTU of any port.
pub(super) const MIN_MTU: usize = 256;
/// No message is longer, whatever its sender's MTU.
pub(super) const MAX_MESSAGE: usize = 4096;
pub(super) const HEADER_LEN: usize = size_of::<Header>();
/// The bytes of a hello besides its host name and its greeting.
pub(super) const HELLO_LEN: usize = HEADER_LEN + size_of::<Secret>() + size_of::<Origin>() + 1;
const _: () = assert!(HELLO_LEN + MAX_GREETING <= MIN_MTU);

const MAX_HOST: usize = 64;

pub(super) type Secret = [u8; 16];

/// A queue pair on the fabric.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(super) struct Origin {
    pub port: PortAddress,
    pub qp: U32,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, queue pair {:#x}", self.port, self.qp.get())
    }
}

/// What a peer needs to connect.
#[derive(Clone, Debug)]
pub(super) struct Address {
    pub origin: Origin,
    pub secret: Secret,
    pub host: Box<str>,
}

impl Address {
    const VERSION: u8 = 2;

    pub fn pack(&self) -> Vec<u8> {
        let host = self.host_within(MAX_HOST);
        [&[Self::VERSION], self.origin.as_bytes(), &self.secret, &[host.len() as u8], host].concat()
    }

    pub fn unpack(bytes: &[u8]) -> Result<Self> {
        let read = || {
            let (origin, rest) = Origin::read_from_prefix(bytes.strip_prefix(&[Self::VERSION])?).ok()?;
            let (&secret, rest) = rest.split_first_chunk()?;
            let (host, rest) = split_host(rest)?;
            rest.is_empty().then(|| Self { origin, secret, host: printable(host) })
        };
        read().ok_or_else(|| Error::new(Status::InvalidAddress, "not an address of this version of ud_verbs"))
    }

    /// As much of the host's name as fits in `room`.
    pub fn host_within(&self, room: usize) -> &[u8] {
        &self.host.as_bytes()[..self.host.len().min(room).min(MAX_HOST)]
    }
}

fn split_host(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&len, rest) = bytes.split_first().filter(|&(&len, _)| usize::from(len) <= MAX_HOST)?;
    rest.split_at_checked(len.into())
}

/// A peer's word for its host, made fit for a log.
pub(super) fn printable(host: &[u8]) -> Box<str> {
    host.iter().map(|&byte| if byte.is_ascii_graphic() { byte.into() } else { '?' }).collect()
}

/// One end of one connection. No other end, on this queue pair or an earlier one, had the same epoch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(super) struct Name {
    pub index: U32,
    pub epoch: U64,
}

/// Where to send a reset, which is all that a receiver knows of a connection that it has forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Sender {
    pub origin: Origin,
    pub name: Name,
}

/// The numbers of [`Packet`]'s variants on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Data = 1,
    Ack = 2,
    Probe = 3,
    Hello = 4,
    Welcome = 5,
    Close = 6,
    Closed = 7,
    Reset = 8,
}

/// The start of every datagram.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(super) struct Header {
    pub kind: u8,
    pub flags: u8,
    /// How many packets from `ack` on may be sent.
    pub credit: U16,
    /// The receiver's end; in a hello, the sender's.
    pub name: Name,
    /// The number of a data packet, or the stamp of a probe and of its answer.
    pub seq: U32,
    /// Every packet below this number has arrived.
    pub ack: U32,
}

impl Header {
    /// The next packet continues this message.
    pub const MORE: u8 = 1;
    /// The sender is waiting for the acknowledgement.
    pub const ACK_NOW: u8 = 1 << 1;
    /// The acknowledgement answers a probe.
    pub const ECHO: u8 = 1 << 2;
    /// The packet holds several [framed](framing) messages.
    pub const PACKED: u8 = 1 << 3;
    /// The acknowledgement's sender dropped the next packet for lack of memory.
    pub const NO_MEMORY: u8 = 1 << 4;
    /// The probe's sender is exiting. In an acknowledgement: such a probe has arrived.
    pub const EXIT: u8 = 1 << 5;

    #[inline]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// What follows the header. Data is left where it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Packet {
    Data,
    Ack(Sack),
    /// Asks for an acknowledgement at once.
    Probe(Sender),
    Hello(Box<Hello>),
    /// Answers a hello with the accepting end's name.
    Welcome(Name),
    /// The sender has closed, and everything that it sent was acknowledged.
    Close(Sender),
    Closed,
    /// Answers a probe or a close whose connection is over. Only the name in its header means anything.
    Reset,
}

/// A request to connect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    pub origin: Origin,
    pub host: Box<str>,
    pub greeting: Vec<u8>,
}

/// Reads a datagram that came to the interface with `secret`.
#[inline]
pub(super) fn parse(bytes: &[u8], secret: &Secret) -> Option<(Header, Packet)> {
    const KINDS: [Kind; 8] = [
        Kind::Data,
        Kind::Ack,
        Kind::Probe,
        Kind::Hello,
        Kind::Welcome,
        Kind::Close,
        Kind::Closed,
        Kind::Reset,
    ];
    let (header, body) = Header::read_from_prefix(bytes).ok()?;
    let packet = match KINDS.get(usize::from(header.kind).wrapping_sub(1))? {
        Kind::Data
            if header.has(Header::PACKED) && (header.has(Header::MORE) || !framing::is_whole(body)) =>
        {
            return None;
        }
        Kind::Data if body.len() <= MAX_MESSAGE => Packet::Data,
        Kind::Ack => Packet::Ack(Sack::parse(body)?),
        Kind::Hello => Packet::Hello(parse_hello(body, secret)?),
        Kind::Welcome => Packet::Welcome(Name::read_from_bytes(body).ok()?),
        Kind::Probe => Packet::Probe(Sender::read_from_bytes(body).ok()?),
        Kind::Close => Packet::Close(Sender::read_from_bytes(body).ok()?),
        Kind::Closed if body.is_empty() => Packet::Closed,
        Kind::Reset if body.is_empty() => Packet::Reset,
        _ => return None,
    };
    Some((header, packet))
}

#[cold]
fn parse_hello(body: &[u8], secret: &Secret) -> Option<Box<Hello>> {
    let (&offered, rest) = body.split_first_chunk()?;
    // One comparison of whole numbers, which takes as long wherever they differ.
    if u128::from_ne_bytes(offered) ^ u128::from_ne_bytes(*secret) != 0 {
        return None;
    }
    let (origin, rest) = Origin::read_from_prefix(rest).ok()?;
    let (host, greeting) = split_host(rest)?;
    let hello = || Box::new(Hello { origin, host: printable(host), greeting: greeting.into() });
    (greeting.len() <= MAX_GREETING).then(hello)
}

/// The body of a hello from `from` to `to`, for a path of `mtu`.
pub(super) fn hello(from: &Address, to: &Address, greeting: &[u8], mtu: usize) -> Vec<u8> {
    let host = from.host_within(mtu - HELLO_LEN - greeting.len());
    [&to.secret, from.origin.as_bytes(), &[host.len() as u8], host, greeting].concat()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use zerocopy::FromZeros;

    use super::*;

    const SECRET: Secret = [7; 16];

    fn address(host: &str) -> Address {
        Address { origin: Origin::new_zeroed(), secret: SECRET, host: host.into() }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(4),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn whatever_parses_is_of_a_known_kind_and_within_its_limits(
            kind in 0..10_u8,
            rest in vec(any::<u8>(), 0..80),
            padding in prop_oneof![Just(0), 0..5000_usize],
            with_secret: bool,
        ) {
            let mut bytes = [&[kind], &rest[..], &vec![0; padding]].concat();
            if let Some(place) = bytes.get_mut(HEADER_LEN..HEADER_LEN + SECRET.len()).filter(|_| with_secret) {
                place.copy_from_slice(&SECRET);
            }
            let Some((header, packet)) = parse(&bytes, &SECRET) else { return Ok(()) };
            prop_assert_eq!(header.as_bytes(), &bytes[..HEADER_LEN]);
            let body = bytes.len() - HEADER_LEN;
            let (expected, fits) = match packet {
                Packet::Data => (Kind::Data, body <= MAX_MESSAGE),
                Packet::Ack(_) => (Kind::Ack, body <= size_of::<Sack>()),
                Packet::Probe(_) => (Kind::Probe, body == size_of::<Sender>()),
                Packet::Hello(hello) => (Kind::Hello, with_secret && hello.greeting.len() <= MAX_GREETING),
                Packet::Welcome(_) => (Kind::Welcome, body == size_of::<Name>()),
                Packet::Close(_) => (Kind::Close, body == size_of::<Sender>()),
                Packet::Reset => (Kind::Reset, body == 0),
                Packet::Closed => (Kind::Closed, body == 0),
            };
            prop_assert!(expected as u8 == kind && fits);
        }

        #[test]
        fn a_hello_fits_the_smallest_mtu_and_needs_every_bit_of_the_secret(
            host in vec(b'a'..=b'z', 0..100),
            greeting in vec(any::<u8>(), 0..=MAX_GREETING),
            bit in 0..128_usize,
        ) {
            let from = address(&printable(&host));
            let header = Header { kind: Kind::Hello as u8, ..Header::default() };
            let mut bytes = [header.as_bytes(), &hello(&from, &address(""), &greeting, MIN_MTU)].concat();
            prop_assert!(bytes.len() <= MIN_MTU);
            let Some((_, Packet::Hello(hello))) = parse(&bytes, &SECRET) else { panic!("not a hello") };
            prop_assert!(hello.greeting == greeting && from.host.starts_with(&*hello.host));
            bytes[HEADER_LEN + bit / 8] ^= 1 << (bit % 8);
            prop_assert_eq!(parse(&bytes, &SECRET), None);
        }
    }

    #[test]
    fn an_address_unpacks_only_whole_and_its_host_cannot_disturb_a_log() {
        let packed = address("node\n12").pack();
        assert_eq!(&*Address::unpack(&packed).unwrap().host, "node?12");
        assert!((0..packed.len()).all(|len| Address::unpack(&packed[..len]).is_err()));
    }
}
