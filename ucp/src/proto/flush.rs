//! Flushes and fences.
//!
//! A flush waits until an endpoint's accesses are over at the peer, and its messages no longer depend on this process. The
//! peer's worker is asked only about what it carries out. For all else, the lane is. Where one request could overtake
//! another that it has to follow, a flush goes between them as a barrier.

use std::sync::Arc;

use ucs::Status;
use uct::{Ep, Features, Key, Remote};

use super::fragments::Fin;
use super::transfer::RemoteBuffer;
use super::{Handler, Message, Payload, Proto, Receiver};
use crate::core::{
    Awaits, Core, Endpoint, EndpointId, Entry, Flags, Footprint, Holder, Ifaces, LaneId, Marks, Operation,
    Owner, Paths, Queue, RemoteAccess, Request, RequestId, Sender, State, Step, Violation,
    order_direct_accesses,
};
use crate::dt::{Buffer, Direction};
use crate::mem::FlushKey;
use crate::wire::headers;

headers! {
    /// Asks for a `Fin` once all earlier accesses to regions are over, with the first failure among them.
    17 => FlushRequest { from: RequestId },
}

pub(crate) struct Flushes;

impl Proto for Flushes {
    const MESSAGES: &[Handler] = &[Handler::of::<FlushRequest>()];

    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        match *operation {
            Operation::Flush { is_teardown } => {
                start(tx, id, if is_teardown { Kind::Teardown } else { Kind::Plain })
            }
            Operation::Fence => tx.endpoint().fence(),
            _ => return Ok(false),
        }
        Ok(true)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    /// Part of closing, or of a worker's flush.
    Teardown,
    Barrier,
}

struct Flush {
    kind: Kind,
    /// How many of the endpoint's accesses it covers, and their paths.
    issued: u32,
    paths: Paths,
    /// Whether all before it was complete, so that only the lane's word is lacking.
    only_confirms: bool,
    has_asked_peer: bool,
    /// Whether the lane has taken it, and so will say whether the sends have arrived.
    has_asked_lane: bool,
    /// What it has yet to read of the peer's.
    byte: Option<RemoteBuffer>,
}

/// The key of the peer's [flush byte](FlushKey), once a put has needed it.
#[derive(Default)]
struct PeersByte(Option<Arc<FlushKey>>);

/// The path of a put that a device is about to do.
pub(super) fn write_path(tx: &mut Sender<'_>, access: &RemoteAccess<'_>) -> Paths {
    let Some(key) = &access.key.0.packed.flush else { return Paths::DEVICE_WRITE };
    tx.endpoint().states.entry::<PeersByte>().0.get_or_insert_with(|| key.clone());
    Paths::DEVICE_RELAXED
}

/// Readies a flush's request to read that byte.
#[cold]
fn prepare_read(tx: &mut Sender<'_>, id: RequestId) -> Option<RemoteBuffer> {
    let flush = tx.endpoint().states.get::<PeersByte>()?.0.clone()?;
    let Remote { address, key } = flush.in_domain(tx.lane().peer_domain)?;
    tx.request(id).data = Buffer::owned(1).ok()?;
    RemoteBuffer::new(LaneId::MESSAGES, address, Some(Key::whole(key)))
        .filter(|byte| byte.prepare(tx, id, Direction::Get, Features::CHECKED_RMA))
}

fn start(tx: &mut Sender<'_>, id: RequestId, kind: Kind) {
    tx.core.endpoints.touch(tx.to);
    let endpoint = tx.endpoint();
    endpoint.accesses.flushes += 1;
    let (issued, mut paths) = (endpoint.accesses.issued, endpoint.accesses.unflushed);
    let only_confirms = paths.is_empty() && endpoint.requests.len() == 1 && !endpoint.is(Flags::HEALS);
    let byte = paths.contains(Paths::DEVICE_RELAXED).then(|| prepare_read(tx, id));
    if let Some(None) = byte {
        // A message cannot overtake those writes either.
        paths |= Paths::MESSAGE;
    }
    tx.submit(
        id,
        Flush {
            kind,
            issued,
            paths,
            only_confirms,
            has_asked_peer: false,
            has_asked_lane: false,
            byte: byte.flatten(),
        },
    );
}

