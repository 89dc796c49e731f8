//! The stand-in: a thread that makes progress for a worker that has been away.
//!
//! While the worker is there, the thread only looks at it now and then. Once it has found it away, it takes the engine,
//! works until nothing is left to do, and sleeps on the transports' descriptors. The worker's next call takes the
//! engine back.
#![allow(unsafe_code)]

mod lock;
#[cfg(test)]
mod model;
mod pace;
mod rounds;
mod sync;

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lock::Lock;
use pace::Pace;
pub(super) use rounds::Absence;
use rustix::thread::{sched_getaffinity, sched_setaffinity};
use ucs::Result;
use ucs::sys::background::{Wait, Watch};
use ucs::sys::poller::{Interest, Poller};
use ucs::sys::{exit, fork};
use uct::{Iface, Transport};

use super::Engine;
use crate::core::ANSWER;

/// The thread works for one worker for so long at a time.
const SHIFT: Duration = Duration::from_millis(1);
/// A message that has raced with the arming shows within this time.
const SECOND_LOOK: Duration = Duration::from_millis(1);
/// A worker that sleeps on its descriptor has so long to wake up and see to an event itself.
const WAKING: Duration = Duration::from_micros(500);
/// How long the thread leaves alone an engine that has no memory for messages.
const REST: Duration = Duration::from_millis(100);

/// A value that has an engine in it.
///
/// # Safety
/// `engine` only works out the address of a field, which is the same each time.
pub unsafe trait HoldsEngine {
    fn engine(this: NonNull<Self>) -> NonNull<Engine>;
}

// SAFETY: a value has the same address as itself.
unsafe impl HoldsEngine for Engine {
    fn engine(this: NonNull<Self>) -> NonNull<Engine> {
        this
    }
}

struct Inner<T> {
    lock: Lock<Pace>,
    value: UnsafeCell<T>,
}

/// An engine whose posted work finishes while its owner does something else.
///
/// A thread [stands in](Engine::stand_in) for an owner that has not [entered](Self::enter) for a while, unless
/// [`Config::stand_in`](crate::Config::stand_in) is off or the network is simulated.
pub struct Attended<T = Engine> {
    /// A leaked box, of which the thread uses the lock and the engine.
    inner: NonNull<Inner<T>>,
    watch: Option<Watch>,
    owns: PhantomData<T>,
}

// SAFETY: it owns its value as a box does. The thread touches only the engine, which is `Send`.
unsafe impl<T: Send> Send for Attended<T> {}

impl<T: HoldsEngine> Attended<T> {
    /// Starts the thread, if this process has none yet.
    ///
    /// # Errors
    /// If the process is out of descriptors or threads.
    pub fn new(value: T) -> Result<Self> {
        let inner = Box::leak(Box::new(Inner { lock: Lock::new(Pace::new()), value: value.into() })).into();
        let mut attended = Self { inner, watch: None, owns: PhantomData };
        let stand_in =
            StandIn { lock: attended.lock().into(), engine: attended.engine(), may_have_missed: true };
        // SAFETY: no thread has the engine yet.
        attended.watch = unsafe { attended.engine().as_mut() }
            .stand_in_set()?
            .map(|set| stand_in.start(set))
            .transpose()?;
        Ok(attended)
    }

    #[inline]
    fn engine(&self) -> NonNull<Engine> {
        // SAFETY: the box lives as long as `self`, and a cell's address is not null.
        T::engine(unsafe { NonNull::new_unchecked(self.inner.as_ref().value.get()) })
    }

    #[inline]
    fn lock(&self) -> &Lock<Pace> {
        // SAFETY: the box lives as long as `self`.
        unsafe { &self.inner.as_ref().lock }
    }

    /// The engine, for as long as the result lives. If the thread has it, this waits for the end of its round.
    #[inline]
    pub fn enter(&mut self) -> Entered<'_, T> {
        let inner = self.inner;
        if !self.lock().enter() {
            self.take_back();
        }
        // SAFETY: the box lives as long as `self`.
        Entered(unsafe { inner.as_ref() })
    }

    /// As [`enter`](Self::enter), unless the engine would have to be taken back.
    #[inline]
    pub fn try_enter(&mut self) -> Option<Entered<'_, T>> {
        // SAFETY: the box lives as long as `self`.
        let entered = Entered(unsafe { self.inner.as_ref() });
        entered.0.lock.enter().then_some(entered)
    }

    /// Whether the engine is in a [lull](Entered::leave_idle) that still holds. That stands for a poll that finds nothing.
    #[inline(always)]
    pub fn stays_idle(&mut self) -> bool {
        if !self.lock().is_lulled() {
            return false;
        }
        // SAFETY: the worker has the lock. It had the mark, and nobody has a claim, so the engine has not been used since
        // the lull began.
        let holds = self.lock().enter() && unsafe { self.engine().as_mut().lull.holds() };
        if holds {
            self.lock().leave_lulled()
        } else {
            self.lock().leave()
        }
        holds
    }

    #[cold]
    #[inline(never)]
    fn take_back(&mut self) {
        let pause = self.lock().take_back().after_absence();
        self.watch.iter().for_each(|watch| watch.set(Wait::until(Instant::now() + pause)));
        // SAFETY: the worker has the engine again, and nothing has borrowed it.
        unsafe { self.engine().as_mut() }.come_back();
    }
}

