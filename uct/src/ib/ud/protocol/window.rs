//! The sending half of a connection: packets from their post until their acknowledgement.
//!
//! A message is taken only within the peer's credit, so it can always be delivered without the peer's owner.
//! A packet is sent again only on evidence: something that was sent after it has arrived, and it has not.

use std::collections::VecDeque;
use std::mem;

use ucs::Status;

use super::Sack;
use super::congestion::Congestion;
use super::lazy::Fresh;
use super::notices::{Notice, Notices};
use super::segment::{Fate, Segment, Source};
use super::sequence::{FIRST, WINDOW, widen};
use crate::Token;
use crate::common::reserve;
use crate::ib::ud::device::{Buffer, Ticket};
use crate::ib::ud::wire::Header;

/// How many later packets may overtake one before it counts as lost.
const REORDERING: u64 = 3;

/// The next packet to send.
pub(super) struct Turn<'a> {
    pub segment: &'a mut Segment,
    pub seq: u64,
    pub again: bool,
    pub ack_now: bool,
}

pub(super) struct Window {
    /// The packets from `acked` on.
    queue: VecDeque<Segment>,
    acked: u64,
    /// Those below this have been sent at least once.
    sent: u64,
    /// The peer has room for those below this.
    credit: u64,
    /// Someone waits for the acknowledgement of the packets below this.
    wanted: u64,
    /// The peer has been asked to acknowledge the packets below this.
    asked: u64,
    /// How many in the queue have each fate.
    lost: u32,
    arrived: u32,
    /// How often the oldest packet has been sent again.
    resends: u8,
    /// Packets were given up, so no flush can succeed any more.
    has_lost_data: bool,
    /// Counts transmissions and probes.
    stamp: u64,
    /// The latest ticket of any packet that has left the queue.
    ticket: Ticket,
    flushes: VecDeque<(u64, Token)>,
    /// The posts that have joined a packet which has not been sent, with its number.
    joined: VecDeque<(u64, Token)>,
    congestion: Congestion,
}

impl Fresh for Window {
    const FRESH: Self = Self {
        queue: VecDeque::new(),
        acked: FIRST,
        sent: FIRST,
        credit: FIRST + WINDOW,
        wanted: FIRST,
        asked: FIRST,
        lost: 0,
        arrived: 0,
        resends: 0,
        has_lost_data: false,
        stamp: FIRST,
        ticket: 0,
        flushes: VecDeque::new(),
        joined: VecDeque::new(),
        congestion: Congestion::new(),
    };
    const SHARED: &Self = &Self::FRESH;

    /// Its probes then all have the first stamp, which says nothing about any packet.
    fn is_fresh(&self) -> bool {
        self.end() == FIRST && self.flushes.is_empty()
    }
}

impl Window {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether a packet that was sent has yet to be acknowledged.
    #[inline]
    pub fn is_outstanding(&self) -> bool {
        self.sent > self.acked
    }

    #[inline]
    pub fn acked(&self) -> u64 {
        self.acked
    }

    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    #[inline]
    pub fn resends(&self) -> u8 {
        self.resends
    }

    /// Whether the peer has acknowledged everything that was ever posted.
    pub fn is_delivered(&self) -> bool {
        self.is_empty() && !self.has_lost_data
    }

    /// The number of the next packet to be posted.
    #[inline]
    pub fn end(&self) -> u64 {
        self.acked + self.queue.len() as u64
    }

    /// Whether it holds the packet whose latest transmission has `ticket`.
    pub fn has_ticket(&self, ticket: Ticket) -> bool {
        self.queue.iter().any(|segment| segment.ticket == ticket)
    }

    /// The most notices and buffers that what it holds can give rise to.
    #[inline]
    pub fn notices(&self) -> usize {
        2 * self.queue.len() + self.joined.len() + self.flushes.len()
    }

    /// Whether there is memory for a message of this many packets.
    #[inline]
    pub fn reserve(&mut self, packets: usize) -> bool {
        reserve(&mut self.queue, packets)
    }

    /// Whether it takes a message of this many packets.
    #[inline]
    pub fn has_room(&self, packets: usize) -> bool {
        self.end() + packets as u64 <= self.credit
            && self.queue.len() as u64 - u64::from(self.arrived) < self.congestion.limit()
    }

