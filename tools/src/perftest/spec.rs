//! One measurement, with every default filled in. The client sends it, so both sides run the same.

use serde::{Deserialize, Serialize};
use ucp::MemoryType;
use ucs::Result;

use super::catalog::{Api, Op, Pattern, Test};
use super::cli::{Layout, MAX_FRAGMENTS, StreamMode, TestArgs, ThreadLevel, WaitMode};
use crate::console::refuse;

const MAX_THREADS: usize = 1024;
const MAX_WINDOW: usize = 1 << 16;
/// Far more than any run needs, and few enough that sums and products of them cannot overflow.
const MAX_ITERATIONS: u64 = 1 << 48;
const MAX_BYTES: usize = 1 << 40;
/// With `--verify` each operation under way has a buffer of its own. A default window keeps them within this.
const VERIFIED_BYTES: usize = 64 << 20;

/// Each field is the option of [`TestArgs`] with that name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub test: Test,
    pub fragments: Vec<usize>,
    pub stride: usize,
    pub iterations: u64,
    pub warmup: u64,
    pub window: usize,
    pub threads: usize,
    pub thread_level: ThreadLevel,
    pub verify: bool,
    pub rank: f64,
    pub send_layout: Option<Layout>,
    pub receive_layout: Option<Layout>,
    pub header: usize,
    pub idle_target: bool,
    pub on_demand: bool,
    /// The names of the types that are sent from and received into.
    pub memory: [String; 2],
    pub wildcard: bool,
    pub unexpected: bool,
    pub stream_mode: StreamMode,
    pub wakeup: bool,
    pub sleep: bool,
    pub copy_out: bool,
    pub pass_region: bool,
    pub transport: Option<String>,
    pub device: Option<String>,
}

impl Spec {
    /// The test that `args` describe, or with `swept` the step of a sweep that has this size.
    pub fn new(args: &TestArgs, swept: Option<usize>) -> Result<Self> {
        let Some(test) = args.test else { refuse!("no test was chosen; add one, such as -t tag_lat") };
        if args.layouts.len() > 2 {
            refuse!("-D takes the sender's layout and the receiver's, and no more");
        } else if args.memory.len() > 2 {
            refuse!("-m takes the sender's type of memory and the receiver's, and no more");
        }
        let fragments = swept.map_or_else(|| args.fragments.0.clone(), |size| vec![size]);
        let size = fragments.iter().fold(0, |sum: usize, fragment| sum.saturating_add(*fragment));
        let usual = swept.map_or(1_000_000, |size| ((1 << 30) / size as u64).clamp(100, 100_000));
        let iterations =
            args.iterations.map_or(usual, |count| if count == 0 { MAX_ITERATIONS } else { count });
        // As in UCX, a protocol-level test takes a transport's layout for contig.
        let layout = |&layout| {
            if test.api == Api::Protocol && layout != Layout::Iov { Layout::Contig } else { layout }
        };
        let spec = Self {
            test,
            fragments,
            stride: args.stride.unwrap_or(0),
            iterations,
            warmup: args.warmup.unwrap_or(iterations.div_ceil(10).min(10_000)),
            window: window(args, test, size),
            threads: args.threads,
            thread_level: args.thread_level,
            verify: args.verify,
            rank: args.rank,
            send_layout: args.layouts.first().map(layout),
            receive_layout: args.layouts.get(1).map(layout),
            header: args.header.unwrap_or(if test.api == Api::Transport { size.min(8) } else { 0 }),
            idle_target: args.idle_target,
            on_demand: args.on_demand,
            memory: [args.memory.first(), args.memory.last()]
                .map(|it| it.copied().unwrap_or_default().name().into()),
            wildcard: args.wildcard,
            unexpected: args.unexpected,
            stream_mode: args.stream_mode,
            wakeup: args.wakeup || args.wait_mode == WaitMode::Sleep,
            sleep: args.wait_mode == WaitMode::Sleep,
            copy_out: args.copy_out,
            pass_region: args.pass_region,
            transport: args.transport.clone(),
            device: args.device.clone(),
        };
        spec.check().map(|()| spec)
    }

    /// The length of a message.
    pub fn size(&self) -> usize {
        self.fragments.iter().fold(0, |sum, fragment| sum.saturating_add(*fragment))
    }

    /// The types of memory that are sent from and received into. A name that is not known is the host's.
    pub fn memory_types(&self) -> [MemoryType; 2] {
        self.memory.each_ref().map(|name| MemoryType::named(name).unwrap_or_default())
    }

