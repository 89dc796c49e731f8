//! Active messages: how they are addressed, and what their receiver gets.

use std::collections::VecDeque;
use std::fmt;

use ucs::{Error, Result, Status};

use super::buffer::post::Post;
use super::shared::callbacks::{self, Route};
use super::shared::state::State;
use super::shared::{Shared, Topic};
use crate::raw::{self, AmFlags, AmPayload};
use crate::{Endpoint, EndpointId, Mode, Operation, Owned, ReceiveBuffer, Received, Request, Single};

/// Says which of the receiver's handlers or inboxes an active message is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AmId(pub u16);

/// All of an active message but its data. An [`AmId`] is an envelope with nothing else.
///
/// ```
/// # use ucp::{AmId, Envelope};
/// let envelope = Envelope::new(AmId(3)).header(b"get").with_reply();
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Envelope<'a> {
    pub(super) id: AmId,
    pub(super) header: &'a [u8],
    pub(super) flags: AmFlags,
}

impl<'a> Envelope<'a> {
    /// An envelope with no header. The size of the data decides whether that goes with it.
    #[inline]
    pub const fn new(id: AmId) -> Self {
        Self { id, header: &[], flags: AmFlags::empty() }
    }

    /// Bytes that are copied at once, and always arrive with the message.
    /// There may be up to [`Worker::max_active_header`](crate::Worker::max_active_header) of them.
    #[inline]
    pub const fn header(self, header: &'a [u8]) -> Self {
        Self { header, ..self }
    }

    /// Gives the receiver an [endpoint to reply on](ActiveMessage::reply_endpoint).
    #[inline]
    pub const fn with_reply(self) -> Self {
        Self { flags: self.flags.union(AmFlags::REPLY), ..self }
    }

    /// Sends the data with the message, whatever its size.
    #[inline]
    pub const fn eager(self) -> Self {
        Self { flags: self.flags.difference(AmFlags::RENDEZVOUS).union(AmFlags::EAGER), ..self }
    }

    /// Keeps the data here until the receiver asks for it, whatever its size.
    #[inline]
    pub const fn rendezvous(self) -> Self {
        Self { flags: self.flags.difference(AmFlags::EAGER).union(AmFlags::RENDEZVOUS), ..self }
    }
}

impl From<AmId> for Envelope<'_> {
    #[inline]
    fn from(id: AmId) -> Self {
        Self::new(id)
    }
}

/// An active message that has arrived. It may be kept for as long as it is needed.
///
/// Long data stays with the sender until it is [received](Self::receive), or the message is dropped.
pub struct ActiveMessage<M: Mode = Single> {
    shared: Shared<M>,
    /// Taken only by what consumes it.
    raw: Option<raw::ActiveMessage>,
    /// The number that it was taken from an inbox as, unless it went to a handler.
    number: Option<u64>,
}

impl<M: Mode> ActiveMessage<M> {
    #[inline]
    pub(super) fn new(shared: Shared<M>, raw: raw::ActiveMessage) -> Self {
        Self { shared, raw: Some(raw), number: None }
    }

    #[inline]
    fn raw(&self) -> &raw::ActiveMessage {
        self.raw.as_ref().expect("a message that has not been dropped")
    }

    /// The id that it was sent to.
    #[inline]
    pub fn id(&self) -> AmId {
        AmId(self.raw().id())
    }

    /// The sender's header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.raw().header()
    }

    /// The length of its data.
    #[inline]
    pub fn len(&self) -> usize {
        self.raw().len()
    }

    /// Whether it has no data.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its data, unless that is still with the sender.
    #[inline]
    pub fn data(&self) -> Option<&[u8]> {
        match self.raw().payload() {
            AmPayload::Arrived(bytes) => Some(bytes),
            AmPayload::Rendezvous(_) => None,
        }
    }

    /// The endpoint that it came from.
    #[inline]
    pub fn sender(&self) -> EndpointId {
        self.raw().endpoint()
    }

    /// The way back, if it was sent [`with_reply`](Envelope::with_reply).
    /// See [`Worker::reply_endpoint`](crate::Worker::reply_endpoint).
    #[inline]
    pub fn reply_endpoint(&self) -> Option<Endpoint<M>> {
        self.raw().wants_reply().then(|| Endpoint::borrowed(&self.shared, self.sender()))
    }

    /// Receives its data into `buffer`, wherever that is.
    ///
    /// # Cancel safety
    /// If the request is dropped, a message from an [`Inbox`] goes back to its old place there, with all of its data.
    /// One that a handler was given is discarded.
    #[doc(alias = "ucp_am_recv_data_nbx")]
    pub fn receive<B: ReceiveBuffer + Owned>(mut self, buffer: B) -> Request<Received<B>, M> {
        let post =
            Post { shared: &self.shared, operation: Operation::ActiveReceive, endpoint: self.sender() };
        let mut request = match self.raw().payload() {
            AmPayload::Arrived(bytes) => post.fill(buffer, bytes),
            AmPayload::Rendezvous(remote) => {
                post.receive(buffer, |engine, sink, cookie| engine.receive_message(remote, sink, cookie))
            }
        };
        if let Some(active) = self.take_numbered() {
            request.hold(active);
        }
        request
    }

    /// Its data as a vector, with no copy if it has arrived.
    ///
    /// # Cancel safety
    /// As for [`receive`](Self::receive).
    ///
    /// # Errors
    /// The receive's, or `NoMemory`.
    pub fn into_vec(self) -> impl Future<Output = Result<Vec<u8>>> {
        let data = match self.data() {
            Some(_) => Ok(Unread(self)),
            None => Err(super::buffer::zeroed(self.len()).map(|buffer| self.receive(buffer))),
        };
        async {
            match data {
                Ok(unread) => Ok(unread.read()),
                Err(request) => Ok(request?.await?.into_vec()),
            }
        }
    }

    /// Empties it if it came from an inbox.
    fn take_numbered(&mut self) -> Option<(u64, raw::ActiveMessage)> {
        Some((self.number?, self.raw.take()?))
    }
}

