//! The client side of a handshake: connect, send one blob, and receive one back.
//!
//! The outcome is reported once, unless the watch is dropped first. Time limits count only the time in which this
//! process ran.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use ucs::Result;
use ucs::sys::background::{Wait, Watch};

use super::blob::Incoming;
use super::liveness::{CHECKS_PER_TIMEOUT, SHORTEST_TIMEOUT};
use super::{Link, Outgoing};
use crate::seal::Seal;

/// Why no answer came.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unanswered {
    /// No connection was made.
    Unconnected(Errno),
    /// Something accepted the connection, and then gave no sound answer.
    Dropped(Errno),
}

pub(crate) struct Connector {
    pub link: Arc<Link>,
    /// Sealed.
    pub request: Vec<u8>,
    pub answer: &'static Seal,
    /// How long connecting may take.
    pub timeout: Duration,
    /// A shorter limit, for when there is another way to try.
    pub patience: Option<Duration>,
    /// How many of those the answer may take. An empty answer then means "wait": it lifts the limit, and another follows.
    pub answer_timeouts: Option<u32>,
}

struct Progress {
    link: Arc<Link>,
    request: Outgoing,
    answer: Incoming,
    /// When connecting began.
    started: Instant,
    patience: Option<Duration>,
    /// The request went out so late that the other side may have stopped waiting for it.
    is_late: bool,
    /// Time passes in ticks, and a stop of this process takes only one, however long it is.
    tick: Duration,
    next_tick: Instant,
    ticks: u32,
    answer_ticks: Option<u32>,
}

enum Step {
    Waiting(Wait),
    Over(Result<Vec<u8>, Unanswered>),
}

impl Connector {
    /// Gives `report` the answer's body, on this thread or the background one.
    pub fn start(
        self,
        report: impl Fn(Result<Vec<u8>, Unanswered>) + Send + 'static,
    ) -> Result<Option<Watch>> {
        let (now, tick) = (Instant::now(), self.timeout / CHECKS_PER_TIMEOUT);
        let mut progress = Progress {
            link: self.link.clone(),
            request: Outgoing::new(self.request),
            answer: Incoming::new(self.answer),
            started: now,
            patience: self.patience,
            is_late: false,
            tick,
            next_tick: now + tick,
            ticks: 0,
            answer_ticks: self.answer_timeouts.map(|timeouts| timeouts * CHECKS_PER_TIMEOUT),
        };
        let first = match self.link.connect() {
            Ok(()) => progress.step(),
            Err(cause) => Step::Over(Err(Unanswered::Unconnected(cause))),
        };
        let next = move |step| match step {
            Step::Waiting(wait) => Some(wait),
            Step::Over(outcome) => {
                report(outcome);
                None
            }
        };
        next(first).map(|wait| Watch::new(self.link, wait, move |_| next(progress.step()))).transpose()
    }
}

impl Progress {
    fn step(&mut self) -> Step {
        let step = match self.advance() {
            Err(Errno::CONNRESET | Errno::PIPE) if self.is_late && !self.answer.has_begun() => {
                self.start_again()
            }
            step => step,
        };
        step.unwrap_or_else(|cause| {
            let was_connected = self.request.has_begun() || matches!(cause, Errno::CONNRESET | Errno::PIPE);
            Step::Over(Err(if was_connected {
                Unanswered::Dropped(cause)
            } else {
                Unanswered::Unconnected(cause)
            }))
        })
    }

    fn start_again(&mut self) -> Result<Step, Errno> {
        self.request.rewind();
        self.started = Instant::now();
        self.link.reconnect()?;
        self.advance()
    }

    fn advance(&mut self) -> Result<Step, Errno> {
        let now = Instant::now();
        if !self.request.has_begun() {
            self.is_late = now - self.started >= SHORTEST_TIMEOUT;
        }
        if now >= self.next_tick {
            (self.ticks, self.next_tick) = (self.ticks.saturating_add(1), now + self.tick);
        }
        let wait = if !self.request.write(&self.link)? {
            Wait::WRITABLE
        } else if let Some(answer) = self.answer.read(&self.link)? {
            if !answer.is_empty() || self.answer_ticks.take().is_none() {
                return Ok(Step::Over(Ok(answer.to_vec())));
            }
            self.answer.restart();
            self.is_late = false;
            Wait::READABLE
        } else {
            Wait::READABLE
        };
        let give_up =
            self.patience.filter(|_| !self.request.has_begun()).map(|patience| self.started + patience);
        match if self.request.has_begun() { self.answer_ticks } else { Some(CHECKS_PER_TIMEOUT) } {
            _ if give_up.is_some_and(|at| now >= at) => Err(Errno::TIMEDOUT),
            Some(most) if self.ticks >= most => Err(Errno::TIMEDOUT),
            Some(_) => {
                Ok(Step::Waiting(wait.or_until(give_up.unwrap_or(self.next_tick).min(self.next_tick))))
            }
            None => Ok(Step::Waiting(wait)),
        }
    }
}
