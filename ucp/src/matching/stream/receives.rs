//! A stream's posted receives, in the order of posting. Any of them can be cancelled without a scan.

use std::collections::VecDeque;

use ucs::Status;

use crate::core::RequestId;
use crate::dt::Cursor;

#[derive(Clone, Copy)]
pub(crate) struct Receive {
    /// The receive has a hold on it.
    pub request: RequestId,
    /// It is content with any whole number of so many bytes.
    pub unit: usize,
    /// Its buffer, from the start.
    pub room: Cursor,
}

#[derive(Default)]
pub(crate) struct Receives {
    /// Each with its number. One that has been cancelled leaves a gap, but never at the front.
    queue: VecDeque<(u64, Option<Receive>)>,
    gaps: usize,
    next_number: u64,
}

impl Receives {
    /// Makes room for another, and returns the number that it will have.
    pub fn try_reserve(&mut self) -> Result<u64, Status> {
        self.queue.try_reserve(1).map(|()| self.next_number).map_err(|_| Status::NoMemory)
    }

    pub fn push(&mut self, receive: Receive) {
        self.queue.push_back((self.next_number, Some(receive)));
        self.next_number += 1;
    }

    pub fn front(&self) -> Option<Receive> {
        self.queue.front()?.1
    }

    pub fn pop(&mut self) -> Option<Receive> {
        let (_, receive) = self.queue.pop_front()?;
        self.close_gaps();
        receive
    }

    /// Takes `request` out, and says whether it was here under `number`.
    pub fn remove(&mut self, request: RequestId, number: u64) -> bool {
        let position = self.queue.binary_search_by_key(&number, |&(number, _)| number);
        let was_here =
            position.is_ok_and(|at| self.queue[at].1.take_if(|receive| receive.request == request).is_some());
        self.gaps += usize::from(was_here);
        self.close_gaps();
        was_here
    }

    fn close_gaps(&mut self) {
        while self.queue.pop_front_if(|(_, receive)| receive.is_none()).is_some() {
            self.gaps -= 1;
        }
        if 2 * self.gaps > self.queue.len() {
            self.queue.retain(|(_, receive)| receive.is_some());
            self.gaps = 0;
        }
    }
}
