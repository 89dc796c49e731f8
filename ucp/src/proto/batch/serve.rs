//! The owner's side of a [list](super::list). All of it is checked before any byte moves.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use hashbrown::HashMap;
use ucs::Status;
use uct::{Direction, Features, Key};
use zerocopy::FromBytes;

use super::list::{Entry, List, ListAbort, ListData};
use super::plan::LONGEST_PART;
use super::posting::Posting;
use crate::core::{
    self, Awaits, Core, LaneId, Owner, Queue, Request, RequestId, Sender, State, Step, Violation,
};
use crate::dt::{Buffer, Runs, remote_right};
use crate::proto::fragments::Fin;
use crate::proto::rma::attach;
use crate::proto::rma::target::{self, Serving, Target};
use crate::proto::{Message, Payload, Receiver, rndv};
use crate::wire::Encoded;

/// So many parts of failed rails are remembered, in case their lists are still to be read.
const MOST_FORMER: usize = 256;

/// The peer's puts by list.
#[derive(Default)]
struct Puts {
    /// This side's request for each of the peer's.
    under_way: HashMap<RequestId, RequestId>,
    /// Those that have been sent again, and must not land after that.
    former: VecDeque<RequestId>,
}

/// A put by messages, or any list that the owner moves itself.
struct Served {
    /// The peer's request.
    from: RequestId,
    direction: Direction,
    bytes: usize,
    offer: Option<Box<Offer>>,
}

struct Offer {
    /// The lane that it came on.
    lane: LaneId,
    is_lease: bool,
    /// Each range of the region, with its address and key in the peer.
    pieces: Vec<((usize, usize), u64, u32)>,
    posting: Option<Posting>,
    /// Whether it has a step to come.
    is_queued: bool,
}

impl Message for List {
    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation> {
        let entries = <[Entry]>::ref_from_bytes(payload.bytes).map_err(|_| Violation("a malformed list"))?;
        let bytes: usize = entries.iter().map(|it| it.len.get() as usize).sum();
        if bytes > LONGEST_PART {
            return Err(Violation("a list of more bytes than a part has"));
        }
        attach::correct_presence(rx);
        if self.former != RequestId::NONE {
            drop_former(rx, self.former);
        }
        let (lane, puts) = (rx.lane.for_replies(), rx.core.endpoints[rx.from].states.entry::<Puts>());
        if puts.under_way.contains_key(&self.from) {
            return Err(Violation("the same list twice"));
        }
        let accepted = match puts.former.contains(&self.from) {
            true => Err(Status::Canceled),
            false => rx.core.make_room(rx.from).and_then(|()| self.accept(rx, entries, bytes)),
        };
        if let Err(status) = accepted {
            rx.endpoint().note_refusal();
            rx.core.reply_on(rx.from, lane, Fin { to: self.from, result: Err(status) });
        }
        Ok(())
    }
}

impl List {
    fn accept(self, rx: &mut Receiver<'_>, entries: &[Entry], bytes: usize) -> Result<(), Status> {
        let direction = if self.is_put { Direction::Put } else { Direction::Get };
        let (right, range) = (remote_right(direction), |it: &Entry| (it.offset.get(), it.len.get() as usize));
        let (data, offer) = target::with_target(rx, self.region, |target| {
            if !self.is_offered {
                return Ok((target.buffer(entries.iter().map(range), right)?, None));
            }
            let mut pieces = Vec::with_capacity(entries.len());
            for entry in entries {
                let mut address = entry.address.get();
                for (offset, len) in target.locate(range(entry), right)? {
                    pieces.try_reserve(1).map_err(|_| Status::NoMemory)?;
                    pieces.push(((offset, len), address, entry.key.get()));
                    address = address.wrapping_add(len as u64);
                }
            }
            let is_lease = matches!(target, Target::Lease(_));
            let offer = Offer { lane: rx.lane, is_lease, pieces, posting: None, is_queued: true };
            Ok((Buffer::keeping(target.memory(), Some(target.gate())), Some(Box::new(offer))))
        })?;
        let lane = rx.lane.for_replies();
        let id = rx.core.add(rx.from, Request::new(Owner::Nobody, data).on(lane));
        if self.is_put {
            rx.endpoint().states.entry::<Puts>().under_way.insert(self.from, id);
        }
        let request = &mut rx.core.requests[id];
        match self.is_put || self.is_offered {
            true => request.set_state(Served { from: self.from, direction, bytes, offer }),
            false => request.set_state(Serving::new(self.from, self.is_staged, None)),
        }
        match (self.is_offered, self.is_put) {
            (true, _) => rx.core.queue_step(id, rx.lane, Queue::Bulk),
            (false, false) => rx.core.queue_step(id, lane, Queue::Bulk),
            (false, true) => request.awaits = if bytes == 0 { Awaits::Nothing } else { Awaits::Data },
        }
        rx.core.release(id, Ok(()));
        Ok(())
    }
}

