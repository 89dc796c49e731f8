//! The rings that an interface reads, and which of them it polls.
//!
//! A round visits only the hot rings. A ring is cold only while its bell is set or its doorbell has
//! been rung and not yet answered. A producer that does not fence can miss a bell that is just being set, so a ring
//! stays hot for a tick after its bell is set, and a slow sweep of the cold rings finds any record that was later
//! still.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

use super::location::Location;
use super::reader::{BUDGET, Reader, Run};
use super::ring::{Bell, Consumer, Place, Record};
use super::segment::Ring;
use crate::EpId;

/// With more hot rings than this, polling them costs more than their doorbells would.
const MANY_HOT: usize = 16;
/// How many ticks a ring must be idle before its bell is set: with many hot rings, and otherwise.
const IDLE_TICKS: (u8, u8) = (2, 16);

struct Watched {
    reader: Reader,
    /// The low bits of its position at the last tick.
    seen: u32,
    /// The same, at the last call of [`RingSet::recent_senders`].
    sampled: u32,
    idle_ticks: u8,
    /// Its bell was set at the last tick.
    cooling: bool,
}

/// A step of a round.
pub(super) enum Step {
    /// The ring whose turn it is has a message. Give this to [`RingSet::run`].
    Message(Front),
    /// Call [`RingSet::tend`].
    Tend,
    End,
}

/// A hot ring's position among the readers, and its oldest message.
pub(super) struct Front(usize, Place);

/// What a ring needs its link to do.
pub(super) enum Need {
    WakeProducer,
    Marker,
    Damaged,
}

pub(super) struct RingSet {
    /// The hot ones come first. A ring that has never had a record is not here.
    readers: Vec<Watched>,
    hot: usize,
    /// Where each endpoint's reader is, by the endpoint's index.
    places: Vec<Option<u32>>,
    /// The reader that the round has come to, and how many more messages it may give.
    turn: usize,
    budget: u32,
    sweeps: usize,
    cooled: u64,
    /// Whether what has been read is put out of the caches.
    evicts: bool,
}

impl RingSet {
    pub(super) fn new(evicts: bool) -> Self {
        Self {
            readers: Vec::new(),
            hot: 0,
            places: Vec::new(),
            turn: 0,
            budget: BUDGET,
            sweeps: 0,
            cooled: 0,
            evicts,
        }
    }

