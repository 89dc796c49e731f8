//! What the owner has yet to hear, in order.
//!
//! A buffer goes back, to the pool or in a completion, only once the device has finished reading it: an
//! acknowledgement alone does not prove that, since a second copy may still be in the send queue.
//! Room for notices is [reserved](Notices::reserve) before the step that makes them.

use std::collections::VecDeque;

use crate::common::{self, EventQueue, reserve};
use crate::ib::ud::device::{Buffer, Device, Ticket};

/// The bytes of a message.
pub(in crate::ib::ud) enum Payload<G> {
    /// They follow the header of this datagram.
    Held(G),
    Copied(Vec<u8>),
}

/// One message, or if it is `packed`, several [framed](crate::ib::framing) ones.
pub(in crate::ib::ud) struct Received<G> {
    pub packets: u32,
    pub packed: bool,
    pub payload: Payload<G>,
}

pub(in crate::ib::ud) type Notice<G> = common::Notice<Received<G>>;

enum Settling<G> {
    Notice(Notice<G>),
    Buffer(Buffer),
}

pub(super) struct Notices<G> {
    pub ready: EventQueue<Received<G>>,
    settling: VecDeque<(Ticket, Settling<G>)>,
    /// Emptied payloads, so that reassembly does not allocate.
    spares: Vec<Vec<u8>>,
}

impl<G> Notices<G> {
    const SPARES: usize = 32;

    pub fn new() -> Self {
        Self {
            ready: EventQueue::default(),
            settling: VecDeque::new(),
            spares: Vec::with_capacity(Self::SPARES),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.settling.is_empty()
    }

    /// Whether there is memory for `count` more notices and buffers, ready or put off.
    #[inline]
    pub fn reserve(&mut self, count: usize) -> bool {
        self.ready.reserve(self.settling.len() + count) && reserve(&mut self.settling, count)
    }

    /// Gives `notice` once `ticket` has finished, and after everything that was put off before it.
    #[inline]
    pub fn after(&mut self, ticket: Ticket, notice: Notice<G>) {
        self.settling.push_back((ticket, Settling::Notice(notice)));
    }

    #[inline]
    pub fn free_after(&mut self, ticket: Ticket, buffer: Buffer) {
        self.settling.push_back((ticket, Settling::Buffer(buffer)));
    }

    /// Lets go of what `device` has finished with.
    #[inline]
    pub fn settle(&mut self, device: &mut impl Device) {
        while let Some((_, item)) = self.settling.pop_front_if(|(ticket, _)| *ticket <= device.finished()) {
            match item {
                Settling::Notice(notice) => self.ready.push(notice),
                Settling::Buffer(buffer) => device.give_buffer(buffer),
            }
        }
    }

    /// An empty vector, which may have room already.
    pub fn spare(&mut self) -> Vec<u8> {
        self.spares.pop().unwrap_or_default()
    }

    pub fn recycle(&mut self, mut bytes: Vec<u8>) {
        if self.spares.len() < Self::SPARES {
            bytes.clear();
            self.spares.push(bytes);
        }
    }
}
