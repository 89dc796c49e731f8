//! Where a side runs, so that a side which waits can tell that it is keeping its peer from running.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A core, and the thread that was last seen polling on it. All zeros is nowhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Location {
    /// One more than the kernel's number.
    core: u32,
    /// Very likely different for any two threads of a host.
    thread: u32,
}

impl Location {
    /// The calling thread's, whose process has this number. It takes no system call.
    pub(super) fn current(process: u32) -> Self {
        thread_local!(static MARK: u8 = const { 0 });
        let place = MARK.with(|mark| std::ptr::from_ref(mark).addr());
        // SAFETY: it has no requirements. It fails with -1, which becomes nowhere.
        let core = unsafe { libc::sched_getcpu() }.wrapping_add(1);
        Self { core: core as u32, thread: (place >> 12) as u32 ^ process.reverse_bits() }
    }

    /// Whether the two threads have to take turns.
    pub(super) fn competes_with(self, other: Self) -> bool {
        self.core != 0 && self.core == other.core && self.thread != other.thread
    }
}

/// A side's location, in shared memory. Relaxed: it is only advice.
#[repr(transparent)]
pub(super) struct SharedLocation(AtomicU64);

impl SharedLocation {
    pub(super) fn get(&self) -> Location {
        let word = self.0.load(Relaxed);
        Location { core: word as u32, thread: (word >> 32) as u32 }
    }

    /// Leaves the line in the peer's cache unless the location has changed.
    pub(super) fn set(&self, location: Location) {
        if self.get() != location {
            self.0.store(u64::from(location.thread) << 32 | u64::from(location.core), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_thread_on_the_same_known_core_competes() {
        let location = |core, thread| Location { core, thread };
        assert!(location(1, 7).competes_with(location(1, 8)));
        assert!(!location(1, 7).competes_with(location(1, 7)));
        assert!(!location(1, 7).competes_with(location(2, 8)));
        assert!(!location(0, 7).competes_with(location(0, 0)));
    }

    #[test]
    fn a_thread_differs_from_its_siblings_and_from_its_copy_in_a_forked_child() {
        let thread = |pid| Location::current(pid).thread;
        assert_eq!(thread(1), thread(1));
        assert_ne!(thread(1), thread(2));
        assert_ne!(thread(1), std::thread::spawn(move || thread(1)).join().unwrap());
    }
}
