//! What crosses the wire: the layout of a slot, and the messages that set a lane up.
//!
//! A slot is a commit word, a [`Descriptor`] and a payload, in both directions. The word is put last, behind a
//! fence, so whoever sees it sees all the rest.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucp::{AmId, Endpoint, Multi, Region, RemoteKey};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::secret::Nonce;
use crate::Result;
use crate::error::ensure;

/// The active message that carries a [`Hello`]. The answer is a `Result<Welcome>` in JSON, tagged with its epoch.
/// With a [`Secret`](super::Secret), it follows a [`CHALLENGE`], and its header is the client's proof.
pub const JOIN: AmId = AmId(0x5300);
/// The active message that says a client lives.
pub const HEARTBEAT: AmId = AmId(0x5301);
/// The active message that ends a session. Any header asks the server to remember which of its requests ran.
pub const LEAVE: AmId = AmId(0x5302);
/// The active message that carries a lane's epoch and a nonce of 32 bytes. The answer, tagged with that epoch, is the
/// server's nonce and proof, or nothing if it has no secret.
pub const CHALLENGE: AmId = AmId(0x5303);

/// The operation that every server answers with its [`Stats`](super::Stats).
pub const STATS: u32 = 0;
/// The operation from a [`CallId`] to its [`Outcome`], in JSON, which every server answers too.
pub const OUTCOME: u32 = u32::MAX;
/// The code of a response that worked. Any other has an [`Error`](crate::Error) in JSON as its payload.
pub const OK: u32 = 0;
pub(super) const FAILED: u32 = 1;

/// Names this protocol and its version.
pub const MAGIC: u32 = u32::from_le_bytes(*b"rps2");
/// Where in a slot the descriptor is. The commit word is at 0.
pub const DESCRIPTOR_AT: usize = PAYLOAD_AT - size_of::<Descriptor>();
/// Where in a slot the payload is.
pub const PAYLOAD_AT: usize = 64;

/// Says what a slot holds.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    /// [`MAGIC`].
    pub magic: u32,
    /// A request's operation, or a response's status.
    pub code: u32,
    /// The lane's epoch.
    pub epoch: u64,
    /// Counts the slot's requests from 1, through all of the lane's epochs.
    pub sequence: u64,
    /// The payload's length.
    pub len: u64,
}

impl Descriptor {
    pub(super) fn read(region: &Region, slot_at: usize) -> Result<Self> {
        let mut descriptor = Self::new_zeroed();
        region.read(slot_at + DESCRIPTOR_AT, descriptor.as_mut_bytes())?;
        Ok(descriptor)
    }

    pub(super) fn validate(&self, word: u64, capacity: usize) -> Result<()> {
        let Self { magic, sequence, len, .. } = *self;
        ensure!(magic == MAGIC, Malformed, "malformed descriptor: its magic number is {magic:#x}");
        ensure!(
            sequence != 0 && commit_word(sequence) == word,
            Malformed,
            "malformed descriptor: sequence number {sequence} is 0, or not that of its commit word"
        );
        ensure!(
            len <= capacity as u64,
            Malformed,
            "malformed descriptor: {len} bytes in a slot of {capacity}"
        );
        Ok(())
    }
}

/// The word that commits a slot. Its halves are complements, so that one which is zero or partly written is none.
pub fn commit_word(sequence: u64) -> u64 {
    u64::from(sequence as u32) | u64::from(!(sequence as u32)) << 32
}

/// The bytes of a slot from its descriptor on. A put shares them until it is over.
#[derive(Clone, Debug, Default)]
pub(super) struct Frame(Arc<Vec<u8>>);

impl Frame {
    /// Makes room for a payload of `len` bytes, which keeps whatever was there.
    pub fn payload(&mut self, len: usize) -> &mut [u8] {
        let bytes = Arc::make_mut(&mut self.0);
        bytes.resize(size_of::<Descriptor>() + len, 0);
        &mut bytes[size_of::<Descriptor>()..]
    }

