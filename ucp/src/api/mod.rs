//! The safe API, built on [`raw::Engine`](crate::raw::Engine) alone.
//!
//! Every handle shares its worker's [`hub`]. Nothing is safe only because a destructor runs: an operation owns its
//! buffer, or else the call that borrowed it does not return before the transfer has stopped.

mod active;
mod buffer;
mod call;
mod driver;
mod endpoint;
mod entry;
mod hub;
mod listener;
#[cfg(doctest)]
mod misuse;
mod mode;
mod outcome;
mod pool;
mod post;
mod queue;
mod report;
mod request;
mod scope;
mod stream;
mod tag;
mod worker;

pub use active::{ActiveMessage, AmId, Envelope, Inbox};
pub use buffer::{Owned, Packed, ReceiveBuffer, RegionSlice, SendBuffer, Vectored};
pub use driver::{Driver, Step};
pub use endpoint::Endpoint;
pub use entry::{Counts, Entry};
pub use listener::{ConnectOptions, ConnectionRequest, Listener};
pub use mode::{Fits, Mode, Multi, Serialized, Single};
pub use outcome::{Failed, Outcome, Received};
pub use pool::{Block, BlockPool};
pub use queue::CompletionQueue;
pub use report::Operation;
pub use request::Request;
pub use scope::{Lent, Reference, Scope};
pub use stream::Stream;
pub use tag::{Message, MessageInfo, Tag, TagPattern};
pub use worker::{Address, Worker};
