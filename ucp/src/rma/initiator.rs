//! Posting a put, a get or an atomic operation: checking it, and picking its path.

use ucs::Status;
use ucs::mem::Access;
use uct::{Features, RegisterFlags, Remote, Transport};

use super::device::DeviceAtomic;
use super::direct;
use super::order::{self, Paths};
use crate::data::Cursor;
use crate::engine::express::Short;
use crate::engine::ledger::Ledger;
use crate::engine::notice::{Completion, Posted};
use crate::engine::op::{Awaits, Op, Role, Then};
use crate::engine::port::{Lane, Port};
use crate::engine::work::{Queue, Sender, Step, Work};
use crate::engine::{EndpointId, OpId};
use crate::mem::AtomicRequest;
use crate::proto::credit::Cost;
use crate::proto::eager;
use crate::proto::pieces::{self, Wrapping};
use crate::proto::transfer::{Direction, Transfer};
use crate::wire::Header;
use crate::{Protocol, Region, RemoteKey};

/// From this length, a get through shared memory is faster by cross-memory attach than in pieces.
const LEAST_ATTACHED: usize = 128 << 10;

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Put,
    Get,
    /// Fetches the old value if there is room for it.
    Atomic(AtomicRequest),
}

/// One access, as the user asked for it.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub to: EndpointId,
    pub key: &'a RemoteKey,
    pub offset: u64,
    pub action: Action,
    pub data: Cursor,
    pub region: Option<&'a Region>,
    pub cookie: u64,
}

impl Action {
    /// The bytes of the region that it touches.
    #[inline(always)]
    pub(super) fn len(self, data: &Cursor) -> usize {
        if let Self::Atomic(request) = self { request.width } else { data.len() }
    }
}

impl Request<'_> {
    #[inline(always)]
    fn check(&self) -> Result<(), Status> {
        let key = &self.key.0;
        let right = match self.action {
            Action::Put => Access::REMOTE_WRITE,
            Action::Get => Access::REMOTE_READ,
            Action::Atomic(_) => Access::REMOTE_ATOMIC,
        };
        key.check(self.offset, self.action.len(&self.data), right)?;
        match self.action {
            Action::Atomic(AtomicRequest { width, .. })
                if !(key.packed.base + self.offset).is_multiple_of(width as u64) =>
            {
                Err(Status::InvalidParam)
            }
            Action::Atomic(AtomicRequest { width, .. }) if ![0, width].contains(&self.data.len()) => {
                Err(Status::InvalidParam)
            }
            Action::Atomic(AtomicRequest { width: 4, .. }) if key.packed.atomic_domain.is_some() => {
                Err(Status::Unsupported)
            }
            _ => Ok(()),
        }
    }

    /// What ordering has to know of it, if it goes on `path`. Its range has been checked.
    #[inline(always)]
    pub(super) fn access(&self, path: Paths, has_other_paths: bool) -> order::Access {
        let start = self.key.0.packed.base + self.offset;
        order::Access {
            path,
            range: start..start + self.action.len(&self.data) as u64,
            writes: !matches!(self.action, Action::Get),
            fetches: !matches!(self.action, Action::Put) && self.data.len() > 0,
            has_other_paths,
        }
    }

    #[inline(always)]
    fn runs_on_device(&self) -> bool {
        matches!(self.action, Action::Atomic(_)) && self.key.0.packed.atomic_domain.is_some()
    }
}

/// Does an access at once if it can, and otherwise queues it; then `Pending` may already be over.
#[inline(always)]
pub(crate) fn post(ledger: &mut Ledger, ports: &mut [Port], request: Request<'_>) -> Result<Posted, Status> {
    let Request { to, key, action, data, cookie, .. } = request;
    request.check()?;
    ledger.make_room(to)?;
    let endpoint = ledger.endpoints.open(to)?;
    if endpoint.peer.context != key.0.packed.context && endpoint.lane.is_some() {
        return Err(Status::InvalidParam);
    }
    if action.len(&data) == 0 {
        return Ok(Posted::Done(Completion::immediate(cookie, to, 0)));
    }
    if key.0.view.is_some() && endpoint.is_nearby() && data.rest().is_some() && !request.runs_on_device() {
        return direct::post(ledger, ports, request);
    }
    if !endpoint.is_nearby()
        && let Some(op) = post_to_device(ledger, ports, request)
    {
        return Ok(Posted::Pending(op));
    }
    Ok(post_as_messages(ledger, ports, request))
}

