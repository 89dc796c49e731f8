//! The services under rucx's transports and protocols. Nothing here knows about networks.
//!
//! Most programs need only `ucp`, which re-exports the types that its calls take.
//!
//! # What is stable
//!
//! What these pages show follows semantic versioning:
//!
//! | Part | For |
//! |---|---|
//! | [`Error`], [`Status`] | Why something failed |
//! | [`config`] | Reading, setting and listing options |
//! | [`log`] | Showing rucx's events in a program that has no subscriber |
//! | [`mem`] | Spans of memory, the rights over them, and the block pool's options |
//! | [`rcache`] | The registration cache's options and counters |
//!
//! The wording of messages is not stable. Nor are the items marked `#[doc(hidden)]`, which are public only so that
//! rucx's other crates can use them. Those crates therefore ask for exactly their own version of this one.

pub mod config;
mod error;
pub mod log;
pub mod mem;
pub mod rcache;
#[doc(hidden)]
pub mod slots;
mod status;
#[doc(hidden)]
pub mod sys;
#[doc(hidden)]
pub mod text;
#[doc(hidden)]
pub mod time;
mod unwind;

pub use error::{Error, Result};
pub use status::Status;
#[doc(hidden)]
pub use unwind::contain;
