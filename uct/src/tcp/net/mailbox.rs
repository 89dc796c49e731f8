//! News from the background thread for one owner.
//!
//! The flag is up, and the descriptor readable, exactly while there is mail.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ucs::Result;
use ucs::sys::poller::Signal;

use super::lock;

pub(crate) struct Mailbox<T> {
    has_mail: AtomicBool,
    signal: Signal,
    queue: Mutex<VecDeque<T>>,
}

impl<T> Mailbox<T> {
    pub fn new() -> Result<Self> {
        Ok(Self { has_mail: false.into(), signal: Signal::new()?, queue: Mutex::default() })
    }

    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        // Relaxed: the mail itself is behind the lock.
        self.has_mail.load(Ordering::Relaxed)
    }

    pub fn len(&self) -> usize {
        lock(&self.queue).len()
    }

    pub fn post(&self, mail: T) {
        self.edit(|queue| queue.push_back(mail));
    }

    pub fn edit<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut queue = lock(&self.queue);
        let had_mail = !queue.is_empty();
        let result = change(&mut queue);
        self.has_mail.store(!queue.is_empty(), Ordering::Relaxed);
        match (had_mail, !queue.is_empty()) {
            (false, true) => self.signal.raise(),
            (true, false) => {
                self.signal.clear();
                // A burst of connections leaves no room behind for each.
                queue.shrink_to(16);
            }
            _ => {}
        }
        result
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}
