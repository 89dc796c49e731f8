//! A second process of this same program, joined to it by a socket pair.
//!
//! It never outlives its parent, however that ends.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::{env, io};

use rustix::process::{Signal, set_parent_process_death_signal};
use ucs::{Error, Result};

use crate::control::Control;

/// The parent's hold on the process. Dropping it ends the process.
pub struct Peer(Child);

impl Peer {
    /// Starts this program again with `--peer` and `arguments`. Call it on the main thread.
    pub fn start(arguments: &[String]) -> Result<(Self, Control)> {
        let spawn = || -> io::Result<_> {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(env::current_exe()?);
            command.arg("--peer").args(arguments).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
            Ok((Self(command.spawn()?), ours))
        };
        let (peer, socket) = spawn().map_err(|cause| Error::os("cannot start a peer process", cause))?;
        Ok((peer, Control::open(socket, "the peer process".into(), None)?))
    }

    /// Waits for a process that has been told to finish.
    pub fn wait(mut self) {
        _ = self.0.wait();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// In a process that was started with `--peer`, the connection to its parent.
pub fn parent() -> Result<Control> {
    // A parent that died before this call has closed the socket, which ends us as well.
    set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(|cause| Error::os("cannot tie this process to its parent", cause))?;
    let socket = io::stdin().as_fd().try_clone_to_owned();
    Control::open(
        socket.map_err(|cause| Error::os("no standard input", cause))?,
        "the parent process".into(),
        None,
    )
}
