//! An index of posted receives, in which a message finds the first that fits with one probe for each group.
//!
//! A group hashes its receives by the bits that all of their masks have. Each mask gets a group of its own while there
//! are few. Further masks join the group that is nearest, so that the number of probes has a bound.

use super::posted::Receive;
use crate::core::RequestId;
use crate::matching::chains::{Chains, Links, Pair};

const MAX_GROUPS: usize = 64;

#[derive(Default)]
struct Group {
    /// Bits that every member's mask has.
    mask: u64,
    /// In the order of posting.
    members: Pair,
    len: usize,
}

#[derive(Clone, Copy)]
struct Member {
    receive: Receive,
    /// Its place in the order of posting.
    order: u64,
    group: u8,
}

#[derive(Default)]
pub(super) struct Groups {
    /// The last is never empty.
    groups: Vec<Group>,
    links: Links,
    /// By group, and by the tag's bits in its mask.
    chains: Chains<(u8, u64)>,
    /// At their requests' slots.
    members: Vec<Option<Member>>,
    inserted: u64,
}

impl Groups {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Adds a receive that is younger than all the others, and says whether there was memory for it.
    pub fn try_insert(&mut self, receive: Receive) -> bool {
        let (slot, group) = (receive.request.index(), self.group_for(receive.mask));
        let narrowed =
            self.groups.get(group).filter(|it| it.mask & !receive.mask != 0).map_or(0, |it| it.len);
        let has_room = self.groups.try_reserve(1).is_ok()
            && self.members.try_reserve((slot + 1).saturating_sub(self.members.len())).is_ok()
            && self.links.try_reserve(slot + 1)
            && self.chains.try_reserve(narrowed + 1, slot + 1);
        if !has_room {
            return false;
        }
        self.groups.resize_with(self.groups.len().max(group + 1), Group::default);
        self.members.resize(self.members.len().max(slot + 1), None);
        if self.groups[group].len == 0 {
            self.groups[group].mask = receive.mask;
        } else if narrowed > 0 {
            self.narrow(group, receive.mask);
        }
        let Group { mask, members, len } = &mut self.groups[group];
        (*len, self.inserted) = (*len + 1, self.inserted + 1);
        self.members[slot] = Some(Member { receive, order: self.inserted, group: group as u8 });
        self.links.push(members, slot);
        self.chains.push((group as u8, receive.tag & *mask), slot);
        true
    }

    /// The position of the group with `mask`, or of an empty or new one, or else of the nearest.
    fn group_for(&self, mask: u64) -> usize {
        let groups = &self.groups;
        let distance = |&at: &usize| ((groups[at].mask ^ mask).count_ones(), groups[at].len);
        groups
            .iter()
            .position(|group| group.mask == mask)
            .or_else(|| groups.iter().position(|group| group.len == 0))
            .or_else(|| (groups.len() == MAX_GROUPS).then(|| (0..MAX_GROUPS).min_by_key(distance))?)
            .unwrap_or(groups.len())
    }

    /// Hashes a group again by the bits that it shares with `other`. That can happen to it once for each bit.
    fn narrow(&mut self, group: usize, other: u64) {
        let Group { mask, members, .. } = &mut self.groups[group];
        let tags =
            || self.links.iter(*members).filter_map(|slot| Some((slot, self.members[slot]?.receive.tag)));
        tags().for_each(|(slot, tag)| self.chains.remove((group as u8, tag & *mask), slot));
        *mask &= other;
        tags().for_each(|(slot, tag)| self.chains.push((group as u8, tag & *mask), slot));
    }

    /// Takes the first receive that a message with `tag` fits.
    pub fn take(&mut self, tag: u64) -> Option<Receive> {
        let mut first: Option<&Member> = None;
        for (position, group) in (0..).zip(&self.groups).filter(|(_, group)| group.len > 0) {
            let before = first.map_or(u64::MAX, |first| first.order);
            let chain = self.chains.iter((position, tag & group.mask)).flat_map(|slot| &self.members[slot]);
            first = chain.take_while(|it| it.order < before).find(|it| it.receive.fits(tag)).or(first);
        }
        self.remove(first?.receive.request)
    }

    /// Takes `request` out, if it is here.
    pub fn remove(&mut self, request: RequestId) -> Option<Receive> {
        let Member { receive, group, .. } =
            self.members.get_mut(request.index())?.take_if(|it| it.receive.request == request)?;
        let Group { mask, members, len } = &mut self.groups[usize::from(group)];
        self.chains.remove((group, receive.tag & *mask), request.index());
        self.links.remove(members, request.index());
        *len -= 1;
        while self.groups.pop_if(|group| group.len == 0).is_some() {}
        Some(receive)
    }

    pub fn len(&self) -> usize {
        self.groups.iter().map(|group| group.len).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Receive> {
        self.members.iter().flatten().map(|member| &member.receive)
    }
}
