//! A worker's address: who it is, and the address of each of its interfaces.

use ucs::Result;
use uct::seal::Seal;

use super::greeting::Identity;
use super::{Field, VERSION};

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
    /// If there is no room for all entries, the transports take turns, and each keeps its first ones.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut body = Vec::new();
        self.identity.put(&mut body);
        let mut counts = [0; 1 << u8::BITS];
        let turn = |(position, entry): (usize, &Entry)| {
            counts[usize::from(entry.transport)] += 1;
            (counts[usize::from(entry.transport)], position)
        };
        let mut turns: Vec<(usize, usize)> = self.entries.iter().enumerate().map(turn).collect();
        turns.sort_unstable();
        let mut room = usize::from(SEAL.max_body) - body.len();
        turns.retain(|&(_, position)| {
            room.checked_sub(4 + self.entries[position].address.len()).map(|left| room = left).is_some()
        });
        turns.sort_unstable_by_key(|&(_, position)| position);
        for entry in turns.into_iter().map(|(_, position)| &self.entries[position]) {
            body.extend([entry.transport, entry.domain]);
            body.extend((entry.address.len() as u16).to_le_bytes());
            body.extend(&entry.address);
        }
        SEAL.close(&body).expect("only what there is room for")
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::parse_body(SEAL.open(bytes)?).ok_or_else(|| SEAL.invalid("it is malformed"))
    }

    fn parse_body(mut body: &[u8]) -> Option<Self> {
        let body = &mut body;
        let mut address = Self { identity: Identity::take(body)?, entries: Vec::new() };
        while let Some(transport) = Field::take(body) {
            let (domain, len) = (Field::take(body)?, u16::take(body)?);
            address.entries.push(Entry {
                transport,
                domain,
                address: body.split_off(..usize::from(len))?.into(),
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

    #[test]
    fn with_too_many_entries_each_transport_keeps_its_first_ones() {
        let entry = |transport, number| Entry { transport, domain: number, address: [0; 100].into() };
        let entries = (0..200).map(|number| entry(3, number)).chain((0..2).map(|number| entry(2, number)));
        let bytes = Address { identity: Identity::default(), entries: entries.collect() }.to_bytes();
        let kept = Address::parse(&bytes).unwrap().entries;
        assert!((4000..=4096).contains(&bytes.len()));
        assert_eq!(
            kept,
            Vec::from_iter((0..37).map(|number| entry(3, number)).chain([entry(2, 0), entry(2, 1)]))
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_address_reads_back_whole_and_never_with_a_zeroed_tail(
            parts in prop::collection::vec(prop::collection::vec(1u8.., 1..100), 1..6),
            cut: prop::sample::Index,
        ) {
            let entries = parts.into_iter().map(|bytes| Entry { transport: 2, domain: 1, address: bytes.into() });
            let address = Address { identity: Identity::default(), entries: entries.collect() };
            let mut bytes = address.to_bytes();
            prop_assert_eq!(address_len(bytes.first_chunk().unwrap()).unwrap(), bytes.len());
            prop_assert_eq!(Address::parse(&bytes).unwrap(), address);
            let cut = cut.index(bytes.len());
            bytes[cut..].fill(0);
            prop_assert!(Address::parse(&bytes).is_err());
        }
    }
}
