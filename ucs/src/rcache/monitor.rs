//! The thread that copies the kernel's unmap events into the journal. Each process has its own.
//!
//! Whoever unmaps watched memory sleeps until this thread reads the event, and may hold any lock, the
//! allocator's included. So the thread never allocates, frees, locks, logs or handles a signal.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering, fence};
use std::{io, ptr, thread};

use parking_lot::Mutex;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::journal::Journal;
use super::patience::Patience;
use super::watched::Watched;
use crate::sys::background::with_signals_blocked;
use crate::sys::uffd::{Change, Userfaultfd};
use crate::{Error, Result, Status};

/// Points to a page that the kernel clears in a forked child, however it was forked. The page holds null,
/// [`STARTING`], or this process's monitor.
static ANCHOR: AtomicPtr<AtomicPtr<Monitor>> = AtomicPtr::new(ptr::null_mut());
const STARTING: *mut Monitor = ptr::dangling_mut();

/// Whether the program has promised to call [`memory_unmapped`] for all that it unmaps or discards.
static IS_REPORTED: AtomicBool = AtomicBool::new(false);

/// Values of [`Monitor::phase`], besides the odd ones.
const UNBORN: u64 = 0;
const DEAD: u64 = u64::MAX;

#[derive(Debug)]
pub(super) struct Monitor {
    /// `None` if the kernel has refused, and the program reports its unmappings instead.
    pub uffd: Option<Userfaultfd>,
    pub journal: Journal,
    pub watched: Mutex<Watched>,
    /// Counts up, and is odd while events may have been read that are not yet in the journal.
    phase: AtomicU64,
}

impl Monitor {
    /// This process's monitor, if it has one. It neither allocates nor blocks.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: neither the page nor a monitor is ever freed.
        // Acquire, twice: pairs with the Release in `anchor` and in `start`.
        unsafe {
            let monitor = ANCHOR.load(Ordering::Acquire).as_ref()?.load(Ordering::Acquire);
            if monitor == STARTING { None } else { monitor.as_ref() }
        }
    }

    /// Whether this is no monitor inherited from a parent process.
    #[inline]
    pub fn is_current(&self) -> bool {
        Self::current().is_some_and(|current| ptr::eq(current, self))
    }

    /// This process's monitor, started if need be.
    pub fn start() -> Result<&'static Self> {
        let refused =
            |cause| Error::os("cannot watch memory with userfaultfd", cause).with_status(Status::Unsupported);
        let anchor = anchor().map_err(refused)?;
        while anchor
            .compare_exchange(ptr::null_mut(), STARTING, Ordering::Relaxed, Ordering::Relaxed)
            .is_err()
        {
            if let Some(monitor) = Self::current() {
                return Ok(monitor);
            }
            Patience::default().wait();
        }
        let started = Self::spawn().map_err(refused);
        let monitor = started.as_ref().map_or(ptr::null(), |&monitor| ptr::from_ref(monitor));
        // Release: pairs with the Acquire in `current`.
        anchor.store(monitor.cast_mut(), Ordering::Release);
        started
    }

    fn spawn() -> io::Result<&'static Self> {
        let new = |uffd| {
            Box::new(Self {
                uffd,
                journal: Journal::new(),
                watched: Watched::new().into(),
                phase: UNBORN.into(),
            })
        };
        let owned = match Userfaultfd::open().and_then(|uffd| uffd.is_quiet().map(|_| uffd)) {
            Ok(uffd) => Box::into_raw(new(Some(uffd))),
            Err(_) if IS_REPORTED.load(Ordering::Relaxed) => return Ok(Box::leak(new(None))),
            Err(cause) => return Err(cause),
        };
        // SAFETY: it is freed only below, if no thread got it.
        let monitor: &'static Self = unsafe { &*owned };
        let builder = thread::Builder::new().name("rucx-unmap".into());
        if let Err(cause) = with_signals_blocked(|| builder.spawn(|| monitor.run())) {
            // SAFETY: the closure, which had the only other reference, is gone.
            drop(unsafe { Box::from_raw(owned) });
            return Err(cause);
        }
        // A thread allocates as it starts, so nothing may be watched before it has.
        let mut patience = Patience::default();
        while monitor.phase.load(Ordering::Relaxed) == UNBORN {
            patience.wait();
        }
        Ok(monitor)
    }

    fn run(&self) {
        self.phase.store(2, Ordering::Relaxed);
        while let Some(uffd) = self.uffd.as_ref().filter(|uffd| uffd.wait().is_ok()) {
            self.phase.fetch_add(1, Ordering::Relaxed);
            // Pairs with the fence in `settle`: who learns from the kernel of the read sees the odd phase.
            fence(Ordering::SeqCst);
            if uffd.read(|change| self.journal.write(change)).is_err() {
                break;
            }
            // Release: pairs with the Acquire loads in `settle`.
            self.phase.fetch_add(1, Ordering::Release);
        }
        // Only a program that closes descriptors it does not own gets here, and that ends the watching.
        self.phase.store(DEAD, Ordering::Relaxed);
    }

    /// Waits until every change made before this call is in the journal, and says whether it is.
    ///
    /// An address is free for reuse before its event is even queued, and only the kernel knows of that
    /// window. This is why a hit costs one system call.
    #[inline]
    pub fn settle(&self) -> bool {
        let Some(uffd) = &self.uffd else { return IS_REPORTED.load(Ordering::Relaxed) };
        let mut patience = Patience::default();
        loop {
            match uffd.is_quiet() {
                Ok(true) => break,
                Ok(false) if patience.wait() => {}
                _ => return false,
            }
        }
        // Acquire: pairs with the fence in `run`.
        fence(Ordering::Acquire);
        // Acquire, twice: pairs with the Release in `run`.
        let phase = self.phase.load(Ordering::Acquire);
        while !phase.is_multiple_of(2) {
            match self.phase.load(Ordering::Acquire) {
                DEAD => return false,
                now if now != phase => break,
                _ if patience.wait() => {}
                _ => return false,
            }
        }
        true
    }
}

