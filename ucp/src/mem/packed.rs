//! A region's key as it travels.

use std::sync::Arc;

use ucs::Result;
use ucs::mem::{Access, MemoryType};
use uct::Key;
use uct::cuda::Export;
use uct::seal::Seal;

use super::FlushKey;
use super::device::IpcKey;
use super::shared::Location;
use crate::wire::{Field, VERSION};

pub(super) const SEAL: Seal = Seal { name: "remote key", magic: *b"rK", version: VERSION, max_body: 8192 };

/// Stands for "none" where a domain's position is expected.
const NO_DOMAIN: u8 = u8::MAX;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PackedKey {
    pub context: u64,
    /// Random, so that it cannot be guessed.
    pub region: u64,
    pub base: u64,
    pub len: u64,
    pub memory_type: MemoryType,
    pub access: Access,
    /// Whether it names the pages of a [lease](super::Grant) instead of a region.
    pub is_lease: bool,
    /// If a device may let writes land out of order.
    pub flush: Option<Arc<FlushKey>>,
    /// The owner's domain whose device runs the region's atomic operations, or none where CPUs do.
    pub atomic_domain: Option<u8>,
    /// The file of its pages, or with a `mark`, that of its context's [visitors](ucs::sys::visitors).
    pub shared: Option<Location>,
    /// Where its owner has [a word](Self::mark_value) that shows it to be mapped, if peers may attach to it; or 0.
    pub mark: u64,
    /// For CUDA memory, if peers on its host may copy from and to it.
    pub ipc: Option<Box<IpcKey>>,
    /// For each of the owner's domains that has it registered.
    pub keys: Vec<(u8, Key)>,
}

impl PackedKey {
    /// What the mark holds while the region is mapped. It stands for the bounds and rights too, so that a key with other
    /// ones does not fit it.
    pub fn mark_value(&self) -> u64 {
        !self.region ^ self.base.rotate_left(16) ^ self.len.rotate_left(8) ^ u64::from(self.access.bits())
    }

    pub(super) fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        body.extend([self.context, self.region, self.base, self.len].into_iter().flat_map(u64::to_le_bytes));
        body.extend([
            self.memory_type as u8,
            self.access.bits(),
            self.is_lease.into(),
            self.flush.is_some().into(),
            self.atomic_domain.unwrap_or(NO_DOMAIN),
        ]);
        body.extend(self.mark.to_le_bytes());
        put_location(&mut body, self.shared.unwrap_or_default());
        if self.memory_type != MemoryType::Host {
            body.push(self.ipc.is_some().into());
        }
        if let Some(ipc) = &self.ipc {
            ipc.export.pack(&mut body);
            put_location(&mut body, ipc.label);
            put_location(&mut body, ipc.visitors);
        }
        if let Some(flush) = &self.flush {
            body.extend(flush.address.to_le_bytes());
            put_keys(&mut body, &flush.keys);
            body.push(NO_DOMAIN);
        }
        put_keys(&mut body, &self.keys);
        SEAL.close(&body)
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        Self::parse_body(SEAL.open(bytes)?).ok_or_else(|| SEAL.invalid("it is malformed"))
    }

    fn parse_body(mut body: &[u8]) -> Option<Self> {
        let body = &mut body;
        let (context, region, base, len) =
            (u64::take(body)?, u64::take(body)?, u64::take(body)?, u64::take(body)?);
        base.checked_add(len)?;
        let (memory_type, access) = (u8::take(body)?, u8::take(body)?);
        let (is_lease, is_relaxed) = (bool::take(body)?, bool::take(body)?);
        let mut key = Self {
            context,
            region,
            base,
            len,
            memory_type: *MemoryType::ALL.get(usize::from(memory_type))?,
            access: Access::from_bits(access)?,
            is_lease,
            flush: None,
            atomic_domain: Some(u8::take(body)?).filter(|&domain| domain != NO_DOMAIN),
            mark: u64::take(body)?,
            shared: Some(take_location(body)?).filter(|at| at.pid != 0),
            ipc: None,
            keys: Vec::new(),
        };
        if key.memory_type != MemoryType::Host && bool::take(body)? {
            let export = Export::unpack(body)?;
            key.ipc =
                Some(IpcKey { export, label: take_location(body)?, visitors: take_location(body)? }.into());
        }
        if is_relaxed {
            key.flush = Some(FlushKey { address: u64::take(body)?, keys: take_keys(body)? }.into());
        }
        key.keys = take_keys(body)?;
        Some(key)
    }
}

/// What a list has for the domain at this position.
pub(super) fn in_domain<T>(list: &[(u8, T)], domain: u8) -> Option<&T> {
    list.iter().find(|(position, _)| *position == domain).map(|(_, it)| it)
}

fn put_keys(out: &mut Vec<u8>, keys: &[(u8, Key)]) {
    for (domain, key) in keys {
        out.push(*domain);
        key.pack(out);
    }
}

/// Up to the end, or to `NO_DOMAIN`.
fn take_keys(body: &mut &[u8]) -> Option<Vec<(u8, Key)>> {
    let mut keys = Vec::new();
    while let Some(domain) = u8::take(body).filter(|&domain| domain != NO_DOMAIN) {
        keys.push((domain, Key::unpack(body)?));
    }
    Some(keys)
}

fn put_location(out: &mut Vec<u8>, Location { host, pid, fd, offset }: Location) {
    out.extend([host, offset].into_iter().flat_map(u64::to_le_bytes));
    out.extend([pid, fd].into_iter().flat_map(u32::to_le_bytes));
}

fn take_location(body: &mut &[u8]) -> Option<Location> {
    Some(Location {
        host: u64::take(body)?,
        offset: u64::take(body)?,
        pid: u32::take(body)?,
        fd: u32::take(body)?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_key_reads_back_whole_and_never_with_a_flipped_bit(
            region: u64, base: u32, len: u32, word: u32, bit: prop::sample::Index,
        ) {
            let key = PackedKey {
                context: 1,
                region,
                base: base.into(),
                len: len.into(),
                memory_type: MemoryType::Cuda,
                access: Access::REMOTE,
                is_lease: len.is_multiple_of(2),
                ipc: Export::unpack(&mut &[word as u8; 200][..])
                    .filter(|_| word.is_multiple_of(2))
                    .map(|export| IpcKey { export, label: Location { pid: len, ..Location::default() }, visitors: Location::default() }.into()),
                flush: Some(FlushKey { address: 9, keys: vec![(1, Key::whole(7))] }.into()),
                atomic_domain: Some(2),
                mark: 6,
                shared: Some(Location { host: 5, pid: 3, fd: 4, offset: 7 }),
                keys: vec![(2, Key::whole(word))],
            };
            let mut bytes = key.to_bytes().unwrap();
            prop_assert_eq!(PackedKey::parse(&bytes).unwrap(), key);
            let bit = bit.index(bytes.len() * 8);
            bytes[bit / 8] ^= 1 << (bit % 8);
            prop_assert!(PackedKey::parse(&bytes).is_err());
        }
    }
}