/// Sees to it that nothing of a part on a failed rail lands after the answer to the list that stands in for it.
fn drop_former(rx: &mut Receiver<'_>, former: RequestId) {
    let puts = rx.endpoint().states.entry::<Puts>();
    if let Some(&id) = puts.under_way.get(&former) {
        if rx.core.requests[id].lane.is_rail() {
            rndv::break_rail(rx.core, id, rx.core.requests[id].lane);
            rx.core.queue(rx.from, Queue::Control, core::Entry::Await(id));
        }
    } else if !puts.former.contains(&former) {
        puts.former.truncate(MOST_FORMER - 1);
        puts.former.push_front(former);
    }
}

/// This side's request for the put `from`, unless that has been answered.
fn awaiting_data(rx: &mut Receiver<'_>, from: RequestId) -> Option<RequestId> {
    let id = *rx.endpoint().states.get::<Puts>()?.under_way.get(&from)?;
    rx.awaiting(id, &[Awaits::Data]).map(|_| id)
}

impl Message for ListData {
    const PLACES: bool = true;

    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation> {
        let Some(id) = awaiting_data(rx, self.from) else { return Ok(()) };
        if payload.len() > rx.core.requests[id].data.remaining() {
            return Err(Violation("more data than its list has"));
        }
        // Release: pairs with the Acquire in `Region::load`, as for any put.
        fence(Ordering::Release);
        if !rx.land(id, payload) {
            rx.spill(&Encoded::from(self), payload);
        } else if rx.core.requests[id].data.remaining() == 0 || rx.core.requests[id].result.is_err() {
            rx.core.answered(id, Ok(()));
        }
        Ok(())
    }
}

impl Message for ListAbort {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        awaiting_data(rx, self.from).into_iter().for_each(|id| rx.core.answered(id, Err(Status::Canceled)));
        Ok(())
    }
}

impl Offer {
    /// An unmap does not wait for a device, as a revocation does, so only the kernel may move a region's bytes.
    fn prepare(&mut self, tx: &mut Sender<'_>, id: RequestId, peers: Direction) -> Option<Posting> {
        let (info, direction) =
            (tx.info, if peers == Direction::Put { Direction::Get } else { Direction::Put });
        let may_post = info.has(Features::RMA) && (self.is_lease || info.has(Features::KERNEL_RMA));
        let (memory, domain) =
            (tx.request(id).data.memory().filter(|_| may_post)?, info.needs_keys().then_some(info.domain));
        let mut runs = Runs::new(memory, direction, domain, info.caps.max_rma)?;
        for (range, address, key) in std::mem::take(&mut self.pieces) {
            runs.push(range, address, &Key::whole(key)).ok()?;
        }
        Some(Posting::new(self.lane, runs, None))
    }
}

impl State for Served {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        let offer = self.offer.as_mut().expect("only an offer takes steps");
        offer.posting = offer.posting.take().or_else(|| offer.prepare(tx, id, self.direction));
        let step = offer.posting.as_mut().map_or(Step::Over(Err(Status::Unsupported)), |it| it.step(tx, id));
        offer.is_queued = !matches!(step, Step::Over(_));
        step
    }

    fn finish(&mut self, core: &mut Core, id: RequestId) {
        let Request { endpoint: peer, lane, result, .. } = core.requests[id];
        let endpoint = &mut core.endpoints[peer];
        endpoint.states.entry::<Puts>().under_way.remove(&self.from);
        match (result, self.direction) {
            (Ok(()), Direction::Put) => endpoint.counters.count_received(self.bytes),
            (Ok(()), Direction::Get) => endpoint.counters.count_served(self.bytes),
            (Err(_), _) => endpoint.note_refusal(),
        }
        core.reply_on(peer, lane, Fin { to: self.from, result });
    }

    fn peer_has_to(&self) -> &'static str {
        "send the data"
    }
}

/// Whether a transport is still moving bytes for this request of the owner's, with no gate to stop it.
pub(in crate::proto) fn has_posts(request: &Request) -> bool {
    let offer = request.state::<Served>().and_then(|served| served.offer.as_ref());
    offer.is_some_and(|offer| request.holds() > usize::from(offer.is_queued))
}

/// Has a request take no more of its peer's bytes if it serves a list, and says whether it does.
pub(in crate::proto) fn stop(core: &mut Core, id: RequestId) -> bool {
    let serves = core.requests[id].state::<Served>().is_some();
    if serves {
        core.answered(id, Err(Status::ConnectionReset));
    }
    serves
}
