//! Owning wrappers round libibverbs: the only place where it is called.
//!
//! Each object keeps alive what it was made from, so they are destroyed in a legal order however they are
//! dropped. A forked child destroys nothing that its parent made.

pub(crate) mod abi;
mod cq;
mod device;
mod events;
mod fork;
mod handle;
pub(crate) mod library;
mod mr;
mod qp;
mod sizes;
mod tap;
mod work;

pub(crate) use cq::{Completion, Cq};
#[cfg(feature = "sim")]
pub(crate) use device::SOFT_ROCE_VENDOR;
pub(crate) use device::{Device, Installed, Limits};
pub(crate) use events::{AsyncEvent, Listener, Subscription};
pub(crate) use handle::Process;
pub(crate) use mr::Mr;
pub(crate) use qp::{Ah, Connection, Qp, RetryPolicy, Srq};
pub(crate) use sizes::QpSizes;
pub(crate) use work::{Receive, Sge, Work};
