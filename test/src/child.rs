//! Part of a test, run in a process of its own.
//!
//! The child is the test binary again, which turns aside before `main` to run one function. It never outlives
//! its [`Child`], nor the thread that spawned it, and its panic fails the test.
//!
//! ```
//! use rucx_test::Child;
//!
//! let mut child = Child::spawn(20_u32, |first, parent| {
//!     let second: u32 = parent.recv();
//!     parent.send(&(first + second));
//! });
//! child.send(&22_u32);
//! assert_eq!(child.recv::<u32>(), 42);
//! child.join();
//! ```
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command};
use std::{env, fs, io, mem, panic, thread};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::netns::Namespace;
use crate::{Channel, Wire, wait};

/// Set in a child, and removed before its body runs.
const MARK: &str = "RUCX_TEST_CHILD";

/// What a child runs: a function, or a closure that captures nothing.
pub type Body<A> = fn(A, &mut Channel);

/// A running child process. It derefs to the [`Channel`] that leads to it, and is killed when dropped.
#[derive(Debug)]
pub struct Child {
    process: process::Child,
    channel: Channel,
    ended: bool,
}

impl Child {
    /// Runs `body(argument, parent)` in a new process.
    pub fn spawn<A: Wire>(argument: A, body: Body<A>) -> Self {
        Self::spawn_with(|_| {}, argument, body)
    }

    /// The same, inside `namespace`.
    pub fn spawn_in<A: Wire>(namespace: &Namespace, argument: A, body: Body<A>) -> Self {
        Self::spawn_with(|command| namespace.confine(command), argument, body)
    }

    /// The same, after `adjust` has set such things as its environment.
    pub fn spawn_with<A: Wire>(adjust: impl FnOnce(&mut Command), argument: A, body: Body<A>) -> Self {
        let (ours, theirs) = UnixStream::pair().expect("a socket pair");
        let mut command = Command::new(env::current_exe().expect("the test binary"));
        command.env(MARK, "1").stdin(OwnedFd::from(theirs));
        adjust(&mut command);
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let process = command.spawn().expect("the test binary starts");
        drop(command);
        let mut channel = Channel::new(ours);
        let offset = |function: *const ()| (function as usize).wrapping_sub(origin());
        channel.send(&(offset(enter::<A> as *const ()), offset(body as *const ())));
        channel.send(&argument);
        Self { process, channel, ended: false }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Stops it with `SIGSTOP`, and waits until each of its threads has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        let stopped = |task: fs::DirEntry| {
            let stat = fs::read_to_string(task.path().join("stat")).unwrap_or_default();
            stat.rsplit_once(") ").is_none_or(|(_, state)| state.starts_with(['T', 'Z']))
        };
        wait::until("the child to stop", || {
            fs::read_dir(format!("/proc/{}/task", self.pid())).expect("/proc").flatten().all(stopped)
        });
    }

    /// Lets it run again.
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// Kills it with `SIGKILL`, and waits until it is gone.
    ///
    /// # Panics
    /// If it had failed before.
    #[track_caller]
    pub fn kill(&mut self) {
        self.ended = true;
        self.process.kill().expect("our own child");
        let status = self.process.wait().expect("our own child");
        let sound = status.success() || status.signal() == Some(libc::SIGKILL);
        assert!(sound || thread::panicking(), "the child failed (see its output): {status}");
    }

    /// Whether its body has returned.
    ///
    /// # Panics
    /// If it failed.
    #[track_caller]
    pub fn is_finished(&mut self) -> bool {
        let Some(status) = self.process.try_wait().expect("our own child") else { return false };
        self.ended = true;
        assert!(status.success(), "the child failed (see its output): {status}");
        true
    }

    /// Waits for its body to return.
    ///
    /// # Panics
    /// If it fails, or outlasts [`wait::DEADLINE`].
    #[track_caller]
    pub fn join(mut self) {
        wait::until("the child to finish", || self.is_finished());
    }

    /// The same with no deadline, for a body that is long and whose own waits all end.
    ///
    /// # Panics
    /// If it fails.
    #[track_caller]
    pub fn join_when_done(mut self) {
        self.process.wait().expect("our own child");
        self.is_finished();
    }

    /// Whether it has been killed, or found to have finished.
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// Waits for it to end, however it does, and gives its exit code.
    #[track_caller]
    pub fn exit_code(mut self) -> Option<i32> {
        wait::until("the child to end", || self.process.try_wait().expect("our own child").is_some());
        self.ended = true;
        self.process.wait().expect("our own child").code()
    }

    fn signal(&self, signal: Signal) {
        assert!(!self.ended, "the child has ended");
        kill_process(Pid::from_child(&self.process), signal).expect("our own child");
    }
}

impl Deref for Child {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.channel
    }
}

impl DerefMut for Child {
    fn deref_mut(&mut self) -> &mut Channel {
        &mut self.channel
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if !self.ended {
            self.kill();
        }
    }
}

type Constructor = extern "C" fn(c_int, *const *const c_char, *const *const c_char);

#[used]
#[unsafe(link_section = ".init_array")]
static HOOK: Constructor = turn_aside;

/// The address that functions are named from, since each process loads the binary somewhere else.
#[inline(never)]
fn origin() -> usize {
    &raw const HOOK as usize
}

/// Runs before `main`. In a child it finishes the program's start-up, runs the body and exits.
extern "C" fn turn_aside(argc: c_int, argv: *const *const c_char, envp: *const *const c_char) {
    unsafe extern "C" {
        static __init_array_end: u8;
    }
    if env::var_os(MARK).is_none() {
        return;
    }
    // SAFETY: no other thread reads the environment yet.
    unsafe { env::remove_var(MARK) };
    for later in (origin()..&raw const __init_array_end as usize).step_by(size_of::<Constructor>()).skip(1) {
        // SAFETY: the linker lays the program's constructors side by side, and these have not run.
        unsafe { (*(later as *const Constructor))(argc, argv, envp) };
    }
    let outcome = panic::catch_unwind(|| {
        let stream = io::stdin().as_fd().try_clone_to_owned().expect("the channel is standard input");
        let mut parent = Channel::new(stream.into());
        let (enter, body): (usize, usize) = parent.recv();
        // SAFETY: the parent runs the same binary, and sent where an instance of `enter` is in it.
        let enter = unsafe { mem::transmute::<usize, fn(usize, &mut Channel)>(origin().wrapping_add(enter)) };
        enter(origin().wrapping_add(body), &mut parent);
    });
    process::exit(if outcome.is_ok() { 0 } else { 101 });
}

fn enter<A: Wire>(body: usize, parent: &mut Channel) {
    // SAFETY: `spawn_with` pairs this instance with a body that takes the same `A`.
    let body = unsafe { mem::transmute::<usize, Body<A>>(body) };
    body(parent.recv(), parent);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "the child failed")]
    fn a_childs_panic_fails_the_test() {
        Child::spawn_with(|command| _ = command.stderr(process::Stdio::null()), (), |(), _| panic!()).join();
    }

    #[test]
    fn a_stopped_child_answers_only_once_it_is_resumed() {
        let mut child = Child::spawn((), |(), parent| {
            parent.recv::<()>();
            parent.send(&process::id());
        });
        child.stop();
        child.send(&());
        wait::keep(std::time::Duration::from_millis(20), || assert_eq!(child.try_recv::<u32>(), None));
        child.resume();
        assert_eq!(child.recv::<u32>(), child.pid());
    }
}
