//! The descriptor that an interface sleeps on, and the socket by which it wakes its peers.
//!
//! A wake-up is an empty datagram to an abstract name, which leaves nothing behind in any file system. It says only
//! that there may be work, so one from a stranger does no harm. Where none can be sent, as from another network
//! namespace, the sleeper's keeper raises its signal instead.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use ucs::sys::fork::CloseOnFork;
use ucs::sys::poller::{Interest, Poller, Signal};
use ucs::{Error, Result};

const SOCKET: u64 = 0;
const SIGNAL: u64 = 1;

pub(super) struct Wakeup {
    poller: Poller,
    socket: CloseOnFork,
    pub(super) signal: Arc<Signal>,
    /// How often it has woken a peer.
    pub(super) sent: AtomicU64,
}

impl Wakeup {
    pub(super) fn new(name: &str) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            CloseOnFork::open(|| net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None))
                .and_then(|socket| {
                    net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?).map(|()| socket)
                })
                .map_err(|cause| Error::os("cannot open a Unix socket", cause))?;
        let (poller, signal) = (Poller::new()?, Arc::new(Signal::new()?));
        poller.add(&socket, SOCKET, Interest::READ)?;
        poller.add(&*signal, SIGNAL, Interest::READ)?;
        Ok(Self { poller, socket, signal, sent: 0.into() })
    }

    /// Wakes the interface whose socket has this name, if it has one here, and says whether that could be done.
    pub(super) fn send(&self, name: Option<&str>) -> bool {
        self.sent.fetch_add(1, Relaxed);
        let to = name.and_then(|name| SocketAddrUnix::new_abstract_name(name.as_bytes()).ok());
        to.is_some_and(|to| net::sendto(&self.socket, &[], SendFlags::NOSIGNAL, &to).is_ok())
    }

    /// Takes one wake-up of each kind. Any that are left make the next sleep end at once.
    pub(super) fn clear(&self) -> Result<()> {
        let take = |key, _| match key {
            SOCKET => _ = net::recv(&self.socket, &mut [0], RecvFlags::empty()),
            _ => _ = self.signal.clear(),
        };
        self.poller.wait(Some(Duration::ZERO), take).map(drop)
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
