//! Whether this host has the processors and memory for a measurement, asked before any of them is taken.

use std::path::Path;
use std::{fs, thread};

use rustix::process::{Resource, getrlimit};
use ucs::Result;

use super::spec::Spec;
use crate::console::refuse;

/// Threads that wait yield their CPU, so a few can share one.
const THREADS_PER_CPU: usize = 4;
/// About what a thread's stack, worker and connection take.
const BYTES_PER_THREAD: u128 = 8 << 20;
/// About what an operation under way takes.
const BYTES_PER_OPERATION: u128 = 512;

/// How much of the host a measurement may take.
#[derive(Clone, Copy)]
pub enum Share {
    /// All of it, for the user who asks.
    Whole,
    /// The same, but a second process takes as much.
    WithPeer,
    /// What can be spared for a client, and in any case this many threads.
    Spare { threads: usize },
}

impl Share {
    /// Refuses `spec`, which has been [checked](Spec::check), if it does not fit.
    pub fn admit(self, spec: &Spec) -> Result<()> {
        if let Self::Spare { threads } = self {
            let cpus = thread::available_parallelism().map_or(1, usize::from);
            let (most, asked) = (threads.max(cpus * THREADS_PER_CPU), spec.threads);
            if asked > most {
                refuse!(
                    "-T {asked} is more than the {most} threads that this server runs on {cpus} CPUs; \
                     start it with -T {asked} to allow that"
                );
            }
        }
        let needed = memory_for(spec);
        let shared = free_memory().into_iter().chain(cgroup_room()).map(|limit| (limit, true));
        for ((room, source), is_shared) in shared.chain(process_room().map(|limit| (limit, false))) {
            let (most, part) = match self {
                Self::Spare { .. } => (room / 2, ", of which a server gives a client half"),
                Self::WithPeer if is_shared => (room / 2, " for both sides"),
                Self::Whole | Self::WithPeer => (room, ""),
            };
            if needed > most.into() {
                refuse!(
                    "the test needs about {} MiB, and this host has {} MiB {source}{part}; lower -s, -T or -O",
                    needed >> 20,
                    room >> 20
                );
            }
        }
        Ok(())
    }
}

/// About how many bytes one side of `spec` takes.
fn memory_for(spec: &Spec) -> u128 {
    let [size, stride, fragments, window, threads] =
        [spec.size(), spec.stride, spec.fragments.len(), spec.window, spec.threads].map(|it| it as u128);
    let slots = if spec.verify { window.next_power_of_two() } else { 1 };
    let buffer =
        slots * (size.max(stride * fragments) + fragments * size_of::<ucs::mem::Span>() as u128 + 64);
    let verifier = if spec.verify { 2 * size } else { 0 };
    threads * (2 * buffer + verifier + window * BYTES_PER_OPERATION + BYTES_PER_THREAD)
}

/// A number of bytes, and what limits them.
type Limit = (u64, &'static str);

/// The number after `key` in the file at `path`, or with no key the first.
fn number_in(path: impl AsRef<Path>, key: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

fn free_memory() -> Option<Limit> {
    number_in("/proc/meminfo", "MemAvailable:").map(|kib| (kib << 10, "available"))
}

/// What the process's limits leave.
fn process_room() -> impl Iterator<Item = Limit> {
    let limits = [
        (Resource::As, "VmSize:", "left under `ulimit -v`"),
        (Resource::Data, "VmData:", "left under `ulimit -d`"),
    ];
    limits.into_iter().filter_map(|(resource, used, source)| {
        let used = number_in("/proc/self/status", used).unwrap_or(0) << 10;
        Some((getrlimit(resource).current?.saturating_sub(used), source))
    })
}

/// What the tightest of its control group and those above it leaves. Cached files count as free.
fn cgroup_room() -> Option<Limit> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let rooms = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, used, cached) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file "),
            "memory" => (
                "/sys/fs/cgroup/memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_inactive_file ",
            ),
            _ => return None,
        };
        let room = |group: &Path| {
            let read = |file, key| number_in(Path::new(root).join(group).join(file), key);
            let used = read(used, "").unwrap_or(0).saturating_sub(read("memory.stat", cached).unwrap_or(0));
            Some(read(limit, "")?.saturating_sub(used))
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(room).min()
    });
    rooms.min().map(|room| (room, "left in its control group"))
}