/// A message with its data, which goes back to its inbox unless that is read.
struct Unread<M: Mode>(ActiveMessage<M>);

impl<M: Mode> Unread<M> {
    fn read(mut self) -> Vec<u8> {
        self.0.number = None;
        self.0.raw.as_mut().map(raw::ActiveMessage::take_data).unwrap_or_default()
    }
}

impl<M: Mode> Drop for Unread<M> {
    fn drop(&mut self) {
        if let Some(active) = self.0.take_numbered() {
            self.0.shared.enter(|state| state.announce_return(Some(active)));
        }
    }
}

impl<M: Mode> Drop for ActiveMessage<M> {
    #[inline]
    fn drop(&mut self) {
        if let Some(raw) = self.raw.take() {
            self.shared.enter(|state| callbacks::discard(&mut state.engine, raw));
        }
    }
}

impl<M: Mode> fmt::Debug for ActiveMessage<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw().fmt(f)
    }
}

/// Keeps the active messages with one id, in order, until they are asked for.
///
/// Past [`Config::unexpected_budget`](crate::Config::unexpected_budget) of them, their sender waits.
pub struct Inbox<M: Mode = Single> {
    shared: Shared<M>,
    id: AmId,
}

impl<M: Mode> Inbox<M> {
    pub(super) fn new(shared: &Shared<M>, id: AmId) -> Result<Self> {
        set_route(shared, id, Route::Queue(VecDeque::new()))?;
        Ok(Self { shared: shared.clone(), id })
    }

    /// Waits for the next message. This is cancel safe.
    ///
    /// # Errors
    /// `Canceled` once the worker has been shut down.
    pub async fn next(&self) -> Result<ActiveMessage<M>> {
        let next = |state: &mut State<M>| self.pop(state).map(Ok).or_else(|| state.closed().map(Err));
        Ok(self.message(self.shared.until(Topic::Active(self.id), next).await?))
    }

    /// The next message, if one is here. This makes no progress.
    pub fn try_next(&self) -> Option<ActiveMessage<M>> {
        Some(self.message(self.shared.peek(|state| self.pop(state))?))
    }

    fn message(&self, (number, raw): (u64, raw::ActiveMessage)) -> ActiveMessage<M> {
        ActiveMessage { shared: self.shared.clone(), raw: Some(raw), number: Some(number) }
    }

    fn pop(&self, state: &mut State<M>) -> Option<(u64, raw::ActiveMessage)> {
        let callbacks = &mut state.callbacks;
        callbacks.take_returned(self.id).or_else(|| {
            let Route::Queue(messages) = callbacks.routes.get_mut(&self.id)? else { return None };
            let Some(message) = messages.pop_front() else {
                state.engine.note_miss();
                return None;
            };
            state.engine.let_go(&message);
            callbacks.taken += 1;
            Some((callbacks.taken, message))
        })
    }
}

impl<M: Mode> Drop for Inbox<M> {
    fn drop(&mut self) {
        self.shared.enter(|state| {
            while let Some((_, message)) = state.callbacks.take_returned(self.id) {
                state.callbacks.refuse(&mut state.engine, message);
            }
            if let Some(Route::Queue(messages)) = state.callbacks.routes.remove(&self.id) {
                for message in messages {
                    state.engine.let_go(&message);
                    state.callbacks.refuse(&mut state.engine, message);
                }
            }
        });
    }
}

impl<M: Mode> fmt::Debug for Inbox<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Inbox").field(&self.id).finish()
    }
}

/// Sends the messages with `id` along `route`, in place of any handler.
pub(super) fn set_route<M: Mode>(shared: &Shared<M>, id: AmId, route: Route<M>) -> Result<()> {
    let mut spare = Some(route);
    shared.peek(|state| {
        if let Some(error) = state.closed() {
            return Err(error);
        } else if let Some(Route::Queue(_)) = state.callbacks.routes.get(&id) {
            return Err(Error::new(Status::AlreadyExists, format!("{id:?} has an inbox already")));
        }
        spare = spare.take().and_then(|route| state.callbacks.routes.insert(id, route));
        Ok(())
    })
}
