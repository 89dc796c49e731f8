//! A lane's buffers, which of them are in use, and what `--verify` expects to find in them.
//!
//! Operations that this side starts use the outbox, whichever way their data flows. The inbox is what the
//! counterpart's operations reach. Each iteration's payload differs from its neighbours' throughout.

use ucs::{Error, Result, Status};

use super::buffer::Buffer;
use crate::perftest::catalog::Op;
use crate::perftest::spec::Spec;

/// Names an operation under way: its iteration, and in the low bits what to do at its end. It is never 0.
#[derive(Clone, Copy)]
pub struct Ticket(pub u64);

impl Ticket {
    const SENT: u64 = 1;
    const READ: u64 = 2;
    const FETCHED: u64 = 3;
    const RECEIVED: u64 = 4;
    const BITS: u32 = 3;
    pub const FLUSH: Self = Self(5);

    #[inline]
    pub fn of(op: Op, sequence: u64) -> Self {
        let kind = match op {
            Op::Get => Self::READ,
            _ if op.fetches() => Self::FETCHED,
            _ => Self::SENT,
        };
        Self(sequence << Self::BITS | kind)
    }

    #[inline]
    fn parts(self) -> (u64, u64) {
        (self.0 >> Self::BITS, self.0 & ((1 << Self::BITS) - 1))
    }

    #[inline]
    pub fn is_receive(self) -> bool {
        self.parts().1 == Self::RECEIVED
    }

    /// The iteration, if the operation returns a word's old value.
    pub fn fetched(self) -> Option<u64> {
        Some(self.parts()).filter(|&(_, kind)| kind == Self::FETCHED).map(|(sequence, _)| sequence)
    }
}

pub struct Stock {
    pub outbox: Buffer,
    pub inbox: Buffer,
    pub size: usize,
    window: usize,
    /// Operations of ours, flushes among them, that are not over.
    pub under_way: usize,
    /// Messages for which a receive has been posted.
    pub awaited: u64,
    /// Messages that have been received.
    pub arrived: u64,
    verifier: Option<Verifier>,
}

struct Verifier {
    outbox_busy: Vec<bool>,
    inbox_busy: Vec<bool>,
    expected: Vec<u8>,
    found: Vec<u8>,
}

impl Stock {
    pub fn new(spec: &Spec, outbox: Buffer, mut inbox: Buffer) -> Self {
        let (size, slots) = (spec.size(), inbox.slots());
        let mut verifier = spec.verify.then(|| Verifier {
            outbox_busy: vec![false; slots as usize],
            inbox_busy: vec![false; slots as usize],
            expected: vec![0; size],
            found: vec![0; size],
        });
        if let Some(verifier) = verifier.as_mut().filter(|_| spec.test.op == Op::Get) {
            (0..slots).for_each(|slot| inbox.write(slot, 0, verifier.payload(slot)));
        }
        Self { outbox, inbox, size, window: spec.window, under_way: 0, awaited: 0, arrived: 0, verifier }
    }

    pub fn verifies(&self) -> bool {
        self.verifier.is_some()
    }

    /// Whether the operation of this iteration may start.
    #[inline]
    pub fn has_room(&self, sequence: u64) -> bool {
        self.under_way < self.window
            && self.verifier.as_ref().is_none_or(|it| !it.outbox_busy[self.outbox.slot(sequence)])
    }

    /// Fills the iteration's slot: with its payload, or if data is to land there, with one that would fail the check.
    #[inline]
    pub fn prepare(&mut self, op: Op, sequence: u64) {
        if let Some(verifier) = &mut self.verifier {
            let lands_here = op == Op::Get || op.fetches();
            self.outbox.write(sequence, 0, verifier.payload(if lands_here { !sequence } else { sequence }));
        }
    }

    /// The ticket of the next receive, if that is among the first `count` and may be posted now.
    #[inline]
    pub fn next_receive(&self, count: u64) -> Option<Ticket> {
        let has_room = self.awaited < count
            && self.awaited - self.arrived < self.window as u64
            && self.verifier.as_ref().is_none_or(|it| !it.inbox_busy[self.inbox.slot(self.awaited)]);
        has_room.then_some(self.receive_ticket())
    }

    /// The ticket of the next receive.
    #[inline]
    pub fn receive_ticket(&self) -> Ticket {
        Ticket(self.awaited << Ticket::BITS | Ticket::RECEIVED)
    }

