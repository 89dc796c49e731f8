//! Keeps an exiting process until its interfaces have delivered the sends that they reported complete.
//!
//! All interfaces wait at the same time, and each is still usable afterwards, since other threads run on.

use std::sync::{Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use ucs::sys::exit::Hook;

use super::verbs::Process;

/// An interface's part in an exit.
pub(super) trait Deliver: Send + Sync {
    /// Takes one step, and says whether anything is left to wait for. `first` is true of the first step.
    fn deliver(&self, first: bool) -> bool;
}

fn interfaces() -> MutexGuard<'static, Vec<(Process, Weak<dyn Deliver>)>> {
    static ALL: Mutex<Vec<(Process, Weak<dyn Deliver>)>> = Mutex::new(Vec::new());
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has `interface` deliver when this process exits, unless it is gone by then.
pub(super) fn register(interface: Weak<dyn Deliver>) {
    static HOOK: Hook = Hook::new(deliver_all);
    let mut all = interfaces();
    if all.len() == all.capacity() {
        all.retain(|(_, interface)| interface.strong_count() > 0);
    }
    all.push((Process::current(), interface));
    HOOK.register();
}

fn deliver_all() {
    let mut left = interfaces().clone();
    left.retain(|(maker, _)| maker.is_current());
    for step in 0_u64.. {
        left.retain(|(_, interface)| {
            interface.upgrade().is_some_and(|interface| interface.deliver(step == 0))
        });
        if left.is_empty() {
            break;
        }
        thread::sleep(Duration::from_millis(1));
    }
}
