//! How futures wait.
//!
//! A future leaves its waker only while something drives the worker. Otherwise it makes progress itself, and asks
//! to be polled again, so it works on any executor. The last driver to go wakes those that relied on it.

use std::future::poll_fn;
use std::task::{Poll, Waker};

use hashbrown::HashMap;
use ucs::slots::{SlotId, Slots};

use super::records::RecordId;
use super::state::State;
use super::{Deferred, Shared};
use crate::api::report::{Report, Success};
use crate::raw::{EndpointId, ListenerId};
use crate::{AmId, Mode};

/// What a blocked thread polls with while it spins. It will poll again unasked, so this need not be kept.
pub(super) static SPINNING: &Waker = Waker::noop();

/// How many idle turns futures make by themselves before one yields the CPU.
const TURNS_PER_YIELD: u8 = 64;

/// What a future can wait for, apart from an operation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::api) enum Topic {
    /// Any event, since a message that no receive matches gives no notice.
    Traffic,
    Active(AmId),
    Listener(ListenerId),
    Failure(EndpointId),
}

#[derive(Default)]
pub(in crate::api) struct Parking {
    waiters: HashMap<Topic, Slots<Option<Waker>>>,
    /// Whether anyone has waited for [`Topic::Traffic`] since there last was some.
    wants_traffic: bool,
    drivers: usize,
    /// Whether a waker has been left since there last was no driver.
    relied_on: bool,
    idle_turns: u8,
}

impl Parking {
    /// Whether something makes progress for the futures.
    #[inline]
    pub fn is_driven(&self) -> bool {
        self.drivers > 0
    }

    #[inline]
    pub fn traffic(&mut self, deferred: &mut Deferred) {
        if self.wants_traffic {
            self.wants_traffic = false;
            self.wake(Topic::Traffic, deferred);
        }
    }

    pub fn wake(&mut self, topic: Topic, deferred: &mut Deferred) {
        if let Some(waiters) = self.waiters.get_mut(&topic) {
            waiters.iter_mut().for_each(|(_, waker)| deferred.wake(waker));
        }
    }

    pub fn wake_all(&mut self, deferred: &mut Deferred) {
        self.waiters.values_mut().flat_map(Slots::iter_mut).for_each(|(_, waker)| deferred.wake(waker));
    }
}

/// A future's place among those that wait for a topic, taken when it first needs one.
struct Waiter<'a, M: Mode> {
    shared: &'a Shared<M>,
    topic: Topic,
    id: Option<SlotId>,
}

impl<M: Mode> Waiter<'_, M> {
    fn place<'s>(&mut self, parking: &'s mut Parking) -> &'s mut Option<Waker> {
        parking.wants_traffic |= self.topic == Topic::Traffic;
        let waiters = parking.waiters.entry(self.topic).or_default();
        let id = *self.id.get_or_insert_with(|| waiters.insert(None));
        &mut waiters[id]
    }
}

impl<M: Mode> Drop for Waiter<'_, M> {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        drop(self.shared.peek(|state| {
            let waiters = state.parking.waiters.get_mut(&self.topic)?;
            let waker = waiters.remove(id);
            if waiters.is_empty() {
                state.parking.waiters.remove(&self.topic);
            }
            waker
        }));
    }
}

impl<M: Mode> Shared<M> {
    /// Waits until `ready` gives a value, which it may start to do whenever `topic` comes up.
    pub async fn until<T>(&self, topic: Topic, mut ready: impl FnMut(&mut State<M>) -> Option<T>) -> T {
        let mut waiter = Waiter { shared: self, topic, id: None };
        poll_fn(|cx| self.poll(cx.waker(), &mut ready, |state| waiter.place(&mut state.parking))).await
    }

    /// Makes progress for a future with `waker`, which waits for the operation with the record `id`, and returns the
    /// result if that comes first. It spins only on a thread that would do so anyway.
    ///
    /// It does nothing if the future relies on a driver, as it does in the last look before a sleep; if other
    /// operations are out, whose futures might be ready; or if someone sleeps, since polling disarms the worker.
    #[inline(always)]
    pub fn progress_for(&self, id: RecordId, waker: &Waker) -> Option<Success> {
        let is_blocked = std::ptr::eq(waker, SPINNING);
        let (success, is_due) = self.peek(
            #[inline(always)]
            |state| {
                let relies = !is_blocked && state.parking.is_driven();
                if relies || !state.records.is_lone() || !state.deferred.is_empty() {
                    return (None, false);
                }
                (state.progress_for_recorded(id, is_blocked), !state.deferred.is_empty())
            },
        );
        if is_due {
            self.run_deferred();
        }
        success
    }

    /// Takes the report of the operation with the record `id`, or sees to it that `waker` is woken.
    #[inline(never)]
    pub fn poll_record(&self, id: RecordId, waker: &Waker) -> Poll<Report> {
        self.run_handlers();
        self.poll(waker, |state| state.take_report(id), |state| state.records.park(id))
    }

    /// Asks `ready` for a value, and otherwise sees to it that `waker` is woken, by leaving it in `place` if need be.
    #[inline]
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
pub(in crate::api) struct Driving<M: Mode>(Shared<M>);

impl<M: Mode> Driving<M> {
    #[inline]
    pub fn new(shared: &Shared<M>) -> Self {
        shared.peek(|state| state.parking.drivers += 1);
        Self(shared.clone())
    }

    pub fn shared(&self) -> &Shared<M> {
        &self.0
    }
}

impl<M: Mode> Drop for Driving<M> {
    #[inline]
    fn drop(&mut self) {
        self.0.enter(|State { parking, records, deferred, .. }| {
            parking.drivers -= 1;
            if parking.drivers == 0 && std::mem::take(&mut parking.relied_on) {
                while let Some(waker) = records.unpark() {
                    deferred.wake(waker);
                }
                parking.wake_all(deferred);
            }
        });
    }
}
