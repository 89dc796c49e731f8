//! `ud_verbs`: reliable, ordered connections to any number of peers over one datagram queue pair.
//!
//! [`protocol`] decides everything, and has neither I/O nor a clock. The other modules give it a device
//! and the time, on the owner's thread while that polls, and otherwise on the background thread.

mod card;
mod device;
mod driver;
mod iface;
mod loss;
mod options;
mod protocol;
mod wire;

pub(crate) use iface::UdIface;
pub use options::Options;
