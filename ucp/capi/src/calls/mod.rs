//! The functions of `ucp.h`, by topic. Their doc comments are the header's.

pub mod am;
mod config;
pub mod context;
mod datatype;
pub mod endpoint;
mod listener;
pub mod memory;
pub mod request;
pub mod rma;
pub mod stream;
pub mod tag;
pub mod worker;
