//! Receives that are posted and not yet matched.
//!
//! Of all the receives that fit a message, the one posted first wins, whatever its mask. New receives join a
//! plain queue, whose head usually matches. When a search would be long, the whole queue moves into an index,
//! where a lookup costs one probe for each mask in use.

use ucs::mem::Span;

use super::SCAN_LIMIT;
use super::chains::Chains;
use super::line::Line;
use crate::engine::OpId;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Receive {
    /// With no bits outside `mask`.
    pub tag: u64,
    pub mask: u64,
    pub op: OpId,
    /// While this is there, `op` is only reserved.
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
    pub room: Span,
}

#[derive(Default)]
pub(crate) struct Posted {
    /// All younger than those in `index`.
    recent: Line<Receive>,
    index: Index,
}

impl Posted {
    #[inline(always)]
    pub fn push(&mut self, tag: u64, mask: u64, op: OpId, plain: Option<Plain>) {
        self.recent.push(Receive { tag: tag & mask, mask, op, plain });
    }

    /// As [`push`](Self::push) for the operation that `reserve` gives, if that moves and allocates nothing.
    #[inline(always)]
    pub fn push_with(
        &mut self,
        tag: u64,
        mask: u64,
        plain: Plain,
        reserve: impl FnOnce() -> Option<OpId>,
    ) -> Option<OpId> {
        let make = || Some(Receive { tag: tag & mask, mask, op: reserve()?, plain: Some(plain) });
        Some(self.recent.push_with(make)?.op)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.index.masks.is_empty()
    }

    /// The receives in the order of posting; or none, if only the index knows which was first.
    #[inline(always)]
    pub fn in_order(&self) -> &[Receive] {
        if self.index.masks.is_empty() { &self.recent } else { &[] }
    }

    /// Takes out the first `count` of [those](Self::in_order).
    #[inline(always)]
    pub fn drop_oldest(&mut self, count: usize) {
        self.recent.advance(count);
    }

    /// Takes the receive that a message with `tag` goes to.
    #[inline]
    pub fn take(&mut self, tag: u64) -> Option<Receive> {
        if self.index.masks.is_empty() && self.recent.front()?.fits(tag) {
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

    /// Takes `op` out, if it is here.
    pub fn remove(&mut self, op: OpId) -> Option<Receive> {
        self.index
            .remove(op)
            .or_else(|| self.take_recent(|receive| receive.op == op, |index| index.remove(op)))
    }

    fn take_recent(
        &mut self,
        wanted: impl Fn(&Receive) -> bool,
        indexed: impl FnOnce(&mut Index) -> Option<Receive>,
    ) -> Option<Receive> {
        if let Some(position) = self.recent.iter().take(SCAN_LIMIT).position(wanted) {
            return Some(self.recent.remove(position));
        }
        if self.recent.len() <= SCAN_LIMIT {
            return None;
        }
        self.recent.iter().for_each(|&receive| self.index.insert(receive));
        self.recent.advance(self.recent.len());
        indexed(&mut self.index)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Receive> {
        self.index.members.iter().flatten().map(|(receive, _)| receive).chain(self.recent.iter())
    }
}

#[derive(Default)]
struct Index {
    /// Each mask in use, and by how many.
    masks: Vec<(u64, usize)>,
    chains: Chains<(u64, u64)>,
    /// Each receive and its place in the order of posting, at its operation's slot.
    members: Vec<Option<(Receive, u64)>>,
    inserted: u64,
}

impl Index {
    fn insert(&mut self, receive: Receive) {
        match self.masks.iter_mut().find(|(mask, _)| *mask == receive.mask) {
            Some((_, users)) => *users += 1,
            None => self.masks.push((receive.mask, 1)),
        }
        let slot = receive.op.index();
        if slot >= self.members.len() {
            self.members.resize(slot + 1, None);
        }
        self.inserted += 1;
        self.members[slot] = Some((receive, self.inserted));
        self.chains.push((receive.mask, receive.tag), slot);
    }

    fn take(&mut self, tag: u64) -> Option<Receive> {
        let heads = self
            .masks
            .iter()
            .filter_map(|&(mask, _)| self.members[self.chains.iter((mask, tag & mask)).next()?]);
        self.remove(heads.min_by_key(|(_, order)| *order)?.0.op)
    }

    fn remove(&mut self, op: OpId) -> Option<Receive> {
        let (receive, _) = self.members.get_mut(op.index())?.take_if(|(receive, _)| receive.op == op)?;
        self.chains.remove((receive.mask, receive.tag), op.index());
        self.masks.retain_mut(|(mask, users)| {
            *users -= usize::from(*mask == receive.mask);
            *users > 0
        });
        Some(receive)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use ucs::slots::Slots;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_first_receive_that_fits_wins(steps in prop::collection::vec((0..8, 0u64..64, 0usize..4), 0..400)) {
            let (mut posted, mut model, mut ops) = (Posted::default(), Vec::new(), Slots::default());
            for (action, tag, mask) in steps {
                let mask = [!0, !0, 0b11_1100, 0b00_1111][mask];
                let gone = match action {
                    0..5 => {
                        let op = OpId(ops.insert(()));
                        posted.push(tag, mask, op, None);
                        model.push((tag, mask, op));
                        None
                    }
                    5 => model.get(tag as usize).map(|&(_, _, op)| (tag as usize, posted.remove(op).map(|it| it.op))),
                    _ => {
                        let (expected, taken) = (model.iter().position(|(it, mask, _)| (it ^ tag) & mask == 0), posted.take(tag).map(|it| it.op));
                        prop_assert_eq!(expected.is_some(), taken.is_some());
                        expected.map(|position| (position, taken))
                    }
                };
                if let Some((position, taken)) = gone {
                    let (_, _, op) = model.remove(position);
                    prop_assert_eq!(taken, Some(op));
                    prop_assert!(posted.remove(op).is_none());
                    ops.remove(op.0);
                }
                prop_assert_eq!(posted.iter().count(), model.len());
            }
        }
    }
}
