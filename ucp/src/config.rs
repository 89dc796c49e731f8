//! Every option of the library: ucp's own, and below them the transports'.

use std::time::Duration;

use ucs::Result;
use ucs::config::{Auto, Size, Table, Value};
use ucs::log::Level;

ucs::choice! {
    /// How the body of a rendezvous message moves.
    pub enum RendezvousScheme {
        /// Whichever costs least.
        Auto = "auto",
        /// The receiver reads the sender's memory.
        Get = "get_zcopy" | "get" | "get_ppln" | "rkey_ptr",
        /// The sender writes the receiver's memory.
        Put = "put_zcopy" | "put" | "put_ppln",
        /// The sender sends it in fragments.
        Copy = "am" | "copy",
    }
}

/// The size from which messages use rendezvous, within a host and between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RendezvousThreshold {
    /// Within a host.
    pub intra: Auto<Size>,
    /// Between hosts.
    pub inter: Auto<Size>,
}

impl From<Auto<Size>> for RendezvousThreshold {
    fn from(size: Auto<Size>) -> Self {
        Self { intra: size, inter: size }
    }
}

impl RendezvousThreshold {
    fn read(text: &str, size_in: fn(&str) -> Option<Auto<Size>>) -> Option<Self> {
        let (mut intra, mut inter, mut both) = (None, None, Auto::Auto);
        let mut items = text.split(',').filter(|item| !item.is_empty()).peekable();
        items.peek()?;
        for item in items {
            match item.split_once(':') {
                None => both = size_in(item.trim())?,
                Some((scope, size)) => match scope.trim().to_ascii_lowercase().as_str() {
                    "intra" => intra = Some(size_in(size.trim())?),
                    "inter" => inter = Some(size_in(size.trim())?),
                    _ => return None,
                },
            }
        }
        Some(Self { intra: intra.unwrap_or(both), inter: inter.unwrap_or(both) })
    }
}

impl Value for RendezvousThreshold {
    fn parse(text: &str) -> Option<Self> {
        Self::read(text, Value::parse)
    }

    fn nearest(text: &str) -> Option<Self> {
        Self::read(text, |size| Value::parse(size).or_else(|| Value::nearest(size)))
    }

    fn print(&self) -> String {
        if self.intra == self.inter {
            self.intra.print()
        } else {
            format!("intra:{},inter:{}", self.intra.print(), self.inter.print())
        }
    }

    fn syntax() -> String {
        format!("{}; or intra:SIZE,inter:SIZE", <Auto<Size>>::syntax())
    }
}

