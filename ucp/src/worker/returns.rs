//! Giving back what a receive has taken, for the safe API's receives that are dropped unread.
//!
//! `room` is always the receive's sink as it was posted, whose memory is still promised.

use ucs::Status;

use super::Engine;
use crate::core::{MessageId, RequestId};
use crate::dt::{Cursor, Sink};
use crate::proto::stream;
use crate::proto::tag::returns::{self, Receipt};

/// The most that is kept at one time of messages that are longer than their receives' buffers.
const TRUNCATED_ROOM: usize = 64 << 20;

impl Engine {
    /// Lets receives be given back. One whose buffer is too short then keeps a copy of its message, until
    /// [`drop_copy`](Self::drop_copy).
    pub(crate) fn allow_returns(&mut self) {
        self.matcher.gives_back = true;
        self.matcher.tees.spare = TRUNCATED_ROOM;
    }

    /// Has the receive that is about to be posted on `sink` keep such a copy, and says whether there was memory for that.
    pub(crate) fn keep_copy(&mut self, sink: &mut Sink<'_>, cookie: u64) -> bool {
        self.matcher.tees.insert(&mut sink.cursor, cookie)
    }

    /// Drops the copy, if there is one, of a receive that is over.
    #[inline(always)]
    pub(crate) fn drop_copy(&mut self, cookie: u64) {
        if !self.matcher.tees.is_empty() {
            std::hint::cold_path();
            self.matcher.tees.remove(cookie);
        }
    }

    /// Whether `message` still waits to be received.
    pub(crate) fn has_message(&self, message: MessageId) -> bool {
        self.matcher.unexpected.get(message).is_some()
    }

    /// Makes a place for the message of a receive that is over. [`refill`](Self::refill) has to follow.
    pub(crate) fn reopen(&mut self, receipt: Receipt, is_tagged: bool) -> Option<MessageId> {
        returns::reopen(&mut self.core, &mut self.matcher, receipt, is_tagged)
    }

    /// The same for the receive `request`, which has matched and is not over. If that ends it, nothing has to follow.
    pub(crate) fn reopen_pending(&mut self, request: RequestId, is_tagged: bool) -> Option<MessageId> {
        let Self { core, matcher, .. } = self;
        let message = returns::pass_on(core, matcher, request, is_tagged).or_else(|| {
            let request = core.requests.get(request)?;
            let receipt =
                Receipt { from: request.endpoint, tag: request.tag, len: request.len, order: request.order };
            returns::reopen(core, matcher, receipt, is_tagged)
        });
        self.settle();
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
        let Self { core, matcher, .. } = self;
        let none = |status| (Vec::new(), Err(status));
        let (contents, lost) = match (matcher.tees.remove(cookie), result) {
            (Some((Some(copy), verdict)), _) if verdict == result && copy.len() == len => {
                ((copy, Ok(())), false)
            }
            (Some((None, _)), _) => (none(Status::NoMemory), false),
            (_, Ok(())) => (room.read_back(len).map_or_else(none, |bytes| (bytes, Ok(()))), false),
            (_, Err(Status::Truncated)) => ((room.read_back(len).unwrap_or_default(), result), false),
            (_, Err(status)) => (none(status), true),
        };
        returns::refill(core, matcher, message, contents, lost);
        self.settle();
    }

    /// Puts the bytes that the stream receive with `cookie` took back at the front of their stream.
    pub(crate) fn stream_give_back(&mut self, receipt: Receipt, (cookie, room): (u64, Cursor)) {
        let bytes = match self.matcher.tees.remove(cookie) {
            Some((copy, _)) => copy.ok_or(Status::NoMemory),
            None => room.read_back(receipt.len),
        };
        stream::give_back(&mut self.core, receipt.from, receipt.order, bytes);
        self.settle();
    }
}
