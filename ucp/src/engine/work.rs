//! What an endpoint has yet to send, and the loop that sends it.
//!
//! Each queue is first in, first out. Control messages go before everything else, and no queue waits for another
//! except behind them, so an answer is never stuck behind the operation that waits for it.

use ucs::slots::Slots;
use ucs::{Error, Status};
use uct::{Post, Slot};

use super::ledger::Ledger;
use super::op::Op;
use super::port::{Lane, Port};
pub(crate) use super::queues::Queue;
use super::{EndpointId, OpId};
use crate::proto::rndv::{self, Exposed};
use crate::proto::transfer::{self, Transfer};
use crate::proto::{eager, pieces};
use crate::rma::direct::Direct;
use crate::wire::Header;
use crate::wireup::closing;
use crate::{rma, stream};

pub(crate) enum Work {
    /// A message with no payload. `op` may be none.
    Say { header: Header, op: OpId },
    /// The old value that the peer's atomic operation `to` fetched.
    Value { to: u64, value: u64, width: u8 },
    /// An eager message. `first` is the header of its first piece, and `prefix` follows that.
    Eager { op: OpId, first: Option<Header>, prefix: Box<[u8]> },
    /// The envelope of a rendezvous message, with `prefix` after it.
    Offer { op: OpId, header: Header, prefix: Box<[u8]> },
    /// The receiver's answer to the offer `to`.
    Pull { op: OpId, to: u64, exposed: Exposed },
    /// The sender's answer to the receive `to`.
    Push { op: OpId, to: u64, parts: bool, exposed: Exposed },
    /// The bytes that the peer's operation `to` asked for.
    Data { op: OpId, to: u64 },
    /// The owner's answer to the get `to`.
    Serve { op: OpId, to: u64, exposed: Exposed },
    /// Puts or gets that the transport does.
    Transfer { op: OpId, transfer: Transfer },
    /// A put that messages carry.
    Put { op: OpId, region: u64, offset: u64 },
    /// A put of many parts.
    Gather { op: OpId, gathering: Box<rma::gather::Gathering> },
    /// An access to mapped memory that had to wait for a fence.
    Direct { op: OpId, access: Box<Direct> },
    /// Waits until the peer is in the middle of no access to mapped memory.
    Revoke { op: OpId },
    /// One try of an atomic operation that a device runs.
    Device { op: OpId },
    /// A flush of the lane, or of the one that the endpoint sends on.
    Drain { op: OpId, lane: Option<Lane> },
    /// Keeps what follows it, and direct accesses, behind all that was queued before a fence.
    Fence,
    /// The answer to the peer's flush `to`.
    Flushed { to: u64 },
    /// A stream send.
    Stream { op: OpId },
    /// Blocks its queue for as long as `op` lives, and does not hold it.
    Await { op: OpId },
    /// Goes on in the lane that the peer made.
    Switch,
}

/// How far a piece of work got.
pub(crate) enum Step {
    /// It is over, and its hold is to be dropped with this result.
    Over(Result<(), Status>),
    /// It has more to send, and can go on at once.
    More,
    /// It cannot go on until the endpoint is woken.
    Stuck,
}

/// What work needs to be done.
pub(crate) struct Sender<'a> {
    pub ledger: &'a mut Ledger,
    pub ports: &'a mut [Port],
    pub endpoint: EndpointId,
    pub lane: Lane,
    /// Set when a transport holds back a message that no operation waits for, until its next round.
    pub held_back: bool,
}