    pub fn is_in_transit(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Puts the frame in the peer's slot, and then commits that. If a put cannot be posted, it breaks the lane, so
    /// that the client rebuilds it and asks again.
    pub fn publish(
        &mut self,
        descriptor: Descriptor,
        endpoint: &Endpoint<Multi>,
        key: &RemoteKey,
        slot_at: usize,
    ) {
        Arc::make_mut(&mut self.0)[..size_of::<Descriptor>()].copy_from_slice(descriptor.as_bytes());
        let posted = endpoint.put(key, slot_at + DESCRIPTOR_AT, self.0.clone()).detach().and_then(|()| {
            endpoint.fence();
            endpoint.put(key, slot_at, commit_word(descriptor.sequence).to_ne_bytes()).detach()
        });
        if posted.is_err() && endpoint.error().is_none() {
            endpoint.break_lanes();
        }
    }
}

/// How many lanes and slots a session has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// Lanes: 1 to 64.
    pub lanes: usize,
    /// Slots in each lane: 1 to 64.
    pub slots: usize,
    /// The longest payload: a multiple of 64, from 4 KiB to 64 MiB.
    pub capacity: usize,
}

impl Shape {
    pub(super) const MAX_SLOTS: usize = 64;

    pub(super) fn validate(self) -> Result<()> {
        let Self { lanes, slots, capacity } = self;
        ensure!((1..=64).contains(&lanes), Invalid, "there can be 1 to 64 lanes, not {lanes}");
        ensure!(
            (1..=Self::MAX_SLOTS).contains(&slots),
            Invalid,
            "a lane can have 1 to 64 slots, not {slots}"
        );
        ensure!(
            (4 << 10..=64 << 20).contains(&capacity) && capacity.is_multiple_of(64),
            Invalid,
            "a slot holds a multiple of 64 bytes, from 4 KiB to 64 MiB, not {capacity}"
        );
        Ok(())
    }

    /// Where a slot starts in its lane's region.
    pub fn slot_at(self, slot: usize) -> usize {
        slot * (PAYLOAD_AT + self.capacity)
    }

    /// The length of a lane's region.
    pub fn region_len(self) -> usize {
        self.slot_at(self.slots)
    }
}

/// What a client and a server have to agree on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The deployment's id.
    pub deployment: String,
    /// A digest of what every host sees alike of its shard map.
    pub digest: u64,
}

/// Asks for a lane.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    /// Whom the client means to reach.
    pub identity: Identity,
    /// The server's epoch, once the session exists.
    pub server_epoch: Option<u64>,
    /// A random number that the client's lanes share.
    pub session: u64,
    /// The session's lanes and slots.
    pub shape: Shape,
    /// Which lane this is.
    pub lane: usize,
    /// The lane's epoch: above 0, and above all that it had before.
    pub epoch: u64,
    /// The packed key of the response slots.
    pub key: Vec<u8>,
}

/// What a [`JOIN`] carries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Join {
    #[serde(flatten)]
    pub hello: Hello,
    /// For [`Service::check_claim`](super::Service::check_claim).
    pub claim: Option<String>,
}

/// What a [`CHALLENGE`] carries.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Challenge {
    pub epoch: u64,
    pub nonce: Nonce,
}

/// Names one request, also after its session has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallId {
    pub(super) incarnation: u64,
    pub(super) session: u64,
    pub(super) lane: usize,
    pub(super) slot: usize,
    pub(super) sequence: u64,
}

/// What became of a request whose answer never arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// It ran, and succeeded.
    Applied,
    /// It failed, never ran, or went with an earlier run of the server. It will not run.
    NotApplied,
    /// The server no longer remembers. It will not run.
    Unknown,
}

/// Grants a lane.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// The server's epoch.
    pub server_epoch: u64,
    /// A random number for this run of the server. Unlike an epoch, no user can give it twice.
    pub incarnation: u64,
    /// How often to send a [`HEARTBEAT`].
    pub heartbeat: Duration,
    /// The packed key of the request slots.
    pub key: Vec<u8>,
}
