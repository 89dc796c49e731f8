//! The calling side of a handshake: connect, say one blob, and hear one back.
//!
//! The outcome is reported once, unless the watch is dropped first.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use ucs::Result;
use ucs::sys::background::{Wait, Watch};

use super::blob::Incoming;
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

pub(crate) struct Dial {
    pub link: Arc<Link>,
    /// Sealed.
    pub question: Vec<u8>,
    pub answer: &'static Seal,
    pub connect_within: Duration,
    pub answer_within: Option<Duration>,
}

struct Progress {
    link: Arc<Link>,
    question: Outgoing,
    answer: Incoming,
    connect_by: Instant,
    answer_by: Option<Instant>,
}

enum Step {
    Waiting(Wait),
    Over(Result<Vec<u8>, Unanswered>),
}

impl Dial {
    /// Gives `report` the answer's body, on this thread or the background one.
    pub fn start(
        self,
        report: impl Fn(Result<Vec<u8>, Unanswered>) + Send + 'static,
    ) -> Result<Option<Watch>> {
        let now = Instant::now();
        let mut progress = Progress {
            link: self.link.clone(),
            question: Outgoing::new(self.question),
            answer: Incoming::new(self.answer),
            connect_by: now + self.connect_within,
            answer_by: self.answer_within.map(|patience| now + patience),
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
        self.advance().unwrap_or_else(|cause| {
            let was_connected = self.question.has_begun() || matches!(cause, Errno::CONNRESET | Errno::PIPE);
            Step::Over(Err(if was_connected {
                Unanswered::Dropped(cause)
            } else {
                Unanswered::Unconnected(cause)
            }))
        })
    }

    fn advance(&mut self) -> Result<Step, Errno> {
        let wait = if !self.question.write(&self.link)? {
            Wait::WRITABLE
        } else if let Some(answer) = self.answer.read(&self.link)? {
            return Ok(Step::Over(Ok(answer.to_vec())));
        } else {
            Wait::READABLE
        };
        match if self.question.has_begun() { self.answer_by } else { Some(self.connect_by) } {
            Some(deadline) if deadline <= Instant::now() => Err(Errno::TIMEDOUT),
            Some(deadline) => Ok(Step::Waiting(wait.or_until(deadline))),
            None => Ok(Step::Waiting(wait)),
        }
    }
}
