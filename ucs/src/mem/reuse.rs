//! Telling whether long copies go to memory that is in the caches, from how soon the same bytes are written again.
//!
//! A plain store first reads its line. Where that has to come from memory, [`stream`](cache::stream) is faster by a half.

use std::sync::LazyLock;

use super::{Copier, Span, cache};

/// A shorter copy gains less than the fence after it costs.
const LEAST: usize = 8 << 10;
/// What was written so many bytes ago has left the caches.
const CACHED: usize = 24 << 20;

/// It follows one byte at a time.
#[derive(Debug, Default)]
pub struct Reuse {
    /// That byte's address, and how much has been written since.
    sample: Option<(usize, usize)>,
    is_cold: bool,
}

impl Reuse {
    /// Notes a copy to `target`, and gives what to make it with if that is not [`copy`](super::copy).
    #[inline]
    pub fn copier(&mut self, target: Span) -> Option<Copier> {
        static PAYS: LazyLock<bool> = LazyLock::new(cache::is_amd);
        (target.len() >= LEAST && self.note(target) && *PAYS).then_some(cache::stream)
    }

    /// Says whether `target` is likely to be cold.
    fn note(&mut self, target: Span) -> bool {
        self.sample = match self.sample {
            None => Some((target.address() + target.len() / 2, 0)),
            Some((address, since))
                if since < CACHED && !(target.address()..target.end()).contains(&address) =>
            {
                Some((address, since + target.len()))
            }
            Some((_, since)) => {
                self.is_cold = since >= CACHED;
                None
            }
        };
        self.is_cold
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the last 1,000 of 4,000 copies are taken to be cold, if they go round so many MiB.
    fn cold(reuse: &mut Reuse, mebibytes: usize) -> usize {
        let target = |index: usize| {
            Span::new(std::ptr::without_provenance_mut((index << 16) % (mebibytes << 20)), 1 << 16)
        };
        (0..4000).filter(|&index| reuse.note(target(index)) && index >= 3000).count()
    }

    #[test]
    fn only_memory_that_outgrows_the_caches_is_cold() {
        let reuse = &mut Reuse::default();
        assert_eq!([1, 256, 16, 32, 4].map(|size| cold(reuse, size)), [0, 1000, 0, 1000, 0]);
    }
}
