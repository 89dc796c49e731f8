//! The settings of `rc_verbs`, and what they come to on a given device.
//!
//! Whatever is set, the sizes fit the device, and the completion queue has room for every work request.

use std::time::Duration;

use ucs::config::Size;
use ucs::{Error, Result, Status};

use super::credits::MAX_WINDOW;
use super::receive::LEAST_SHARE;
use crate::ib::port::Port;
use crate::ib::verbs::Connection;

ucs::options! {
    /// The settings of `rc_verbs`. Lengths are lowered to what the device allows.
    pub struct Options {
        /// How many work requests one endpoint can have outstanding.
        pub send_queue_len: u32 = ("RC_TX_QUEUE_LEN", "128"),
        /// How many work requests all the endpoints of an interface can have outstanding.
        pub send_total: u32 = ("RC_TX_CQ_LEN", "4096"),
        /// The size up to which a send should be copied into its work request.
        pub inline: Size = ("RC_TX_MIN_INLINE", "128"),
        /// How many posts to an endpoint go out at once between two polls. Later ones stay incomplete, and
        /// share packets and doorbells. With inf, each goes out at once.
        pub burst: u32 = ("RC_TX_BURST", "8"),
        /// How many receive buffers, of 8 KiB each, an interface's peers share, besides the three that each has.
        pub receive_queue_len: u32 = ("RC_RX_QUEUE_LEN", "384"),
        /// How many receive buffers one peer can fill, up to 511.
        pub window: u16 = ("RC_FC_WND_SIZE", "128"),
    }
}

/// The options, fitted to a device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub send_queue: u32,
    pub send_total: u32,
    pub inline: u32,
    pub burst: u32,
    /// The length of the receive queue, and how much of that is the reserve.
    pub receives: u32,
    pub reserve: u32,
    pub window: u16,
}

impl Sizes {
    /// No queue works with fewer entries.
    const LEAST: u32 = 16;
    /// The receive queue can grow to serve at least so many queue pairs, and two for each peer that is expected.
    const LEAST_QUEUE_PAIRS: usize = 2048;

    pub fn fit(options: &Options, port: &Port, expected_peers: usize) -> Result<Self> {
        let limits = &port.device.limits;
        let fit = |wanted: u32, limit: u32| wanted.max(Self::LEAST).min(limit);
        let queue_pairs = expected_peers.saturating_mul(2).clamp(Self::LEAST_QUEUE_PAIRS, 1 << 24) as u32;
        let wanted = options.receive_queue_len.saturating_add(queue_pairs * u32::from(LEAST_SHARE));
        let receives = fit(wanted, limits.srq_depth.min(limits.cq_depth / 2));
        let send_total = fit(options.send_total, limits.cq_depth - receives);
        let send_queue = fit(options.send_queue_len, limits.queue_depth.min(send_total));
        if receives.min(send_queue) < Self::LEAST {
            let message =
                format!("{} has queues of under {} entries, too short for rc_verbs", port.name, Self::LEAST);
            return Err(Error::new(Status::Unsupported, message));
        }
        let inline = options.inline.0.min(1024) as u32;
        let (reserve, window) =
            (options.receive_queue_len.min(receives / 4), options.window.clamp(1, MAX_WINDOW));
        Ok(Self { send_queue, send_total, inline, burst: options.burst, receives, reserve, window })
    }
}

/// How the time that a peer may stay silent is spent: a third on noticing the silence, and at most half on
/// the device's retries.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub peer_timeout: Duration,
}

impl Timing {
    pub fn new(peer_timeout: Duration) -> Self {
        Self {
            peer_timeout: peer_timeout.clamp(Duration::from_millis(20), Duration::from_secs(24 * 60 * 60)),
        }
    }

    /// An endpoint that hears nothing from one tick to the next is probed.
    pub fn tick(self) -> Duration {
        self.peer_timeout / 6
    }

    /// For [`Connection::ack_timeout`].
    pub fn ack_timeout(self) -> u8 {
        let one_try = self.peer_timeout / 2 / Connection::TRIES.into();
        (one_try.as_nanos() / 4096).ilog2().min(31) as u8
    }

    /// How long a handshake goes on without an answer.
    pub fn handshake(self) -> Duration {
        self.peer_timeout * 5 / 6
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_ticks_and_all_retries_fit_in_the_timeout() {
        for milliseconds in [20, 100, 1000, 3000, 30_000, 3_600_000] {
            let timing = Timing::new(Duration::from_millis(milliseconds));
            let retries = Duration::from_nanos(4096 << timing.ack_timeout()) * Connection::TRIES.into();
            assert!(timing.tick() * 2 + retries < timing.peer_timeout);
            assert!(retries * 4 > timing.peer_timeout);
        }
        assert_eq!(Timing::new(Duration::ZERO).ack_timeout(), 8);
        assert_eq!(Timing::new(Duration::MAX).ack_timeout(), 30);
    }
}
