//! The services under rucx's transports and protocols. Nothing here knows about networks.

pub mod config;
mod error;
pub mod log;
pub mod mem;
pub mod rcache;
pub mod slots;
mod status;
pub mod sys;

pub use error::{Error, Result};
pub use status::Status;