#[inline(never)]
fn post_to_device(ledger: &mut Ledger, ports: &[Port], request: Request<'_>) -> Option<OpId> {
    let Request { to, key, offset, action, data, region, cookie } = request;
    // What a device had done when its lane broke cannot be known, while a message takes effect exactly once.
    let endpoint = Some(&ledger.endpoints[to]).filter(|endpoint| endpoint.healing.is_none())?;
    let lane = endpoint.lane.filter(|lane| lane.traits(ports).has(Features::CHECKED_RMA))?;
    let (traits, packed) = (lane.traits(ports), &key.0.packed);
    let (device_key, address) = (key.0.device_key(lane.peer_domain)?, packed.base + offset);
    let (direction, rights, path) = match action {
        Action::Put if packed.relaxed_ordering => (Direction::Put, Access::LOCAL_READ, Paths::DEVICE_OTHER),
        Action::Put => (Direction::Put, Access::LOCAL_READ, Paths::DEVICE_WRITE),
        Action::Get => (Direction::Get, Access::LOCAL_WRITE, Paths::DEVICE_GET),
        Action::Atomic(atomic)
            if packed.atomic_domain == Some(lane.peer_domain) && traits.has(Features::ATOMIC) =>
        {
            let atomic = DeviceAtomic::new(atomic, Remote { address, key: device_key.at(address)?.0 }, None);
            order::admit(ledger, to, request.access(Paths::DEVICE_OTHER, true));
            ledger.endpoints[to].counters.count(Protocol::DeviceAccess, size_of::<u64>());
            let op =
                ledger.insert(Op { then: Then::Device(Box::new(atomic)), ..Op::new(cookie, data) }, None);
            super::device::start(ledger, op, to);
            return Some(op);
        }
        Action::Atomic(_) => return None,
    };
    data.rest()?;
    let op = ledger.insert(Op::new(cookie, data), region);
    if data.len() > traits.caps.max_unregistered
        && !traits.register(&mut ledger.ops[op.0], rights, RegisterFlags::empty())
    {
        ledger.retire_unbound(op);
        return None;
    }
    ledger.ops[op.0].role = order::admit(ledger, to, request.access(path, true));
    ledger.endpoints[to].counters.count(Protocol::DeviceAccess, data.len());
    let transfer = Transfer { direction, lane: None, address, key: Some(Box::new(device_key.clone())) };
    ledger.start(op, to, Queue::Ordered, Work::Transfer { op, transfer });
    Some(op)
}

#[inline(always)]
fn post_as_messages(ledger: &mut Ledger, ports: &mut [Port], request: Request<'_>) -> Posted {
    let Request { to, key, offset, action, data, cookie, .. } = request;
    let path = match action {
        Action::Get => Paths::MESSAGE_GET,
        _ if request.runs_on_device() => Paths::RELAYED,
        _ => Paths::MESSAGE,
    };
    let has_other_paths = key.0.view.is_some() || !key.0.packed.keys.is_empty();
    let role = order::admit(ledger, to, request.access(path, has_other_paths));
    let (op, region, protocol) = (ledger.next_op(), key.id(), Protocol::EmulatedAccess);
    let asker = if data.len() == 0 { 0 } else { op.to_bits() };
    let (header, awaits) = match action {
        Action::Put => (Header::Put { region, offset }, Awaits::Nothing),
        Action::Get => {
            let attaches = |lane: Lane| {
                lane.traits(ports).caps.transport == Transport::Shm && lane.traits(ports).has(Features::RMA)
            };
            let room = data.rest().filter(|room| {
                room.len() >= LEAST_ATTACHED && ledger.endpoints[to].lane.is_some_and(attaches)
            });
            let (len, address) = (data.len() as u64, room.map_or(0, |room| room.address() as u64));
            (
                Header::Get { op: asker, region, offset, len, address },
                if room.is_some() { Awaits::Written } else { Awaits::Data },
            )
        }
        Action::Atomic(atomic) => {
            let ((code, operand, expected), width) = (atomic.to_fields(), atomic.width as u8);
            let awaits = if asker == 0 { Awaits::Nothing } else { Awaits::Data };
            (Header::Atomic { op: asker, region, offset, code, width, operand, expected }, awaits)
        }
    };
    let work = if let Action::Put = action {
        let short = Short { header, prefix: &[], data, cost: Cost::NOTHING, protocol: Some(protocol) };
        if let Some(posted) = eager::send_unqueued(ledger, ports, to, short, cookie) {
            return posted;
        }
        Work::Put { op, region, offset }
    } else {
        Work::Say { header, op }
    };
    let endpoint = &mut ledger.endpoints[to];
    endpoint.counters.count(protocol, action.len(&data));
    let request_only =
        Short { header, prefix: &[], data: Cursor::EMPTY, cost: Cost::NOTHING, protocol: None };
    if awaits != Awaits::Nothing && request_only.send_at_once(endpoint, ports) {
        ledger.insert(Op { awaits, role, holds: 0, ..Op::new(cookie, data) }, request.region);
        ledger.bind(op, to);
        return Posted::Pending(op);
    }
    ledger.insert(Op { awaits, role, ..Op::new(cookie, data) }, request.region);
    ledger.start(op, to, Queue::Ordered, work);
    Posted::Pending(op)
}

/// Ends the operation `to` with `bytes`, if they are all that it waits for. Otherwise it does nothing.
#[inline(always)]
pub(crate) fn answered(ledger: &mut Ledger, from: EndpointId, to: u64, bytes: &[u8]) -> Option<Completion> {
    let (id, op) = ledger.awaiting(from, to, &[Awaits::Data])?;
    let Op {
        cookie,
        tag,
        len,
        holds: 0,
        result: Ok(()),
        role: Role::Plain | Role::Fetch,
        then: Then::Complete,
        ..
    } = *op
    else {
        return None;
    };
    op.data.rest().filter(|room| room.len() == bytes.len() && room.len() == len)?;
    let result = op.data.write(bytes);
    ledger.endpoints[from].counters.received_bytes += len as u64;
    ledger.retire(id);
    Some(Completion { cookie, op: id, result, endpoint: from, tag, len, order: 0 })
}

/// Sends the next piece of a put that starts at `offset`.
pub(crate) fn send_put(sender: &mut Sender<'_>, op: OpId, region: u64, offset: u64) -> Step {
    let offset = offset + sender.ledger.ops[op.0].data.offset() as u64;
    pieces::send(sender, op, Wrapping::plain(|_| Header::Put { region, offset }))
}
