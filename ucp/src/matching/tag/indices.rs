//! Hash indices over the list of unexpected messages, made for the searches that turn out to be long.
//!
//! An index on some bits of the tag serves every mask that has those bits, so one can serve many masks. Bits in which
//! no two messages differ are left out, which makes many masks the same. An index is built once searches have wasted
//! as many steps as that takes, and is dropped once keeping it up has cost as much with no search. Each chain is in
//! the order of the list.

use super::SCAN_LIMIT;
use super::unexpected::Arrival;
use crate::core::{EndpointId, RequestId};
use crate::matching::chains::Buckets;

/// How many indices there may be however long the list is, which bounds the memory of each message, and how many
/// however short it is, which bounds the work for each.
const INDICES: (usize, usize) = (4, 64);
/// Between those two, all indices together hold no more entries than this.
const MAX_ENTRIES: usize = 1 << 21;
/// An index that no search uses outlives at least this many changes to the list.
const LEAST_IDLE: usize = 4 * INDICES.1;
/// An index with room for no more messages than this is kept when the list runs empty, for the next burst.
const MOST_KEPT: usize = 8192;

/// What a search looks for.
#[derive(Clone, Copy)]
pub(super) enum Query {
    Tag {
        tag: u64,
        mask: u64,
    },
    /// The message of the sender's request `request`.
    Sender {
        from: EndpointId,
        request: RequestId,
    },
}

impl Query {
    /// The first of `slots` whose message it accepts. Each one tried is counted in `steps`.
    #[inline(always)]
    pub fn first<'a>(
        self,
        slots: impl Iterator<Item = usize>,
        at: impl Fn(usize) -> &'a Arrival,
        steps: &mut usize,
    ) -> Option<usize> {
        for slot in slots {
            *steps += 1;
            if self.accepts(at(slot)) {
                return Some(slot);
            }
        }
        None
    }

    #[inline(always)]
    pub fn accepts(self, arrival: &Arrival) -> bool {
        match self {
            Self::Tag { tag, mask } => (arrival.tag ^ tag) & mask == 0,
            Self::Sender { from, request } => arrival.from == from && arrival.sender == request,
        }
    }
}

/// What an index hashes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    Tag { mask: u64 },
    Sender,
}

impl Key {
    fn of(self, arrival: &Arrival) -> u64 {
        match self {
            Self::Tag { mask } => tag_key(arrival.tag, mask),
            Self::Sender => sender_key(arrival.from, arrival.sender),
        }
    }

    /// How many bits an index with this key tells apart, and the chain that has all that `query` accepts, if one does.
    fn serve(self, query: Query) -> Option<(u32, u64)> {
        match (self, query) {
            (Self::Tag { mask: own }, Query::Tag { tag, mask }) if own & !mask == 0 => {
                Some((own.count_ones(), tag_key(tag, own)))
            }
            (Self::Sender, Query::Sender { from, request }) => Some((u64::BITS, sender_key(from, request))),
            _ => None,
        }
    }
}

#[inline]
fn tag_key(tag: u64, mask: u64) -> u64 {
    (tag & mask).rotate_right(mask.trailing_zeros())
}