/// Tells every registration cache in the process that these bytes are being unmapped or discarded.
///
/// It neither allocates nor blocks, so a memory hook or a signal handler may call it.
#[doc(alias = "ucm_vm_munmap")]
pub fn memory_unmapped(address: usize, len: usize) {
    if let Some(monitor) = Monitor::current().filter(|_| len > 0) {
        // If the mapping itself goes, the kernel says so.
        monitor.journal.write(Change { range: address..address.saturating_add(len), unmapped: false });
    }
}

/// Promises, or stops promising, to call [`memory_unmapped`] before any memory is unmapped, moved or discarded. Contexts that
/// are made after the promise cache registrations even where userfaultfd is refused.
#[doc(alias = "ucm_set_external_event")]
pub fn unmappings_are_reported(are_reported: bool) {
    // Some may have gone unreported before a promise.
    if Monitor::current().is_some_and(|monitor| monitor.uffd.is_none())
        && !IS_REPORTED.load(Ordering::Relaxed)
    {
        memory_unmapped(0, usize::MAX);
    }
    IS_REPORTED.store(are_reported, Ordering::Relaxed);
}

fn anchor() -> io::Result<&'static AtomicPtr<Monitor>> {
    const LEN: usize = size_of::<AtomicPtr<Monitor>>();
    // SAFETY: the page is new, and is unmapped only if it was not published. Zeros are a null pointer.
    // Acquire and Release: the loser of a race to publish pairs with the winner.
    unsafe {
        if let Some(anchor) = ANCHOR.load(Ordering::Acquire).as_ref() {
            return Ok(anchor);
        }
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let page = mm::mmap_anonymous(ptr::null_mut(), LEN, rights, MapFlags::PRIVATE)?;
        let published = mm::madvise(page, LEN, Advice::LinuxWipeOnFork).map(|()| {
            ANCHOR.compare_exchange(ptr::null_mut(), page.cast(), Ordering::Release, Ordering::Acquire)
        });
        if !matches!(published, Ok(Ok(_))) {
            mm::munmap(page, LEN)?;
        }
        Ok(&*published?.map_or_else(|winner| winner, |_| page.cast()))
    }
}
