//! Contexts, and the memory that they map: regions here, and the keys that name them at peers.

mod context;
mod device;
mod map;
mod packed;
mod region;
mod remote_key;
mod shared;

pub(crate) use context::random_id;
pub use context::{Context, ContextBuilder, Features};
pub use map::MapOptions;
pub(crate) use map::register;
pub(crate) use region::Memory;
pub use region::Region;
pub use remote_key::RemoteKey;
