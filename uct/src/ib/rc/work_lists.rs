//! The lists of endpoints that have work to do, and the rest of what an interface's endpoints share.
//!
//! An endpoint is in each list at most once, so a round's work does not grow with the idle ones.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use ucs::slots::SlotId;

use super::receive::ReceiveQueue;
use super::send_queue::SendQueue;
use super::sender::{Class, Sender};
use crate::ib::port::Port;

/// The endpoints that have asked to be serviced.
#[derive(Default)]
pub(super) struct WorkLists {
    /// To be serviced at the start of the next round.
    pub due: Vec<SlotId>,
    /// To be serviced when there is room in what all endpoints share: for users' posts, and for our own.
    pub starved: [VecDeque<SlotId>; 2],
    /// To be halted at these times.
    pub parting: VecDeque<(Instant, SlotId)>,
    /// Counts rounds.
    pub round: u32,
}

/// How often peers have run out of credit with nothing left in the reserve, and the last one's window.
#[derive(Default)]
pub(super) struct Hunger {
    pub count: usize,
    pub window: u16,
}

/// What an endpoint may touch outside itself.
pub(super) struct Common {
    pub sender: Sender,
    pub lists: WorkLists,
    pub port: Arc<Port>,
    pub receives: Arc<ReceiveQueue>,
    pub hunger: Hunger,
    /// How many queue pairs have failed while they were open.
    pub failures: u64,
}

/// An endpoint's place in the [`WorkLists`].
pub(super) struct Listing {
    pub id: SlotId,
    pub due: bool,
    pub starved: [bool; 2],
}

impl Listing {
    #[inline]
    pub fn schedule(&mut self, lists: &mut WorkLists) {
        if !std::mem::replace(&mut self.due, true) {
            lists.due.push(self.id);
        }
    }

    pub fn starve(&mut self, class: Class, lists: &mut WorkLists) {
        if !std::mem::replace(&mut self.starved[class as usize], true) {
            lists.starved[class as usize].push_back(self.id);
        }
    }

    /// Whether `queue` can take a request. If not, the endpoint will be serviced when that may have changed.
    #[inline]
    pub fn find_room(&mut self, queue: &SendQueue, class: Class, common: &mut Common) -> bool {
        if !queue.has_room(class, &common.sender) {
            return false;
        }
        let room = common.sender.has_room(class);
        if !room {
            self.starve(class, &mut common.lists);
        }
        room
    }
}