    #[inline(always)]
    pub(super) fn step(&mut self) -> Step {
        while self.turn < self.hot {
            let turn = self.turn;
            // SAFETY: the hot readers are the first of `readers`, so there are at least `hot`.
            let reader = unsafe { &self.readers.get_unchecked(turn).reader };
            if reader.consumer.owes_report() {
                std::hint::cold_path();
                return Step::Tend;
            }
            match reader.consumer.peek() {
                Some(Record::Message(place)) if self.budget > 0 => return Step::Message(Front(turn, place)),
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

    /// Gives up the rest of the round.
    pub(super) fn rewind(&mut self) {
        (self.turn, self.budget) = (0, BUDGET);
    }

    /// Makes `ep`'s ring hot, unless there is no memory for it. `first_use` gives its consumer if it is not here yet.
    #[must_use]
    pub(super) fn heat(&mut self, ep: EpId, first_use: impl FnOnce() -> Consumer<Ring>) -> bool {
        if self.place(ep.index()).is_none() {
            let more_places = (ep.index() + 1).saturating_sub(self.places.len());
            if self.readers.try_reserve(1).is_err() || self.places.try_reserve(more_places).is_err() {
                return false;
            }
            self.places.resize(self.places.len().max(ep.index() + 1), None);
            self.places[ep.index()] = Some(self.readers.len() as u32);
            self.readers.push(Watched {
                reader: Reader::new(ep, first_use()),
                seen: 0,
                sampled: 0,
                idle_ticks: 0,
                cooling: false,
            });
        }
        self.heat_index(ep.index());
        true
    }

    /// Makes hot the ring of each endpoint whose index is `first` plus a multiple of `stride`.
    pub(super) fn heat_every(&mut self, first: usize, stride: usize) {
        (first..self.places.len()).step_by(stride).for_each(|index| self.heat_index(index));
    }

    fn heat_index(&mut self, index: usize) {
        let Some(place) = self.place(index) else { return };
        (self.readers[place].idle_ticks, self.readers[place].cooling) = (0, false);
        if place >= self.hot {
            self.swap(place, self.hot);
            self.hot += 1;
        }
    }

    pub(super) fn remove(&mut self, ep: EpId) {
        let Some(mut place) = self.place(ep.index()) else { return };
        if place < self.hot {
            // The ring that takes its place may miss this round. A round that is over leaves a full budget.
            place = self.cool(place);
            self.budget = if self.turn >= place { BUDGET } else { self.budget };
        }
        self.swap(place, self.readers.len() - 1);
        self.readers.pop();
        self.places[ep.index()] = None;
    }

    /// How far `ep`'s ring has been read.
    #[inline]
    pub(super) fn position(&self, ep: EpId) -> u64 {
        let watched = self.place(ep.index()).and_then(|place| self.readers.get(place));
        watched.map_or(0, |it| it.reader.consumer.position())
    }

    /// Whether `ep`'s ring, if it is here, has nothing more to give.
    pub(super) fn is_drained(&self, ep: EpId) -> bool {
        self.place(ep.index()).is_none_or(|place| self.readers[place].reader.consumer.peek().is_none())
    }

    /// Looks at one cold ring. Call it now and then, between rounds.
    pub(super) fn sweep(&mut self) {
        self.sweeps = self.sweeps.wrapping_add(1);
        let cold = &self.readers[self.hot..];
        if let Some(it) = self.sweeps.checked_rem(cold.len()).map(|turn| &cold[turn])
            && it.reader.consumer.peek().is_some()
        {
            self.heat_index(it.reader.ep.index());
        }
    }

    /// Ages the hot rings, and calls `cooling` for each whose bell it sets. Call it between rounds.
    pub(super) fn tick(&mut self, mut cooling: impl FnMut(EpId)) {
        let idle_limit = if self.hot > MANY_HOT { IDLE_TICKS.0 } else { IDLE_TICKS.1 };
        for place in (0..self.hot).rev() {
            let it = &mut self.readers[place];
            let position = it.reader.consumer.position() as u32;
            if position != it.seen || it.reader.consumer.peek().is_some() {
                (it.seen, it.idle_ticks, it.cooling) = (position, 0, false);
            } else if it.cooling {
                self.cool(place);
            } else if it.idle_ticks < idle_limit {
                it.idle_ticks += 1;
            } else {
                it.cooling = true;
                it.reader.consumer.set_bell(Bell::Cold);
                // Pairs with the fence in `Producer::seal`, where there is one; the next tick peeks.
                fence(Ordering::SeqCst);
                cooling(it.reader.ep);
            }
        }
    }

    /// The locations of the peers whose rings have given something since the last call.
    pub(super) fn recent_senders(&mut self) -> impl Iterator<Item = Location> {
        self.readers[..self.hot].iter_mut().filter_map(|Watched { reader, sampled, .. }| {
            let position = reader.consumer.position() as u32;
            (std::mem::replace(sampled, position) != position)
                .then(|| reader.consumer.memory.location().get())
        })
    }

    /// Whether a round would find nothing to do in the rings.
    pub(super) fn is_idle(&self) -> bool {
        self.readers[..self.hot]
            .iter()
            .all(|it| it.reader.consumer.peek().is_none() && !it.reader.consumer.owes_report())
    }

    /// Asks each hot ring's producer to write to its socket, and answers whether it is safe to sleep.
    pub(super) fn arm(&self) -> bool {
        self.readers[..self.hot].iter().for_each(|it| it.reader.consumer.set_bell(Bell::Asleep));
        // Pairs with the fence in `Producer::seal`.
        fence(Ordering::SeqCst);
        self.is_idle()
    }

    /// How many times a ring has become hot, and how many times one has stopped being so.
    pub(super) fn changes(&self) -> (u64, u64) {
        (self.cooled + self.hot as u64, self.cooled)
    }

    fn place(&self, index: usize) -> Option<usize> {
        self.places.get(index)?.map(|place| place as usize)
    }

    /// Makes the hot reader at `place` cold, and returns its new place.
    fn cool(&mut self, place: usize) -> usize {
        self.hot -= 1;
        self.cooled += 1;
        self.swap(place, self.hot);
        self.hot
    }

    fn swap(&mut self, first: usize, second: usize) {
        self.readers.swap(first, second);
        for place in [first, second] {
            self.places[self.readers[place].reader.ep.index()] = Some(place as u32);
        }
    }
}
