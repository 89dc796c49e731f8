//! When to ask a peer again, and when to give it up.
//!
//! A *question* is a packet that the peer must answer: a hello, a welcome, a probe or a close.
//!
//! One probe serves for a lost packet, lost credit and a quiet peer alike. Only time in which this process ran
//! counts as the peer's silence, and silence ends a connection only if something waits for the peer.

use super::Time;
use super::rtt::Rtt;

const SECOND: Time = 1_000_000_000;
/// A peer is not given up before this many questions in a row have gone unanswered.
const LEAST_QUESTIONS: u8 = 4;
/// A packet is not taken to be undeliverable before it has been sent again this often.
const LEAST_RESENDS: u8 = 12;

/// The longest that a close is repeated, and the timeout of a peer that has said that it is exiting.
pub(super) const FAREWELL: Time = SECOND;
/// How often a close is sent. The peer may be gone, having had an earlier one whose answer was lost.
const FAREWELL_TRIES: u8 = 8;

/// The times that all of an interface's connections go by.
#[derive(Clone, Copy, Debug)]
pub(in crate::ib::ud) struct Timing {
    pub timeout: Time,
    pub min_wait: Time,
}

/// What we want from the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    Nothing,
    /// Its answer to our close or exit, which we can do without.
    Farewell,
    /// A handshake, an acknowledgement or credit. The oldest packet has been sent again this often.
    Answer {
        resends: u8,
    },
}

/// What to do at a deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Ask,
    /// The farewell has been repeated often enough.
    StopAsking,
    /// Tell the owner of the silence, and keep the connection.
    Silent,
    Dead,
    /// The peer answers, but one packet has not reached it for the timeout.
    Undeliverable,
}

#[derive(Debug)]
pub(super) struct Liveness {
    pub rtt: Rtt,
    /// When the peer's silence began, and when the oldest packet was first sent again.
    heard: Time,
    stuck: Time,
    /// When the present wait began.
    since: Time,
    /// Questions since the last progress, and since the last sign of life or report of silence.
    pub tries: u8,
    unanswered: u8,
    /// How often this silence has been reported.
    reports: u8,
    /// The peer has said that its process is exiting, so its silence can only mean that it is gone.
    pub peer_exits: bool,
    /// Spreads out the questions of connections that began to wait together. It changes with each question.
    jitter: u32,
}

impl Liveness {
    /// `seed` is random.
    pub fn new(now: Time, seed: u32) -> Self {
        Self {
            rtt: Rtt::default(),
            heard: now,
            stuck: now,
            since: now,
            tries: 0,
            unanswered: 0,
            reports: 0,
            peer_exits: false,
            jitter: seed,
        }
    }

    #[inline]
    pub fn heard(&mut self, now: Time) {
        (self.heard, self.unanswered, self.reports) = (now, 0, 0);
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
        self.jitter = self.jitter.wrapping_mul(0x2c92_77b5).wrapping_add(0xac56_4b05);
    }

    /// Starts the time within which the oldest packet has to get through.
    pub fn stuck_from(&mut self, now: Time) {
        self.stuck = now;
    }

    /// Whether the silence that was last reported still lasts.
    pub fn is_silent(&self) -> bool {
        self.reports > 0
    }

    /// Whether the last question is so old that the peer may have forgotten its answer.
    pub fn is_outdated(&self, now: Time, timing: &Timing) -> bool {
        now - self.since > timing.timeout / 2
    }

    #[inline]
    fn timeout(&self, timing: &Timing) -> Time {
        if self.peer_exits { timing.timeout.min(FAREWELL) } else { timing.timeout }
    }

    /// When the peer will have been silent for the timeout.
    #[inline]
    pub fn expiry(&self, timing: &Timing) -> Time {
        self.heard + self.timeout(timing)
    }

    /// Up to a quarter of `time`.
    #[inline]
    fn spread(&self, time: Time) -> Time {
        time / 1024 * Time::from(self.jitter >> 24)
    }

    /// When [`judge`](Self::judge) is next due.
    #[inline]
    pub fn deadline(&self, need: Need, timing: &Timing) -> Time {
        let (timeout, up_to) = (self.timeout(timing), |time| time - self.spread(time));
        let (resends, longest) = match need {
            Need::Nothing if self.unanswered == 0 && self.reports == 0 => {
                return self.heard + up_to(timeout / 4);
            }
            Need::Nothing if self.unanswered == 0 => {
                return self.since + up_to((timeout / 16) << self.reports.min(3));
            }
            Need::Nothing => (0, SECOND),
            Need::Farewell => (0, FAREWELL / Time::from(FAREWELL_TRIES)),
            Need::Answer { resends } => (resends, SECOND),
        };
        let doublings = self.tries.saturating_sub(1).saturating_add(resends.saturating_sub(1)).min(30);
        let wait = self.rtt.wait().max(timing.min_wait).min(SECOND) << doublings;
        let next = self.since + (wait + self.spread(wait)).min(up_to(longest.min(timeout / 16))).max(1);
        if self.unanswered >= LEAST_QUESTIONS { next.min(self.expiry(timing)) } else { next }
    }

    /// Takes account of a timer that ran `late`. A long delay means that this process did not run, as when a whole
    /// job is suspended, and is not held against the peer.
    pub fn excuse(&mut self, now: Time, late: Time, timing: &Timing) {
        if late > timing.timeout / 8 {
            self.stuck = now.min(self.stuck + late);
            if self.unanswered == 0 || self.reports > 0 {
                (self.heard, self.unanswered) = (now, 0);
            } else {
                self.heard = now.min(self.heard + late);
            }
        }
    }

    /// What to do now that the [`deadline`](Self::deadline) has come.
    pub fn judge(&mut self, now: Time, need: Need, timing: &Timing) -> Verdict {
        if self.reports > 0 && need != Need::Nothing {
            // The peer may have come back since it was last asked, so what now waits for it gets the whole timeout.
            self.heard(self.since);
        }
        let timed_out = self.unanswered >= LEAST_QUESTIONS && now >= self.expiry(timing);
        match need {
            Need::Farewell if timed_out || self.tries >= FAREWELL_TRIES => Verdict::StopAsking,
            Need::Nothing if !self.peer_exits && (timed_out || self.reports > 0 && self.unanswered > 0) => {
                (self.since, self.unanswered, self.reports) = (now, 0, self.reports.saturating_add(1));
                Verdict::Silent
            }
            _ if timed_out => Verdict::Dead,
            Need::Answer { resends: LEAST_RESENDS.. }
                if self.unanswered == 0 && now >= self.stuck + timing.timeout =>
            {
                Verdict::Undeliverable
            }
            _ => Verdict::Ask,
        }
    }
}
