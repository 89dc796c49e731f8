//! Having a lane's transport put or get a list, on either side of a batch. Its request ends once the bytes are in place.

use ucs::Status;
use uct::{Direction, Ep, Features, Remote};

use crate::core::{LaneId, RequestId, Sender, Step};
use crate::dt::{Buffer, Runs};

pub(super) struct Posting {
    /// The lane in whose domain the keys are good.
    lane: LaneId,
    runs: Runs,
    /// What it has yet to read of the peer's, since its writes may land out of order.
    byte: Option<Remote>,
}

impl Posting {
    pub fn new(lane: LaneId, runs: Runs, byte: Option<Remote>) -> Self {
        Self { lane, runs, byte }
    }

    /// It fails with `Unsupported` if the bytes have to go another way.
    pub fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        tx.request(id).is_one_sided = true;
        let step = if tx.request(id).result.is_err() {
            return Step::Over(Ok(()));
        } else if tx.lane().id != self.lane {
            return Step::Over(Err(Status::Unsupported));
        } else if !self.runs.is_empty() {
            tx.post(id, |ep, data, token| self.runs.post(ep, data, token))
        } else if let Some(byte) = self.byte {
            let step = read_byte(tx, id, byte);
            self.byte.take_if(|_| !matches!(step, Step::Stuck));
            step
        } else if self.runs.direction() == Direction::Put && !tx.info.has(Features::KERNEL_RMA) {
            return tx.post(id, |mut ep, _, token| ep.flush(token));
        } else {
            return Step::Over(Ok(()));
        };
        if let Step::Over(Ok(())) = step { Step::More } else { step }
    }
}

/// Reads it by a child request, which has the room for it.
fn read_byte(tx: &mut Sender<'_>, id: RequestId, byte: Remote) -> Step {
    let room = match Buffer::owned(1) {
        Ok(room) => room,
        Err(status) => return Step::Over(Err(status)),
    };
    tx.post_by_child(id, room, |tx, child| {
        tx.request(child).is_one_sided = true;
        tx.post(child, |ep, room, token| room.transfer(ep, (Direction::Get, byte), 1, token))
    })
}
