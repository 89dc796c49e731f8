//! The list of protocols, and the two things that go through it: a request's first step, and each message that arrives.

use ucs::Status;
use uct::Features;

use crate::core::replay::{Ack, Gone, Numbered};
use crate::core::{Flags, Operation, RequestId, Sender, Violation};
use crate::proto::{
    Handler, Payload, Proto, Receiver, amo, batch, eager, flow, flush, fragments, rma, rndv, stream, tag,
};
use crate::wire::Header;
use crate::wireup::{self, Connections};

macro_rules! protocols {
    ($($protocol:ty,)*) => {
        /// Gives a request to the first protocol that takes it.
        #[inline]
        fn select(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<(), Status> {
            if $(<$protocol>::start(tx, id, operation)?)||* { Ok(()) } else { Err(Status::Unsupported) }
        }

        /// By kind.
        static HANDLERS: [Option<Handler>; 256] = by_kind(&[$(<$protocol>::MESSAGES),*]);
    };
}

// Of those that could take an operation, the best comes first.
protocols! {
    eager::Eager,
    rndv::Rendezvous,
    stream::Streams,
    rma::direct::Direct,
    rma::attach::Attach,
    rma::gather::Gather,
    rma::device::DeviceAccess,
    amo::device::DeviceAtomic,
    rma::emulated::EmulatedAccess,
    amo::EmulatedAtomic,
    batch::Batches,
    flush::Flushes,
    fragments::Answers,
    tag::Withdrawal,
    flow::FlowControl,
    wireup::WireupMessages,
}

// Healing takes its own headers off before any handler runs.
const _: () = assert!(
    HANDLERS[Numbered::KIND as usize].is_none()
        && HANDLERS[Ack::KIND as usize].is_none()
        && HANDLERS[Gone::KIND as usize].is_none()
);

const fn by_kind(mut lists: &[&[Handler]]) -> [Option<Handler>; 256] {
    let mut table = [None; 256];
    while let [list, other_lists @ ..] = lists {
        let mut list = *list;
        while let [handler, others @ ..] = list {
            assert!(
                table[handler.kind as usize].replace(*handler).is_none(),
                "two kinds of message share a number"
            );
            list = others;
        }
        lists = other_lists;
    }
    table
}

/// Takes a request's first step, on an endpoint that is ready.
///
/// # Errors
/// If it is refused, with nothing done.
pub(super) fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<(), Status> {
    if let Operation::Access(access) = operation {
        access.check_peer(tx.endpoint())?;
    } else if operation.is_message() {
        flush::admit_message(tx);
    }
    if tx.info.has(Features::DATAGRAMS) {
        demand_queue_pair(tx, id, operation);
    }
    select(tx, id, operation)
}

/// Asks for a lane whose device would move a request's bytes. The request itself does not wait for that.
#[inline(never)]
fn demand_queue_pair(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) {
    /// A message of this length moves better by RDMA, even where fragments would go without a rendezvous.
    const LONG: usize = 64 << 10;
    let suits_device = match operation {
        Operation::Access(access) => !access.key.0.packed.keys.is_empty(),
        Operation::Batch(batch, _) => {
            batch.sections().iter().any(|it| it.key.0.packed.is_lease || !it.key.0.packed.keys.is_empty())
        }
        _ => tx.request(id).len >= tx.info.thresholds.rendezvous_from.min(LONG),
    };
    if suits_device && tx.endpoint().is(Flags::MAY_DEMAND) {
        tx.core.endpoints.raise(tx.to, Flags::WANTS_QUEUE_PAIR);
    }
}

/// Gives a message to its protocol.
#[inline]
pub(super) fn dispatch(rx: &mut Receiver<'_>, connections: &mut Connections, message: Payload<'_>) {
    let message =
        if rx.endpoint().is_receptive() { Ok(Some(message)) } else { connections.unwrap(rx, message) };
    let received = message.and_then(|message| {
        let Some(message) = message else { return Ok(()) };
        let handler = message.bytes.first().and_then(|&kind| HANDLERS[usize::from(kind)]);
        match handler {
            Some(handler) => (handler.receive)(rx, message),
            // It says that the lane has won a race, and has come after the peer's close.
            None if message.bytes.is_empty() && rx.endpoint().error.is_some() => Ok(()),
            None => Err(Violation::NO_HEADER),
        }
    });
    if let Err(violation) = received {
        rx.core.violated(rx.from, violation);
    }
}
