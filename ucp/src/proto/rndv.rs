//! Rendezvous: the sender offers a message, and its bytes move once a receive has matched it.
//!
//! ```text
//! get    Offer(address) ->   the receiver reads      <- Done
//! put    Offer ->   <- Accept(address)   the sender writes   Done ->
//! copy   Offer ->   <- Accept            Data, Data, ... ->
//! ```
//!
//! Get and put turn into copy whenever memory cannot be registered or reached.

use std::time::Instant;

use ucs::Status;
use ucs::mem::Access;
use uct::{Features, Key, RegisterFlags};

use super::meter::Way;
use super::transfer::{Direction, Transfer};
use super::{credit, stall, stripe};
use crate::Protocol;
use crate::engine::inbound::Violation;
use crate::engine::ledger::Ledger;
use crate::engine::op::{Awaits, Op, Role, Then};
use crate::engine::port::{Lane, Traits};
use crate::engine::work::{Queue, Sender, Step, Work};
use crate::engine::{EndpointId, OpId};
use crate::wire::Header;

/// Memory that a peer has opened to one transfer.
#[derive(Default)]
pub(crate) struct Exposed {
    /// Or 0 if it has opened none.
    address: u64,
    key: Option<Box<Key>>,
}

impl Exposed {
    pub fn is_open(&self) -> bool {
        self.address != 0
    }
}

/// Reads what an offer or an acceptance that came on `lane` exposes.
pub(crate) fn exposed(
    ledger: &mut Ledger,
    from: EndpointId,
    lane: Lane,
    address: u64,
    mut key: &[u8],
) -> Result<Exposed, Violation> {
    // Keys are good in the domain of the lane that they came on.
    ledger.endpoints[from].wiring.keyed_lane = Some(lane);
    if key.is_empty() {
        return Ok(Exposed { address, key: None });
    }
    Ok(Exposed { address, key: Some(Box::new(Key::unpack(&mut key).ok_or(Violation("a malformed key"))?)) })
}

/// Opens `op`'s data to the peer, if it can be, and returns its address and packed key.
fn expose(traits: &Traits, op: &mut Op, rights: Access) -> (u64, Vec<u8>) {
    let mut key = Vec::new();
    if op.registration().is_none() && !traits.register(op, rights, RegisterFlags::RELAXED_ORDERING) {
        return (0, key);
    }
    if let Some(registration) = op.registration() {
        registration.remote_key.pack(&mut key);
    }
    (op.data.rest().map_or(0, |span| span.address() as u64), key)
}

/// The transfer that reaches `exposed`, if the transport can do it on `id`'s data.
pub(crate) fn reach(
    sender: &mut Sender<'_>,
    id: OpId,
    direction: Direction,
    exposed: &mut Exposed,
) -> Option<Transfer> {
    let lane = sender.ledger.endpoints[sender.endpoint].wiring.keyed_lane.filter(|_| exposed.is_open())?;
    let (traits, op) = (lane.traits(sender.ports), &mut sender.ledger.ops[id.0]);
    let address = std::mem::take(&mut exposed.address);
    let rights = if direction == Direction::Get { Access::LOCAL_WRITE } else { Access::LOCAL_READ };
    let bounced = op.data.rest().is_some_and(|rest| (1..=traits.caps.max_unregistered).contains(&rest.len()));
    let usable = traits.has(Features::RMA)
        && (bounced || traits.register(op, rights, RegisterFlags::RELAXED_ORDERING));
    usable.then(|| Transfer { direction, lane: Some(lane), address, key: exposed.key.take() })
}

/// Sends a message's envelope, or a part's.
pub(crate) fn offer(sender: &mut Sender<'_>, id: OpId, header: Header, prefix: &[u8]) -> Step {
    match header {
        Header::PartOffer { .. } => expose_and_offer(sender, id, header, prefix),
        Header::TagDeferred { .. } => {
            credit::with_envelopes(sender, credit::OFFER_COST, |sender| sender.say(id, header, &[]))
        }
        _ => credit::with_envelopes(sender, credit::OFFER_COST, |sender| {
            expose_and_offer(sender, id, header, prefix)
        }),
    }
}

