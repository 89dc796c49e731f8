//! A worker's address: who it is, and the address of each of its interfaces.

use ucs::Result;
use uct::seal::Seal;

use super::greeting::Identity;
use super::{Field, VERSION, put_counted, take_counted};

/// MPICH keeps 4,096 bytes for an address.
const SEAL: Seal =
    Seal { name: "worker address", magic: *b"rW", version: VERSION, max_body: (4096 - HEADER_LEN) as u16 };

/// How many bytes of an address or a packed key tell its length.
pub const HEADER_LEN: usize = Seal::HEADER_LEN;

/// The length of the worker address that starts with `header`.
///
/// # Errors
/// `InvalidAddress` if these bytes are not the start of an address.
pub fn address_len(header: &[u8; HEADER_LEN]) -> Result<usize> {
    SEAL.stated_len(header)
}

/// The [id](crate::raw::Engine::id) of the worker that has this address.
///
/// # Errors
/// `InvalidAddress` if it is damaged.
pub fn worker_id(address: &[u8]) -> Result<u64> {
    Ok(Address::parse(address)?.identity.worker)
}

/// One interface of a worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    /// A [`uct::Transport`], perhaps one that this build does not know.
    pub transport: u8,
    pub domain: u8,
    pub address: Box<[u8]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub identity: Identity,
    pub entries: Vec<Entry>,
}

impl Address {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        self.identity.put(&mut body);
        for entry in &self.entries {
            body.extend([entry.transport, entry.domain]);
            put_counted(&mut body, &entry.address);
        }
        SEAL.close(&body).map_err(|error| error.context("too many devices; name fewer in UCX_NET_DEVICES"))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::parse_body(SEAL.open(bytes)?).ok_or_else(|| SEAL.invalid("it is malformed"))
    }

    fn parse_body(mut body: &[u8]) -> Option<Self> {
        let body = &mut body;
        let mut address = Self { identity: Identity::take(body)?, entries: Vec::new() };
        while let Some(transport) = Field::take(body) {
            address.entries.push(Entry {
                transport,
                domain: Field::take(body)?,
                address: take_counted(body)?.into(),
            });
        }
        Some(address)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_address_reads_back_whole_and_never_with_a_zeroed_tail(
            parts in prop::collection::vec(prop::collection::vec(1u8.., 1..100), 1..6),
            cut: prop::sample::Index,
        ) {
            let entries = parts.into_iter().map(|bytes| Entry { transport: 2, domain: 1, address: bytes.into() });
            let address = Address { identity: Identity::default(), entries: entries.collect() };
            let mut bytes = address.to_bytes().unwrap();
            prop_assert_eq!(address_len(bytes.first_chunk().unwrap()).unwrap(), bytes.len());
            prop_assert_eq!(Address::parse(&bytes).unwrap(), address);
            let cut = cut.index(bytes.len());
            bytes[cut..].fill(0);
            prop_assert!(Address::parse(&bytes).is_err());
        }
    }
}
