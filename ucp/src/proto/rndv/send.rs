//! The sender of a rendezvous. Its request goes from [`Rts`] to [`Push`] if an RTR comes, and then writes or sends.

use hashbrown::HashMap;
use ucs::mem::Access;
use uct::Features;

use super::stripe::{self, PartRts};
use super::takeover::SendFragments;
use super::{AmRts, DeferredRts, Rtr, TagRts, ipc};
use crate::core::{
    Awaits, Core, Cost, Endpoint, Flags, LaneId, Owner, Protocol, Queue, Request, RequestId, Sender, State,
    Step, Traffic, Violation,
};
use crate::dt::Direction;
use crate::proto::flow::{credit, stall};
use crate::proto::fragments::{Fin, SendData};
use crate::proto::transfer::{self, RemoteBuffer};
use crate::proto::{Message, Payload, Receiver, select, tag};

/// What the receiver is told of the message, besides the request's tag and length.
pub(super) enum Envelope {
    Tag,
    Deferred,
    Active {
        id: u16,
        wants_reply: bool,
        header: Box<[u8]>,
    },
    /// A part of the send `whole`, for the receive `to`. The request's tag is its offset.
    Part {
        to: RequestId,
        whole: RequestId,
    },
}

/// A send whose bytes have not been asked for. If it ends in this state, the receiver has read them.
pub(super) struct Rts {
    envelope: Envelope,
    may_withdraw: bool,
    /// Whether the receiver has been given a CUDA handle.
    pub is_exported: bool,
}

impl Rts {
    pub fn new(envelope: Envelope) -> Self {
        Self {
            may_withdraw: matches!(envelope, Envelope::Tag | Envelope::Deferred),
            envelope,
            is_exported: false,
        }
    }

    fn send(&mut self, tx: &mut Sender<'_>, from: RequestId) -> Step {
        let (info, &mut Request { tag, len, .. }) = (tx.info, tx.request(from));
        let is_read = !matches!(self.envelope, Envelope::Deferred)
            && select::rendezvous_protocol(info, len) == Protocol::RendezvousGet
            && !stripe::applies(tx.core, from);
        let export = (!matches!(self.envelope, Envelope::Deferred)).then(|| ipc::export(tx, from)).flatten();
        let is_exported = export.is_some();
        let (address, key) = export.unwrap_or_else(|| match is_read {
            true => transfer::expose(info, tx.request(from), Access::LOCAL_READ | Access::REMOTE_READ),
            false => (0, Vec::new()),
        });
        self.is_exported = is_exported;
        match self.envelope {
            Envelope::Tag => tx.say(from, TagRts { tag, len, from, address, is_exported }, &[&key]),
            Envelope::Deferred => tx.say(from, DeferredRts { tag, len, from }, &[]),
            Envelope::Active { id, wants_reply, ref header } => {
                let header_len = header.len() as u32;
                tx.say(
                    from,
                    AmRts { id, wants_reply, header_len, len, from, address, is_exported },
                    &[header, &key],
                )
            }
            Envelope::Part { to, whole } => {
                tx.say(from, PartRts { to, whole, offset: tag as usize, len, from, address }, &[&key])
            }
        }
    }
}

impl State for Rts {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        match self.envelope {
            Envelope::Part { .. } => self.send(tx, id),
            _ => credit::with_envelopes(tx, Cost::RTS, |tx| self.send(tx, id)),
        }
    }

    fn finish(&mut self, core: &mut Core, id: RequestId) {
        answered(core, id, matches!(self.envelope, Envelope::Deferred));
        count(core, id, if self.is_exported { Protocol::CudaIpc } else { Protocol::RendezvousGet });
    }

    fn cancel(&mut self, core: &mut Core, id: RequestId) -> bool {
        let is_unsent = core.requests[id].is_unsent;
        if !is_unsent {
            tag::withdraw(core, id, &mut self.may_withdraw);
        }
        is_unsent
    }

    fn peer_has_to(&self) -> &'static str {
        if let Envelope::Part { .. } = self.envelope {
            "progress and acknowledge a part"
        } else {
            "post its receive"
        }
    }
}

/// Notes that a send no longer waits for its receive. The peer then knows the endpoint, and so can take rails for it.
fn answered(core: &mut Core, id: RequestId, was_deferred: bool) {
    if was_deferred {
        stall::undefer(core, id);
    }
    let request = &core.requests[id];
    if stripe::could_apply(request)
        && request.result.is_ok()
        && !core.endpoints[request.endpoint].is(Flags::NEARBY)
    {
        core.endpoints.raise(request.endpoint, Flags::WANTS_RAILS);
    }
}

