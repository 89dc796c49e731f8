//! How futures wait.
//!
//! A future leaves its waker only while something drives the worker. Otherwise it makes progress itself, and asks
//! to be polled again, so it works on any executor. The last driver to go wakes those that relied on it.

use std::future::poll_fn;
use std::task::{Poll, Waker};

use hashbrown::HashMap;
use ucs::slots::{SlotId, Slots};

use super::state::State;
use super::tickets::Ticket;
use super::{Chores, Hub};
use crate::api::report::{Report, Success};
use crate::raw::{EndpointId, ListenerId};
use crate::{AmId, Mode};

/// What a blocked thread polls with while it spins. It will poll again unasked, so this need not be kept.
pub(super) static SPINNING: &Waker = Waker::noop();

/// How many idle turns futures make by themselves before one offers the CPU to other threads.
const TURNS_PER_YIELD: u8 = 64;

/// What a future can wait for, apart from an operation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::api) enum Topic {
    /// Any event, since a message that no receive matches gives no notice.
    Traffic,
    Inbox(AmId),
    Listener(ListenerId),
    Failure(EndpointId),
}

#[derive(Default)]
pub(in crate::api) struct Parking {
    seats: HashMap<Topic, Slots<Option<Waker>>>,
    /// Whether anyone has waited for [`Topic::Traffic`] since there last was some.
    wants_traffic: bool,
    drivers: usize,
    /// Whether a waker has been left since there last was no driver.
    relied_on: bool,
    idle_turns: u8,
}

impl Parking {
    /// Whether something makes progress for the futures.
    #[inline(always)]
    pub fn is_driven(&self) -> bool {
        self.drivers > 0
    }

    #[inline(always)]
    pub fn traffic(&mut self, chores: &mut Chores) {
        if self.wants_traffic {
            self.wants_traffic = false;
            self.wake(Topic::Traffic, chores);
        }
    }

    pub fn wake(&mut self, topic: Topic, chores: &mut Chores) {
        if let Some(seats) = self.seats.get_mut(&topic) {
            seats.iter_mut().for_each(|(_, waker)| chores.wake(waker));
        }
    }

    pub fn wake_all(&mut self, chores: &mut Chores) {
        self.seats.values_mut().flat_map(Slots::iter_mut).for_each(|(_, waker)| chores.wake(waker));
    }
}

/// A future's place among those that wait for a topic, taken when it first needs one.
struct Seat<'a, M: Mode> {
    hub: &'a Hub<M>,
    topic: Topic,
    id: Option<SlotId>,
}

impl<M: Mode> Seat<'_, M> {
    fn place<'s>(&mut self, parking: &'s mut Parking) -> &'s mut Option<Waker> {
        parking.wants_traffic |= self.topic == Topic::Traffic;
        let seats = parking.seats.entry(self.topic).or_default();
        let id = *self.id.get_or_insert_with(|| seats.insert(None));
        &mut seats[id]
    }
}

impl<M: Mode> Drop for Seat<'_, M> {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        drop(self.hub.peek(|state| {
            let seats = state.parking.seats.get_mut(&self.topic)?;
            let waker = seats.remove(id);
            if seats.is_empty() {
                state.parking.seats.remove(&self.topic);
            }
            waker
        }));
    }
}

impl<M: Mode> Hub<M> {
    /// Waits until `ready` gives a value, which it may start to do whenever `topic` comes up.
    pub async fn until<T>(&self, topic: Topic, mut ready: impl FnMut(&mut State<M>) -> Option<T>) -> T {
        let mut seat = Seat { hub: self, topic, id: None };
        poll_fn(|cx| self.poll(cx.waker(), &mut ready, |state| seat.place(&mut state.parking))).await
    }

    /// Has a future with `waker` make a [sprint](super::sprint), unless it relies on a driver or other operations are
    /// out, whose futures might be ready. It spins only on a thread that would do so anyway.
    ///
    /// A sprint disarms the worker. So none is made in the last look before a sleep, which has a waker of its own and
    /// counts as a driver, nor where other threads may be asleep.
    #[inline(always)]
    pub fn sprint(&self, ticket: Ticket, waker: &Waker) -> Option<Success> {
        let is_blocked = std::ptr::eq(waker, SPINNING);
        if M::THREADS || (!is_blocked && self.peek(|state| state.parking.is_driven())) {
            return None;
        }
        self.enter(
            #[inline(always)]
            |state| if state.tickets.is_lone() { state.sprint(ticket, is_blocked) } else { None },
        )
    }

    /// Redeems `ticket`, or sees to it that `waker` is woken.
    #[inline(never)]
    pub fn poll_ticket(&self, ticket: Ticket, waker: &Waker) -> Poll<Report> {
        self.run_handlers();
        self.poll(waker, |state| state.redeem(ticket), |state| state.tickets.park(ticket))
    }

    /// Asks `ready` for a value, and otherwise sees to it that `waker` is woken, by leaving it in `place` if need be.
    #[inline(always)]
    fn poll<T>(
        &self,
        waker: &Waker,
        mut ready: impl FnMut(&mut State<M>) -> Option<T>,
        place: impl FnOnce(&mut State<M>) -> &mut Option<Waker>,
    ) -> Poll<T> {
        match self.peek(|state| ready(state).ok_or(state.parking.is_driven())) {
            Ok(value) => Poll::Ready(value),
            Err(true) if std::ptr::eq(waker, SPINNING) => Poll::Pending,
            Err(is_driven) => self.park(is_driven, waker, ready, place),
        }
    }

    #[inline(never)]
    fn park<T>(
        &self,
        is_driven: bool,
        waker: &Waker,
        mut ready: impl FnMut(&mut State<M>) -> Option<T>,
        place: impl FnOnce(&mut State<M>) -> &mut Option<Waker>,
    ) -> Poll<T> {
        let was_idle = !is_driven && self.progress() == 0;
        let mut spare = is_driven.then(|| waker.clone());
        let (mut is_parked, mut should_yield) = (false, false);
        let value = self.peek(|state| {
            let value = ready(state);
            if value.is_none() && is_driven && state.parking.is_driven() {
                std::mem::swap(place(state), &mut spare);
                (state.parking.relied_on, is_parked) = (true, true);
            } else if value.is_none() && was_idle {
                state.parking.idle_turns = (state.parking.idle_turns + 1) % TURNS_PER_YIELD;
                should_yield = state.parking.idle_turns == 0;
            }
            value
        });
        if should_yield {
            std::thread::yield_now();
        }
        if value.is_none() && !is_parked {
            waker.wake_by_ref();
        }
        value.map_or(Poll::Pending, Poll::Ready)
    }
}

/// Tells futures, for as long as it lives, that its holder makes progress for them.
pub(in crate::api) struct Driving<M: Mode>(Hub<M>);

impl<M: Mode> Driving<M> {
    #[inline]
    pub fn new(hub: &Hub<M>) -> Self {
        hub.peek(|state| state.parking.drivers += 1);
        Self(hub.clone())
    }

    pub fn hub(&self) -> &Hub<M> {
        &self.0
    }
}

impl<M: Mode> Drop for Driving<M> {
    #[inline]
    fn drop(&mut self) {
        self.0.enter(|State { parking, tickets, chores, .. }| {
            parking.drivers -= 1;
            if parking.drivers == 0 && std::mem::take(&mut parking.relied_on) {
                while let Some(waker) = tickets.unpark() {
                    chores.wake(waker);
                }
                parking.wake_all(chores);
            }
        });
    }
}
