//! A queue from the background thread to one owner, who sees with one load that it is empty.
//!
//! The flag is up whenever there is mail, and stays up until the owner lowers it. The descriptor, if there is one, is
//! readable exactly while there is mail.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ucs::Result;
use ucs::sys::poller::Signal;

/// The room that an empty mailbox keeps, however long a burst it has held.
const IDLE_CAPACITY: usize = 16;

pub(crate) struct Mailbox<T> {
    /// Relaxed throughout: the lock publishes the mail, and the flag only says that it is worth taking.
    raised: AtomicBool,
    signal: Option<Signal>,
    /// The standard library's lock, which keeps no process-wide state that a fork could leave locked.
    queue: Mutex<VecDeque<T>>,
}

impl<T> Mailbox<T> {
    /// With `wakeup` it has a [descriptor](Self::fd).
    pub fn new(wakeup: bool) -> Result<Self> {
        Ok(Self {
            raised: false.into(),
            signal: wakeup.then(Signal::new).transpose()?,
            queue: Mutex::default(),
        })
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.signal.as_ref().map(AsFd::as_fd)
    }

    #[inline]
    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Relaxed)
    }

    /// What [`is_raised`](Self::is_raised) loads.
    pub fn flag(&self) -> &AtomicBool {
        &self.raised
    }

    /// Raises the flag with no mail, so that the owner looks when it next polls. It wakes nobody.
    #[cfg(feature = "ib")]
    pub fn raise(&self) {
        self.raised.store(true, Ordering::Relaxed);
    }

    /// Lowers the flag, unless there is mail.
    pub fn lower(&self) {
        let queue = self.lock();
        self.raised.store(!queue.is_empty(), Ordering::Relaxed);
    }

    pub fn len(&self) -> usize {
        self.lock().len()
    }

    /// Makes room for `more` items, and says whether there was memory for that.
    #[cfg(feature = "ib")]
    pub fn reserve(&self, more: usize) -> bool {
        super::reserve(&mut self.lock(), more)
    }

    pub fn post(&self, mail: T) {
        self.edit(|queue| {
            queue.push_back(mail);
            self.raised.store(true, Ordering::Relaxed);
        });
    }

    /// Takes the oldest item.
    pub fn take(&self) -> Option<T> {
        self.edit(VecDeque::pop_front)
    }

    /// Drops the items that `keep` refuses.
    pub fn retain(&self, keep: impl FnMut(&T) -> bool) {
        self.edit(|queue| queue.retain(keep));
    }

    fn edit<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut queue = self.lock();
        let had_mail = !queue.is_empty();
        let result = change(&mut queue);
        match (had_mail, !queue.is_empty()) {
            (false, true) => self.signal.iter().for_each(Signal::raise),
            (true, false) => {
                self.signal.iter().for_each(|signal| _ = signal.clear());
                queue.shrink_to(IDLE_CAPACITY);
            }
            _ => {}
        }
        result
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<T>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    #[test]
    fn the_descriptor_follows_the_mail_and_the_flag_outlasts_it() {
        let mailbox = Mailbox::new(true).unwrap();
        let state = || {
            let ready =
                poll(&mut [PollFd::new(&mailbox.fd().unwrap(), PollFlags::IN)], Some(&Timespec::default()));
            (mailbox.is_raised(), ready == Ok(1))
        };
        assert_eq!(state(), (false, false));
        (1..=3).for_each(|mail| mailbox.post(mail));
        assert_eq!(mailbox.take(), Some(1));
        mailbox.lower();
        assert_eq!(state(), (true, true));
        mailbox.retain(|&mail| mail != 2);
        assert_eq!((mailbox.take(), mailbox.take(), state()), (Some(3), None, (true, false)));
        mailbox.lower();
        assert_eq!(state(), (false, false));
    }
}
