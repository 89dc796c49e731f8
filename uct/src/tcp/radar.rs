//! Finding the sockets that are ready, with as few system calls as the traffic allows.
//!
//! Each socket is either hot or in the epoll set. The few hot ones are tried each round, and are kept out of
//! the set so that their packets wake nobody. The set is asked each round while its sockets are in use, and
//! is otherwise left to the background thread, so that an idle round makes no system call.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::net::Shutdown;
use smallvec::SmallVec;
use ucs::Result;
use ucs::slots::SlotId;
use ucs::sys::background::Attention;
use ucs::sys::poller::{Interest, Poller};

use super::stream::Wire;
use crate::EpId;

/// Past so many, one `epoll_wait` is cheaper than a `recv` on each.
const MAX_HOT: usize = 2;
/// Rounds with no traffic before a socket, or the set, is no longer looked at: some milliseconds.
const COOL_AFTER: u64 = 1 << 14;
/// An owner that slept within so many rounds will soon sleep again, and needs its sockets in the set.
const SLEEPY_FOR: u64 = 64;
/// The mailbox's key, which is no endpoint's.
const MAIL: u64 = 0;

/// One socket's place.
pub(super) struct Seat {
    /// What the set watches it for; nothing if it is hot.
    watched: Interest,
    last_used: u64,
}

pub(super) struct Radar {
    attention: Attention,
    poller: Poller,
    hot: SmallVec<[EpId; MAX_HOT]>,
    round: u64,
    /// The set is asked in every round before this one.
    watchful_until: u64,
    sleepy_until: u64,
    /// Calls of `epoll_wait` and of `epoll_ctl`.
    pub waits: u64,
    pub changes: u64,
}

impl Radar {
    pub fn new(mailbox: impl AsFd) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(mailbox, MAIL, Interest::READ)?;
        let (attention, hot) = (Attention::new(&poller)?, SmallVec::new());
        Ok(Self {
            attention,
            poller,
            hot,
            round: 0,
            watchful_until: 0,
            sleepy_until: 0,
            waits: 0,
            changes: 0,
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// Whether the background thread has seen something in the set.
    #[inline(always)]
    pub fn is_alerted(&self) -> bool {
        self.attention.is_raised()
    }

    /// Whether the next round must look even with no alert.
    pub fn is_busy(&self) -> bool {
        !self.hot.is_empty() || self.round < self.watchful_until
    }

    pub fn add(&mut self, wire: &Wire) -> Result<Seat> {
        self.changes += 1;
        self.poller.add(&wire.link, wire.id.0.to_bits(), Interest::READ)?;
        self.be_watchful(SLEEPY_FOR);
        Ok(Seat { watched: Interest::READ, last_used: self.round })
    }

    pub fn remove(&mut self, wire: &Wire, seat: &Seat) {
        if seat.watched.is_empty() {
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
        let is_watchful = self.round < self.watchful_until;
        self.round += 1;
        (is_watchful || self.is_alerted()) && self.ask(ready)
    }

    fn ask(&mut self, ready: &mut Vec<(EpId, Interest)>) -> bool {
        let mut has_mail = false;
        self.waits += 1;
        let found = self.poller.wait(Some(Duration::ZERO), |key, state| match key {
            MAIL => has_mail = true,
            key => ready.push((EpId(SlotId::from_bits(key)), state)),
        });
        if let Err(error) = &found {
            ucs::error!("tcp cannot hear from its peers: {error}");
        }
        if matches!(found, Ok(0)) && self.round >= self.watchful_until && self.is_alerted() {
            self.changes += 1;
            self.attention.rearm();
        }
        has_mail
    }

    /// Notes that a socket is in use, and whether it waits for room to write.
    #[inline(always)]
    pub fn touch(&mut self, wire: &Wire, seat: &mut Seat, is_blocked: bool) {
        seat.last_used = self.round;
        if !seat.watched.is_empty() {
            self.warm(wire, seat, is_blocked);
        }
    }

    fn warm(&mut self, wire: &Wire, seat: &mut Seat, is_blocked: bool) {
        if self.hot.len() < MAX_HOT && self.round >= self.sleepy_until {
            self.remove(wire, seat);
            seat.watched = Interest::empty();
            self.hot.push(wire.id);
        } else {
            self.be_watchful(COOL_AFTER);
            self.watch(wire, seat, is_blocked);
        }
    }

    #[inline]
    pub fn has_cooled(&self, seat: &Seat) -> bool {
        seat.watched.is_empty() && self.round - seat.last_used > COOL_AFTER
    }

    /// Puts a socket in the set, if it is not there as it should be.
    pub fn watch(&mut self, wire: &Wire, seat: &mut Seat, is_blocked: bool) {
        let wanted = if is_blocked { Interest::READ | Interest::WRITE } else { Interest::READ };
        let key = wire.id.0.to_bits();
        let changed = match seat.watched {
            watched if watched == wanted => return,
            watched if watched.is_empty() => self.poller.add(&wire.link, key, wanted),
            _ => self.poller.modify(&wire.link, key, wanted),
        };
        self.changes += 1;
        match changed {
            Ok(()) => {
                self.hot.retain(|id| *id != wire.id);
                seat.watched = wanted;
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
        self.be_watchful(SLEEPY_FOR);
        self.waits += 1;
        Ok(self.poller.wait(Some(Duration::ZERO), |_, _| ())? == 0 && self.hot.is_empty())
    }

    fn be_watchful(&mut self, rounds: u64) {
        self.watchful_until = self.watchful_until.max(self.round + rounds);
    }
}
