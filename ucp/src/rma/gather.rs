//! Puts that gather many parts of regions into one range of the peer's.
//!
//! No path here copies a part anywhere but to its target. A list that fits none of them is put as scattered data.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use smallvec::SmallVec;
use ucs::Status;
use ucs::mem::{Access, Span};
use uct::{Ep, Features, Key, Local, Remote};

use super::direct;
use super::order::{self, Paths};
use crate::data::Cursor;
use crate::engine::ledger::Ledger;
use crate::engine::notice::{Completion, Posted};
use crate::engine::op::Op;
use crate::engine::port::{Lane, Port};
use crate::engine::work::{Queue, Sender, Step, Work};
use crate::engine::{EndpointId, OpId};
use crate::{GatherList, Protocol, RemoteKey};

/// The most parts that a transport is offered at a time.
const WINDOW: usize = 32;

/// Each with its local key, where the way needs one.
type Parts = VecDeque<(Span, Option<u32>)>;

/// What is left of a gathering put.
pub(crate) struct Gathering {
    parts: Parts,
    way: Way,
    /// All of the list, which is the operation's data once nothing is left to post.
    whole: Cursor,
}

/// How the parts travel, and where the first of them goes.
enum Way {
    /// As writes of a device, several parts to each.
    Device { address: u64, key: Key },
    /// As messages that are sent from where the parts lie.
    Messages { region: u64, offset: u64 },
}

/// Starts the put, or does nothing and returns `None`.
pub(crate) fn post(
    ledger: &mut Ledger,
    ports: &mut [Port],
    to: EndpointId,
    (key, offset): (&RemoteKey, u64),
    (list, whole): (&GatherList, Cursor),
    cookie: u64,
) -> Result<Option<Posted>, Status> {
    key.0.check(offset, list.len(), Access::REMOTE_WRITE)?;
    ledger.make_room(to)?;
    let (endpoint, packed) = (ledger.endpoints.open(to)?, &key.0.packed);
    let is_usable = endpoint.peer.context == packed.context && !list.is_empty();
    let Some(lane) = endpoint.lane.filter(|_| is_usable) else { return Ok(None) };
    // It goes as messages only where nothing can go any other way.
    let access = |path| {
        let range = packed.base + offset..packed.base + offset + list.len() as u64;
        order::Access { path, range, writes: true, fetches: false, has_other_paths: false }
    };
    if key.0.view.is_some() && endpoint.is_nearby() {
        order::admit(ledger, to, access(Paths::empty()));
        if ledger.endpoints[to].accesses.barriers > 0 {
            return Ok(None);
        }
        let target = direct::locate(&key.0, offset, list.len())?;
        // SAFETY: the view is mapped with the key's rights, which were checked, and no region lies in a view.
        direct::unless_revoked(&mut ledger.endpoints[to], ports, || unsafe {
            list.copy_to(target.as_ptr())
        })?;
        ledger.endpoints[to].counters.count(Protocol::DirectAccess, list.len());
        return Ok(Some(Posted::Done(Completion::immediate(cookie, to, list.len()))));
    } else if endpoint.healing.is_some() {
        return Ok(None);
    }
    // Until a lane is up, the endpoint may move to one that does need keys.
    let traits = lane.traits(ports);
    let sends_in_place = endpoint.wiring.is_connected() && !traits.needs_keys();
    let ((parts, way), path, protocol) = if traits.has(Features::CHECKED_RMA) && traits.needs_keys() {
        let Some(plan) = for_device(ledger, ports, lane, (key, offset), list) else { return Ok(None) };
        let path = if packed.relaxed_ordering { Paths::DEVICE_OTHER } else { Paths::DEVICE_WRITE };
        (plan, path, Protocol::DeviceAccess)
    } else if sends_in_place && list.len() / list.part_count() >= traits.plan.zcopy_from {
        let parts = list.parts().iter().map(|&part| (part, None)).collect();
        let way = Way::Messages { region: key.id(), offset };
        ((parts, way), Paths::MESSAGE, Protocol::EmulatedAccess)
    } else {
        return Ok(None);
    };
    order::admit(ledger, to, access(path));
    ledger.endpoints[to].counters.count(protocol, list.len());
    let op = ledger.insert(Op { len: list.len(), ..Op::new(cookie, Cursor::EMPTY) }, None);
    ledger.start(
        op,
        to,
        Queue::Ordered,
        Work::Gather { op, gathering: Box::new(Gathering { parts, way, whole }) },
    );
    Ok(Some(Posted::Pending(op)))
}

