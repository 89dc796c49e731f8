//! When an endpoint is worth a [queue pair on demand](super::on_demand), and how many a worker has given out.
//!
//! Nothing here sends a message or reads a clock. An endpoint that is refused asks less and less often, and a worker that
//! has no room looks through its endpoints only now and then.

use std::time::{Duration, Instant};

use ucs::time::Backoff;

use crate::core::{EndpointCounters, EndpointId};

/// An endpoint is busy if it makes a [run of posts](crate::core::Endpoints::touch) within this time. It has gone quiet if it
/// has had less traffic than [`QUIET`] in each such time, counting a message and a page alike.
const PERIOD: Duration = Duration::from_secs(1);
const QUIET: u64 = 64;
/// The first and the longest pause before an endpoint asks again. The first also parts two searches for a quiet one.
const PAUSES: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(4));

/// How busy an endpoint has been, and when it may next ask for a queue pair.
pub(super) struct Activity {
    /// When it last made a run of posts.
    last_run: Option<Instant>,
    pauses: Backoff,
    next_try: Option<Instant>,
    /// Its traffic so far at some time, and whether it had gone quiet by then.
    sample: Option<(u64, Instant, bool)>,
}

impl Default for Activity {
    fn default() -> Self {
        Self { last_run: None, pauses: Backoff::new(PAUSES.0, PAUSES.1), next_try: None, sample: None }
    }
}

impl Activity {
    /// Notes a run of posts, and says whether that makes it busy.
    pub fn note_run(&mut self, now: Instant) -> bool {
        self.last_run.replace(now).is_some_and(|then| now - then < PERIOD)
    }

    /// Says whether it may ask now, and if so starts the next pause.
    pub fn try_asking(&mut self, now: Instant) -> bool {
        let is_due = self.next_try.is_none_or(|at| now >= at);
        if is_due {
            self.next_try = Some(now + self.pauses.next_pause());
        }
        is_due
    }

    /// The first call only takes a sample to compare with.
    pub fn has_gone_quiet(&mut self, counters: &EndpointCounters, now: Instant) -> bool {
        let traffic = [counters.sent(), counters.received()]
            .iter()
            .map(|it| it.messages + it.bytes / 4096)
            .sum::<u64>();
        let (before, then, was_quiet) = self.sample.get_or_insert((traffic, now, false));
        let periods = ((now - *then).as_nanos() / PERIOD.as_nanos()) as u64;
        if periods > 0 {
            (*was_quiet, *before, *then) = (traffic - *before < QUIET * periods, traffic, now);
        }
        *was_quiet && traffic - *before < QUIET
    }

    /// Has it count as quiet only after another whole period.
    pub fn restart_sample(&mut self) {
        self.sample = None;
    }
}

/// The endpoints of a worker that hold a place for a queue pair, and some that have done.
#[derive(Default)]
pub(super) struct QueuePairs {
    holders: Vec<EndpointId>,
    next_search: Option<Instant>,
}

impl QueuePairs {
    pub fn add(&mut self, id: EndpointId) {
        if !self.holders.contains(&id) {
            self.holders.push(id);
        }
    }

    /// How many places are taken. It forgets the endpoints that no longer hold one.
    pub fn count(&mut self, holds_place: impl Fn(EndpointId) -> bool) -> usize {
        self.holders.retain(|&id| holds_place(id));
        self.holders.len()
    }

    /// The endpoints among which to look for a quiet one, or none if that has been done lately.
    pub fn search(&mut self, now: Instant) -> &[EndpointId] {
        if self.next_search.is_some_and(|at| now < at) {
            return &[];
        }
        self.next_search = Some(now + PAUSES.0);
        &self.holders
    }
}
