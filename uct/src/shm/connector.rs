//! The connecting side, until its hello is in the peer's socket.
//!
//! That needs no progress from the peer, and nearly always succeeds at the first attempt. The secret goes only to
//! the process that the address names: anyone may take over the socket's name once that has closed it.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use ucs::sys::memfd::Memfd;
use ucs::sys::pidfd::Credentials;
use ucs::sys::poller::Interest;
use ucs::{Error, Result, Status};

use super::address::Address;
use super::shared::{Peer, Shared, Source};
use super::socket::Socket;
use crate::EpId;

/// The kernel does not say when a backlog has room again.
const RETRY: Duration = Duration::from_millis(2);

pub(super) struct Connector {
    to: Address,
    hello: Vec<u8>,
    memfd: Memfd,
    /// Connected, if it was the hello that had to wait.
    socket: Option<Socket>,
    pub(super) retry_at: Instant,
}

impl Connector {
    pub(super) fn new(to: Address, hello: Vec<u8>, memfd: Memfd) -> Self {
        Self { to, hello, memfd, socket: None, retry_at: Instant::now() }
    }

    /// The connection, with its socket in the poller as `ep`; or `None` if it must be tried again.
    pub(super) fn attempt(&mut self, ep: EpId, shared: &mut Shared) -> Result<Option<Peer>> {
        self.retry_at = Instant::now() + RETRY;
        let pid = self.to.pid;
        self.send_hello(ep, shared)
            .map_err(|error| error.context(format_args!("shm on memory: cannot connect to process {pid}")))
    }

    fn send_hello(&mut self, ep: EpId, shared: &mut Shared) -> Result<Option<Peer>> {
        let gone = || Error::new(Status::Unreachable, "it has exited, or has closed its worker");
        let socket = match self.socket.take().map_or_else(|| Socket::connect(&self.to.socket_name()), Ok) {
            Ok(socket) => socket,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(Errno::CONNREFUSED) => return Err(gone()),
            Err(cause) => return Err(Error::os("its socket", cause)),
        };
        let listener = Credentials::of_peer(&socket)?;
        if (listener.pid, listener.uid) != (self.to.pid.get(), self.to.uid.get()) {
            return Err(gone());
        }
        let peer = Peer { process: shared.hold(&socket, listener.pid)?, socket };
        if let Err(error) = shared.poller.add(&peer.socket, Source::Link(ep).key(), Interest::READ) {
            shared.disconnect(peer);
            return Err(error);
        }
        match peer.socket.send_with(&self.hello, self.memfd.as_fd()) {
            Ok(()) => Ok(Some(peer)),
            // The user has as many descriptors in flight as `ulimit -n` allows, until a peer accepts some.
            Err(Errno::TOOMANYREFS | Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM | Errno::INTR) => {
                shared.poller.remove(&peer.socket);
                shared.release(peer.process);
                self.socket = Some(peer.socket);
                Ok(None)
            }
            Err(cause) => {
                shared.disconnect(peer);
                match cause {
                    // The peer stopped waiting for the hello, or has gone. The next attempt tells which.
                    Errno::PIPE | Errno::CONNRESET => Ok(None),
                    _ => Err(Error::os("cannot pass it shared memory", cause)),
                }
            }
        }
    }
}
