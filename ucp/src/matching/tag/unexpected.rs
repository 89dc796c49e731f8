//! Messages that have arrived before their receives.
//!
//! Of all the messages that fit a receive, the one that arrived first wins. They form one list, whose head usually
//! matches, and which gets [indices](super::indices) when it does not.
//!
//! A message that a receive has given back belongs somewhere inside that list. It waits in a second
//! one, in no order, until searching that has cost as much as merging the two.

use ucs::Status;
use ucs::slots::{SlotId, Slots};

use super::indices::{Indices, Query};
use super::{Payloads, SCAN_LIMIT};
use crate::core::{AnyState, EndpointId, INLINE_LEN, MessageId, RequestId, State};
use crate::matching::chains::{Links, Pair};

/// Its fields start on a word, so that moving one does not stall the processor.
#[repr(u64)]
pub(crate) enum Body {
    Inline([u8; INLINE_LEN]),
    Buffered(Vec<u8>),
    /// Still with the sender. The receive that matches it takes this state, whose steps fetch it.
    Remote(Box<dyn State>),
    /// The same for one that its sender would have sent if it had had the credit. There can be millions, so the state
    /// is made only when it is needed, from the sender's request.
    Deferred(fn(RequestId) -> AnyState),
    /// Given back, and still on its way into the buffer of the receive that gave it. The next receive, if there is
    /// one yet, is the `waiter`. Neither this nor the next holds any credit.
    Returning {
        waiter: RequestId,
    },
    /// Given back. With an error, these are not all of its bytes.
    Returned(Vec<u8>, Result<(), Status>),
}

pub(crate) struct Arrival {
    pub tag: u64,
    pub from: EndpointId,
    pub len: usize,
    /// The sender's request, if it waits for an answer; else none.
    pub sender: RequestId,
    pub body: Body,
}

impl Arrival {
    /// Its bytes, if they are here.
    #[inline(always)]
    pub fn bytes(&self) -> Option<&[u8]> {
        match &self.body {
            Body::Inline(bytes) => Some(&bytes[..self.len]),
            Body::Buffered(bytes) | Body::Returned(bytes, _) => Some(bytes),
            Body::Remote(_) | Body::Deferred(_) | Body::Returning { .. } => None,
        }
    }

    /// Has `write` take those bytes, and fails if they are not all of the message.
    #[inline(always)]
    pub fn read(&self, write: impl FnOnce(&[u8]) -> Result<(), Status>) -> Result<(), Status> {
        let written = write(self.bytes().unwrap_or_default());
        if let Body::Returned(_, Err(status)) = self.body { Err(status) } else { written }
    }

    /// The state that fetches its bytes, if they are with the sender.
    pub fn into_state(self) -> Option<AnyState> {
        match self.body {
            Body::Remote(state) => Some(AnyState::from_box(state)),
            Body::Deferred(make) => Some(make(self.sender)),
            _ => None,
        }
    }

    /// Whether a receive has it already, though it is still here.
    pub fn is_awaited(&self) -> bool {
        matches!(self.body, Body::Returning { waiter } if waiter != RequestId::NONE)
    }
}

/// Which list a message is in. Receives can match it unless it is set aside.
#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    Aside,
    Main,
    Returned,
}

struct Entry {
    arrival: Arrival,
    /// The low bytes of its place in the order of arrival. They last for a century at the highest message rates.
    order: [u8; 7],
    list: List,
}

// With its slot, links and an index, an envelope has to stay within 128 bytes.
const _: () = assert!(size_of::<Entry>() <= 80);

impl Entry {
    fn order(&self) -> u64 {
        let mut bytes = [0; 8];
        bytes[..7].copy_from_slice(&self.order);
        u64::from_le_bytes(bytes)
    }
}

#[derive(Default)]
pub(crate) struct Unexpected {
    entries: Slots<Entry>,
    main: Pair,
    returned: Pair,
    links: Links,
    indices: Indices,
    /// The steps that searches have taken in `returned` beyond their share, since it was last merged.
    wasted: usize,
    /// How many messages the two lists have.
    listed: usize,
}

