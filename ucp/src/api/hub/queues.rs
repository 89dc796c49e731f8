//! The worker's side of its completion queues.
//!
//! A queue counts each operation that it tracks exactly once, and gives its entries in the order of their ends.

use std::collections::VecDeque;

use ucs::slots::{SlotId, Slots};

use crate::api::buffer::Erased;
use crate::api::entry::{Counts, Entry};
use crate::api::report::Report;

/// The caller's slice, while a queue is polled.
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
}

#[derive(Default)]
pub(in crate::api) struct Queues(pub Slots<Queue>);

impl Queues {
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
        let Some(Queue { overflow, counts }) = self.0.get_mut(id) else { return };
        let Report { operation, endpoint, value, len, error } = report;
        *if error.is_none() { &mut counts.successes } else { &mut counts.errors } += 1;
        if quiet && error.is_none() {
            return;
        }
        let entry = Entry { token, operation, len, endpoint, error, value, buffer: buffer.take() };
        match batch.filter(|batch| batch.queue == id && batch.has_room() && overflow.is_empty()) {
            Some(batch) => *buffer = batch.push(entry),
            None => overflow.push_back(entry),
        }
    }
}
