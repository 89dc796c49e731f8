//! The connection over which two of our processes arrange their work: one line of JSON a message.
//!
//! It carries nothing that is measured, and nothing at all until both ends have named the same protocol.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::Serialize;
use serde::de::DeserializeOwned;
use ucs::{Error, Result, Status};

/// What each end says first, followed by [`VERSION`] and a line feed.
const GREETING: &str = "rucx-tools control ";
/// Changes whenever a message does.
const VERSION: u32 = 3;
/// The longest message, which is far above the addresses and keys of the most threads.
const LONGEST: u64 = 64 << 20;

/// Both directions of a connected socket. Each can be lent to a thread of its own.
pub struct Control {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

pub struct Incoming {
    socket: BufReader<File>,
    peer: String,
}

pub struct Outgoing {
    socket: File,
    peer: String,
}

impl Control {
    /// Greets the other end, which errors call `peer`, as in "the server at node7:13337".
    /// With `patience`, it waits no longer than that for the answer.
    pub fn open(socket: impl Into<OwnedFd>, peer: String, patience: Option<Duration>) -> Result<Self> {
        let socket = File::from(socket.into());
        let reader = socket.try_clone().map_err(|cause| lost(&peer, cause))?;
        let mut control = Self {
            incoming: Incoming { socket: BufReader::new(reader), peer: peer.clone() },
            outgoing: Outgoing { socket, peer },
        };
        // If the peer has left, the greeting that it did not send says more than this failure would.
        _ = control.outgoing.write_line(format!("{GREETING}{VERSION}").into_bytes());
        control.incoming.set_timeout(patience)?;
        control.incoming.expect_greeting()?;
        control.incoming.set_timeout(None)?;
        Ok(control)
    }

    /// Swaps outcomes with the peer, and returns its value if both sides succeeded. Our own error comes first.
    pub fn agree<T: Serialize + DeserializeOwned + Send>(&mut self, ours: Result<T>) -> Result<T> {
        let Self { incoming, outgoing } = self;
        // Both sides may write more than the socket holds, so each has to read meanwhile.
        std::thread::scope(|scope| {
            let theirs = scope.spawn(|| incoming.outcome());
            let sent = outgoing.outcome(&ours);
            let theirs = theirs.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            ours.and(theirs).and_then(|value| sent.map(|()| value))
        })
    }
}

impl Incoming {
    /// Makes reads fail after `timeout` of silence.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        set_socket_timeout(self.socket.get_ref(), Timeout::Recv, timeout)
            .map_err(|cause| lost(&self.peer, cause.into()))
    }

    fn expect_greeting(&mut self) -> Result<()> {
        let mut line = Vec::new();
        _ = self.socket.by_ref().take(GREETING.len() as u64 + 8).read_until(b'\n', &mut line);
        let line = String::from_utf8_lossy(&line);
        let problem = match line.strip_prefix(GREETING).and_then(|rest| rest.trim().parse::<u32>().ok()) {
            Some(VERSION) => return Ok(()),
            Some(theirs) => format!("speaks version {theirs} of the protocol, and we speak {VERSION}"),
            None => "does not answer as rucx's tools do (UCX's own cannot be mixed with them)".to_owned(),
        };
        let message = format!("{} {problem}; run the same release of rucx on both sides", self.peer);
        Err(Error::new(Status::Rejected, message))
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        match self.socket.by_ref().take(LONGEST).read_until(b'\n', &mut line) {
            Ok(0) => Err(lost(&self.peer, io::ErrorKind::UnexpectedEof.into())),
            Ok(_) => serde_json::from_slice(&line).map_err(|cause| garbled(&self.peer, &cause)),
            Err(cause) => Err(lost(&self.peer, cause)),
        }
    }

    /// What the peer gave to [`Outgoing::outcome`].
    pub fn outcome<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.receive::<Result<T, String>>()?.map_err(|message| {
            let message: Vec<_> = message.lines().map(ucs::log::escape).collect();
            Error::new(Status::Rejected, format!("{} failed: {}", self.peer, message.join("\n")))
        })
    }
}

impl Outgoing {
    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.write_line(serde_json::to_vec(message).expect("our types have only strings as keys"))
    }

    /// Sends a value, or the error message that says why there is none.
    pub fn outcome(&mut self, outcome: &Result<impl Serialize>) -> Result<()> {
        self.send(&outcome.as_ref().map_err(Error::to_string))
    }

    fn write_line(&mut self, mut line: Vec<u8>) -> Result<()> {
        line.push(b'\n');
        self.socket.write_all(&line).map_err(|cause| lost(&self.peer, cause))
    }
}

fn lost(peer: &str, cause: io::Error) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
    match cause.kind() {
        BrokenPipe | ConnectionReset | UnexpectedEof => {
            Error::new(Status::ConnectionReset, format!("{peer} has gone away"))
        }
        WouldBlock => Error::new(Status::TimedOut, format!("{peer} does not answer")),
        _ => Error::os(format_args!("lost the connection to {peer}"), cause),
    }
}

fn garbled(peer: &str, cause: &serde_json::Error) -> Error {
    let cause = ucs::log::escape(cause.to_string());
    Error::new(Status::Rejected, format!("{peer} sent a message that makes no sense: {cause}"))
}