impl State for Flush {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        let heals = tx.endpoint().is(Flags::HEALS);
        if tx.endpoint().accesses.awaited > 0 {
            return tx.await_request();
        }
        if let Some(byte) = &self.byte {
            match byte.transfer(tx, id, Direction::Get) {
                Step::Over(Ok(())) => self.byte = None,
                step => return step,
            }
        }
        if !self.has_asked_peer
            && (self.paths.intersects(Paths::MESSAGES) || !tx.endpoint().lanes.are_delivered())
        {
            match tx.tell(id, &FlushRequest { from: id }.into()) {
                Step::Over(Ok(())) => (self.has_asked_peer, tx.request(id).awaits) = (true, Awaits::Fin),
                step => return step,
            }
        }
        // The peer's answer proves that all messages before it arrived, so then only a device's work is left to the lane.
        if self.has_asked_peer && Paths::MESSAGES.contains(self.paths) && !heals {
            return Step::Over(Ok(()));
        }
        let step = if heals { Step::Over(Ok(())) } else { tx.post(id, |mut ep, _, token| ep.flush(token)) };
        if let Step::Over(Ok(())) = step {
            self.has_asked_lane = true;
            tx.endpoint().marks -= Marks::UNCONFIRMED;
        }
        step
    }

    fn finish(&mut self, core: &mut Core, id: RequestId) {
        if core.has_copies() {
            core.finish_copying_for(core.requests[id].endpoint);
        }
        let Request { endpoint, result, .. } = &mut core.requests[id];
        let Endpoint { accesses, flags, marks, .. } = &mut core.endpoints[*endpoint];
        accesses.flushes -= 1;
        if self.has_asked_lane && result.is_err() {
            *marks |= Marks::UNCONFIRMED;
        }
        if accesses.issued == self.issued {
            accesses.forget();
        }
        // A peer that has left first is no failure of a job's teardown, unless the lane knows that it missed something.
        let is_excused = self.only_confirms
            && self.kind == Kind::Teardown
            && (!self.has_asked_lane || flags.contains(Flags::PEER_LEFT));
        if let Some(earlier) = accesses.failure.take() {
            *result = Err(earlier);
        } else if is_excused && *result == Err(Status::ConnectionReset) {
            *result = Ok(());
        }
        if self.kind == Kind::Barrier {
            (accesses.failure, accesses.barriers) = (result.err(), accesses.barriers - 1);
        }
    }

    fn peer_has_to(&self) -> &'static str {
        "progress and answer a flush"
    }
}

impl Message for FlushRequest {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        if rx.core.has_copies() {
            rx.core.finish_copying_for(rx.from);
        }
        let mut is_behind = rx.endpoint().lanes[0].pending.front(Queue::Bulk).is_some();
        for id in rx.endpoint().accesses.serving() {
            if rx.core.requests.is_pending(id) {
                rx.core.queue(rx.from, Queue::Bulk, Entry::Await(id));
                is_behind = true;
            }
        }
        if is_behind {
            rx.core.spawn(rx.from, Queue::Bulk, Answer { to: self.from });
        } else {
            let result = rx.endpoint().accesses.refused.take().map_or(Ok(()), Err);
            rx.answer = Some(Fin { to: self.from, result }.into());
        }
        Ok(())
    }
}

/// The answer to the peer's flush `to`, which waits behind all that is still being done for the peer.
struct Answer {
    to: RequestId,
}

impl State for Answer {
    fn step(&mut self, tx: &mut Sender<'_>, _: RequestId) -> Step {
        let result = tx.endpoint().accesses.refused.map_or(Ok(()), Err);
        let step = tx.say(RequestId::NONE, Fin { to: self.to, result }, &[]);
        if !matches!(step, Step::Stuck) {
            tx.endpoint().accesses.refused = None;
        }
        step
    }
}

/// Whether a flush would have nothing to wait for.
#[inline]
pub(crate) fn is_flushed(endpoint: &Endpoint) -> bool {
    let has_sent_all = if endpoint.requests.is_empty() && endpoint.is(Flags::NEARBY) {
        // Within a host, a send that is complete is with the peer already.
        true
    } else if endpoint.is(Flags::READY) {
        !endpoint.marks.contains(Marks::UNCONFIRMED)
            && endpoint.accesses.flushes == 0
            && endpoint.lanes[0].is_clear()
            && endpoint.lanes.are_delivered()
    } else {
        endpoint.requests.is_empty() || !endpoint.marks.contains(Marks::UNCONFIRMED)
    };
    has_sent_all && endpoint.accesses.are_over()
}

/// Whether an endpoint that has ended had accesses under way, or lost its link with sends that may not have arrived.
pub(crate) fn has_ended_in_doubt(endpoint: &Endpoint) -> bool {
    let is_unconfirmed = match endpoint.lanes.replay() {
        Some(replay) => !replay.is_delivered(),
        None => endpoint.marks.contains(Marks::UNCONFIRMED) && endpoint.is(Flags::READY),
    };
    // A transport says `ConnectionReset` only on word from the peer or its host that it has closed or gone.
    let is_lost = endpoint.is(Flags::LOST_LINK)
        || endpoint.error.as_ref().is_some_and(|error| error.status() != Status::ConnectionReset);
    !endpoint.accesses.are_over() || (is_unconfirmed && is_lost)
}

/// Starts a flush of an endpoint that has not ended, as part of its closing or of a worker's flush.
pub(crate) fn start_teardown(
    core: &mut Core,
    ifaces: &mut Ifaces,
    to: EndpointId,
    owner: Owner,
) -> RequestId {
    let id = core.add(to, Request::empty(owner));
    if core.endpoints[to].is(Flags::READY) {
        start(&mut Sender::new(core, ifaces, to), id, Kind::Teardown);
        core.release(id, Ok(()));
    } else {
        core.wait_for_lane(id, Operation::Flush { is_teardown: true });
        core.endpoints.raise(to, Flags::WANTS_LANE);
    }
    id
}

