//! The engine, and who is to hear each of its notices.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::HashMap;
use ucs::slots::Slots;
use ucs::{Error, Status};

use super::Chores;
use super::callbacks::Callbacks;
use super::loans::Loans;
use super::park::{Parking, Topic};
use super::queues::{Batch, Queues};
use super::tickets::{Fate, Ticket, Tickets};
use crate::Mode;
use crate::api::buffer::Erased;
use crate::api::report::Report;
use crate::raw::{self, Completion, EndpointId, Engine, ListenerId, Notice, OpId, Polled};

pub(in crate::api) struct State<M: Mode> {
    /// First, so that it lets go of memory before anything frees it.
    pub engine: Engine,
    pub tickets: Tickets,
    pub chores: Chores,
    pub callbacks: Callbacks<M>,
    pub parking: Parking,
    pub queues: Queues,
    pub scopes: Slots<Loans>,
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
    pub fn new(engine: Engine) -> Self {
        Self {
            engine,
            tickets: Tickets::default(),
            chores: Chores::default(),
            callbacks: Callbacks::default(),
            parking: Parking::default(),
            queues: Queues::default(),
            scopes: Slots::default(),
            listeners: HashMap::new(),
            copies: HashMap::new(),
            timeout: None,
            owners: 1,
            is_shut_down: false,
        }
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
            self.scopes[scope].returned(report.error.as_ref().filter(|_| unheard));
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
        self.tickets.vacate(ticket);
        match fate {
            Fate::Queued { queue, token, quiet } => {
                self.queues.report(queue, (token, quiet), report, &mut buffer, batch);
            }
            Fate::Copied(endpoint, price) => {
                self.copies
                    .entry(endpoint)
                    .and_replace_entry_with(|_, all| (all > price).then(|| all - price));
            }
            Fate::Detached | Fate::Dropped => {}
        }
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
                if let Some(clients) = self.listeners.get_mut(&request.listener) {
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
