//! The worker's side of its completion queues.
//!
//! A queue counts each operation that it tracks exactly once, and gives its entries in the order of their ends.

use std::collections::VecDeque;

use ucs::slots::{SlotId, Slots};

use super::records::{Disposition, RecordId, Records};
use crate::api::buffer::Erased;
use crate::api::entry::{Counts, Entry};
use crate::api::report::Report;
use crate::matching::chains::{Chains, Links, Pair};
use crate::raw::RequestId;

/// The user's slice, while a queue is polled.
pub(in crate::api) struct Batch<'a> {
    pub queue: SlotId,
    pub entries: &'a mut [Entry],
    pub filled: usize,
}

impl Batch<'_> {
    #[inline]
    pub fn has_room(&self) -> bool {
        self.filled < self.entries.len()
    }

    /// Returns the buffer that was left in the entry which it overwrites.
    #[inline]
    pub fn push(&mut self, entry: Entry) -> Option<Erased> {
        self.filled += 1;
        std::mem::replace(&mut self.entries[self.filled - 1], entry).buffer
    }
}

#[derive(Default)]
pub(in crate::api) struct Queue {
    pub overflow: VecDeque<Entry>,
    pub counts: Counts,
    /// The records of its pending operations, and how many they are.
    pending: Pair,
    len: usize,
    /// The same by token, from the first cancellation until none is pending.
    by_token: Option<Chains<u64>>,
}

impl Queue {
    /// Makes room for the entries of its pending operations and of one more, and says whether there was memory for that.
    #[inline]
    pub fn try_reserve(&mut self) -> bool {
        self.overflow.try_reserve(self.len + 1).is_ok()
    }
}

#[derive(Default)]
pub(in crate::api) struct Queues {
    pub table: Slots<Queue>,
    pub links: Links,
}

impl Queues {
    /// Notes a pending operation of the queue `id`.
    #[inline]
    pub fn join(&mut self, id: SlotId, token: u64, record: RecordId) {
        let queue = &mut self.table[id];
        self.links.push(&mut queue.pending, record.0);
        queue.len += 1;
        queue.by_token.take_if(|chains| !chains.try_push(token, record.0));
    }

    /// Notes that it is over.
    #[inline]
    pub fn leave(&mut self, id: SlotId, token: u64, record: RecordId) {
        let Some(queue) = self.table.get_mut(id) else { return };
        self.links.remove(&mut queue.pending, record.0);
        queue.len -= 1;
        queue.by_token.take_if(|chains| {
            chains.remove(token, record.0);
            queue.len == 0
        });
    }

    /// A queue's pending operations.
    pub fn pending(&self, id: SlotId, records: &Records) -> impl Iterator<Item = RequestId> {
        records.each_op(self.links.iter(self.table[id].pending))
    }

    /// Those of them with `token`.
    pub fn pending_under(&mut self, id: SlotId, token: u64, records: &Records) -> Vec<RequestId> {
        let queue = &mut self.table[id];
        let mut slots = self.links.iter(queue.pending);
        let token_of = |slot| match records[RecordId(slot)].disposition {
            Some(Disposition::Queued { token, .. }) => token,
            _ => unreachable!("a queue lists only its own operations"),
        };
        let chains = match queue.by_token.take() {
            Some(chains) => chains,
            None => {
                let mut chains = Chains::default();
                if !slots.all(|slot| chains.try_push(token_of(slot), slot)) {
                    return records
                        .ops(self.links.iter(queue.pending).filter(|&slot| token_of(slot) == token));
                }
                chains
            }
        };
        records.ops(queue.by_token.insert(chains).iter(token))
    }

    /// Whether any queue has an entry that nobody has polled.
    pub fn have_entries(&self) -> bool {
        self.table.iter().any(|(_, queue)| !queue.overflow.is_empty())
    }

    /// Counts an operation, and makes its entry. Whatever is in `buffer` afterwards is to be dropped.
    #[inline]
    pub fn report(
        &mut self,
        id: SlotId,
        (token, quiet): (u64, bool),
        report: Report,
        buffer: &mut Option<Erased>,
        batch: Option<&mut Batch<'_>>,
    ) {
        let Some(Queue { counts, .. }) = self.table.get_mut(id) else { return };
        *if report.error.is_none() { &mut counts.successes } else { &mut counts.errors } += 1;
        if !quiet || report.error.is_some() {
            self.enter(id, token, report, buffer, batch);
        }
    }

    /// Makes an entry in a queue that is there.
    #[inline]
    pub fn enter(
        &mut self,
        id: SlotId,
        token: u64,
        report: Report,
        buffer: &mut Option<Erased>,
        batch: Option<&mut Batch<'_>>,
    ) {
        let (Report { operation, endpoint, value, len, error, .. }, overflow) =
            (report, &mut self.table[id].overflow);
        let entry = Entry { token, operation, len, endpoint, error, value, buffer: buffer.take() };
        match batch.filter(|batch| batch.queue == id && batch.has_room() && overflow.is_empty()) {
            Some(batch) => *buffer = batch.push(entry),
            None => overflow.push_back(entry),
        }
    }
}
