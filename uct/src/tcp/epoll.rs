//! Finding the sockets that are ready, with as few system calls as the traffic allows.
//!
//! Each socket is either hot or in the epoll set. The few hot ones are tried each round, and are kept out of
//! the set so that their packets wake nobody. The set is polled each round while its sockets are in use, and
//! is otherwise left to the background thread, so that an idle round makes no system call.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use rustix::net::Shutdown;
use smallvec::SmallVec;
use ucs::Result;
use ucs::slots::SlotId;
use ucs::sys::background::Attention;
use ucs::sys::poller::{Interest, Poller};

use super::stream::Wire;
use crate::EpId;

/// With more hot sockets than this, one `epoll_wait` is cheaper than a `recv` on each.
const MAX_HOT: usize = 2;
/// Rounds with no traffic before a socket, or the set, is no longer looked at: some milliseconds.
const COOL_AFTER: u64 = 1 << 14;
/// An owner that slept within this many rounds will soon sleep again, and needs its sockets in the set.
const SLEEPY_FOR: u64 = 64;
/// The mailbox's key, which is no endpoint's.
const MAIL: u64 = 0;

/// How one socket is watched.
pub(super) struct Entry {
    /// What the set watches it for; nothing if it is hot.
    watched: Interest,
    last_used: u64,
}

pub(super) struct EpollSet {
    attention: Attention,
    poller: Poller,
    hot: SmallVec<[EpId; MAX_HOT]>,
    round: u64,
    /// `epoll_wait` is called in every round before this one.
    poll_until: u64,
    /// No socket becomes hot before this round, since the owner is likely to sleep again.
    sleepy_until: u64,
    /// Calls of `epoll_wait` and of `epoll_ctl`.
    pub waits: u64,
    pub changes: u64,
}

impl EpollSet {
    pub fn new(mailbox: impl AsFd) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(mailbox, MAIL, Interest::READ)?;
        let (attention, hot) = (Attention::new(&poller)?, SmallVec::new());
        Ok(Self { attention, poller, hot, round: 0, poll_until: 0, sleepy_until: 0, waits: 0, changes: 0 })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// Whether the background thread has seen something in the set.
    #[inline]
    pub fn is_alerted(&self) -> bool {
        self.attention.is_raised()
    }

    /// What [`is_alerted`](Self::is_alerted) loads.
    pub fn alert(&self) -> &AtomicBool {
        self.attention.flag()
    }

    /// Whether the next round must look even with no alert.
    pub fn is_busy(&self) -> bool {
        !self.hot.is_empty() || self.round < self.poll_until
    }

    pub fn add(&mut self, wire: &Wire) -> Result<Entry> {
        self.changes += 1;
        self.poller.add(&wire.link, wire.id.0.to_bits(), Interest::READ)?;
        self.poll_for(SLEEPY_FOR);
        Ok(Entry { watched: Interest::READ, last_used: self.round })
    }

    pub fn remove(&mut self, wire: &Wire, entry: &Entry) {
        if entry.watched.is_empty() {
            self.hot.retain(|id| *id != wire.id);
        } else {
            self.changes += 1;
            self.poller.remove(&wire.link);
        }
    }

    /// Starts a round: lists the sockets that may be ready, and says whether there is mail.
    #[inline]
    pub fn sweep(&mut self, ready: &mut Vec<(EpId, Interest)>) -> bool {
        ready.extend(self.hot.iter().map(|&id| (id, Interest::READ | Interest::WRITE)));
        let must_poll = self.round < self.poll_until;
        self.round += 1;
        (must_poll || self.is_alerted()) && self.poll(ready)
    }

    fn poll(&mut self, ready: &mut Vec<(EpId, Interest)>) -> bool {
        let mut has_mail = false;
        self.waits += 1;
        let found = self.poller.wait(Some(Duration::ZERO), |key, state| match key {
            MAIL => has_mail = true,
            key => ready.push((EpId(SlotId::from_bits(key)), state)),
        });
        if let Err(error) = &found {
            ucs::error!("tcp cannot hear from its peers: {error}");
        }
        if matches!(found, Ok(0)) && self.round >= self.poll_until && self.is_alerted() {
            self.changes += 1;
            self.attention.rearm();
        }
        has_mail
    }

    /// Notes that a socket is in use, and whether it waits for room to write.
    #[inline]
    pub fn touch(&mut self, wire: &Wire, entry: &mut Entry, is_blocked: bool) {
        entry.last_used = self.round;
        if !entry.watched.is_empty() {
            self.warm(wire, entry, is_blocked);
        }
    }

    fn warm(&mut self, wire: &Wire, entry: &mut Entry, is_blocked: bool) {
        if self.hot.len() < MAX_HOT && self.round >= self.sleepy_until {
            self.remove(wire, entry);
            entry.watched = Interest::empty();
            self.hot.push(wire.id);
        } else {
            self.poll_for(COOL_AFTER);
            self.watch(wire, entry, is_blocked);
        }
    }

    #[inline]
    pub fn has_cooled(&self, entry: &Entry) -> bool {
        entry.watched.is_empty() && self.round - entry.last_used > COOL_AFTER
    }

    /// Puts a socket in the set, if it is not there as it should be.
    pub fn watch(&mut self, wire: &Wire, entry: &mut Entry, is_blocked: bool) {
        let wanted = if is_blocked { Interest::READ | Interest::WRITE } else { Interest::READ };
        let key = wire.id.0.to_bits();
        let changed = match entry.watched {
            watched if watched == wanted => return,
            watched if watched.is_empty() => self.poller.add(&wire.link, key, wanted),
            _ => self.poller.modify(&wire.link, key, wanted),
        };
        self.changes += 1;
        match changed {
            Ok(()) => {
                self.hot.retain(|id| *id != wire.id);
                entry.watched = wanted;
            }
            // It stays where it was, and the next round finds it ended there.
            Err(error) => {
                ucs::warn!("the connection to {} is dropped: {error}", wire.link.address);
                wire.link.shut(Shutdown::Both);
            }
        }
    }

    pub fn hot(&self) -> SmallVec<[EpId; MAX_HOT]> {
        self.hot.clone()
    }

    /// Prepares for the owner to sleep on the set, and says whether it may: nothing is hot, and nothing ready.
    pub fn arm(&mut self) -> Result<bool> {
        self.sleepy_until = self.round + SLEEPY_FOR;
        // The owner wakes before the background thread has raised the alert.
        self.poll_for(SLEEPY_FOR);
        self.waits += 1;
        Ok(self.poller.wait(Some(Duration::ZERO), |_, _| ())? == 0 && self.hot.is_empty())
    }

    fn poll_for(&mut self, rounds: u64) {
        self.poll_until = self.poll_until.max(self.round + rounds);
    }
}
