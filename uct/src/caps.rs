//! What an interface can do, and what it costs.

use std::fmt;

/// A way to move bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[repr(u8)]
pub enum Transport {
    /// From a worker to itself.
    Loopback = 0,
    /// Shared memory, between processes of one host.
    Shm = 1,
    /// TCP over IPv4 or IPv6.
    Tcp = 2,
    /// InfiniBand or RoCE reliable connections.
    Rc = 3,
    /// InfiniBand or RoCE datagrams, made reliable in software.
    Ud = 4,
    /// The simulated network of tests.
    Sim = 5,
}

impl Transport {
    /// The transports that carry real traffic.
    pub const REAL: &[Self] = &[Self::Loopback, Self::Shm, Self::Tcp, Self::Rc, Self::Ud];

    /// The name in `UCX_TLS` and in messages. Open MPI looks for UCX's names, so they are kept.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Loopback => "self",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Rc => "rc_verbs",
            Self::Ud => "ud_verbs",
            Self::Sim => "sim",
        }
    }

    /// Whether it reaches only this host.
    pub const fn is_local(self) -> bool {
        matches!(self, Self::Loopback | Self::Shm)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

bitflags::bitflags! {
    /// The optional parts of [`Ep`](crate::Ep).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u8 {
        /// [`put`](crate::Ep::put) and [`get`](crate::Ep::get).
        const RMA = 1;
        /// The device checks a key's bounds and rights on each put and get, so keys can be given to users.
        const CHECKED_RMA = 1 << 1;
        /// [`atomic`](crate::Ep::atomic).
        const ATOMIC = 1 << 2;
        /// A long message arrives as a head, and [`receive_rest`](crate::Ep::receive_rest) places its body.
        /// Such a transport honours [`Local::gate`](crate::Local::gate) and [`Local::more`](crate::Local::more).
        const PLACEMENT = 1 << 3;
        /// Messages pass through memory that both processes map, so the receiver copies one out while the sender
        /// copies the next in. The two can map each other's regions as well.
        const SHARED_MEMORY = 1 << 4;
        /// The kernel copies each put and get, so memory that is unmapped meanwhile fails the post and nothing else.
        const KERNEL_RMA = 1 << 5;
        /// One queue pair serves every peer, so a connection takes nothing from the device.
        const DATAGRAMS = 1 << 6;
    }
}

/// Estimates that protocols are chosen by. Times are in nanoseconds, and rates in bytes a nanosecond.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Costs {
    /// One way, for a small message.
    pub latency: f64,
    /// The sender's time for each message.
    pub overhead: f64,
    /// Of a stream of copied sends.
    pub copy_bandwidth: f64,
    /// What one zero-copy send, put or get costs before its first byte moves.
    pub zcopy_overhead: f64,
    /// Of zero-copy sends, puts and gets.
    pub zcopy_bandwidth: f64,
}

/// An interface's abilities and limits. They never change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Caps {
    /// The transport.
    pub transport: Transport,
    /// The device, as `UCX_NET_DEVICES` names it, or `memory`.
    pub device: String,
    /// The optional operations that it has.
    pub features: Features,
    /// The longest message that [`reserve`](crate::Ep::reserve) takes: at least [`Self::MIN_SEND`].
    /// It holds whatever the peer's settings are, and a message up to this long arrives whole.
    pub max_send: usize,
    /// The longest header and payload together for [`send_zcopy`](crate::Ep::send_zcopy), or 0 without it.
    /// It is above `max_send` only with [`Features::PLACEMENT`].
    pub max_zcopy: usize,
    /// The longest put or get.
    pub max_rma: usize,
    /// The longest put or get whose local memory needs no key.
    pub max_unregistered: usize,
    /// What it costs.
    pub costs: Costs,
}

impl Caps {
    /// Every transport takes a message this long.
    pub const MIN_SEND: usize = 1024;
    /// The longest header of a zero-copy send.
    pub const MAX_HEADER: usize = 64;
}
