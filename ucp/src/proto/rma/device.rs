//! Puts and gets that a device does, and checks against the key.
//!
//! What a device had done when its lane broke cannot be known. So on an endpoint that heals, an access lasts until the
//! device has confirmed it, and messages repeat it if the lane breaks first. A put of a single word goes as a message from
//! the start, so that a flag which its owner has seen and cleared is never set twice. So does one to a region with
//! relaxed ordering.

use ucs::Status;
use uct::Features;

use super::emulated::{self, Get};
use crate::core::{
    Action, Awaits, Core, Flags, LaneId, Operation, Paths, Protocol, Queue, RequestId, Sender, State, Step,
};
use crate::dt::Direction;
use crate::proto::Proto;
use crate::proto::flush::{self, FlushRequest};
use crate::proto::transfer::{self, RemoteBuffer};

pub(crate) struct DeviceAccess;

impl Proto for DeviceAccess {
    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        let (Operation::Access(access), true) = (operation, tx.info.has(Features::CHECKED_RMA)) else {
            return Ok(false);
        };
        let heals = tx.endpoint().is(Flags::HEALS);
        let (direction, path) = match access.action {
            Action::Put
                if heals && (access.len() <= size_of::<u64>() || access.key.0.packed.flush.is_some()) =>
            {
                return Ok(false);
            }
            Action::Put => (Direction::Put, flush::write_path(tx, access)),
            Action::Get => (Direction::Get, Paths::DEVICE_GET),
            Action::Atomic(_) => return Ok(false),
        };
        // Only healing moves an endpoint that is ready to another domain.
        let lane = if heals { tx.lane().id } else { LaneId::MESSAGES };
        let remote = (access.key.0.device_key(tx.lane().peer_domain))
            .and_then(|key| RemoteBuffer::new(lane, access.address(), Some(key.clone())))
            .filter(|remote| remote.prepare(tx, id, direction, Features::CHECKED_RMA));
        let Some(remote) = remote else { return Ok(false) };
        let is_fetch = flush::admit(tx, access.footprint(if heals { Paths::REPEATABLE } else { path }));
        tx.endpoint().counters.count(Protocol::DeviceAccess, access.len());
        let transfer = Transfer { remote, direction, is_fetch };
        if heals {
            let (region, offset) = (access.key.id(), access.offset);
            tx.submit(id, Repeatable { transfer, region, offset, stage: Stage::Queued });
        } else {
            tx.submit(id, transfer);
        }
        Ok(true)
    }
}

struct Transfer {
    remote: RemoteBuffer,
    direction: Direction,
    is_fetch: bool,
}

impl State for Transfer {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        self.remote.transfer(tx, id, self.direction)
    }

    fn finish(&mut self, core: &mut Core, id: RequestId) {
        if self.is_fetch {
            flush::fetched(core, id);
        }
    }
}

/// A transfer on a lane that may break and heal.
struct Repeatable {
    transfer: Transfer,
    region: u64,
    offset: u64,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Queued,
    OnDevice,
    Repeating,
    /// A put that has been sent again asks whether it has worked.
    Confirming,
}

impl State for Repeatable {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        let Self { region, offset, .. } = *self;
        match (self.stage, self.transfer.direction) {
            (Stage::Queued, _) => {
                tx.endpoint().accesses.awaited += 1;
                self.stage = Stage::OnDevice;
                Step::More
            }
            (Stage::OnDevice, Direction::Put) => self.transfer.remote.put_and_flush(tx, id),
            (Stage::OnDevice, Direction::Get) => self.transfer.step(tx, id),
            (Stage::Repeating, Direction::Put) => match emulated::send_put(tx, id, (region, offset), false) {
                Step::Over(Ok(())) => {
                    self.stage = Stage::Confirming;
                    Step::More
                }
                step => step,
            },
            (Stage::Repeating, Direction::Get) => {
                let request = tx.request(id);
                request.awaits = Awaits::Data;
                let get = Get { from: id, region, offset, len: request.len, is_staged: false, address: 0 };
                tx.say(id, get, &[])
            }
            (Stage::Confirming, _) => {
                tx.request(id).awaits = Awaits::Fin;
                tx.say(id, FlushRequest { from: id }, &[])
            }
        }
    }

    fn finish(&mut self, core: &mut Core, id: RequestId) {
        if transfer::has_to_fall_back(&mut core.requests[id]) {
            self.stage = Stage::Repeating;
            core.queue_step(id, LaneId::MESSAGES, Queue::Bulk);
            if core.requests[id].result.is_ok() {
                return;
            }
        }
        let (endpoint, result) = (core.requests[id].endpoint, core.requests[id].result);
        if self.stage == Stage::Confirming {
            // The answer has the peer's first refusal, which may be of an earlier put.
            core.endpoints.fail_next_flush(endpoint, result);
        }
        core.endpoints[endpoint].accesses.awaited -= u32::from(self.stage != Stage::Queued);
        self.transfer.finish(core, id);
    }

    fn peer_has_to(&self) -> &'static str {
        "progress and answer a flush"
    }
}
