//! When to ask a peer again, and when to give it up.
//!
//! One question serves for a lost packet, lost credit and a quiet peer alike. A peer is dead once it has been
//! silent for the timeout and several questions have gone unanswered, so our own pause never condemns it.

use super::Time;
use super::rtt::Rtt;

const SECOND: Time = 1_000_000_000;
/// A peer is not given up before this many questions in a row have gone unanswered.
const LEAST_QUESTIONS: u8 = 4;

/// The longest timeout of an interface that is closing, whose owner waits for it. A peer's background thread answers
/// within milliseconds, and a stopped peer's device still takes what is sent.
pub(super) const FAREWELL: Time = 2 * SECOND;

/// The times that all of an interface's connections go by.
#[derive(Clone, Copy, Debug)]
pub(in crate::ib::ud) struct Timing {
    pub timeout: Time,
    pub min_wait: Time,
}

impl Timing {
    /// How long an idle peer may be quiet before it is asked.
    pub fn keepalive(&self) -> Time {
        self.timeout / 4
    }
}

#[derive(Debug)]
pub(super) struct Liveness {
    pub rtt: Rtt,
    heard: Time,
    /// When the present wait began.
    since: Time,
    /// Questions since the last progress, and since the last sign of life.
    pub tries: u8,
    unanswered: u8,
}

impl Liveness {
    pub fn new(now: Time) -> Self {
        Self { rtt: Rtt::default(), heard: now, since: now, tries: 0, unanswered: 0 }
    }

    #[inline]
    pub fn heard(&mut self, now: Time) {
        (self.heard, self.unanswered) = (now, 0);
    }

    /// A wait begins, or what was waited for has moved.
    #[inline]
    pub fn restart(&mut self, now: Time) {
        (self.since, self.tries) = (now, 0);
    }

    pub fn asked(&mut self, now: Time) {
        self.since = now;
        self.tries = self.tries.saturating_add(1);
        self.unanswered = self.unanswered.saturating_add(1);
    }

    /// When the peer will have been silent for the timeout.
    #[inline]
    pub fn expiry(&self, timing: &Timing) -> Time {
        self.heard + timing.timeout
    }

    pub fn is_dead(&self, now: Time, timing: &Timing) -> bool {
        self.unanswered >= LEAST_QUESTIONS && now >= self.expiry(timing)
    }

    /// When to ask next, or to give up. `waiting` is whether the peer owes us anything.
    #[inline]
    pub fn deadline(&self, waiting: bool, timing: &Timing) -> Time {
        if !waiting && self.unanswered == 0 {
            return self.heard + timing.keepalive();
        }
        let wait =
            self.rtt.wait().max(timing.min_wait).saturating_mul(1 << self.tries.saturating_sub(1).min(30));
        let next = self.since + wait.min(timing.timeout / 16).clamp(1, SECOND);
        if self.unanswered >= LEAST_QUESTIONS { next.min(self.expiry(timing)) } else { next }
    }
}
