//! Sending a tagged message: straight into the transport if it is short, and otherwise by a protocol.

use ucs::Status;

use crate::Protocol;
use crate::data::Source;
use crate::engine::ledger::Ledger;
use crate::engine::op::{Awaits, Op, Role};
use crate::engine::port::Port;
use crate::engine::work::{Queue, Work};
use crate::engine::{EndpointId, OpId};
use crate::proto::{credit, stall};
use crate::wire::Header;

/// Queues a send of any size. `synchronous` ones complete only once a receive has matched them.
pub(crate) fn queue(
    ledger: &mut Ledger,
    ports: &[Port],
    to: EndpointId,
    (tag, synchronous): (u64, bool),
    source: Source<'_>,
    cookie: u64,
) -> Result<OpId, Status> {
    let (len, id) = (source.cursor.len(), ledger.next_op());
    let endpoint = ledger.endpoints.open(to)?;
    let is_short = len < endpoint.plan(ports).rendezvous_from;
    let eager = is_short && credit::spend(endpoint, len);
    let is_deferred = is_short && !eager && !synchronous;
    let (awaits, work) = if eager {
        endpoint.counters.count(Protocol::Eager, len);
        let first = Header::TagFirst { tag, len: len as u64, op: if synchronous { id.to_bits() } else { 0 } };
        let awaits = if synchronous { Awaits::Done } else { Awaits::Nothing };
        (awaits, Work::Eager { op: id, first: Some(first), prefix: Box::default() })
    } else {
        let (len, op) = (len as u64, id.to_bits());
        let header = if is_deferred {
            Header::TagDeferred { tag, len, op }
        } else {
            Header::TagOffer { tag, len, op, address: 0 }
        };
        (Awaits::Answer, Work::Offer { op: id, header, prefix: Box::default() })
    };
    ledger.insert(
        Op { tag, awaits, role: Role::Withdrawable, unsent: true, ..Op::new(cookie, source.cursor) },
        source.region,
    );
    ledger.start(id, to, Queue::Ordered, work);
    if is_deferred {
        stall::defer(ledger, ports, id);
    }
    Ok(id)
}
