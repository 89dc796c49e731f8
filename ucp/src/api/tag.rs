//! Tags, and the messages that a probe finds.

use std::fmt;

use ucs::Result;

use super::buffer::post::Post;
use super::buffer::zeroed;
use super::shared::Shared;
use crate::raw::Probed;
use crate::{EndpointId, Mode, Operation, Owned, ReceiveBuffer, Received, Request, Single};

/// The number by which a message finds its receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "ucp_tag_t")]
pub struct Tag(pub u64);

impl Tag {
    /// Every tag that equals this one in the bits of `mask`.
    #[inline]
    pub const fn masked(self, mask: u64) -> TagPattern {
        TagPattern { tag: self.0, mask }
    }
}

/// The tags that a receive takes. A [`Tag`] is a pattern for itself alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagPattern {
    pub(super) tag: u64,
    pub(super) mask: u64,
}

impl TagPattern {
    /// Every tag.
    pub const ANY: Self = Tag(0).masked(0);
}

impl From<Tag> for TagPattern {
    #[inline]
    fn from(tag: Tag) -> Self {
        tag.masked(!0)
    }
}

/// A message that waits for its receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MessageInfo {
    /// The sender's tag.
    pub tag: Tag,
    /// Its length.
    pub len: usize,
    /// The endpoint that it came from.
    pub sender: EndpointId,
}

impl MessageInfo {
    pub(super) fn of(probed: Probed) -> Self {
        Self { tag: Tag(probed.tag), len: probed.len, sender: probed.endpoint }
    }
}

/// A message that has been claimed, so that no other receive gets it. Dropping it discards it.
#[doc(alias = "ucp_tag_message_h")]
#[must_use = "dropping a message discards it"]
pub struct Message<M: Mode = Single> {
    shared: Shared<M>,
    probed: Probed,
}

impl<M: Mode> Message<M> {
    pub(super) fn new(shared: &Shared<M>, probed: Probed) -> Self {
        Self { shared: shared.clone(), probed }
    }

    /// Its tag, length and sender.
    pub fn info(&self) -> MessageInfo {
        MessageInfo::of(self.probed)
    }

    /// Receives it into `buffer`.
    ///
    /// # Cancel safety
    /// If the request is dropped, the message is no longer claimed, and waits in its old place for a receive.
    #[doc(alias = "ucp_tag_msg_recv_nbx")]
    pub fn receive<B: ReceiveBuffer + Owned>(self, buffer: B) -> Request<Received<B>, M> {
        let Probed { endpoint, message, .. } = self.probed;
        Post { shared: &self.shared, operation: Operation::Receive, endpoint }
            .receive(buffer, |engine, sink, cookie| engine.receive_message(message, sink, cookie))
    }

    /// Receives it into a new vector, of whatever length its sender chose.
    ///
    /// # Cancel safety
    /// As for [`receive`](Self::receive).
    ///
    /// # Errors
    /// The receive's, or `NoMemory`.
    pub fn into_vec(self) -> impl Future<Output = Result<Vec<u8>>> {
        let request = zeroed(self.probed.len).map(|buffer| self.receive(buffer));
        async { Ok(request?.await?.into_vec()) }
    }
}

impl<M: Mode> Drop for Message<M> {
    /// The id of a message that has been received is stale, and discards nothing.
    fn drop(&mut self) {
        self.shared.enter(|state| state.engine.discard(self.probed.message, Ok(())));
    }
}

impl<M: Mode> fmt::Debug for Message<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.info()).finish()
    }
}
