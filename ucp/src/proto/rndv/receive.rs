//! The receiver of a rendezvous, which reads the bytes or asks for them.

use std::time::Instant;

use ucs::Status;
use ucs::mem::Access;
use uct::Features;

use super::ipc::IpcPull;
use super::meter::{Meter, Way};
use super::{AmRts, DeferredRts, Rtr, TagRts, takeover};
use crate::core::{
    Awaits, Core, Notice, Owner, Protocol, Queue, Request, RequestId, Sender, State, Step, Violation, boxed,
};
use crate::dt::Direction;
use crate::matching::{Arrival, Body};
use crate::proto::eager::AmFirst;
use crate::proto::fragments::Fin;
use crate::proto::transfer::{self, RemoteBuffer};
use crate::proto::{Message, Payload, Receiver, select, tag};

impl Message for TagRts {
    fn receive(self, rx: &mut Receiver<'_>, key: Payload<'_>) -> Result<(), Violation> {
        fn body(state: impl State) -> Body {
            Body::Remote(Box::new(state))
        }

        let envelope = (self.tag, self.len, self.from);
        if self.is_exported {
            tag::arrive_remote(rx, envelope, IpcPull::parse(self.from, self.address, key.bytes)?, body);
        } else {
            let pull = Pull::new(self.from, RemoteBuffer::parse(rx.lane, self.address, key.bytes)?);
            tag::arrive_remote(rx, envelope, pull, body);
        }
        Ok(())
    }
}

impl Message for DeferredRts {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let body = |_| Body::Deferred(|sender| boxed(Pull::new(sender, None)));
        tag::arrive_remote(rx, (self.tag, self.len, self.from), Pull::new(self.from, None), body);
        Ok(())
    }
}

impl Message for AmRts {
    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation> {
        let Self { id, wants_reply, header_len, len, from: sender, address, is_exported } = self;
        if tag::is_dropped(rx, sender) {
            return Ok(());
        }
        let Receiver { core, matcher, from, lane, .. } = rx;
        let envelope = AmFirst { id, wants_reply, header_len, len };
        let (mut message, key) =
            envelope.open(&mut matcher.spares, (*from, &mut core.endpoints[*from]), payload.bytes)?;
        let state: Box<dyn State> = match is_exported {
            true => Box::new(IpcPull::parse(sender, address, key)?),
            false => Box::new(Pull::new(sender, RemoteBuffer::parse(*lane, address, key)?)),
        };
        matcher.headroom.spend(&mut matcher.unexpected, header_len as usize);
        let arrival = Arrival { tag: 0, from: *from, len, sender, body: Body::Remote(state) };
        message.set_rendezvous(matcher.unexpected.set_aside(arrival, 0));
        core.notify(Notice::ActiveMessage(message));
        Ok(())
    }
}

/// A receive that has matched the RTS of the request `sender`.
pub(super) struct Pull {
    sender: RequestId,
    /// Where the bytes can be read, unless they are to be asked for.
    remote: Option<RemoteBuffer>,
    /// The way that the endpoint's meter has chosen, and is timing.
    timed: Option<Way>,
    /// Whether it has asked for fragments that it could also [read](super::takeover).
    may_read: bool,
}

impl Pull {
    pub fn new(sender: RequestId, remote: Option<RemoteBuffer>) -> Self {
        Self { sender, remote, timed: None, may_read: false }
    }

    /// Whether it has sent an RTR that lets the bytes come in parts.
    pub fn takes_parts(&self, request: &Request) -> bool {
        matches!(request.owner, Owner::User { .. }) && request.data.rest().is_some() && self.timed.is_none()
    }
}

impl State for Pull {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        let (info, request) = (tx.info, tx.request(id));
        if let Some(remote) = self.remote.as_ref().filter(|_| request.is_one_sided) {
            return remote.transfer(tx, id, Direction::Get);
        }
        let len = request.len;
        if self.remote.is_some()
            && self.timed.is_none()
            && len >= info.thresholds.measured_from
            && request.data.rest().is_some_and(|room| room.len() == len)
        {
            self.timed = Some(tx.endpoint().states.entry::<Meter>().begin(len, Instant::now()));
        }
        // A part is answered by its whole, and so gets no FIN of its own.
        self.may_read =
            self.timed == Some(Way::Fragments) && !matches!(tx.request(id).owner, Owner::Parent(_));
        self.remote.take_if(|remote| {
            !self.may_read
                && (self.timed == Some(Way::Fragments)
                    || !remote.prepare(tx, id, Direction::Get, Features::RMA))
        });
        if let Some(remote) = self.remote.as_ref().filter(|_| !self.may_read) {
            return tx.go_on_in_bulk(id, remote.lane);
        }
        let request = tx.request(id);
        let (address, key) = match select::rendezvous_protocol(info, len) {
            Protocol::RendezvousPut => {
                transfer::expose(info, request, Access::LOCAL_WRITE | Access::REMOTE_WRITE)
            }
            _ => (0, Vec::new()),
        };
        request.awaits = if address == 0 { Awaits::Data } else { Awaits::DataOrFin };
        let rtr = Rtr {
            to: self.sender,
            from: id,
            len: request.data.len(),
            takes_parts: self.takes_parts(request),
            may_read: self.may_read,
            is_staged: request.data.is_staged(),
            address,
        };
        let step = tx.say(id, rtr, &[&key]);
        if let Some(remote) = self.remote.take_if(|_| matches!(step, Step::Over(Ok(())))) {
            takeover::watch(tx, id, remote);
        }
        step
    }

    fn child_ended(
        &mut self,
        core: &mut Core,
        id: RequestId,
        (_, read): (RequestId, &Request),
    ) -> Result<(), Status> {
        takeover::read_ended(core, id, read.result)
    }

    fn finish(&mut self, core: &mut Core, id: RequestId) {
        let request = &mut core.requests[id];
        let Request { owner, endpoint, lane, len, is_one_sided: has_read, result, .. } = *request;
        if transfer::has_to_fall_back(request) {
            self.remote = None;
            core.queue_step(id, lane, Queue::Control);
            if core.requests[id].result.is_ok() {
                return;
            }
        }
        let Some(endpoint) = core.endpoints.get_mut(endpoint) else { return };
        if let Some(way) = self.timed {
            endpoint.states.entry::<Meter>().end(len, way, Instant::now());
        }
        if has_read && result.is_ok() {
            endpoint.counters.received_bytes += core.requests[id].data.len() as u64;
        }
        // A part is acknowledged by its whole.
        if (has_read || self.may_read) && !matches!(owner, Owner::Parent(_)) {
            core.acknowledge(id, Fin { to: self.sender, result });
        }
    }
}
