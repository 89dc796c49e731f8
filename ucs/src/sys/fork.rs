//! Descriptors and shared pages that a forked child does not get.
//!
//! A child's copy of a socket would hide its parent's death from the peer, and whatever the child did to a copy
//! would be done to the parent's too. So before `fork` returns in the child, each such descriptor is replaced by a
//! socket that leads nowhere, and each such mapping by private zeros. The objects that own them stay safe to drop.
//!
//! `vfork`, `posix_spawn` and raw `clone` run no fork handlers, so the descriptors are close-on-exec as well.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Resource, getrlimit};

use super::background::with_signals_blocked;
use super::maps;
use super::memfd::Mapping;
use crate::mem::Span;
use crate::{Error, Result};

/// What a child must not get. It is locked across `fork`.
struct Registry {
    /// A bit for each descriptor.
    descriptors: Vec<u64>,
    /// The length of the mapping at each address.
    mappings: HashMap<usize, usize, BuildHasherDefault<DefaultHasher>>,
    /// How the path of each [`DeviceFile`] starts.
    device_paths: Vec<&'static str>,
    /// Their mappings, as of the last `fork`. Only the library that opened one knows when it maps it.
    device_mappings: Vec<Range<usize>>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    descriptors: Vec::new(),
    mappings: HashMap::with_hasher(BuildHasherDefault::new()),
    device_paths: Vec::new(),
    device_mappings: Vec::new(),
});

type Locks = (MutexGuard<'static, Registry>, HoldOff);

thread_local! {
    /// The locks, while this thread forks. With no destructor, they can be used even while the thread exits.
    static HELD: Cell<Option<ManuallyDrop<Locks>>> = const { Cell::new(None) };
}

/// No thread forks while this lives.
#[derive(Debug)]
pub struct HoldOff {
    _lock: MutexGuard<'static, ()>,
}

/// Has a `fork` wait, so that no child finds the caller's work half done. Hold it briefly.
pub fn hold_off() -> HoldOff {
    /// Locked before the registry.
    static FORKING: Mutex<()> = Mutex::new(());
    HoldOff { _lock: FORKING.lock().unwrap_or_else(PoisonError::into_inner) }
}

fn registry() -> MutexGuard<'static, Registry> {
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    if !cfg!(miri) && !HAS_HANDLERS.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers do not unwind, and the C library forgets them if this library is unloaded.
        unsafe {
            libc::pthread_atfork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child))
        };
    }
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let (others, mut registry) = (hold_off(), registry());
    registry.list_device_mappings();
    HELD.set(Some(ManuallyDrop::new((registry, others))));
}

extern "C" fn after_fork_in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn after_fork_in_child() {
    if let Some((mut registry, _others)) = HELD.take().map(ManuallyDrop::into_inner) {
        registry.replace_descriptors();
        registry.replace_mappings();
    }
}

impl Registry {
    fn mark(&mut self, fd: RawFd) -> Result<(), Errno> {
        let (word, bit) = (fd as usize / 64, fd % 64);
        let missing = (word + 1).saturating_sub(self.descriptors.len());
        self.descriptors.try_reserve(missing).map_err(|_| Errno::NOMEM)?;
        self.descriptors.extend(std::iter::repeat_n(0, missing));
        self.descriptors[word] |= 1 << bit;
        Ok(())
    }

    fn unmark(&mut self, fd: RawFd) {
        self.descriptors[fd as usize / 64] &= !(1 << (fd % 64));
    }

    fn is_marked(&self, fd: RawFd) -> bool {
        self.descriptors.get(fd as usize / 64).is_some_and(|word| word >> (fd % 64) & 1 != 0)
    }

    fn replace_descriptors(&mut self) {
        let marked = || (0..self.descriptors.len() as RawFd * 64).filter(|&fd| self.is_marked(fd));
        let Some(first) = marked().next() else { return };
        // SAFETY: this is the only thread, and each marked number is open again before its owner can next use it.
        unsafe {
            let open = || libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
            let mut placeholder = open();
            if placeholder < 0 && *libc::__errno_location() == libc::EMFILE {
                libc::close(first);
                placeholder = open();
            }
            marked()
                .filter(|&fd| fd != placeholder)
                .for_each(|fd| _ = libc::dup3(placeholder, fd, libc::O_CLOEXEC));
            if !self.is_marked(placeholder) {
                libc::close(placeholder);
            }
        }
        self.descriptors.fill(0);
    }

    fn list_device_mappings(&mut self) {
        // What cannot be listed stays mapped in the child, which only delays the news of the parent's death.
        self.device_mappings = maps::of_files(&self.device_paths).unwrap_or_default();
    }

    fn replace_mappings(&mut self) {
        let of_devices = self.device_mappings.drain(..).map(|range| (range.start, range.len()));
        for (address, len) in self.mappings.drain().chain(of_devices) {
            let (start, protection) =
                (ptr::without_provenance_mut(address), ProtFlags::READ | ProtFlags::WRITE);
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: the range is a live `WipeOnFork`'s, whose bytes were always another process's to change, or a
            // `DeviceFile`'s, whose maker has promised that a child does not use it.
            let _ = unsafe { mmap_anonymous(start, len, protection, flags) };
        }
    }
}

