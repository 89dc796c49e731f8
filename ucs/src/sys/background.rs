//! The threads that do what cannot wait for the application, and otherwise sleep.
//!
//! One runs callbacks that are short and have to be prompt. Another runs those that may take long, and a third
//! those that wait for a GPU.
//!
//! Once a [`Watch`] has been dropped, its callback is not running and never runs again. Each thread starts
//! on first use, blocks every signal and is never joined. A forked child gets threads of its own, and the
//! watches that it inherited do nothing.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::HashMap;
use std::mem::{self, MaybeUninit};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{fmt, iter, process, ptr, thread};

use super::fork::CloseOnFork;
use super::host;
use super::netns::NetNamespace;
use super::poller::{Alarm, Interest, Poller};
use crate::time::{TimerId, Timers};
use crate::{Error, Result};

/// When a callback runs next: once its descriptor is ready or its time has come, whichever is first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    interest: Interest,
    until: Option<Instant>,
}

impl Wait {
    /// Not until [`Watch::set`] says otherwise.
    pub const PARKED: Self = Self::on(Interest::empty());
    /// When the descriptor is readable.
    pub const READABLE: Self = Self::on(Interest::READ);
    /// When the descriptor is writable.
    pub const WRITABLE: Self = Self::on(Interest::WRITE);

    /// When the descriptor is ready for any of `interest`.
    pub const fn on(interest: Interest) -> Self {
        Self { interest, until: None }
    }

    /// At `time`, whatever the descriptor does.
    pub const fn until(time: Instant) -> Self {
        Self::PARKED.or_until(time)
    }

    /// The same, but no later than `time`.
    pub const fn or_until(self, time: Instant) -> Self {
        Self { until: Some(time), ..self }
    }
}

/// A callback on the background thread.
///
/// The callback is told what its descriptor is ready for (nothing, if its time came). It returns what to wait
/// for next, or `None` to retire, which drops it and the descriptor. It may be woken for nothing, and it must
/// not block. Do not drop or [`set`](Self::set) a watch while holding a lock that its callback takes.
#[must_use = "dropping a watch stops it"]
pub struct Watch {
    thread: &'static Thread,
    /// `None` once detached.
    entry: Option<Arc<Entry>>,
}

impl Watch {
    /// Watches `fd`, and keeps it open meanwhile. Pass an `Arc` to share it with the callback.
    ///
    /// # Errors
    /// If the thread cannot start, or `fd` is watched already or cannot be polled.
    pub fn new(
        fd: impl AsFd + Send + 'static,
        wait: Wait,
        callback: impl FnMut(Interest) -> Option<Wait> + Send + 'static,
    ) -> Result<Self> {
        Self::start(&PROMPT, Some(Box::new(fd)), Box::new(callback), wait)
    }

