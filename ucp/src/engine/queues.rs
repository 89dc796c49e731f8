//! An endpoint's queues of work, which take no memory until it has had some.

use std::collections::VecDeque;

use super::work::Work;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    /// Answers, and other short messages of the engine's own.
    Control,
    /// The user's stream sends, which can wait for credit.
    Stream,
    /// The user's other operations.
    Ordered,
    /// Data that the peer has asked for, and data that we read from it.
    Bulk,
}

impl Queue {
    /// In the order in which they are served.
    pub const ALL: [Self; 4] = [Self::Control, Self::Stream, Self::Ordered, Self::Bulk];
}

#[derive(Default)]
pub(crate) struct Queues(Option<Box<[VecDeque<Work>; Queue::ALL.len()]>>);

impl Queues {
    #[inline]
    pub fn edit(&mut self, queue: Queue) -> &mut VecDeque<Work> {
        &mut self.0.get_or_insert_default()[queue as usize]
    }

    #[inline]
    pub fn front(&self, queue: Queue) -> Option<&Work> {
        self.0.as_ref()?[queue as usize].front()
    }

    /// The next work of the first queue that has some, leaving out those whose bits are in `stuck`.
    #[inline]
    pub fn pop_next(&mut self, stuck: u8) -> Option<(Queue, Work)> {
        let queues = self.0.as_mut()?;
        let queue = Queue::ALL
            .into_iter()
            .find(|&it| !queues[it as usize].is_empty() && stuck >> it as u8 & 1 == 0)?;
        Some((queue, queues[queue as usize].pop_front()?))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |queues| queues.iter().map(VecDeque::len).sum())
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
            .flat_map(|queues| queues.iter())
            .any(|queue| matches!(queue.front(), Some(Work::Await { .. })))
    }
}
