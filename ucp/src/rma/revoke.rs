//! Ending a peer's right to reach regions through an endpoint whose messages may go on.
//!
//! Accesses that come as messages are refused from then on. Those to mapped memory are stopped through the
//! connection's shared words, which needs no progress from the peer.

use std::time::Duration;

use uct::Ep;

use crate::engine::EndpointId;
use crate::engine::endpoint::Endpoint;
use crate::engine::ledger::Ledger;
use crate::engine::op::{Op, Then};
use crate::engine::port::{self, Port};
use crate::engine::timers::Timer;
use crate::engine::work::{Queue, Sender, Step, Work};

/// How often to look at a peer that is in the middle of an access.
const LOOK_EVERY: Duration = Duration::from_millis(1);

/// Revokes the peer of `id`. A later flush waits for an access that is under way.
pub(crate) fn start(ledger: &mut Ledger, ports: &mut [Port], id: EndpointId) {
    let Ok(endpoint) = ledger.endpoints.open(id) else { return };
    endpoint.wiring.is_revoked = true;
    if !shut_out(endpoint, ports) {
        let op = ledger.insert(Op::internal(Then::Vanish), None);
        ledger.start(op, id, Queue::Ordered, Work::Revoke { op });
    }
    // A transport may be in the middle of reading a put straight into its region.
    for _ in 0..ledger.endpoints[id].ops.len() {
        if let Some(op) = ledger.endpoints[id].ops.rotate(&ledger.ops)
            && matches!(ledger.ops[op.0].then, Then::Landed)
        {
            ledger.endpoints.push(id, Queue::Ordered, Work::Await { op });
        }
    }
}

/// Waits for the access that was under way.
pub(crate) fn step(sender: &mut Sender<'_>) -> Step {
    if shut_out(&sender.ledger.endpoints[sender.endpoint], sender.ports) {
        return Step::Over(Ok(()));
    }
    sender.ledger.timers.set(port::now(sender.ports) + LOOK_EVERY, sender.endpoint, Timer::Wiring);
    Step::Stuck
}

/// Stops direct accesses through each of the endpoint's lanes, and says whether none is under way.
pub(crate) fn shut_out(endpoint: &Endpoint, ports: &mut [Port]) -> bool {
    endpoint.wiring.lanes().filter(|lane| !lane.open(ports).revoke()).count() == 0
}