    /// As [`new`](Self::new), for a callback that may take milliseconds. It delays only others of its kind, and runs in
    /// the caller's network namespace.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn slow(
        fd: impl AsFd + Send + 'static,
        wait: Wait,
        mut callback: impl FnMut(Interest) -> Option<Wait> + Send + 'static,
    ) -> Result<Self> {
        let is_elsewhere = *lock(&Thread::get(&SLOW)?.started_in) != Some(host::namespace("net"));
        let namespace = is_elsewhere.then(NetNamespace::current).transpose()?;
        let callback = move |ready| match &namespace {
            None => callback(ready),
            Some(namespace) => (namespace.visit(|| callback(ready)))
                .inspect_err(|error| crate::warn!("background work stops: {error}"))
                .ok()?,
        };
        Self::start(&SLOW, Some(Box::new(fd)), Box::new(callback), wait)
    }

    /// A watch with no descriptor.
    ///
    /// # Errors
    /// If the thread cannot start.
    pub fn timer(wait: Wait, mut callback: impl FnMut() -> Option<Wait> + Send + 'static) -> Result<Self> {
        Self::start(&PROMPT, None, Box::new(move |_| callback()), wait)
    }

    /// The same on a thread of its own, for a callback that can wait for as long as a GPU is busy.
    ///
    /// # Errors
    /// If the thread cannot start.
    pub fn device_timer(
        wait: Wait,
        mut callback: impl FnMut() -> Option<Wait> + Send + 'static,
    ) -> Result<Self> {
        Self::start(&DEVICE, None, Box::new(move |_| callback()), wait)
    }

    fn start(role: &Role, fd: Option<Box<dyn AsFd + Send>>, callback: Callback, wait: Wait) -> Result<Self> {
        static LAST_KEY: AtomicU64 = AtomicU64::new(ALARM);
        let (thread, job) =
            (Thread::get(role)?, Job { fd, wait: Wait::PARKED, timer: TimerId::NONE, callback });
        let key = LAST_KEY.fetch_add(1, Ordering::Relaxed) + 1;
        let entry = Arc::new(Entry { key, dropped: false.into(), job: Mutex::new(Some(job)) });
        lock(&thread.table).entries.insert(key, entry.clone());
        let watch = Self { thread, entry: Some(entry.clone()) };
        if let Some(job) = &mut *lock(&entry.job) {
            if let Some(fd) = &job.fd {
                thread.poller.add(fd.as_fd(), entry.key, wait.interest | Interest::ONCE)?;
            }
            thread.schedule(entry.key, job, wait);
        }
        Ok(watch)
    }

    /// Replaces what the callback last asked to wait for, unless it has retired. From inside the callback
    /// itself it does nothing.
    pub fn set(&self, wait: Wait) {
        if let Some(entry) = &self.entry
            && self.thread.is_ours()
            && RUNNING.get() != entry.key
            && let Some(job) = &mut *lock(&entry.job)
        {
            self.thread.rearm(entry.key, job, wait);
        }
    }

    /// Leaves the callback to run until it retires.
    pub fn detach(mut self) {
        self.entry = None;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let Some(entry) = self.entry.take() else { return };
        if !self.thread.is_ours() {
            // The parent's thread may have been in the middle of it at the fork.
            mem::forget(entry);
        } else if RUNNING.get() == entry.key {
            // Relaxed: `Thread::run` reads it on this same thread.
            entry.dropped.store(true, Ordering::Relaxed);
        } else {
            self.thread.retire(&entry, lock(&entry.job));
        }
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

/// A flag that goes up when a descriptor is readable, so that looking costs no system call.
///
/// The flag lags the descriptor by the thread's wake-up. An owner that sleeps on the descriptor itself
/// therefore calls [`raise`](Self::raise) before it sleeps, and so looks for itself on waking.
#[derive(Debug)]
pub struct Attention {
    raised: Arc<AtomicBool>,
    watch: Watch,
}

impl Attention {
    /// Watches a duplicate of `fd`.
    ///
    /// # Errors
    /// If the thread cannot start, or the process is out of descriptors.
    pub fn new(fd: impl AsFd) -> Result<Self> {
        let fd = CloseOnFork::duplicate(fd)?;
        let raised = Arc::new(AtomicBool::new(false));
        let flag = raised.clone();
        let watch = Watch::new(fd, Wait::READABLE, move |_| {
            flag.store(true, Ordering::Relaxed);
            Some(Wait::PARKED)
        })?;
        Ok(Self { raised, watch })
    }

    /// Whether the descriptor may be readable. It stays true until [`rearm`](Self::rearm).
    #[inline]
    pub fn is_raised(&self) -> bool {
        // Relaxed: the flag publishes nothing. It only says that the kernel is worth asking.
        self.raised.load(Ordering::Relaxed)
    }

    /// What [`is_raised`](Self::is_raised) loads.
    pub fn flag(&self) -> &AtomicBool {
        &self.raised
    }

    /// Raises the flag now.
    #[inline]
    pub fn raise(&self) {
        self.raised.store(true, Ordering::Relaxed);
    }

    /// Lowers the flag, at the cost of one system call. It goes up again if the descriptor is still readable.
    pub fn rearm(&self) {
        // The watch's lock orders this before the store of any callback that `set` lets run.
        self.raised.store(false, Ordering::Relaxed);
        self.watch.set(Wait::READABLE);
    }
}

type Callback = Box<dyn FnMut(Interest) -> Option<Wait> + Send>;

struct Job {
    fd: Option<Box<dyn AsFd + Send>>,
    wait: Wait,
    /// Set for the time in `wait`, if that has one.
    timer: TimerId,
    callback: Callback,
}

struct Entry {
    key: u64,
    /// The callback dropped its own watch.
    dropped: AtomicBool,
    /// Locked while the callback runs, and before `Thread::table`. `None` once retired.
    job: Mutex<Option<Job>>,
}

#[derive(Default)]
struct Table {
    entries: HashMap<u64, Arc<Entry>>,
    /// The keys of the entries that wait for a time.
    timers: Timers<u64>,
}

/// The locks are the standard library's, which keep no process-wide state that a fork could leave locked.
struct Thread {
    pid: u32,
    poller: Poller,
    alarm: Alarm,
    table: Mutex<Table>,
    /// Its network namespace, once it runs.
    started_in: Mutex<Option<u64>>,
}

/// Runs `body` on a new thread, which blocks every signal and is never joined.
///
/// # Errors
/// If the thread cannot start.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    with_signals_blocked(|| thread::Builder::new().name(name.into()).spawn(body))
        .map_err(|cause| Error::os("cannot start the background thread", cause))?;
    STARVES.fetch_or(starves_new_threads(), Ordering::Relaxed);
    Ok(())
}

/// Gives the threads a turn where a caller that spins would starve them: under Valgrind, and under `SCHED_FIFO`, which they
/// inherit. Elsewhere it does nothing.
#[cold]
pub fn let_run() {
    if STARVES.load(Ordering::Relaxed) {
        thread::yield_now();
    }
}

static STARVES: AtomicBool = AtomicBool::new(false);

fn starves_new_threads() -> bool {
    // SAFETY: the call takes no pointer.
    let policy = unsafe { libc::sched_getscheduler(0) };
    policy == libc::SCHED_FIFO
        || std::env::var("LD_PRELOAD").is_ok_and(|list| list.contains("/vgpreload_core"))
}

