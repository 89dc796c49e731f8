//! What all the send queues of an interface share: room, buffers, and the events that wait to be polled.

use super::options::Sizes;
use crate::common::EventQueue;
use crate::ib::buffers::BufferPool;
use crate::ib::datagram::PostCounts;

/// Who wants room. Some is kept for the transport's own requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    User,
    Control,
}

impl Class {
    #[inline]
    pub fn share(self, of: u32) -> u32 {
        if self == Self::User { of - of / 8 } else { of }
    }
}

/// What all the send queues of an interface share.
pub(super) struct Sender {
    pub events: EventQueue,
    pub pool: BufferPool,
    pub sizes: Sizes,
    /// Requests in all queues, posted or not.
    pub outstanding: u32,
    /// Tokens that have no request of their own: those of flushes, and of copied posts in chains.
    pub riding: usize,
    pub counts: PostCounts,
}

impl Sender {
    #[inline]
    pub fn has_room(&self, class: Class) -> bool {
        self.outstanding < class.share(self.sizes.send_total)
    }

    /// Whether five eighths of the requests or buffers are in use. The rest is then kept for endpoints with little
    /// outstanding, so that stalled peers cannot stop the others. Unsignalled requests alone never reach this share.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.outstanding >= self.sizes.send_total / 8 * 5 || self.pool.taken() >= self.pool.limit() / 8 * 5
    }

    /// Whether there is memory for the completions of all posts so far, and one more.
    #[inline]
    pub fn reserve_completion(&mut self) -> bool {
        self.events.reserve(self.outstanding as usize + self.riding + 1)
    }
}
