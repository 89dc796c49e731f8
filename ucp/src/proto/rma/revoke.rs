//! Ending a peer's right to reach regions through an endpoint whose messages may go on.
//!
//! Accesses that come as messages are refused from then on. Those to mapped memory are stopped through the
//! connection's shared words, which needs no progress from the peer.

use std::time::Duration;

use super::target::Landing;
use crate::core::{Core, EndpointId, Entry, Flags, Ifaces, Queue, RequestId, Sender, State, Step};
use crate::proto::batch;

/// How often to look at a peer that is in the middle of an access.
const LOOK_EVERY: Duration = Duration::from_millis(1);

/// Revokes the peer of an endpoint. A later flush waits for an access that is under way.
pub(crate) fn start(core: &mut Core, ifaces: &mut Ifaces, to: EndpointId) {
    let Ok(endpoint) = core.endpoints.open(to) else { return };
    endpoint.flags |= Flags::REVOKED;
    if !endpoint.lanes.is_empty() && !Sender::new(core, ifaces, to).shut_out() {
        core.spawn(to, Queue::Ordered, Revoking);
    }
    for id in core.requests_of(to) {
        let Some(request) = core.requests.get(id) else { continue };
        if request.state::<Landing>().is_some() || batch::stop(core, id) {
            core.queue(to, Queue::Ordered, Entry::Await(id));
        }
    }
}

/// Waits until the peer is in the middle of no access to mapped memory.
struct Revoking;

impl State for Revoking {
    fn step(&mut self, tx: &mut Sender<'_>, _: RequestId) -> Step {
        if tx.shut_out() {
            return Step::Over(Ok(()));
        }
        tx.core.set_timer(tx.now() + LOOK_EVERY, tx.to, |core, id, _| core.endpoints.wake(id));
        Step::Stuck
    }
}