/// A descriptor that leads nowhere in a forked child.
#[derive(Debug)]
pub struct CloseOnFork(OwnedFd);

impl CloseOnFork {
    /// The descriptor that `open` makes. No thread forks meanwhile, so `open` must not block.
    ///
    /// # Errors
    /// Those of `open`, and `ENOMEM`.
    pub fn open<E: From<Errno>>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut registry = registry();
        let fd = open()?;
        registry.mark(fd.as_raw_fd())?;
        Ok(Self(fd))
    }

    /// A duplicate of `fd`.
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn duplicate(fd: impl AsFd) -> Result<Self> {
        let fd = fd.as_fd();
        Self::open(|| rustix::io::fcntl_dupfd_cloexec(fd, 3))
            .map_err(|cause| Error::os("cannot duplicate a descriptor", cause))
    }
}

impl AsFd for CloseOnFork {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        registry().unmark(self.0.as_raw_fd());
    }
}

/// A device that another library has opened, and of which a forked child gets neither the descriptor nor a mapping.
#[derive(Debug)]
pub struct DeviceFile(RawFd, &'static str);

impl DeviceFile {
    /// The device behind `fd`, whose path starts with `path`.
    ///
    /// # Errors
    /// `NoMemory`.
    ///
    /// # Safety
    /// `fd` stays open until the result is dropped. A child uses neither it nor any mapping of such a path.
    pub unsafe fn new(fd: RawFd, path: &'static str) -> Result<Self> {
        let mut registry = registry();
        registry.mark(fd).map_err(|cause| Error::os("cannot list a descriptor", cause))?;
        registry.device_paths.push(path);
        Ok(Self(fd, path))
    }
}

impl Drop for DeviceFile {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.unmark(self.0);
        let position = registry.device_paths.iter().position(|&path| path == self.1);
        registry.device_paths.swap_remove(position.expect("a device that was listed"));
    }
}

/// Shared pages that are private zeros in a forked child.
#[derive(Debug)]
pub struct WipeOnFork(Mapping);

impl WipeOnFork {
    /// Takes over `mapping`.
    ///
    /// # Errors
    /// `NoMemory`.
    pub fn new(mapping: Mapping) -> Result<Self> {
        let mut registry = registry();
        registry.mappings.try_reserve(1).map_err(|_| Error::os("cannot list a mapping", Errno::NOMEM))?;
        registry.mappings.insert(mapping.span().address(), mapping.span().len());
        Ok(Self(mapping))
    }

    /// As [`Mapping::span`].
    #[inline]
    pub fn span(&self) -> Span {
        self.0.span()
    }
}

impl Drop for WipeOnFork {
    fn drop(&mut self) {
        registry().mappings.remove(&self.span().address());
    }
}

/// Runs `body` in a copy of this process, and says whether that could be started. Nobody waits for the copy, so call
/// it only when about to exit.
///
/// The copy has no descriptors but those in `kept`, and no mapping that a forked child would not get. It runs none of
/// the program's signal handlers, and `SIGTERM`, `SIGINT` and `SIGHUP` end it.
///
/// # Safety
/// `body` allocates nothing and takes no lock, since the other threads are not copied. It uses no other descriptor.
pub unsafe fn leave_behind(mut kept: Vec<RawFd>, body: impl FnOnce()) -> bool {
    kept.sort_unstable();
    let limit = getrlimit(Resource::Nofile).current.map_or(RawFd::MAX, |limit| limit as RawFd);
    let mut registry = registry();
    registry.list_device_mappings();
    with_signals_blocked(|| {
        // SAFETY: with no other flags or arguments, this is a `fork` that runs no handlers.
        let child = unsafe {
            libc::syscall(libc::SYS_clone, libc::SIGCHLD as usize, 0_usize, 0_usize, 0_usize, 0_usize)
        };
        if child != 0 {
            return child > 0;
        }
        let mut first = 0;
        for next in kept.iter().copied().chain([RawFd::MAX]) {
            // SAFETY: the owners of these descriptors never run again in this process.
            unsafe {
                if first < next && libc::syscall(libc::SYS_close_range, first, next - 1, 0) != 0 {
                    (first..next.min(limit)).for_each(|fd| _ = libc::close(fd));
                }
            }
            first = next.saturating_add(1);
        }
        registry.replace_mappings();
        die_of([libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);
        let _ = rustix::thread::set_name(c"rucx-linger");
        crate::contain(body);
        // SAFETY: it only ends this process.
        unsafe { libc::_exit(0) }
    })
}

/// Gives `signals` their default action, and unblocks them.
fn die_of(signals: [libc::c_int; 3]) {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` fills `set` before it is read, and a default action runs none of this process's code.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::signal(signal, libc::SIG_DFL);
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        libc::sigprocmask(libc::SIG_UNBLOCK, set.as_ptr(), ptr::null_mut());
    }
}
