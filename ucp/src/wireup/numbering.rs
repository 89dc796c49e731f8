//! The next number for a pair with each peer.
//!
//! It has to outlast the pairs, since the peer may not yet have seen the last one end. Nothing says when a peer has
//! gone for good, so only the peers that left last are remembered, and clients that come and go cost nothing.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

/// So many peers with no pair are remembered, and two more for each endpoint that the worker has had at once.
const LEAST_REMEMBERED: usize = 512;

/// Past so many runs of revoked numbers, those between them count as revoked too.
const MOST_RUNS: usize = 1024;

/// The peer's id, and the first number of the series.
pub(super) type Series = (u64, u64);

/// A set of numbers that may come to hold more than was added.
#[derive(Default)]
struct Runs(Vec<Range<u64>>);

impl Runs {
    fn insert(&mut self, number: u64) {
        let is_full = self.0.len() == MOST_RUNS;
        match self.0.last_mut() {
            Some(run) if is_full || (run.start..=run.end).contains(&number) || run.start == number + 1 => {
                *run = run.start.min(number)..run.end.max(number + 1);
            }
            _ => self.0.push(number..number + 1),
        }
    }

    fn contains(&self, number: u64) -> bool {
        self.0.iter().any(|run| run.contains(&number))
    }
}

#[derive(Default)]
struct Count {
    /// Every lower number has had its pair.
    next: u64,
    /// One more than the last number that this worker took for an endpoint of its own making.
    next_after_own: u64,
    /// Covers the numbers of the pairs whose peers were revoked before they had made a lane.
    revoked: Runs,
    /// Covers those of them that were closed by force.
    aborted: Runs,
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
    has_forgotten: bool,
}

impl Numbering {
    pub fn next(&self, series: Series) -> u64 {
        self.counts.get(&series).map_or(series.1, |count| count.next)
    }

    /// Takes up the count of a peer that may have been forgotten, at the `lowest` number for which it still has a pair.
    pub fn resume(&mut self, series: Series, lowest: u64) {
        if self.has_forgotten {
            self.counts.entry(series).or_insert(Count { next: lowest, ..Count::default() });
        }
    }

    /// Notes a new pair with `number`. The peer may use its endpoints in any order, so higher numbers can `have_pairs`.
    pub fn add(&mut self, series: Series, number: u64, have_pairs: impl Fn(u64) -> bool) {
        let count = self.counts.entry(series).or_insert(Count { next: series.1, ..Count::default() });
        (count.pairs, count.returned) = (count.pairs + 1, count.listed);
        while count.next == number || have_pairs(count.next) {
            count.next += 1;
        }
    }

    /// Notes that this worker has made the pair that it has just added.
    pub fn own(&mut self, series: Series, number: u64) {
        self.counts.get_mut(&series).expect("a pair that was added").next_after_own = number + 1;
    }

    /// Whether this worker's own connects have got past `number`. A lane of the peer's with it that finds no pair
    /// then comes after the user has closed this end.
    pub fn has_passed(&self, series: Series, number: u64) -> bool {
        self.counts.get(&series).is_some_and(|count| number < count.next_after_own)
    }

    /// Notes that the peer of the pair with `number` has been revoked, perhaps by a forced close.
    pub fn revoke(&mut self, series: Series, number: u64, is_forced: bool) {
        if let Some(count) = self.counts.get_mut(&series) {
            count.revoked.insert(number);
            if is_forced {
                count.aborted.insert(number);
            }
        }
    }

    /// Whether a pair that is no more may have been such a one.
    pub fn was_revoked(&self, series: Series, number: u64) -> bool {
        self.counts.get(&series).is_some_and(|count| count.revoked.contains(number))
    }

    /// The same, by a forced close.
    pub fn was_aborted(&self, series: Series, number: u64) -> bool {
        self.counts.get(&series).is_some_and(|count| count.aborted.contains(number))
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
                (0, false) => self.has_forgotten = self.counts.remove(&oldest).is_some(),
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
    fn a_new_peer_may_use_its_endpoints_in_any_order_after_others_were_forgotten() {
        let (mut numbering, series) = (Numbering { has_forgotten: true, ..Numbering::default() }, (1, 0));
        numbering.resume(series, 5);
        numbering.add(series, 6, |_| false);
        assert_eq!(numbering.next(series), 5);
        numbering.add(series, 5, |number| number == 6);
        assert_eq!(numbering.next(series), 7);
    }

    #[test]
    fn peers_that_have_left_are_forgotten_but_not_those_that_stay_or_come_back() {
        let (mut numbering, stays, returns) = (Numbering::default(), (0, 0), (1, 0));
        numbering.add(stays, 0, |_| false);
        for client in 2..10 * LEAST_REMEMBERED as u64 {
            for series in [(client, 0), returns] {
                numbering.add(series, numbering.next(series), |_| false);
                numbering.remove(series, 0);
            }
            assert_eq!((numbering.next(stays), numbering.next(returns)), (1, client - 1));
            assert!(numbering.counts.len() <= LEAST_REMEMBERED + 1);
        }
    }
}