impl<T> Drop for Attended<T> {
    fn drop(&mut self) {
        self.watch = None;
        // SAFETY: `new` leaked the box, and with its watch gone the thread uses it no more.
        drop(unsafe { Box::from_raw(self.inner.as_ptr()) });
    }
}

/// Keeps the stand-in out of an [`Attended`] engine, which it derefs to.
pub struct Entered<'a, T = Engine>(&'a Inner<T>);

impl Entered<'_> {
    /// Leaves after a poll that found nothing. After many such, a lull begins: see [`Attended::stays_idle`].
    #[inline(always)]
    pub fn leave_idle(mut self) {
        if self.begins_lull() {
            ManuallyDrop::new(self).0.lock.leave_lulled();
        }
    }
}

impl<T> Deref for Entered<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the worker has the lock, and only one of these is lent out at a time.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Entered<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the worker has the lock, and only one of these is lent out at a time.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Entered<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.lock.leave();
    }
}

impl Engine {
    /// The descriptors that a stand-in sleeps on, unless this engine gets none.
    fn stand_in_set(&mut self) -> Result<Option<Arc<Poller>>> {
        let is_simulated = self.ifaces.infos.iter().any(|info| info.caps.transport == Transport::Sim);
        if self.context().config().stand_in && !is_simulated {
            let set = Poller::new()?;
            let fds = self.ifaces.open.iter().filter_map(|iface| iface.transport.fd());
            fds.chain(self.connections.cm.as_ref().map(|cm| cm.fd()))
                .try_for_each(|fd| set.add(fd, 0, Interest::READ))?;
            self.stand_in_set = Some(set.into());
        }
        Ok(self.stand_in_set.clone())
    }
}

/// What the thread has of one worker. Both pointers are valid until its watch is dropped.
struct StandIn {
    lock: NonNull<Lock<Pace>>,
    engine: NonNull<Engine>,
    /// Whether the transports have been used since the last time that arming them found nothing.
    may_have_missed: bool,
}

// SAFETY: the lock is `Sync`, and the engine is `Send` and is used only under the lock.
unsafe impl Send for StandIn {}

impl StandIn {
    fn start(mut self, set: Arc<Poller>) -> Result<Watch> {
        exit::watch();
        Watch::slow(set, Wait::until(Instant::now() + pace::LONGEST), move |ready| {
            Some(self.look(!ready.is_empty()))
        })
    }

    /// Stands in if the worker is away, and says when to look again.
    fn look(&mut self, has_event: bool) -> Wait {
        sync::prepare();
        let _no_fork = fork::hold_off();
        if exit::has_begun() {
            // Receives that were left posted may be into the stack of `main`, or into what exit handlers free.
            return Wait::PARKED;
        }
        // SAFETY: the watch has not been dropped.
        let lock = unsafe { self.lock.as_ref() };
        let mut pace = match lock.claim() {
            Ok(pace) => pace,
            Err(mut pace) => return Wait::until(Instant::now() + pace.after_look(lock.is_out())),
        };
        // SAFETY: the watch has not been dropped, and the worker stays out for as long as `pace` is held.
        let engine = unsafe { self.engine.as_mut() };
        if !engine.core.is_away {
            self.may_have_missed = true;
            follow_affinity();
        } else if has_event && engine.absence.is_armed {
            return Wait::until(Instant::now() + WAKING);
        }
        let before = engine.core.work_done;
        let wait = self.work(engine, lock, has_event);
        pace.was_useful |= engine.core.work_done.wrapping_sub(before) >= ANSWER;
        wait
    }

    fn work(&mut self, engine: &mut Engine, lock: &Lock<Pace>, has_event: bool) -> Wait {
        let (end, mut has_worked) = (Instant::now() + SHIFT, false);
        self.may_have_missed |= has_event;
        let wait = loop {
            if engine.matcher.headroom.starved {
                break Wait::until(Instant::now() + REST);
            } else if engine.stand_in() > 0 {
                (has_worked, self.may_have_missed) = (true, true);
            } else {
                match engine.arm_for_stand_in() {
                    Ok(Some(deadline)) if !has_worked => return self.sleep(deadline),
                    Ok(Some(deadline)) => break self.sleep(deadline),
                    Ok(None) => {}
                    Err(error) => {
                        ucs::debug!("the stand-in polls, since it cannot sleep: {error}");
                        break Wait::until(Instant::now() + pace::LONGEST);
                    }
                }
            }
            if lock.is_wanted() || Instant::now() >= end {
                break Wait::until(Instant::now());
            }
        };
        engine.wake_worker();
        wait
    }

    fn sleep(&mut self, deadline: Option<Instant>) -> Wait {
        let second_look = std::mem::take(&mut self.may_have_missed).then(|| Instant::now() + SECOND_LOOK);
        deadline.into_iter().chain(second_look).min().map_or(Wait::READABLE, |at| Wait::READABLE.or_until(at))
    }
}

/// Keeps this thread to the CPUs that the process's main thread may use now.
fn follow_affinity() {
    if let Ok(cpus) = sched_getaffinity(Some(rustix::process::getpid()))
        && sched_getaffinity(None).is_ok_and(|ours| ours != cpus)
    {
        _ = sched_setaffinity(None, &cpus);
    }
}
