//! One TCP socket, and the system calls on it.
//!
//! No call blocks or raises `SIGPIPE`. A socket ends with the process that made it, or when that drops it. A forked
//! child has no copy, unless it was made without the fork handlers; then it still leaves the connection alone.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;
use std::{io, mem, process};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, sockopt};
use socket2::{Domain, SockRef, Socket, Type};
use ucs::mem::Span;
use ucs::sys::fork::CloseOnFork;
use ucs::{Error, Result, Status};

use super::{LivenessMonitor, Tail, exit, lock};

/// The most spans that one read or write takes.
pub(crate) const MAX_SPANS: usize = libc::UIO_MAXIOV as usize;

/// What a read or a write came to: a number of bytes, 0 if it would have blocked, or the end.
/// The peer's orderly close reads as `ECONNRESET`.
pub(crate) type Moved = Result<usize, Errno>;

/// Settings that a socket needs before it connects or listens. Accepted sockets inherit them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tuning {
    pub send_buffer: Option<usize>,
    pub receive_buffer: Option<usize>,
}

impl Tuning {
    fn socket(self, ip: IpAddr) -> io::Result<CloseOnFork> {
        let domain = Domain::for_address((ip, 0).into());
        let fd = CloseOnFork::open(|| Socket::new(domain, Type::STREAM.nonblocking(), None).map(Into::into))?;
        let socket = SockRef::from(&fd);
        socket.set_tcp_nodelay(true)?;
        // Loopback has no latency to cover, and the bytes of a short queue are read while they are still in cache.
        let send_buffer = self.send_buffer.or(ip.is_loopback().then_some(512 << 10));
        send_buffer.map_or(Ok(()), |size| socket.set_send_buffer_size(size))?;
        self.receive_buffer.map_or(Ok(()), |size| socket.set_recv_buffer_size(size))?;
        if ip.is_loopback() {
            // Loopback has no congestion to control, and a pacing algorithm would only slow it down.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        Ok(fd)
    }
}

pub(crate) struct Link {
    fd: CloseOnFork,
    /// The other end; for a listener, its own address.
    pub address: SocketAddr,
    maker: u32,
    given_up: AtomicBool,
    is_local: OnceLock<bool>,
    /// The peer said that it is in this process's PID namespace and cgroup.
    pub shares_container: AtomicBool,
    pub(super) monitor: OnceLock<Arc<LivenessMonitor>>,
    tail: Mutex<Tail>,
}

impl Link {
    fn new(fd: CloseOnFork, address: SocketAddr) -> Self {
        let (given_up, is_local, shares_container, monitor, tail) = Default::default();
        Self { fd, address, maker: process::id(), given_up, is_local, shares_container, monitor, tail }
    }

    pub fn tail(&self) -> MutexGuard<'_, Tail> {
        lock(&self.tail)
    }

    pub fn listen(at: SocketAddr, tuning: Tuning) -> Result<Self> {
        /// Clients speak first, so the kernel holds back a connection that has sent nothing, for up to this long.
        const DEFER_SECONDS: i32 = 3;
        let listen = || -> io::Result<Self> {
            let fd = tuning.socket(at.ip())?;
            let socket = SockRef::from(&fd);
            socket.set_reuse_address(true)?;
            socket.bind(&at.into())?;
            socket.listen(i32::MAX)?;
            set_hint(&fd, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, DEFER_SECONDS);
            let bound = socket.local_addr()?.as_socket().unwrap_or(at);
            Ok(Self::new(fd, bound))
        };
        listen().map_err(|cause| Error::os(format_args!("cannot listen on {at}"), cause))
    }

    pub fn accept(&self) -> io::Result<Self> {
        let mut address = self.address;
        let fd = CloseOnFork::open(|| {
            let (socket, peer) = SockRef::from(&self.fd).accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
            address = peer.as_socket().unwrap_or(address);
            io::Result::Ok(socket.into())
        })?;
        Ok(Self::new(fd, address))
    }

