//! The user's handlers, and what waits for them.
//!
//! They run one at a time, in the order of their events, on whichever thread made progress. What happens while one
//! runs, even in a call that it makes, waits until it has returned.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;
use ucs::{Error, Status};

use super::{Chores, Hub};
use crate::raw::{self, AmPayload, EndpointId, Engine};
use crate::{ActiveMessage, AmId, Fits, Mode};

/// A handler, which is `Send` unless its worker is not.
pub(in crate::api) struct Confined<F: ?Sized>(Box<F>);

// SAFETY: each constructor takes only what fits the mode, and the state of a `Single` worker stays on its thread.
unsafe impl<F: ?Sized> Send for Confined<F> {}

type MessageHandler<M> = Confined<dyn FnMut(ActiveMessage<M>)>;
type ErrorHandler = Confined<dyn FnOnce(Error)>;

/// Where the active messages with one id go.
pub(in crate::api) enum Route<M: Mode> {
    /// It is taken out while it runs.
    Handler(Option<MessageHandler<M>>),
    Inbox(VecDeque<raw::ActiveMessage>),
}

impl<M: Mode> Route<M> {
    pub fn handler(handler: impl FnMut(ActiveMessage<M>) + Fits<M> + 'static) -> Self {
        Self::Handler(Some(Confined(Box::new(handler))))
    }
}

pub(in crate::api) fn error_handler<M: Mode>(
    handler: impl FnOnce(Error) + Fits<M> + 'static,
) -> ErrorHandler {
    Confined(Box::new(handler))
}

enum Event {
    /// With whether it came while a handler ran, and so counts against its sender's budget.
    Message(raw::ActiveMessage, bool),
    Failure(ErrorHandler, Error),
}

pub(in crate::api) struct Callbacks<M: Mode> {
    pub routes: HashMap<AmId, Route<M>>,
    pub error_handlers: HashMap<EndpointId, ErrorHandler>,
    /// How many messages have been taken from inboxes.
    pub taken: u64,
    /// Those that were given back, under the number that each was taken as. They come before all others in their inbox.
    pub returned: BTreeMap<(AmId, u64), raw::ActiveMessage>,
    events: VecDeque<Event>,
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
    #[inline(always)]
    pub fn are_due(&self) -> bool {
        !self.events.is_empty() && !self.is_running && !std::thread::panicking()
    }

    /// Takes a message that has arrived, and returns its id if it went to an inbox.
    #[inline]
    pub fn route(&mut self, engine: &mut Engine, message: raw::ActiveMessage) -> Option<AmId> {
        let id = AmId(message.id());
        match self.routes.get_mut(&id) {
            Some(Route::Inbox(messages)) => {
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
        if let AmPayload::Offered(offer) = message.payload() {
            engine.discard(offer, Err(Status::NoElement));
        }
    }

    /// Whether any inbox has a message.
    pub fn have_mail(&self) -> bool {
        !self.returned.is_empty()
            || self
                .routes
                .values()
                .any(|route| matches!(route, Route::Inbox(messages) if !messages.is_empty()))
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

    pub fn clear(&mut self, chores: &mut Chores) {
        use std::mem::take;
        chores.drop(Box::new((
            take(&mut self.routes),
            take(&mut self.error_handlers),
            take(&mut self.returned),
            take(&mut self.events),
        )));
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
    // The id of an offer that has been received is stale, and discards nothing.
    if let AmPayload::Offered(offer) = message.payload() {
        engine.discard(offer, Ok(()));
    }
    engine.recycle(message);
}

enum Call<M: Mode> {
    Message(MessageHandler<M>, raw::ActiveMessage),
    Failure(ErrorHandler, Error),
}

/// Makes the calls that are due, and returns how many.
#[inline(never)]
pub(super) fn run<M: Mode>(hub: &Hub<M>) -> usize {
    let mut count = 0;
    loop {
        let call = hub.enter(|state| {
            let callbacks = &mut state.callbacks;
            let call = if callbacks.is_running { None } else { callbacks.next(&mut state.engine) };
            callbacks.is_running |= call.is_some();
            call
        });
        let Some(call) = call else { return count };
        let mut running = Running { hub, handler: None };
        match call {
            Call::Failure(handler, error) => handler.0(error),
            Call::Message(handler, message) => {
                let (_, handler) = running.handler.insert((AmId(message.id()), handler));
                handler.0(ActiveMessage::new(hub.clone(), message));
            }
        }
        count += 1;
    }
}

/// Ends a call, also one that panics: its handler goes back, unless it was replaced or removed meanwhile.
struct Running<'a, M: Mode> {
    hub: &'a Hub<M>,
    handler: Option<(AmId, MessageHandler<M>)>,
}

impl<M: Mode> Drop for Running<'_, M> {
    fn drop(&mut self) {
        self.hub.enter(|state| {
            state.callbacks.is_running = false;
            if let Some((id, _)) = self.handler
                && let Some(Route::Handler(slot @ None)) = state.callbacks.routes.get_mut(&id)
            {
                *slot = self.handler.take().map(|(_, handler)| handler);
            }
        });
    }
}