impl Sender<'_> {
    /// Takes a transport's answer to a post for `op`, which may be none. A post that was taken is over as work.
    pub fn posted(&mut self, op: OpId, post: Result<Post, Status>) -> Step {
        match post {
            Ok(Post::Full) | Err(Status::NotConnected) => return Step::Stuck,
            Err(status) => return Step::Over(Err(status)),
            Ok(post) => match self.ledger.ops.get_mut(op.0) {
                Some(op) => (op.unsent, op.holds) = (false, op.holds + u32::from(post == Post::InFlight)),
                None => self.held_back |= post == Post::InFlight,
            },
        }
        self.ledger.endpoints[self.endpoint].wiring.connected();
        self.ledger.endpoints.touch(self.endpoint);
        Step::Over(Ok(()))
    }

    /// As [`posted`](Self::posted), for a message. The peer would miss one that is refused, so that ends the endpoint.
    pub fn sent(&mut self, op: OpId, post: Result<Post, Status>) -> Step {
        let step = self.posted(op, post);
        let Step::Over(Err(status)) = step else { return step };
        let doing = format!("cannot send to {}", self.ledger.endpoints[self.endpoint].peer);
        closing::give_up(self.ledger, self.endpoint, Error::from(status).context(doing));
        Step::Stuck
    }

    /// Sends `header` and then each of `parts`, as one message.
    pub fn say(&mut self, op: OpId, header: Header, parts: &[&[u8]]) -> Step {
        let len = header.len() + parts.iter().map(|part| part.len()).sum::<usize>();
        let slot = self.ledger.endpoints[self.endpoint].reserve(self.lane.open(self.ports), len, op.token());
        let post = slot.map(|slot| {
            let Some(mut slot) = slot else { return Post::Full };
            let mut room = header.write(slot.bytes());
            for part in parts {
                room.split_off_mut(..part.len()).expect("room for each part").copy_from_slice(part);
            }
            slot.commit(len)
        });
        self.sent(op, post)
    }

    /// Does as much of the endpoint's work as can be done now.
    pub fn pump(&mut self) {
        if let Some(healing) = &mut self.ledger.endpoints[self.endpoint].healing {
            self.held_back |= healing.replay.catch_up(self.lane.open(self.ports));
        }
        // Bit n is set once the nth queue is stuck.
        let mut stuck = 0;
        let endpoint = loop {
            let endpoint = &mut self.ledger.endpoints[self.endpoint];
            let Some((queue, work)) = endpoint.queues.pop_next(stuck, &self.ledger.ops) else {
                break endpoint;
            };
            match (self.finish(queue, work), queue) {
                (true, _) => {}
                (false, Queue::Control) => return,
                (false, _) => stuck |= 1 << queue as u8,
            }
        };
        if endpoint.has_clear_way()
            && endpoint.error.is_none()
            && endpoint.wiring.is_connected()
            && endpoint.healing.is_none()
        {
            endpoint.open_short_way(self.lane, self.ports);
        }
    }

    /// Says whether `work` is over. If not, it is back at the front of its queue.
    #[inline]
    fn finish(&mut self, queue: Queue, mut work: Work) -> bool {
        loop {
            let endpoint = &mut self.ledger.endpoints[self.endpoint];
            if queue == Queue::Ordered && stream::has_to_wait(endpoint, &work) {
                return endpoint.queues.set_aside(work);
            }
            match self.step(&mut work) {
                Step::More => {}
                Step::Stuck => {
                    self.ledger.endpoints[self.endpoint].queues.edit(queue).push_front(work);
                    return false;
                }
                Step::Over(result) => {
                    if let Some(op) = work.held_op() {
                        self.ledger.release(op, result);
                    }
                    return true;
                }
            }
        }
    }

    fn step(&mut self, work: &mut Work) -> Step {
        match work {
            Work::Say { header, op } => self.say(*op, *header, &[]),
            Work::Value { to, value, width } => self.say(
                OpId::NONE,
                Header::Data { to: *to, last: 1 },
                &[&value.to_le_bytes()[..usize::from(*width)]],
            ),
            Work::Eager { op, first, prefix } => eager::send(self, *op, first, prefix),
            Work::Offer { op, header, prefix } => rndv::offer(self, *op, *header, prefix),
            Work::Pull { op, to, exposed } => rndv::pull(self, *op, *to, exposed),
            Work::Push { op, to, parts, exposed } => rndv::push(self, *op, *to, *parts, exposed),
            Work::Data { op, to } => pieces::send_data(self, *op, *to),
            Work::Serve { op, to, exposed } => {
                *work = rma::target::plan_answer(self, *op, *to, exposed);
                Step::More
            }
            Work::Transfer { op, transfer } => transfer::post(self, *op, transfer),
            Work::Put { op, region, offset } => rma::initiator::send_put(self, *op, *region, *offset),
            Work::Gather { op, gathering } => gathering.step(self, *op),
            Work::Direct { op, access } => rma::direct::run_queued(self, *op, access),
            Work::Revoke { .. } => rma::revoke::step(self),
            Work::Device { op } => rma::device::post(self, *op),
            Work::Drain { op, lane } => rma::flush::drain(self, *op, *lane),
            Work::Fence => rma::order::pass_fence(self),
            Work::Flushed { to } => rma::target::answer_flush(self, *to),
            Work::Stream { op } => stream::send(self, *op),
            Work::Await { op } if self.ledger.ops.get(op.0).is_some() => Step::Stuck,
            Work::Await { .. } => Step::Over(Ok(())),
            Work::Switch => {
                let endpoint = &mut self.ledger.endpoints[self.endpoint];
                self.lane = crate::wireup::merge::switch(endpoint).unwrap_or(self.lane);
                Step::Over(Ok(()))
            }
        }
    }
}

/// Makes the queued work of an endpoint independent of the domains of a lane that never connected.
///
/// Nothing has been sent, so a rendezvous only has to register again. An access that was meant for that lane's
/// device fails, as it would have had there been no other route.
pub(crate) fn reroute(ledger: &mut Ledger, id: EndpointId) {
    let queue = ledger.endpoints[id].queues.edit(Queue::Ordered);
    let mut stranded = Vec::new();
    queue.retain(|work| {
        let for_device = matches!(work, Work::Device { .. } | Work::Transfer { .. } | Work::Gather { .. });
        stranded.extend(work.held_op().filter(|_| for_device));
        !for_device
    });
    for op in queue.iter().filter_map(Work::held_op) {
        if let Some(pinned) = ledger.ops.get_mut(op.0).and_then(|op| op.pinned.as_mut()) {
            pinned.registration = None;
        }
    }
    stranded.into_iter().for_each(|op| ledger.release(op, Err(Status::Unreachable)));
}

impl Work {
    /// Whether its operation has ended without it.
    pub fn is_cancelled(&self, ops: &Slots<Op>) -> bool {
        self.held_op().is_some_and(|op| ops.get(op.0).is_none())
    }

    /// The operation that it has a hold on.
    pub fn held_op(&self) -> Option<OpId> {
        match *self {
            Self::Say { op, .. }
            | Self::Eager { op, .. }
            | Self::Offer { op, .. }
            | Self::Pull { op, .. }
            | Self::Push { op, .. }
            | Self::Data { op, .. }
            | Self::Serve { op, .. }
            | Self::Transfer { op, .. }
            | Self::Put { op, .. }
            | Self::Gather { op, .. }
            | Self::Direct { op, .. }
            | Self::Revoke { op }
            | Self::Device { op }
            | Self::Drain { op, .. }
            | Self::Stream { op } => Some(op).filter(|&op| op != OpId::NONE),
            Self::Value { .. } | Self::Flushed { .. } | Self::Await { .. } | Self::Fence | Self::Switch => {
                None
            }
        }
    }
}