    /// Takes a message, and cuts it into packets of `room` bytes, which is more than any head.
    #[inline]
    pub fn push(&mut self, mut message: Segment, room: usize) {
        while let Some(body) =
            message.body.filter(|body| usize::from(message.head_len) + body.span.len() > room)
        {
            let head_len = usize::from(mem::take(&mut message.head_len));
            let fragment = |at, len| Some(Buffer { span: body.span.slice(at, len), ..body });
            let cut = room - head_len;
            let front = Segment::new(message.head, head_len, fragment(0, cut), Source::None, Token::NONE);
            self.queue.push_back(Segment {
                flags: Header::MORE,
                unregistered: message.unregistered,
                ..front
            });
            message.body = fragment(cut, body.span.len() - cut);
        }
        let awaited = matches!(message.source, Source::Caller);
        self.queue.push_back(message);
        if awaited {
            self.hurry();
        }
    }

    /// The last packet, if a message of `len` bytes can join it within `room` bytes.
    #[inline]
    pub fn joinable(&mut self, len: usize, room: usize) -> Option<&mut Segment> {
        self.queue.back_mut().filter(|last| last.takes(len, room) && reserve(&mut self.joined, 1))
    }

    /// Adds `len` bytes to the last packet, and completes `token` when that is first sent.
    #[inline]
    pub fn join(&mut self, len: usize, token: Token) {
        self.queue.back_mut().expect("a packet that is joinable").extend(len);
        if token != Token::NONE {
            self.joined.push_back((self.end() - 1, token));
        }
    }

    /// A post that had joined a packet which has now been sent.
    #[inline]
    pub fn next_sent(&mut self) -> Option<Token> {
        self.joined.pop_front_if(|(seq, _)| *seq < self.sent).map(|(_, token)| token)
    }

    /// Asks for everything so far to be acknowledged promptly.
    pub fn hurry(&mut self) {
        self.wanted = self.end();
    }

    /// Completes `token` once everything so far has been acknowledged. False without memory for that.
    pub fn flush(&mut self, token: Token) -> bool {
        let taken = reserve(&mut self.flushes, 1);
        if taken {
            self.flushes.push_back((self.end(), token));
            self.hurry();
        }
        taken
    }

    /// A flush that was posted after the connection had ended with everything delivered.
    pub fn next_late_flush(&mut self) -> Option<Token> {
        std::iter::from_fn(|| self.flushes.pop_front())
            .map(|(_, token)| token)
            .find(|&token| token != Token::NONE)
    }

    #[inline]
    fn flying(&self) -> u64 {
        self.sent - self.acked - u64::from(self.lost + self.arrived)
    }

    /// Whether [`turn`](Self::turn) would give a packet.
    #[inline]
    pub fn has_turn(&self) -> bool {
        (self.lost > 0 || self.sent < self.end()) && self.flying() < self.congestion.limit()
    }

