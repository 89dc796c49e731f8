//! Doing the puts and gets that peers ask for in messages.
//!
//! Each is checked against the region as it is now. A refusal goes to the request that waits, if one does,
//! and otherwise to the peer's next flush.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ucs::Status;
use ucs::mem::Access;
use uct::Features;

use super::attach;
use super::emulated::{Get, Put};
use crate::core::{
    Core, EndpointId, Entry, Flags, LaneId, Owner, Queue, Request, RequestId, Sender, State, Step, Violation,
};
use crate::dt::{Buffer, Direction, Window};
use crate::mem::Memory;
use crate::proto::fragments::{self, Fin};
use crate::proto::transfer::{self, RemoteBuffer};
use crate::proto::{Message, Payload, Receiver};

/// Runs `access` on the region that a peer names, which cannot be unmapped meanwhile.
#[inline]
pub(in crate::proto) fn with_region<T>(
    rx: &Receiver<'_>,
    region: u64,
    access: impl FnOnce(&Arc<Memory>) -> Result<T, Status>,
) -> Result<T, Status> {
    if rx.core.endpoints[rx.from].is(Flags::REVOKED) {
        return Err(Status::ConnectionReset);
    }
    access(&*rx.core.context().0.regions.get(&region).ok_or(Status::InvalidAddress)?)
}

/// Refuses the access of the peer's request `to`, which may be none.
pub(in crate::proto) fn refuse(core: &mut Core, peer: EndpointId, to: RequestId, status: Status) {
    let Some(endpoint) = core.endpoints.get_mut(peer) else { return };
    endpoint.flags.set(Flags::DROPS_MESSAGES, endpoint.is(Flags::REVOKED));
    if to == RequestId::NONE {
        endpoint.accesses.refused.get_or_insert(status);
    } else {
        core.reply(peer, Fin { to, result: Err(status) });
    }
}

impl Message for Put {
    const PLACES: bool = true;

    #[inline]
    fn receive(self, rx: &mut Receiver<'_>, payload: Payload<'_>) -> Result<(), Violation> {
        rx.endpoint().counters.count_received(payload.len());
        attach::correct_presence(rx);
        let Payload { bytes, rest } = payload;
        let room = with_region(rx, self.region, |memory| {
            if memory.device.is_some() {
                let room = Buffer::gated(memory, self.offset, payload.len(), Access::REMOTE_WRITE)?;
                return Ok(Some((room, payload)));
            }
            let window = Window::local(memory, self.offset, payload.len(), Access::REMOTE_WRITE)?;
            // Release: pairs with the Acquire in `Region::load`, so that a commit word never shows before earlier puts.
            fence(Ordering::Release);
            window.write(bytes);
            let room = || Buffer::gated(memory, self.offset + bytes.len() as u64, rest, Access::REMOTE_WRITE);
            (rest > 0).then(|| Ok((room()?, Payload { bytes: &[], rest }))).transpose()
        });
        match room {
            Ok(None) => {}
            Ok(Some((room, left))) => {
                let id = rx.core.add(rx.from, Request::new(Owner::Nobody, room));
                rx.core.requests[id].set_state(Landing);
                rx.land(id, left);
                rx.core.release(id, Ok(()));
            }
            Err(status) => refuse(rx.core, rx.from, RequestId::NONE, status),
        }
        Ok(())
    }
}

/// A put whose rest a transport is reading straight into its region, or that a GPU has yet to copy there.
pub(super) struct Landing;

impl State for Landing {
    fn finish(&mut self, core: &mut Core, id: RequestId) {
        if let Request { endpoint, result: Err(status), .. } = core.requests[id] {
            core.endpoints[endpoint].accesses.refused.get_or_insert(status);
        }
    }
}

impl Message for Get {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        attach::correct_presence(rx);
        let data = (rx.core.make_room(rx.from)).and_then(|()| {
            with_region(rx, self.region, |memory| {
                Buffer::gated(memory, self.offset, self.len, Access::REMOTE_READ)
            })
        });
        let Ok(data) = data.inspect_err(|&status| refuse(rx.core, rx.from, self.from, status)) else {
            return Ok(());
        };
        let id = rx.core.add(rx.from, Request::new(Owner::Nobody, data));
        let remote = RemoteBuffer::new(rx.lane, self.address, None);
        rx.core.requests[id].set_state(Serving {
            to: self.from,
            is_staged: self.is_staged,
            remote,
            is_answered: false,
        });
        rx.endpoint().accesses.serve(id, false);
        rx.core.queue_step(id, LaneId::MESSAGES, Queue::Bulk);
        if self.address != 0 {
            // Gets end in order, so that a flush has only the latest to wait for.
            rx.core.queue(rx.from, Queue::Bulk, Entry::Await(id));
        }
        rx.core.release(id, Ok(()));
        Ok(())
    }
}

/// The answer to the get `to`.
struct Serving {
    to: RequestId,
    is_staged: bool,
    /// Where the kernel may copy the bytes to.
    remote: Option<RemoteBuffer>,
    /// Whether the last message has told the peer whether the bytes are good.
    is_answered: bool,
}

impl State for Serving {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        if let Some(remote) = self.remote.as_ref().filter(|_| tx.request(id).is_one_sided) {
            return remote.transfer(tx, id, Direction::Put);
        }
        self.remote.take_if(|remote| !remote.prepare(tx, id, Direction::Put, Features::KERNEL_RMA));
        if let Some(remote) = &self.remote {
            return tx.go_on_in_bulk(id, remote.lane);
        }
        let is_answered = Cell::from_mut(&mut self.is_answered);
        fragments::send_data(tx, id, (self.to, self.is_staged), |is_last| is_answered.set(is_last))
    }

    fn finish(&mut self, core: &mut Core, id: RequestId) {
        let request = &mut core.requests[id];
        if transfer::has_to_fall_back(request) {
            self.remote = None;
            // Ahead of the answer to any flush, which waits for this request.
            core.queue_step(id, LaneId::MESSAGES, Queue::Control);
        } else if !self.is_answered {
            let is_mapped = request.data.gate().is_some_and(|gate| gate.enter().is_some());
            let (peer, result) =
                (request.endpoint, if is_mapped { request.result } else { Err(Status::InvalidAddress) });
            core.reply(peer, Fin { to: self.to, result });
        }
    }
}