    /// Whether it names a transport or device, and has a test that takes those from the library's settings.
    pub fn ignores_transport(&self) -> bool {
        self.test.api == Api::Protocol && (self.transport.is_some() || self.device.is_some())
    }

    /// Whether it can be run. A server asks this too, of what its client sent.
    pub fn check(&self) -> Result<()> {
        let (Test { name, op, pattern, .. }, size) = (self.test, self.size());
        if !(1..=MAX_ITERATIONS).contains(&self.iterations) || self.warmup > MAX_ITERATIONS {
            refuse!("-n takes up to {MAX_ITERATIONS} iterations, and -w no more");
        } else if !(1..=MAX_THREADS).contains(&self.threads) {
            refuse!("-T takes from 1 to {MAX_THREADS} threads");
        } else if !(1..=MAX_WINDOW).contains(&self.window) {
            refuse!("-O and -W take from 1 to {MAX_WINDOW} operations");
        } else if !(0.0..=100.0).contains(&self.rank) {
            refuse!("-R takes a percentile from 0 to 100");
        } else if !(1..=MAX_FRAGMENTS).contains(&self.fragments.len()) {
            refuse!("-s takes from 1 to {MAX_FRAGMENTS} fragments");
        } else if size.max(self.header).max(self.stride.saturating_mul(self.fragments.len())) > MAX_BYTES {
            refuse!("a message, with its gaps, can span at most 1 TiB");
        } else if self.stride != 0 && self.fragments.iter().any(|&fragment| fragment > self.stride) {
            refuse!("-i {} is less than a fragment of -s, so the fragments would overlap", self.stride);
        } else if op.is_atomic() && !matches!(self.fragments[..], [4 | 8]) {
            refuse!("{name} works on words, so -s has to be 4 or 8");
        } else if size == 0 && matches!(op, Op::Stream | Op::Put | Op::Get) {
            refuse!("{name} needs at least one byte");
        } else if self.idle_target && (op.is_message() || pattern == Pattern::PingPong) {
            refuse!("-o is for tests in which one side does everything, and {name} needs both");
        } else if op.is_atomic() && self.memory_types()[1] == MemoryType::Cuda {
            refuse!("{name} cannot work on cuda memory, which takes no atomic operations");
        } else if self.memory_types() != [MemoryType::Host; 2]
            && (self.idle_target || self.test.api == Api::Transport)
        {
            refuse!(
                "a GPU's memory may have to be staged, which neither -o nor a transport-level test allows"
            );
        }
        match self.test.api {
            Api::Protocol => Ok(()),
            Api::Transport => self.check_transport_level(),
        }
    }

    fn check_transport_level(&self) -> Result<()> {
        let Test { name, op, .. } = self.test;
        if self.transport.is_none() {
            refuse!("{name} needs a transport, as in -x shm; `ucx_info -d` lists them");
        } else if matches!(self.send_layout, Some(Layout::Contig | Layout::Iov))
            || self.receive_layout.is_some()
        {
            refuse!("for {name}, -D takes one of short, shortiov, bcopy and zcopy");
        } else if self.send_layout == Some(Layout::ShortIov) && op != Op::ActiveMessage {
            refuse!("-D shortiov is only for am_lat and am_bw");
        } else if op.is_atomic() && self.size() != 8 {
            refuse!("devices have only 64-bit atomic operations, so -s has to be 8");
        } else if self.header > self.size() {
            refuse!("-H {} is more than the message's {} bytes, which include it", self.header, self.size());
        } else if self.sleep {
            refuse!("-E sleep is only for protocol-level tests");
        } else if self.thread_level == ThreadLevel::Multi {
            refuse!("-M multi is only for protocol-level tests, since threads cannot share an interface");
        }
        Ok(())
    }
}

fn window(args: &TestArgs, test: Test, size: usize) -> usize {
    let usual = match (test.pattern, test.api, test.op) {
        (Pattern::PingPong, ..) => return 1,
        // Only one at a time has a value that can be foretold.
        _ if args.verify && test.op.fetches() => return 1,
        (Pattern::OneByOne, ..) => 1,
        (Pattern::Flood, Api::Transport, Op::ActiveMessage) => args.message_window,
        (Pattern::Flood, ..) => 32,
    };
    let affordable = if args.verify { (VERIFIED_BYTES / size.max(1)).max(1) } else { usize::MAX };
    args.window.filter(|&window| window > 0).unwrap_or(usual.min(affordable))
}
