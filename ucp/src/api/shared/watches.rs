//! The listeners and endpoints that completion queues watch. A watch whose queue has gone does nothing.

use hashbrown::HashMap;
use ucs::Error;
use ucs::slots::SlotId;

use super::state::State;
use crate::api::buffer::Parked;
use crate::api::report::{Operation, Report};
use crate::raw::{self, EndpointId, ListenerId};
use crate::{ConnectionRequest, Mode};

/// A queue, and the token for its entries.
type Watcher = (SlotId, u64);

#[derive(Default)]
pub(in crate::api) struct Watches {
    pub listeners: HashMap<ListenerId, Watcher>,
    pub endpoints: HashMap<EndpointId, Watcher>,
}

impl<M: Mode> State<M> {
    pub fn watch_listener(&mut self, listener: ListenerId, watcher: Watcher) {
        self.watches.listeners.insert(listener, watcher);
        let waiting = self.listeners.get_mut(&listener).map(std::mem::take);
        waiting.into_iter().flatten().for_each(|client| self.client_came(client));
    }

    pub fn watch_failure(&mut self, endpoint: EndpointId, watcher: Watcher) {
        self.engine.watch_peer(endpoint);
        // The entries of what has failed with it go first.
        self.take_notices(None);
        self.watches.endpoints.insert(endpoint, watcher);
        if let Some(error) = self.endpoint_error(endpoint).filter(|_| self.engine.has_ended(endpoint)) {
            self.report_failure(endpoint, &error);
        }
    }

    /// Gives a client to the queue that watches its listener, or returns it if there is none.
    pub(super) fn report_client(&mut self, client: raw::ConnectionRequest) -> Option<raw::ConnectionRequest> {
        let watcher = self.watches.listeners.get(&client.listener);
        let Some(&(queue, token)) = watcher.filter(|(queue, _)| self.queues.table.get(*queue).is_some())
        else {
            return Some(client);
        };
        if self.queues.table[queue].try_reserve() {
            let report = Report::event(Operation::Connect, EndpointId::NONE, None);
            self.queues.enter(
                queue,
                token,
                report,
                &mut Parked::new(ConnectionRequest::new(client)).erase(),
                None,
            );
        }
        None
    }

    pub(super) fn report_failure(&mut self, endpoint: EndpointId, error: &Error) {
        let watcher = self.watches.endpoints.remove(&endpoint);
        if let Some((queue, token)) = watcher.filter(|(queue, _)| self.queues.table.get(*queue).is_some()) {
            let report = Report::event(Operation::Failure, endpoint, Some(error.clone()));
            self.queues.enter(queue, token, report, &mut None, None);
        }
    }
}
