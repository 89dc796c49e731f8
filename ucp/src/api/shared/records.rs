//! The safe API's part of each request that is pending, or whose owner has not had its report yet.
//!
//! A record lies at its request's position in the engine's table, which keeps that position until the record is freed.
//! A post that works at once takes none.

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

impl From<RequestId> for RecordId {
    #[inline]
    fn from(request: RequestId) -> Self {
        Self(request.index())
    }
}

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
    /// What the engine knows a receive's copy of its message by.
    pub cookie: u64,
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
    /// Its link in [`Records::parked`], while it is in that list.
    next_parked: Option<Option<RecordId>>,
}

/// The value that an atomic operation has fetched into `scratch`.
#[inline]
fn fetched(scratch: &[u8]) -> u64 {
    scratch.first_chunk().copied().map_or(0, u64::from_le_bytes)
}

impl Record {
    #[inline]
    pub fn fetched(&self) -> u64 {
        fetched(&self.scratch)
    }
}

#[derive(Default)]
pub(in crate::api) struct Records {
    slots: Vec<Record>,
    /// How many are in use.
    used: usize,
    /// That of the next record.
    cookie: u64,
    /// The scratch space of the post under way.
    staged: Vec<u8>,
    /// The first of a list of the slots that may have a waker.
    parked: Option<RecordId>,
}

impl Records {
    /// How many positions have a record.
    #[inline]
    pub fn positions(&self) -> usize {
        self.slots.len()
    }

    /// Adds records up to the position before `end`, and says whether there was memory for that.
    pub fn try_grow(&mut self, end: usize) -> bool {
        self.slots
            .try_reserve(end - self.slots.len())
            .map(|()| self.slots.resize_with(end, Record::default))
            .is_ok()
    }

    /// The cookie for the post that is about to be made. No record has had it.
    #[inline]
    pub fn next_cookie(&self) -> u64 {
        self.cookie
    }

    /// Copies `bytes` to where they stay for as long as that post's record does.
    #[inline]
    pub fn stage(&mut self, bytes: &[u8]) -> Result<Span, Status> {
        self.staged.clear();
        self.staged.try_reserve(bytes.len()).map_err(|_| Status::NoMemory)?;
        self.staged.extend_from_slice(bytes);
        Ok(Span::new(self.staged.as_mut_ptr(), self.staged.len()))
    }

    /// What an atomic operation that was over within that post has fetched there.
    #[inline]
    pub fn fetched(&self) -> u64 {
        fetched(&self.staged)
    }

    /// Gives that post's record what it has staged.
    #[inline]
    pub fn keep_staged(&mut self, id: RecordId) {
        std::mem::swap(&mut self.slots[id.0].scratch, &mut self.staged);
    }

    /// Starts to use a record for that post.
    #[inline(always)]
    pub fn occupy(&mut self, id: RecordId, op: Option<RequestId>, operation: Operation) {
        let slot = &mut self.slots[id.0];
        (slot.op, slot.operation, slot.cookie) = (op, operation, self.cookie);
        (self.used, self.cookie) = (self.used + 1, self.cookie + 1);
    }

    #[inline(always)]
    pub fn free(&mut self, id: RecordId) {
        let slot = &mut self.slots[id.0];
        slot.op = None;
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
        self.each_op(slots).collect()
    }

    pub fn each_op(&self, slots: impl Iterator<Item = usize>) -> impl Iterator<Item = RequestId> {
        slots.filter_map(|slot| self.slots[slot].op)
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
