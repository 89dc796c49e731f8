//! An endpoint's queues of work, which take no memory until it has had some.

use std::collections::VecDeque;

use ucs::slots::Slots;

use super::op::Op;
use super::work::Work;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    /// Answers, and other short messages of the engine's own.
    Control,
    /// Stream sends that had no credit when their turn came, and those behind them.
    Stream,
    /// The user's operations.
    Ordered,
    /// Data that the peer has asked for, and data that we read from it.
    Bulk,
}

impl Queue {
    /// In the order in which they are served.
    pub const ALL: [Self; 4] = [Self::Control, Self::Stream, Self::Ordered, Self::Bulk];
}

#[derive(Default)]
pub(crate) struct Queues(Option<Box<Contents>>);

#[derive(Default)]
struct Contents {
    queues: [VecDeque<Work>; Queue::ALL.len()],
    /// At least as many as the entries whose operations have been cancelled.
    cancelled: usize,
}

impl Queues {
    #[inline]
    pub fn edit(&mut self, queue: Queue) -> &mut VecDeque<Work> {
        &mut self.0.get_or_insert_default().queues[queue as usize]
    }

    #[inline]
    pub fn front(&self, queue: Queue) -> Option<&Work> {
        self.0.as_ref()?.queues[queue as usize].front()
    }

    /// The next work of the first queue that has some, leaving out those whose bits are in `stuck`.
    #[inline]
    pub fn pop_next(&mut self, stuck: u8, ops: &Slots<Op>) -> Option<(Queue, Work)> {
        let Contents { queues, cancelled } = self.0.as_deref_mut()?;
        loop {
            let queue = Queue::ALL
                .into_iter()
                .find(|&it| !queues[it as usize].is_empty() && stuck >> it as u8 & 1 == 0)?;
            let work = queues[queue as usize].pop_front()?;
            if *cancelled == 0 || !work.is_cancelled(ops) {
                return Some((queue, work));
            }
            *cancelled -= 1;
        }
    }

    /// Moves a stream send out of the way of the user's other operations, and says whether there was memory for that.
    /// If not, it is back at the front of those.
    pub fn set_aside(&mut self, work: Work) -> bool {
        let has_room = self.edit(Queue::Stream).try_reserve(1).is_ok();
        if has_room {
            self.edit(Queue::Stream).push_back(work);
        } else {
            self.edit(Queue::Ordered).push_front(work);
        }
        has_room
    }

    /// Notes that an operation has ended while its work waited here. The work is left until it comes to the front, or
    /// until half of all is such, so that a cancel takes constant time.
    pub fn note_cancelled(&mut self, ops: &Slots<Op>) {
        let len = self.len();
        let Some(Contents { queues, cancelled }) = self.0.as_deref_mut() else { return };
        *cancelled += 1;
        if *cancelled > len / 2 {
            *cancelled = 0;
            queues.iter_mut().for_each(|queue| queue.retain(|work| !work.is_cancelled(ops)));
        }
    }

    /// Makes room for all that one operation queues, and says whether there was memory for that.
    pub fn try_reserve(&mut self) -> bool {
        /// A flush for a fence, what waits for that, and the operation's own work.
        const MOST: usize = 8;

        self.all_mut().all(|queue| queue.is_empty() || queue.try_reserve(MOST).is_ok())
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut VecDeque<Work>> {
        self.0.iter_mut().flat_map(|contents| &mut contents.queues)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |contents| contents.queues.iter().map(VecDeque::len).sum())
    }

    /// Whether a message sent now would overtake none that it has to follow.
    #[inline]
    pub fn have_clear_way(&self) -> bool {
        self.front(Queue::Control).is_none() && self.front(Queue::Ordered).is_none()
    }

    /// Whether any of them waits for an operation to end.
    #[inline]
    pub fn await_any(&self) -> bool {
        self.0
            .iter()
            .flat_map(|contents| &contents.queues)
            .any(|queue| matches!(queue.front(), Some(Work::Await { .. })))
    }
}
