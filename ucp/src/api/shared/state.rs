//! The engine, and who is to hear each of its notices.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hashbrown::HashMap;
use ucs::{Error, Status};

use super::Deferred;
use super::callbacks::{self, Callbacks};
use super::park::{Parking, Topic};
use super::queues::{Batch, Queues};
use super::records::{Disposition, RecordId, Records};
use super::scopes::Scopes;
use super::watches::Watches;
use crate::Mode;
use crate::api::buffer::Erased;
use crate::api::report::{Operation, Report, Success};
use crate::raw::{self, Completion, EndpointId, Engine, ListenerId, Notice, Polled, RequestId};

/// How often a thread that waits for one operation polls in vain before it looks at anything else.
const SPIN_POLLS: usize = 64;

pub(in crate::api) struct State<M: Mode> {
    /// First, so that it lets go of memory before anything frees it.
    pub engine: Engine,
    /// Tells it from every other worker of this process, as the id of a simulated one does not.
    pub serial: u64,
    pub records: Records,
    pub deferred: Deferred,
    pub callbacks: Callbacks<M>,
    pub parking: Parking,
    pub queues: Queues,
    pub scopes: Scopes,
    pub watches: Watches,
    /// The clients that wait at each listener.
    pub listeners: HashMap<ListenerId, VecDeque<raw::ConnectionRequest>>,
    /// How much `try_send` has copied for each endpoint and not yet sent.
    pub copies: HashMap<EndpointId, usize>,
    /// How long a blocking call may wait.
    pub timeout: Option<Duration>,
    /// How many `Worker` handles there are.
    pub owners: usize,
    pub is_shut_down: bool,
}

impl<M: Mode> State<M> {
    pub fn new(mut engine: Engine) -> Self {
        static WORKERS: AtomicU64 = AtomicU64::new(0);
        engine.allow_returns();
        engine.keep_positions();
        Self {
            engine,
            serial: WORKERS.fetch_add(1, Ordering::Relaxed),
            records: Records::default(),
            deferred: Deferred::default(),
            callbacks: Callbacks::default(),
            parking: Parking::default(),
            queues: Queues::default(),
            scopes: Scopes::default(),
            watches: Watches::default(),
            listeners: HashMap::new(),
            copies: HashMap::new(),
            timeout: None,
            owners: 1,
            is_shut_down: false,
        }
    }

    /// Sees to it that there is a record for the next request, and says whether there was memory for that.
    #[inline]
    pub fn reserve_record(&mut self) -> bool {
        let position = self.engine.next_position();
        position < self.records.positions() || self.grow(position + 1)
    }

    /// Adds records, and room for all that their operations' ends can lead to.
    #[cold]
    fn grow(&mut self, end: usize) -> bool {
        self.scopes.links.try_reserve(end)
            && self.queues.links.try_reserve(end)
            && self.deferred.try_reserve(end)
            && self.records.try_grow(end)
    }

    /// Gives the latest post's request its record.
    #[inline(always)]
    pub fn insert(&mut self, op: RequestId, operation: Operation) -> RecordId {
        let id = RecordId::from(op);
        // Only a post that starts requests of the engine's own first gets another position than was reserved.
        assert!(id.0 < self.records.positions() || self.grow(id.0 + 1), "memory for a request's record");
        self.records.occupy(id, Some(op), operation);
        id
    }

    /// A record for an operation that is over within its post, and has an error or something to keep.
    #[cold]
    pub fn insert_over(&mut self, report: Report) -> Option<RecordId> {
        let Some(id) = self.reserve_record().then(|| self.engine.take_position()).flatten().map(RecordId)
        else {
            self.engine.drop_copy(self.records.next_cookie());
            return None;
        };
        self.records.occupy(id, None, report.operation);
        self.records[id].report = Some(report);
        Some(id)
    }

    /// The operation's report, if it is over, in which case the record is given back.
    #[inline(always)]
    pub fn take_report(&mut self, id: RecordId) -> Option<Report> {
        let report = self.records[id].report.take()?;
        self.free(id);
        Some(report)
    }

    /// Gives back the record of an operation that is over, and drops what was kept to undo it.
    #[inline(always)]
    pub(super) fn free(&mut self, id: RecordId) {
        self.engine.drop_copy(self.records[id].cookie);
        if let Some((_, message)) = self.records[id].active.take() {
            callbacks::discard(&mut self.engine, message);
        }
        self.records.free(id);
        self.engine.release_position(id.0);
    }

    /// Whether a completion queue, an inbox or a listener has something that nobody has taken.
    pub fn has_unread(&self) -> bool {
        self.queues.have_entries()
            || self.callbacks.have_queued()
            || self.listeners.values().any(|clients| !clients.is_empty())
    }

