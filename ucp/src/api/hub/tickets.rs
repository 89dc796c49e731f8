//! The operations that the engine has not finished, or whose owners have not heard so yet.
//!
//! A ticket is its operation's cookie. The next one is known beforehand, so a post that works at once takes none.

use std::task::Waker;

use ucs::mem::Span;
use ucs::slots::SlotId;

use crate::api::buffer::Erased;
use crate::api::report::{Operation, Report};
use crate::raw::{Completion, Engine, OpId};

/// A slot that is given back keeps no more scratch space than this.
const IDLE_SCRATCH: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::api) struct Ticket(pub usize);

/// What becomes of an operation whose request has gone.
#[derive(Clone, Copy)]
pub(in crate::api) enum Fate {
    /// It has been cancelled, and nobody cares how it ends.
    Dropped,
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
    /// Bytes of its own, which stay put when the table grows.
    scratch: Vec<u8>,
    next_vacant: usize,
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

pub(in crate::api) struct Tickets {
    slots: Vec<Slot>,
    /// The first of a list of vacant slots, which is never empty and ends with the last slot.
    vacant: usize,
    /// How many are not vacant.
    issued: usize,
}

impl Default for Tickets {
    fn default() -> Self {
        Self { slots: vec![Slot::default()], vacant: 0, issued: 0 }
    }
}

impl Tickets {
    /// The ticket that [`issue`](Self::issue) gives next.
    #[inline(always)]
    pub fn next(&self) -> Ticket {
        Ticket(self.vacant)
    }

    /// Copies `bytes` to where they stay for as long as the next ticket does.
    #[inline(always)]
    pub fn stage(&mut self, bytes: &[u8]) -> Span {
        let scratch = &mut self.slots[self.vacant].scratch;
        scratch.clear();
        scratch.extend_from_slice(bytes);
        Span::new(scratch.as_mut_ptr(), scratch.len())
    }

    #[inline(always)]
    pub fn issue(&mut self, op: OpId, operation: Operation) -> Ticket {
        self.occupy(Some(op), operation)
    }

    /// A ticket for an operation that has failed within its post, so that no other path has to carry an error.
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
        if ticket.0 + 1 == self.slots.len() {
            self.grow();
        }
        ticket
    }

    #[cold]
    fn grow(&mut self) {
        self.vacant = self.slots.len();
        self.slots.push(Slot::default());
    }

    /// The operation's report, if it is over, in which case the ticket is given back.
    #[inline(always)]
    pub fn redeem(&mut self, ticket: Ticket) -> Option<Report> {
        let report = self[ticket].report.take()?;
        self.vacate(ticket);
        Some(report)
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

    /// The pending operations that `wanted` accepts.
    pub fn pending(&self, wanted: impl Fn(&Slot) -> bool) -> Vec<OpId> {
        self.slots.iter().filter(|slot| wanted(slot)).filter_map(|slot| slot.op).collect()
    }

    pub fn wakers(&mut self) -> impl Iterator<Item = &mut Option<Waker>> {
        self.slots.iter_mut().map(|slot| &mut slot.waker)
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
