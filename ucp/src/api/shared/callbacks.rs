//! The user's handlers, and what waits for them.
//!
//! They run one at a time, in the order of their events, on whichever thread made progress. What happens while one
//! runs, even in a call that it makes, waits until it has returned.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;
use ucs::{Error, Status};

use super::Shared;
use crate::api::mode::Sharing;
use crate::raw::{self, AmPayload, EndpointId, Engine};
use crate::{ActiveMessage, AmId, Fits, Mode};

type MessageHandler<M> = <M as Sharing>::Handler<ActiveMessage<M>>;
type ErrorHandler<M> = <M as Sharing>::Once<Error>;

/// Where the active messages with one id go.
pub(in crate::api) enum Route<M: Mode> {
    /// It is taken out while it runs.
    Handler(Option<MessageHandler<M>>),
    /// The queue of an [`Inbox`](crate::Inbox).
    Queue(VecDeque<raw::ActiveMessage>),
}

impl<M: Mode> Route<M> {
    pub fn handler(handler: impl FnMut(ActiveMessage<M>) + Fits<M> + 'static) -> Self {
        Self::Handler(Some(handler.into_handler()))
    }
}

enum Event<M: Mode> {
    /// With whether it came while a handler ran, and so counts against its sender's budget.
    Message(raw::ActiveMessage, bool),
    Failure(ErrorHandler<M>, Error),
}

pub(in crate::api) struct Callbacks<M: Mode> {
    pub routes: HashMap<AmId, Route<M>>,
    pub error_handlers: HashMap<EndpointId, ErrorHandler<M>>,
    /// How many messages have been taken from inboxes.
    pub taken: u64,
    /// Those that were given back, under the number that each was taken as. They come before all others in their inbox.
    pub returned: BTreeMap<(AmId, u64), raw::ActiveMessage>,
    events: VecDeque<Event<M>>,
    is_running: bool,
    has_warned: bool,
}

impl<M: Mode> Default for Callbacks<M> {
    fn default() -> Self {
        Self {
            routes: HashMap::new(),
            error_handlers: HashMap::new(),
            taken: 0,
            returned: BTreeMap::new(),
            events: VecDeque::new(),
            is_running: false,
            has_warned: false,
        }
    }
}

impl<M: Mode> Callbacks<M> {
    /// Whether this thread should [`run`] some. One that unwinds does not, as a second panic would abort.
    #[inline]
    pub fn are_due(&self) -> bool {
        !self.events.is_empty() && !self.is_running && !std::thread::panicking()
    }

    /// Takes a message that has arrived, and returns its id if it went to an inbox.
    #[inline]
    pub fn route(&mut self, engine: &mut Engine, message: raw::ActiveMessage) -> Option<AmId> {
        let id = AmId(message.id());
        match self.routes.get_mut(&id) {
            Some(Route::Queue(messages)) => {
                engine.hold(&message);
                messages.push_back(message);
                return Some(id);
            }
            Some(Route::Handler(_)) => {
                if self.is_running {
                    engine.hold(&message);
                }
                self.events.push_back(Event::Message(message, self.is_running));
            }
            None => self.refuse(engine, message),
        }
        None
    }

    /// Drops a message that nobody listens for. A sender that waits hears so.
    #[cold]
    pub fn refuse(&mut self, engine: &mut Engine, message: raw::ActiveMessage) {
        let id = message.id();
        if std::mem::replace(&mut self.has_warned, true) {
            ucs::debug!("dropped an active message with id {id}, which has no handler or inbox");
        } else {
            ucs::warn!(
                "dropped an active message with id {id}, which has no handler or inbox; more are logged as debug"
            );
        }
        if let AmPayload::Rendezvous(remote) = message.payload() {
            engine.discard(remote, Err(Status::NoElement));
        }
    }

    /// Whether any inbox has a message.
    pub fn have_queued(&self) -> bool {
        !self.returned.is_empty()
            || self
                .routes
                .values()
                .any(|route| matches!(route, Route::Queue(messages) if !messages.is_empty()))
    }

    /// The first of the messages that were given back to the inbox for `id`, with its number.
    pub fn take_returned(&mut self, id: AmId) -> Option<(u64, raw::ActiveMessage)> {
        let (&key, _) = self.returned.range((id, 0)..=(id, u64::MAX)).next()?;
        Some((key.1, self.returned.remove(&key)?))
    }

    pub fn endpoint_failed(&mut self, endpoint: EndpointId, error: Error) {
        if let Some(handler) = self.error_handlers.remove(&endpoint) {
            self.events.push_back(Event::Failure(handler, error));
        }
    }

    /// Gives up every handler and message, to be dropped outside the lock.
    pub fn clear(&mut self) -> Self {
        let kept = Self {
            taken: self.taken,
            is_running: self.is_running,
            has_warned: self.has_warned,
            ..Self::default()
        };
        std::mem::replace(self, kept)
    }

    /// The next call to make.
    #[inline]
    fn next(&mut self, engine: &mut Engine) -> Option<Call<M>> {
        loop {
            match self.events.pop_front()? {
                Event::Failure(handler, error) => return Some(Call::Failure(handler, error)),
                Event::Message(message, is_held) => {
                    if is_held {
                        engine.let_go(&message);
                    }
                    if let Some(Route::Handler(slot)) = self.routes.get_mut(&AmId(message.id())) {
                        return Some(Call::Message(slot.take().expect("no handler is running"), message));
                    }
                    self.refuse(engine, message);
                }
            }
        }
    }
}

/// Drops a message that its user is done with, and any data that is still with its sender.
#[inline]
pub(in crate::api) fn discard(engine: &mut Engine, message: raw::ActiveMessage) {
    // The id of rendezvous data that has been received is stale, and discards nothing.
    if let AmPayload::Rendezvous(remote) = message.payload() {
        engine.discard(remote, Ok(()));
    }
    engine.recycle(message);
}

enum Call<M: Mode> {
    Message(MessageHandler<M>, raw::ActiveMessage),
    Failure(ErrorHandler<M>, Error),
}

/// Makes the calls that are due, and returns how many.
#[inline(never)]
pub(super) fn run<M: Mode>(shared: &Shared<M>) -> usize {
    let mut count = 0;
    loop {
        let call = shared.enter(|state| {
            let callbacks = &mut state.callbacks;
            let call = if callbacks.is_running { None } else { callbacks.next(&mut state.engine) };
            callbacks.is_running |= call.is_some();
            call
        });
        let Some(call) = call else { return count };
        let mut running = Running { shared, handler: None };
        match call {
            Call::Failure(handler, error) => handler(error),
            Call::Message(handler, message) => {
                let (_, handler) = running.handler.insert((AmId(message.id()), handler));
                handler(ActiveMessage::new(shared.clone(), message));
            }
        }
        count += 1;
    }
}

/// Ends a call, also one that panics: its handler goes back, unless it was replaced or removed meanwhile.
struct Running<'a, M: Mode> {
    shared: &'a Shared<M>,
    handler: Option<(AmId, MessageHandler<M>)>,
}

impl<M: Mode> Drop for Running<'_, M> {
    fn drop(&mut self) {
        self.shared.enter(|state| {
            state.callbacks.is_running = false;
            if let Some((id, _)) = self.handler
                && let Some(Route::Handler(slot @ None)) = state.callbacks.routes.get_mut(&id)
            {
                *slot = self.handler.take().map(|(_, handler)| handler);
            }
        });
    }
}
