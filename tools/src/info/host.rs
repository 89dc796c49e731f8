//! What the kernel says of this host: `-s` and `-T`. And `-M`, which measures its memory.

use std::fs;
use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_getres};
use ucs::config::Size;

use super::section::Section;

pub const RDMA_DEVICES: &str = "/sys/class/infiniband";
const NODES: &str = "/sys/devices/system/node";
/// How long each size is copied for.
const COPY_TIME: Duration = Duration::from_millis(20);

/// The contents of a file of the kernel's, if it is there.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The names in a folder, in order. A folder that is not there has none.
pub fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()));
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    names
}

pub fn system() -> Section {
    let cpuinfo = read("/proc/cpuinfo").unwrap_or_default();
    // x86-64 has the first name of each pair, and aarch64 the second.
    let cpu = |keys: [&str; 2]| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| keys.contains(&key.trim())).map_or("unknown", |(_, value)| value.trim())
    };
    let (totals, page) = (rustix::system::sysinfo(), rustix::param::page_size());
    let memory = totals.totalram as usize * totals.mem_unit as usize;
    let resolution = clock_getres(ClockId::Monotonic).tv_nsec;
    let product = read("/sys/devices/virtual/dmi/id/product_name");
    Section::titled("System")
        .fact("host", "Host", ucs::sys::host::name())
        .fact("product", "Product name", product.as_deref().unwrap_or("unknown"))
        .fact("kernel", "Kernel", rustix::system::uname().release().to_string_lossy())
        .fact("cpu_vendor", "CPU vendor", cpu(["vendor_id", "CPU implementer"]))
        .fact("cpu_model", "CPU model", cpu(["model name", "CPU part"]))
        .fact("cpus", "Usable CPUs", std::thread::available_parallelism().map_or(1, usize::from))
        .shown("memory_bytes", memory, "Memory", format_args!("{} MiB", memory >> 20))
        .shown("page_bytes", page, "Page size", Size(page))
        .shown("timer_resolution_ns", resolution, "Timer resolution", format_args!("{resolution} ns"))
}

pub fn topology() -> Section {
    let nodes = names(NODES).into_iter().filter_map(|name| {
        let number: u32 = name.strip_prefix("node")?.parse().ok()?;
        let (cpus, distances) =
            (read(format!("{NODES}/{name}/cpulist"))?, read(format!("{NODES}/{name}/distance"))?);
        let line = format!("  node {number}: CPUs {cpus}; distance to each node: {distances}");
        let distances = Vec::from_iter(distances.split_whitespace().filter_map(|it| it.parse::<u32>().ok()));
        Some(
            Section::default()
                .comment(line)
                .value("node", number)
                .value("cpus", cpus)
                .value("distances", distances),
        )
    });
    let devices = ["/sys/class/net", RDMA_DEVICES].into_iter().flat_map(|class| {
        names(class).into_iter().filter_map(move |name| {
            let path = fs::canonicalize(format!("{class}/{name}/device")).ok()?;
            let bus = path.file_name()?.to_string_lossy().into_owned();
            // A device that is not itself on a PCI bus, as a virtio one is not, has the node of its parent.
            let node = path.ancestors().find_map(|folder| read(folder.join("numa_node")));
            let node = node.and_then(|node| node.parse::<u32>().ok());
            let place = node.map_or("on no particular node".into(), |node| format!("on node {node}"));
            let section = Section::default().comment(format_args!("  {name}: {bus}, {place}"));
            Some(section.value("device", name).value("bus_address", bus).value("node", node))
        })
    });
    Section::titled("System topology").list("nodes", nodes).list("devices", devices)
}

pub fn copy_bandwidth() -> Section {
    let rows = (12..=26).step_by(2).map(|power| {
        let size = 1_usize << power;
        let (source, mut target) = (vec![1_u8; size], vec![2_u8; size]);
        let (start, mut copied) = (Instant::now(), 0);
        while copied == 0 || start.elapsed() < COPY_TIME {
            // At least a mebibyte between two readings of the clock.
            for _ in 0..(1_usize << 20).div_ceil(size) {
                black_box(&mut target).copy_from_slice(black_box(&source));
                copied += size;
            }
        }
        let rate = copied as f64 / f64::from(1 << 20) / start.elapsed().as_secs_f64();
        Section::default().value("bytes", size).shown(
            "mib_s",
            rate,
            &Size(size).to_string(),
            format_args!("{rate:.0} MiB/s"),
        )
    });
    Section::titled("Memory copy bandwidth").list("sizes", rows)
}
