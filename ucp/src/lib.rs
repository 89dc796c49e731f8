//! Tagged messages, active messages, streams and remote memory access, over shared memory, TCP and InfiniBand.
//!
//! ```
//! use ucp::{Config, Context, Tag, Worker};
//!
//! let context = Context::builder().config(Config::from_env()?.with("TLS", "self")?).build()?;
//! let worker = Worker::new(&context)?;
//! let endpoint = worker.connect(worker.address()?)?;
//!
//! let receive = worker.receive(Tag(7), vec![0; 64]);
//! endpoint.send_blocking(Tag(7), "hello")?;
//! assert_eq!(receive.wait()?.bytes(), b"hello");
//! # Ok::<(), ucp::Error>(())
//! ```
//!
//! A [`Context`] finds the transports and maps memory. A [`Worker`] opens them, receives, and makes progress.
//! An [`Endpoint`] leads to one peer. An operation starts within its call, in one of these forms:
//!
//! | Form | Buffer |
//! |---|---|
//! | A [`Request`], to await, wait for, detach, or give to a [`CompletionQueue`] | Owned, and handed back with the result |
//! | A request within [`Worker::scope`] | Borrowed until the scope ends |
//! | A `_blocking` call | Borrowed until it returns |
//! | [`Endpoint::try_send`] | Copied |
//!
//! None needs `unsafe`, and dropping or forgetting a request is always memory-safe. [`raw`] is the engine below
//! them. Searching these pages for a name from UCX's `ucp.h` finds its counterpart.
//!
//! | Feature | Adds |
//! |---|---|
//! | `ib` (default) | InfiniBand and RoCE |
//! | `tokio` | A [`Driver`] for tokio, and tokio's reading and writing traits for [`Stream`] |
//! | `sim` | Workers on a simulated network, for tests |

mod api;
mod config;
mod core;
mod dt;
mod matching;
mod mem;
mod proto;
pub mod raw;
mod wire;
mod wireup;
mod worker;

pub use api::*;
pub use config::{Config, RendezvousScheme, RendezvousThreshold};
pub use dt::{AtomicOp, Batch, GatherList, Pack, Segment, Unpack, Word};
pub use mem::{Context, ContextBuilder, Features, MapOptions, Region, RemoteKey};
pub use proto::select::ProtocolRange;
pub use ucs::mem::{Access, BlockOptions, ClassState, MemoryType};
pub use ucs::sys::numa::bind_thread_memory;
pub use ucs::{Error, Result, Status};
pub use uct::{Resource, Transport};
pub use worker::{EndpointInfo, Load, Waker};

pub use crate::core::{EndpointCounters, EndpointId, HealingCounters, Protocol, Traffic};

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
mod guide {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/batches.md")]
mod batches {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/cuda.md")]
mod cuda {}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}