    /// The next packet, which counts as sent: the oldest that is lost, or else a new one.
    #[inline]
    pub fn turn(&mut self) -> Option<Turn<'_>> {
        if !self.has_turn() {
            return None;
        }
        let again = self.lost > 0;
        let seq = if again {
            self.lost -= 1;
            self.acked + self.queue.iter().position(|segment| segment.fate == Fate::Lost)? as u64
        } else {
            self.sent += 1;
            self.sent - 1
        };
        let (limit, unasked) = (self.congestion.limit(), self.asked.max(self.acked));
        let awaited = self.sent == self.end() && self.wanted > unasked;
        let ack_now = again || awaited || self.sent - unasked >= limit / 4 || self.flying() >= limit;
        if ack_now && !again {
            self.asked = self.sent;
        }
        if again && seq == self.acked {
            self.resends = self.resends.saturating_add(1);
        }
        self.stamp += 1;
        let segment = &mut self.queue[(seq - self.acked) as usize];
        (segment.fate, segment.stamp, segment.open) = (Fate::Unknown, self.stamp, false);
        Some(Turn { segment, seq, again, ack_now })
    }

    /// Whether someone waits for an acknowledgement that no packet, sent or to come, asks for.
    #[inline]
    pub fn needs_probe(&self) -> bool {
        self.wanted > self.asked.max(self.acked) && self.sent == self.end()
    }

    /// The stamp for a probe, whose answer will show what was lost of all that has been sent so far.
    pub fn probe(&mut self) -> u32 {
        self.asked = self.sent;
        self.stamp += 1;
        self.stamp as u32
    }

    /// Takes an acknowledgement, and says whether it was news. `None` if it is older than the last, or
    /// acknowledges what was never sent.
    #[inline]
    pub fn acknowledge<G>(&mut self, ack: u32, credit: u16, notices: &mut Notices<G>) -> Option<bool> {
        let ack = Some(widen(ack, self.acked)).filter(|ack| (self.acked..=self.sent).contains(ack))?;
        let (count, credit) = (ack - self.acked, ack + WINDOW.min(credit.into()));
        let news = count > 0 || credit > self.credit;
        self.credit = self.credit.max(credit);
        if count > 0 {
            self.resends = 0;
            self.congestion.acknowledged(count as u32);
            self.retire(count as usize, Ok(0), notices);
        }
        Some(news)
    }

    /// Takes what came with the latest acknowledgement: `sack`, and the stamp of the probe that it answers.
    /// Says whether that was news.
    pub fn select(&mut self, sack: &Sack, echo: Option<u32>) -> bool {
        let before = (self.lost, self.arrived);
        let echo = echo.map(|echo| widen(echo, self.stamp)).filter(|&echo| echo <= self.stamp);
        let mut horizon = echo.unwrap_or(0);
        let sent = ..(self.sent - self.acked) as usize;
        // The first is missing, or it would have been acknowledged.
        for (_, segment) in self.queue.range_mut(sent).enumerate().skip(1).filter(|(at, _)| sack.has(*at)) {
            horizon = horizon.max(segment.stamp + 1 - REORDERING);
            let fate = mem::replace(&mut segment.fate, Fate::Arrived);
            self.lost -= u32::from(fate == Fate::Lost);
            self.arrived += u32::from(fate != Fate::Arrived);
        }
        for (seq, segment) in (self.acked..).zip(self.queue.range_mut(sent)) {
            // If the peer acknowledged the first packet selectively and now lacks it, that is sent again too.
            let doubted = segment.fate == Fate::Arrived && seq == self.acked;
            if (segment.fate == Fate::Unknown || doubted) && segment.stamp < horizon {
                segment.fate = Fate::Lost;
                (self.lost, self.arrived) = (self.lost + 1, self.arrived - u32::from(doubted));
                self.congestion.lost(segment.stamp, self.stamp + 1);
            }
        }
        (self.lost, self.arrived) != before
    }

    /// Gives up on everything, whose posts fail with `status`.
    pub fn abandon<G>(&mut self, status: Status, notices: &mut Notices<G>) {
        self.has_lost_data = !self.is_empty();
        for (_, token) in self.joined.drain(..) {
            notices.after(self.ticket, Notice::Completed(token, Err(status)));
        }
        self.retire(self.queue.len(), Err(status), notices);
        (self.sent, self.asked) = (self.acked, self.acked);
    }

    #[inline]
    fn retire<G>(&mut self, count: usize, result: Result<u64, Status>, notices: &mut Notices<G>) {
        for segment in self.queue.drain(..count) {
            self.lost -= u32::from(segment.fate == Fate::Lost);
            self.arrived -= u32::from(segment.fate == Fate::Arrived);
            self.ticket = self.ticket.max(segment.ticket);
            if let Source::Pool(buffer) = segment.source {
                notices.free_after(self.ticket, buffer);
            }
            if segment.token != Token::NONE {
                notices.after(self.ticket, Notice::Completed(segment.token, result));
            }
        }
        self.acked += count as u64;
        while let Some((_, token)) = self.flushes.pop_front_if(|(end, _)| *end <= self.acked) {
            if token != Token::NONE {
                notices.after(self.ticket, Notice::Completed(token, result));
            }
        }
    }

    /// Frees the memory of a window that is not in use.
    pub fn rest(&mut self) {
        if self.is_empty() && self.flushes.is_empty() {
            (self.queue, self.flushes, self.joined) = Default::default();
        }
    }
}
