//! The settings of `rc_verbs`, and what they come to on a given device.
//!
//! Whatever is set, the sizes fit the device, and the completion queue has room for every work request.

use std::ops::RangeInclusive;
use std::time::Duration;

use ucs::config::{Auto, Size};
use ucs::{Error, Result, Status};

use super::credits::MAX_WINDOW;
use super::receive::LEAST_SHARE;
use crate::ib::port::Port;
use crate::ib::verbs::RetryPolicy;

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
        /// How long the card waits before it sends an unanswered packet again. With auto, 1s, or less if the retries
        /// would take over half of UCX_PEER_TIMEOUT.
        pub timeout: Auto<Duration> = ("RC_TIMEOUT", "auto"),
        /// How often the card sends an unanswered packet again before its connection fails, up to 7.
        pub retry_count: u32 = ("RC_RETRY_COUNT", "7"),
        /// How long a peer's card waits before it sends again a packet that found no receive buffer.
        pub not_ready_pause: Duration = ("RC_RNR_TIMEOUT", "1ms"),
        /// What carries the datagrams that connect two queue pairs. With udp, no RoCE card uses its own. Both ends need the same.
        pub handshake: Handshake = ("RC_HANDSHAKE", "auto"),
    }
}

ucs::choice! {
    /// What carries the datagrams that connect two queue pairs.
    pub enum Handshake {
        /// A datagram queue pair, or UDP on a RoCE card that has none.
        Auto = "auto",
        /// UDP on every RoCE card, between the addresses of the ports' GIDs.
        Udp = "udp",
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
/// the device's retries, unless `UCX_RC_TIMEOUT` gives them more.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub peer_timeout: Duration,
    pub retries: RetryPolicy,
}

impl Timing {
    /// The code of 1.07 s.
    const USUAL_ACK_TIMEOUT: u8 = 18;

    pub fn new(options: &Options, peer_timeout: Duration, is_software: bool) -> Self {
        let peer_timeout = peer_timeout.clamp(Duration::from_millis(20), Duration::from_secs(24 * 60 * 60));
        // Soft-RoCE takes 7 to mean for ever.
        let count = options.retry_count.min(if is_software { 6 } else { 7 });
        let ack_timeout = match options.timeout.fixed() {
            // The code 0 means for ever.
            Some(timeout) => nearest(1..=31, timeout, |code| Duration::from_nanos(4096 << code)),
            None => {
                let one_try = peer_timeout / 2 / (count + 1);
                ((one_try.as_nanos() / 4096).ilog2() as u8).min(Self::USUAL_ACK_TIMEOUT)
            }
        };
        // The longest pause comes after the others, and has the code 0.
        let not_ready_pause = nearest(1..=32, options.not_ready_pause, not_ready_pause) % 32;
        Self { peer_timeout, retries: RetryPolicy { ack_timeout, count: count as u8, not_ready_pause } }
    }

    /// An endpoint that hears nothing from one tick to the next is probed.
    pub fn tick(self) -> Duration {
        self.peer_timeout / 6
    }

    /// How long a handshake goes on without an answer.
    pub fn handshake(self) -> Duration {
        self.peer_timeout * 5 / 6
    }
}

/// The one of `codes` whose `time` is nearest to `wanted`.
fn nearest(codes: RangeInclusive<u8>, wanted: Duration, time: impl Fn(u8) -> Duration) -> u8 {
    codes.min_by_key(|&code| time(code).abs_diff(wanted)).expect("there are codes")
}

/// The pauses are 10, 20, 30, 40, 60, 80, 120 µs and so on.
fn not_ready_pause(code: u8) -> Duration {
    Duration::from_micros(if code == 1 { 10 } else { (20 + 10 * u64::from(code % 2)) << (code / 2 - 1) })
}

#[cfg(test)]
mod tests {
    use ucs::config::Table;

    use super::*;

    #[test]
    fn two_ticks_and_all_retries_fit_in_the_timeout_and_a_lost_packet_costs_at_most_about_a_second() {
        for (milliseconds, is_software) in
            [20, 100, 1000, 3000, 30_000, 3_600_000].into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            let timing = Timing::new(&Options::default(), Duration::from_millis(milliseconds), is_software);
            let one_try = Duration::from_nanos(4096 << timing.retries.ack_timeout);
            let retries = one_try * (u32::from(timing.retries.count) + 1);
            assert!(timing.tick() * 2 + retries < timing.peer_timeout && one_try.as_millis() < 1100);
            assert!(retries * 4 > timing.peer_timeout || one_try.as_secs() == 1);
        }
        assert_eq!(Timing::new(&Options::default(), Duration::ZERO, false).retries.ack_timeout, 8);
    }

    #[test]
    fn any_time_gets_the_nearest_code_that_does_not_mean_for_ever() {
        for (time, codes) in
            [("0s", (1, 1)), ("30us", (3, 3)), ("1ms", (8, 13)), ("490ms", (17, 31)), ("100000s", (31, 0))]
        {
            let mut options = Options::default();
            ["RC_TIMEOUT", "RC_RNR_TIMEOUT"].into_iter().for_each(|name| options.set(name, time).unwrap());
            let retries = Timing::new(&options, Duration::from_secs(1), false).retries;
            assert_eq!((retries.ack_timeout, retries.not_ready_pause), codes, "{time}");
        }
    }
}