fn expose_and_offer(sender: &mut Sender<'_>, id: OpId, mut header: Header, prefix: &[u8]) -> Step {
    let Op { role, data, .. } = sender.ledger.ops[id.0];
    let striped = role != Role::Part && stripe::applies(sender.ledger, sender.ports, sender.endpoint, data);
    let (traits, op) = (sender.lane.traits(sender.ports), &mut sender.ledger.ops[id.0]);
    let mut key = Vec::new();
    if let Header::TagOffer { address, .. }
    | Header::AmOffer { address, .. }
    | Header::PartOffer { address, .. } = &mut header
        && !striped
        && traits.plan.rendezvous_protocol(op.data.len()) == Protocol::RendezvousGet
    {
        (*address, key) = expose(traits, op, Access::LOCAL_READ | Access::REMOTE_READ);
    }
    sender.say(id, header, &[prefix, &key])
}

/// Has the receive `id` answer the offer `to`.
pub(crate) fn matched(ledger: &mut Ledger, id: OpId, to: u64, exposed: Exposed) -> Result<(), Status> {
    let op = &mut ledger.ops[id.0];
    op.data.limit(op.len);
    op.then = Then::Complete;
    let endpoint = op.endpoint;
    ledger.follow_up(id, Queue::Control, Work::Pull { op: id, to, exposed })?;
    ledger.endpoints[endpoint].counters.received_messages += 1;
    Ok(())
}

/// Reads the offered bytes, or asks for them.
pub(crate) fn pull(sender: &mut Sender<'_>, id: OpId, to: u64, exposed: &mut Exposed) -> Step {
    let op = &mut sender.ledger.ops[id.0];
    let can_read = exposed.is_open()
        && op.role == Role::Plain
        && op.data.rest().is_some_and(|room| room.len() == op.len);
    if can_read && sender.lane.traits(sender.ports).plan.is_measured(op.len) {
        let way = sender.ledger.endpoints[sender.endpoint]
            .meter
            .get_or_insert_default()
            .begin(op.len, Instant::now());
        op.role = Role::Metered(way);
        if way == Way::Pieces {
            *exposed = Exposed::default();
        }
    }
    if let Some(transfer) = reach(sender, id, Direction::Get, exposed) {
        sender.ledger.ops[id.0].then = Then::Fetched { to };
        return Step::Over(sender.ledger.follow_up(id, Queue::Bulk, Work::Transfer { op: id, transfer }));
    }
    let (traits, op) = (sender.lane.traits(sender.ports), &mut sender.ledger.ops[id.0]);
    let (address, key) = match traits.plan.rendezvous_protocol(op.len) {
        Protocol::RendezvousPut => expose(traits, op, Access::LOCAL_WRITE | Access::REMOTE_WRITE),
        _ => (0, Vec::new()),
    };
    let parts =
        (op.role != Role::Part && matches!(op.then, Then::Complete) && op.data.rest().is_some()).into();
    op.awaits = if address == 0 { Awaits::Data } else { Awaits::Written };
    let header = Header::Accept { to, op: id.to_bits(), len: op.data.len() as u64, parts, address };
    sender.say(id, header, &[&key])
}

/// Goes on once the transport has read the bytes of the offer `to`, or failed to.
pub(crate) fn fetched(ledger: &mut Ledger, id: OpId, to: u64) {
    let op = &mut ledger.ops[id.0];
    let (endpoint, len, result) = (op.endpoint, op.data.len(), op.result);
    if result == Err(Status::Unsupported) {
        return retry(ledger, id, Queue::Control, Work::Pull { op: id, to, exposed: Exposed::default() });
    }
    if let (Some(endpoint), Ok(())) = (ledger.endpoints.get_mut(endpoint), result) {
        endpoint.counters.received_bytes += len as u64;
    }
    if ledger.ops[id.0].role == Role::Part {
        return ledger.complete(id);
    }
    ledger.acknowledge(id, Header::done(to, result));
}

