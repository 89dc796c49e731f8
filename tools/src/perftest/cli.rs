//! The command line: UCX's flags with their meanings, and long options for what UCX lacks.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Args, Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use super::catalog::Test;
use crate::values::{bytes, memory_type, transport_named};

/// The most fragments in one message.
pub const MAX_FRAGMENTS: usize = 1 << 16;

const EXAMPLES: &str = "\
Examples:
  ucx_perftest --local -t tag_lat               between two processes on this host
  ucx_perftest                                  a server, which serves one client and exits
  ucx_perftest node7 -t tag_bw -s 1m -n 5000    its client
  ucx_perftest --local -t tag_bw --sweep --plot bw.svg --json > bw.json
  ucx_perftest --local -t am_lat -x tcp -d lo   one transport, without the protocols

UCX_TLS and UCX_NET_DEVICES choose the transport of a protocol-level test.";

/// Measures latency, bandwidth and message rate between two processes.
#[derive(Parser)]
#[command(name = "ucx_perftest", version, args_override_self = true, after_help = EXAMPLES)]
pub struct Cli {
    /// The host that the server runs on. Without it, --local or -l, this process is the server
    #[arg(conflicts_with_all = ["local", "loopback", "bind"])]
    pub server: Option<String>,
    /// Start a peer process on this host, and test against that
    #[arg(long, conflicts_with_all = ["loopback", "bind"])]
    pub local: bool,
    /// Test one worker against itself
    #[arg(short = 'l', conflicts_with = "bind")]
    pub loopback: bool,
    /// The server's TCP port; a server picks a free one for 0
    #[arg(short = 'p', default_value_t = 13337)]
    pub port: u16,
    /// The address that a server listens on [default: all]
    #[arg(long, value_name = "ADDRESS")]
    pub bind: Option<IpAddr>,
    /// Reach the server, or listen, over IPv6
    #[arg(short = '6')]
    pub ipv6: bool,
    /// The CPUs to run on, one for each thread in turn. With --local, the peer's threads follow ours
    #[arg(short = 'c', value_name = "CPU,...", value_delimiter = ',', action = clap::ArgAction::Set)]
    pub cpus: Vec<usize>,
    /// Run each line of a file: a name, then test options. Several files run every combination
    #[arg(short = 'b', value_name = "FILE")]
    pub batches: Vec<PathBuf>,
    /// Run the test at sizes that double from MIN to MAX
    #[arg(long, value_name = "MIN:MAX", num_args = 0..=1, default_missing_value = "8:4m", value_parser = sweep)]
    pub sweep: Option<Sizes>,
    /// Serve the process that started this one.
    #[arg(long, hide = true)]
    pub peer: bool,

    #[command(flatten)]
    pub test: TestArgs,
    #[command(flatten)]
    pub output: OutputArgs,
}

/// What a line of a batch file can set too.
#[derive(Parser)]
#[command(args_override_self = true, about = None, long_about = None)]
#[command(next_help_heading = "Test options")]
pub struct TestArgs {
    /// The test to run
    #[arg(short = 't', ignore_case = true)]
    pub test: Option<Test>,
    /// The message's size, or the sizes of its fragments, as in 8k or 16,48 or 1024:16 (16 fragments)
    #[arg(short = 's', value_name = "SIZE,...", default_value = "8", value_parser = fragments)]
    pub fragments: Sizes,
    /// How many iterations to time, or 0 to go on until stopped [default: 1000000, and fewer in a sweep]
    #[arg(short = 'n', value_name = "COUNT")]
    pub iterations: Option<u64>,
    /// How many iterations to run before those [default: a tenth as many, up to 10000]
    #[arg(short = 'w', value_name = "COUNT")]
    pub warmup: Option<u64>,
    /// How many operations may be under way [default: 32 for bandwidth and rate, otherwise 1]
    #[arg(short = 'O', value_name = "COUNT")]
    pub window: Option<usize>,
    /// Check every payload and every fetched value, which takes time
    #[arg(long)]
    pub verify: bool,
    /// The percentile of latency to show
    #[arg(short = 'R', value_name = "RANK", default_value_t = 50.0)]
    pub rank: f64,
    /// How the data is laid out: the sender's, and after a comma the receiver's
    #[arg(short = 'D', value_name = "LAYOUT", value_delimiter = ',', ignore_case = true)]
    #[arg(action = clap::ArgAction::Set)]
    pub layouts: Vec<Layout>,
    /// The distance from the start of one fragment to that of the next [default: no gaps]
    #[arg(short = 'i', value_name = "SIZE", value_parser = bytes)]
    pub stride: Option<usize>,
    /// The header of an active message: besides -s in ucp_am_* [0], within it with -D zcopy [8]
    #[arg(short = 'H', value_name = "SIZE", value_parser = bytes)]
    pub header: Option<usize>,
    /// Leave the target of a one-sided test idle
    #[arg(short = 'o')]
    pub idle_target: bool,
    /// Register memory on demand, where the device can
    #[arg(short = 'B')]
    pub on_demand: bool,
    /// The memory that is sent from, and after a comma that which is received into: host, cuda or cuda-managed.
    /// It is on the first GPU that CUDA_VISIBLE_DEVICES leaves
    #[arg(short = 'm', value_name = "TYPE", value_delimiter = ',', value_parser = memory_type)]
    pub memory: Vec<ucp::MemoryType>,

