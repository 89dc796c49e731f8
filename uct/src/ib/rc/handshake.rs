//! An interface's address, and the three datagrams that connect two queue pairs.
//!
//! Each datagram fits the smallest MTU, and starts with its receiver's secret, which is checked before anything
//! else is read.

use std::fmt;

use ucs::Result;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::MAX_GREETING;
use crate::ib::address::PortAddress;
use crate::seal::Seal;

/// The smallest MTU.
pub(super) const MAX_DATAGRAM: usize = 256;
const MAX_HOST: usize = 64;

const ADDRESS: Seal = Seal { name: "rc_verbs address", magic: *b"ra", version: 1, max_body: 128 };
const HANDSHAKE: Seal =
    Seal { name: "rc_verbs handshake", magic: *b"rh", version: 2, max_body: MAX_BODY as u16 };
const MAX_BODY: usize = MAX_DATAGRAM - size_of::<Secret>() - Seal::HEADER_LEN;
const _: () = assert!(size_of::<Fixed>() + MAX_GREETING <= MAX_BODY);

pub(super) type Secret = [u8; 16];

/// How to reach an interface's connector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Contact {
    pub secret: Secret,
    pub port: PortAddress,
    /// Its datagram queue pair or its UDP port, as its [`Carrier`](super::carrier::Carrier) numbers them.
    pub number: U32,
}

/// An interface, ours or a peer's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Peer {
    pub contact: Contact,
    /// Only printable characters, and perhaps only the first few.
    pub host: Box<str>,
}

impl Peer {
    pub fn new(contact: Contact, host: &[u8]) -> Self {
        let printable = |&byte: &u8| if byte.is_ascii_graphic() { char::from(byte) } else { '?' };
        Self { contact, host: host.iter().take(MAX_HOST).map(printable).collect() }
    }

    pub fn to_address(&self) -> Vec<u8> {
        ADDRESS
            .close(&[self.contact.as_bytes(), self.host.as_bytes()].concat())
            .expect("a host's name is cut to fit")
    }

    pub fn from_address(address: &[u8]) -> Result<Self> {
        let body = Contact::read_from_prefix(ADDRESS.open(address)?);
        body.map(|(contact, host)| Self::new(contact, host)).map_err(|_| ADDRESS.invalid("it is cut short"))
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Whereabouts::from(self.clone()).fmt(f)
    }
}

/// What an endpoint keeps of its [`Peer`], to name it in errors.
pub(super) struct Whereabouts {
    pub port: PortAddress,
    host: Box<str>,
}

impl From<Peer> for Whereabouts {
    fn from(Peer { contact, host }: Peer) -> Self {
        Self { port: contact.port, host }
    }
}

impl fmt::Display for Whereabouts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.host, self.port)
    }
}

/// What one end brings to a connection.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(super) struct Terms {
    pub qp: U32,
    /// The sequence number of its first packet.
    pub psn: U32,
    /// How many packets it lets the other end send.
    pub window: U16,
    /// How many reads and atomic operations its device can have outstanding.
    pub reads: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// From the client, with its terms and greeting. Repeated until answered.
    Request,
    /// From the server, whose queue pair is ready, with its terms. Repeated until answered.
    Reply,
    /// From the client: its queue pair is ready too, so the server may send.
    Ready,
    /// From the server in place of `Reply`: it is out of resources.
    Refuse,
    /// From the client in place of `Ready`: it has given up.
    Withdraw,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Fixed {
    step: u8,
    greeting_len: u8,
    id: U64,
    from: Contact,
    terms: Terms,
}

/// One datagram of a handshake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Message<'a> {
    pub step: Step,
    /// The caller's random name for this connection.
    pub id: u64,
    pub from: Peer,
    pub terms: Terms,
    /// At most [`MAX_GREETING`] bytes.
    pub greeting: &'a [u8],
}

impl<'a> Message<'a> {
    /// The datagram for the interface whose secret is `to`. The host's name gets whatever room is left.
    pub fn encode(&self, to: &Secret) -> Vec<u8> {
        let Self { step, id, ref from, terms, greeting } = *self;
        let fixed = Fixed {
            step: step as u8,
            greeting_len: greeting.len() as u8,
            id: id.into(),
            from: from.contact,
            terms,
        };
        let mut body = [fixed.as_bytes(), greeting, from.host.as_bytes()].concat();
        body.truncate(MAX_BODY);
        [&to[..], &HANDSHAKE.close(&body).expect("it was cut to fit")].concat()
    }

    /// `None` unless `datagram` is a whole message for the interface whose secret is `own`.
    pub fn decode(datagram: &'a [u8], own: &Secret) -> Option<Self> {
        let (secret, sealed) = datagram.split_first_chunk::<{ size_of::<Secret>() }>()?;
        // One comparison of whole numbers, whose time does not tell how many bytes were right.
        if u128::from_ne_bytes(*secret) != u128::from_ne_bytes(*own) {
            return None;
        }
        let (fixed, rest) = Fixed::ref_from_prefix(HANDSHAKE.open(sealed).ok()?).ok()?;
        let (greeting, host) = rest.split_at_checked(fixed.greeting_len.into())?;
        let steps = [Step::Request, Step::Reply, Step::Ready, Step::Refuse, Step::Withdraw];
        let (step, from) = (*steps.get(usize::from(fixed.step))?, Peer::new(fixed.from, host));
        (greeting.len() <= MAX_GREETING).then_some(Self {
            step,
            id: fixed.id.get(),
            from,
            terms: fixed.terms,
            greeting,
        })
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    const SECRET: Secret = [7; 16];

    fn request<'a>(host: &[u8], greeting: &'a [u8]) -> Message<'a> {
        let from = Peer::new(Contact::new_zeroed(), host);
        Message { step: Step::Request, id: 9, from, terms: Terms { reads: 4, ..Terms::default() }, greeting }
    }

    #[test]
    fn the_longest_greeting_fits_the_smallest_mtu() {
        let datagram = request(&[b'h'; 200], &[1; MAX_GREETING]).encode(&SECRET);
        assert_eq!(datagram.len(), MAX_DATAGRAM);
        assert_eq!(Message::decode(&datagram, &SECRET).unwrap().greeting, [1; MAX_GREETING]);
    }

    #[test]
    fn a_wrong_secret_a_flipped_bit_or_a_missing_tail_is_no_message() {
        let message = request(b"node", b"hello");
        let datagram = message.encode(&SECRET);
        assert_eq!(Message::decode(&datagram, &SECRET), Some(message));
        for bit in 0..datagram.len() * 8 {
            let mut damaged = datagram.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Message::decode(&damaged, &SECRET), None);
            assert_eq!(Message::decode(&datagram[..bit / 8], &SECRET), None);
        }
    }

    #[test]
    fn any_well_sealed_bytes_are_refused_or_read_within_the_limits() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut read = 0;
        for _ in 0..20_000 {
            let mut body = vec![0; random.usize(..=MAX_BODY)];
            random.fill(&mut body);
            let datagram = [&SECRET[..], &HANDSHAKE.close(&body).unwrap()].concat();
            if let Some(message) = Message::decode(&datagram, &SECRET) {
                assert!(message.greeting.len() <= MAX_GREETING);
                assert!(message.from.host.bytes().all(|byte| byte.is_ascii_graphic()));
                read += 1;
            }
        }
        assert!(read > 0);
    }
}
