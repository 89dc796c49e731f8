//! What the safe API keeps for each operation that is pending, or whose owner has not had its report yet.
//!
//! A record's id is its operation's cookie. The next one is known beforehand, so a post that works at once takes none.

use std::task::Waker;

use ucs::Status;
use ucs::mem::Span;
use ucs::slots::SlotId;

use crate::api::buffer::{Erased, Room};
use crate::api::report::{Operation, Report};
use crate::raw::{self, MessageId, RequestId};

/// A record that is freed keeps no more scratch space than this.
const IDLE_SCRATCH: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::api) struct RecordId(pub usize);

/// What becomes of an operation whose request has gone.
#[derive(Clone, Copy)]
pub(in crate::api) enum Disposition {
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
pub(in crate::api) struct Record {
    /// The engine's name for it, while it is pending.
    pub op: Option<RequestId>,
    pub operation: Operation,
    pub scope: Option<SlotId>,
    pub report: Option<Report>,
    pub waker: Option<Waker>,
    pub disposition: Option<Disposition>,
    /// The buffer of a request that has gone.
    pub buffer: Option<Erased>,
    /// The message from an inbox whose data it receives, with its number, in case that has to go back.
    pub active: Option<(u64, raw::ActiveMessage)>,
    /// Bytes of its own, which stay put when the table grows.
    scratch: Vec<u8>,
    next_vacant: usize,
    /// Its link in [`Records::parked`], while it is in that list.
    next_parked: Option<Option<RecordId>>,
}

impl Record {
    /// The value that its atomic operation fetched into the scratch space.
    #[inline]
    pub fn fetched(&self) -> u64 {
        self.scratch.first_chunk().copied().map_or(0, u64::from_le_bytes)
    }
}

#[derive(Default)]
pub(in crate::api) struct Records {
    slots: Vec<Record>,
    /// The first of a list of vacant slots, which ends just past the last slot.
    vacant: usize,
    /// How many are not vacant.
    used: usize,
    /// The first of a list of the slots that may have a waker.
    parked: Option<RecordId>,
}

impl Records {
    /// Whether there is a [next](Self::next) record.
    #[inline]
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
            self.slots.push(Record { next_vacant: self.slots.len() + 1, ..Record::default() });
        }
        has_room
    }

    /// The record that [`insert`](Self::insert) gives next.
    #[inline]
    pub fn next(&self) -> RecordId {
        RecordId(self.vacant)
    }

    /// Copies `bytes` to where they stay for as long as the next record does.
    #[inline]
    pub fn stage(&mut self, bytes: &[u8]) -> Result<Span, Status> {
        let scratch = &mut self.slots[self.vacant].scratch;
        scratch.clear();
        scratch.try_reserve(bytes.len()).map_err(|_| Status::NoMemory)?;
        scratch.extend_from_slice(bytes);
        Ok(Span::new(scratch.as_mut_ptr(), scratch.len()))
    }

    #[inline(always)]
    pub fn insert(&mut self, op: RequestId, operation: Operation) -> RecordId {
        self.occupy(Some(op), operation)
    }

    /// A record for an operation that is over within its post, and has an error or something to keep.
    #[cold]
    pub fn insert_over(&mut self, report: Report) -> RecordId {
        let id = self.occupy(None, report.operation);
        self[id].report = Some(report);
        id
    }

    #[inline(always)]
    fn occupy(&mut self, op: Option<RequestId>, operation: Operation) -> RecordId {
        let id = self.next();
        let slot = &mut self[id];
        (slot.op, slot.operation) = (op, operation);
        self.vacant = slot.next_vacant;
        self.used += 1;
        id
    }

    #[inline(always)]
    pub fn free(&mut self, id: RecordId) {
        let slot = &mut self.slots[id.0];
        (slot.op, slot.next_vacant) = (None, std::mem::replace(&mut self.vacant, id.0));
        self.used -= 1;
        if slot.scratch.capacity() > IDLE_SCRATCH {
            slot.scratch = Vec::new();
        }
    }

    /// Whether none is in use.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.used == 0
    }

    /// Whether just one is in use, so that nobody waits for any other operation.
    #[inline]
    pub fn is_lone(&self) -> bool {
        self.used == 1
    }

    /// The pending operations among these slots.
    pub fn ops(&self, slots: impl Iterator<Item = usize>) -> Vec<RequestId> {
        slots.filter_map(|slot| self.slots[slot].op).collect()
    }

    /// The place for the waker of whoever waits for `id`.
    pub fn park(&mut self, id: RecordId) -> &mut Option<Waker> {
        let slot = &mut self.slots[id.0];
        if slot.next_parked.is_none() {
            slot.next_parked = Some(self.parked.replace(id));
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

impl std::ops::Index<RecordId> for Records {
    type Output = Record;

    #[inline]
    fn index(&self, id: RecordId) -> &Record {
        &self.slots[id.0]
    }
}

impl std::ops::IndexMut<RecordId> for Records {
    #[inline]
    fn index_mut(&mut self, id: RecordId) -> &mut Record {
        &mut self.slots[id.0]
    }
}
