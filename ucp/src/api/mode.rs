//! Thread modes: what a worker's handles share its state through.
//!
//! Each lets one thread in at a time, and panics rather than deadlocks if that thread asks again.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use parking_lot::lock_api::ReentrantMutex;
use parking_lot::{RawMutex, RawThreadId};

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

/// What a worker in mode `M` can keep as a handler: anything for [`Single`], and otherwise what is `Send`.
pub trait Fits<M: Mode>: Confined<M> {}

impl<M: Mode, T: Confined<M>> Fits<M> for T {}

/// Boxes a handler as its mode keeps it.
pub trait Confined<M: Mode> {
    fn into_handler<A>(self) -> M::Handler<A>
    where
        Self: FnMut(A) + Sized + 'static;

    fn into_once<A>(self) -> M::Once<A>
    where
        Self: FnOnce(A) + Sized + 'static;
}

pub trait Sharing {
    /// Whether other threads may use the worker.
    const THREADS: bool;
    type Pointer<T>: Clone + Deref<Target = T> + From<T>;
    type Lock<T>;
    type Handler<A>: FnMut(A);
    type Once<A>: FnOnce(A);

    fn new_lock<T>(value: T) -> Self::Lock<T>;
    fn lock<T, R>(lock: &Self::Lock<T>, body: impl FnOnce(&mut T) -> R) -> R;
}

/// Declares a mode's pointer, its lock, how to reach the `RefCell` in that, and what its handlers have to be.
macro_rules! modes {
    ($($mode:ident: $pointer:ident, $lock:ty, |$it:ident| $cell:expr, threads: $threads:literal $(, $send:ident)?;)*) => {$(
        impl Mode for $mode {}

        impl Sharing for $mode {
            const THREADS: bool = $threads;
            type Pointer<T> = $pointer<T>;
            type Lock<T> = $lock;
            type Handler<A> = Box<dyn FnMut(A) $(+ $send)?>;
            type Once<A> = Box<dyn FnOnce(A) $(+ $send)?>;

            fn new_lock<T>(value: T) -> $lock {
                RefCell::new(value).into()
            }

            #[inline(always)]
            fn lock<T, R>($it: &$lock, body: impl FnOnce(&mut T) -> R) -> R {
                body(&mut $cell.try_borrow_mut().unwrap_or_else(|_| reentered()))
            }
        }

        impl<F $(: $send)?> Confined<$mode> for F {
            fn into_handler<A>(self) -> <$mode as Sharing>::Handler<A>
            where
                Self: FnMut(A) + 'static,
            {
                Box::new(self)
            }

            fn into_once<A>(self) -> <$mode as Sharing>::Once<A>
            where
                Self: FnOnce(A) + 'static,
            {
                Box::new(self)
            }
        }
    )*};
}

/// A lock that nobody sleeps on, so that a plain store releases it.
type Spin = spin::mutex::SpinMutex<(), spin::Yield>;

modes! {
    Single: Rc, RefCell<T>, |cell| cell, threads: false;
    Serialized: Arc, ReentrantMutex<Spin, RawThreadId, RefCell<T>>, |lock| lock.lock(), threads: true, Send;
    Multi: Arc, ReentrantMutex<RawMutex, RawThreadId, RefCell<T>>, |lock| lock.lock(), threads: true, Send;
}

#[cold]
fn reentered() -> ! {
    panic!("a worker cannot be used from inside its own Pack or Unpack")
}