    /// How many threads run the test, each with a worker of its own. A server lets its client have this many, or
    /// four for each CPU if that is more
    #[arg(short = 'T', value_name = "COUNT", default_value = "1", value_parser = threads, help_heading = PROTOCOL)]
    pub threads: usize,
    /// Which threads may use a worker
    #[arg(short = 'M', value_name = "LEVEL", default_value = "single", ignore_case = true, help_heading = PROTOCOL)]
    pub thread_level: ThreadLevel,
    /// Receive with a tag mask that matches anything
    #[arg(short = 'C', help_heading = PROTOCOL)]
    pub wildcard: bool,
    /// Probe for each tagged message, so that it arrives before its receive
    #[arg(short = 'U', help_heading = PROTOCOL)]
    pub unexpected: bool,
    /// How a stream is read
    #[arg(short = 'r', value_name = "MODE", default_value = "recv", ignore_case = true, help_heading = PROTOCOL)]
    pub stream_mode: StreamMode,
    /// Make the context with the wakeup feature
    #[arg(short = 'I', help_heading = PROTOCOL)]
    pub wakeup: bool,
    /// How to wait
    #[arg(short = 'E', value_name = "MODE", default_value = "poll", ignore_case = true, help_heading = PROTOCOL)]
    pub wait_mode: WaitMode,
    /// Use endpoints that report a peer's failure. rucx has no other kind
    #[arg(short = 'e', help_heading = PROTOCOL)]
    error_handling: bool,
    /// Copy each active message's data to the receiver's own buffer
    #[arg(short = 'y', help_heading = PROTOCOL)]
    pub copy_out: bool,
    /// Pass each buffer's region along with it
    #[arg(short = 'z', help_heading = PROTOCOL)]
    pub pass_region: bool,

    /// The transport: self, shm, tcp, rc_verbs, ud_verbs, or a name that UCX has for one
    #[arg(short = 'x', value_parser = transport, help_heading = TRANSPORT)]
    pub transport: Option<String>,
    /// Its device, as `ucx_info -d` names it [default: the first]. A server's own -d wins over its client's
    #[arg(short = 'd', help_heading = TRANSPORT)]
    pub device: Option<String>,
    /// How many messages of am_bw may be under way, unless -O says
    #[arg(short = 'W', value_name = "COUNT", default_value_t = 127, help_heading = TRANSPORT)]
    pub message_window: usize,
    /// How background work is done, in UCX's words. Here each mode is a thread that takes mutexes
    #[arg(short = 'A', value_name = "MODE", help_heading = TRANSPORT, ignore_case = true)]
    #[arg(value_parser = ["thread_mutex", "thread_spinlock", "thread", "signal"])]
    async_mode: Option<String>,

