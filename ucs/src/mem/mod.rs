//! Raw memory, the rights over it, and pools of it.

mod access;
mod blocks;
#[doc(hidden)]
pub mod cache;
mod copy;
mod gate;
mod pool;
#[doc(hidden)]
pub mod protection;
mod reuse;
mod span;
mod span_list;

pub use access::Access;
#[doc(hidden)]
pub use blocks::{Block, BlockPool, RegionSource};
pub use blocks::{BlockOptions, ClassState};
#[doc(hidden)]
pub use copy::{Copier, SMALL, TINY, copier_for, copy, copy_overlapping, refill};
pub use gate::{Gate, Pass};
#[doc(hidden)]
pub use pool::{Pool, PoolParams};
#[doc(hidden)]
pub use reuse::Reuse;
pub use span::{MemoryType, Span};
#[doc(hidden)]
pub use span_list::SpanList;

/// Whether `len` more bytes could be allocated just now.
#[doc(hidden)]
pub fn can_allocate(len: usize) -> bool {
    let mut probe = Vec::<u8>::new();
    let found = probe.try_reserve_exact(len).is_ok();
    std::hint::black_box(&mut probe);
    found
}
