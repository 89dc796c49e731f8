//! The settings of `ud_verbs`.

use std::time::Duration;

use ucs::config::Auto;

ucs::options! {
    /// The settings of `ud_verbs`.
    pub struct Options {
        /// How many receive buffers, each of one MTU, an interface keeps posted for all its peers together.
        /// Datagrams that arrive when none is left are lost, and sent again.
        pub receive_queue: u32 = ("UD_RX_QUEUE_LEN", "1024"),
        /// How many datagrams can wait for the device to send them.
        pub send_queue: u32 = ("UD_TX_QUEUE_LEN", "256"),
        /// The most buffers, of 4 KiB each, that hold copied messages until they are acknowledged.
        /// When all are taken, each peer can still have four packets on their way.
        pub send_buffers: usize = ("UD_TX_MAX_BUFS", "4096"),
        /// How long a peer may go without answering on ud_verbs. With auto, UCX_PEER_TIMEOUT.
        pub timeout: Auto<Duration> = ("UD_TIMEOUT", "auto"),
        /// The least time to wait for an acknowledgement before asking the peer what it lacks.
        /// Above this, the wait follows the measured round-trip time.
        pub min_wait: Duration = ("UD_MIN_ACK_WAIT", "2ms"),
        /// The share of outgoing datagrams to drop on purpose, from 0 to below 1, to try a job under loss.
        pub drop_rate: f64 = ("UD_DROP_RATE", "0"),
    }
}
