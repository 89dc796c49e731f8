//! A failure with its message: what was tried, why it failed and what to do.

use std::sync::Arc;
use std::{fmt, io};

use crate::Status;

/// The result of a call that can explain its failure.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A [`Status`] and a sentence for people. Cloning is cheap.
#[derive(Clone)]
pub struct Error {
    status: Status,
    vendor_code: u32,
    message: Option<Arc<String>>,
}

impl Error {
    /// An error that reads as `message`.
    #[cold]
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, vendor_code: 0, message: Some(Arc::new(message.into())) }
    }

    /// An error for a system call that failed while `doing` something, such as "cannot bind lo".
    #[cold]
    pub fn os(doing: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let errno = cause.raw_os_error().unwrap_or(0);
        let status = match errno {
            libc::ENOMEM => Status::NoMemory,
            libc::EMFILE | libc::ENFILE => Status::ExceedsLimit,
            libc::EADDRINUSE | libc::EBUSY => Status::Busy,
            libc::EFAULT | libc::EADDRNOTAVAIL => Status::InvalidAddress,
            libc::ECONNRESET | libc::EPIPE => Status::ConnectionReset,
            libc::ECONNREFUSED | libc::ENETUNREACH | libc::EHOSTUNREACH => Status::Unreachable,
            libc::ETIMEDOUT => Status::PeerTimeout,
            libc::ENOSYS | libc::EOPNOTSUPP => Status::Unsupported,
            _ => Status::Io,
        };
        let remedy = if errno == libc::EMFILE { "; raise `ulimit -n`" } else { "" };
        Self::new(status, format!("{doing}: {cause}{remedy}")).with_vendor_code(errno.unsigned_abs())
    }

    /// The same message under another status.
    pub fn with_status(self, status: Status) -> Self {
        Self { status, ..self }
    }

    /// Records the device's or the kernel's own number for the failure.
    pub fn with_vendor_code(self, vendor_code: u32) -> Self {
        Self { vendor_code, ..self }
    }

    /// Puts what was being tried in front of the message.
    pub fn context(self, doing: impl fmt::Display) -> Self {
        Self { message: Some(Arc::new(format!("{doing}: {self}"))), ..self }
    }

    /// The kind of failure.
    #[inline]
    pub fn status(&self) -> Status {
        self.status
    }

    /// The device's or the kernel's own number for the failure, or 0.
    pub fn vendor_code(&self) -> u32 {
        self.vendor_code
    }
}

impl From<Status> for Error {
    #[inline]
    fn from(status: Status) -> Self {
        Self { status, vendor_code: 0, message: None }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.status {
            Status::ConnectionReset => io::ErrorKind::ConnectionReset,
            Status::NotConnected => io::ErrorKind::NotConnected,
            Status::Rejected => io::ErrorKind::ConnectionRefused,
            Status::Unreachable => io::ErrorKind::HostUnreachable,
            Status::TimedOut | Status::PeerTimeout => io::ErrorKind::TimedOut,
            Status::InvalidParam => io::ErrorKind::InvalidInput,
            Status::NoMemory => io::ErrorKind::OutOfMemory,
            Status::Unsupported => io::ErrorKind::Unsupported,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.message {
            Some(message) => f.write_str(message),
            None => self.status.fmt(f),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.status)
    }
}

impl std::error::Error for Error {}
