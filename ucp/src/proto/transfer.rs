//! An operation's data as puts or gets of a transport, split wherever a limit or a key demands.
#![allow(unsafe_code)]

use ucs::Status;
use uct::{Ep, Key, Local, Remote};

use crate::engine::OpId;
use crate::engine::op::Op;
use crate::engine::port::Lane;
use crate::engine::work::{Sender, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Put,
    Get,
}

pub(crate) struct Transfer {
    pub direction: Direction,
    /// Or none, for whichever the endpoint sends on.
    pub lane: Option<Lane>,
    /// Where the data's first byte is in the peer.
    pub address: u64,
    /// Where the domain needs one.
    pub key: Option<Box<Key>>,
}

/// The longest run of `op`'s next contiguous bytes, up to `most`, that one local key covers.
pub(super) fn local_run(op: &Op, most: usize) -> Option<Local<'static>> {
    let rest = op.data.rest()?;
    let (key, run) = match op.registration() {
        Some(registration) => {
            registration.local_key.at(rest.address() as u64).map(|(key, run)| (Some(key), run))?
        }
        None => (None, usize::MAX),
    };
    Some(Local::new(rest.slice(0, rest.len().min(run).min(most)), key))
}

/// Posts the next part of `id`'s data, which is contiguous and, if the transport needs that, registered.
pub(crate) fn post(sender: &mut Sender<'_>, id: OpId, transfer: &Transfer) -> Step {
    let op = &sender.ledger.ops[id.0];
    if op.data.remaining() == 0 || op.result.is_err() {
        return Step::Over(Ok(()));
    }
    let address = transfer.address.wrapping_add(op.data.offset() as u64);
    let remote = transfer.key.as_ref().map_or(Some((0, usize::MAX)), |key| key.at(address));
    let lane = transfer.lane.unwrap_or(sender.lane);
    let endpoint = &sender.ledger.endpoints[sender.endpoint];
    if endpoint.healing.is_some() && !endpoint.wiring.has(lane) {
        return Step::Over(Err(Status::Unsupported));
    }
    let most = lane.traits(sender.ports).caps.max_rma;
    let Some((key, local)) = remote.and_then(|(key, run)| Some((key, local_run(op, run.min(most))?))) else {
        return Step::Over(Err(Status::InvalidAddress));
    };
    let (mut ep, remote) = (lane.open(sender.ports), Remote { address, key });
    // SAFETY: the operation's memory and registration stay until the post has released its hold,
    // and the peer gave out the address.
    let post = unsafe {
        match transfer.direction {
            Direction::Put => ep.put(local, remote, id.token()),
            Direction::Get => ep.get(local, remote, id.token()),
        }
    };
    match sender.posted(id, post) {
        Step::Over(Ok(())) => {
            sender.ledger.ops[id.0].data.skip(local.span.len());
            Step::More
        }
        step => step,
    }
}
