//! Flow control for one connection, in packets. It does no I/O.
//!
//! A peer never has more packets unread here than its window, and once they are all read, it has credit again.

/// One end's account of both directions.
#[derive(Clone, Copy, Debug)]
pub(super) struct Credits {
    /// Packets that we may send.
    available: u16,
    /// What `available` is when the peer has read and returned everything.
    allowed: u16,
    /// Packets that we have read, whose credits have not gone back.
    owed: u16,
    /// What we allow the peer.
    window: u16,
}

/// The peer broke the rules.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Violation;

impl Credits {
    /// Packets that can be unread beyond a window: two that only return credits, and a goodbye or an exit.
    pub const UNCOUNTED: u16 = 3;

    /// We may send `allowed` packets, and the peer `window`.
    pub fn new(allowed: u16, window: u16) -> Self {
        Self { available: allowed, allowed, owed: 0, window }
    }

    pub fn window(&self) -> u16 {
        self.window
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.available > 0
    }

    /// Whether the peer has read every packet that was paid for.
    #[inline]
    pub fn is_all_returned(&self) -> bool {
        self.available == self.allowed
    }

    /// Pays for a packet, after [`can_send`](Self::can_send). Returns the credits for it to carry back.
    #[inline]
    pub fn spend(&mut self) -> u16 {
        self.available -= 1;
        self.repay()
    }

    /// The credits to put in a packet that costs none.
    #[inline]
    pub fn repay(&mut self) -> u16 {
        std::mem::take(&mut self.owed)
    }

    /// Whether enough credits are owed to be worth a packet of their own.
    #[inline]
    pub fn must_repay(&self) -> bool {
        self.owed >= self.window.div_ceil(2)
    }

    /// Takes the credits that a packet carried.
    #[inline]
    pub fn receive(&mut self, credits: u16) -> Result<(), Violation> {
        self.available =
            self.available.checked_add(credits).filter(|&sum| sum <= self.allowed).ok_or(Violation)?;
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
    fn any_traffic_stays_within_the_windows_and_never_sticks() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let windows = [random.u16(1..20), random.u16(1..20)];
            let mut ends = [Credits::new(windows[1], windows[0]), Credits::new(windows[0], windows[1])];
            // For each end: whether each unread packet cost a credit, and the credits in it.
            let mut unread = [VecDeque::new(), VecDeque::new()];
            for _ in 0..500 {
                let us = random.usize(..2);
                if random.bool() {
                    if ends[us].can_send() {
                        unread[1 - us].push_back((true, ends[us].spend()));
                    }
                } else if let Some((counted, credits)) = unread[us].pop_front() {
                    ends[us].receive(credits).unwrap();
                    if counted {
                        ends[us].consume().unwrap();
                    }
                    if ends[us].must_repay() {
                        unread[1 - us].push_back((false, ends[us].repay()));
                    }
                }
                assert!(unread[us].len() < usize::from(windows[us] + Credits::UNCOUNTED));
                assert!(ends[us].can_send() || unread.iter().any(|packets| !packets.is_empty()));
            }
        }
    }

    #[test]
    fn a_peer_cannot_overrun_its_window_or_return_what_it_was_not_paid() {
        let mut credits = Credits::new(2, 1);
        assert_eq!(credits.receive(1), Err(Violation));
        assert_eq!((credits.consume(), credits.consume()), (Ok(()), Err(Violation)));
    }
}
