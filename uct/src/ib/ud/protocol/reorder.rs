//! The receiving half of a connection: packets back into order, and into messages.
//!
//! It holds no more than a window of packets that the owner has not read, and gives each message once.
//! A packet for which there is no memory is dropped, and its sender repeats it.

use std::collections::VecDeque;
use std::mem;

use super::Sack;
use super::lazy::Fresh;
use super::sequence::{FIRST, WINDOW, widen};
use crate::common::reserve;
use crate::ib::ud::wire::{Header, MAX_MESSAGE};

/// What a data packet is to its receiver.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Place {
    Next,
    /// It has overtaken another.
    Early(u64),
    Duplicate,
    /// It is beyond the credit that was given.
    Outside,
}

/// Why the next packet was not taken.
#[derive(Debug)]
pub(super) enum Refusal {
    /// Its message is longer than any sender's limit.
    Overlong,
    NoMemory,
}

pub(super) struct Reorder {
    expected: u64,
    /// The owner has read the packets below this.
    read: u64,
    /// The value of `read` that the peer was last told.
    announced: u64,
    /// In order, each with its number and its header's flags.
    early: VecDeque<(u64, u8, Vec<u8>)>,
    /// The start of a message, and how many packets made it.
    partial: Vec<u8>,
    partial_packets: u32,
    /// The peer is waiting to hear from us.
    owes_ack: bool,
    /// The stamp of the probe to answer.
    echo: Option<u32>,
    /// The next packet came and found no memory, which the peer has yet to hear.
    refused: bool,
}

impl Fresh for Reorder {
    const FRESH: Self = Self {
        expected: FIRST,
        read: FIRST,
        announced: FIRST,
        early: VecDeque::new(),
        partial: Vec::new(),
        partial_packets: 0,
        owes_ack: false,
        echo: None,
        refused: false,
    };
    const SHARED: &Self = &Self::FRESH;

    fn is_fresh(&self) -> bool {
        self.expected == FIRST && self.early.is_empty() && !self.owes_ack
    }
}

impl Reorder {
    /// Judges a data packet. Anything out of the ordinary is acknowledged at once.
    #[inline]
    pub fn place(&mut self, header: &Header) -> Place {
        let seq = widen(header.seq.get(), self.expected);
        let place = if seq >= self.read + WINDOW {
            Place::Outside
        } else if seq == self.expected {
            Place::Next
        } else if seq < self.expected || self.find(seq).is_ok() {
            Place::Duplicate
        } else {
            Place::Early(seq)
        };
        self.owes_ack |= header.has(Header::ACK_NOW) || place != Place::Next || !self.early.is_empty();
        place
    }

    fn find(&self, seq: u64) -> Result<usize, usize> {
        self.early.binary_search_by_key(&seq, |&(seq, ..)| seq)
    }

    /// Keeps a packet that came early, if there is memory for it.
    pub fn keep(&mut self, seq: u64, flags: u8, bytes: &[u8]) {
        let mut copy = Vec::new();
        if let Err(at) = self.find(seq)
            && reserve(&mut self.early, 1)
            && copy.try_reserve_exact(bytes.len()).is_ok()
        {
            copy.extend_from_slice(bytes);
            self.early.insert(at, (seq, flags, copy));
        }
    }

    /// The next packet, if it came early.
    #[inline]
    pub fn take_early(&mut self) -> Option<(u8, Vec<u8>)> {
        self.early.pop_front_if(|(seq, ..)| *seq == self.expected).map(|(_, flags, bytes)| (flags, bytes))
    }

    /// The next packet was dropped for lack of memory.
    pub fn refuse(&mut self) {
        (self.owes_ack, self.refused) = (true, true);
    }

    /// Takes the next packet if it is a whole message, which the caller then delivers as it is.
    #[inline]
    pub fn take_whole(&mut self, more: bool) -> bool {
        let whole = !more && self.partial_packets == 0;
        self.expected += u64::from(whole);
        whole
    }

    /// Takes the next packet, and gives the message that it finishes and the number of its packets.
    pub fn append(
        &mut self,
        more: bool,
        bytes: &[u8],
        spare: impl FnOnce() -> Vec<u8>,
    ) -> Result<Option<(Vec<u8>, u32)>, Refusal> {
        if self.partial.len() + bytes.len() > MAX_MESSAGE {
            return Err(Refusal::Overlong);
        } else if self.partial_packets == 0 {
            self.partial = spare();
        }
        self.partial.try_reserve(bytes.len()).map_err(|_| Refusal::NoMemory)?;
        self.partial.extend_from_slice(bytes);
        self.partial_packets += 1;
        self.expected += 1;
        Ok((!more).then(|| (mem::take(&mut self.partial), mem::take(&mut self.partial_packets))))
    }

    /// The owner has read a message of this many packets, which earns the peer credit.
    #[inline]
    pub fn consume(&mut self, packets: u32) {
        self.read += u64::from(packets);
        self.owes_ack |= self.read - self.announced >= WINDOW / 2;
    }

    pub fn probed(&mut self, stamp: u32) {
        (self.owes_ack, self.echo) = (true, Some(stamp));
    }

    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.owes_ack
    }

    /// Puts the acknowledgement and the credit in a header. That settles what is owed, unless there is more
    /// to say than a header holds.
    #[inline]
    pub fn stamp(&mut self, header: &mut Header) {
        header.ack.set(self.expected as u32);
        header.credit.set((self.read + WINDOW - self.expected) as u16);
        self.announced = self.read;
        self.owes_ack &= self.echo.is_some() || self.refused || !self.early.is_empty();
    }

    /// The rest of a full acknowledgement: what came early, the stamp of the probe that it answers, and its flags.
    pub fn report(&mut self) -> (Sack, u32, u8) {
        self.owes_ack = false;
        let flags = if self.echo.is_some() { Header::ECHO } else { 0 }
            | if mem::take(&mut self.refused) { Header::NO_MEMORY } else { 0 };
        (
            self.early.iter().map(|(seq, ..)| seq - self.expected).collect(),
            self.echo.take().unwrap_or(0),
            flags,
        )
    }

    /// Frees the memory of a receiver that is not in use.
    pub fn rest(&mut self) {
        if self.early.is_empty() {
            self.early = VecDeque::new();
        }
    }
}
