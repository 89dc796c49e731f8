//! What an interface's connections share: the poller, the peer processes, and the events still to be polled.
//!
//! Each peer process is watched by one descriptor, however many connections lead to it. The socket alone
//! would not do, since a child that was forked without the fork handlers keeps it open when the peer dies.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::Shutdown;
use ucs::slots::SlotId;
use ucs::sys::host;
use ucs::sys::pidfd::Pidfd;
use ucs::sys::poller::{Interest, Poller};
use ucs::{Error, Result, Status};

use super::Settings;
use super::socket::Socket;
use super::tactics::LONG_RINGS;
use crate::EpId;
use crate::common::EventQueue;

/// No process can die, be reaped, and leave its id to one that has been started since, in less time than this.
const PID_REUSE_TIME: Duration = Duration::from_micros(50);

/// With this many connections to one process, a new one waits to be accepted. The second number holds when descriptors
/// are running short.
const MANY_CONNECTIONS: (usize, usize) = (256, 16);

/// What a descriptor in the poller belongs to.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Listener,
    Process(u32),
    Link(EpId),
}

impl Source {
    /// No process has id 0, and an endpoint's generation is never 0.
    pub(super) fn key(self) -> u64 {
        match self {
            Self::Listener => 0,
            Self::Process(pid) => pid.into(),
            Self::Link(ep) => ep.0.to_bits(),
        }
    }

    pub(super) fn from_key(key: u64) -> Self {
        match u32::try_from(key) {
            Ok(0) => Self::Listener,
            Ok(pid) => Self::Process(pid),
            Err(_) => Self::Link(EpId(SlotId::from_bits(key))),
        }
    }
}

/// How often a connection has had to tell its peer to poll.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Doorbells {
    /// By a packet.
    pub(super) socket: u64,
    /// By a bit in the peer's doorbell page.
    pub(super) page: u64,
}

impl Doorbells {
    pub(super) fn plus(self, other: Self) -> Self {
        Self { socket: self.socket + other.socket, page: self.page + other.page }
    }
}

/// Totals since the interface was opened.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counters {
    /// Of the connections that have ended.
    pub(super) doorbells: Doorbells,
    /// Of this side's own puts and gets.
    pub(super) copied_bytes: u64,
    /// Of peers' puts and gets.
    pub(super) helped_bytes: u64,
    /// Connections that were dropped without a valid hello.
    pub(super) strays: u64,
    /// To peers on the same core.
    pub(super) yields: u64,
}

enum Life {
    Watched(Pidfd),
    /// It is this process, or the kernel has no such descriptors. Only the socket tells of its end.
    Unwatched,
    Over,
}

struct Process {
    pid: u32,
    life: Life,
    /// When the kernel was last asked, if it was alive then.
    seen_alive: Mutex<Option<Instant>>,
}

impl Process {
    fn has_exited(&self) -> bool {
        match &self.life {
            Life::Watched(pidfd) => pidfd.has_exited(),
            Life::Unwatched => false,
            Life::Over => true,
        }
    }
}

/// A reference to a peer process. Give it back to [`Shared::release`].
pub(super) struct ProcessRef(Arc<Process>);

/// A connection's socket and the process behind it. Give it back to [`Shared::disconnect`].
pub(super) struct Peer {
    pub(super) socket: Socket,
    pub(super) process: ProcessRef,
}

impl Peer {
    pub(super) fn pid(&self) -> u32 {
        self.process.0.pid
    }

    /// Whether this new connection is one of too many to its process.
    pub(super) fn is_one_of_many(&self) -> bool {
        // `Shared::processes` has one of the references.
        let others = Arc::strong_count(&self.process.0).saturating_sub(2);
        others >= MANY_CONNECTIONS.0
            || (others >= MANY_CONNECTIONS.1 && host::is_short_of_descriptors(&self.socket))
    }

    /// Whether the process had gone before it could be watched, so that the poller will not report it.
    pub(super) fn was_gone(&self) -> bool {
        matches!(self.process.0.life, Life::Over)
    }

