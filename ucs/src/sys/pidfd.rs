//! Descriptors that stand for a process.
//!
//! A [`Pidfd`] keeps naming the same process when its id is given to another.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::{Error, Result, Status};

/// A descriptor that becomes readable once every thread of a process has exited.
#[derive(Debug)]
pub struct Pidfd(OwnedFd);

impl Pidfd {
    /// The process that has the id `pid` now.
    ///
    /// # Errors
    /// `ConnectionReset` if there is none; or if the kernel lacks such descriptors, or this process is out of them.
    pub fn open(pid: u32) -> Result<Self> {
        let id = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(Errno::SRCH);
        id.and_then(|id| pidfd_open(id, PidfdFlags::empty())).map(Self).map_err(|cause| {
            let error = Error::os(format_args!("cannot watch process {pid}"), cause);
            if cause == Errno::SRCH { error.with_status(Status::ConnectionReset) } else { error }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_has_exited_only_once_it_has_been_killed() {
        let mut child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        let pidfd = Pidfd::open(child.id()).unwrap();
        let before = pidfd.has_exited();
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!((before, pidfd.has_exited()), (false, true));
    }
}
