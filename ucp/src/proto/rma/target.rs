//! Doing the puts and gets that peers ask for in messages.
//!
//! Each is checked against the region or the lease as it is now. A refusal goes to the request that waits, if one does,
//! and otherwise to the peer's next flush.

use std::cell::Cell;
use std::iter;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ucs::Status;
use ucs::mem::{Access, Gate};
use uct::Features;

use super::emulated::{Get, Put};
use super::{attach, lease};
use crate::core::{
    Core, EndpointId, Entry, Flags, LaneId, Owner, Queue, Request, RequestId, Sender, State, Step, Violation,
};
use crate::dt::{Buffer, Direction, Window};
use crate::mem::{Grant, Memory, own_rights};
use crate::proto::fragments::{self, Fin};
use crate::proto::transfer::{self, RemoteBuffer};
use crate::proto::{Message, Payload, Receiver};
use crate::wire::Encoded;

/// What a peer's key names.
#[derive(Clone, Copy)]
pub(in crate::proto) enum Target<'a> {
    Region(&'a Arc<Memory>),
    Lease(&'a Grant),
}

impl<'a> Target<'a> {
    pub fn memory(self) -> &'a Arc<Memory> {
        let (Self::Region(memory) | Self::Lease(Grant { memory, .. })) = self;
        memory
    }

    pub fn gate(self) -> &'a Arc<Gate> {
        match self {
            Self::Region(memory) => &memory.gate,
            Self::Lease(grant) => &grant.gate,
        }
    }

    /// Where the peer's `range`, an offset and a length, lies in the memory, if it has `right` over that.
    #[inline]
    pub fn locate(
        self,
        range: (u64, usize),
        right: Access,
    ) -> Result<impl Iterator<Item = (usize, usize)>, Status> {
        let (whole, pages) = match self {
            Self::Region(memory) => {
                memory.range(range.0, range.1 as u64, right)?;
                (Some((range.0 as usize, range.1)), None)
            }
            Self::Lease(grant) => (None, Some(grant.locate(range, right)?)),
        };
        Ok(whole.into_iter().chain(pages.into_iter().flatten()))
    }

    /// The bytes of such `ranges`, behind its gate.
    pub fn buffer(self, ranges: impl Iterator<Item = (u64, usize)>, right: Access) -> Result<Buffer, Status> {
        let (memory, gate) = (self.memory(), Some(self.gate()));
        let Self::Lease(grant) = self else {
            return Buffer::ranges(
                memory,
                gate,
                right,
                ranges.map(|(offset, len)| Ok((offset as usize, len))),
            );
        };
        let pages = ranges.flat_map(|range| {
            let (pages, refusal) =
                grant.locate(range, right).map_or_else(|it| (None, Some(it)), |it| (Some(it), None));
            pages.into_iter().flatten().map(Ok).chain(refusal.map(Err))
        });
        Buffer::ranges(memory, gate, own_rights(right), pages)
    }
}

