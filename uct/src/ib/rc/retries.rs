//! When to repeat unanswered datagrams, and when to give up. It does no I/O and reads no clock.
//!
//! Each entry is either removed by its owner, or reported as expired exactly once.

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use ucs::time::{Backoff, TimerId, Timers};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

struct Entry<T> {
    value: T,
    timer: TimerId,
    backoff: Backoff,
    /// When its patience started.
    since: Instant,
}

/// What is due.
pub(super) enum Due<'a, T> {
    /// Send it, for the first time or again.
    Send(&'a T),
    /// It has been removed.
    Expired(u64, T),
}

/// Things that wait for an answer, each under a number.
pub(super) struct Retries<T> {
    entries: HashMap<u64, Entry<T>>,
    timers: Timers<u64>,
    patience: Duration,
}

impl<T> Retries<T> {
    pub fn new(patience: Duration) -> Self {
        Self { entries: HashMap::new(), timers: Timers::default(), patience }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn contains(&self, key: u64) -> bool {
        self.entries.contains_key(&key)
    }

    pub fn get_mut(&mut self, key: u64) -> Option<&mut T> {
        self.entries.get_mut(&key).map(|entry| &mut entry.value)
    }

    /// Whether there is memory for the table to take another entry.
    pub fn reserve(&mut self) -> bool {
        self.entries.try_reserve(1).is_ok() && self.timers.try_reserve(1)
    }

    /// Adds `value` under a new key. It is due at once.
    pub fn insert(&mut self, key: u64, value: T, now: Instant) {
        let backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE.min(self.patience / 16));
        self.entries.insert(key, Entry { value, timer: self.timers.set(now, key), backoff, since: now });
    }

    pub fn remove(&mut self, key: u64) -> Option<T> {
        let entry = self.entries.remove(&key)?;
        self.timers.cancel(entry.timer);
        // Handshakes come in bursts, whose memory would otherwise outweigh that of their idle endpoints.
        if self.entries.is_empty() {
            self.entries.shrink_to_fit();
            self.timers = Timers::default();
        }
        Some(entry.value)
    }

    /// When something is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.deadline()
    }

    /// The next thing that is due. `heard` tells when an entry's peer last answered another one: a peer that is
    /// working through a backlog is not given up on.
    pub fn due(&mut self, now: Instant, heard: impl FnOnce(&T) -> Option<Instant>) -> Option<Due<'_, T>> {
        let (due, &key) = self.timers.peek_due(now)?;
        let entry = self.entries.get_mut(&key)?;
        // Time in which this process did not run says nothing about the peer.
        entry.since += now - due;
        let end = entry.since.max(heard(&entry.value).unwrap_or(entry.since)) + self.patience;
        if now >= end {
            return self.remove(key).map(|value| Due::Expired(key, value));
        }
        let entry = self.entries.get_mut(&key)?;
        let pause = entry.backoff.next_pause();
        // The key is random, so it spreads out the retries of a burst.
        self.timers.reset(entry.timer, end.min(now + pause + pause * u32::from(key as u8) / 512));
        Some(Due::Send(&entry.value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often one entry is sent, and how long it lasts, if its peer was last heard after `heard`.
    fn run(heard: Option<Duration>) -> (u32, Duration) {
        let (start, mut retries, mut sends) = (Instant::now(), Retries::new(Duration::from_secs(4)), 0);
        retries.insert(0, (), start);
        loop {
            let now = retries.deadline().unwrap();
            match retries.due(now, |()| heard.map(|after| start + after)).unwrap() {
                Due::Send(()) => sends += 1,
                Due::Expired(..) => {
                    assert_eq!((retries.len(), retries.deadline()), (0, None));
                    return (sends, now - start);
                }
            }
        }
    }

    #[test]
    fn an_entry_is_repeated_with_back_off_until_its_patience_ends() {
        assert_eq!(run(None), (19, Duration::from_secs(4)));
    }

    #[test]
    fn a_turn_that_comes_late_uses_up_no_patience() {
        let (start, mut retries) = (Instant::now(), Retries::new(Duration::from_secs(4)));
        retries.insert(0, (), start);
        assert!(matches!(retries.due(start + Duration::from_secs(60), |()| None), Some(Due::Send(()))));
    }

    #[test]
    fn patience_starts_again_when_the_peer_answers_another_entry() {
        assert_eq!(run(Some(Duration::from_secs(3))).1, Duration::from_secs(7));
    }
}
