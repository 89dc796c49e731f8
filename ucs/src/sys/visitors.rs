//! A shared page on which other processes say what they are touching, so that its owner can wait until they are out.
//!
//! A visitor takes a seat and names its target, and only then looks whether the target is still open. The owner closes
//! the target, and only then looks at the seats. A seat is a robust mutex, so the kernel frees that of a visitor who dies.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::Duration;

use super::memfd::{Mapping, Memfd};
use crate::{Result, Status};

/// How often the owner looks at a seat that it waits for.
const LOOK_EVERY: Duration = Duration::from_micros(20);

#[repr(C, align(64))]
struct Seat {
    lock: UnsafeCell<libc::pthread_mutex_t>,
    /// 0 while nobody touches anything.
    target: AtomicU64,
}

#[repr(C)]
struct Page {
    id: AtomicU64,
    seats: [Seat; 63],
}

/// A seat that this thread has taken.
struct Taken<'a>(&'a Seat);

impl Seat {
    fn try_take(&self) -> Option<Taken<'_>> {
        // SAFETY: the owner initialised the mutex before anyone could find the page.
        unsafe {
            match libc::pthread_mutex_trylock(self.lock.get()) {
                0 => {}
                libc::EOWNERDEAD => _ = libc::pthread_mutex_consistent(self.lock.get()),
                _ => return None,
            }
        }
        Some(Taken(self))
    }
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        // Release: pairs with the load in `wait_until_out`, after which the owner may reuse the target.
        self.0.target.store(0, Ordering::Release);
        // SAFETY: this thread has locked the mutex.
        unsafe { libc::pthread_mutex_unlock(self.0.lock.get()) };
    }
}

/// One process's mapping of such a page.
#[derive(Debug)]
pub struct Visitors(Mapping);

impl Visitors {
    /// A page that is known by `id`, and the file through which others [open](Self::open) it.
    ///
    /// # Errors
    /// If the process is out of descriptors or memory.
    pub fn new(id: u64) -> Result<(Self, Memfd)> {
        let file = Memfd::new("rucx-visitors", size_of::<Page>())?;
        let (visitors, mut attributes) = (Self(file.map(0, size_of::<Page>(), true)?), MaybeUninit::uninit());
        // SAFETY: the attributes are initialised first, and nobody else has the page yet.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            if visitors
                .page()
                .seats
                .iter()
                .any(|it| libc::pthread_mutex_init(it.lock.get(), attributes.as_ptr()) != 0)
            {
                return Err(Status::Unsupported.into());
            }
        }
        visitors.page().id.store(id, Ordering::Release);
        Ok((visitors, file))
    }

    /// The page `id`, which process `pid` has open as `fd`.
    ///
    /// # Errors
    /// If that cannot be opened, or is some other file.
    pub fn open(pid: u32, fd: i32, id: u64) -> Result<Self> {
        let file = Memfd::open_from(pid, fd)?;
        let visitors = Self(file.map(0, size_of::<Page>(), true)?);
        // Acquire: pairs with the Release in `new`.
        let is_it = file.len() == size_of::<Page>() && visitors.page().id.load(Ordering::Acquire) == id;
        if is_it { Ok(visitors) } else { Err(Status::InvalidAddress.into()) }
    }

    fn page(&self) -> &Page {
        // SAFETY: the mapping is as long as a page, and aligned. All of it is atomic words and cells.
        unsafe { &*self.0.span().as_ptr().cast() }
    }

    /// Runs `visit`, which has to look whether `target` is open before it touches that. `None` if no seat is free.
    pub fn visit<T>(&self, target: u64, visit: impl FnOnce() -> T) -> Option<T> {
        let seat = self.page().seats.iter().find_map(Seat::try_take)?;
        seat.0.target.store(target, Ordering::Relaxed);
        // SeqCst: pairs with the fence in `wait_until_out`. The owner sees the target, or the visitor sees it closed.
        fence(Ordering::SeqCst);
        Some(visit())
    }

    /// Waits until each visit to `target`, which has been closed, has ended or its process has died.
    pub fn wait_until_out(&self, target: u64) {
        // SeqCst: pairs with the fence in `visit`.
        fence(Ordering::SeqCst);
        for seat in &self.page().seats {
            while seat.target.load(Ordering::Acquire) == target && seat.try_take().is_none() {
                std::thread::sleep(LOOK_EVERY);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsFd, AsRawFd};
    use std::sync::atomic::AtomicBool;
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn the_owner_waits_for_a_visit_to_its_target_and_for_no_other() {
        let (owner, file) = Visitors::new(7).unwrap();
        let open = |id| Visitors::open(std::process::id(), file.as_fd().as_raw_fd(), id);
        assert!(open(8).is_err());
        let (theirs, has_left, (inside, entered)) =
            (open(7).unwrap(), AtomicBool::new(false), mpsc::channel());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                theirs.visit(1, || {
                    owner.wait_until_out(2);
                    inside.send(()).unwrap();
                    std::thread::sleep(Duration::from_millis(20));
                    has_left.store(true, Ordering::Relaxed);
                })
            });
            entered.recv().unwrap();
            owner.wait_until_out(1);
            assert!(has_left.load(Ordering::Relaxed));
        });
    }

    #[test]
    fn a_visitor_that_has_died_is_not_waited_for_and_its_seat_is_free() {
        let (visitors, _file) = Visitors::new(7).unwrap();
        let die_inside = |seat: usize| {
            let seat = visitors.page().seats[seat].try_take().unwrap();
            seat.0.target.store(1, Ordering::Relaxed);
            std::mem::forget(seat);
        };
        std::thread::scope(|scope| scope.spawn(|| (0..63).for_each(die_inside)).join().unwrap());
        visitors.wait_until_out(1);
        assert_eq!(visitors.visit(1, || 5), Some(5));
    }
}
