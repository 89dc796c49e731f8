//! What the kernel says of this host: `-s` and `-T`.

use std::fs;

use rustix::time::{ClockId, clock_getres};
use ucs::config::Size;

use super::section::Section;
use super::sysfs::{RDMA_DEVICES, names, read};

const NODES: &str = "/sys/devices/system/node";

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
