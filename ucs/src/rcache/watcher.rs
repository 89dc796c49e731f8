//! One user's share of the process's monitor. With the last, all pages are left to other userfaultfds again.

use std::ops::Range;

use super::journal::CAPACITY;
use super::monitor::Monitor;
use crate::Result;

/// Tells of changes to the pages that it has been asked to watch, and perhaps to others.
#[derive(Debug)]
pub struct Watcher(&'static Monitor);

impl Watcher {
    /// # Errors
    /// If this process may not watch its memory.
    pub fn new() -> Result<Self> {
        Monitor::start().inspect(|monitor| monitor.watched.lock().watchers += 1).map(Self)
    }

    /// `None` in a forked child.
    #[inline]
    pub(super) fn monitor(&self) -> Option<&'static Monitor> {
        self.0.is_current().then_some(self.0)
    }

    /// Where the next change will be among all that there have been, if every change so far is known. It is one system call.
    #[inline]
    pub fn settle(&self) -> Option<u64> {
        self.monitor().filter(|monitor| monitor.settle()).map(|monitor| monitor.journal.head())
    }

    /// Whether so much has changed since `position` that it is time to [`replay`](Self::replay), before any of it is lost.
    /// It makes no system call.
    #[inline]
    pub fn is_far_ahead_of(&self, position: u64) -> bool {
        self.0.journal.head().saturating_sub(position) > CAPACITY as u64 / 4
    }

    /// Watches `range`, after a [`settle`](Self::settle) that has succeeded.
    ///
    /// # Errors
    /// Why its pages cannot be watched.
    pub fn watch(&self, range: &Range<usize>) -> Result<()> {
        let mut watched = self.0.watched.lock();
        watched.catch_up(&self.0.journal);
        watched.watch(self.0.uffd.as_ref(), range)
    }

    /// Gives `changed` each range that has changed since `position`, and moves that on.
    pub fn replay(&self, position: &mut u64, mut changed: impl FnMut(Range<usize>)) {
        self.0
            .journal
            .replay(position, |change| changed(change.map_or(0..usize::MAX, |change| change.range)));
        // Before its changes are overwritten. Whoever has the lock has just done the same.
        if let Some(mut watched) = self.0.watched.try_lock() {
            watched.catch_up(&self.0.journal);
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let Some(Monitor { watched, uffd, journal, .. }) = self.monitor() else { return };
        let mut watched = watched.lock();
        watched.watchers -= 1;
        if let Some(uffd) = uffd.as_ref().filter(|_| watched.watchers == 0 && self.0.settle()) {
            watched.catch_up(journal);
            watched.release(uffd);
        }
    }
}
