//! Owning wrappers round libibverbs: the only place where it is called.
//!
//! Each object keeps alive what it was made from, so they are destroyed in a legal order however they are
//! dropped. A forked child destroys nothing that its parent made.

pub(crate) mod abi;
mod cq;
mod device;
mod events;
mod handle;
pub(crate) mod library;
mod mr;
mod qp;
mod tap;
mod work;

pub(crate) use cq::{Completion, Cq};
pub(crate) use device::{Device, Installed, Limits};
pub(crate) use events::{AsyncEvent, Listener};
pub(crate) use handle::Process;
pub(crate) use mr::Mr;
pub(crate) use qp::{Ah, Connection, Qp, QpSizes, Srq};
pub(crate) use work::{Receive, Sge, Work};
