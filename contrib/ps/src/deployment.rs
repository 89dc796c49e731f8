//! The shard map. Every member that has the same one sends a key to the same shard.
//!
//! A host's own name often resolves to loopback on that host alone, so members that were given the same map need not
//! see the same addresses. They compare the ports exactly, and each host by its name or address.

use std::net::{SocketAddr, ToSocketAddrs};

use serde::{Deserialize, Serialize};

use crate::error::ensure;
use crate::rpc::{Caller, Connection, ConnectionOptions, Identity};
use crate::{Code, Error, Result};

/// A named set of shards, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deployment {
    id: String,
    shards: Vec<SocketAddr>,
    /// Each shard's `HOST:PORT` as it was given.
    names: Vec<String>,
}

/// A joining member's shard map, and the shard that it means to reach, or `None` for the coordinator.
#[derive(Serialize, Deserialize)]
struct Claim {
    shard: Option<usize>,
    map: Vec<(String, SocketAddr)>,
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
        Ok(Self { id: id.into(), names: shards.iter().map(ToString::to_string).collect(), shards })
    }

    /// The deployment `id`, from a map as `ucx_ps` takes it: each shard's `HOST:PORT`, with commas between.
    ///
    /// # Errors
    /// As for [`new`](Self::new) and [`resolve`].
    pub fn from_map(id: impl Into<String>, map: &str) -> Result<Self> {
        let deployment = Self::new(id, map.split(',').map(resolve).collect::<Result<_>>()?)?;
        Ok(Self { names: map.split(',').map(|name| name.trim().to_owned()).collect(), ..deployment })
    }

    /// Each shard's `HOST:PORT` as it was given.
    pub fn names(&self) -> &[String] {
        &self.names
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

    /// The id, and a digest of the map's ports. [`join`](Self::join) has the hosts compared too.
    pub fn identity(&self) -> Identity {
        let digest = self.shards.iter().fold(1, |sum, address| mix(sum ^ u64::from(address.port())));
        Identity { deployment: self.id.clone(), digest }
    }

    /// Joins one shard.
    ///
    /// # Errors
    /// As for [`Connection::open`]; `Invalid` if there is no such shard.
    pub fn join(&self, caller: &Caller, shard: usize, options: ConnectionOptions) -> Result<Connection> {
        ensure!(shard < self.shards.len(), Invalid, "there is no shard {shard}");
        Connection::open_with_claim(
            caller,
            self.shards[shard],
            self.identity(),
            Some(self.claim(Some(shard))?),
            options,
        )
    }

    pub(crate) fn claim(&self, shard: Option<usize>) -> Result<String> {
        let map = self.names.iter().cloned().zip(self.shards.iter().copied()).collect();
        Ok(serde_json::to_string(&Claim { shard, map })?)
    }

    /// Checks a member's claim at `shard`, or at the coordinator.
    pub(crate) fn check_claim(&self, claim: &str, shard: Option<usize>) -> Result<()> {
        let theirs: Claim = serde_json::from_str(claim)?;
        let agree =
            |((name, ours), (their_name, theirs)): ((&String, &SocketAddr), &(String, SocketAddr))| {
                let (ours, theirs) = (ours.ip().to_canonical(), theirs.ip().to_canonical());
                // What is loopback to one side alone is that side's own host, whose address it need not know.
                ours == theirs
                    || name.eq_ignore_ascii_case(their_name)
                    || ours.is_loopback() != theirs.is_loopback()
            };
        ensure!(
            theirs.map.len() == self.shards.len()
                && self.names.iter().zip(&self.shards).zip(&theirs.map).all(agree),
            ShardMap,
            "shard map mismatch: list the same hosts in the same order as the server does"
        );
        ensure!(
            theirs.shard == shard,
            ShardMap,
            "shard map mismatch: the server there is not {}",
            theirs.shard.map_or("the coordinator".into(), |shard| format!("shard {shard}"))
        );
        Ok(())
    }
}

/// The address that members use for a `HOST:PORT`.
///
/// # Errors
/// `Invalid` if it has none.
pub fn resolve(text: &str) -> Result<SocketAddr> {
    let invalid = |message| Error::new(Code::Invalid, message);
    let found =
        text.trim().to_socket_addrs().map_err(|error| invalid(format!("{text:?} is no HOST:PORT: {error}")));
    // The least, so that every member picks the same of a name's addresses.
    found?.min().ok_or_else(|| invalid(format!("{text:?} has no address")))
}

/// SplitMix64's finalizer. It is part of the protocol, so it cannot be a hasher that may change.
#[inline]
fn mix(word: u64) -> u64 {
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}
