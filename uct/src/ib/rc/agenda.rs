//! What an interface's endpoints share, and how each asks to be tended.
//!
//! An endpoint is in each list at most once, so a round's work does not grow with the idle ones.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use ucs::slots::SlotId;

use super::send_queue::SendQueue;
use super::sender::{Class, Sender};
use crate::ib::port::Port;

/// What endpoints ask of their interface.
#[derive(Default)]
pub(super) struct Agenda {
    /// To be tended at the start of the next round.
    pub due: Vec<SlotId>,
    /// To be tended when there is room in what all endpoints share: for users' posts, and for our own.
    pub starved: [VecDeque<SlotId>; 2],
    /// To be halted at these times.
    pub parting: VecDeque<(Instant, SlotId)>,
    /// Counts rounds.
    pub round: u32,
}

/// What an endpoint may touch outside itself.
pub(super) struct Common {
    pub sender: Sender,
    pub agenda: Agenda,
    pub port: Arc<Port>,
    /// How many queue pairs have failed while they were open.
    pub failures: u64,
}

/// An endpoint's place on the [`Agenda`].
pub(super) struct Listing {
    pub id: SlotId,
    pub due: bool,
    pub starved: [bool; 2],
}

impl Listing {
    #[inline]
    pub fn tend_soon(&mut self, agenda: &mut Agenda) {
        if !std::mem::replace(&mut self.due, true) {
            agenda.due.push(self.id);
        }
    }

    pub fn starve(&mut self, class: Class, agenda: &mut Agenda) {
        if !std::mem::replace(&mut self.starved[class as usize], true) {
            agenda.starved[class as usize].push_back(self.id);
        }
    }

    /// Whether `queue` can take a request. If not, the endpoint will be tended when that may have changed.
    #[inline]
    pub fn find_room(&mut self, queue: &SendQueue, class: Class, common: &mut Common) -> bool {
        if !queue.has_room(class, &common.sender) {
            return false;
        }
        let room = common.sender.has_room(class);
        if !room {
            self.starve(class, &mut common.agenda);
        }
        room
    }
}
