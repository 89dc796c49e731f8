//! Protocols of rucx.

mod am;
mod api;
mod config;
mod context;
mod data;
mod engine;
mod mem;
mod proto;
pub mod raw;
mod rma;
mod stream;
mod tag;
mod wire;
mod wireup;

pub use api::*;
pub use config::{Config, RendezvousScheme, RendezvousThreshold};
pub use context::{Context, ContextBuilder, Features};
pub use data::{Pack, Unpack};
pub use engine::report::{EndpointCounters, EndpointInfo, Load, Traffic};
pub use mem::{AtomicOp, MapOptions, Region, RemoteKey, Word};
pub use proto::cost::{Protocol, ProtocolRange};
pub use raw::{EndpointId, Waker};
pub use ucs::mem::{Access, BlockOptions, ClassState, MemoryType};
pub use ucs::{Error, Result, Status};
pub use uct::{Resource, Transport};
