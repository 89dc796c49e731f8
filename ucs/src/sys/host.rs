//! Which machine and namespaces this process is in, what it is short of, and secrets from its kernel.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;

use rustix::process::{Resource, getrlimit};
use rustix::rand::{GetRandomFlags, getrandom};

/// What two processes compare to learn how near they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Locality {
    /// Equal on one running kernel.
    pub boot: u128,
    /// Equal where process ids mean the same.
    pub pid_namespace: u64,
    /// Equal where loopback and abstract sockets are shared.
    pub net_namespace: u64,
}

impl Locality {
    /// Whether it is in any PID namespace but the host's own, as in a container.
    pub fn is_contained(&self) -> bool {
        /// The kernel gives the first one this number.
        const HOSTS: u64 = 0xefff_fffc;
        ![0, HOSTS].contains(&self.pid_namespace)
    }

    /// Where the calling thread is. Without `/proc`, the host's name stands in for the boot id.
    pub fn here() -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .ok()
            .and_then(|text| u128::from_str_radix(&text.trim().replace('-', ""), 16).ok())
            .unwrap_or_else(|| {
                name().bytes().fold(0, |id, byte| id.wrapping_mul(257).wrapping_add(byte.into()))
            });
        Self { boot, pid_namespace: namespace("pid"), net_namespace: namespace("net") }
    }
}

/// A number for the calling thread's namespace of this kind, such as `ipc`, or 0 without `/proc`.
pub fn namespace(kind: &str) -> u64 {
    fs::metadata(format!("/proc/thread-self/ns/{kind}")).map_or(0, |file| file.ino())
}

/// A number that is equal for this kernel's processes that share a PID namespace and their cgroups, so that the end of
/// a container or a job step takes all of them or none. `None` without `/proc`.
pub fn container() -> Option<u64> {
    // The paths are relative to the cgroup namespace. A kernel without cgroups has no such file.
    let place = (namespace("pid"), namespace("cgroup"), fs::read("/proc/self/cgroup").unwrap_or_default());
    (place.0 != 0).then(|| BuildHasherDefault::<DefaultHasher>::new().hash_one(place))
}

/// This host's name.
pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Whether half of this process's descriptors were in use when it opened `newest`, which got the lowest free number.
pub fn is_short_of_descriptors(newest: impl AsFd) -> bool {
    getrlimit(Resource::Nofile).current.is_some_and(|limit| newest.as_fd().as_raw_fd() as u64 >= limit / 2)
}

/// Bytes that nobody can guess.
///
/// # Panics
/// If the kernel refuses `getrandom`.
pub fn secret<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        filled += rustix::io::retry_on_intr(|| getrandom(&mut bytes[filled..], GetRandomFlags::empty()))
            .expect("the kernel gives random bytes");
    }
    bytes
}
