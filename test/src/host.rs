//! What a test does to, and reads from, its own process. Each change is for good, so make it in a [`Child`].
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::{panic, ptr};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{
    CapabilitySet, CpuSet, capabilities, sched_getcpu, sched_setaffinity, set_capabilities,
};

use crate::child::Body;
use crate::{Child, Wire};

/// How many bytes all threads have from `malloc`.
pub fn heap() -> usize {
    // SAFETY: it only reads the allocator's totals.
    let totals = unsafe { libc::mallinfo2() };
    totals.uordblks + totals.hblkhd
}

/// One of the sizes in `/proc/self/status`, such as `VmSize`, in bytes.
pub fn size(name: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * 1024
}

/// Sets the soft limit on `resource`.
pub fn limit(resource: Resource, most: usize) {
    setrlimit(resource, Rlimit { current: Some(most as u64), ..getrlimit(resource) }).unwrap();
}

/// Raises the soft limit on descriptors to the hard one.
pub fn allow_many_descriptors() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// Keeps this thread, and the threads and processes that it starts, on the core where it is now.
pub fn keep_to_one_core() {
    let mut cores = CpuSet::new();
    cores.set(sched_getcpu());
    sched_setaffinity(None, &cores).unwrap();
}

/// Takes `capability` from this thread and those that it starts.
pub fn give_up(capability: CapabilitySet) {
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(capability);
    sets.permitted.remove(capability);
    set_capabilities(None, sets).unwrap();
}

/// Covers `folder`, for this process alone, with an empty file system of `bytes`.
pub fn private_folder(folder: &CStr, bytes: usize) {
    let (options, private) =
        (CString::new(format!("size={bytes}")).unwrap(), libc::MS_REC | libc::MS_PRIVATE);
    // SAFETY: the strings outlive the calls, and the mounts are in a new namespace that shares none.
    let mounted = unsafe {
        libc::unshare(libc::CLONE_NEWNS) == 0
            && libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), private, ptr::null()) == 0
            && libc::mount(c"none".as_ptr(), folder.as_ptr(), c"tmpfs".as_ptr(), 0, options.as_ptr().cast())
                == 0
    };
    assert!(mounted, "cannot mount over {folder:?}: {}", io::Error::last_os_error());
}

/// Runs `body` in a child that has these variables, and returns what it wrote to standard error.
pub fn log_of<A: Wire>(variables: &[(&str, &str)], argument: A, body: Body<A>) -> String {
    let mut log = File::from(memfd_create("log", MemfdFlags::CLOEXEC).unwrap());
    let stderr = log.try_clone().unwrap();
    let child = Child::spawn_with(
        |command| _ = command.envs(variables.iter().copied()).stderr(stderr),
        argument,
        body,
    );
    let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| child.join()));
    let mut text = String::new();
    log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
    assert!(outcome.is_ok(), "{text}");
    text
}

/// Forks a helper that never uses the library, as a data loader is. It lives until the test drops this process's
/// [`Child`], even if this process dies first.
pub fn fork_helper() {
    let mut channel = libc::pollfd { fd: libc::STDIN_FILENO, events: libc::POLLRDHUP, revents: 0 };
    let (mut ready, unready) = io::pipe().unwrap();
    // SAFETY: the copy makes only system calls, and `channel` is one entry.
    unsafe {
        let helper = libc::fork();
        assert!(helper >= 0, "cannot fork: {}", io::Error::last_os_error());
        drop(unready);
        if helper == 0 {
            libc::poll(&mut channel, 1, -1);
            exit_now(0);
        }
    }
    // Until `fork` has returned in the helper too, that has not run its fork handlers.
    ready.read_to_end(&mut Vec::new()).unwrap();
}

/// Runs `body` in a forked copy of this process, which then calls `exit`, and waits for that.
///
/// # Safety
/// No other thread holds a lock that `body` takes.
#[track_caller]
pub unsafe fn in_fork(body: impl FnOnce()) {
    // SAFETY: the caller promises that the copy finds no lock held.
    let (copy, mut status) = (unsafe { libc::fork() }, -1);
    if copy == 0 {
        std::process::exit(panic::catch_unwind(panic::AssertUnwindSafe(body)).map_or(101, |()| 0));
    }
    // SAFETY: `status` is writable.
    assert_eq!((unsafe { libc::waitpid(copy, &mut status, 0) }, status), (copy, 0));
}

/// Ends a forked or sandboxed process with no more system calls than one.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: it never returns.
    unsafe { libc::_exit(status) }
}
