//! The operations that the engine has not finished, or whose owners have not heard so yet.
//!
//! A ticket is its operation's cookie. The next one is known beforehand, so a post that works at once takes none.

use std::task::Waker;

use ucs::Status;
use ucs::mem::Span;
use ucs::slots::SlotId;

use crate::api::buffer::{Erased, Room};
use crate::api::report::{Operation, Report};
use crate::raw::{self, Completion, Engine, MessageId, OpId};

/// A slot that is given back keeps no more scratch space than this.
const IDLE_SCRATCH: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::api) struct Ticket(pub usize);

/// What becomes of an operation whose request has gone.
#[derive(Clone, Copy)]
pub(in crate::api) enum Fate {
    /// It has been cancelled, and nobody cares how it ends.
    Dropped,
    /// It is a receive whose message will be copied out of its buffer, and given back in this place.
    Returned(MessageId, Room),
    /// It goes on, and only its scope hears of a failure.
    Detached,
    /// It sends a copy, which counts this much against its endpoint.
    Copied(crate::EndpointId, usize),
    Queued {
        queue: SlotId,
        token: u64,
        quiet: bool,
    },
}

#[derive(Default)]
pub(in crate::api) struct Slot {
    /// The engine's name for it, while it is pending.
    pub op: Option<OpId>,
    pub operation: Operation,
    pub scope: Option<SlotId>,
    pub report: Option<Report>,
    pub waker: Option<Waker>,
    pub fate: Option<Fate>,
    /// The buffer of a request that has gone.
    pub buffer: Option<Erased>,
    /// The message from an inbox whose data it receives, with its number, in case that has to go back.
    pub active: Option<(u64, raw::ActiveMessage)>,
    /// Bytes of its own, which stay put when the table grows.
    scratch: Vec<u8>,
    next_vacant: usize,
    /// Its link in [`Tickets::parked`], while it is in that list.
    next_parked: Option<Option<Ticket>>,
}

impl Slot {
    /// Notes that its operation is over, and says how.
    #[inline(always)]
    pub fn end(&mut self, engine: &Engine, mut completion: Completion) -> Report {
        self.op = None;
        if self.operation == Operation::FetchAtomic {
            completion.tag = self.fetched();
        }
        Report::of(engine, self.operation, completion)
    }

    /// The value that its atomic operation fetched into the scratch space.
    #[inline]
    pub fn fetched(&self) -> u64 {
        self.scratch.first_chunk().copied().map_or(0, u64::from_le_bytes)
    }
}

#[derive(Default)]
pub(in crate::api) struct Tickets {
    slots: Vec<Slot>,
    /// The first of a list of vacant slots, which ends just past the last slot.
    vacant: usize,
    /// How many are not vacant.
    issued: usize,
    /// The first of a list of the slots that may have a waker.
    parked: Option<Ticket>,
}

impl Tickets {
    /// Whether there is a [next](Self::next) ticket.
    #[inline(always)]
    pub fn has_next(&self) -> bool {
        self.vacant < self.slots.len()
    }

    /// How many slots there are.
    pub fn positions(&self) -> usize {
        self.slots.len()
    }

    /// Adds a slot, and says whether there was memory for that.
    pub fn try_grow(&mut self) -> bool {
        let has_room = self.slots.try_reserve(1).is_ok();
        if has_room {
            self.slots.push(Slot { next_vacant: self.slots.len() + 1, ..Slot::default() });
        }
        has_room
    }

    /// The ticket that [`issue`](Self::issue) gives next.
    #[inline(always)]
    pub fn next(&self) -> Ticket {
        Ticket(self.vacant)
    }

    /// Copies `bytes` to where they stay for as long as the next ticket does.
    #[inline(always)]
    pub fn stage(&mut self, bytes: &[u8]) -> Result<Span, Status> {
        let scratch = &mut self.slots[self.vacant].scratch;
        scratch.clear();
        scratch.try_reserve(bytes.len()).map_err(|_| Status::NoMemory)?;
        scratch.extend_from_slice(bytes);
        Ok(Span::new(scratch.as_mut_ptr(), scratch.len()))
    }

    #[inline(always)]
    pub fn issue(&mut self, op: OpId, operation: Operation) -> Ticket {
        self.occupy(Some(op), operation)
    }

    /// A ticket for an operation that is over within its post, and has an error or something to keep.
    #[cold]
    pub fn issue_over(&mut self, report: Report) -> Ticket {
        let ticket = self.occupy(None, report.operation);
        self[ticket].report = Some(report);
        ticket
    }

    #[inline(always)]
    fn occupy(&mut self, op: Option<OpId>, operation: Operation) -> Ticket {
        let ticket = self.next();
        let slot = &mut self[ticket];
        (slot.op, slot.operation) = (op, operation);
        self.vacant = slot.next_vacant;
        self.issued += 1;
        ticket
    }

    #[inline(always)]
    pub fn vacate(&mut self, ticket: Ticket) {
        let slot = &mut self.slots[ticket.0];
        (slot.op, slot.next_vacant) = (None, std::mem::replace(&mut self.vacant, ticket.0));
        self.issued -= 1;
        if slot.scratch.capacity() > IDLE_SCRATCH {
            slot.scratch = Vec::new();
        }
    }

    /// Whether none is out.
    #[inline(always)]
    pub fn are_all_in(&self) -> bool {
        self.issued == 0
    }

    /// Whether just one is out, so that nobody waits for any other operation.
    #[inline(always)]
    pub fn is_lone(&self) -> bool {
        self.issued == 1
    }

    /// The pending operations among these slots.
    pub fn ops(&self, slots: impl Iterator<Item = usize>) -> Vec<OpId> {
        slots.filter_map(|slot| self.slots[slot].op).collect()
    }

    /// The place for the waker of whoever waits for `ticket`.
    pub fn park(&mut self, ticket: Ticket) -> &mut Option<Waker> {
        let slot = &mut self.slots[ticket.0];
        if slot.next_parked.is_none() {
            slot.next_parked = Some(self.parked.replace(ticket));
        }
        &mut slot.waker
    }

    /// One of the places that [`park`](Self::park) has given out since this last gave it.
    pub fn unpark(&mut self) -> Option<&mut Option<Waker>> {
        let slot = &mut self.slots[self.parked?.0];
        self.parked = slot.next_parked.take().flatten();
        Some(&mut slot.waker)
    }
}

impl std::ops::Index<Ticket> for Tickets {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, ticket: Ticket) -> &Slot {
        &self.slots[ticket.0]
    }
}

impl std::ops::IndexMut<Ticket> for Tickets {
    #[inline(always)]
    fn index_mut(&mut self, ticket: Ticket) -> &mut Slot {
        &mut self.slots[ticket.0]
    }
}