impl Unexpected {
    /// Whether there is no message that a receive could match.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.listed == 0
    }

    /// Adds a message whose `order` is above that of all the others.
    #[inline(always)]
    pub fn push(&mut self, arrival: Arrival, order: u64) {
        let id = self.set_aside(arrival, order);
        self.enlist(id.0);
        self.listed += 1;
    }

    /// Lets receives match a message that has been set aside, at its old place in the order of arrival.
    pub fn relist(&mut self, id: MessageId) {
        (self.entries[id.0].list, self.listed) = (List::Returned, self.listed + 1);
        self.links.push(&mut self.returned, id.0.index());
    }

    /// Makes room for `additional` more messages, and says whether there was memory for that.
    pub fn try_reserve(&mut self, additional: usize) -> bool {
        self.entries.try_reserve(additional) && self.links.try_reserve(self.entries.len() + additional)
    }

    /// Keeps a message that no receive can match.
    #[inline(always)]
    pub fn set_aside(&mut self, arrival: Arrival, order: u64) -> MessageId {
        let [order @ .., _] = order.to_le_bytes();
        MessageId(self.entries.insert(Entry { arrival, order, list: List::Aside }))
    }

    /// The first message that fits.
    #[inline(always)]
    pub fn find(&mut self, tag: u64, mask: u64) -> Option<MessageId> {
        let query = Query::Tag { tag, mask };
        let slot = if self.returned.next().is_none() { self.search(query) } else { self.search_both(query) };
        self.entries.id_at(slot?).map(MessageId)
    }

    /// The message that the sender's request `request` waits on, unless a receive or a probe has had it.
    pub fn find_sent(&mut self, from: EndpointId, request: RequestId) -> Option<MessageId> {
        let slot = self.search(Query::Sender { from, request })?;
        self.entries.id_at(slot).map(MessageId)
    }

    #[inline(always)]
    fn search(&mut self, query: Query) -> Option<usize> {
        let (list, at) = (|| self.links.iter(self.main), |slot| &listed(&self.entries, slot).arrival);
        match query.first(list().take(self.indices.head()), at, &mut 0) {
            None if self.indices.len() > SCAN_LIMIT => self.indices.find(query, list, at),
            found => found,
        }
    }

    #[cold]
    fn search_both(&mut self, query: Query) -> Option<usize> {
        self.wasted += (self.listed - self.indices.len()).saturating_sub(SCAN_LIMIT);
        if self.wasted >= self.listed {
            self.wasted = 0;
            self.merge();
        }
        let (main, entry) = (self.search(query), |slot| listed(&self.entries, slot));
        let returned = self.links.iter(self.returned).filter(|&slot| query.accepts(&entry(slot).arrival));
        returned.chain(main).min_by_key(|&slot| entry(slot).order())
    }

    /// Moves the messages that were given back into the main list, if there is memory to sort them.
    fn merge(&mut self) {
        let mut slots = Vec::new();
        if slots.try_reserve_exact(self.listed).is_err() {
            return;
        }
        slots.extend(self.links.iter(self.main).chain(self.links.iter(self.returned)));
        slots.sort_unstable_by_key(|&slot| listed(&self.entries, slot).order());
        (self.main, self.returned, self.indices) = Default::default();
        for slot in slots {
            self.enlist(self.entries.id_at(slot).expect("a listed message"));
        }
    }

    /// Puts a message at the end of the main list.
    #[inline(always)]
    fn enlist(&mut self, id: SlotId) {
        let entry = &mut self.entries[id];
        entry.list = List::Main;
        self.links.push(&mut self.main, id.index());
        self.indices.push(id.index(), &entry.arrival);
    }

    #[inline(always)]
    pub fn get(&self, id: MessageId) -> Option<&Arrival> {
        self.entries.get(id.0).map(|entry| &entry.arrival)
    }

    /// A message's place in the order of arrival, whether receives can match it, and its body.
    #[inline(always)]
    pub fn edit(&mut self, id: MessageId) -> Option<(u64, bool, &mut Body)> {
        self.entries.get_mut(id.0).map(|it| (it.order(), it.list != List::Aside, &mut it.arrival.body))
    }

    /// The next of `from`'s deferred messages and its length, from `position` in the table on, which it moves on.
    pub fn next_deferred(&self, from: EndpointId, position: &mut usize) -> Option<(MessageId, usize)> {
        let is_its = |&id: &SlotId| matches!(self.entries[id].arrival, Arrival { body: Body::Deferred(_), from: its, .. } if its == from);
        let id =
            (*position..self.entries.positions()).filter_map(|at| self.entries.id_at(at)).find(is_its)?;
        *position = id.index() + 1;
        Some((MessageId(id), self.entries[id].arrival.len))
    }

    /// Gives a message a body for which no receive has to answer its sender, and returns the message as it was.
    pub fn answer(&mut self, id: MessageId, body: Body) -> Arrival {
        // It may be indexed by the sender's request.
        let was_listed = self.entries[id.0].list != List::Aside;
        self.unlist(id);
        let arrival = &mut self.entries[id.0].arrival;
        let old = std::mem::replace(arrival, Arrival { sender: RequestId::NONE, body, ..*arrival });
        if was_listed {
            self.relist(id);
        }
        old
    }

    /// How many messages it has, those that are set aside included.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Hides a message from later searches.
    #[inline(always)]
    pub fn unlist(&mut self, id: MessageId) {
        let (Some(entry), slot) = (self.entries.get_mut(id.0), id.0.index()) else { return };
        match std::mem::replace(&mut entry.list, List::Aside) {
            List::Aside => return,
            List::Returned => self.links.remove(&mut self.returned, slot),
            List::Main => {
                self.links.remove(&mut self.main, slot);
                self.indices.remove(slot, &entry.arrival);
            }
        }
        self.listed -= 1;
    }

    /// Takes a message out, with its place in the order of arrival.
    #[inline(always)]
    pub fn take(&mut self, id: MessageId) -> Option<(u64, Arrival)> {
        self.unlist(id);
        self.entries.remove(id.0).map(|entry| (entry.order(), entry.arrival))
    }

    /// Drops a message that has been read, and gives its buffer to `payloads`. It returns the same place.
    #[inline(always)]
    pub fn discard(&mut self, id: MessageId, payloads: &mut Payloads) -> Option<u64> {
        let (order, _, body) = self.edit(id)?;
        if let Body::Buffered(bytes) = body {
            payloads.recycle(bytes);
        }
        self.unlist(id);
        self.entries.remove(id.0).map(|_| order)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arrival> {
        self.entries.iter().map(|(_, entry)| &entry.arrival)
    }
}