/// Counts a send that has not failed. A part counts only for its rail, since its whole counts for the endpoint.
pub(super) fn count(core: &mut Core, id: RequestId, protocol: Protocol) {
    let Request { owner, endpoint, lane, len, result: Ok(()), .. } = core.requests[id] else { return };
    let endpoint = &mut core.endpoints[endpoint];
    match owner {
        Owner::Parent(_) => count_part(endpoint, lane, len),
        _ => endpoint.counters.count(protocol, len),
    }
}

/// Counts a part of a message or of a batch for its lane.
pub(in crate::proto) fn count_part(endpoint: &mut Endpoint, lane: LaneId, len: usize) {
    let RailTraffic(rails) = endpoint.states.entry();
    rails.retain(|&rail, _| endpoint.lanes.get(rail).is_some());
    rails.entry(lane).or_default().add(len);
}

impl Message for Rtr {
    fn receive(self, rx: &mut Receiver<'_>, key: Payload<'_>) -> Result<(), Violation> {
        let (id, remote) = (self.to, RemoteBuffer::parse(rx.lane, self.address, key.bytes)?);
        let rts = rx.awaiting(id, &[Awaits::Fin]).filter(|it| !it.is_unsent).and_then(|it| it.state::<Rts>());
        let was_deferred =
            matches!(rts.ok_or(Violation("an RTR that answers no RTS"))?.envelope, Envelope::Deferred);
        if self.len > rx.core.requests[id].data.len() {
            return Err(Violation("a request for more than there is"));
        }
        answered(rx.core, id, was_deferred);
        let request = &mut rx.core.requests[id];
        request.data.limit(self.len);
        request.len = self.len;
        if self.may_read {
            request.set_state(SendFragments::new(self.from));
            count(rx.core, id, Protocol::RendezvousCopy);
        } else {
            request.set_state(Push {
                to: self.from,
                takes_parts: self.takes_parts,
                is_staged: self.is_staged,
                remote,
            });
        }
        rx.core.queue_step(id, rx.lane.for_replies(), Queue::Bulk);
        if !self.may_read {
            rx.core.answered(id, Ok(()));
        }
        Ok(())
    }
}

/// A send that is about to choose how to give the receive `to` its bytes.
struct Push {
    to: RequestId,
    takes_parts: bool,
    is_staged: bool,
    remote: Option<RemoteBuffer>,
}

impl State for Push {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        if self.takes_parts && stripe::applies(tx.core, id) {
            stripe::scatter(tx, id, self.to);
            return Step::Over(Ok(()));
        }
        // A write that a broken lane has swallowed leaves no trace, so one that heals carries none.
        let heals = tx.lane().replay.is_some();
        match self
            .remote
            .take()
            .filter(|remote| !heals && remote.prepare(tx, id, Direction::Put, Features::RMA))
        {
            Some(remote) => {
                let lane = remote.lane;
                tx.request(id).set_state(Write { to: self.to, remote });
                tx.go_on_in_bulk(id, lane)
            }
            None => {
                copy(tx.core, id, SendData { to: self.to, is_staged: self.is_staged });
                Step::More
            }
        }
    }
}

/// Has a send's next steps copy its bytes to their receive.
fn copy(core: &mut Core, id: RequestId, state: SendData) {
    count(core, id, Protocol::RendezvousCopy);
    await_if_part(&mut core.requests[id]);
    core.requests[id].set_state(state);
}

/// Has a part that is going out last until its receiver has acknowledged it.
fn await_if_part(request: &mut Request) {
    if matches!(request.owner, Owner::Parent(_)) && request.result.is_ok() {
        request.awaits = Awaits::Fin;
    }
}

/// A send that writes its bytes into the receive `to`.
struct Write {
    to: RequestId,
    remote: RemoteBuffer,
}

impl State for Write {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        self.remote.put_and_flush(tx, id)
    }

    fn finish(&mut self, core: &mut Core, id: RequestId) {
        /// A send that lasts until the receiver has been told.
        struct Written;

        impl State for Written {}

        let request = &mut core.requests[id];
        let (lane, falls_back) = (request.lane, transfer::has_to_fall_back(request));
        if falls_back {
            core.queue_step(id, lane, Queue::Bulk);
            return copy(core, id, SendData { to: self.to, is_staged: false });
        }
        // The receive is not complete without this word, so the send is not either.
        let fin = Fin { to: self.to, result: request.result };
        request.is_one_sided = false;
        request.set_state(Written);
        core.queue_message(id, Queue::Control, fin);
        count(core, id, Protocol::RendezvousPut);
        await_if_part(&mut core.requests[id]);
    }
}

/// What an endpoint's rails have sent.
#[derive(Default)]
struct RailTraffic(HashMap<LaneId, Traffic>);

pub(crate) fn sent_on(endpoint: &Endpoint, rail: LaneId) -> Traffic {
    endpoint.states.get().and_then(|RailTraffic(rails)| rails.get(&rail).copied()).unwrap_or_default()
}
