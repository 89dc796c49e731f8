//! A sharded parameter server, and the [slot RPC layer](rpc) that it is built on.
//!
//! Each shard is an [`rpc::Server`] around a [`Store`]. A [`Client`] routes keys to the shards of a [`Deployment`],
//! and a [`Coordinator`] keeps track of which are up. Tables live in memory, and outlive their server only in a
//! [`Save`].
#![forbid(unsafe_code)]

mod client;
mod coordinator;
mod deployment;
mod error;
mod local;
mod log;
pub mod rpc;
mod save;
mod store;

pub use client::{Client, Loader, Page, Scan, Table, TableInfo};
pub use coordinator::{Coordinator, Phase, Registration, Report};
pub use deployment::{Deployment, resolve};
pub use error::{Code, Error, Result};
pub use local::LocalShard;
pub use save::Save;
pub use store::{Op, Optimizer, Store, TableSpec};
