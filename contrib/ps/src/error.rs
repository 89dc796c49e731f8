//! Why a call failed: a code that crosses the wire, and a sentence for people.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A kind of failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Code {
    /// An argument or a setting that cannot be used.
    Invalid,
    /// A descriptor or payload that breaks the protocol.
    Malformed,
    /// The handler panicked.
    Panicked,
    /// A key belongs to another shard.
    WrongShard,
    /// There is no such table.
    NoTable,
    /// The table exists with another dimension or optimizer, or someone else is resetting, restoring or dropping it.
    Conflict,
    /// The server is at a memory limit. The request changed nothing.
    MemoryLimit,
    /// The peer belongs to another deployment.
    Deployment,
    /// The server has been restarted.
    Epoch,
    /// A shard that is alive, in a later epoch, has taken this one's place.
    Replaced,
    /// The peer has another shard map.
    ShardMap,
    /// The server took the client for dead, and has forgotten it.
    Expired,
    /// The server cannot be reached. A request under way may or may not have been applied.
    Unreachable,
    /// The server did not answer in time. A request under way may or may not have been applied.
    TimedOut,
    /// A table, or what was staged, is on only some of the shards.
    Incomplete,
    /// The two sides do not have the same [`Secret`](crate::rpc::Secret).
    Denied,
    /// Another server that is alive has this one's address or place.
    Duplicate,
    /// The communication library or the operating system failed.
    System,
    /// A file is not a [`Save`](crate::Save), or is not as it was written.
    Damaged,
}

/// A failure, here or at a server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    code: Code,
    message: String,
}

impl Error {
    /// A failure of kind `code`.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// Its kind.
    pub fn code(&self) -> Code {
        self.code
    }

    /// Puts what was being done in front of the message.
    #[must_use]
    pub fn context(self, doing: impl fmt::Display) -> Self {
        Self::new(self.code, format!("{doing}: {}", self.message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<ucp::Error> for Error {
    fn from(error: ucp::Error) -> Self {
        Self::new(Code::System, error.to_string())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(Code::System, error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(Code::Malformed, format!("malformed message: {error}"))
    }
}

/// Returns an error with this code and message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $code:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::new($crate::Code::$code, format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
