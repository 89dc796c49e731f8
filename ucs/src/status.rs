//! Why an operation failed, in one byte.

/// The kind of a failure. Hot paths return this; [`Error`](crate::Error) adds the message.
///
/// Each value is the number that UCX gives the same failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[doc(alias = "ucs_status_t")]
#[non_exhaustive]
#[repr(i8)]
pub enum Status {
    /// A queue, pool or table is full.
    #[error("out of resources")]
    NoResource = -2,
    /// A system call or a device failed.
    #[error("input/output error")]
    Io = -3,
    /// Memory could not be allocated or locked.
    #[error("out of memory")]
    NoMemory = -4,
    /// An argument or a setting is not valid.
    #[error("invalid parameter")]
    InvalidParam = -5,
    /// No transport leads to the peer.
    #[error("peer is unreachable")]
    Unreachable = -6,
    /// An address or key is damaged, or memory is unmapped or lacks the right.
    #[error("invalid address")]
    InvalidAddress = -7,
    /// The message is longer than the receive buffer.
    #[error("message truncated")]
    Truncated = -9,
    /// No device matches the configuration.
    #[error("no such device")]
    NoDevice = -14,
    /// The resource is in use.
    #[error("resource is busy")]
    Busy = -15,
    /// The operation was cancelled, or its endpoint was closed.
    #[error("operation cancelled")]
    Canceled = -16,
    /// The element is there already.
    #[error("already exists")]
    AlreadyExists = -18,
    /// The access lies outside the region.
    #[error("out of range")]
    OutOfRange = -19,
    /// The time allowed ran out.
    #[error("timed out")]
    TimedOut = -20,
    /// A configured or stated limit was reached.
    #[error("limit exceeded")]
    ExceedsLimit = -21,
    /// The transport, device or peer cannot do this.
    #[error("unsupported operation")]
    Unsupported = -22,
    /// The peer refused the connection or the request.
    #[error("rejected by the peer")]
    Rejected = -23,
    /// The endpoint is closed.
    #[error("endpoint is not connected")]
    NotConnected = -24,
    /// The peer closed the connection or died.
    #[error("connection reset by the peer")]
    ConnectionReset = -25,
    /// The name or element is not known.
    #[error("no such element")]
    NoElement = -12,
    /// The peer stopped answering.
    #[error("peer timed out")]
    PeerTimeout = -80,
}

impl Status {
    const ALL: [Self; 20] = [
        Self::NoResource,
        Self::Io,
        Self::NoMemory,
        Self::InvalidParam,
        Self::Unreachable,
        Self::InvalidAddress,
        Self::Truncated,
        Self::NoDevice,
        Self::Busy,
        Self::Canceled,
        Self::AlreadyExists,
        Self::OutOfRange,
        Self::TimedOut,
        Self::ExceedsLimit,
        Self::Unsupported,
        Self::Rejected,
        Self::NotConnected,
        Self::ConnectionReset,
        Self::NoElement,
        Self::PeerTimeout,
    ];

    /// The number that stands for this status in C and on the wire. It is always negative.
    #[inline]
    pub const fn code(self) -> i8 {
        self as i8
    }

    /// The status with this number, if there is one.
    pub fn from_code(code: i8) -> Option<Self> {
        Self::ALL.into_iter().find(|status| status.code() == code)
    }
}