/// Runs `access` on what a peer names, which cannot be unmapped or revoked meanwhile.
#[inline]
pub(in crate::proto) fn with_target<T>(
    rx: &Receiver<'_>,
    id: u64,
    access: impl FnOnce(Target<'_>) -> Result<T, Status>,
) -> Result<T, Status> {
    let endpoint = &rx.core.endpoints[rx.from];
    if endpoint.is(Flags::REVOKED) {
        return Err(Status::ConnectionReset);
    }
    let region = rx.core.context().0.regions.get(&id);
    let target =
        region.as_deref().map(Target::Region).or_else(|| lease::find(endpoint, id).map(Target::Lease));
    access(target.ok_or(Status::InvalidAddress)?)
}

/// Refuses the access of the peer's request `to`, which may be none.
pub(in crate::proto) fn refuse(core: &mut Core, peer: EndpointId, to: RequestId, status: Status) {
    let Some(endpoint) = core.endpoints.get_mut(peer) else { return };
    endpoint.note_refusal();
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
        attach::correct_presence(rx);
        let Payload { bytes, rest } = payload;
        // Release: pairs with the Acquire in `Region::load`, so that a commit word never shows before earlier puts.
        fence(Ordering::Release);
        let mut reuse = std::mem::take(&mut rx.core.reuse);
        let room = with_target(rx, self.region, |target| {
            let memory = match target {
                Target::Region(memory) if memory.device.is_none() => memory,
                _ => {
                    let room =
                        target.buffer(iter::once((self.offset, payload.len())), Access::REMOTE_WRITE)?;
                    return Ok(Some((room, payload)));
                }
            };
            let window = Window::local(memory, self.offset, payload.len(), Access::REMOTE_WRITE)?;
            window.write_noting(bytes, &mut reuse);
            let room = || Buffer::gated(memory, self.offset + bytes.len() as u64, rest, Access::REMOTE_WRITE);
            (rest > 0).then(|| Ok((room()?, Payload { bytes: &[], rest }))).transpose()
        });
        rx.core.reuse = reuse;
        match room {
            Ok(None) => rx.endpoint().counters.count_received(payload.len()),
            Ok(Some((room, left))) if left.rest > 0 && !room.takes_placement(left.len()) => {
                rx.spill(&Encoded::from(self), payload);
            }
            Ok(Some((room, left))) => {
                let id = rx.core.add(rx.from, Request::new(Owner::Nobody, room));
                rx.core.requests[id].set_state(Landing(payload.len()));
                rx.land(id, left);
                rx.core.release(id, Ok(()));
            }
            Err(status) => refuse(rx.core, rx.from, RequestId::NONE, status),
        }
        Ok(())
    }
}

/// A put of so many bytes, whose rest a transport is reading straight into its region, or that a GPU has yet to copy there.
pub(super) struct Landing(usize);

impl State for Landing {
    fn finish(&mut self, core: &mut Core, id: RequestId) {
        let endpoint = &mut core.endpoints[core.requests[id].endpoint];
        match core.requests[id].result {
            Ok(()) => endpoint.counters.count_received(self.0),
            Err(status) => _ = endpoint.accesses.refused.get_or_insert(status),
        }
    }
}

impl Message for Get {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        attach::correct_presence(rx);
        let data = (rx.core.make_room(rx.from)).and_then(|()| {
            with_target(rx, self.region, |target| match target {
                Target::Region(memory) => {
                    Ok((Buffer::gated(memory, self.offset, self.len, Access::REMOTE_READ)?, self.address))
                }
                // The peer would help the kernel to copy, and could be stopped in the middle.
                Target::Lease(_) => {
                    Ok((target.buffer(iter::once((self.offset, self.len)), Access::REMOTE_READ)?, 0))
                }
            })
        });
        let Ok((data, address)) = data.inspect_err(|&status| refuse(rx.core, rx.from, self.from, status))
        else {
            return Ok(());
        };
        let id = rx.core.add(rx.from, Request::new(Owner::Nobody, data));
        let remote = RemoteBuffer::new(rx.lane, address, None);
        rx.core.requests[id].set_state(Serving::new(self.from, self.is_staged, remote));
        rx.endpoint().accesses.serve(id, false);
        rx.core.queue_step(id, LaneId::MESSAGES, Queue::Bulk);
        if address != 0 {
            // Gets end in order, so that a flush has only the latest to wait for.
            rx.core.queue(rx.from, Queue::Bulk, Entry::Await(id));
        }
        rx.core.release(id, Ok(()));
        Ok(())
    }
}

/// The answer to the get `to`.
pub(in crate::proto) struct Serving {
    to: RequestId,
    is_staged: bool,
    /// Where the kernel may copy the bytes to.
    remote: Option<RemoteBuffer>,
    /// Whether the last message has told the peer whether the bytes are good.
    is_answered: bool,
}

impl Serving {
    pub fn new(to: RequestId, is_staged: bool, remote: Option<RemoteBuffer>) -> Self {
        Self { to, is_staged, remote, is_answered: false }
    }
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
            return core.queue_step(id, LaneId::MESSAGES, Queue::Control);
        }
        let Request { endpoint: peer, lane, len, mut result, ref data, .. } = *request;
        if !self.is_answered {
            if data.gate().is_none_or(|gate| gate.enter().is_none()) {
                result = Err(Status::InvalidAddress);
            }
            core.reply_on(peer, lane, Fin { to: self.to, result });
        }
        if result.is_ok() {
            core.endpoints[peer].counters.count_served(len);
        }
    }
}
