//! A large message in parts, each a rendezvous of its own on one rail or on the message lane.
//!
//! A part's length is in proportion to its lane's speed. The receiver counts the bytes itself, and succeeds only with all
//! of them. It acknowledges each part on the message lane, which the endpoint's end cannot overtake. Until then the sender
//! keeps the part, and sends it again on that lane if its rail fails.

use std::ops::Range;

use smallvec::SmallVec;
use ucs::Status;

use super::receive::Pull;
use super::send::{self, Envelope, Rts};
use crate::core::{
    Awaits, Core, Entry, LaneId, Owner, Phase, Protocol, Queue, Request, RequestId, Sender, State, Violation,
};
use crate::proto::transfer::RemoteBuffer;
use crate::proto::{Message, Payload, Receiver};
use crate::wire::headers;

headers! {
    /// As `TagRts`, for the bytes at `offset` of the send `whole`, which the receive `to` has asked for. A `PartFin`
    /// answers it in the end, however its bytes move.
    21 => PartRts { to: RequestId, whole: RequestId, offset: usize, len: usize, from: RequestId, address: u64 },
    /// The receiver has no more need of the part at `offset` of the send `to`.
    26 => PartFin { to: RequestId, offset: usize, result: Result<(), Status> },
}

/// A shorter message gains less from a second rail than the further handshake costs.
const LEAST_LEN: usize = 256 << 10;
/// Parts are whole multiples of this, but for the last.
const GRAIN: usize = 4096;
/// The most parts of one message: one for each device.
const MOST_PARTS: usize = u8::MAX as usize;

/// A part that is under way. Its request is a child of the whole's.
struct Part {
    id: RequestId,
    lane: LaneId,
    range: Range<usize>,
}

/// What either side knows of a message that goes in parts.
struct Stripes {
    /// The whole request on the other side.
    peer: RequestId,
    parts: SmallVec<[Part; 2]>,
    /// The receiver's count: the ranges that are in its buffer, none of which overlap. The sender has none.
    arrived: Option<Vec<Range<usize>>>,
}

/// Whether a send would go in parts if its endpoint had rails.
pub(super) fn could_apply(send: &Request) -> bool {
    send.data.len() >= LEAST_LEN && send.data.rest().is_some() && matches!(send.owner, Owner::User { .. })
}

/// Whether a send is to go in parts.
pub(super) fn applies(core: &Core, id: RequestId) -> bool {
    let send = &core.requests[id];
    could_apply(send) && core.endpoints[send.endpoint].lanes.rails().next().is_some()
}

/// Starts the parts of the send `id` for the receive `to`.
pub(super) fn scatter(tx: &mut Sender<'_>, id: RequestId, to: RequestId) {
    let (len, infos, lanes) = (tx.request(id).len, tx.infos, &tx.core.endpoints[tx.to].lanes);
    let speeds: SmallVec<[_; 4]> = (lanes.rails().chain(lanes.first()))
        .map(|lane| (lane.id.for_replies(), infos[usize::from(lane.iface)].caps.costs.zcopy_bandwidth))
        .collect();
    let (total, mut offset) = (speeds.iter().map(|(_, speed)| speed).sum::<f64>(), 0);
    let mut stripes = Stripes { peer: to, parts: SmallVec::new(), arrived: None };
    for (lane, speed) in speeds {
        let share = if lane.is_rail() { (len as f64 * speed / total) as usize / GRAIN * GRAIN } else { len };
        let range = offset..len.min(offset + share);
        offset = range.end;
        if !range.is_empty() {
            stripes.send_part(tx.core, id, lane, range);
        }
    }
    tx.request(id).set_state(stripes);
    send::count(tx.core, id, Protocol::RendezvousStriped);
}

/// Has a rail severed, and the parts on it fail.
pub(in crate::proto) fn break_rail(core: &mut Core, whole: RequestId, rail: LaneId) {
    let endpoint = core.requests[whole].endpoint;
    if let Some(lane) = core.endpoints[endpoint].lanes.get_mut(rail).filter(|lane| lane.phase == Phase::Up) {
        lane.phase = Phase::Broken;
        core.endpoints.wake(endpoint);
    }
}

