//! Leases: rights to some pages that one endpoint's peer has, until their owner revokes them.
//!
//! Only the owner ever touches leased pages, with its core, its card or its GPU, and each touch passes the lease's gate. So
//! a revocation closes the gate, waits for what the owner's own devices have under way, and needs nothing of the peer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use ucs::Result;
use ucs::mem::Gate;
use uct::device::DeviceSpans;

use crate::core::{Core, Endpoint, EndpointId, Notice, Owner, Request, RequestId};
use crate::mem::{Grant, random_id};
use crate::proto::batch;

/// How often to look whether a card has finished with revoked pages.
const LOOK_EVERY: Duration = Duration::from_micros(50);

/// Names a lease among those of its endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LeaseId(u64);

/// An endpoint's leases, by the number that their keys have.
#[derive(Default)]
struct Leases(HashMap<u64, Grant>);

/// A worker's revocations that wait for a card. They outlive their endpoints, whose end they succeed by.
#[derive(Default)]
struct Revocations(Vec<(RequestId, EndpointId, Arc<Gate>)>);

/// Opens pages to the peer of `to`, and returns the lease and its key.
pub(crate) fn grant(core: &mut Core, to: EndpointId, grant: Grant) -> Result<(LeaseId, Vec<u8>)> {
    let id = random_id();
    let key = grant.pack_key(core.context(), id)?;
    core.endpoints.open(to)?.states.entry::<Leases>().0.insert(id, grant);
    Ok((LeaseId(id), key))
}

pub(super) fn find(endpoint: &Endpoint, id: u64) -> Option<&Grant> {
    endpoint.states.get::<Leases>()?.0.get(&id)
}

/// Revokes a lease. Unless that is over at once, it returns a request that ends when it is, and cannot fail.
pub(crate) fn revoke(
    core: &mut Core,
    (of, lease): (EndpointId, LeaseId),
    now: Instant,
    cookie: u64,
) -> Option<RequestId> {
    let Grant { gate, memory, .. } =
        core.endpoints.get_mut(of)?.states.get_mut::<Leases>()?.0.remove(&lease.0)?;
    gate.close();
    // Each request that works for the lease has its gate.
    let is_in_use = Arc::strong_count(&gate) > 1;
    if is_in_use && let Some(device) = memory.device.as_ref().and_then(DeviceSpans::memory) {
        device.synchronize();
    }
    if let Some(memory) = Arc::into_inner(memory) {
        core.notify(Notice::Released(Box::new(memory)));
    }
    (is_in_use && has_posts(core, of, &gate)).then(|| {
        let id = core.requests.insert(Request::empty(Owner::User { cookie }));
        let waiting = &mut core.states.entry::<Revocations>().0;
        waiting.push((id, of, gate));
        if waiting.len() == 1 {
            core.set_timer(now + LOOK_EVERY, of, look);
        }
        id
    })
}

/// Whether a transport has posts in flight that have passed `gate`.
fn has_posts(core: &Core, endpoint: EndpointId, gate: &Arc<Gate>) -> bool {
    let is_its = |request: &Request| request.data.gate().is_some_and(|it| Arc::ptr_eq(it, gate));
    core.endpoints.get(endpoint).is_some_and(|endpoint| {
        let mut requests = endpoint.requests.iter(&core.requests).map(|id| &core.requests[id]);
        requests.any(|request| is_its(request) && batch::has_posts(request))
    })
}

fn look(core: &mut Core, _: EndpointId, now: Instant) {
    let mut waiting = std::mem::take(&mut core.states.entry::<Revocations>().0);
    waiting.retain(|(id, endpoint, gate)| {
        let goes_on = has_posts(core, *endpoint, gate);
        // A worker that shuts down has ended it already.
        if !goes_on && core.requests.is_pending(*id) {
            core.release(*id, Ok(()));
        }
        goes_on
    });
    if !waiting.is_empty() {
        core.set_timer(now + LOOK_EVERY, EndpointId::NONE, look);
    }
    core.states.entry::<Revocations>().0 = waiting;
}
