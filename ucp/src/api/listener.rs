//! Meeting by socket address. A client's endpoint carries nothing until the server's user has accepted it.

use std::fmt;
use std::net::SocketAddr;

use ucs::Result;

use super::shared::state::State;
use super::shared::{Shared, Topic};
use crate::raw::{self, EndpointOptions, ListenerId};
use crate::{Endpoint, Mode, Single, Worker};

/// How to make an endpoint. The client id and the local address matter only when it connects to a [`Listener`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct ConnectOptions {
    pub(super) endpoint: EndpointOptions,
    pub(super) client_id: u64,
    pub(super) local_address: Option<SocketAddr>,
}

impl ConnectOptions {
    /// Healing as the context's settings say, a client id of 0, and any local address.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to rebuild a network connection that breaks, and go on with no message lost, doubled or reordered.
    /// Through a listener, the client's choice holds for both ends.
    pub fn heal(self, heal: bool) -> Self {
        Self { endpoint: self.endpoint.heal(heal), ..self }
    }

    /// A number for the server to see before it accepts.
    pub fn client_id(self, client_id: u64) -> Self {
        Self { client_id, ..self }
    }

    /// The address to connect from.
    pub fn local_address(self, address: SocketAddr) -> Self {
        Self { local_address: Some(address), ..self }
    }
}

/// Waits for clients at a socket address. Their data then takes the best transport, which need not be TCP.
/// Dropping it rejects those that wait.
#[doc(alias = "ucp_listener_h")]
pub struct Listener<M: Mode = Single> {
    shared: Shared<M>,
    id: ListenerId,
    address: SocketAddr,
}

impl<M: Mode> Listener<M> {
    pub(super) fn new(shared: &Shared<M>, address: SocketAddr) -> Result<Self> {
        let (id, address) = shared.enter(|state| {
            state
                .engine
                .listen(address)
                .inspect(|(id, _)| _ = state.listeners.insert(*id, Default::default()))
        })?;
        Ok(Self { shared: shared.clone(), id, address })
    }

    pub(super) fn shared(&self) -> &Shared<M> {
        &self.shared
    }

    pub(super) fn id(&self) -> ListenerId {
        self.id
    }

    /// Where it listens, with the port that it was given if it asked for 0.
    #[doc(alias = "ucp_listener_query")]
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a client, and accepts it. This is cancel safe.
    ///
    /// # Errors
    /// As for [`next`](Self::next) and [`ConnectionRequest::accept`].
    pub async fn accept(&self) -> Result<Endpoint<M>> {
        self.next().await?.accept_on(&self.shared)
    }

    /// Waits for a client, to be accepted or rejected. This is cancel safe.
    ///
    /// # Errors
    /// `Canceled` once the worker has been shut down.
    pub async fn next(&self) -> Result<ConnectionRequest> {
        let next = |state: &mut State<M>| self.pop(state).map(Ok).or_else(|| state.closed().map(Err));
        self.shared.until(Topic::Listener(self.id), next).await.map(ConnectionRequest)
    }

    /// A client that waits, if there is one. This makes no progress.
    pub fn try_next(&self) -> Option<ConnectionRequest> {
        self.shared.peek(|state| self.pop(state)).map(ConnectionRequest)
    }

    /// Has a `client` that came from this listener wait again, ahead of the others.
    pub fn put_back(&self, client: ConnectionRequest) {
        self.shared.enter(|state| {
            let Some(waiting) = state.listeners.get_mut(&self.id).map(std::mem::take) else { return };
            std::iter::once(client.0).chain(waiting).for_each(|client| state.client_came(client));
        });
    }

    fn pop(&self, state: &mut State<M>) -> Option<raw::ConnectionRequest> {
        state.listeners.get_mut(&self.id)?.pop_front()
    }
}

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        self.shared.enter(|State { engine, listeners, watches, .. }| {
            listeners.remove(&self.id);
            watches.listeners.remove(&self.id);
            engine.unlisten(self.id);
        });
    }
}

impl<M: Mode> fmt::Debug for Listener<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A client that waits for an answer, which any thread can give. Dropping it rejects the client.
#[derive(Debug)]
#[doc(alias = "ucp_conn_request_h")]
#[must_use = "dropping a connection request rejects it"]
pub struct ConnectionRequest(raw::ConnectionRequest);

impl ConnectionRequest {
    pub(super) fn new(request: raw::ConnectionRequest) -> Self {
        Self(request)
    }

    /// Where it connects from.
    pub fn client_address(&self) -> SocketAddr {
        self.0.client_address
    }

    /// The [number](ConnectOptions::client_id) that it chose to send.
    pub fn client_id(&self) -> u64 {
        self.0.client_id
    }

    /// An endpoint to the client, on `worker`, which need not be the listener's. If the client has gone, it fails.
    ///
    /// # Errors
    /// If the process is out of descriptors, or `worker` has been shut down.
    pub fn accept<M: Mode>(self, worker: &Worker<M>) -> Result<Endpoint<M>> {
        self.accept_on(worker.shared())
    }

    fn accept_on<M: Mode>(self, shared: &Shared<M>) -> Result<Endpoint<M>> {
        Ok(Endpoint::owned(shared, shared.enter(|state| state.engine.accept(self.0))?))
    }

    /// Turns the client away. Its endpoint fails with `Rejected`.
    #[doc(alias = "ucp_listener_reject")]
    pub fn reject(self) {}
}