/// Starts a flush of every endpoint that needs one. One that has ended in doubt fails it, once.
pub(crate) fn start_all(core: &mut Core, ifaces: &mut Ifaces, cookie: u64) -> RequestId {
    let parent = core.requests.insert(Request::empty(Owner::User { cookie }));
    // What an endpoint that nobody here sends on has under way is the peer's.
    let is_ours = |it: &Endpoint| match it.holder {
        Holder::User => true,
        Holder::Released => (it.accesses.flushes > 0 || !it.is(Flags::READY)) && it.error.is_none(),
        Holder::Nobody | Holder::Engine => it.is(Flags::LENT),
    };
    for id in core.endpoints.take_unflushed() {
        let endpoint = &mut core.endpoints[id];
        match &endpoint.error {
            Some(error) if endpoint.is(Flags::ENDED) && has_ended_in_doubt(endpoint) => {
                core.requests[parent].note(Err(error.status()));
                endpoint.accesses.forget();
                endpoint.accesses.failure = None;
            }
            _ if endpoint.is(Flags::ENDED) => {}
            _ if !endpoint.accesses.are_over() || (is_ours(endpoint) && !is_flushed(endpoint)) => {
                core.requests[parent].hold();
                start_teardown(core, ifaces, id, Owner::Parent(parent));
            }
            _ => {}
        }
    }
    let earlier = core.endpoints.failure.take();
    core.release(parent, earlier.map_or(Ok(()), Err));
    parent
}

/// Orders each endpoint's later requests after its earlier ones.
#[inline]
pub(crate) fn fence_all(core: &mut Core) {
    while let Some(id) = core.endpoints.next_unfenced() {
        let endpoint = &mut core.endpoints[id];
        if endpoint.is(Flags::READY) {
            endpoint.fence();
        } else if !endpoint.requests.is_empty() {
            let fence = core.add(id, Request::empty(Owner::Nobody));
            core.wait_for_lane(fence, Operation::Fence);
        }
    }
    order_direct_accesses();
}

/// Notes an access that is about to be submitted, after a barrier if it needs one. It says whether
/// [`fetched`] has to follow when its request is over.
#[inline]
pub(crate) fn admit(tx: &mut Sender<'_>, access: Footprint) -> bool {
    if tx.endpoint().accesses.need_barrier(&access) {
        raise_barrier(tx);
    }
    !access.path.is_empty() && {
        tx.core.endpoints.touch(tx.to);
        tx.endpoint().accesses.insert(access)
    }
}

/// The same for a batch, which may go round any lane. [`fetched`] has to follow.
pub(super) fn admit_batch(tx: &mut Sender<'_>, batch: Footprint) {
    if tx.endpoint().accesses.unflushed.intersects(Paths::UNLISTED) {
        raise_barrier(tx);
    }
    admit(tx, batch);
}

/// Runs `submit` as if the flushes that wait on the message lane, and all that is behind them, came after it.
pub(super) fn ahead_of_flushes<T>(tx: &mut Sender<'_>, submit: impl FnOnce(&mut Sender<'_>) -> T) -> T {
    let Core { endpoints, requests, .. } = &mut *tx.core;
    let Endpoint { accesses, lanes, .. } = &mut endpoints[tx.to];
    let is_flush = |it: &Entry| it.held_request().and_then(|id| requests.get(id)?.state::<Flush>()).is_some();
    let queue = lanes[0].pending.edit(Queue::Ordered);
    let Some(first) = (accesses.flushes > 0).then(|| queue.iter().position(is_flush)).flatten() else {
        return submit(tx);
    };
    let (mut later, submitted) = (queue.split_off(first), submit(tx));
    let endpoint = tx.endpoint();
    endpoint.lanes[0].pending.edit(Queue::Ordered).append(&mut later);
    endpoint.short_below = 0;
    tx.core.endpoints.wake(tx.to);
    submitted
}

/// Notes the end of such an access.
pub(super) fn fetched(core: &mut Core, id: RequestId) {
    let endpoint = &mut core.endpoints[core.requests[id].endpoint];
    endpoint.accesses.fetched(endpoint.error.is_none());
}

/// Raises a barrier if a fence demands one before the message that is about to be submitted.
#[inline]
pub(crate) fn admit_message(tx: &mut Sender<'_>) {
    if tx.endpoint().accesses.hold_messages() {
        raise_barrier(tx);
    }
}

#[cold]
fn raise_barrier(tx: &mut Sender<'_>) {
    let id = tx.core.add(tx.to, Request::empty(Owner::Nobody));
    tx.endpoint().accesses.barriers += 1;
    start(tx, id, Kind::Barrier);
    tx.endpoint().accesses.forget();
    tx.core.queue(tx.to, Queue::Ordered, Entry::Await(id));
    tx.core.release(id, Ok(()));
}
