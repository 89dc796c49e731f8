//! Puts and gets on a peer's region.
//!
//! Each takes the first of four paths that is open: loads and stores or a GPU's copy where the region is mapped here,
//! cross-memory attach while an owner on this host is not polling, the device where it checks keys itself, and otherwise
//! messages to the owner's worker, which checks them.

pub(crate) mod attach;
pub(crate) mod device;
pub(crate) mod direct;
pub(crate) mod emulated;
pub(crate) mod gather;
pub(crate) mod lease;
pub(crate) mod revoke;
pub(super) mod target;
