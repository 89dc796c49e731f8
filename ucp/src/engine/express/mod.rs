//! The paths through shared memory that are kept apart so that they stay a few dozen instructions.
//!
//! Each function here either does its whole job, or leaves everything as it was for the general path.

mod receive;
mod send;

pub use receive::Polled;
