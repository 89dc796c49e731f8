//! Work that must be done before the process exits, such as delivering what its transports still hold.
//!
//! Hooks run as this library is finalized: at `exit`, or when `dlclose` unloads it. That is after the program's
//! own `atexit` handlers and static destructors, which may still send. Other threads, the background thread
//! among them, are running meanwhile. `_exit` and fatal signals run no hook.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::{process, ptr};

use super::fork;

/// A function that runs once at exit, in each process that registered it. The newest hook runs first.
///
/// A forked child runs the hook only if it has registered it again. The hook then also finds whatever the child
/// inherited, and must leave that alone.
#[derive(Debug)]
pub struct Hook {
    run: fn(),
    /// The last process to register it, or 0.
    pid: AtomicU32,
    is_listed: AtomicBool,
    next: AtomicPtr<Hook>,
}

/// The head of a list that only grows. It takes no lock, which a fork could leave held.
static NEWEST: AtomicPtr<Hook> = AtomicPtr::new(ptr::null_mut());

#[used]
// SAFETY: the section holds pointers to C functions that take no arguments, and this is one.
#[unsafe(link_section = ".fini_array")]
static FINALIZER: extern "C" fn() = run_hooks;

static IS_FAILING: AtomicBool = AtomicBool::new(false);
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

/// Whether the process has begun to exit, given a call of [`watch`] before. Only glibc says so. Ask it while
/// [holding off](fork::hold_off), and the exit waits until that is over.
pub fn has_begun() -> bool {
    HAS_BEGUN.load(Ordering::Relaxed)
}

fn begin() {
    let _others = fork::hold_off();
    HAS_BEGUN.store(true, Ordering::Relaxed);
}

/// Has the start of the exit noted, and its status. If the main thread calls this and exits, that comes before every exit
/// handler. Otherwise it comes after those that are registered later.
pub fn watch() {
    /// `exit` drops the calling thread's variables first. Nothing else drops the main thread's.
    struct Sentinel;

    impl Drop for Sentinel {
        fn drop(&mut self) {
            begin();
        }
    }

    thread_local!(static SENTINEL: Sentinel = const { Sentinel });
    static IS_WATCHED: AtomicBool = AtomicBool::new(false);
    if rustix::thread::gettid() == rustix::process::getpid() {
        _ = SENTINEL.try_with(|_| ());
    }
    if !IS_WATCHED.swap(true, Ordering::Relaxed) {
        #[cfg(all(target_env = "gnu", not(miri)))]
        watch_status();
    }
}

/// Tells a hook whether the process is exiting with a status other than 0. Only glibc says so.
pub fn is_failing() -> bool {
    // Relaxed: the exiting thread both stores it and runs the hooks.
    IS_FAILING.load(Ordering::Relaxed)
}

/// `on_exit` would leave a dangling handler after `dlclose`. glibc gives the status to these handlers too, and runs
/// them with 0 when it unloads their library.
#[cfg(all(target_env = "gnu", not(miri)))]
fn watch_status() {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        static __dso_handle: u8;
        fn __cxa_atexit(
            handler: extern "C" fn(*mut c_void, c_int),
            argument: *mut c_void,
            library: *const u8,
        ) -> c_int;
    }
    extern "C" fn note(_: *mut c_void, status: c_int) {
        begin();
        IS_FAILING.store(status != 0, Ordering::Relaxed);
    }
    // SAFETY: `note` has the type that glibc calls, and the handle is that of the library which holds it.
    unsafe { __cxa_atexit(note, ptr::null_mut(), &raw const __dso_handle) };
}

impl Hook {
    /// A hook that does nothing until it is registered.
    pub const fn new(run: fn()) -> Self {
        Self {
            run,
            pid: AtomicU32::new(0),
            is_listed: AtomicBool::new(false),
            next: AtomicPtr::new(ptr::null_mut()),
        }
    }

    /// Makes the hook run when this process exits. A second call changes nothing.
    pub fn register(&'static self) {
        // The linker keeps the finalizer only if something that it keeps refers to it.
        std::hint::black_box(&FINALIZER);
        self.pid.store(process::id(), Ordering::Relaxed);
        if !self.is_listed.swap(true, Ordering::Relaxed) {
            watch();
            // Release: pairs with the Acquire in `run_hooks`.
            let listed = NEWEST.fetch_update(Ordering::Release, Ordering::Relaxed, |newest| {
                self.next.store(newest, Ordering::Relaxed);
                Some(ptr::from_ref(self).cast_mut())
            });
            debug_assert!(listed.is_ok());
        }
    }
}

extern "C" fn run_hooks() {
    // Acquire: pairs with the Release in `Hook::register`.
    let mut next = NEWEST.load(Ordering::Acquire);
    // SAFETY: the list holds only `&'static Hook`s.
    while let Some(hook) = unsafe { next.as_ref() } {
        if hook.pid.swap(0, Ordering::Relaxed) == process::id() {
            crate::contain(hook.run);
        }
        next = hook.next.load(Ordering::Relaxed);
    }
}
