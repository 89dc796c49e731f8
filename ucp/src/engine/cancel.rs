//! Taking an operation back.
//!
//! It completes all the same: with `Canceled` if the peer has seen nothing of it or has given it back unmatched,
//! and otherwise as it would have.

use ucs::Status;

use super::ledger::Ledger;
use super::op::{Awaits, Role};
use super::work::{Queue, Work};
use super::{EndpointId, OpId};
use crate::proto::credit;
use crate::stream;
use crate::tag::Matcher;
use crate::wire::Header;

pub(super) fn cancel(ledger: &mut Ledger, matcher: &mut Matcher, id: OpId) {
    if ledger.ops.get(id.0).is_none_or(|op| op.endpoint == EndpointId::NONE) {
        matcher.cancel(ledger, id);
        return;
    }
    let op = &mut ledger.ops[id.0];
    let Some(endpoint) = ledger.endpoints.get_mut(op.endpoint) else { return };
    let (to, unsent) = (op.endpoint, op.unsent);
    if unsent && op.role == Role::Withdrawable && op.awaits != Awaits::Answer {
        endpoint.credit.available += credit::price(op.len);
    }
    if unsent || stream::unpost(endpoint, id, op.tag) {
        ledger.abort(id, Status::Canceled);
        if unsent {
            ledger.endpoints[to].queues.note_cancelled(&ledger.ops);
        }
        ledger.endpoints.wake(to);
    } else if op.awaits != Awaits::Nothing && op.role == Role::Withdrawable {
        op.role = Role::Plain;
        // Behind the message itself, which may still be going out in pieces.
        let header = Header::Withdraw { tag: op.tag, op: id.to_bits() };
        ledger.endpoints.push(to, Queue::Ordered, Work::Say { header, op: OpId::NONE });
    }
}
