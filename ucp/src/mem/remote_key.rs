//! A peer's region, as seen from here.
//!
//! Bounds and rights are checked here before anything is posted, because a device that refuses an access
//! breaks the connection. The owner checks again.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ucs::mem::{Access, MemoryType, Span};
use ucs::{Result, Status};

use super::device::IpcView;
use super::packed::{PackedKey, SEAL, in_domain};
use super::shared::{View, this_host};
use crate::wire::address::HEADER_LEN;

/// The right to reach a peer's [`Region`](crate::Region), or the pages of its [`Lease`](crate::Lease). Clones share one key.
#[derive(Clone)]
#[doc(alias = "ucp_rkey_h")]
pub struct RemoteKey(pub(crate) Arc<KeyInner>);

pub(crate) struct KeyInner {
    pub packed: PackedKey,
    /// The region, mapped into this process.
    pub view: Option<View>,
    /// Whether it is on this host, and its owner lets peers attach to it.
    pub may_attach: bool,
    /// Opened at the first access that could use it.
    ipc_view: OnceLock<Option<IpcView>>,
}

impl RemoteKey {
    /// Reads a packed key. With `may_map`, the region is mapped here if it is on this host and can be.
    pub(crate) fn unpack(bytes: &[u8], may_map: bool) -> Result<Self> {
        let packed = PackedKey::parse(bytes)?;
        let writable = packed.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let nearby = packed.shared.filter(|at| may_map && at.host == this_host());
        let view = nearby.filter(|_| packed.mark == 0).and_then(|at| {
            View::attach(at, packed.region, packed.len as usize, writable)
                .inspect_err(|error| {
                    ucs::debug!("cannot map a peer's region, so messages will carry it: {error}")
                })
                .ok()
        });
        Ok(Self(Arc::new(KeyInner {
            may_attach: nearby.is_some() && packed.mark != 0,
            packed,
            view,
            ipc_view: OnceLock::new(),
        })))
    }

    /// The length of the packed key that starts with `header`.
    ///
    /// # Errors
    /// `InvalidAddress` if these bytes are not the start of a key.
    pub fn packed_len(header: &[u8; HEADER_LEN]) -> Result<usize> {
        SEAL.stated_len(header)
    }

    /// Where the region starts in its owner's memory.
    #[inline]
    pub fn address(&self) -> u64 {
        self.0.packed.base
    }

    /// The addresses in the owner that `len` bytes at `offset` may have. A lease's pages can be anywhere.
    #[inline]
    pub(crate) fn reach(&self, offset: u64, len: usize) -> Range<u64> {
        let start = self.address() + offset;
        if self.0.packed.is_lease { 0..u64::MAX } else { start..start + len as u64 }
    }

    /// The region's length.
    pub fn len(&self) -> usize {
        self.0.packed.len as usize
    }

    /// Whether the region has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What kind of memory the region is.
    pub fn memory_type(&self) -> MemoryType {
        self.0.packed.memory_type
    }

    /// What the key allows.
    pub fn access(&self) -> Access {
        self.0.packed.access
    }

    /// A number that keys share only if they name the same region.
    #[doc(alias = "ucp_rkey_compare")]
    pub fn id(&self) -> u64 {
        self.0.packed.region
    }

    /// Where the region is in this process, for as long as the key lives: only for memory that the library
    /// allocated on this host. The pages are writable only if the key allows writing, and turn to zeros
    /// once their owner has unmapped them.
    #[doc(alias = "ucp_rkey_ptr")]
    pub fn mapped(&self) -> Option<Span> {
        self.0.view.as_ref().map(View::data)
    }
}

impl KeyInner {
    /// Refuses an access that the region's bounds or the key's rights do not allow.
    #[inline]
    pub fn check(&self, offset: u64, len: usize, right: Access) -> Result<(), Status> {
        if offset > self.packed.len || len as u64 > self.packed.len - offset {
            Err(Status::OutOfRange)
        } else if !self.packed.access.contains(right) {
            let is_on_gpu = right == Access::REMOTE_ATOMIC && self.packed.memory_type != MemoryType::Host;
            Err(if is_on_gpu { Status::Unsupported } else { Status::InvalidAddress })
        } else {
            Ok(())
        }
    }

    /// Whether what has just been read through the view was the region's, and not the zeros that its unmap leaves.
    #[inline(always)]
    pub fn was_in_time(&self) -> bool {
        self.view.as_ref().is_some_and(|view| view.has_held(self.packed.region))
    }

    /// What guards copies by CUDA IPC, if this process can make any.
    pub fn ipc_view(&self) -> Option<&IpcView> {
        self.ipc_view.get_or_init(|| IpcView::open(&self.packed)).as_ref()
    }

    /// The key for the owner's domain at this position.
    pub fn device_key(&self, domain: u8) -> Option<&uct::Key> {
        in_domain(&self.packed.keys, domain)
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteKey")
            .field("len", &self.len())
            .field("access", &self.access())
            .finish_non_exhaustive()
    }
}
