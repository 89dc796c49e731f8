//! Raw memory, the rights over it, and pools of it.

mod access;
mod blocks;
mod gate;
mod pool;
#[doc(hidden)]
pub mod protection;
mod span;

pub use access::Access;
#[doc(hidden)]
pub use blocks::{Block, BlockPool, RegionSource};
pub use blocks::{BlockOptions, ClassState};
pub use gate::{Gate, Pass};
#[doc(hidden)]
pub use pool::{Pool, PoolParams};
#[doc(hidden)]
pub use span::copy;
pub use span::{MemoryType, Span};
