//! Raw memory, the rights over it, and pools of it.

mod access;
mod blocks;
mod gate;
mod pool;
pub mod protection;
mod span;

pub use access::Access;
pub use blocks::{Block, BlockOptions, BlockPool, ClassState, RegionSource};
pub use gate::{Gate, Pass};
pub use pool::{Pool, PoolParams};
pub use span::{MemoryType, Span, copy};
