//! Mappings, child processes and seeds for the tests.

use std::ffi::c_int;
use std::process::{Command, Output};
use std::{env, ptr, thread};

use proptest::test_runner::{Config, RngSeed};
use ucs::mem::Span;

pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
pub const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
const CHILD: &str = "UCS_TEST_CHILD";

pub fn page() -> usize {
    rustix::param::page_size()
}

/// A mapping, unmapped on drop.
pub struct Pages(pub Span);

impl Pages {
    pub fn new(count: usize) -> Self {
        Self::with(count, ANONYMOUS, -1)
    }

    pub fn with(count: usize, flags: c_int, fd: c_int) -> Self {
        // SAFETY: the kernel picks the address.
        let start = unsafe { libc::mmap(ptr::null_mut(), count * page(), READ_WRITE, flags, fd, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        Self(Span::new(start.cast(), count * page()))
    }

    pub fn pages(&self, first: usize, count: usize) -> Span {
        self.0.slice(first * page(), count * page())
    }

    pub fn protect(&self, first: usize, count: usize, protection: c_int) {
        let span = self.pages(first, count);
        // SAFETY: the pages are ours, and nothing borrows them.
        assert_eq!(unsafe { libc::mprotect(span.as_ptr().cast(), span.len(), protection) }, 0);
    }

    pub fn fill(&self, byte: u8) {
        // SAFETY: the pages are ours, and nothing borrows them.
        unsafe { self.0.as_mut_slice() }.fill(byte);
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and nothing borrows them.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

/// Runs `body` in a new process made by `prepare`, and returns what that printed. In the child it returns `None`.
pub fn in_child(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) -> Option<Output> {
    if env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(CHILD, "1");
    prepare(&mut command);
    let output = command.output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains("1 passed"), "{}\n{stdout}\n{stderr}", output.status);
    Some(output)
}

/// Runs `body` where no other test maps or unmaps memory.
pub fn alone(body: impl FnOnce()) {
    in_child(|_| (), body);
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
