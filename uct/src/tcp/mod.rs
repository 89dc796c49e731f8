//! TCP, over IPv4 and IPv6: one interface for each selected network device, and one socket for each endpoint.
//!
//! | Concern | How |
//! |---|---|
//! | Admission | An interface listens only on its device's addresses, and answers only those who know its secret |
//! | Small sends | The first of a burst is written at once; the rest share one write when the owner next polls |
//! | Receiving | A few busy sockets are read with no `epoll_wait` first; an idle round makes no system call |
//! | Long messages | Written from the caller's buffer, and read straight into the receiver's |
//! | Liveness | A silent link is reported within the peer timeout, or 2 s if that is more; a stopped peer is not |
//! | Flushing | A flush completes once the peer's kernel has all that was sent |
//! | Closing | A socket lingers until then too: on the background thread, and at exit |
//!
//! Traffic is not encrypted.

mod address;
mod buffer;
mod device;
mod domain;
mod ep;
mod epoll;
mod frame;
mod gateways;
mod handshake;
mod iface;
pub(crate) mod net;
mod options;
mod shared;
mod stream;
mod table;

pub(crate) use domain::domains;
pub(crate) use iface::TcpIface;
pub use options::{Family, Options, PortRange};
