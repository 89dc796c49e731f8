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

use ucs::Status;

/// How often a close is sent. The peer may be gone, having had an earlier one whose answer was lost.
pub(super) const CLOSE_TRIES: u8 = 8;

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

/// Why a connection is over, if not by our own close.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cause {
    NoAnswer,
    Silence,
    PeerClosed,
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
            Self::Overlong => (Status::Io, "a message is too long", "the peer does not keep to the protocol"),
        }
    }
}
