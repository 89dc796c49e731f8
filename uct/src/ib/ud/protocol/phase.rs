//! The life of a connection, from its handshake to its close.
//!
//! ```text
//! Connecting ── hello: secret, greeting ─▶
//!            ◀─ welcome ─────────────────  Accepting
//! Open       ── probe, or anything ──────▶ Open, and the owner hears of it
//! Draining   ── what is unacknowledged ──▶
//! Closing    ── close ───────────────────▶ Over
//! Over       ◀─ closed ──────────────────
//! ```
//!
//! The owner hears of a connection only after the third step, so an old hello that turns up again makes none.
//! A close goes out only after everything before it was acknowledged, so it loses nothing.
//! A probe or a close for an end that is over, or forgotten, is answered with a reset.

use ucs::Status;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// With the body of our hello.
    Connecting(Box<[u8]>),
    /// With the peer's greeting.
    Accepting(Box<[u8]>),
    Open,
    Draining,
    Closing,
    /// Nothing more is sent or taken.
    Over,
}

/// How far a connection has come in the exit of our process, which leaves it open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exit {
    /// There is none, or it has nothing more to wait for.
    None,
    /// It waits for the acknowledgement of the packets below this.
    Delivering(u64),
    /// It tells the peer, which then need not wait out the timeout.
    Announcing,
}

/// Why a connection is over, if not by our own close.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cause {
    NoAnswer,
    Silence,
    PeerClosed,
    PeerExited,
    Reset,
    Undeliverable,
    Overlong,
}

impl Cause {
    /// Its status, what happened, and the likely cause.
    pub fn explain(self) -> (Status, &'static str, &'static str) {
        match self {
            Self::NoAnswer => (
                Status::Unreachable,
                "no answer to a request to connect",
                "the address is of a worker that is gone, or the network drops its packets",
            ),
            Self::Silence => (
                Status::PeerTimeout,
                "no answer within the timeout",
                "the peer has exited, was killed or is stopped, or the network drops its packets",
            ),
            Self::PeerClosed => {
                (Status::ConnectionReset, "connection closed", "the peer closed its endpoint or its worker")
            }
            Self::PeerExited => (Status::ConnectionReset, "no answer", "the peer has exited"),
            Self::Reset => (
                Status::ConnectionReset,
                "the peer no longer has this connection",
                "it closed its endpoint, or gave this process up after a silence, or has restarted",
            ),
            Self::Undeliverable => (
                Status::PeerTimeout,
                "the peer answers probes, but one packet has not reached it within the timeout",
                "the path carries less than the ports' MTU; lower UCX_IB_PATH_MTU",
            ),
            Self::Overlong => (Status::Io, "a message is too long", "the peer does not keep to the protocol"),
        }
    }
}