/// Takes the peer's request for the bytes of an offer.
pub(crate) fn accepted(
    ledger: &mut Ledger,
    from: EndpointId,
    header: Header,
    exposed: Exposed,
) -> Result<(), Violation> {
    let Header::Accept { to, op, len, parts, .. } = header else {
        unreachable!("only acceptances come here")
    };
    let (len, parts) = (len as usize, parts != 0);
    let (id, offer) =
        ledger.awaiting(from, to, &[Awaits::Answer]).ok_or(Violation("an answer to no offer"))?;
    if len > offer.data.len() {
        return Err(Violation("a request for more than was offered"));
    }
    stall::undefer(ledger, id);
    let offer = &mut ledger.ops[id.0];
    offer.data.limit(len);
    offer.len = len;
    if offer.role == Role::Withdrawable {
        offer.role = Role::Plain;
    }
    let queued = ledger.follow_up(id, Queue::Bulk, Work::Push { op: id, to: op, parts, exposed });
    ledger.heard(id, queued);
    Ok(())
}

/// Writes the bytes that the receive `to` asked for, or sends them.
pub(crate) fn push(sender: &mut Sender<'_>, id: OpId, to: u64, parts: bool, exposed: &mut Exposed) -> Step {
    let Op { role, data, .. } = sender.ledger.ops[id.0];
    if parts && role != Role::Part && stripe::applies(sender.ledger, sender.ports, sender.endpoint, data) {
        stripe::scatter(sender.ledger, sender.ports, id, to);
        return Step::Over(Ok(()));
    }
    // A write that a broken lane has swallowed leaves no trace, so an endpoint that heals makes none.
    let heals = sender.ledger.endpoints[sender.endpoint].healing.is_some();
    let transfer = if heals { None } else { reach(sender, id, Direction::Put, exposed) };
    let ledger = &mut *sender.ledger;
    let Some(transfer) = transfer else {
        await_if_part(&mut ledger.ops[id.0]);
        ledger.endpoints[sender.endpoint].counters.count(Protocol::RendezvousCopy, ledger.ops[id.0].len);
        return Step::Over(ledger.follow_up(id, Queue::Bulk, Work::Data { op: id, to }));
    };
    ledger.ops[id.0].then = Then::Stored { to };
    let drain = Work::Drain { op: id, lane: transfer.lane };
    let queued = ledger.follow_up(id, Queue::Bulk, Work::Transfer { op: id, transfer });
    Step::Over(queued.and_then(|()| ledger.follow_up(id, Queue::Bulk, drain)))
}

/// Goes on once the transport has written the bytes of the receive `to`, or failed to.
pub(crate) fn stored(ledger: &mut Ledger, id: OpId, to: u64) {
    let Op { endpoint, len, result, .. } = ledger.ops[id.0];
    if result == Err(Status::Unsupported) {
        return retry(
            ledger,
            id,
            Queue::Bulk,
            Work::Push { op: id, to, parts: false, exposed: Exposed::default() },
        );
    }
    if let (Some(endpoint), Ok(())) = (ledger.endpoints.get_mut(endpoint), result) {
        endpoint.counters.count(Protocol::RendezvousPut, len);
    }
    await_if_part(&mut ledger.ops[id.0]);
    // The receive is not complete without this word, so the send is not either.
    if let Err(status) =
        ledger.follow_up(id, Queue::Control, Work::Say { header: Header::done(to, result), op: id })
    {
        ledger.abort(id, status);
    }
}

/// Has a part that is going out last until its receiver has acknowledged it.
fn await_if_part(op: &mut Op) {
    if op.role == Role::Part && op.result.is_ok() {
        op.awaits = Awaits::Done;
    }
}

/// Starts the data afresh in another way, after the transport has found that it cannot reach the peer's memory.
pub(crate) fn retry(ledger: &mut Ledger, id: OpId, queue: Queue, work: Work) {
    let op = &mut ledger.ops[id.0];
    op.result = Ok(());
    op.data.rewind();
    if let Some(pinned) = &mut op.pinned {
        pinned.registration = None;
    }
    if let Err(status) = ledger.follow_up(id, queue, work) {
        ledger.abort(id, status);
    }
}
