//! How near a device is to this process and to another device, from sysfs.
//!
//! What sysfs does not say counts as near, so a missing file never rules a device out.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::{env, fs, process};

use rustix::thread::{CpuSet, sched_getaffinity};

/// Launchers give each process its rank on its host in one of these. Those that run under another come first.
const LOCAL_RANK_VARIABLES: [&str; 6] = [
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
];
/// The distance that ACPI gives from a NUMA node to itself.
const SAME_NODE: u32 = 10;

/// A host's NUMA nodes and PCI devices, and where a process runs among them.
#[derive(Clone, Debug)]
pub struct Topology {
    sysfs: PathBuf,
    /// By rising number, which is the order of each one's distances.
    nodes: Vec<Node>,
    local_rank: usize,
}

#[derive(Clone, Debug)]
struct Node {
    number: usize,
    distances: Vec<u32>,
    /// Whether the process may run on one of its processors.
    is_ours: bool,
}

/// Where a device is plugged in.
#[derive(Clone, Debug)]
pub struct PciDevice {
    /// Its folder, which lies in that of each bridge above it.
    path: PathBuf,
    node: Option<usize>,
}

/// How far apart two devices are. The lowest is the nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciDistance {
    between_nodes: u32,
    /// It grows with each bridge that both are behind.
    shared_path: Reverse<usize>,
}

impl Topology {
    /// This host, as the calling thread sees it. Without a launcher, the process's id stands in for its rank.
    pub fn here() -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cpus = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)));
        let rank = LOCAL_RANK_VARIABLES.into_iter().find_map(|name| env::var(name).ok()?.parse().ok());
        Self::read("/sys".as_ref(), &cpus, rank.unwrap_or(process::id() as usize))
    }

    /// The host that the tree at `sysfs` describes, for a process that may run on `cpus`.
    pub fn read(sysfs: &Path, cpus: &[usize], local_rank: usize) -> Self {
        let node = |entry: fs::DirEntry| {
            let number = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            let text = |file| fs::read_to_string(entry.path().join(file)).unwrap_or_default();
            let distances = text("distance").split_whitespace().map_while(|it| it.parse().ok()).collect();
            Some(Node { number, distances, is_ours: lists_any(&text("cpulist"), cpus) })
        };
        let entries = fs::read_dir(sysfs.join("devices/system/node")).into_iter().flatten().flatten();
        let mut nodes = Vec::from_iter(entries.filter_map(node));
        nodes.sort_unstable_by_key(|node| node.number);
        Self { sysfs: sysfs.into(), nodes, local_rank }
    }

    /// The RDMA card called `name`, unless it is on no PCI bus.
    pub fn card(&self, name: &str) -> Option<PciDevice> {
        self.device(&format!("class/infiniband/{name}/device"))
    }

    /// The device at a PCI address such as `0000:3B:00.0`.
    pub fn at(&self, address: &str) -> Option<PciDevice> {
        self.device(&format!("bus/pci/devices/{}", address.to_ascii_lowercase()))
    }

    fn device(&self, link: &str) -> Option<PciDevice> {
        let path = fs::canonicalize(self.sysfs.join(link)).ok()?;
        // A subfunction lies in the folder of its PCI function. The file holds -1 where the firmware names no node.
        let node = path.ancestors().find_map(|folder| fs::read_to_string(folder.join("numa_node")).ok())?;
        Some(PciDevice { node: node.trim().parse().ok(), path })
    }

    /// The NUMA distance to `device` from the nearest node that the process may run on.
    pub fn distance_to(&self, device: &PciDevice) -> u32 {
        let ours = self.nodes.iter().filter(|node| node.is_ours);
        ours.map(|node| self.between_nodes(Some(node.number), device.node)).min().unwrap_or(SAME_NODE)
    }

    /// How far apart two devices are.
    pub fn between(&self, one: &PciDevice, other: &PciDevice) -> PciDistance {
        let shared = one.path.iter().zip(&other.path).take_while(|(one, other)| one == other).count();
        PciDistance { between_nodes: self.between_nodes(one.node, other.node), shared_path: Reverse(shared) }
    }

    fn between_nodes(&self, from: Option<usize>, to: Option<usize>) -> u32 {
        let position = |number| self.nodes.iter().position(|node| Some(node.number) == number);
        let distance = || self.nodes[position(from)?].distances.get(position(to)?).copied();
        distance().unwrap_or(SAME_NODE)
    }

    /// Which of `count` equal devices this process takes, so that the host's ranks are spread over them.
    ///
    /// It goes by the sum of the rank's digits in base `count`. The last digit alone would leave half of a socket's cards
    /// unused where ranks are dealt to two sockets in turn.
    pub fn share_of(&self, count: usize) -> usize {
        if count < 2 {
            return 0;
        }
        let higher = |&rest: &usize| (rest >= count).then_some(rest / count);
        std::iter::successors(Some(self.local_rank), higher).map(|rest| rest % count).sum::<usize>() % count
    }
}

/// Whether a list such as `0-15,32-47` has one of `cpus`.
fn lists_any(list: &str, cpus: &[usize]) -> bool {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).any(|range| cpus.iter().any(|cpu| range.contains(cpu)))
}
