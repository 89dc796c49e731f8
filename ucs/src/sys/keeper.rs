//! Words in shared memory by which other processes see that this one lives, and wake it, whatever namespaces part them.
//!
//! A thread that only sleeps holds one of them as a robust futex, so the kernel marks it when the process dies or
//! calls `exec`. That is before the process's id can be given to another, and after each of its threads has been told
//! to end. One that is in a system call may still finish that.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::{MaybeUninit, offset_of};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::{io, process};

use rustix::thread::futex::{self, Flags};

use super::background::with_signals_blocked;
use super::poller::Signal;
use crate::{Error, Result, Status};

const STACK: usize = 256 << 10;

/// The words. All zeros is a process that has not started its [`Keeper`].
#[repr(C)]
#[derive(Debug, Default)]
pub struct Vitals {
    /// The kernel's list of the thread's robust futexes leads here, and from here back to its head.
    link: AtomicUsize,
    /// The thread's id, for as long as it lives.
    life: AtomicU32,
    /// Counts the wake-ups that have been asked for.
    calls: AtomicU32,
}

impl Vitals {
    /// Whether their keeper is still there. That of a stopped process is.
    #[inline]
    pub fn is_alive(&self) -> bool {
        self.life.load(SeqCst) & !(futex::OWNER_DIED | futex::WAITERS) != 0
    }

    /// Has their keeper raise its signal.
    pub fn wake(&self) {
        // Release: pairs with the Acquire in `keep`.
        self.calls.fetch_add(1, Release);
        // It fails only for an address that is not mapped.
        _ = futex::wake(&self.calls, Flags::empty(), 1);
    }

    fn set_life(&self, value: u32) {
        self.life.store(value, SeqCst);
        _ = futex::wake(&self.life, Flags::empty(), 1);
    }
}

struct Duty {
    vitals: NonNull<Vitals>,
    signal: Arc<Signal>,
    is_over: AtomicBool,
}

/// The thread. It has a small stack and never allocates, since the C library would give it an arena of 64 MiB.
pub struct Keeper {
    thread: libc::pthread_t,
    duty: Arc<Duty>,
    maker: u32,
}

// SAFETY: `Vitals` are atomic words, and the thread's name is used only by the drop.
unsafe impl Send for Duty {}
// SAFETY: as above.
unsafe impl Sync for Duty {}
// SAFETY: as above.
unsafe impl Send for Keeper {}
// SAFETY: as above.
unsafe impl Sync for Keeper {}

impl Keeper {
    /// Makes `vitals` alive until this is dropped, and has each [wake-up](Vitals::wake) raise `signal`.
    ///
    /// # Errors
    /// If the thread cannot start, or the kernel has no robust futexes.
    ///
    /// # Safety
    /// `vitals` stay where they are until this has been dropped.
    pub unsafe fn start(vitals: &Vitals, signal: Arc<Signal>) -> Result<Self> {
        let duty = Arc::new(Duty { vitals: vitals.into(), signal, is_over: false.into() });
        // A program's thread-local variables come out of each stack, and can be too large for a small one.
        let thread = spawn(&duty, Some(STACK)).or_else(|_| spawn(&duty, None));
        let thread = thread.map_err(|cause| Error::os("cannot start a thread (see `ulimit -u`)", cause))?;
        let keeper = Self { thread, duty, maker: process::id() };
        while vitals.life.load(SeqCst) == 0 {
            _ = futex::wait(&vitals.life, Flags::empty(), 0, None);
        }
        if vitals.is_alive() {
            Ok(keeper)
        } else {
            Err(Error::new(Status::Unsupported, "robust futexes are refused"))
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if self.maker == process::id() {
            self.duty.is_over.store(true, Relaxed);
            // SAFETY: the caller of `start` has kept the words, and the thread has not been joined.
            unsafe {
                self.duty.vitals.as_ref().wake();
                libc::pthread_join(self.thread, ptr::null_mut());
            }
        }
    }
}

fn spawn(duty: &Duty, stack: Option<usize>) -> io::Result<libc::pthread_t> {
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the attributes are initialised first. The keeper has the duty until it has joined the thread.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        stack.into_iter().for_each(|len| _ = libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), len));
        let duty = ptr::from_ref(duty).cast_mut().cast();
        let code = with_signals_blocked(|| {
            libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), keep, duty)
        });
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        if code == 0 { Ok(thread.assume_init()) } else { Err(io::Error::from_raw_os_error(code)) }
    }
}

/// The kernel's `robust_list_head`.
#[repr(C)]
struct ListHead {
    first: *const AtomicUsize,
    /// From a link to its futex.
    offset: usize,
    pending: usize,
}

/// # Safety
/// `head` is null, or stays valid until the next call. The calling thread uses no robust mutex.
unsafe fn set_robust_list(head: *const ListHead) -> bool {
    // SAFETY: the kernel reads the list only when the thread ends.
    unsafe { libc::syscall(libc::SYS_set_robust_list, head, size_of::<ListHead>()) == 0 }
}

extern "C" fn keep(duty: *mut c_void) -> *mut c_void {
    // SAFETY: the duty and its words outlive this thread.
    let (duty, vitals) = unsafe { (&*duty.cast::<Duty>(), (*duty.cast::<Duty>()).vitals.as_ref()) };
    _ = rustix::thread::set_name(c"rucx-keeper");
    let head = ListHead { first: &vitals.link, offset: offset_of!(Vitals, life), pending: 0 };
    vitals.link.store(ptr::from_ref(&head).expose_provenance(), SeqCst);
    // SAFETY: the list is taken back below, and this function is all that the thread runs.
    if unsafe { set_robust_list(&head) } {
        let mut seen = vitals.calls.load(Relaxed);
        vitals.set_life(rustix::thread::gettid().as_raw_nonzero().get().unsigned_abs());
        while !duty.is_over.load(Relaxed) {
            _ = futex::wait(&vitals.calls, Flags::empty(), seen, None);
            // Acquire: pairs with the Release in `Vitals::wake`.
            let calls = vitals.calls.load(Acquire);
            if std::mem::replace(&mut seen, calls) != calls {
                duty.signal.raise();
            }
        }
        // SAFETY: null is no list.
        unsafe { set_robust_list(ptr::null()) };
    }
    vitals.set_life(futex::OWNER_DIED);
    ptr::null_mut()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::sys::poller::{Interest, Poller};

    #[test]
    fn words_are_alive_and_wake_their_owner_for_as_long_as_they_are_kept() {
        let (vitals, signal, poller) =
            (Vitals::default(), Arc::new(Signal::new().unwrap()), Poller::new().unwrap());
        poller.add(&*signal, 0, Interest::READ).unwrap();
        assert!(!vitals.is_alive());
        // SAFETY: the keeper is dropped first.
        let keeper = unsafe { Keeper::start(&vitals, signal.clone()) }.unwrap();
        assert!(vitals.is_alive() && !signal.clear());
        vitals.wake();
        assert_eq!(poller.wait(Some(Duration::from_secs(60)), |_, _| {}).unwrap(), 1);
        drop(keeper);
        assert!(!vitals.is_alive());
    }
}
