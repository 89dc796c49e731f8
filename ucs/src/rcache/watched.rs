//! Puts memory under the monitor's watch, and keeps the record of that.
//!
//! Only one userfaultfd can watch a page, so just the pages that are asked for are taken. That splits their mapping, so
//! once there are many, whole mappings are. The record saves asking the kernel what a mapping is, and is no proof: the
//! kernel is told of each new region's pages anyway.

use std::ops::Range;
use std::time::{Duration, Instant};

use rangemap::{RangeMap, RangeSet};

use super::journal::Journal;
use crate::sys::image;
use crate::sys::maps::{self, Mapping};
use crate::sys::uffd::Userfaultfd;
use crate::{Error, Result, Status};

/// No more ranges than this are split off their mappings.
const MOST_SPLITS: usize = 256;
/// For so long, a mapping that could not be watched is not looked at again, if that would take a scan.
const REFUSAL_HOLDS: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Watched {
    /// Each value is the range as it was first watched, which keeps neighbours from being joined into one entry.
    ranges: RangeMap<usize, Range<usize>>,
    /// The position in the journal up to which changes have been applied.
    applied: u64,
    /// Whether some ranges may be missing.
    has_lost_track: bool,
    /// The kernel does not join a new mapping to a watched neighbour, so each range may cost the process one.
    limit: usize,
    /// The mappings that have been found since that time not to be ours alone. `None` if a look at one takes no scan.
    refused: Option<(RangeSet<usize>, Instant)>,
    pub watchers: usize,
}

/// Whether `pages` need no watch where they are in a mapping of the program's file, which cannot have one. Its constants
/// never change. A static array may start on the last page of its data, but then goes on in memory that is watched.
fn is_static(mapping: &Mapping, pages: &Range<usize>) -> bool {
    let is_head =
        pages.start + rustix::param::page_size() == mapping.range.end && mapping.range.end < pages.end;
    !mapping.anonymous
        && !mapping.shared
        && (!mapping.writable || is_head)
        && image::program_has(&mapping.range)
}

/// Whether only this process can replace a mapping's pages. Truncating a file, punching a hole in shared memory and `shmdt`
/// send no event.
fn is_private(mapping: &Mapping) -> bool {
    let is_huge = || {
        maps::file_at(mapping.range.start).is_some_and(|path| path.as_os_str() == "/anon_hugepage (deleted)")
    };
    mapping.anonymous || (!mapping.shared && mapping.may_be_huge && is_huge())
}

impl Watched {
    pub fn new() -> Self {
        let allowed = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok();
        let allowed = allowed.and_then(|text| text.trim().parse().ok()).unwrap_or(65530_usize);
        let (ranges, applied, has_lost_track, watchers) = Default::default();
        Self {
            ranges,
            applied,
            has_lost_track,
            limit: allowed / 4,
            refused: (!maps::has_query()).then(|| (RangeSet::new(), Instant::now())),
            watchers,
        }
    }

    /// Forgets what may no longer be watched.
    pub fn catch_up(&mut self, journal: &Journal) {
        journal.replay(&mut self.applied, |change| match change {
            Some(change) if change.unmapped && !change.range.is_empty() => self.ranges.remove(change.range),
            Some(_) => {}
            None => self.has_lost_track |= !std::mem::take(&mut self.ranges).is_empty(),
        });
    }

    /// Has changes to the pages of `range` reach the journal. With no `uffd`, the program reports them.
    pub fn watch(&mut self, uffd: Option<&Userfaultfd>, range: &Range<usize>) -> Result<()> {
        let page = rustix::param::page_size();
        let pages = range.start / page * page..range.end.next_multiple_of(page);
        let shared = || Error::new(Status::Unsupported, "it is shared memory or a file");
        if let Some(refused) = self.refused.as_mut().filter(|(_, since)| since.elapsed() > REFUSAL_HOLDS) {
            *refused = (RangeSet::new(), Instant::now());
        }
        if self.ranges.gaps(&pages).next().is_none()
            && uffd.is_some_and(|uffd| uffd.watch(pages.clone()).is_ok())
        {
            return Ok(());
        } else if self.refused.as_ref().is_some_and(|(refused, _)| refused.overlaps(&pages)) {
            return Err(shared());
        }
        for mapping in
            maps::covering(pages.clone())?.into_iter().filter(|mapping| !is_static(mapping, &pages))
        {
            if !is_private(&mapping) {
                if let Some((refused, _)) = &mut self.refused {
                    let asked = pages.start..pages.end.min(mapping.range.end);
                    refused.insert(if mapping.shared { mapping.range } else { asked });
                }
                return Err(shared());
            } else if let Some(uffd) = uffd {
                self.watch_in(
                    uffd,
                    &mapping,
                    pages.start.max(mapping.range.start)..pages.end.min(mapping.range.end),
                )?;
            }
        }
        Ok(())
    }

    fn watch_in(&mut self, uffd: &Userfaultfd, mapping: &Mapping, part: Range<usize>) -> Result<()> {
        if self.ranges.len() >= self.limit {
            return Err(Error::new(Status::ExceedsLimit, "a quarter of vm.max_map_count is watched already"));
        }
        let may_split = self.ranges.len() < MOST_SPLITS && !self.has_lost_track;
        // Huge pages cannot be watched in part.
        let watched = if may_split && uffd.watch(part.clone()).is_ok() {
            part
        } else {
            let whole = mapping.range.clone();
            uffd.watch(whole.clone()).map_err(|cause| Error::os("userfaultfd", cause))?;
            // Allocators grow a heap into the inaccessible mapping after it. Unless that is watched too, each
            // step becomes a mapping of its own.
            match maps::covering(whole.end..whole.end + 1).as_deref() {
                Ok([next])
                    if next.anonymous
                        && !(next.readable || next.writable)
                        && uffd.watch(next.range.clone()).is_ok() =>
                {
                    whole.start..next.range.end
                }
                _ => whole,
            }
        };
        self.ranges.insert(watched.clone(), watched);
        Ok(())
    }

    /// Leaves all pages to others.
    pub fn release(&mut self, uffd: &Userfaultfd) {
        for (pages, _) in std::mem::take(&mut self.ranges) {
            if let Err(cause) = uffd.release(&pages) {
                crate::debug!("{pages:#x?} stays watched: {cause}");
            }
        }
    }
}