    /// A socket that is ready to [`connect`](Self::connect) to `to`.
    pub fn toward(to: SocketAddr, from: Option<SocketAddr>, tuning: Tuning) -> Result<Self> {
        let socket = tuning.socket(to.ip());
        let socket =
            socket.map_err(|cause| Error::os(format_args!("cannot open a socket to {to}"), cause))?;
        // The caller decides how long to try.
        set_hint(&socket, libc::IPPROTO_TCP, libc::TCP_SYNCNT, 127);
        if let Some(from) = from {
            // Choosing the port only at connect lets connections to different peers share one.
            set_hint(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            set_hint(&socket, libc::SOL_SOCKET, libc::SO_REUSEADDR, (from.port() != 0).into());
            let bound = SockRef::from(&socket).bind(&from.into());
            bound.map_err(|cause| Error::os(format_args!("cannot connect from {from}"), cause))?;
        }
        Ok(Self::new(socket, to))
    }

    /// Starts to connect. Writes move nothing until it has.
    pub fn connect(&self) -> Result<(), Errno> {
        match rustix::net::connect(&self.fd, &self.address) {
            Err(Errno::INPROGRESS | Errno::INTR) => Ok(()),
            result => result,
        }
    }

    /// Drops the connection, and starts to make another to the same address.
    pub fn reconnect(&self) -> Result<(), Errno> {
        rustix::net::connect_unspec(&self.fd)?;
        self.connect()
    }

    /// Whether both ends are in one network namespace.
    pub fn is_local(&self) -> bool {
        let ip = self.address.ip().to_canonical();
        let is_ours = |local: SocketAddr| local.ip().to_canonical() == ip;
        *self.is_local.get_or_init(|| ip.is_loopback() || self.local_address().is_some_and(is_ours))
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        rustix::net::getsockname(&self.fd).ok()?.try_into().ok()
    }

    /// Whether this process made the socket, rather than inheriting it.
    pub fn is_ours(&self) -> bool {
        self.maker == process::id()
    }

    #[inline]
    pub fn write(&self, bytes: &[u8]) -> Moved {
        written(rustix::net::send(&self.fd, bytes, SendFlags::NOSIGNAL))
    }

    /// `room` is not empty.
    #[inline]
    pub fn read(&self, room: &mut [u8]) -> Moved {
        unless_exiting(read(rustix::net::recv(&self.fd, room, RecvFlags::empty()).map(|(len, _)| len)))
    }

    /// Drops some of what has arrived.
    pub fn discard(&self) -> Moved {
        // With `MSG_TRUNC` a TCP socket stores nothing, but valgrind wants to see the room.
        let mut room = [std::mem::MaybeUninit::<u8>::uninit(); 32 << 10];
        read(rustix::net::recv(&self.fd, &mut room, RecvFlags::TRUNC).map(|(_, len)| len))
    }

    /// # Safety
    /// The spans are readable.
    pub unsafe fn write_spans(&self, spans: &[Span]) -> Moved {
        // SAFETY: the caller promises that the spans are readable.
        written(outcome(unsafe {
            libc::syscall(libc::SYS_sendmsg, self.as_fd().as_raw_fd(), &message(spans), libc::MSG_NOSIGNAL)
                as isize
        }))
    }

    /// # Safety
    /// The spans are writable, and nothing else touches them.
    pub unsafe fn read_spans(&self, spans: &[Span]) -> Moved {
        // SAFETY: the caller promises that the spans are writable. The kernel does not write the list itself.
        unless_exiting(read(outcome(unsafe {
            libc::syscall(libc::SYS_recvmsg, self.as_fd().as_raw_fd(), &mut message(spans), 0) as isize
        })))
    }

    pub fn has_unread(&self) -> bool {
        rustix::io::ioctl_fionread(&self.fd).is_ok_and(|len| len > 0)
    }

    /// Acknowledges what has arrived now, rather than after the kernel's delay.
    pub fn acknowledge(&self) {
        set_hint(&self.fd, libc::IPPROTO_TCP, libc::TCP_QUICKACK, 1);
    }

    /// Has the kernel probe a connection that has had no traffic for `idle`, repeat that at each `interval`, and
    /// end it after `probes` go unanswered.
    pub fn keep_alive(&self, idle: Duration, interval: Duration, probes: u32) -> Result<(), Errno> {
        sockopt::set_tcp_keepidle(&self.fd, idle)?;
        sockopt::set_tcp_keepintvl(&self.fd, interval)?;
        sockopt::set_tcp_keepcnt(&self.fd, probes)?;
        sockopt::set_socket_keepalive(&self.fd, true)
    }

    /// Keeps the kernel's later retransmissions and window probes at most `most` apart, within its range of 1 s
    /// to 120 s. It says whether the kernel can, as Linux does from 6.15.
    pub fn limit_backoff(&self, most: Duration) -> bool {
        const TCP_RTO_MAX_MS: i32 = 44;
        set_hint(&self.fd, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, most.as_millis().clamp(1000, 120_000) as i32)
    }

    pub fn shut(&self, how: Shutdown) {
        // It fails only if the connection has ended already.
        let _ = rustix::net::shutdown(&self.fd, how);
    }

    /// Ends a connection whose peer has gone silent. Its owner then reads the end.
    pub fn give_up(&self) {
        // Release: pairs with the Acquire in `is_given_up`.
        self.given_up.store(true, Ordering::Release);
        let _ = sockopt::set_socket_linger(&self.fd, Some(Duration::ZERO));
        self.shut(Shutdown::Both);
    }

    pub(super) fn is_given_up(&self) -> bool {
        // Acquire: pairs with the Release in `give_up`.
        self.given_up.load(Ordering::Acquire)
    }

    /// The error of a working connection that ended with `cause`. It is never `Unreachable`.
    #[cold]
    pub fn explain(&self, cause: Errno) -> Error {
        let peer = self.address;
        let (status, message) = match if self.is_given_up() { Errno::TIMEDOUT } else { cause } {
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN | Errno::NETDOWN => {
                (Status::PeerTimeout, format!("{peer} stopped answering: its host or the link is down"))
            }
            Errno::CONNRESET | Errno::PIPE | Errno::CONNABORTED => (
                Status::ConnectionReset,
                format!("{peer} ended the connection: the peer closed it, exited or was killed"),
            ),
            Errno::PROTO => (Status::Io, format!("{peer} sent bytes that are not of our protocol")),
            _ => (Status::Io, format!("the connection to {peer} failed: {cause}")),
        };
        Error::new(status, message).with_vendor_code(cause.raw_os_error().unsigned_abs())
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.is_ours() {
            self.shut(Shutdown::Both);
        }
    }
}

/// Sets an option that the socket works without, and says whether the kernel took it.
fn set_hint(socket: impl AsFd, level: i32, name: i32, value: i32) -> bool {
    let len = size_of_val(&value) as libc::socklen_t;
    // SAFETY: `value` has `len` bytes.
    unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, (&raw const value).cast(), len) == 0 }
}

#[inline]
fn unless_exiting(read: Moved) -> Moved {
    if exit::is_discarding() { Ok(0) } else { read }
}

fn message(spans: &[Span]) -> libc::msghdr {
    // SAFETY: zeros are a message with no address and no data.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    message.msg_iov = spans.as_ptr().cast_mut().cast();
    message.msg_iovlen = spans.len() as _;
    message
}

fn outcome(len: isize) -> Result<usize, Errno> {
    len.try_into().map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

#[inline]
fn written(result: Result<usize, Errno>) -> Moved {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        result => result,
    }
}

#[inline]
fn read(result: Result<usize, Errno>) -> Moved {
    match result {
        Ok(0) => Err(Errno::CONNRESET),
        result => written(result),
    }
}
