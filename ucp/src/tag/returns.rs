//! Messages that go back to the queue, because nobody will look at the receive that matched them.
//!
//! Such a message gets its old place at once, so that no later one overtakes it. If it is still arriving, it goes on
//! into the old receive's buffer, and is copied from there when it is whole. The next receive waits for that.

use ucs::Status;

use super::{Arrival, Body, Matcher, MessageId, assign};
use crate::engine::ledger::Ledger;
use crate::engine::{EndpointId, OpId};

/// What a receive has learnt of its message.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    pub from: EndpointId,
    pub tag: u64,
    pub len: usize,
    /// Its place in the order of arrival, or in its stream.
    pub order: u64,
}

impl Matcher {
    /// Makes a place for a message, which [`refill`](Self::refill) has to follow. Only if it `is_tagged` can receives
    /// match it. `None` if there is no memory.
    pub fn reopen(&mut self, ledger: &mut Ledger, receipt: Receipt, is_tagged: bool) -> Option<MessageId> {
        let Receipt { from, tag, len, order } = receipt;
        if !self.unexpected.try_reserve(1) {
            ucs::error!("lost the message of a dropped receive, because there is no memory to keep it");
            return None;
        }
        let arrival = Arrival { tag, from, len, sender_op: 0, body: Body::Returning { waiter: OpId::NONE } };
        let id = self.unexpected.set_aside(arrival, order);
        if is_tagged {
            self.offer(ledger, id, tag);
        }
        Some(id)
    }

    /// If `op` only waits for a message that is being given back, cancels it and leaves the message to the next.
    pub fn pass_on(&mut self, ledger: &mut Ledger, op: OpId, is_tagged: bool) -> Option<MessageId> {
        let (id, tag) = (self.waiters.remove(&op)?, ledger.ops[op.0].tag);
        ledger.abort(op, Status::Canceled);
        *self.unexpected.edit(id)?.2 = Body::Returning { waiter: OpId::NONE };
        if is_tagged {
            self.offer(ledger, id, tag);
        }
        Some(id)
    }

    /// Gives a message to the first posted receive that fits, or else leaves it for a later one.
    fn offer(&mut self, ledger: &mut Ledger, id: MessageId, tag: u64) {
        match self.take(ledger, tag) {
            Some(op) => self.await_return(ledger, id, op),
            None => self.unexpected.relist(id),
        }
    }

    /// Has the receive `op` wait for the bytes of a message that is being given back.
    pub(super) fn await_return(&mut self, ledger: &mut Ledger, id: MessageId, op: OpId) {
        self.unexpected.unlist(id);
        let &Arrival { from, tag, len, .. } = self.unexpected.get(id).expect("a message that waits");
        let (order, _, body) = self.unexpected.edit(id).expect("a message that waits");
        (*body, ledger.ops[op.0].order) = (Body::Returning { waiter: op }, order);
        assign(ledger, op, from, tag, len, 0);
        self.waiters.insert(op, id);
    }

    /// Gives a reopened message its `bytes`, which with an error are not all. One that is `lost`, as when its sender
    /// has died, fails a receive that has it already and is hidden from any other.
    pub fn refill(
        &mut self,
        ledger: &mut Ledger,
        id: MessageId,
        (bytes, result): (Vec<u8>, Result<(), Status>),
        lost: bool,
    ) {
        let Some((_, is_listed, body)) = self.unexpected.edit(id) else { return };
        let Body::Returning { waiter } = std::mem::replace(body, Body::Returned(bytes, result)) else {
            unreachable!("a message is refilled once")
        };
        if waiter == OpId::NONE && !(lost && is_listed) {
            return;
        }
        let (_, arrival) = self.unexpected.take(id).expect("a message that waits");
        self.waiters.remove(&waiter);
        if let Some(op) = ledger.ops.get_mut(waiter.0) {
            let written = arrival.write(&mut op.data);
            ledger.release(waiter, written);
        }
    }
}