    /// Whether the process's id is still its own. The kernel is asked unless it has only just said so.
    pub(super) fn owns_its_pid(&self) -> bool {
        let (mut seen_alive, now) = (self.process.0.seen_alive.lock(), Instant::now());
        if seen_alive.is_none_or(|then| now - then >= PID_REUSE_TIME) {
            *seen_alive = (!self.has_disconnected()).then_some(now);
        }
        seen_alive.is_some()
    }

    /// Asks the kernel whether the peer has closed or died. If not, its id has been its own all along.
    pub(super) fn has_disconnected(&self) -> bool {
        let disconnected = || PollFd::new(&self.socket, PollFlags::RDHUP);
        let any = |fds: &mut [PollFd<'_>]| {
            rustix::io::retry_on_intr(|| poll(fds, Some(&Timespec::default()))).is_ok_and(|ready| ready > 0)
        };
        match &self.process.0.life {
            Life::Watched(pidfd) => any(&mut [disconnected(), PollFd::new(pidfd, PollFlags::IN)]),
            Life::Unwatched => any(&mut [disconnected()]),
            Life::Over => true,
        }
    }
}

pub(super) struct Shared {
    pub(super) settings: Settings,
    pub(super) poller: Poller,
    pub(super) notices: EventQueue,
    pub(super) counters: Counters,
    /// How many more rings may have long laps.
    pub(super) grants: u8,
    /// Whether it copies chunks of its peers' jobs.
    pub(super) helps: bool,
    /// The latest process with each id.
    processes: HashMap<u32, Arc<Process>>,
}

impl Shared {
    pub(super) fn new(settings: Settings) -> Result<Self> {
        let (notices, counters, processes) = Default::default();
        Ok(Self {
            settings,
            poller: Poller::new()?,
            notices,
            counters,
            grants: LONG_RINGS,
            helps: true,
            processes,
        })
    }

    /// Watches process `pid`, which is at the other end of `socket`.
    pub(super) fn hold(&mut self, socket: &Socket, pid: u32) -> Result<ProcessRef> {
        if let Some(process) = self.processes.get(&pid).filter(|process| !process.has_exited()) {
            return Ok(ProcessRef(process.clone()));
        }
        self.processes
            .try_reserve(1)
            .map_err(|_| Error::new(Status::NoMemory, "no memory for another peer"))?;
        let life = match (pid != std::process::id()).then(|| Pidfd::of_peer(socket, pid)) {
            Some(Ok(pidfd)) => {
                self.poller.add(&pidfd, Source::Process(pid).key(), Interest::READ | Interest::ONCE)?;
                Life::Watched(pidfd)
            }
            Some(Err(error)) => match error.status() {
                Status::ConnectionReset => Life::Over,
                Status::Unsupported => Life::Unwatched,
                _ => return Err(error),
            },
            None => Life::Unwatched,
        };
        let process = Arc::new(Process { pid, life, seen_alive: Mutex::default() });
        self.processes.insert(pid, process.clone());
        Ok(ProcessRef(process))
    }

    /// Whether any connection leads to a process with this id.
    pub(super) fn holds(&self, pid: u32) -> bool {
        self.processes.contains_key(&pid)
    }

    pub(super) fn release(&mut self, ProcessRef(process): ProcessRef) {
        let listed = self.processes.get(&process.pid).is_some_and(|latest| Arc::ptr_eq(latest, &process));
        if listed && Arc::strong_count(&process) == 2 {
            self.processes.remove(&process.pid);
        }
        if let Some(Process { life: Life::Watched(pidfd), .. }) = Arc::into_inner(process) {
            self.poller.remove(pidfd);
        }
    }

    pub(super) fn disconnect(&mut self, peer: Peer) {
        self.poller.remove(&peer.socket);
        peer.socket.shut(Shutdown::Both);
        self.release(peer.process);
    }
}
