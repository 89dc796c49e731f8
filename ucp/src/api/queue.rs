//! Completion queues and counters, for programs that drive a worker from their own loop.

use std::fmt;

use ucs::slots::SlotId;
use ucs::{Result, Status};

use super::shared::Shared;
use super::shared::queues::{Batch, Queue};
use super::shared::records::Disposition;
use crate::{Counts, Endpoint, Entry, Listener, Mode, Outcome, Request, Single};

/// Collects the ends of a worker's operations, to be read in batches, and counts them.
/// Dropping it [cancels](Request::cancel) those that are pending, and drops its entries with what they have received.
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
    shared: Shared<M>,
    id: SlotId,
    worker: u64,
}

impl<M: Mode> CompletionQueue<M> {
    pub(super) fn new(shared: &Shared<M>) -> Self {
        let (id, worker) = shared.peek(|state| (state.queues.table.insert(Queue::default()), state.serial));
        Self { shared: shared.clone(), id, worker }
    }

    /// Has the end of `request` counted, and given as an entry with `token`.
    ///
    /// # Panics
    /// If it is pending on another worker, or if there is no memory for its entry. See [`reserve`](Self::reserve).
    #[inline]
    pub fn track<T: Outcome>(&self, token: u64, request: Request<T, M>) {
        self.add(token, false, request);
    }

    /// As [`track`](Self::track), but only a failure gives an entry. Otherwise the buffer is dropped.
    #[inline]
    pub fn track_quietly<T: Outcome>(&self, token: u64, request: Request<T, M>) {
        self.add(token, true, request);
    }

    /// Makes room to track one more request. A program that has to survive a lack of memory calls this before it posts.
    ///
    /// # Errors
    /// `NoMemory`.
    #[inline]
    pub fn reserve(&self) -> Result<()> {
        let has_room = self.shared.peek(|state| state.queues.table[self.id].try_reserve());
        if has_room { Ok(()) } else { Err(Status::NoMemory.into()) }
    }

    #[inline]
    fn add<T: Outcome>(&self, token: u64, quiet: bool, request: Request<T, M>) {
        if !(quiet && request.has_worked()) {
            self.reserve().expect("memory for a completion queue's entry");
        }
        let disposition = Disposition::Queued { queue: self.id, token, quiet };
        if let Some((report, mut buffer)) = request.enqueue(self.worker, disposition) {
            self.shared
                .enter(|state| state.queues.report(self.id, (token, quiet), report, &mut buffer, None));
        }
    }

    /// Has each client of `listener` given as an entry with `token`, from which to [take](Entry::take_client) it. One
    /// that is left there is rejected. Such entries are not counted.
    ///
    /// # Panics
    /// If it is another worker's.
    pub fn watch_listener(&self, token: u64, listener: &Listener<M>) {
        assert!(self.shared.is_same(listener.shared()), "the listener is another worker's");
        self.shared.enter(|state| state.watch_listener(listener.id(), (self.id, token)));
    }

    /// Has the failure of `endpoint`, as when its peer dies, given as one entry with `token`. That comes after the entries
    /// of the operations that fail with it, and is not counted. A peer's close is a failure only where the two met through
    /// a listener. Closing the endpoint ends the watch.
    ///
    /// # Panics
    /// If it is another worker's.
    pub fn watch_endpoint(&self, token: u64, endpoint: &Endpoint<M>) {
        assert!(self.shared.is_same(endpoint.shared()), "the endpoint is another worker's");
        self.shared.enter(|state| state.watch_failure(endpoint.id(), (self.id, token)));
    }

    /// [Cancels](Request::cancel) the pending operations that were tracked under `token`.
    pub fn cancel(&self, token: u64) {
        self.shared.enter(|state| {
            let pending = state.queues.pending_under(self.id, token, &state.records);
            state.cancel(pending);
        });
    }

    /// Makes progress, fills the front of `entries`, and returns how many it filled.
    ///
    /// Entries that came while there was no slice, or no room in it, go first. New ones are written straight to it.
    #[inline]
    pub fn poll(&self, entries: &mut [Entry]) -> usize {
        let mut batch = self.overflow_into(entries);
        if self.shared.turn(Some(&mut batch), true) > 0 && batch.has_room() {
            // What it watches is not written straight to the slice.
            return batch.filled + self.overflow_into(&mut batch.entries[batch.filled..]).filled;
        }
        batch.filled
    }

    /// As [`poll`](Self::poll), but blocks until there is an entry, unless there is no room for one.
    ///
    /// # Errors
    /// `TimedOut` after the worker's [timeout](crate::Worker::set_timeout), or `Canceled` if it is shut down.
    pub fn wait(&self, entries: &mut [Entry]) -> Result<usize> {
        match self.poll(entries) {
            0 if !entries.is_empty() => self
                .shared
                .block_until(|| Some(self.overflow_into(entries).filled).filter(|&filled| filled > 0)),
            filled => Ok(filled),
        }
    }

    #[inline]
    fn overflow_into<'a>(&self, entries: &'a mut [Entry]) -> Batch<'a> {
        let mut batch = Batch { queue: self.id, entries, filled: 0 };
        if self.shared.peek(|state| !state.queues.table[self.id].overflow.is_empty()) {
            self.shared.enter(|state| {
                while batch.has_room()
                    && let Some(entry) = state.queues.table[self.id].overflow.pop_front()
                {
                    state.deferred.release(batch.push(entry));
                }
            });
        }
        batch
    }

    /// Makes progress, and reads the counters.
    #[inline]
    pub fn counts(&self) -> Counts {
        self.shared.progress();
        self.counted()
    }

    /// Blocks until `total` operations are over, successes and errors together, and reads the counters.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    pub fn wait_for(&self, total: u64) -> Result<Counts> {
        self.shared
            .block_until(|| Some(self.counted()).filter(|counts| counts.successes + counts.errors >= total))
    }

    #[inline]
    fn counted(&self) -> Counts {
        self.shared.peek(|state| state.queues.table[self.id].counts)
    }
}

impl<M: Mode> Drop for CompletionQueue<M> {
    fn drop(&mut self) {
        drop(self.shared.enter(|state| {
            // With no list of them, since memory may have run out.
            for op in state.queues.pending(self.id, &state.records) {
                state.engine.cancel(op);
            }
            let queue = state.queues.table.remove(self.id);
            state.take_notices(None);
            queue
        }));
    }
}

impl<M: Mode> fmt::Debug for CompletionQueue<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue").field(&self.counted()).finish()
    }
}
