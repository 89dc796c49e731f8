//! Contexts, and the memory that they map: regions here, and the keys that name them at peers.

mod by_address;
mod context;
mod device;
mod flush_byte;
mod grant;
mod map;
mod packed;
mod region;
mod remote_key;
mod shared;

pub(crate) use by_address::ByAddress;
pub(crate) use context::random_id;
pub use context::{Context, ContextBuilder, Features};
pub(crate) use flush_byte::FlushKey;
pub(crate) use grant::{Grant, own_rights};
pub use map::MapOptions;
pub(crate) use map::register;
pub(crate) use region::Memory;
pub use region::Region;
pub use remote_key::RemoteKey;