/// The parts, cut wherever their local key changes. `None` unless the lane's device has a key for every byte.
fn for_device(
    ledger: &Ledger,
    ports: &[Port],
    lane: Lane,
    (key, offset): (&RemoteKey, u64),
    list: &GatherList,
) -> Option<(Parts, Way)> {
    let (address, key) = (key.address() + offset, key.0.device_key(lane.peer_domain)?.clone());
    let mut parts = VecDeque::with_capacity(list.part_count());
    for (&(mut rest), home) in list.parts().iter().zip(list.homes()) {
        let local_key = home.local_key(&ledger.context, lane.traits(ports).domain)?;
        while !rest.is_empty() {
            let (word, run) = local_key.at(rest.address() as u64)?;
            let len = rest.len().min(run);
            parts.push_back((rest.slice(0, len), Some(word)));
            rest = rest.slice(len, rest.len() - len);
        }
    }
    Some((parts, Way::Device { address, key }))
}

impl Gathering {
    /// Posts the next of the parts.
    pub fn step(&mut self, sender: &mut Sender<'_>, id: OpId) -> Step {
        let op = &mut sender.ledger.ops[id.0];
        if op.result.is_err() {
            return Step::Over(Ok(()));
        }
        let step = match &mut self.way {
            Way::Device { address, key } => write(sender, id, &mut self.parts, address, key),
            Way::Messages { region, offset } => {
                if op.data.remaining() == 0
                    && let Some((part, _)) = self.parts.pop_front()
                {
                    *offset += op.data.len() as u64;
                    // SAFETY: the list is promised until the operation is over.
                    op.data = unsafe { Cursor::over(part) };
                }
                super::initiator::send_put(sender, id, *region, *offset)
            }
        };
        match step {
            Step::Over(Ok(())) if !self.parts.is_empty() => Step::More,
            Step::Over(result) => {
                sender.ledger.ops[id.0].data = self.whole;
                Step::Over(result)
            }
            step => step,
        }
    }
}

/// Has the device write as many of `parts` as one request takes, and passes over them.
fn write(sender: &mut Sender<'_>, id: OpId, parts: &mut Parts, address: &mut u64, key: &Key) -> Step {
    let Some((key, run)) = key.at(*address) else { return Step::Over(Err(Status::InvalidAddress)) };
    let mut room = run.min(sender.lane.traits(sender.ports).caps.max_rma);
    let fit = |&(part, key): &(Span, Option<u32>)| {
        let len = part.len().min(room);
        room -= len;
        (len > 0).then(|| Local::new(part.slice(0, len), key))
    };
    let offered: SmallVec<[_; WINDOW]> = parts.iter().take(WINDOW).map_while(fit).collect();
    let target = Remote { address: *address, key };
    // SAFETY: the list keeps its regions registered until the operation is over, and the peer gave out the key.
    let answer = unsafe { sender.lane.open(sender.ports).put_gathered(&offered, target, id.token()) };
    let step = sender.posted(id, answer.map(|(post, _)| post));
    if let (Step::Over(Ok(())), Ok((_, taken))) = (&step, answer) {
        for len in offered[..taken].iter().map(|local| local.span.len()) {
            *address += len as u64;
            let (part, _) = &mut parts[0];
            *part = part.slice(len, part.len() - len);
            parts.pop_front_if(|(part, _)| part.is_empty());
        }
    }
    step
}
