//! The cache against a list that is searched from end to end.

use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::replaced::{Way, replace};
use super::*;
use crate::support::{Pages, alone, page, seeded};

const PAGES: usize = 12;
/// Requests are in quarters of a page.
const PARTS: usize = 4;

#[derive(Clone, Debug)]
enum Step {
    Get { start: usize, len: usize, access: Access, mode: bool, hold: bool },
    Replace { page: usize, way: Way },
    LetGo,
    MakeRoom { parts: usize },
}

fn step() -> impl Strategy<Value = Step> {
    let access = prop::sample::select(vec![READ, READ, WRITE, OFFER, WRITE | OFFER]);
    let way = prop::sample::select(vec![Way::MapFixed, Way::Munmap, Way::DontNeed, Way::Hook]);
    let get = (0..PAGES * PARTS, 1..8_usize, access, prop::bool::weighted(0.1), prop::bool::weighted(0.2));
    prop_oneof![
        16 => get.prop_map(|(start, len, access, mode, hold)| {
            Step::Get { start, len: len.min(PAGES * PARTS - start), access, mode, hold }
        }),
        2 => (0..PAGES, way).prop_map(|(page, way)| Step::Replace { page, way }),
        1 => Just(Step::LetGo),
        1 => (1..8_usize).prop_map(|parts| Step::MakeRoom { parts }),
    ]
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    range: Range<usize>,
    access: Access,
    mode: bool,
    held: bool,
}

impl Entry {
    fn overlaps(&self, range: &Range<usize>) -> bool {
        self.range.start < range.end && range.start < self.range.end
    }

    fn clashes(&self, other: &Self) -> bool {
        (self.access, self.mode) == (other.access, other.mode) && self.overlaps(&other.range)
    }

    fn serves(&self, other: &Self) -> bool {
        let holds = self.range.start <= other.range.start && other.range.end <= self.range.end;
        holds && self.access.contains(other.access) && self.mode == other.mode
    }
}

#[derive(Default)]
struct Model {
    /// Least recently used first.
    entries: Vec<Entry>,
    max_regions: usize,
    max_bytes: usize,
    counts: [u64; 4],
}

const HITS: usize = 0;
const MISSES: usize = 1;
const MERGES: usize = 2;
const EVICTIONS: usize = 3;

impl Model {
    fn bytes(&self) -> usize {
        self.entries.iter().map(|entry| entry.range.len()).sum()
    }

    /// Checks that `got` is a right answer to `wanted`, and notes it.
    fn get(&mut self, wanted: &Entry, mut got: Entry) {
        assert!(got.serves(wanted));
        if self.entries.iter().any(|entry| entry.serves(wanted)) {
            let is_it = |entry: &Entry| *entry == Entry { held: entry.held, ..got.clone() };
            got.held |= self.entries.remove(self.entries.iter().position(is_it).unwrap()).held;
            self.entries.push(got);
            self.counts[HITS] += 1;
            return;
        }
        self.counts[MISSES] += 1;
        let parts = || self.entries.iter().filter(|entry| entry.clashes(wanted)).chain([wanted]);
        let merged = parts().map(|part| part.range.start).min().unwrap()
            ..parts().map(|part| part.range.end).max().unwrap();
        let range = if merged.len() <= self.max_bytes { merged } else { wanted.range.clone() };
        assert_eq!(got, Entry { range, ..wanted.clone() });
        if got.range.len() > self.max_bytes || self.max_regions == 0 {
            return;
        }
        self.counts[MERGES] += self.entries.iter().filter(|entry| got.serves(entry)).count() as u64;
        self.entries.retain(|entry| !got.serves(entry) && !got.clashes(entry));
        self.entries.push(got);
        while self.entries.len() > self.max_regions || self.bytes() > self.max_bytes {
            self.entries.remove(0);
            self.counts[EVICTIONS] += 1;
        }
    }

    fn make_room(&mut self, bytes: usize) -> bool {
        let before = self.bytes();
        while before - self.bytes() < bytes
            && let Some(idle) = self.entries.iter().position(|entry| !entry.held)
        {
            self.entries.remove(idle);
            self.counts[EVICTIONS] += 1;
        }
        self.bytes() < before
    }
}

fn run(steps: &[Step], max_regions: usize, max_parts: usize) {
    let part = page() / PARTS;
    let mut model = Model { max_regions, max_bytes: max_parts * part, ..Model::default() };
    let limits = [max_regions.to_string(), model.max_bytes.to_string()];
    let cache =
        cache_on(Device::default(), &[("RCACHE_MAX_REGIONS", &limits[0]), ("RCACHE_MAX_SIZE", &limits[1])]);
    // The pages at the end are for requests that only bring the cache up to date.
    let memory = Pages::new(PAGES + 1 + max_parts / PARTS);
    let addresses = |span: Span| span.address()..span.end();
    let mut held = Vec::new();

    for (number, step) in steps.iter().enumerate() {
        match *step {
            Step::Get { start, len, access, mode, hold } => {
                let span = memory.0.slice(start * part, len * part);
                // SAFETY: the device only reads, and the region lies in `memory`.
                let (region, now) = unsafe {
                    let region = cache.get(span, access, mode).unwrap();
                    let now = region.span().as_slice();
                    (region, now)
                };
                assert!(region.bytes == now, "stale bytes");
                let wanted = Entry { range: addresses(span), access, mode, held: hold };
                model.get(
                    &wanted,
                    Entry { range: addresses(region.span()), access: region.access(), ..wanted },
                );
                held.extend(hold.then_some(region));
            }
            Step::Replace { page, way } => {
                let span = memory.pages(page, 1);
                replace(span, way);
                // SAFETY: the page is mapped again.
                unsafe { span.as_mut_slice() }.fill(number as u8);
                model.entries.retain(|entry| !entry.overlaps(&addresses(span)));
                // Too large to be cached.
                get(&cache, memory.pages(PAGES, 1 + max_parts / PARTS), READ);
                model.counts[MISSES] += 1;
            }
            Step::LetGo => {
                held.clear();
                model.entries.iter_mut().for_each(|entry| entry.held = false);
            }
            Step::MakeRoom { parts } => {
                assert_eq!(cache.make_room(parts * part), model.make_room(parts * part))
            }
        }
        let counters = cache.counters();
        assert_eq!([counters.hits, counters.misses, counters.merges, counters.evictions], model.counts);
        assert_eq!((counters.regions, counters.bytes), (model.entries.len(), model.bytes()));
    }
    drop(held);
    assert_eq!(locked(&cache), model.bytes());
}

#[test]
fn the_cache_answers_as_a_plain_list_would() {
    alone(|| {
        let cases = (prop::collection::vec(step(), 1..120), 0..24_usize, 4..120_usize);
        let check = |(steps, max_regions, max_parts): (Vec<_>, _, _)| {
            run(&steps, max_regions, max_parts);
            Ok(())
        };
        TestRunner::new(seeded(200)).run(&cases, check).unwrap();
    });
}
