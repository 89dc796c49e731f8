//! Completion queues and counters, for programs that drive a worker from their own loop.
//!
//! A queue counts each operation that it tracks exactly once, and gives its entries in the order of their ends.

use std::collections::VecDeque;
use std::fmt;

use ucs::slots::{SlotId, Slots};
use ucs::{Error, Result};

use super::buffer::{Erased, Parked};
use super::hub::Hub;
use super::hub::tickets::Fate;
use super::report::Report;
use crate::{EndpointId, Mode, Operation, Outcome, Request, Single, Tag};

/// How an operation ended.
#[non_exhaustive]
pub struct Entry {
    /// What it was tracked under.
    pub token: u64,
    /// What it was.
    pub operation: Operation,
    /// How many bytes it moved. For a receive that was `Truncated`, the message's whole length.
    pub len: usize,
    /// Where it went, or for a receive the sender's endpoint.
    pub endpoint: EndpointId,
    /// Why it failed, if it did: the status, the vendor's code, and a sentence that names the local device,
    /// the peer and the likely cause.
    pub error: Option<Error>,
    value: u64,
    buffer: Option<Erased>,
}

impl Entry {
    /// The sender's tag, for a tagged receive.
    pub fn tag(&self) -> Option<Tag> {
        (self.operation == Operation::Receive).then_some(Tag(self.value))
    }

    /// The old value, for an atomic operation that fetched it.
    pub fn fetched(&self) -> Option<u64> {
        (self.operation == Operation::FetchAtomic && self.error.is_none()).then_some(self.value)
    }

    /// Takes the operation's buffer, if it is a `B`. One that is left goes when the entry is dropped or overwritten.
    #[inline]
    pub fn take_buffer<B: 'static>(&mut self) -> Option<B> {
        let buffer = self.buffer.take_if(|buffer| (**buffer).is::<Parked<B>>())?;
        Some(buffer.downcast::<Parked<B>>().ok()?.into_inner().into_inner())
    }
}

impl Default for Entry {
    fn default() -> Self {
        let (operation, endpoint) = (Operation::default(), EndpointId::NONE);
        Self { token: 0, operation, len: 0, endpoint, error: None, value: 0, buffer: None }
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { token, operation, len, endpoint, error, .. } = self;
        let mut entry = f.debug_struct("Entry");
        entry.field("token", token).field("operation", operation).field("len", len);
        entry.field("endpoint", endpoint).field("error", error).finish_non_exhaustive()
    }
}

/// How many of a queue's operations are over, whether they gave an entry or not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Those that worked.
    pub successes: u64,
    /// Those that failed.
    pub errors: u64,
}

/// The caller's slice, while a queue is polled.
pub(super) struct Batch<'a> {
    queue: SlotId,
    entries: &'a mut [Entry],
    filled: usize,
}

impl Batch<'_> {
    #[inline]
    fn has_room(&self) -> bool {
        self.filled < self.entries.len()
    }

    /// Returns the buffer that was left in the entry which it overwrites.
    #[inline]
    fn push(&mut self, entry: Entry) -> Option<Erased> {
        self.filled += 1;
        std::mem::replace(&mut self.entries[self.filled - 1], entry).buffer
    }
}

#[derive(Default)]
struct Queue {
    overflow: VecDeque<Entry>,
    counts: Counts,
}

/// The worker's side of its queues.
#[derive(Default)]
pub(super) struct Queues(Slots<Queue>);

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

/// Collects the ends of a worker's operations, to be read in batches, and counts them.
/// Dropping it [cancels](Request::cancel) those that are pending.
///
/// ```
/// # use ucp::{Entry, Tag};
/// # let context = ucp::Context::builder().config(ucp::Config::default().with("TLS", "self")?).build()?;
/// # let worker = ucp::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address()?)?;
/// let queue = worker.completion_queue();
/// queue.track(1, worker.receive(Tag(7), vec![0; 64]));
/// queue.track_quietly(2, endpoint.send(Tag(7), "hello"));
///
/// let mut entries: [Entry; 16] = Default::default();
/// assert_eq!(queue.wait(&mut entries)?, 1);
/// assert_eq!((entries[0].token, entries[0].len), (1, 5));
/// assert!(entries[0].take_buffer::<Vec<u8>>().unwrap().starts_with(b"hello"));
/// assert_eq!(queue.wait_for(2)?.successes, 2);
/// # Ok::<(), ucp::Error>(())
/// ```
pub struct CompletionQueue<M: Mode = Single> {
    hub: Hub<M>,
    id: SlotId,
    worker: u64,
}

