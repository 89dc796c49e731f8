//! Thread modes: what a worker's handles share its state through.
//!
//! Each lets one caller in at a time, and panics rather than deadlocks if that caller asks again.
#![allow(unsafe_code)]

use std::cell::{RefCell, UnsafeCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::ReentrantMutex;

/// Which threads may use a [`Worker`](crate::Worker) and its handles: [`Single`], [`Serialized`] or [`Multi`].
#[doc(alias = "ucs_thread_mode_t")]
pub trait Mode: Sharing + Copy + Default + Send + Sync + 'static {}

/// One thread only. Nothing is `Send`, and no call takes a lock or an atomic instruction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Single;

/// Any thread, one at a time. Each call takes one atomic instruction. Calls that do overlap are safe, and spin.
#[derive(Clone, Copy, Debug, Default)]
pub struct Serialized;

/// Any threads at once. Handles and futures are `Send` and `Sync`, and each call takes a lock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Multi;

impl Mode for Single {}
impl Mode for Serialized {}
impl Mode for Multi {}

/// What a worker in mode `M` can keep as a handler: anything for [`Single`], and otherwise what is `Send`.
pub trait Fits<M: Mode>: Confined<M> {}

impl<M: Mode, T: Confined<M>> Fits<M> for T {}

pub trait Confined<M> {}

impl<T> Confined<Single> for T {}
impl<T: Send> Confined<Serialized> for T {}
impl<T: Send> Confined<Multi> for T {}

pub trait Sharing {
    /// Whether other threads may use the worker.
    const THREADS: bool;
    type Shared<T>: Clone;

    fn share<T>(value: T) -> Self::Shared<T>;
    fn lock<T, R>(shared: &Self::Shared<T>, body: impl FnOnce(&mut T) -> R) -> R;
}

impl Sharing for Single {
    const THREADS: bool = false;
    type Shared<T> = Rc<RefCell<T>>;

    fn share<T>(value: T) -> Self::Shared<T> {
        Rc::new(RefCell::new(value))
    }

    #[inline(always)]
    fn lock<T, R>(shared: &Self::Shared<T>, body: impl FnOnce(&mut T) -> R) -> R {
        body(&mut shared.try_borrow_mut().unwrap_or_else(|_| reentered()))
    }
}

impl Sharing for Multi {
    const THREADS: bool = true;
    type Shared<T> = Arc<ReentrantMutex<RefCell<T>>>;

    fn share<T>(value: T) -> Self::Shared<T> {
        Arc::new(ReentrantMutex::new(RefCell::new(value)))
    }

    #[inline(always)]
    fn lock<T, R>(shared: &Self::Shared<T>, body: impl FnOnce(&mut T) -> R) -> R {
        body(&mut shared.lock().try_borrow_mut().unwrap_or_else(|_| reentered()))
    }
}

impl Sharing for Serialized {
    const THREADS: bool = true;
    type Shared<T> = Arc<Baton<T>>;

    fn share<T>(value: T) -> Self::Shared<T> {
        Arc::new(Baton { holder: AtomicUsize::new(0), value: UnsafeCell::new(value) })
    }

    #[inline(always)]
    fn lock<T, R>(shared: &Self::Shared<T>, body: impl FnOnce(&mut T) -> R) -> R {
        let _held = Held::take(&shared.holder);
        // SAFETY: this thread holds the baton, and did not before.
        body(unsafe { &mut *shared.value.get() })
    }
}

/// A lock that nobody sleeps on, so that a plain store releases it.
pub struct Baton<T> {
    /// The thread that has it, or 0.
    holder: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder touches the value.
unsafe impl<T: Send> Sync for Baton<T> {}

struct Held<'a>(&'a AtomicUsize);

impl<'a> Held<'a> {
    #[inline(always)]
    fn take(holder: &'a AtomicUsize) -> Self {
        thread_local!(static MARK: u8 = const { 0 });
        let me = MARK.with(|mark| std::ptr::from_ref(mark).addr());
        // Acquire: pairs with the Release in `drop`.
        while let Err(other) = holder.compare_exchange(0, me, Ordering::Acquire, Ordering::Relaxed) {
            if other == me {
                reentered();
            }
            std::thread::yield_now();
        }
        Self(holder)
    }
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: pairs with the Acquire in `take`.
        self.0.store(0, Ordering::Release);
    }
}

#[cold]
fn reentered() -> ! {
    panic!("a worker cannot be used from inside its own Pack or Unpack")
}
