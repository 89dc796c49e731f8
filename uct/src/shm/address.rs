//! An interface's address, and the hello that opens a connection to it.
//!
//! Nothing of a hello is parsed unless it starts with the secret from the address.

use ucs::sys::host::{self, Locality};
use ucs::{Error, Result, Status};
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::MAX_GREETING;
use crate::seal::Seal;

/// It also stands for the layout of the shared memory.
const VERSION: u16 = 1;
const ADDRESS: Seal =
    Seal { name: "shm address", magic: *b"sa", version: VERSION, max_body: size_of::<Address>() as u16 };
const HELLO: Seal = Seal {
    name: "shm hello",
    magic: *b"sh",
    version: VERSION,
    max_body: (size_of::<Terms>() + MAX_GREETING) as u16,
};

type Secret = [u8; 16];

/// What each side must know of the other's settings.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub(super) struct PeerFlags(u8);

impl PeerFlags {
    const SLEEPS: u8 = 1;
    const CMA: u8 = 1 << 1;

    pub(super) fn new(sleeps: bool, cma: bool) -> Self {
        Self(if sleeps { Self::SLEEPS } else { 0 } | if cma { Self::CMA } else { 0 })
    }

    /// Whether it may sleep on its descriptor.
    pub(super) fn sleeps(self) -> bool {
        self.0 & Self::SLEEPS != 0
    }

    /// Whether it agrees to cross-memory attach.
    pub(super) fn cma(self) -> bool {
        self.0 & Self::CMA != 0
    }
}

/// Where an interface listens.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Address {
    boot: U128,
    pid_namespace: U64,
    net_namespace: U64,
    pub(super) pid: U32,
    pub(super) uid: U32,
    /// Unlike the secret, anyone on the host can list it.
    name: U64,
    secret: Secret,
    pub(super) flags: PeerFlags,
}

impl Address {
    /// The address of a new interface of this process.
    pub(super) fn new(flags: PeerFlags) -> Self {
        let here = Locality::here();
        Self {
            boot: here.boot.into(),
            pid_namespace: here.pid_namespace.into(),
            net_namespace: here.net_namespace.into(),
            pid: std::process::id().into(),
            uid: rustix::process::geteuid().as_raw().into(),
            name: U64::from_bytes(host::secret()),
            secret: host::secret(),
            flags,
        }
    }

    pub(super) fn pack(&self) -> Vec<u8> {
        ADDRESS.close(self.as_bytes()).expect("an address has a fixed length")
    }

    /// The address in `bytes`, if it can be reached from this one.
    pub(super) fn reach(&self, bytes: &[u8]) -> Result<Self> {
        let far =
            Self::read_from_bytes(ADDRESS.open(bytes)?).map_err(|_| ADDRESS.invalid("it is cut short"))?;
        let obstacles = [
            (far.boot != self.boot, "different host"),
            (far.pid_namespace != self.pid_namespace, "different PID namespace"),
            (far.net_namespace != self.net_namespace, "different network namespace"),
            (far.uid != self.uid, "different user"),
        ];
        match obstacles.into_iter().find(|&(applies, _)| applies) {
            Some((_, why)) => Err(Error::new(Status::Unreachable, why)),
            None => Ok(far),
        }
    }

    /// The listening socket's name in the abstract namespace.
    pub(super) fn socket_name(&self) -> String {
        format!("rucx-shm-{}-{:016x}", self.pid, self.name)
    }
}

/// What the connector has chosen.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Terms {
    pub(super) ring_size: U32,
    pub(super) flags: PeerFlags,
}

/// The first packet on a connection's socket. The shared memory's descriptor comes with it.
pub(super) struct Hello<'a> {
    pub(super) terms: Terms,
    pub(super) greeting: &'a [u8],
}

impl<'a> Hello<'a> {
    pub(super) const MAX_LEN: usize = size_of::<Secret>() + Seal::HEADER_LEN + HELLO.max_body as usize;

    pub(super) fn pack(&self, to: &Address) -> Result<Vec<u8>> {
        Ok([&to.secret[..], &HELLO.close(&[self.terms.as_bytes(), self.greeting].concat())?].concat())
    }

    /// `None` unless `bytes` are a whole hello to `to`.
    pub(super) fn unpack(bytes: &'a [u8], to: &Address) -> Option<Self> {
        let (&secret, sealed) = bytes.split_first_chunk()?;
        // One wide comparison takes the same time however much of a guess is right.
        if u128::from_ne_bytes(secret) != u128::from_ne_bytes(to.secret) {
            return None;
        }
        let (terms, greeting) = Terms::read_from_prefix(HELLO.open(sealed).ok()?).ok()?;
        Some(Self { terms, greeting })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_cannot_be_reached_says_why() {
        let here = Address::new(PeerFlags::new(false, true));
        let why = |far: Address| here.reach(&far.pack()).err().map(|error| error.to_string());
        assert_eq!(why(here), None);
        assert_eq!(why(Address { boot: !here.boot, ..here }).unwrap(), "different host");
        assert_eq!(why(Address { pid_namespace: 1.into(), ..here }).unwrap(), "different PID namespace");
        assert_eq!(why(Address { net_namespace: 1.into(), ..here }).unwrap(), "different network namespace");
        assert_eq!(why(Address { uid: !here.uid, ..here }).unwrap(), "different user");
    }

    #[test]
    fn a_hello_with_any_flipped_bit_or_missing_tail_is_refused() {
        let to = Address::new(PeerFlags::new(false, true));
        let terms = Terms { ring_size: 1.into(), flags: to.flags };
        let packed = Hello { terms, greeting: &[7; MAX_GREETING] }.pack(&to).unwrap();
        assert_eq!(packed.len(), Hello::MAX_LEN);
        assert_eq!(Hello::unpack(&packed, &to).unwrap().greeting, [7; MAX_GREETING]);
        for bit in 0..packed.len() * 8 {
            let mut damaged = packed.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(
                Hello::unpack(&damaged, &to).is_none() && Hello::unpack(&packed[..bit / 8], &to).is_none()
            );
        }
    }
}
