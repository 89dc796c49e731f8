//! Giving back what a receive has taken, for the safe API's receives that are dropped unread.
//!
//! `room` is always the receive's sink as it was posted, whose memory is still promised.

use ucs::Status;

use crate::data::{Cursor, Sink};
use crate::engine::driver::Driver;
use crate::engine::{Engine, OpId};
use crate::stream;
use crate::tag::{MessageId, Receipt};

/// The most that is kept at one time of messages that are longer than their receives' buffers.
const TRUNCATED_ROOM: usize = 64 << 20;

impl Engine {
    /// Has a receive whose buffer is too short keep a copy of its message, until [`drop_copy`](Self::drop_copy).
    pub(crate) fn copy_truncated_messages(&mut self) {
        self.driver.ledger.tees.spare = TRUNCATED_ROOM;
    }

    /// Has the receive that is about to be posted on `sink` keep such a copy, and says whether there was memory for that.
    pub(crate) fn keep_copy(&mut self, sink: &mut Sink<'_>, cookie: u64) -> bool {
        self.driver.ledger.tees.insert(&mut sink.cursor, cookie)
    }

    /// Drops the copy, if there is one, of a receive that is over.
    #[inline(always)]
    pub(crate) fn drop_copy(&mut self, cookie: u64) {
        if !self.driver.ledger.tees.is_empty() {
            std::hint::cold_path();
            self.driver.ledger.tees.remove(cookie);
        }
    }

    /// Whether `message` still waits to be received.
    pub(crate) fn has_message(&self, message: MessageId) -> bool {
        self.driver.matcher.unexpected.get(message).is_some()
    }

    /// Makes a place for the message of a receive that is over. [`refill`](Self::refill) has to follow.
    pub(crate) fn reopen(&mut self, receipt: Receipt, is_tagged: bool) -> Option<MessageId> {
        self.driver.matcher.reopen(&mut self.driver.ledger, receipt, is_tagged)
    }

    /// The same for the receive `op`, which has matched and is not over. If that ends it, nothing has to follow.
    pub(crate) fn reopen_pending(&mut self, op: OpId, is_tagged: bool) -> Option<MessageId> {
        let Driver { ledger, matcher, .. } = &mut self.driver;
        let message = matcher.pass_on(ledger, op, is_tagged).or_else(|| {
            let op = ledger.ops.get(op.0)?;
            let receipt = Receipt { from: op.endpoint, tag: op.tag, len: op.len, order: op.order };
            matcher.reopen(ledger, receipt, is_tagged)
        });
        self.driver.settle();
        message
    }

    /// Gives `message` the `len` bytes that the receive with `cookie` took, which has ended with `result`.
    pub(crate) fn refill(
        &mut self,
        message: MessageId,
        (cookie, room): (u64, Cursor),
        len: usize,
        result: Result<(), Status>,
    ) {
        let Driver { ledger, matcher, .. } = &mut self.driver;
        let none = |status| (Vec::new(), Err(status));
        let (contents, lost) = match (ledger.tees.remove(cookie), result) {
            (Some((Some(copy), verdict)), _) if verdict == result && copy.len() == len => {
                ((copy, Ok(())), false)
            }
            (Some((None, _)), _) => (none(Status::NoMemory), false),
            (_, Ok(())) => (room.read_back(len).map_or_else(none, |bytes| (bytes, Ok(()))), false),
            (_, Err(Status::Truncated)) => ((room.read_back(len).unwrap_or_default(), result), false),
            (_, Err(status)) => (none(status), true),
        };
        matcher.refill(ledger, message, contents, lost);
        self.driver.settle();
    }

    /// Puts the bytes that the stream receive with `cookie` took back at the front of their stream.
    pub(crate) fn stream_give_back(&mut self, receipt: Receipt, (cookie, room): (u64, Cursor)) {
        let bytes = match self.driver.ledger.tees.remove(cookie) {
            Some((copy, _)) => copy.ok_or(Status::NoMemory),
            None => room.read_back(receipt.len),
        };
        stream::give_back(&mut self.driver.ledger, receipt.from, receipt.order, bytes);
        self.driver.settle();
    }
}
