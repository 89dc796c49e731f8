//! Raw memory, the rights over it, and pools of it.

mod access;
mod gate;
mod span;

pub use access::Access;
pub use gate::{Gate, Pass};
pub use span::{MemoryType, Span, copy};