#[inline]
fn listed(entries: &Slots<Entry>, slot: usize) -> &Entry {
    &entries[entries.id_at(slot).expect("a listed message")]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn the_first_message_that_fits_wins(
            steps in prop::collection::vec((0..16, 0u64..512, 0u64..512), 0..3000), forced in 0u64..512,
        ) {
            let (mut unexpected, mut model, mut claimed) = (Unexpected::default(), Vec::new(), Vec::new());
            let from = EndpointId::from_bits(0);
            for (order, (action, tag, mask)) in (1..).zip(steps) {
                let (expected, found) = match action {
                    0..8 => {
                        let body = Body::Buffered(Vec::new());
                        unexpected.push(Arrival { tag, from, len: 0, sender: RequestId::from_bits(order), body }, order);
                        model.push((order, tag));
                        continue;
                    }
                    8 if tag % 16 == 0 => {
                        for (id, message) in claimed.drain(..) {
                            unexpected.relist(id);
                            model.push(message);
                        }
                        model.sort_unstable();
                        continue;
                    }
                    9 if unexpected.returned.next().is_none() => {
                        (model.iter().position(|&(request, _)| request == tag), unexpected.find_sent(from, RequestId::from_bits(tag)))
                    }
                    _ => {
                        let mask = mask | forced;
                        (model.iter().position(|(_, it)| (it ^ tag) & mask == 0), unexpected.find(tag, mask))
                    }
                };
                let expected = expected.map(|position| model.remove(position));
                prop_assert_eq!(found.map(|id| unexpected.edit(id).unwrap().0), expected.map(|(order, _)| order));
                match found.zip(expected) {
                    Some((id, message)) if action < 13 => {
                        unexpected.unlist(id);
                        claimed.push((id, message));
                    }
                    Some((id, _)) => _ = unexpected.take(id),
                    None => {}
                }
                prop_assert_eq!(unexpected.listed, model.len());
            }
        }
    }
}
