//! Unix packet sockets with abstract names, which leave nothing behind in any file system.
//!
//! No call here blocks or raises `SIGPIPE`, and every socket is closed on exec and on fork.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
};
use ucs::sys::fork::CloseOnFork;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const ONE_DESCRIPTOR: usize = rustix::cmsg_space!(ScmRights(1));

/// The first byte of each packet after the hello.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Note {
    /// There is a record in the sender's ring.
    Record = 1,
    /// Something that the receiver was waiting for has happened.
    Wake = 2,
    /// The sender's doorbell page comes with it, and the number of the bit to ring follows.
    Doorbell = 3,
    /// The hello was not accepted.
    Refused = 4,
    /// Asks for a `Pong`.
    Ping = 5,
    /// The sender has accepted the connection.
    Pong = 6,
}

impl Note {
    pub(super) fn from_byte(byte: u8) -> Option<Self> {
        [Self::Record, Self::Wake, Self::Doorbell, Self::Refused, Self::Ping, Self::Pong]
            .into_iter()
            .find(|&note| note as u8 == byte)
    }
}

/// A packet that was received.
pub(super) struct Packet<'a> {
    /// Empty once the peer has closed and all that it sent has been received.
    pub(super) bytes: &'a [u8],
    pub(super) fd: Option<OwnedFd>,
    /// A descriptor came with it, and this process had no room for one.
    pub(super) lost_fd: bool,
}

#[derive(Debug)]
pub(super) struct Socket(CloseOnFork);

impl Socket {
    fn new() -> Result<Self> {
        CloseOnFork::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
            .map(Self)
    }

    /// Listens with the longest backlog that the host allows.
    pub(super) fn listen(name: &str) -> Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&socket, i32::MAX).map(|()| socket)
    }

    /// It is connected at once, before the listener accepts, or fails with `AGAIN` if the backlog is full.
    pub(super) fn connect(name: &str) -> Result<Self> {
        let socket = Self::new()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?).map(|()| socket)
    }

    pub(super) fn accept(&self) -> Result<Self> {
        CloseOnFork::open(|| net::accept_with(self, FLAGS)).map(Self)
    }

    pub(super) fn notify(&self, note: Note) -> Result<()> {
        net::send(self, &[note as u8], SendFlags::NOSIGNAL).map(drop)
    }

    pub(super) fn send_with(&self, bytes: &[u8], fd: BorrowedFd<'_>) -> Result<()> {
        let (fds, mut space) = ([fd], [MaybeUninit::uninit(); ONE_DESCRIPTOR]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        net::sendmsg(self, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// Takes the next packet, if there is one.
    pub(super) fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<Packet<'a>> {
        self.read(buffer, RecvFlags::empty())
    }

    /// Copies the next packet and its descriptor, and leaves both to be [discarded](Self::discard).
    pub(super) fn peek<'a>(&self, buffer: &'a mut [u8]) -> Option<Packet<'a>> {
        self.read(buffer, RecvFlags::PEEK)
    }

    pub(super) fn discard(&self) {
        let _ = net::recv(self, &mut [0], RecvFlags::empty());
    }

    fn read<'a>(&self, buffer: &'a mut [u8], flags: RecvFlags) -> Option<Packet<'a>> {
        let mut space = [MaybeUninit::uninit(); ONE_DESCRIPTOR];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = flags | RecvFlags::CMSG_CLOEXEC;
        let mut attempt = || net::recvmsg(self, &mut [IoSliceMut::new(buffer)], &mut control, flags);
        // A peer that closes with packets unread causes one reset, ahead of the packets that it sent.
        let received =
            match attempt().or_else(|cause| if cause == Errno::CONNRESET { attempt() } else { Err(cause) }) {
                Ok(received) => received,
                Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM) => return None,
                Err(_) => return Some(Packet { bytes: &[], fd: None, lost_fd: false }),
            };
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        let lost_fd = fd.is_none() && received.flags.contains(ReturnFlags::CTRUNC);
        Some(Packet { bytes: &buffer[..received.bytes], fd, lost_fd })
    }

    /// Unlike dropping, it takes effect even if a forked child has a copy of the socket.
    pub(super) fn shut(&self, how: Shutdown) {
        let _ = net::shutdown(self, how);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