fn sender_key(from: EndpointId, request: RequestId) -> u64 {
    request.to_bits() ^ from.to_bits().wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

struct Index {
    key: Key,
    chains: Buckets,
    /// The changes to the list since a search last used it.
    idle: usize,
}

#[derive(Default)]
pub(super) struct Indices {
    all: Vec<Index>,
    /// How many messages the list has.
    len: usize,
    /// The bits that are set in some tag, and those that are clear in some, since the list was last empty.
    ones: u64,
    zeros: u64,
    /// The steps that searches have taken beyond their share, since an index was last built.
    wasted: usize,
}

impl Indices {
    /// How many messages the list has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// How many messages at the list's head a search should try before it comes here.
    #[inline]
    pub fn head(&self) -> usize {
        if self.all.is_empty() || self.len <= SCAN_LIMIT { SCAN_LIMIT } else { 1 }
    }

    /// Notes a message that has joined the end of the list. An index that has no memory for it, or that the
    /// list has outgrown, is dropped.
    #[inline(always)]
    pub fn push(&mut self, slot: usize, arrival: &Arrival) {
        (self.len, self.ones, self.zeros) =
            (self.len + 1, self.ones | arrival.tag, self.zeros | !arrival.tag);
        if !self.all.is_empty() {
            if self.all.len() > INDICES.0 {
                self.all.truncate(self.limit());
            }
            let len = self.len;
            self.update(|index| {
                len <= 2 * index.chains.count() && index.chains.try_push(index.key.of(arrival), slot)
            });
        }
    }

    /// Notes a message that has left the list.
    #[inline]
    pub fn remove(&mut self, slot: usize, arrival: &Arrival) {
        self.len -= 1;
        if self.len == 0 {
            (self.ones, self.zeros, self.wasted) = (0, 0, 0);
        }
        if !self.all.is_empty() {
            let is_empty = self.len == 0;
            self.update(
                #[inline(always)]
                |index| {
                    index.chains.remove(index.key.of(arrival), slot);
                    !is_empty || index.chains.count() <= MOST_KEPT
                },
            );
        }
    }

    #[inline(always)]
    fn update(&mut self, mut change: impl FnMut(&mut Index) -> bool) {
        for position in (0..self.all.len()).rev() {
            let index = &mut self.all[position];
            index.idle += 1;
            if index.idle > self.len + LEAST_IDLE || !change(index) {
                std::hint::cold_path();
                self.all.remove(position);
            }
        }
    }

    fn limit(&self) -> usize {
        (MAX_ENTRIES / self.len.max(1)).clamp(INDICES.0, INDICES.1)
    }

    /// The slot of the first message that `query` accepts. `list` gives all the slots, and `at` their messages.
    #[inline(always)]
    pub fn find<'a, I: Iterator<Item = usize>>(
        &mut self,
        query: Query,
        list: impl Fn() -> I,
        at: impl Fn(usize) -> &'a Arrival,
    ) -> Option<usize> {
        let wanted = match query {
            Query::Tag { tag, mask } if mask & (tag & !self.ones | !tag & !self.zeros) != 0 => return None,
            Query::Tag { mask, .. } => Key::Tag { mask: mask & self.ones & self.zeros },
            Query::Sender { .. } => Key::Sender,
        };
        let mut steps = 0usize;
        let serving = self.all.iter_mut().filter_map(|index| Some((index.key.serve(query)?, index)));
        let serving = serving.max_by_key(|((bits, _), _)| *bits);
        let (is_served, found) = match serving {
            Some(((_, chain), index)) => {
                index.idle = 0;
                (true, query.first(index.chains.iter(chain), &at, &mut steps))
            }
            None => (false, query.first(list(), &at, &mut steps)),
        };
        self.wasted += steps.saturating_sub(SCAN_LIMIT);
        if self.wasted >= self.len {
            self.wasted = 0;
            let len = self.len;
            self.improve(wanted, is_served, |key| {
                let mut chains = Buckets::new(len + MOST_KEPT.min(3 * len) / 2)?;
                list().all(|slot| chains.try_push(key.of(at(slot)), slot)).then_some(Index {
                    key,
                    chains,
                    idle: 0,
                })
            });
        }
        found
    }

    /// Does something for searches that want the key `wanted`, and are `served` by a coarser index or by none.
    ///
    /// Each index costs every message some work, so the first choice is to make the nearest one coarser. That is kept
    /// if it still tells most messages apart, or if there is no room for another.
    #[cold]
    fn improve(&mut self, wanted: Key, is_served: bool, build: impl Fn(Key) -> Option<Index>) {
        let is_full = self.all.len() >= self.limit();
        if let Some((nearest, key)) = self.nearest(wanted).filter(|_| is_full || !is_served)
            && let Some(index) = build(key)
            && (is_full || 2 * index.chains.used() > self.all[nearest].chains.used())
        {
            self.all[nearest] = index;
        } else if (!is_full || wanted == Key::Sender) && self.all.try_reserve(1).is_ok() {
            self.all.truncate(self.limit() - 1);
            self.all.extend(build(wanted));
        }
    }

    /// The index that shares most bits with `wanted` and a key for both, if that keeps at least half of its bits.
    fn nearest(&self, wanted: Key) -> Option<(usize, Key)> {
        let masks = self.all.iter().enumerate().filter_map(|(position, index)| match (index.key, wanted) {
            (Key::Tag { mask: own }, Key::Tag { mask }) => Some((position, own, own & mask)),
            _ => None,
        });
        let (position, own, mask) = masks.max_by_key(|(.., shared)| shared.count_ones())?;
        (mask != own && 2 * mask.count_ones() >= own.count_ones()).then_some((position, Key::Tag { mask }))
    }
}
