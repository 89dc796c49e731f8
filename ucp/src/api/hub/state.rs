//! The engine, and who is to hear each of its notices.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hashbrown::HashMap;
use ucs::{Error, Status};

use super::Chores;
use super::callbacks::{self, Callbacks};
use super::loans::Scopes;
use super::park::{Parking, Topic};
use super::queues::{Batch, Queues};
use super::tickets::{Fate, Ticket, Tickets};
use crate::Mode;
use crate::api::buffer::Erased;
use crate::api::report::{Operation, Report};
use crate::raw::{self, Completion, EndpointId, Engine, ListenerId, Notice, OpId, Polled};

pub(in crate::api) struct State<M: Mode> {
    /// First, so that it lets go of memory before anything frees it.
    pub engine: Engine,
    /// Tells it from every other worker of this process, as the id of a simulated one does not.
    pub serial: u64,
    pub tickets: Tickets,
    pub chores: Chores,
    pub callbacks: Callbacks<M>,
    pub parking: Parking,
    pub queues: Queues,
    pub scopes: Scopes,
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
        engine.copy_truncated_messages();
        Self {
            engine,
            serial: WORKERS.fetch_add(1, Ordering::Relaxed),
            tickets: Tickets::default(),
            chores: Chores::default(),
            callbacks: Callbacks::default(),
            parking: Parking::default(),
            queues: Queues::default(),
            scopes: Scopes::default(),
            listeners: HashMap::new(),
            copies: HashMap::new(),
            timeout: None,
            owners: 1,
            is_shut_down: false,
        }
    }

    /// Sees to it that there is a next ticket, and says whether there was memory for that.
    #[inline(always)]
    pub fn reserve_ticket(&mut self) -> bool {
        self.tickets.has_next() || self.grow()
    }

    /// Adds a ticket, and room for all that its operation's end can lead to.
    #[cold]
    fn grow(&mut self) -> bool {
        let end = self.tickets.positions() + 1;
        self.scopes.links.try_reserve(end)
            && self.queues.links.try_reserve(end)
            && self.chores.try_reserve(end)
            && self.tickets.try_grow()
    }

    /// The operation's report, if it is over, in which case the ticket is given back.
    #[inline(always)]
    pub fn redeem(&mut self, ticket: Ticket) -> Option<Report> {
        let report = self.tickets[ticket].report.take()?;
        self.vacate(ticket);
        Some(report)
    }

    /// Gives back the ticket of an operation that is over, and drops what was kept to undo it.
    #[inline(always)]
    pub(super) fn vacate(&mut self, ticket: Ticket) {
        self.engine.drop_copy(ticket.0 as u64);
        if let Some((_, message)) = self.tickets[ticket].active.take() {
            callbacks::discard(&mut self.engine, message);
        }
        self.tickets.vacate(ticket);
    }

    /// Whether a completion queue, an inbox or a listener has something that nobody has taken.
    pub fn has_unread(&self) -> bool {
        self.queues.have_entries()
            || self.callbacks.have_mail()
            || self.listeners.values().any(|clients| !clients.is_empty())
    }

    /// Returns how many events and notices there were.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn progress(&mut self, batch: Option<&mut Batch<'_>>) -> usize {
        let events = self.engine.progress();
        if events > 0 {
            self.parking.traffic(&mut self.chores);
        }
        if self.engine.has_notices() { events + self.take_notices(batch) } else { events }
    }

    /// Acts on what the engine has handed over in a [sprint](super::sprint), and on its notices.
    #[inline(never)]
    pub fn absorb(&mut self, polled: Polled) {
        match polled {
            Polled::Received { completion, .. } => self.complete(completion, None),
            Polled::Active { message, .. } => self.hear(Notice::ActiveMessage(message)),
            Polled::Over(_) => {}
        }
        self.parking.traffic(&mut self.chores);
        self.take_notices(None);
    }

    #[inline]
    pub fn take_notices(&mut self, mut batch: Option<&mut Batch<'_>>) -> usize {
        let mut count = 0;
        while let Some(notice) = self.engine.next_notice() {
            count += 1;
            match notice {
                Notice::Completed(completion) => self.complete(completion, batch.as_deref_mut()),
                other => self.hear(other),
            }
        }
        count
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn complete(&mut self, completion: Completion, batch: Option<&mut Batch<'_>>) {
        let ticket = Ticket(completion.cookie as usize);
        let slot = &mut self.tickets[ticket];
        let report = slot.end(&self.engine, completion);
        if let Some(scope) = slot.scope.take() {
            let unheard = matches!(slot.fate, Some(Fate::Detached));
            self.scopes.returned(scope, ticket, report.error.as_ref().filter(|_| unheard));
        }
        self.chores.wake(&mut slot.waker);
        match slot.fate.take() {
            None => slot.report = Some(report),
            Some(fate) => self.bury(ticket, fate, report, batch),
        }
    }

    /// Ends an operation whose request has gone.
    #[inline(never)]
    fn bury(&mut self, ticket: Ticket, fate: Fate, report: Report, batch: Option<&mut Batch<'_>>) {
        let mut buffer = self.tickets[ticket].buffer.take();
        match fate {
            Fate::Returned(message, room) => self.refill(message, ticket.0 as u64, room, &report),
            Fate::Queued { queue, token, quiet } => {
                self.queues.leave(queue, token, ticket);
                self.queues.report(queue, (token, quiet), report, &mut buffer, batch);
            }
            Fate::Copied(endpoint, price) => {
                self.copies
                    .entry(endpoint)
                    .and_replace_entry_with(|_, all| (all > price).then(|| all - price));
            }
            Fate::Detached | Fate::Dropped => {
                if let (Operation::Put | Operation::Atomic | Operation::Flush, Some(error)) =
                    (report.operation, &report.error)
                {
                    self.engine.fail_next_flush(report.endpoint, error.status());
                }
            }
        }
        self.vacate(ticket);
        self.chores.release(buffer);
    }

    /// Takes over the buffer of a pending operation whose request is going.
    #[inline]
    pub fn adopt(&mut self, ticket: Ticket, fate: Fate, buffer: Option<Erased>) {
        let slot = &mut self.tickets[ticket];
        (slot.fate, slot.buffer) = (Some(fate), buffer);
        self.chores.wake(&mut slot.waker);
        if let Fate::Dropped = fate {
            let op = slot.op;
            self.cancel(op);
        } else if let Fate::Queued { queue, token, .. } = fate {
            self.queues.join(queue, token, ticket);
        }
    }

    pub fn cancel(&mut self, ops: impl IntoIterator<Item = OpId>) {
        ops.into_iter().for_each(|op| self.engine.cancel(op));
        self.take_notices(None);
    }

    #[inline(never)]
    fn hear(&mut self, notice: Notice) {
        match notice {
            Notice::Completed(completion) => self.complete(completion, None),
            Notice::ActiveMessage(message) => {
                if let Some(inbox) = self.callbacks.route(&mut self.engine, message) {
                    self.parking.wake(Topic::Inbox(inbox), &mut self.chores);
                }
            }
            Notice::EndpointFailed { endpoint, error } => self.endpoint_failed(endpoint, error),
            Notice::EndpointGone { endpoint } => self.endpoint_failed(endpoint, gone()),
            Notice::ConnectionRequest(request) => {
                // A client for which there is no memory is rejected.
                if let Some(clients) = self.listeners.get_mut(&request.listener)
                    && clients.try_reserve(1).is_ok()
                {
                    self.parking.wake(Topic::Listener(request.listener), &mut self.chores);
                    clients.push_back(*request);
                }
            }
            Notice::Released(memory) => self.chores.drop(memory),
        }
    }

    fn endpoint_failed(&mut self, endpoint: EndpointId, error: Error) {
        self.callbacks.endpoint_failed(endpoint, error);
        self.parking.wake(Topic::Failure(endpoint), &mut self.chores);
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

    /// Ends every operation, wakes everyone, and lets go of the handlers.
    pub fn shut_down(&mut self) {
        self.is_shut_down = true;
        self.engine.shut_down();
        self.take_notices(None);
        self.listeners.clear();
        self.callbacks.clear(&mut self.chores);
        self.parking.wake_all(&mut self.chores);
    }
}

fn gone() -> Error {
    Error::new(Status::NotConnected, "the endpoint has been closed, or its worker has been dropped")
}
