//! What waits to be sent on a lane. It takes no memory until something has had to wait.
//!
//! Each queue is first in, first out. Control messages go before everything else, and no queue waits for another
//! except behind them, so an answer is never stuck behind the request that waits for it.

use std::collections::VecDeque;

use super::{RequestId, Requests};
use crate::wire::Encoded;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    /// Answers, and other short messages of the engine's own.
    Control,
    /// Requests that have [stepped aside](super::Step::Aside), so that later ones can pass them.
    Aside,
    /// The user's requests.
    Ordered,
    /// Data that the peer has asked for, and data that we read from it.
    Bulk,
}

impl Queue {
    /// In the order in which they are served.
    const ALL: [Self; 4] = [Self::Control, Self::Aside, Self::Ordered, Self::Bulk];
}

pub(crate) enum Entry {
    /// A whole message, and the request that lasts until it is sent. That may be none.
    Message(Encoded, RequestId),
    /// A request's next steps.
    Step(RequestId),
    /// Blocks its queue for as long as the request lives, and does not hold it.
    Await(RequestId),
    /// Keeps what follows it, and direct accesses, behind all that was queued before a fence.
    Fence,
}

impl Entry {
    /// The request that it has a hold on.
    #[inline]
    pub fn held_request(&self) -> Option<RequestId> {
        match *self {
            Self::Message(_, id) | Self::Step(id) => Some(id).filter(|&id| id != RequestId::NONE),
            Self::Await(_) | Self::Fence => None,
        }
    }

    /// Whether its request has ended without it.
    fn is_cancelled(&self, requests: &Requests) -> bool {
        self.held_request().is_some_and(|id| !requests.is_pending(id))
    }
}

#[derive(Default)]
pub(crate) struct Pending(Option<Box<Contents>>);

#[derive(Default)]
struct Contents {
    queues: [VecDeque<Entry>; Queue::ALL.len()],
    /// At least as many as the entries whose requests have been cancelled.
    cancelled: usize,
}

impl Pending {
    #[inline]
    pub fn edit(&mut self, queue: Queue) -> &mut VecDeque<Entry> {
        &mut self.0.get_or_insert_default().queues[queue as usize]
    }

    #[inline]
    pub fn front(&self, queue: Queue) -> Option<&Entry> {
        self.0.as_ref()?.queues[queue as usize].front()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |contents| contents.queues.iter().map(VecDeque::len).sum())
    }

    /// The next entry of the first queue that has one, leaving out those whose bits are in `stuck`.
    #[inline]
    pub fn pop_next(&mut self, stuck: u8, requests: &Requests) -> Option<(Queue, Entry)> {
        let Contents { queues, cancelled } = self.0.as_deref_mut()?;
        loop {
            let queue = Queue::ALL
                .into_iter()
                .find(|&it| !queues[it as usize].is_empty() && stuck >> it as u8 & 1 == 0)?;
            let entry = queues[queue as usize].pop_front()?;
            if *cancelled == 0 || !entry.is_cancelled(requests) {
                return Some((queue, entry));
            }
            *cancelled -= 1;
        }
    }

    /// Puts the entries of `earlier` before its own.
    pub(super) fn prepend(&mut self, earlier: Self) {
        let later = std::mem::replace(self, earlier).0.into_iter().flat_map(|contents| contents.queues);
        later.zip(Queue::ALL).for_each(|(mut later, queue)| self.edit(queue).append(&mut later));
    }

    /// Notes that a request has ended while it waited here. Its entry is left until it comes to the front, or until
    /// half of all are such, so that a cancel takes constant time.
    pub(super) fn note_cancelled(&mut self, requests: &Requests) {
        let len = self.len();
        let Some(Contents { queues, cancelled }) = self.0.as_deref_mut() else { return };
        *cancelled += 1;
        if *cancelled > len / 2 {
            *cancelled = 0;
            queues.iter_mut().for_each(|queue| queue.retain(|entry| !entry.is_cancelled(requests)));
        }
    }

    /// Makes room for all that one request queues, and says whether there was memory for that.
    pub(super) fn try_reserve(&mut self) -> bool {
        /// A flush for a fence, what waits for that, and the request's own steps.
        const MOST: usize = 8;

        let mut queues = self.0.iter_mut().flat_map(|contents| &mut contents.queues);
        queues.all(|queue| queue.is_empty() || queue.try_reserve(MOST).is_ok())
    }
}