    #[arg(short = 'a', short_aliases = ['L', 'F', 'Y'], hide = true, value_name = "VALUE")]
    #[arg(value_parser = lacking("operations that GPU kernels start, which -a, -L, -F and -Y are for"))]
    accelerator: Option<()>,
    #[arg(short = 'K', hide = true, value_name = "PORT", value_parser = lacking("set-up over MAD; use a host name"))]
    mad_port: Option<()>,
    #[arg(short = 'g', short_alias = 'G', long = "daemon-local", alias = "daemon-remote", hide = true)]
    #[arg(value_name = "ADDRESS", value_parser = lacking("offload daemon, which -g and -G are for"))]
    daemon: Option<()>,
}

const PROTOCOL: &str = "Protocol-level tests";
const TRANSPORT: &str = "Transport-level tests";

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Show only final results
    #[arg(short = 'f')]
    pub final_only: bool,
    /// Print CSV
    #[arg(short = 'v', conflicts_with = "json")]
    pub csv: bool,
    /// Print JSON, which --compare can read later
    #[arg(long)]
    pub json: bool,
    /// Separate thousands in tables
    #[arg(short = 'N')]
    pub thousands: bool,
    /// Show the transport, device and protocol that were used
    #[arg(short = 'X')]
    pub route: bool,
    /// Draw latency and bandwidth over size
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    /// Show the change since the results that --json printed into FILE
    #[arg(long, value_name = "FILE")]
    pub compare: Option<PathBuf>,
    /// Print no error messages
    #[arg(short = 'q')]
    pub quiet: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "lower")]
pub enum Layout {
    /// Protocol level: one buffer (the default)
    Contig,
    /// Protocol level: the fragments of -s
    Iov,
    /// Transport level: copied (the default where the size allows)
    Short,
    /// Transport level: copied from the fragments of -s
    ShortIov,
    /// Transport level: the same as short
    Bcopy,
    /// Transport level: straight from registered memory
    Zcopy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub enum StreamMode {
    /// Into the receiver's buffer
    Recv,
    /// In the library's buffers, as the bytes come
    RecvData,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum WaitMode {
    /// Make progress in a loop
    Poll,
    /// Sleep on the worker's descriptor, which implies -I
    Sleep,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ThreadLevel {
    /// One thread, so no lock is taken
    #[default]
    Single,
    /// One thread at a time, so no lock is taken
    Serialized,
    /// Any thread, so each call takes the worker's lock
    Multi,
}

impl fmt::Display for ThreadLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no level is hidden").get_name())
    }
}

/// A list of sizes that one argument gives.
#[derive(Clone)]
pub struct Sizes(pub Vec<usize>);

fn fragments(text: &str) -> Result<Sizes, String> {
    let mut sizes = Vec::new();
    for item in text.split(',') {
        let (size, count) = item.split_once(':').unwrap_or((item, "1"));
        if size.len() == 3 && size.starts_with('0') && size.parse::<u16>().is_ok() {
            return Err("a comma separates fragments, not thousands".into());
        }
        let count =
            count.trim().parse().ok().filter(|count| (1..=MAX_FRAGMENTS - sizes.len()).contains(count));
        let count = count.ok_or_else(|| format!("a message has from 1 to {MAX_FRAGMENTS} fragments"))?;
        sizes.extend(std::iter::repeat_n(bytes(size)?, count));
    }
    Ok(Sizes(sizes))
}

fn sweep(text: &str) -> Result<Sizes, String> {
    let (min, max) = text.split_once(':').ok_or("it takes two sizes, as in 8:4m")?;
    let (min, max) = (bytes(min)?, bytes(max)?);
    if min == 0 || min > max {
        return Err("MIN has to be at least 1, and no more than MAX".into());
    }
    Ok(Sizes(std::iter::successors(Some(min), |&size| (size < max).then(|| max.min(size * 2))).collect()))
}

fn transport(text: &str) -> Result<String, String> {
    transport_named(text).map(|transport| transport.name().to_owned())
}

fn threads(text: &str) -> Result<usize, String> {
    if text.contains(':') {
        return Err("rucx has no GPU kernels, whose blocks the number after the colon counts".into());
    }
    text.parse().map_err(|_| "it takes a number of threads".into())
}

/// Refuses a flag of UCX's that is for something which rucx does not have.
fn lacking(what: &'static str) -> impl Fn(&str) -> Result<(), String> + Clone {
    move |_| Err(format!("rucx has no {what}"))
}
