//! Flow control for one connection, in packets. It does no I/O.
//!
//! A peer never has more packets unread here than its window, and once they are all read, it has credit again.
//! A window grows when its owner says so, and shrinks only by what its peer gives back. It is never under one.

/// The largest window, and so the most that any count in a [`Report`] can be.
pub(super) const MAX_WINDOW: u16 = 511;

/// What a packet says about credits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    /// How many more of its receiver's packets have been read.
    pub returned: u16,
    /// How much its receiver's window has grown.
    pub bonus: u16,
    /// How much its sender's window has shrunk.
    pub given_back: u16,
    /// It took its sender's last credit.
    pub is_last: bool,
    /// Its sender wants some of its receiver's window back.
    pub asks_back: bool,
}

/// One end's account of both directions.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Credits {
    /// Packets that we may send, and those that we have sent and do not know to have been read.
    available: u16,
    unread: u16,
    /// Packets that we have read, whose credits have not gone back.
    owed: u16,
    /// What the peer knows that we allow it, and what it has yet to hear of.
    window: u16,
    bonus: u16,
    /// We have yet to ask for credits back, or to give some.
    must_ask: bool,
    must_give: bool,
}

/// The peer broke the rules.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Violation;

impl Credits {
    /// Packets that can be unread beyond a window: one that only returns credits, and a goodbye or an exit.
    pub const UNCOUNTED: u16 = 2;

    /// We may send `allowed` packets, and the peer `window`.
    pub fn new(allowed: u16, window: u16) -> Self {
        Self { available: allowed.min(MAX_WINDOW), window, ..Self::default() }
    }

    /// What we allow the peer.
    pub fn window(&self) -> u16 {
        self.window + self.bonus
    }

    /// Allows the peer so many `more`, which keep its window within [`MAX_WINDOW`].
    pub fn grow(&mut self, more: u16) {
        self.bonus += more;
    }

    /// Has the peer asked to give back half of the credits that it is not using.
    pub fn ask_back(&mut self) {
        self.must_ask = true;
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.available > 0
    }

    /// Whether the peer has read every packet that was paid for.
    #[inline]
    pub fn is_all_returned(&self) -> bool {
        self.unread == 0
    }

    /// Pays for a packet, after [`can_send`](Self::can_send).
    #[inline]
    pub fn spend(&mut self) -> Report {
        (self.available, self.unread) = (self.available - 1, self.unread + 1);
        let (is_last, mut given_back) = (self.available == 0, 0);
        if !is_last && std::mem::take(&mut self.must_give) {
            given_back = self.available.div_ceil(2);
            self.available -= given_back;
        }
        Report { given_back, is_last, ..self.repay() }
    }

    /// For a packet that costs nothing.
    #[inline]
    pub fn repay(&mut self) -> Report {
        self.window += self.bonus;
        let (returned, bonus) = (std::mem::take(&mut self.owed), std::mem::take(&mut self.bonus));
        Report { returned, bonus, asks_back: std::mem::take(&mut self.must_ask), ..Report::default() }
    }

    /// Whether enough credits are owed to be worth a packet of their own. Two such packets cannot be unread at once.
    #[inline]
    pub fn must_repay(&self) -> bool {
        self.owed > self.window / 2
    }

    /// Whether a window's change is worth an empty packet that is [paid for](Self::spend).
    #[inline]
    pub fn must_speak(&self) -> bool {
        self.must_ask && self.available > 0 || self.must_give && self.available > 1
    }

    /// Takes what a packet has said.
    #[inline]
    pub fn receive(&mut self, report: Report) -> Result<(), Violation> {
        let Report { returned, bonus, given_back, asks_back, .. } = report;
        if returned > self.unread
            || self.available + self.unread + bonus > MAX_WINDOW
            || given_back > 0 && given_back + self.owed >= self.window
        {
            return Err(Violation);
        }
        (self.available, self.unread) = (self.available + returned + bonus, self.unread - returned);
        (self.window, self.must_give) = (self.window - given_back, self.must_give | asks_back);
        Ok(())
    }

    /// Notes that a packet which cost the peer a credit has been read.
    #[inline]
    pub fn consume(&mut self) -> Result<(), Violation> {
        self.owed = self.owed.checked_add(1).filter(|&owed| owed <= self.window).ok_or(Violation)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn any_traffic_stays_within_windows_that_grow_and_shrink_and_never_sticks() {
        let mut shrunk = 0;
        for seed in 0..400 {
            let mut random = fastrand::Rng::with_seed(seed);
            let windows = [random.u16(1..20), random.u16(1..20)];
            let mut ends = [Credits::new(windows[1], windows[0]), Credits::new(windows[0], windows[1])];
            // For each end: whether each unread packet cost a credit, and what it says.
            let mut unread = [VecDeque::<(bool, Report)>::new(), VecDeque::new()];
            for _ in 0..500 {
                let us = random.usize(..2);
                match random.u8(..20) {
                    0 => ends[us].grow(random.u16(..8)),
                    1 | 2 => ends[us].ask_back(),
                    3..11 if ends[us].can_send() => unread[1 - us].push_back((true, ends[us].spend())),
                    _ if let Some((counted, report)) = unread[us].pop_front() => {
                        ends[us].receive(report).unwrap();
                        shrunk += report.given_back;
                        if counted {
                            ends[us].consume().unwrap();
                        }
                        if ends[us].must_speak() {
                            unread[1 - us].push_back((true, ends[us].spend()));
                        } else if ends[us].must_repay() {
                            unread[1 - us].push_back((false, ends[us].repay()));
                        }
                    }
                    _ => {}
                }
                assert!(unread[us].len() < usize::from(ends[us].window() + Credits::UNCOUNTED));
                assert!(ends[us].can_send() || unread.iter().any(|packets| !packets.is_empty()));
            }
        }
        assert!(shrunk > 0);
    }

    #[test]
    fn a_peer_cannot_overrun_its_window_or_return_or_give_what_it_does_not_have() {
        let (mut credits, none) = (Credits::new(2, 1), Report::default());
        for report in [
            Report { returned: 1, ..none },
            Report { bonus: MAX_WINDOW, ..none },
            Report { given_back: 1, ..none },
        ] {
            assert_eq!(credits.receive(report), Err(Violation));
        }
        assert_eq!((credits.consume(), credits.consume()), (Ok(()), Err(Violation)));
    }
}
