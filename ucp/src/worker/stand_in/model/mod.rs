//! The lock's own code on loom's memory, under each order of events that the memory model allows.
//!
//! Loom reports two sides in the engine at once, or one that does not see what the other did there, as a data race.

#[allow(clippy::duplicate_mod, dead_code, reason = "it is compiled on other primitives here")]
#[path = "../lock.rs"]
mod lock;

mod sync {
    use std::cell::Cell;
    use std::sync::atomic::Ordering;

    pub use loom::sync::atomic::AtomicBool;
    pub use loom::sync::{Mutex, MutexGuard};

    /// Loom leaves a store unordered with an exchange that has read the value before it, which the memory model does not.
    /// So here a store is a swap.
    pub struct AtomicU8(loom::sync::atomic::AtomicU8);

    impl AtomicU8 {
        pub fn new(value: u8) -> Self {
            Self(value.into())
        }

        pub fn store(&self, value: u8, order: Ordering) {
            self.0.swap(value, order);
        }
    }

    impl std::ops::Deref for AtomicU8 {
        type Target = loom::sync::atomic::AtomicU8;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    // Loom runs all of a model's threads on the one that started it.
    std::thread_local!(pub static HAS_FENCES: Cell<bool> = const { Cell::new(true) });

    /// Together the two act as full fences do.
    pub fn light_fence() {
        if HAS_FENCES.get() {
            loom::sync::atomic::fence(Ordering::SeqCst);
        }
    }

    pub use light_fence as heavy_fence;
}

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lock::Lock;
use loom::cell::UnsafeCell;

/// Runs two calls of a worker against four looks of its stand-in, and returns in how many runs that had the engine.
fn model() -> usize {
    let claims = Arc::new(AtomicUsize::new(0));
    let counter = claims.clone();
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        let shared = Rc::new((Lock::new(()), UnsafeCell::new(())));
        let (theirs, counter) = (shared.clone(), counter.clone());
        let stand_in = loom::thread::spawn(move || {
            for _ in 0..4 {
                if let Ok(_turn) = theirs.0.claim() {
                    theirs.1.with_mut(|_| ());
                    counter.fetch_add(1, Ordering::Relaxed);
                }
            }
        });
        let (lock, engine) = &*shared;
        // A short path gives up, and leaves the waiting to the general one.
        if lock.enter() {
            engine.with_mut(|_| ());
        }
        lock.leave();
        for _ in 0..2 {
            if !lock.enter() {
                drop(lock.take_back());
            }
            engine.with_mut(|_| ());
            lock.leave();
        }
        stand_in.join().unwrap();
    });
    claims.load(Ordering::Relaxed)
}

#[test]
fn the_worker_and_its_stand_in_never_share_the_engine() {
    assert!(model() > 0);
}

#[test]
fn a_lull_does_not_outlast_a_turn_of_the_stand_in() {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(|| {
        let shared = Rc::new((Lock::new(()), UnsafeCell::new(()), std::cell::Cell::new(false)));
        let theirs = shared.clone();
        shared.0.leave_lulled();
        let stand_in = loom::thread::spawn(move || {
            for _ in 0..3 {
                if let Ok(_turn) = theirs.0.claim() {
                    theirs.1.with_mut(|_| theirs.2.set(true));
                }
            }
        });
        let (lock, engine, was_used) = &*shared;
        for _ in 0..2 {
            if lock.is_lulled() {
                if lock.enter() {
                    engine.with_mut(|_| assert!(!was_used.get()));
                    lock.leave_lulled();
                } else {
                    lock.leave();
                }
            }
        }
        stand_in.join().unwrap();
    });
}

#[test]
#[should_panic = "Causality violation"]
fn without_the_fences_they_do() {
    sync::HAS_FENCES.set(false);
    model();
}