ucs::options! {
    /// The settings of a [`Context`](crate::Context). [`Config::default`] ignores the environment.
    pub struct Config {
        /// The least severe messages that C programs and the tools print.
        pub log_level: Level = ("LOG_LEVEL", "warn"),
        /// Where they print them instead of standard error: stdout, or a file that is appended to. In its name, %h stands
        /// for the host, %p for the process id, %u and %i for the user's name and id, %e for the program, %c for its first
        /// CPU, and %t for the seconds since 1970.
        pub log_file: String = ("LOG_FILE", ""),
        /// Whether to warn of variables that are misspelt, or that set an option of UCX which rucx lacks.
        pub warns_of_unused: bool = ("WARN_UNUSED_ENV_VARS", "y"),
        /// The size from which messages wait for their receive and then move without being buffered.
        pub rendezvous_threshold: RendezvousThreshold = ("RNDV_THRESH", "auto"),
        /// While that is auto, a shorter send than this with UCP_OP_ATTR_FLAG_FAST_CMPL, such as MPI_Send, does not wait.
        pub buffered_threshold: Size = ("RNDV_SEND_NBR_THRESH", "256k"),
        /// How the body of a message that waits moves. A scheme that a transport lacks falls back to am.
        pub rendezvous_scheme: RendezvousScheme = ("RNDV_SCHEME", "auto"),
        /// The size from which a network transport sends straight from the user's memory.
        pub zcopy_threshold: Auto<Size> = ("ZCOPY_THRESH", "auto"),
        /// Has no effect. Clients such as UCXX set it and read it back.
        pub segment_size: Size = ("SEG_SIZE", "8k"),
        /// How many payload bytes one peer endpoint may have waiting here, for tags, streams and inboxes each.
        /// Past that its sends wait, unless this worker waits too and so has to stretch the budget.
        pub unexpected_budget: Size = ("UNEXPECTED_BUDGET", "16m"),
        /// A worker stretches no budget while it holds this much beyond them.
        pub max_unexpected_size: Size = ("MAX_UNEXPECTED_SIZE", "1g"),
        /// How many messages may wait at a worker before it makes its senders wait.
        pub max_unexpected_messages: usize = ("MAX_UNEXPECTED_MESSAGES", "8000000"),
        /// How many endpoints a worker is to expect. With auto, as many as the program says.
        pub expected_endpoints: Auto<usize> = ("NUM_EPS", "auto"),
        /// Whether an endpoint that comes through a listener may use any network. With n, it keeps to the device that its
        /// connection request went through, or to shared memory.
        pub listener_uses_all_devices: bool = ("CM_USE_ALL_DEVICES", "y"),
        /// How many endpoints a worker has, or expects, before new ones start on ud_verbs rather than rc_verbs.
        pub rc_max_endpoints: usize = ("RC_VERBS_MAX_NUM_EPS", "256"),
        /// How many of a worker's endpoints that have started on ud_verbs may be on rc_verbs at a time, because they are
        /// busy or have work for RDMA.
        pub rc_max_on_demand: usize = ("RC_MAX_ON_DEMAND", "64"),
        /// How long a peer may go without answering before it counts as dead.
        pub peer_timeout: Duration = ("PEER_TIMEOUT", "30s"),
        /// Whether endpoints rebuild a network lane that breaks, and go on with nothing lost, unless the program says.
        /// Such an endpoint copies what it sends, and its first send and each flush wait for the peer's answer.
        pub heal: bool = ("HEAL", "n"),
        /// How long an endpoint that heals may go without a lane before it fails.
        pub heal_timeout: Duration = ("HEAL_TIMEOUT", "30s"),
        /// Whether a thread makes progress for a worker that has been away, so that posted work finishes meanwhile.
        pub stand_in: bool = ("STAND_IN", "y"),
        /// How many devices a large message may be striped over.
        pub max_rails: u8 = ("MAX_RNDV_RAILS", "2"),
        /// Whether to print each new endpoint's transport, and the protocol for each size with the reason.
        /// With auto, that is done if UCX_LOG_LEVEL is debug or more. UCX's used, or a glob, counts as y.
        pub proto_info: Auto<bool> = ("PROTO_INFO", "n", |filter| Some((!filter.is_empty()).into())),
        /// Where each worker appends a line of JSON with its traffic when it is destroyed:
        /// stderr, or file:PATH, in which %p and the like are as in UCX_LOG_FILE.
        pub stats_dest: String = ("STATS_DEST", ""),
        /// The settings of pools of registered blocks.
        pub blocks: ucs::mem::BlockOptions,
        /// The transports' settings.
        pub transports: uct::setup::Options,
    }
}

impl Config {
    /// The defaults, overridden by `ucx.conf` files and then by `UCX_*` variables.
    /// A setting that is misspelt, or cannot count as it would in UCX, is logged as a warning.
    ///
    /// # Errors
    /// A bad value that UCX refuses too, or one for an option that UCX lacks; the message names the variable and what it takes.
    #[doc(alias = "ucp_config_read")]
    pub fn from_env() -> Result<Self> {
        let mut config = Self::default();
        ucs::config::load(&mut config, None)?.log();
        Ok(config)
    }

    /// Starts the [log](ucs::log::init) as these settings say. It is for programs to call, not for Rust libraries.
    pub fn start_log(&self) {
        ucs::log::init(self.log_level);
        ucs::log::redirect(&self.log_file);
    }

    /// Sets one option by its variable's name, as in `with("TLS", "sm,self")`.
    ///
    /// # Errors
    /// An unknown name or a bad value.
    #[doc(alias = "ucp_config_modify")]
    pub fn with(mut self, name: &str, value: &str) -> Result<Self> {
        self.set(name, value)?;
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rendezvous_threshold_can_differ_within_and_between_hosts() {
        let threshold = Config::default().with("RNDV_THRESH", "4k, Inter:1m").unwrap().rendezvous_threshold;
        assert_eq!((threshold.intra, threshold.inter), (Auto::Fixed(Size(4096)), Auto::Fixed(Size(1 << 20))));
        assert_eq!(RendezvousThreshold::parse(&threshold.print()), Some(threshold));
        assert_eq!(RendezvousThreshold::parse("intro:4k"), None);
    }
}
