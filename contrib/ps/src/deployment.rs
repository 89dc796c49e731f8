//! The shard map. Every member that has the same one sends a key to the same shard.

use std::net::SocketAddr;

use crate::Result;
use crate::error::ensure;
use crate::rpc::Identity;

/// A named set of shards, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deployment {
    id: String,
    shards: Vec<SocketAddr>,
}

impl Deployment {
    /// The deployment `id`, whose shards listen at these addresses.
    ///
    /// # Errors
    /// `Invalid` with no shard, or with one that is named twice.
    pub fn new(id: impl Into<String>, shards: Vec<SocketAddr>) -> Result<Self> {
        ensure!(!shards.is_empty(), Invalid, "a deployment needs at least one shard");
        for (index, address) in shards.iter().enumerate() {
            ensure!(!shards[..index].contains(address), Invalid, "the shard map names {address} twice");
        }
        Ok(Self { id: id.into(), shards })
    }

    /// Where each shard listens.
    pub fn shards(&self) -> &[SocketAddr] {
        &self.shards
    }

    /// The shard that holds `key`.
    #[inline]
    pub fn shard_of(&self, key: u64) -> usize {
        ((u128::from(mix(key)) * self.shards.len() as u128) >> 64) as usize
    }

    /// What members compare when they join.
    pub fn identity(&self) -> Identity {
        let text = self.shards.iter().flat_map(|address| format!("{address},").into_bytes());
        Identity { deployment: self.id.clone(), digest: text.fold(1, |sum, byte| mix(sum ^ u64::from(byte))) }
    }
}

/// SplitMix64's finalizer. It is part of the protocol, so it cannot be a hasher that may change.
#[inline]
fn mix(word: u64) -> u64 {
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}