    /// Polls the transports and acts on what has happened, and returns how much that was.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn progress(&mut self, batch: Option<&mut Batch<'_>>) -> usize {
        match self.poll() {
            Polled::Over(0) if !self.engine.has_notices() => 0,
            polled => self.finish_round(polled, batch),
        }
    }

    /// As [`progress`](Self::progress), for a thread that waits for the operation with the record `id`. If the engine
    /// hands over that completion first, it is returned, and only the request's position is freed. Otherwise `missed` runs before
    /// anything is acted on.
    ///
    /// If it `may_spin`, and no other thread can be waiting for the lock, it polls for a while.
    #[inline(always)]
    pub fn progress_for(
        &mut self,
        id: RecordId,
        may_spin: bool,
        missed: impl FnOnce(&mut Self),
    ) -> Option<Success> {
        let mut polls = if may_spin && !M::THREADS { SPIN_POLLS } else { 0 };
        loop {
            match self.poll() {
                Polled::Received { completion: (ended, success), .. } if ended == id => {
                    self.engine.release_position(id.0);
                    return Some(success);
                }
                Polled::Over(0) if polls > 0 && !self.engine.has_notices() => polls -= 1,
                polled => {
                    std::hint::cold_path();
                    missed(self);
                    self.finish_round(polled, None);
                    return None;
                }
            }
        }
    }

    /// As [`progress_for`](Self::progress_for), and frees the record if that returns the operation's result. It does
    /// nothing for an operation that is over, or whose end has more to do than give its result.
    #[inline(always)]
    pub fn progress_for_recorded(&mut self, id: RecordId, may_spin: bool) -> Option<Success> {
        let record = &self.records[id];
        let is_plain = record.scope.is_none() && record.waker.is_none() && record.active.is_none();
        if record.op.is_none() || !is_plain || record.operation == Operation::FetchAtomic {
            return None;
        }
        let success = self.progress_for(id, may_spin, |_| {})?;
        self.records.free(id);
        Some(success)
    }

    /// Polls the engine, which hands over a short message's completion with no notice. That has always succeeded.
    #[inline(always)]
    fn poll(&mut self) -> Polled<(RecordId, Success)> {
        self.engine.poll_with(|completion| Some((completion.request.into(), Success::of(completion))))
    }

    /// Acts on what the engine has `polled`, on the rest of its round, and on its notices. Returns how many things
    /// that was.
    #[inline(never)]
    fn finish_round(
        &mut self,
        mut polled: Polled<(RecordId, Success)>,
        mut batch: Option<&mut Batch<'_>>,
    ) -> usize {
        let mut events = 0;
        loop {
            match polled {
                Polled::Received { completion: (id, success), last } => {
                    self.end(id, success.report(self.records[id].operation), batch.as_deref_mut());
                    events += 1;
                    if last {
                        break;
                    }
                }
                Polled::Active { message, .. } => {
                    self.route(message);
                    events += 1;
                }
                Polled::Over(more) => break events += more,
            }
            polled = self.poll();
        }
        if events > 0 {
            self.parking.traffic(&mut self.deferred);
        }
        if self.engine.has_notices() { events + self.take_notices(batch) } else { events }
    }

    #[inline]
    fn route(&mut self, message: raw::ActiveMessage) {
        if let Some(inbox) = self.callbacks.route(&mut self.engine, message) {
            self.parking.wake(Topic::Active(inbox), &mut self.deferred);
        }
    }

    #[inline]
    pub fn take_notices(&mut self, mut batch: Option<&mut Batch<'_>>) -> usize {
        let mut count = 0;
        while let Some(notice) = self.engine.next_notice() {
            count += 1;
            match notice {
                Notice::Completed(completion) => self.complete(completion, batch.as_deref_mut()),
                other => self.act_on(other),
            }
        }
        count
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn complete(&mut self, completion: Completion, batch: Option<&mut Batch<'_>>) {
        let id = RecordId::from(completion.request);
        self.end(id, Report::of(&self.engine, self.records[id].operation, completion), batch);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn end(&mut self, id: RecordId, mut report: Report, batch: Option<&mut Batch<'_>>) {
        let record = &mut self.records[id];
        record.op = None;
        if report.operation == Operation::FetchAtomic {
            report.value = record.fetched();
        }
        if let Some(scope) = record.scope.take() {
            let is_detached = matches!(record.disposition, Some(Disposition::Detached));
            self.scopes.returned(scope, id, report.error.as_ref().filter(|_| is_detached));
        }
        self.deferred.wake(&mut record.waker);
        match record.disposition.take() {
            None => record.report = Some(report),
            Some(disposition) => self.end_abandoned(id, disposition, report, batch),
        }
    }

    /// Ends an operation whose request has gone.
    #[inline(never)]
    fn end_abandoned(
        &mut self,
        id: RecordId,
        disposition: Disposition,
        report: Report,
        batch: Option<&mut Batch<'_>>,
    ) {
        let mut buffer = self.records[id].buffer.take();
        match disposition {
            Disposition::Returned(message, room) => {
                self.refill(message, self.records[id].cookie, room, &report)
            }
            Disposition::Queued { queue, token, quiet } => {
                self.queues.leave(queue, token, id);
                self.queues.report(queue, (token, quiet), report, &mut buffer, batch);
            }
            Disposition::Copied(endpoint, price) => {
                self.copies
                    .entry(endpoint)
                    .and_replace_entry_with(|_, all| (all > price).then(|| all - price));
            }
            Disposition::Detached | Disposition::Dropped => {}
        }
        self.free(id);
        self.deferred.release(buffer);
    }

    /// Takes over the buffer of a pending operation whose request is going.
    #[inline]
    pub fn adopt(&mut self, id: RecordId, disposition: Disposition, buffer: Option<Erased>) {
        let record = &mut self.records[id];
        (record.disposition, record.buffer) = (Some(disposition), buffer);
        self.deferred.wake(&mut record.waker);
        if let (Disposition::Detached | Disposition::Dropped, Some(request)) = (disposition, record.op)
            && record.operation.is_one_sided()
        {
            self.engine.abandon(request);
        }
        if let Disposition::Dropped = disposition {
            let op = record.op;
            self.cancel(op);
        } else if let Disposition::Queued { queue, token, .. } = disposition {
            self.queues.join(queue, token, id);
        }
    }

    pub fn cancel(&mut self, ops: impl IntoIterator<Item = RequestId>) {
        ops.into_iter().for_each(|op| self.engine.cancel(op));
        self.take_notices(None);
    }

    /// Breaks the endpoints that `ops` wait on.
    pub fn abort(&mut self, ops: Vec<RequestId>) {
        let message = "the endpoint was broken to stop a transfer that its peer would not let go of";
        ops.into_iter().for_each(|op| self.engine.abort(op, Error::new(Status::TimedOut, message)));
        self.take_notices(None);
    }

    #[inline(never)]
    fn act_on(&mut self, notice: Notice) {
        match notice {
            Notice::Completed(completion) => self.complete(completion, None),
            Notice::ActiveMessage(message) => self.route(message),
            Notice::EndpointFailed { endpoint, error } => self.endpoint_failed(endpoint, error),
            Notice::EndpointGone { endpoint } => self.endpoint_failed(endpoint, gone()),
            Notice::ConnectionRequest(request) => self.client_came(*request),
            Notice::Released(memory) => self.deferred.drop(memory),
        }
    }

    /// A client for which there is no memory is rejected.
    pub fn client_came(&mut self, request: raw::ConnectionRequest) {
        if let Some(request) = self.report_client(request)
            && let Some(clients) = self.listeners.get_mut(&request.listener)
            && clients.try_reserve(1).is_ok()
        {
            self.parking.wake(Topic::Listener(request.listener), &mut self.deferred);
            clients.push_back(request);
        }
    }

    fn endpoint_failed(&mut self, endpoint: EndpointId, error: Error) {
        self.report_failure(endpoint, &error);
        self.callbacks.endpoint_failed(endpoint, error);
        self.parking.wake(Topic::Failure(endpoint), &mut self.deferred);
    }

    /// Why an endpoint takes no more operations, if it does not.
    pub fn endpoint_error(&self, endpoint: EndpointId) -> Option<Error> {
        if self.engine.has_endpoint(endpoint) {
            self.engine.endpoint_error(endpoint).cloned()
        } else {
            Some(gone())
        }
    }

    /// As [`endpoint_error`](Self::endpoint_error), for a user who wants to hear of the peer's death.
    pub fn watch_endpoint(&mut self, endpoint: EndpointId) -> Option<Error> {
        self.engine.watch_peer(endpoint);
        self.endpoint_error(endpoint)
    }

    /// The error for whoever still waits for a worker that has been shut down.
    pub fn closed(&self) -> Option<Error> {
        self.is_shut_down.then(|| Error::new(Status::Canceled, "the worker has been dropped or shut down"))
    }

    /// Ends every operation, and wakes everyone. Returns the handlers, to be dropped outside the lock.
    pub fn shut_down(&mut self) -> Callbacks<M> {
        self.is_shut_down = true;
        self.engine.shut_down();
        self.take_notices(None);
        self.listeners.clear();
        self.parking.wake_all(&mut self.deferred);
        self.callbacks.clear()
    }
}

fn gone() -> Error {
    Error::new(Status::NotConnected, "the endpoint has been closed, or its worker has been dropped")
}