impl Stripes {
    fn has(&self, range: &Range<usize>) -> bool {
        self.arrived.iter().flatten().any(|arrived| arrived == range)
    }

    fn arrived_len(&self) -> usize {
        self.arrived.iter().flatten().map(Range::len).sum()
    }

    fn part_at(&self, offset: usize) -> Option<&Part> {
        self.parts.iter().find(|part| part.range.start == offset)
    }

    /// Whether a receive can take `range`: each part that it knows of is the same, or has no byte in common.
    fn fits(&self, range: &Range<usize>) -> bool {
        let mut known = self.arrived.iter().flatten().chain(self.parts.iter().map(|part| &part.range));
        !range.is_empty()
            && known.clone().count() < 2 * MOST_PARTS
            && known.all(|it| it == range || it.end <= range.start || range.end <= it.start)
    }

    /// Makes a request on `range` of the data of `whole`, and queues its first step on `lane`, which is there.
    fn add_part(
        &mut self,
        core: &mut Core,
        whole: RequestId,
        (lane, range): (LaneId, Range<usize>),
        queue: Queue,
        state: impl State,
    ) -> Option<RequestId> {
        let parent = &mut core.requests[whole];
        let (mut request, endpoint) =
            (Request::new(Owner::Parent(whole), parent.data.part(range.clone())?), parent.endpoint);
        parent.hold();
        (request.tag, request.lane) = (range.start as u64, lane);
        request.set_state(state);
        let id = core.add(endpoint, request);
        core.push(endpoint, lane, queue, Entry::Step(id)).expect("a lane that is there");
        core.release(id, Ok(()));
        self.parts.push(Part { id, lane, range });
        Some(id)
    }

    fn send_part(&mut self, core: &mut Core, whole: RequestId, lane: LaneId, range: Range<usize>) {
        let rts = Rts::new(Envelope::Part { to: self.peer, whole });
        let id = self.add_part(core, whole, (lane, range), Queue::Bulk, rts).expect("a part within its send");
        core.requests[id].awaits = Awaits::Fin;
    }

    /// Sends a part again if its rail has failed. It returns what the part means for the whole.
    fn part_sent(
        &mut self,
        core: &mut Core,
        whole: RequestId,
        part: Part,
        result: Result<(), Status>,
    ) -> Result<(), Status> {
        if result.is_ok() || !part.lane.is_rail() {
            return result;
        }
        core.requests[whole].result?;
        core.endpoints.alive(core.requests[whole].endpoint)?;
        self.send_part(core, whole, LaneId::MESSAGES, part.range);
        Ok(())
    }

    /// Counts a part and acknowledges it, or has its sender send it again. It returns what the part means for the whole.
    fn part_received(
        &mut self,
        core: &mut Core,
        whole: RequestId,
        part: Part,
        result: Result<(), Status>,
    ) -> Result<(), Status> {
        let Part { lane, range, .. } = part;
        if result.is_ok() && !self.has(&range) {
            self.arrived.get_or_insert_default().push(range.clone());
        } else if result.is_err() && lane.is_rail() {
            break_rail(core, whole, lane);
        }
        let result = match result {
            // The sender may change the bytes once it hears, so no other part may be reading them.
            _ if self.has(&range) && self.part_at(range.start).is_none() => Ok(()),
            Err(status) if !lane.is_rail() && !self.has(&range) => Err(status),
            _ => return Ok(()),
        };
        let request = &mut core.requests[whole];
        if result.is_err() || (self.arrived_len() == request.data.len() && self.parts.is_empty()) {
            request.awaits = Awaits::Nothing;
        }
        core.queue_message(whole, Queue::Control, PartFin { to: self.peer, offset: range.start, result });
        result
    }
}

