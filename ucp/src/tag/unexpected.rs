//! Messages that have arrived before their receives.
//!
//! Of all the messages that fit a receive, the one that arrived first wins. They form one list, whose head
//! usually matches. A mask whose search would be long gets an index, which lives until the list is empty.

use ucs::mem::can_allocate;
use ucs::slots::{SlotId, Slots};

use super::chains::{Chains, Links, Pair};
use super::{INLINE_LEN, SCAN_LIMIT};
use crate::engine::EndpointId;
use crate::proto::rndv::Exposed;

/// The most masks with an index at once, which bounds the memory of each message.
const MAX_INDICES: usize = 4;
/// The most that an index needs for each message while it grows.
const INDEX_ENTRY: usize = 80;

/// A message that a probe has claimed, or the data of an active message, waiting to be received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ucp_tag_message_h")]
pub struct MessageId(SlotId);

impl MessageId {
    /// The id as a number, which is never 0.
    pub const fn to_bits(self) -> u64 {
        self.0.to_bits()
    }

    /// The id with these bits.
    pub const fn from_bits(bits: u64) -> Self {
        Self(SlotId::from_bits(bits))
    }
}

pub(crate) enum Body {
    Inline([u8; INLINE_LEN]),
    Buffered(Vec<u8>),
    /// Still with the sender.
    Offered(Exposed),
}

pub(crate) struct Arrival {
    pub tag: u64,
    pub from: EndpointId,
    pub len: usize,
    /// The sender's operation, if it waits for an answer; else 0.
    pub sender_op: u64,
    pub body: Body,
}

struct Entry {
    arrival: Arrival,
    /// Whether receives can still match it.
    listed: bool,
}

// With its slot, links and an index, an envelope has to stay within 128 bytes.
const _: () = assert!(size_of::<Entry>() <= 80);

#[derive(Default)]
pub(crate) struct Unexpected {
    entries: Slots<Entry>,
    order: Pair,
    links: Links,
    /// By mask, the oldest first.
    indices: Vec<(u64, Chains<u64>)>,
}

impl Unexpected {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.order.next().is_none()
    }

    pub fn push(&mut self, arrival: Arrival) {
        let tag = arrival.tag;
        let slot = self.entries.insert(Entry { arrival, listed: true }).index();
        self.links.push(&mut self.order, slot);
        for (mask, chains) in &mut self.indices {
            chains.push(tag & *mask, slot);
        }
    }

    /// Makes room for `additional` more messages, and says whether there was memory for that.
    pub fn try_reserve(&mut self, additional: usize) -> bool {
        let total = self.entries.len() + additional;
        if !self.indices.is_empty() && !can_allocate(total * INDEX_ENTRY * self.indices.len()) {
            self.indices.clear();
        }
        self.entries.try_reserve(additional) && self.links.try_reserve(total)
    }

    /// Keeps a message that no receive can match.
    pub fn set_aside(&mut self, arrival: Arrival) -> MessageId {
        MessageId(self.entries.insert(Entry { arrival, listed: false }))
    }

    /// The first message that fits.
    #[inline]
    pub fn find(&mut self, tag: u64, mask: u64) -> Option<MessageId> {
        self.find_where(tag, mask, |_| true)
    }

    /// The first message that fits and is `wanted`.
    pub fn find_where(
        &mut self,
        tag: u64,
        mask: u64,
        wanted: impl Fn(&Arrival) -> bool,
    ) -> Option<MessageId> {
        let entries = &self.entries;
        let at = |slot| entries.id_at(slot).expect("a listed message");
        let fits = |&id: &SlotId| (entries[id].arrival.tag ^ tag) & mask == 0 && wanted(&entries[id].arrival);
        let mut listed = self.links.iter(self.order).map(at);
        if let Some(id) = listed.by_ref().take(SCAN_LIMIT).find(fits) {
            return Some(MessageId(id));
        }
        let mut listed = listed.peekable();
        listed.peek()?;
        let position = self.indices.iter().position(|(indexed, _)| *indexed == mask);
        if position.is_none() && !can_allocate(entries.len() * INDEX_ENTRY) {
            return listed.find(fits).map(MessageId);
        }
        let position = position.unwrap_or_else(|| {
            let mut chains = Chains::default();
            self.links
                .iter(self.order)
                .for_each(|slot| chains.push(entries[at(slot)].arrival.tag & mask, slot));
            if self.indices.len() == MAX_INDICES {
                self.indices.remove(0);
            }
            self.indices.push((mask, chains));
            self.indices.len() - 1
        });
        self.indices[position].1.iter(tag & mask).map(at).find(fits).map(MessageId)
    }

    pub fn get(&self, id: MessageId) -> Option<&Arrival> {
        self.entries.get(id.0).map(|entry| &entry.arrival)
    }

    /// Hides a message from later searches.
    pub fn unlist(&mut self, id: MessageId) {
        let Some(entry) = self.entries.get_mut(id.0).filter(|entry| entry.listed) else { return };
        entry.listed = false;
        self.links.remove(&mut self.order, id.0.index());
        if self.order.next().is_none() {
            self.indices.clear();
        }
        for (mask, chains) in &mut self.indices {
            chains.remove(entry.arrival.tag & *mask, id.0.index());
        }
    }

    pub fn take(&mut self, id: MessageId) -> Option<Arrival> {
        self.unlist(id);
        self.entries.remove(id.0).map(|entry| entry.arrival)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arrival> {
        self.entries.iter().map(|(_, entry)| &entry.arrival)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_first_message_that_fits_wins(steps in prop::collection::vec((0..8, 0u64..64, 56u64..64), 0..400)) {
            let (mut unexpected, mut model) = (Unexpected::default(), Vec::new());
            for (len, (action, tag, mask)) in steps.into_iter().enumerate() {
                if action < 5 {
                    let from = EndpointId::from_bits(0);
                    unexpected.push(Arrival { tag, from, len, sender_op: 0, body: Body::Buffered(Vec::new()) });
                    model.push((tag, len));
                } else {
                    let expected = model.iter().position(|(it, _)| (it ^ tag) & mask == 0).map(|at| model.remove(at));
                    let taken = unexpected.find(tag, mask).and_then(|id| unexpected.take(id));
                    prop_assert_eq!(taken.map(|arrival| (arrival.tag, arrival.len)), expected);
                }
            }
        }
    }
}