    #[inline]
    pub fn begin(&mut self, ticket: Ticket) {
        if ticket.is_receive() {
            self.awaited += 1;
        } else {
            self.under_way += 1;
        }
        self.set_busy(ticket, true);
    }

    #[inline]
    pub fn end(&mut self, ticket: Ticket) -> Result<()> {
        if ticket.is_receive() {
            self.arrived += 1;
        } else {
            self.under_way -= 1;
        }
        self.set_busy(ticket, false);
        let Some(verifier) = &mut self.verifier else { return Ok(()) };
        match ticket.parts() {
            (sequence, Ticket::RECEIVED) => verifier.check_payload(&self.inbox, sequence),
            (sequence, Ticket::READ) => verifier.check_payload(&self.outbox, sequence),
            (sequence, Ticket::FETCHED) => verifier.check_word(&self.outbox, sequence),
            _ => Ok(()),
        }
    }

    #[inline]
    fn set_busy(&mut self, ticket: Ticket, busy: bool) {
        if let Some(verifier) = self.verifier.as_mut().filter(|_| ticket.0 != Ticket::FLUSH.0) {
            let slots =
                if ticket.is_receive() { &mut verifier.inbox_busy } else { &mut verifier.outbox_busy };
            slots[self.inbox.slot(ticket.parts().0)] = busy;
        }
    }

    /// Fails unless a message that has arrived is `len` bytes long, as the test's are.
    #[inline]
    pub fn check_len(&self, len: usize) -> Result<()> {
        if len == self.size {
            Ok(())
        } else {
            Err(corrupt(format!("a message of {} bytes arrived with {len}", self.size)))
        }
    }

    /// Ends the outbox's message with the byte that says that `count` puts have landed.
    #[inline]
    pub fn mark(&mut self, count: u64) {
        self.outbox.set_mark(count as u8);
    }

    /// Whether the counterpart's put of this iteration has landed.
    #[inline]
    pub fn is_marked(&self, sequence: u64) -> bool {
        self.inbox.mark() == (sequence + 1) as u8
    }

    /// Checks the payload that a put has left in the inbox.
    pub fn check_put(&mut self, sequence: u64) -> Result<()> {
        self.verifier.as_mut().map_or(Ok(()), |verifier| verifier.check_payload(&self.inbox, sequence))
    }
}

impl Verifier {
    /// The bytes of this iteration. The last is its mark.
    fn payload(&mut self, sequence: u64) -> &[u8] {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let mut word = sequence.wrapping_add(1).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let (words, rest) = self.expected.as_chunks_mut();
        for bytes in words {
            (*bytes, word) = (word.to_le_bytes(), word.wrapping_add(GOLDEN));
        }
        rest.copy_from_slice(&word.to_le_bytes()[..rest.len()]);
        if let Some(last) = self.expected.last_mut() {
            *last = sequence.wrapping_add(1) as u8;
        }
        &self.expected
    }

    fn check_payload(&mut self, buffer: &Buffer, sequence: u64) -> Result<()> {
        self.payload(sequence);
        buffer.read(sequence, &mut self.found);
        buffer.check()?;
        if self.found == self.expected {
            return Ok(());
        }
        let at =
            self.found.iter().zip(&self.expected).take_while(|(found, expected)| found == expected).count();
        let (size, found, expected) = (self.found.len(), self.found[at], self.expected[at]);
        Err(corrupt(format!(
            "byte {at} of {size} in payload {sequence} is {found:#04x} instead of {expected:#04x}"
        )))
    }

    /// Each atomic operation leaves the word one higher, so the one of iteration `sequence` finds just that.
    fn check_word(&mut self, buffer: &Buffer, sequence: u64) -> Result<()> {
        let mut bytes = [0; 8];
        buffer.read(sequence, &mut bytes[..self.found.len()]);
        let found = u64::from_le_bytes(bytes);
        let expected = sequence & u64::MAX >> (64 - 8 * self.found.len());
        if found == expected {
            return Ok(());
        }
        Err(corrupt(format!(
            "after {sequence} atomic operations the word is {found:#x} instead of {expected:#x}"
        )))
    }
}

#[cold]
pub fn corrupt(what: String) -> Error {
    Error::new(Status::Io, format!("verification failed: {what}"))
}
