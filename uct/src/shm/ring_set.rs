//! The rings that an interface reads. They are few, so a round visits them all.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

use ucs::mem::Span;

use super::reader::{BUDGET, Reader, Run};
use super::ring::{Consumer, Place, Record, Word};
use super::ring_memory::Ring;
use crate::{EpId, Lull};

struct Watched {
    reader: Reader,
    /// The low bits of its position at the last call of [`RingSet::recent_senders`].
    sampled: u32,
}

/// A step of a round.
pub(super) enum Step {
    /// The ring whose turn it is has a message. Give this to [`RingSet::run`].
    Message(Front),
    /// Call [`RingSet::tend`].
    Tend,
    End,
}

/// A ring's position among the readers, and its oldest message.
pub(super) struct Front(usize, Place);

/// What a ring needs its link to do.
pub(super) enum Need {
    WakeProducer,
    Marker,
    Damaged,
}

pub(super) struct RingSet {
    readers: Vec<Watched>,
    /// The reader that the round has come to, and how many more messages it may give.
    turn: usize,
    budget: u32,
    /// Whether what has been read is put out of the caches.
    evicts: bool,
}

impl RingSet {
    /// It has room for `most` rings.
    pub(super) fn new(most: usize, evicts: bool) -> Self {
        Self { readers: Vec::with_capacity(most), turn: 0, budget: BUDGET, evicts }
    }

    #[inline(always)]
    pub(super) fn step(&mut self) -> Step {
        while let Some(Watched { reader, .. }) = self.readers.get(self.turn) {
            if reader.consumer.owes_report() {
                std::hint::cold_path();
                return Step::Tend;
            }
            match reader.consumer.peek() {
                Some(Record::Message(place)) if self.budget > 0 => {
                    return Step::Message(Front(self.turn, place));
                }
                Some(Record::Marker(_) | Record::Damaged) if self.budget > 0 => {
                    std::hint::cold_path();
                    return Step::Tend;
                }
                _ => reader.anticipate(),
            }
            (self.turn, self.budget) = (self.turn + 1, BUDGET);
        }
        self.turn = 0;
        Step::End
    }

    /// The messages from the one at `front`.
    ///
    /// # Safety
    /// The last call on the ring set was the [`step`](Self::step) that gave `front`.
    #[inline]
    pub(super) unsafe fn run(&mut self, Front(turn, place): Front) -> Run<'_> {
        // SAFETY: `step` found a reader there, and none has been removed since.
        unsafe { self.readers.get_unchecked_mut(turn) }.reader.run(place, &mut self.budget)
    }

    /// Deals with what made `step` answer `Tend`. After `Damaged`, remove the ring.
    pub(super) fn tend(&mut self) -> Option<(EpId, Need)> {
        let reader = &mut self.readers[self.turn].reader;
        if reader.consumer.owes_report() {
            reader.cooperate(self.evicts);
            reader.consumer.report().then_some((reader.ep, Need::WakeProducer))
        } else if let Some(Record::Marker(place)) = reader.consumer.peek() {
            self.budget -= 1;
            reader.consumer.skip(place);
            Some((reader.ep, Need::Marker))
        } else {
            Some((reader.ep, Need::Damaged))
        }
    }

    /// Takes what is next in `ep`'s ring out of turn, if it has one here and that has anything.
    pub(super) fn take(&mut self, ep: EpId) -> Option<Result<Span, Need>> {
        let consumer = &mut self.readers.iter_mut().find(|it| it.reader.ep == ep)?.reader.consumer;
        let record = consumer.peek()?;
        let (Record::Message(place) | Record::Marker(place)) = record else {
            return Some(Err(Need::Damaged));
        };
        consumer.skip(place);
        let bytes = Span::new(consumer.memory.payload(place.offset, place.len).cast(), place.len);
        Some(if matches!(record, Record::Message(_)) { Ok(bytes) } else { Err(Need::Marker) })
    }

    /// Whether the last message was not the first that its ring has given in this round.
    #[inline]
    pub(super) fn is_in_run(&self) -> bool {
        self.budget < BUDGET - 1
    }

    /// Gives up the rest of the round.
    pub(super) fn rewind(&mut self) {
        (self.turn, self.budget) = (0, BUDGET);
    }

    pub(super) fn add(&mut self, ep: EpId, consumer: Consumer<Ring>) {
        self.readers.push(Watched { reader: Reader::new(ep, consumer), sampled: 0 });
    }

    /// Takes `ep`'s ring out, if it is here.
    pub(super) fn remove(&mut self, ep: EpId) {
        let Some(place) = self.readers.iter().position(|it| it.reader.ep == ep) else { return };
        // The ring that takes its place may miss this round. A round that is over leaves a full budget.
        self.readers.swap_remove(place);
        self.budget =
            if self.turn == place || self.turn >= self.readers.len() { BUDGET } else { self.budget };
    }

    #[inline]
    fn consumer(&self, ep: EpId) -> Option<&Consumer<Ring>> {
        Some(&self.readers.iter().find(|it| it.reader.ep == ep)?.reader.consumer)
    }

    /// How far `ep`'s ring has been read, or 0 if it has none.
    #[inline]
    pub(super) fn position(&self, ep: EpId) -> u64 {
        self.consumer(ep).map_or(0, Consumer::position)
    }

    /// Whether `ep`'s ring, if it is here, has nothing more to give.
    pub(super) fn is_drained(&self, ep: EpId) -> bool {
        self.consumer(ep).is_none_or(|consumer| consumer.peek().is_none())
    }

    /// The endpoints whose rings have given something since the last call.
    pub(super) fn recent_senders(&mut self) -> impl Iterator<Item = EpId> {
        self.readers.iter_mut().filter_map(|Watched { reader, sampled }| {
            let position = reader.consumer.position() as u32;
            (std::mem::replace(sampled, position) != position).then_some(reader.ep)
        })
    }

    /// Whether a round would find nothing to do in the rings.
    pub(super) fn is_idle(&self) -> bool {
        self.readers.iter().all(|it| it.reader.consumer.peek().is_none() && !it.reader.consumer.owes_report())
    }

    /// Has `lull` end with any ring's next record. False if one is not idle.
    pub(super) fn lull(&self, lull: &mut Lull) -> bool {
        let mut headers = self
            .readers
            .iter()
            .map(|it| &it.reader.consumer)
            .map(|it| it.memory.word(Word::Header(it.offset())));
        // In this order, a record is either seen now or changes what is watched.
        headers.all(|header| lull.watch(header, header.load(Ordering::Acquire))) && self.is_idle()
    }

    /// Asks each ring's producer to ring the inbox, and answers whether it is safe to sleep.
    pub(super) fn arm(&self) -> bool {
        self.readers.iter().for_each(|it| it.reader.consumer.set_bell());
        // Pairs with the fence in `Producer::seal`.
        fence(Ordering::SeqCst);
        self.is_idle()
    }
}
