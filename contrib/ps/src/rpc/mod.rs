//! Requests and responses through slots in registered memory.
//!
//! A [`Connection`] has several lanes. A lane is an endpoint, with request slots at the [`Server`] and as many
//! response slots at the client. Each side writes the other's slots with puts, and polls its own.
//!
//! A lane that breaks is rebuilt under a new epoch with new slots, and its requests are sent again. The server
//! remembers each slot's last reply, so a [`Service`] runs each request that changes anything once. It remembers
//! which ran for a while after their session, so a client that gave up on one can [ask](Connection::outcome).

mod caller;
mod connection;
mod lane;
mod pace;
mod path;
mod rows;
mod secret;
mod server;
mod stats;
pub mod wire;

pub use caller::Caller;
pub use connection::{Call, Connection, ConnectionOptions, Response};
pub use path::Path;
pub use rows::{Gather, Rows, SharedRows};
pub use secret::Secret;
pub use server::{Bound, Reply, Request, Server, ServerOptions, Service};
pub use stats::{Health, Liveness, Stats};
pub use wire::{CallId, Identity, Outcome};

fn random() -> u64 {
    u64::from_ne_bytes(ucs::sys::host::secret())
}
