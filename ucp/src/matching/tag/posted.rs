//! Receives that are posted and not yet matched.
//!
//! Of all the receives that fit a message, the one posted first wins, whatever its mask. New receives join a
//! plain queue, whose head usually matches. When a search would be long, the whole queue moves into
//! [groups](super::groups).

use super::SCAN_LIMIT;
use super::groups::Groups;
use super::line::Line;
use crate::core::RequestId;
use crate::dt::{Room, Sink};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Receive {
    /// With no bits outside `mask`.
    pub tag: u64,
    pub mask: u64,
    pub request: RequestId,
    /// While this is there, `request` is only reserved.
    pub plain: Option<Plain>,
}

impl Receive {
    #[inline(always)]
    pub fn fits(&self, tag: u64) -> bool {
        tag & self.mask == self.tag
    }
}

/// All there is to know of a receive into contiguous memory, until a message needs more than a copy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plain {
    pub cookie: u64,
    pub room: Room,
}

impl Plain {
    #[inline]
    pub fn of(sink: Sink<'_>, cookie: u64) -> Option<Self> {
        sink.cursor.room().filter(|_| sink.region.is_none()).map(|room| Self { cookie, room })
    }
}

#[derive(Default)]
pub(crate) struct PostedReceives {
    /// All younger than those in `index`.
    recent: Line<Receive>,
    index: Groups,
    /// Grows whenever a message looks for its receive, and so numbers the messages in the order of their arrival.
    pub arrivals: u64,
}

impl PostedReceives {
    #[inline(always)]
    pub fn push(&mut self, tag: u64, mask: u64, request: RequestId, plain: Option<Plain>) {
        self.recent.push(Receive { tag: tag & mask, mask, request, plain });
    }

    /// Makes room for a [`push`](Self::push), and says whether there was memory for that.
    #[inline(always)]
    pub fn try_reserve(&mut self) -> bool {
        self.recent.try_reserve()
    }

    /// As [`push`](Self::push) for the request that `reserve` gives, if that moves and allocates nothing.
    #[inline(always)]
    pub fn push_with(
        &mut self,
        tag: u64,
        mask: u64,
        plain: Plain,
        reserve: impl FnOnce() -> Option<RequestId>,
    ) -> Option<RequestId> {
        let make = || Some(Receive { tag: tag & mask, mask, request: reserve()?, plain: Some(plain) });
        Some(self.recent.push_with(make)?.request)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.index.is_empty()
    }

    pub fn len(&self) -> usize {
        self.recent.len() + self.index.len()
    }

    /// The receive that was posted first, unless only the index knows which that is.
    #[inline]
    pub fn oldest(&self) -> Option<&Receive> {
        self.recent.front().filter(|_| self.index.is_empty())
    }

    /// Takes out [that one](Self::oldest) for a message, and says whether it was the last.
    #[inline]
    pub fn drop_oldest(&mut self) -> bool {
        self.arrivals += 1;
        self.recent.advance(1);
        self.recent.is_empty()
    }

    /// Takes the receive that a message with `tag` goes to.
    #[inline]
    pub fn take(&mut self, tag: u64) -> Option<Receive> {
        self.arrivals += 1;
        if self.index.is_empty() && self.recent.front()?.fits(tag) {
            return Some(self.recent.remove(0));
        }
        self.search(tag)
    }

    #[inline(never)]
    fn search(&mut self, tag: u64) -> Option<Receive> {
        self.index
            .take(tag)
            .or_else(|| self.take_recent(|receive| receive.fits(tag), |index| index.take(tag)))
    }

    /// Takes `request` out, if it is here.
    pub fn remove(&mut self, request: RequestId) -> Option<Receive> {
        self.index
            .remove(request)
            .or_else(|| self.take_recent(|receive| receive.request == request, |index| index.remove(request)))
    }

    fn take_recent(
        &mut self,
        wanted: impl Fn(&Receive) -> bool,
        indexed: impl FnOnce(&mut Groups) -> Option<Receive>,
    ) -> Option<Receive> {
        if let Some(position) = self.recent.iter().take(SCAN_LIMIT).position(&wanted) {
            return Some(self.recent.remove(position));
        }
        if self.recent.len() <= SCAN_LIMIT {
            return None;
        }
        let moved = self.recent.iter().take_while(|&&receive| self.index.try_insert(receive)).count();
        self.recent.advance(moved);
        // Those for which there was no memory are still in the queue.
        indexed(&mut self.index).or_else(|| Some(self.recent.remove(self.recent.iter().position(wanted)?)))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Receive> {
        self.index.iter().chain(self.recent.iter())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use ucs::slots::{SlotId, Slots};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_first_receive_that_fits_wins(steps in prop::collection::vec((0..8, 0u64..256, any::<u8>()), 0..600), few: bool) {
            let (mut posted, mut model, mut ops) = (PostedReceives::default(), Vec::new(), Slots::default());
            for (action, tag, mask) in steps {
                let mask = if few { [!0, !0, 0b11_1100, 0b00_1111][usize::from(mask % 4)] } else { u64::from(mask) | 1 << (tag % 8) };
                let gone = match action {
                    0..5 => {
                        let request = RequestId::from_bits(ops.insert(()).to_bits());
                        posted.push(tag, mask, request, None);
                        model.push((tag, mask, request));
                        None
                    }
                    5 => model.get(tag as usize).map(|&(_, _, request)| (tag as usize, posted.remove(request).map(|it| it.request))),
                    _ => {
                        let (expected, taken) = (model.iter().position(|(it, mask, _)| (it ^ tag) & mask == 0), posted.take(tag).map(|it| it.request));
                        prop_assert_eq!(expected.is_some(), taken.is_some());
                        expected.map(|position| (position, taken))
                    }
                };
                if let Some((position, taken)) = gone {
                    let (_, _, request) = model.remove(position);
                    prop_assert_eq!(taken, Some(request));
                    prop_assert!(posted.remove(request).is_none());
                    ops.remove(SlotId::from_bits(request.to_bits()));
                }
                prop_assert_eq!(posted.iter().count(), model.len());
            }
        }
    }
}
