//! Where a side runs, so that a side which waits can tell that it is keeping its peer from running.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A core, and the thread that was last seen polling on it. All zeros is nowhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Seat {
    /// One more than the kernel's number.
    core: u32,
    /// Very likely different for any two threads of a host.
    thread: u32,
}

impl Seat {
    /// The calling thread's, which is in process `pid`. It takes no system call.
    pub(super) fn current(pid: u32) -> Self {
        thread_local!(static MARK: u8 = const { 0 });
        let place = MARK.with(|mark| std::ptr::from_ref(mark).addr());
        // SAFETY: it has no requirements. It fails with -1, which becomes nowhere.
        let core = unsafe { libc::sched_getcpu() }.wrapping_add(1);
        Self { core: core as u32, thread: (place >> 12) as u32 ^ pid.reverse_bits() }
    }

    /// Whether the two threads have to take turns.
    pub(super) fn competes_with(self, other: Self) -> bool {
        self.core != 0 && self.core == other.core && self.thread != other.thread
    }
}

/// A side's seat, in shared memory. Relaxed: it is only advice.
#[repr(transparent)]
pub(super) struct SharedSeat(AtomicU64);

impl SharedSeat {
    pub(super) fn get(&self) -> Seat {
        let word = self.0.load(Relaxed);
        Seat { core: word as u32, thread: (word >> 32) as u32 }
    }

    /// Leaves the line in the peer's cache unless the seat has changed.
    pub(super) fn set(&self, seat: Seat) {
        if self.get() != seat {
            self.0.store(u64::from(seat.thread) << 32 | u64::from(seat.core), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_thread_on_the_same_known_core_competes() {
        let seat = |core, thread| Seat { core, thread };
        assert!(seat(1, 7).competes_with(seat(1, 8)));
        assert!(!seat(1, 7).competes_with(seat(1, 7)));
        assert!(!seat(1, 7).competes_with(seat(2, 8)));
        assert!(!seat(0, 7).competes_with(seat(0, 0)));
    }

    #[test]
    fn a_thread_differs_from_its_siblings_and_from_its_copy_in_a_forked_child() {
        let thread = |pid| Seat::current(pid).thread;
        assert_eq!(thread(1), thread(1));
        assert_ne!(thread(1), thread(2));
        assert_ne!(thread(1), std::thread::spawn(move || thread(1)).join().unwrap());
    }
}
