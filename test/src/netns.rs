//! Network namespaces of a test's own. Making one needs `CAP_SYS_ADMIN`.
//!
//! They have no names, so the kernel removes each one, and its links, with its last descriptor and process.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::{io, panic, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// A network namespace, with `lo` up and no way out but the links that the test adds.
#[derive(Debug)]
pub struct Namespace(File);

impl Default for Namespace {
    fn default() -> Self {
        Self::new()
    }
}

impl Namespace {
    /// Makes one.
    pub fn new() -> Self {
        let namespace = on_another_thread(|| {
            // SAFETY: it changes nothing but this short-lived thread's network namespace.
            let made = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
            assert!(made, "cannot make a network namespace: {}", io::Error::last_os_error());
            Self(File::open("/proc/thread-self/ns/net").expect("/proc"))
        });
        namespace.ip("link set lo up");
        namespace
    }

    /// Makes two, which `veth0` joins as 10.1.0.1 and 10.1.0.2.
    pub fn linked() -> [Self; 2] {
        let (here, there) = (Self::new(), Self::new());
        here.link(&there, "veth0", ["10.1.0.1/24", "10.1.0.2/24"]);
        [here, there]
    }

    /// Joins it to `other` by a veth pair. Both ends are called `device`, and come up with these addresses,
    /// such as `10.1.0.1/24` or `fd00::1/64`.
    pub fn link(&self, other: &Self, device: &str, [ours, theirs]: [&str; 2]) {
        let there = format!("/proc/{}/fd/{}", process::id(), other.0.as_raw_fd());
        self.ip(&format!("link add {device} type veth peer name {device} netns {there}"));
        for (namespace, address) in [(self, ours), (other, theirs)] {
            let at_once = if address.contains(':') { "nodad" } else { "" };
            namespace.ip(&format!("address add {address} dev {device} {at_once}"));
            namespace.ip(&format!("link set {device} up"));
        }
        for namespace in [self, other] {
            let state = || namespace.ip(&format!("link show {device}"));
            crate::wait::until("the link to come up", || state().contains("state UP"));
        }
    }

    /// Silently drops all that comes in or goes out from now on. Its links stay up.
    pub fn drop_every_packet(&self) {
        self.exec("nft", "add table inet cut");
        for hook in ["input", "output"] {
            let chain =
                format!("add chain inet cut {hook} {{ type filter hook {hook} priority 0 ; policy drop ; }}");
            self.exec("nft", &chain);
        }
    }

    /// Undoes [`drop_every_packet`](Self::drop_every_packet).
    pub fn deliver_again(&self) {
        self.exec("nft", "delete table inet cut");
    }

    /// Runs `ip` inside, with `arguments` split at spaces, and returns what it printed.
    #[track_caller]
    pub fn ip(&self, arguments: &str) -> String {
        self.exec("ip", arguments)
    }

    /// Runs `program`, such as `nft` or `tc`, in the same way.
    ///
    /// # Panics
    /// If it fails.
    #[track_caller]
    pub fn exec(&self, program: &str, arguments: &str) -> String {
        let mut command = Command::new(program);
        self.confine(command.args(arguments.split_whitespace()));
        let output = command.output().unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
        assert!(
            output.status.success(),
            "{program} {arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Makes `command` start inside.
    pub fn confine(&self, command: &mut Command) {
        let namespace = self.0.try_clone().expect("a spare descriptor");
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || enter(&namespace)) };
    }

    /// Runs `body` on a thread inside. Sockets that it opens stay in the namespace.
    pub fn run<T: Send>(&self, body: impl FnOnce() -> T + Send) -> T {
        on_another_thread(|| {
            enter(&self.0).expect("our own namespace");
            body()
        })
    }
}

fn enter(namespace: &File) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

fn on_another_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(body).join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::Child;

    #[test]
    fn a_child_in_one_namespace_reaches_a_listener_in_the_other() {
        let [here, there] = Namespace::linked();
        let listener = here.run(|| TcpListener::bind("10.1.0.1:7000")).unwrap();
        Child::spawn_in(&there, (), |(), _| drop(TcpStream::connect("10.1.0.1:7000").unwrap())).join();
        assert_eq!(listener.accept().unwrap().1.ip().to_string(), "10.1.0.2");
    }
}
