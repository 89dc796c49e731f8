//! The next number for a pair with each peer.
//!
//! It has to outlast the pairs, since the peer may not yet have seen the last one end. Nothing says when a peer has
//! gone for good, so only the peers that left last are remembered, and clients that come and go cost nothing.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

/// So many peers with no pair are remembered, and two more for each endpoint that the worker has had at once.
const LEAST_REMEMBERED: usize = 512;

/// The peer's id, and the first number of the series.
pub(super) type Series = (u64, u64);

#[derive(Default)]
struct Count {
    next: u64,
    /// One more than the last number that this worker took for an endpoint of its own making.
    next_after_own: u64,
    /// Covers the numbers of the pairs that the user has closed by force.
    aborted: Range<u64>,
    /// How many of its pairs there are.
    pairs: usize,
    /// Whether it is in `departed`.
    listed: bool,
    /// Whether it has had a pair since it was listed.
    returned: bool,
}

#[derive(Default)]
pub(super) struct Numbering {
    counts: BTreeMap<Series, Count>,
    /// The series that have lost their last pair, the earliest first.
    departed: VecDeque<Series>,
}

impl Numbering {
    pub fn next(&self, series: Series) -> u64 {
        self.counts.get(&series).map_or(series.1, |count| count.next)
    }

    /// Notes a new pair with `number`.
    pub fn add(&mut self, series: Series, number: u64) {
        let count = self.counts.entry(series).or_default();
        (count.next, count.pairs, count.returned) =
            (count.next.max(number + 1), count.pairs + 1, count.listed);
    }

    /// Notes that this worker has made the pair that it has just added.
    pub fn own(&mut self, series: Series, number: u64) {
        self.counts.get_mut(&series).expect("a pair that was added").next_after_own = number + 1;
    }

    /// Whether this worker's own connects have got past `number`. The peer's lane with it then comes too late for its
    /// pair, which the peer is about to find ended.
    pub fn has_passed(&self, series: Series, number: u64) -> bool {
        self.counts.get(&series).is_some_and(|count| number < count.next_after_own)
    }

    /// Notes that the user has closed the pair with `number` by force.
    pub fn abort(&mut self, series: Series, number: u64) {
        if let Some(Count { aborted, .. }) = self.counts.get_mut(&series) {
            let start = if aborted.is_empty() { number } else { aborted.start.min(number) };
            *aborted = start..aborted.end.max(number + 1);
        }
    }

    /// Whether a pair that is no more may have been such a one.
    pub fn was_aborted(&self, series: Series, number: u64) -> bool {
        self.counts.get(&series).is_some_and(|count| count.aborted.contains(&number))
    }

    /// Notes the end of a pair, in a worker that has had `peak` endpoints at once.
    pub fn remove(&mut self, series: Series, peak: usize) {
        let count = self.counts.get_mut(&series).expect("a pair that was added");
        count.pairs -= 1;
        if count.pairs == 0 && !std::mem::replace(&mut count.listed, true) {
            self.departed.push_back(series);
        }
        while self.departed.len() > LEAST_REMEMBERED + 2 * peak
            && let Some(oldest) = self.departed.pop_front()
        {
            let count = self.counts.get_mut(&oldest).expect("a series that is listed");
            match (count.pairs, std::mem::take(&mut count.returned)) {
                (0, false) => _ = self.counts.remove(&oldest),
                (0, true) => self.departed.push_back(oldest),
                _ => count.listed = false,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_that_have_left_are_forgotten_but_not_those_that_stay_or_come_back() {
        let (mut numbering, stays, returns) = (Numbering::default(), (0, 0), (1, 0));
        numbering.add(stays, 0);
        for client in 2..10 * LEAST_REMEMBERED as u64 {
            for series in [(client, 0), returns] {
                numbering.add(series, numbering.next(series));
                numbering.remove(series, 0);
            }
            assert_eq!((numbering.next(stays), numbering.next(returns)), (1, client - 1));
            assert!(numbering.counts.len() <= LEAST_REMEMBERED + 1);
        }
    }
}
