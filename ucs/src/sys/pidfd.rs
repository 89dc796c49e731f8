//! Descriptors that stand for a process, and who is at the other end of a Unix socket.
//!
//! A [`Pidfd`] keeps naming the same process when its id is given to another.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::{Error, Result, Status};

/// Who connected or listened at the other end of a Unix socket, as the kernel recorded it then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// The process id, or 0 if it is outside our PID namespace.
    pub pid: u32,
    /// The effective user id.
    pub uid: u32,
}

impl Credentials {
    /// Those of the other end of `socket`.
    ///
    /// # Errors
    /// If it is not a socket.
    pub fn of_peer(socket: impl AsFd) -> Result<Self> {
        // SAFETY: the option is a `ucred`.
        let peer = unsafe { option(socket, libc::SO_PEERCRED, libc::ucred { pid: 0, uid: 0, gid: 0 }) };
        let peer = peer.map_err(|cause| Error::os("cannot identify a socket's peer", cause))?;
        Ok(Self { pid: peer.pid.unsigned_abs(), uid: peer.uid })
    }
}

/// A descriptor that becomes readable once every thread of a process has exited.
#[derive(Debug)]
pub struct Pidfd(OwnedFd);

impl Pidfd {
    /// The process at the other end of `socket`, whose id is `pid`.
    ///
    /// # Errors
    /// `ConnectionReset` if it is gone already; `Unsupported` if the kernel lacks or refuses such
    /// descriptors; or if this process is out of descriptors.
    pub fn of_peer(socket: impl AsFd, pid: u32) -> Result<Self> {
        // SAFETY: the option is a descriptor's number.
        if let Ok(fd @ 0..) = unsafe { option::<c_int>(socket, libc::SO_PEERPIDFD, -1) } {
            // SAFETY: the kernel has just opened it for us, close-on-exec.
            return Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }));
        }
        // Before Linux 6.5 there is only the id to go by.
        let id = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(Errno::INVAL);
        id.and_then(|id| pidfd_open(id, PidfdFlags::empty())).map(Self).map_err(|cause| {
            let error = Error::os(format_args!("cannot watch process {pid}"), cause);
            match cause {
                Errno::MFILE | Errno::NFILE | Errno::NOMEM => error,
                Errno::SRCH => error.with_status(Status::ConnectionReset),
                _ => error.with_status(Status::Unsupported),
            }
        })
    }

    /// Whether the process has exited. One that is only stopped has not.
    pub fn has_exited(&self) -> bool {
        retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())))
            == Ok(1)
    }
}

impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// # Safety
/// The socket option `name` is a `T`.
unsafe fn option<T>(socket: impl AsFd, name: c_int, mut value: T) -> io::Result<T> {
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, which are a valid `T`.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut len) } {
        0 => Ok(value),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn the_peer_of_a_socket_pair_is_this_living_process() {
        let (socket, _other) = UnixStream::pair().unwrap();
        let peer = Credentials::of_peer(&socket).unwrap();
        assert_eq!(peer.pid, std::process::id());
        assert!(!Pidfd::of_peer(&socket, peer.pid).unwrap().has_exited());
    }
}
