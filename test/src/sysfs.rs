//! Made-up sysfs trees, laid out as Linux lays out its NUMA nodes, PCI devices and RDMA cards.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, process};

use ucs::sys::topology::Topology;

/// A tree, which is removed when this is dropped.
#[derive(Debug)]
pub struct Sysfs(PathBuf);

impl Sysfs {
    /// Two sockets and no devices. The first has processors 0 to 15 and 32 to 47, and the second the others up to 63.
    pub fn two_sockets() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("rucx-sysfs-{}-{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let sysfs = Self(env::temp_dir().join(name));
        _ = fs::remove_dir_all(&sysfs.0);
        for (node, cpus, distances) in [(0, "0-15,32-47", "10 21"), (1, "16-31,48-63", "21 10")] {
            sysfs.write(&format!("devices/system/node/node{node}/cpulist"), cpus);
            sysfs.write(&format!("devices/system/node/node{node}/distance"), distances);
        }
        sysfs
    }

    /// The same with eight cards, `{prefix}0` to `{prefix}7`, of which the first four are on the first socket. Each shares a
    /// PCI switch with a GPU, and two such switches share another. The GPUs are on buses `f0` to `f7`, starting beside card
    /// `first_gpu`.
    pub fn eight_cards_and_gpus(prefix: &str, first_gpu: usize) -> Self {
        let sysfs = Self::two_sockets();
        for slot in 0..8 {
            let (node, root, port) = (slot as i32 / 4, slot / 2, slot % 2);
            let outer = format!("pci0000:{root}0/0000:{root}0:01.0/0000:{root}1:00.0/0000:{root}2:0{port}.0");
            let switch = format!("{outer}/0000:a{slot}:00.0");
            let card = format!("{switch}/0000:b{slot}:00.0/0000:c{slot}:00.0");
            sysfs.add_card(&format!("{prefix}{slot}"), &card, node);
            sysfs.add_device(
                &format!("{switch}/0000:b{slot}:01.0/0000:f{}:00.0", (slot + 8 - first_gpu) % 8),
                node,
            );
        }
        sysfs
    }

    /// Adds an RDMA card at `path` under `devices`, on NUMA `node`, which is -1 for none.
    pub fn add_card(&self, name: &str, path: &str, node: i32) {
        self.add_device(path, node);
        self.link(&format!("devices/{path}/infiniband/{name}/device"), &format!("devices/{path}"));
        self.link(&format!("class/infiniband/{name}"), &format!("devices/{path}/infiniband/{name}"));
    }

    /// The host as a process sees it that has `local_rank` and may run on `cpus`.
    pub fn seen_by(&self, local_rank: usize, cpus: impl IntoIterator<Item = usize>) -> Topology {
        Topology::read(&self.0, &Vec::from_iter(cpus), local_rank)
    }

    fn add_device(&self, path: &str, node: i32) {
        self.write(&format!("devices/{path}/numa_node"), &node.to_string());
        let address = path.rsplit('/').next().unwrap_or(path);
        self.link(&format!("bus/pci/devices/{address}"), &format!("devices/{path}"));
    }

    fn write(&self, path: &str, line: &str) {
        fs::write(self.prepare(path), format!("{line}\n")).expect("a file of our own");
    }

    fn link(&self, path: &str, target: &str) {
        symlink(self.0.join(target), self.prepare(path)).expect("a link of our own");
    }

    fn prepare(&self, path: &str) -> PathBuf {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().unwrap_or(Path::new("/"))).expect("a folder of our own");
        path
    }
}

impl Drop for Sysfs {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}
