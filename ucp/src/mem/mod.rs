//! Memory that peers may reach: regions here, and the keys that name them there.

mod atomic;
mod gather;
mod map;
mod packed;
mod region;
mod remote_key;
mod shared;

pub(crate) use atomic::AtomicRequest;
pub use atomic::{AtomicOp, Word};
pub use gather::GatherList;
pub use map::MapOptions;
pub use region::Region;
pub(crate) use region::{Memory, Regions};
pub(crate) use remote_key::KeyInner;
pub use remote_key::RemoteKey;