impl<M: Mode> CompletionQueue<M> {
    pub(super) fn new(hub: &Hub<M>) -> Self {
        let (id, worker) = hub.peek(|state| (state.queues.0.insert(Queue::default()), state.engine.id()));
        Self { hub: hub.clone(), id, worker }
    }

    /// Has the end of `request` counted, and given as an entry with `token`.
    ///
    /// # Panics
    /// If it is pending on another worker.
    #[inline(always)]
    pub fn track<T: Outcome>(&self, token: u64, request: Request<T, M>) {
        self.add(token, false, request);
    }

    /// As [`track`](Self::track), but only a failure gives an entry. Otherwise the buffer is dropped.
    #[inline(always)]
    pub fn track_quietly<T: Outcome>(&self, token: u64, request: Request<T, M>) {
        self.add(token, true, request);
    }

    #[inline(always)]
    fn add<T: Outcome>(&self, token: u64, quiet: bool, request: Request<T, M>) {
        let fate = Fate::Queued { queue: self.id, token, quiet };
        if let Some((report, mut buffer)) = request.enqueue(self.worker, fate) {
            self.hub.enter(|state| state.queues.report(self.id, (token, quiet), report, &mut buffer, None));
        }
    }

    /// [Cancels](Request::cancel) the pending operations that were tracked under `token`.
    pub fn cancel(&self, token: u64) {
        self.cancel_if(|its| its == token);
    }

    fn cancel_if(&self, wanted: impl Fn(u64) -> bool) {
        let is_ours =
            |fate| matches!(fate, Fate::Queued { queue, token, .. } if queue == self.id && wanted(token));
        self.hub.enter(|state| state.cancel(state.tickets.pending(|slot| slot.fate.is_some_and(is_ours))));
    }

    /// Makes progress, fills the front of `entries`, and returns how many it filled.
    ///
    /// Entries that came while there was no slice, or no room in it, go first. New ones are written straight to it.
    #[inline]
    pub fn poll(&self, entries: &mut [Entry]) -> usize {
        let mut batch = self.overflow_into(entries);
        self.hub.turn(Some(&mut batch), true);
        batch.filled
    }

    /// As [`poll`](Self::poll), but blocks until there is an entry, unless there is no room for one.
    ///
    /// # Errors
    /// `TimedOut` after the worker's [timeout](crate::Worker::set_timeout), or `Canceled` if it is shut down.
    pub fn wait(&self, entries: &mut [Entry]) -> Result<usize> {
        match self.poll(entries) {
            0 if !entries.is_empty() => {
                self.hub.block_until(|| Some(self.overflow_into(entries).filled).filter(|&filled| filled > 0))
            }
            filled => Ok(filled),
        }
    }

    #[inline]
    fn overflow_into<'a>(&self, entries: &'a mut [Entry]) -> Batch<'a> {
        let mut batch = Batch { queue: self.id, entries, filled: 0 };
        if self.hub.peek(|state| !state.queues.0[self.id].overflow.is_empty()) {
            self.hub.enter(|state| {
                while batch.has_room()
                    && let Some(entry) = state.queues.0[self.id].overflow.pop_front()
                {
                    state.chores.release(batch.push(entry));
                }
            });
        }
        batch
    }

    /// Makes progress, and reads the counters.
    #[inline]
    pub fn counts(&self) -> Counts {
        self.hub.progress();
        self.counted()
    }

    /// Blocks until `total` operations are over, successes and errors together, and reads the counters.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    pub fn wait_for(&self, total: u64) -> Result<Counts> {
        self.hub
            .block_until(|| Some(self.counted()).filter(|counts| counts.successes + counts.errors >= total))
    }

    #[inline]
    fn counted(&self) -> Counts {
        self.hub.peek(|state| state.queues.0[self.id].counts)
    }
}

impl<M: Mode> Drop for CompletionQueue<M> {
    fn drop(&mut self) {
        drop(self.hub.peek(|state| state.queues.0.remove(self.id)));
        self.cancel_if(|_| true);
    }
}

impl<M: Mode> fmt::Debug for CompletionQueue<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue").field(&self.counted()).finish()
    }
}
