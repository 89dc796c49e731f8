//! Rendezvous: the sender is ready to send (RTS), and the bytes move once a receive has matched that.
//!
//! ```text
//! get    RTS(address) ->   the receiver reads      <- FIN
//! put    RTS ->   <- RTR(address)   the sender writes   FIN ->
//! copy   RTS ->   <- RTR            data, data, ... ->
//! ipc    RTS(handle) ->    the receiver's GPU copies   <- FIN
//! ```
//!
//! The others turn into copy whenever memory cannot be registered or reached.

pub(super) mod ipc;
pub(super) mod meter;
mod receive;
mod send;
mod stripe;
mod takeover;

use ucs::Status;

use super::flow::stall;
use super::{Handler, Proto, select};
use crate::core::{AmFlags, Awaits, Operation, RequestId, SendMode, Sender};
use crate::wire::headers;
pub(super) use send::count_part;
pub(crate) use send::sent_on;
use send::{Envelope, Rts};
pub(super) use stripe::break_rail;

headers! {
    /// A tagged message that waits for its receive. Unless `address` is 0 it can be read there; a key may follow.
    /// If it `is_exported` that is a GPU's address, and a CUDA handle follows.
    3 => TagRts { tag: u64, len: usize, from: RequestId, address: u64, is_exported: bool },
    /// The same for an active message. The user's header follows, and then perhaps a key.
    5 => AmRts {
        id: u16, wants_reply: bool, header_len: u32, len: usize, from: RequestId, address: u64, is_exported: bool
    },
    /// As `TagRts`, for a message that would have been eager if its sender had had the credit.
    27 => DeferredRts { tag: u64, len: usize, from: RequestId },
    /// The receiver is ready for the first `len` bytes. With `takes_parts` they may come as `PartRts`, and unless
    /// `address` is 0 they can be written there; a key may follow. With `may_read` it may yet read them itself.
    /// If it `is_staged` its buffer is a device's.
    8 => Rtr {
        to: RequestId, from: RequestId, len: usize, takes_parts: bool, may_read: bool, is_staged: bool, address: u64
    },
}

pub(crate) struct Rendezvous;

impl Proto for Rendezvous {
    const MESSAGES: &[Handler] = &[
        Handler::of::<TagRts>(),
        Handler::of::<AmRts>(),
        Handler::of::<DeferredRts>(),
        Handler::of::<Rtr>(),
        Handler::of::<ipc::Copied>(),
        Handler::of::<takeover::Fragment>(),
        Handler::of::<stripe::PartRts>(),
        Handler::of::<stripe::PartFin>(),
    ];

    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        let envelope = match *operation {
            Operation::Tag(mode) if mode != SendMode::Synchronous && !select::is_long(tx, id, operation) => {
                stall::defer(tx, id);
                Envelope::Deferred
            }
            Operation::Tag(_) => Envelope::Tag,
            Operation::Active { id, flags, ref header } => Envelope::Active {
                id,
                wants_reply: flags.contains(AmFlags::REPLY),
                header: header[..].into(),
            },
            _ => return Ok(false),
        };
        tx.request(id).awaits = Awaits::Fin;
        tx.submit(id, Rts::new(envelope));
        Ok(true)
    }
}
