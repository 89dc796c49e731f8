//! The safe API, built on [`raw::Engine`](crate::raw::Engine) alone.
//!
//! Every handle points to its worker's [`shared`] state. Nothing is safe only because a destructor runs: an operation owns its
//! buffer, or else the call that borrowed it does not return before the transfer has stopped.

mod active;
mod batch;
mod buffer;
mod call;
mod driver;
mod endpoint;
mod entry;
mod listener;
#[cfg(doctest)]
mod misuse;
mod mode;
mod outcome;
mod queue;
mod report;
mod scope;
mod shared;
mod stream;
mod tag;
mod worker;

pub use active::{ActiveMessage, AmId, Envelope, Inbox};
pub use buffer::{
    Block, BlockPool, Grantable, Lease, Lent, Owned, Packed, ReceiveBuffer, Reference, RegionSlice, Request,
    SendBuffer, Vectored,
};
pub use driver::{Driver, Step};
pub use endpoint::Endpoint;
pub use entry::{Counts, Entry};
pub use listener::{ConnectOptions, ConnectionRequest, Listener};
pub use mode::{Fits, Mode, Multi, Serialized, Single};
pub use outcome::{Failed, Outcome, Received};
pub use queue::CompletionQueue;
pub use report::Operation;
pub use scope::Scope;
pub use stream::Stream;
pub use tag::{Message, MessageInfo, Tag, TagPattern};
pub use ucs::config::{Auto, Size};
pub use ucs::log::Level;
pub use ucs::mem::Span;
pub use uct::{Md, MdCounters};
pub use worker::{Address, Worker};

/// The types of the transports' settings, in [`Config::transports`](crate::Config::transports).
pub mod options {
    pub use ucs::config::Ternary;
    #[cfg(feature = "ib")]
    pub use ucs::rcache::Options as RcacheOptions;
    #[cfg(feature = "ib")]
    pub use uct::ib::{
        Handshake, OnDemand, Options as IbOptions, PathMtu, RcOptions, RoceVersion, UdOptions,
    };
    pub use uct::setup::{NetDevices, Options as TransportOptions, Tls};
    pub use uct::shm::{Options as ShmOptions, RingSize};
    pub use uct::tcp::{Family, Options as TcpOptions, PortRange};
}
