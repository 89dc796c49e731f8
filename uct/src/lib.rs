//! The transports of rucx, behind three layers.
//!
//! | Layer | Job |
//! |---|---|
//! | [`Md`] | A memory domain: registers memory and opens interfaces. Shared between threads. |
//! | [`Iface`] | One transport on one device, owned by one worker: connects and polls. |
//! | [`Ep`] | One reliable, ordered, two-way connection of an interface: moves bytes. |
//!
//! A transport never calls upward. What happened comes back as [`Event`]s from [`Iface::poll`].

mod absent;
mod any;
mod caps;
pub mod cm;
mod common;
pub mod cuda;
pub mod device;
mod ep;
mod event;
#[cfg(feature = "ib")]
pub mod ib;
mod iface;
mod key;
pub mod loopback;
mod lull;
mod md;
mod permit;
pub mod seal;
pub mod setup;
pub mod shm;
#[cfg(feature = "sim")]
pub mod sim;
mod slot;
pub mod tcp;

pub use any::{AnyEp, AnyIface, AnySlot};
pub use caps::{Caps, Costs, Features, Transport};
pub use ep::{Atomic, Direction, Ep, Local, Post, Remote, Run, Token};
pub use event::{Event, Messages, Peek, Single};
pub use iface::{Arm, Distance, EpId, Iface, IfaceParams, MAX_GREETING, Rationing};
pub use key::Key;
pub use lull::Lull;
pub use md::{Md, MdAttr, MdCounters, RegisterFlags, RegisterRequest, Registration, Resource};
pub use permit::Permit;
pub use slot::Slot;
pub use ucs::mem::Access;
