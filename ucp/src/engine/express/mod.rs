//! The short paths of every transport, which are kept apart so that they stay a few dozen instructions.
//!
//! Each function here either does its whole job, or leaves everything as it was for the general path.
//!
//! The ways into these paths, here and in the safe API, are inlined by force only without debug assertions. A copy at
//! each call makes a program that has many of them several times slower to compile.

mod receive;
mod rma;
mod send;

pub use receive::Polled;
pub(super) use receive::receive_short;
pub(crate) use send::{Completes, Short};
