//! Puts memory under the monitor's watch without using up the process's mappings.
//!
//! Watching part of a mapping would split it, so only whole ones are watched. The record of them saves
//! asking the kernel where they end, and is no proof: the kernel is told of each new region's pages anyway.

use std::ops::Range;

use parking_lot::Mutex;
use rangemap::RangeMap;

use super::monitor::Monitor;
use crate::sys::maps;
use crate::{Error, Result, Status};

#[derive(Debug)]
pub(super) struct Watched {
    /// Each value is the range as it was first watched, which keeps neighbours from being joined into one entry.
    mappings: Mutex<RangeMap<usize, Range<usize>>>,
    /// The kernel does not join a new mapping to a watched neighbour, so each may cost the process one.
    limit: usize,
}

impl Watched {
    pub fn new() -> Self {
        let allowed = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok();
        let allowed = allowed.and_then(|text| text.trim().parse().ok()).unwrap_or(65530_usize);
        Self { mappings: Mutex::default(), limit: allowed / 4 }
    }

    /// Makes sure that any change to the pages of `range` reaches the journal.
    pub fn watch(&self, monitor: &Monitor, range: &Range<usize>) -> Result<()> {
        let watch = |pages| monitor.uffd.watch(pages).map_err(|cause| Error::os("userfaultfd", cause));
        if self.mappings.lock().get_key_value(&range.start).is_some_and(|(known, _)| range.end <= known.end) {
            let page = rustix::param::page_size();
            return watch(range.start / page * page..range.end.next_multiple_of(page));
        }

        let covering = maps::covering(range.clone())?;
        if !covering.iter().all(|mapping| mapping.anonymous) {
            // Truncating the file, from any process, replaces the pages and sends no event.
            return Err(Error::new(Status::Unsupported, "it is shared memory or a file"));
        }
        let mut whole = covering[0].range.start..covering[covering.len() - 1].range.end;
        if self.mappings.lock().len() >= self.limit {
            return Err(Error::new(Status::ExceedsLimit, "a quarter of vm.max_map_count is watched already"));
        }
        watch(whole.clone())?;
        // Allocators grow a heap into the inaccessible mapping after it. Unless that is watched too, each
        // step becomes a mapping of its own.
        if let Ok([next]) = maps::covering(whole.end..whole.end + 1).as_deref()
            && next.anonymous
            && !(next.readable || next.writable)
            && watch(next.range.clone()).is_ok()
        {
            whole.end = next.range.end;
        }
        self.mappings.lock().insert(whole.clone(), whole);
        Ok(())
    }

    /// Notes that `range` may no longer be watched.
    pub fn forget(&self, range: &Range<usize>) {
        if !range.is_empty() {
            self.mappings.lock().remove(range.clone());
        }
    }
}
