//! Reliable, ordered connections over datagrams, as a state machine with no I/O and no clock.
//!
//! | Step | Where |
//! |---|---|
//! | Handshake and close | [`phase`] |
//! | Telling this connection from earlier ones | [`epoch`] |
//! | Small messages that share a packet | [`segment`] |
//! | Fragmentation, the sliding window, finding losses | [`window`], [`sequence`] |
//! | Order, reassembly, credit and acknowledgement | [`reorder`], [`sack`] |
//! | How fast to send | [`congestion`] |
//! | When to ask again, and when to give up | [`liveness`], [`rtt`] |
//!
//! [`connection`] puts these together for one peer, and [`Engine`] for all of an interface's.
//! An acknowledgement waits for data to ride on, unless the sender asks for it or something is amiss.
//! Without memory, an arriving packet counts as lost and a post answers `Full`.

mod congestion;
mod connection;
mod engine;
mod epoch;
mod lazy;
mod liveness;
mod notices;
mod phase;
mod reorder;
mod rtt;
mod sack;
mod segment;
mod sequence;
#[cfg(test)]
mod tests;
mod window;

pub(super) use engine::{Engine, Room};
pub(super) use liveness::Timing;
use notices::Notices;
pub(super) use notices::{Notice, Payload, Received};
pub(super) use sack::Sack;

use super::device::Device;
use super::wire::Origin;

/// Nanoseconds from some start. It never goes back.
pub(super) type Time = u64;

/// Totals of packets.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub retransmits: u64,
    /// Acknowledgements that had no data to ride on.
    pub acks: u64,
    pub probes: u64,
    /// Data or hellos that had arrived before.
    pub duplicates: u64,
    /// Those for a connection that is over, and acknowledgements that a later one had overtaken.
    pub stale: u64,
    /// Those that make no sense, lack the secret, or come from another sender than they claim.
    pub invalid: u64,
}

/// What all of an interface's connections work with.
struct Context<D: Device> {
    device: D,
    notices: Notices<D::Datagram>,
    counts: Counts,
    timing: Timing,
    /// Our own queue pair.
    origin: Origin,
    now: Time,
    /// Whether the owner is about to read, so that a message may stay in its receive buffer.
    may_hold: bool,
}