impl State for Stripes {
    fn child_ended(
        &mut self,
        core: &mut Core,
        id: RequestId,
        (child, request): (RequestId, &Request),
    ) -> Result<(), Status> {
        let part =
            self.parts.remove(self.parts.iter().position(|part| part.id == child).expect("one of its parts"));
        match self.arrived {
            Some(_) => self.part_received(core, id, part, request.result),
            None => self.part_sent(core, id, part, request.result),
        }
    }

    /// A receive succeeds if it has counted every byte, whatever became of its acknowledgements.
    fn finish(&mut self, core: &mut Core, id: RequestId) {
        let Request { data, result, .. } = &mut core.requests[id];
        if self.arrived.is_some() {
            *result = if self.arrived_len() == data.len() { Ok(()) } else { result.and(Err(Status::Io)) };
        }
    }

    fn peer_has_to(&self) -> &'static str {
        "progress and send the data"
    }
}

impl Message for PartRts {
    fn receive(self, rx: &mut Receiver<'_>, key: Payload<'_>) -> Result<(), Violation> {
        let pull = Pull::new(self.from, RemoteBuffer::parse(rx.lane, self.address, key.bytes)?);
        let (whole, lane, range) =
            (self.to, rx.lane.for_replies(), self.offset..self.offset.saturating_add(self.len));
        let mut request = rx.core.requests.get_mut(whole).filter(|request| request.endpoint == rx.from);
        if let Some(request) = &mut request
            && matches!(request.awaits, Awaits::Data | Awaits::DataOrFin)
            && request.data.offset() == 0
            && request.state::<Pull>().is_some_and(|pull| pull.takes_parts(request))
        {
            request.awaits = Awaits::Fin;
            request.set_state(Stripes {
                peer: self.whole,
                parts: SmallVec::new(),
                arrived: Some(Vec::new()),
            });
        }
        let stripes = request.as_ref().and_then(|it| it.state::<Stripes>()).filter(|it| it.arrived.is_some());
        let former = stripes.and_then(|stripes| stripes.part_at(range.start)).map(|part| part.lane);
        let is_awaited = request.as_ref().is_some_and(|request| request.awaits == Awaits::Fin);
        let Some(stripes) = stripes.filter(|stripes| is_awaited && !stripes.has(&range)) else {
            // The same part has come by another way, or the receive has failed.
            if former.is_none() {
                rx.core.reply_on(
                    rx.from,
                    lane,
                    PartFin { to: self.whole, offset: self.offset, result: Ok(()) },
                );
            }
            return Ok(());
        };
        if !stripes.fits(&range) {
            return Err(Violation("a part that overlaps another"));
        }
        // A part comes twice only once its sender has lost the rail, which this side may be slow to notice.
        match former {
            Some(_) if lane.is_rail() => {
                break_rail(rx.core, whole, lane);
                return Ok(());
            }
            Some(former) if former.is_rail() => break_rail(rx.core, whole, former),
            Some(_) => return Err(Violation("the same part twice")),
            None => {}
        }
        let added = rx.core.with_state(whole, |state, core| {
            (state as &mut dyn std::any::Any).downcast_mut::<Stripes>()?.add_part(
                core,
                whole,
                (lane, range),
                Queue::Control,
                pull,
            )
        });
        added.flatten().map(drop).ok_or(Violation("a part outside its message"))
    }
}

impl Message for PartFin {
    /// It can come twice.
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let whole = rx.core.requests.get(self.to).filter(|request| request.endpoint == rx.from);
        let stripes = whole.and_then(Request::state::<Stripes>).filter(|stripes| stripes.arrived.is_none());
        if let Some(&Part { id, lane, .. }) = stripes.and_then(|stripes| stripes.part_at(self.offset))
            && rx.core.requests[id].awaits != Awaits::Nothing
            && (!rx.lane.is_rail() || rx.lane == lane)
        {
            // On a rail, it says only that the receive is no more. What became of that is for the message lane to tell.
            rx.core.answered(id, if rx.lane.is_rail() { Err(Status::Canceled) } else { self.result });
        }
        Ok(())
    }
}
