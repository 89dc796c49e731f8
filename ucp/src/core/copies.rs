//! Requests that wait for copies to or from a device's memory.
//!
//! Such a request does not end while a copy is in flight. Copies end by themselves and soon, so an abort, a cancel and a
//! flush simply wait for them.

use super::{Core, EndpointId, RequestId};
use crate::dt::Copied;

impl Core {
    /// Whether a request waits for a copy. If so, [`poll_copies`](Self::poll_copies) takes it further.
    #[cold]
    pub fn is_copying(&mut self, id: RequestId) -> bool {
        let request = &mut self.requests[id];
        let copied = request.data.poll_copies(request.result.is_ok());
        request.note(copied.map(drop));
        if copied == Ok(Copied::InFlight) {
            self.copying.insert(id);
        }
        copied == Ok(Copied::InFlight)
    }

    /// Goes on with the requests whose copies are over. Each that waited counts as an event, so that nobody sleeps.
    pub fn poll_copies(&mut self) -> usize {
        let waiting = std::mem::take(&mut self.copying);
        for &id in &waiting {
            if self.requests.get(id).is_some() && !self.is_copying(id) {
                self.endpoints.wake(self.requests[id].endpoint);
                self.settle(id, Ok(()));
            }
        }
        waiting.len()
    }

    /// Waits for the copies that are all that is left of an endpoint's requests, and ends those.
    pub fn finish_copying_for(&mut self, endpoint: EndpointId) {
        for id in self.copying.iter().copied().collect::<Vec<_>>() {
            if self.requests.get(id).is_some_and(|it| it.endpoint == endpoint) {
                self.finish_copying(id);
            }
        }
    }

    /// The same for one request.
    pub(super) fn finish_copying(&mut self, id: RequestId) {
        if let Some(request) = self.requests.get_mut(id).filter(|it| it.data.is_staged() && it.is_idle()) {
            request.data.await_copies(request.result.is_ok());
            self.settle(id, Ok(()));
        }
    }

    pub fn has_copies(&self) -> bool {
        !self.copying.is_empty()
    }
}