/// One of the threads: its name, and the latest process's instance.
struct Role {
    name: &'static str,
    current: AtomicPtr<Thread>,
}

static PROMPT: Role = Role { name: "rucx", current: AtomicPtr::new(ptr::null_mut()) };
static SLOW: Role = Role { name: "rucx-stand-in", current: AtomicPtr::new(ptr::null_mut()) };
static DEVICE: Role = Role { name: "rucx-gpu", current: AtomicPtr::new(ptr::null_mut()) };

/// The key of the alarm, and of no entry.
const ALARM: u64 = 0;

thread_local! {
    /// The entry whose callback this thread is in.
    static RUNNING: Cell<u64> = const { Cell::new(ALARM) };
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Thread {
    /// This process's thread, started if need be.
    fn get(role: &Role) -> Result<&'static Self> {
        loop {
            // Acquire: pairs with the Release of the exchange below.
            let current = role.current.load(Ordering::Acquire);
            // SAFETY: what `role.current` points to is never freed.
            if let Some(thread) = unsafe { current.as_ref() }.filter(|thread| thread.is_ours()) {
                return thread.start(role.name).map(|()| thread);
            }
            let (poller, alarm) = (Poller::new()?, Alarm::new()?);
            poller.add(&alarm, ALARM, Interest::READ)?;
            let fresh =
                Self { pid: process::id(), poller, alarm, table: <_>::default(), started_in: None.into() };
            let fresh = Box::into_raw(Box::new(fresh));
            if role.current.compare_exchange(current, fresh, Ordering::Release, Ordering::Relaxed).is_err() {
                // SAFETY: it came from `Box::into_raw` just now, and nobody else has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    fn is_ours(&self) -> bool {
        self.pid == process::id()
    }

    fn start(&'static self, name: &str) -> Result<()> {
        let mut started_in = lock(&self.started_in);
        if started_in.is_none() {
            spawn(name, || self.serve())?;
            *started_in = Some(host::namespace("net"));
        }
        Ok(())
    }

    fn serve(&self) {
        loop {
            let served = self.poller.wait(None, |key, ready| match key {
                ALARM => self.run_timers(),
                key => self.run(key, ready),
            });
            if let Err(error) = served {
                return crate::error!("the background thread has stopped: {error}");
            }
        }
    }

    fn run_timers(&self) {
        let (mut table, now) = (lock(&self.table), Instant::now());
        let due: Vec<_> = iter::from_fn(|| table.timers.take_due(now)).collect();
        self.alarm.set(table.timers.deadline());
        drop(table);
        due.into_iter().for_each(|key| self.run(key, Interest::empty()));
    }

    fn run(&self, key: u64, ready: Interest) {
        let Some(entry) = lock(&self.table).entries.get(&key).cloned() else { return };
        let mut slot = lock(&entry.job);
        let Some(job) = &mut *slot else { return };
        let ready = ready & job.wait.interest;
        if ready.is_empty() && job.wait.until.is_none_or(|time| time > Instant::now()) {
            return;
        }
        RUNNING.set(key);
        // One callback's panic must not stop all the others.
        let next = catch_unwind(AssertUnwindSafe(|| (job.callback)(ready))).unwrap_or(None);
        RUNNING.set(ALARM);
        match next {
            Some(wait) if !entry.dropped.load(Ordering::Relaxed) => self.rearm(key, job, wait),
            _ => self.retire(&entry, slot),
        }
    }

    /// A descriptor that is no longer wanted stays armed, and `run` ignores its one report.
    fn rearm(&self, key: u64, job: &mut Job, wait: Wait) {
        if let Some(fd) = &job.fd
            && !wait.interest.is_empty()
            && let Err(error) = self.poller.modify(fd.as_fd(), key, wait.interest | Interest::ONCE)
        {
            crate::error!("a background watch has stopped: {error}");
        }
        self.schedule(key, job, wait);
    }

    fn schedule(&self, key: u64, job: &mut Job, wait: Wait) {
        if mem::replace(&mut job.wait, wait).until.is_some() {
            lock(&self.table).timers.cancel(job.timer);
        }
        if let Some(time) = wait.until {
            let mut table = lock(&self.table);
            job.timer = table.timers.set(time, key);
            if table.timers.deadline() == Some(time) {
                self.alarm.set(Some(time));
            }
        }
    }

    fn retire(&self, entry: &Entry, mut slot: MutexGuard<'_, Option<Job>>) {
        let Some(mut job) = slot.take() else { return };
        if let Some(fd) = &job.fd {
            self.poller.remove(fd.as_fd());
        }
        self.schedule(entry.key, &mut job, Wait::PARKED);
        lock(&self.table).entries.remove(&entry.key);
        // The callback may own its own watch, whose drop takes this lock.
        drop(slot);
        drop(job);
    }
}

/// A thread inherits its maker's mask, so one made in `body` can never take the application's signals.
pub(crate) fn with_signals_blocked<T>(body: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` fills `all` before it is read, and `before` has room for a mask.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = body();
    // SAFETY: the call above filled `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    result
}

#[cfg(test)]
mod tests;
