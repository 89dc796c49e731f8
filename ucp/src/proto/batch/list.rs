//! The messages that have a region's owner move a part of a batch.
//!
//! ```text
//! put      List, ListData, ListData, ... ->   <- Fin
//! get      List ->   <- Data, Data, ...
//! offered  List ->   the owner reads or writes   <- Fin
//! ```
//!
//! The owner answers each list once, and touches nothing for it afterwards.

use ucs::mem::Span;
use uct::Key;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::core::{IfaceInfo, RequestId, replay};
use crate::dt::Segment;
use crate::wire::{Header, headers};

headers! {
    /// Entries follow. With `is_offered` the owner is to move their bytes itself, or else answer `Unsupported`. If it
    /// `is_staged` the sender's memory is a device's. Unless it is none, `former` was sent on a rail that has failed.
    45 => List { from: RequestId, region: u64, former: RequestId, is_put: bool, is_offered: bool, is_staged: bool },
    /// The next bytes of a list's put.
    46 => ListData { from: RequestId },
    /// No more of them will come.
    47 => ListAbort { from: RequestId },
}

/// A range of the owner's, and for an offer, where its bytes are in the sender.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Entry {
    pub offset: U64,
    pub address: U64,
    pub len: U32,
    pub key: U32,
}

impl Entry {
    fn new(run: &Segment, address: u64, key: u32) -> Self {
        Self {
            offset: (run.remote as u64).into(),
            address: address.into(),
            len: (run.len as u32).into(),
            key: key.into(),
        }
    }

    pub fn plain(runs: &[Segment]) -> Vec<Self> {
        runs.iter().map(|run| Self::new(run, 0, 0)).collect()
    }

    /// `None` unless `key` has one word for each run of `region`.
    pub fn offering(runs: &[Segment], region: Span, key: &Key) -> Option<Vec<Self>> {
        let mut entries = Vec::with_capacity(runs.len());
        for run in runs {
            let address = (region.address() + run.local) as u64;
            let (word, _) = key.at(address).filter(|&(_, covered)| covered >= run.len)?;
            entries.push(Self::new(run, address, word));
        }
        Some(entries)
    }
}

/// How many entries one list can have, whichever of the worker's interfaces it comes to be sent on.
pub(super) fn capacity(infos: &[IfaceInfo]) -> usize {
    let max_send = infos.iter().map(|info| info.caps.max_send).min().unwrap_or(uct::Caps::MIN_SEND);
    (max_send - replay::OVERHEAD - List::LEN) / size_of::<Entry>()
}
