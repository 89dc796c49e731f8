//! The process that started this one and its peers.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::{env, fs, process};

/// Launchers give each process its rank in one of these. Those that run under another come first.
const RANK_VARIABLES: [&str; 6] =
    ["LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID", "SLURM_PROCID"];
/// The inode that Linux gives the host's own PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;

/// The nearest process from which the job's processes on this host descend, as far as can be told.
///
/// That is the parent, unless it was started with this process's rank: then it is a wrapper, and its own parent is
/// looked at. An init process has everything below it, so the answer is then the last process before that, which may
/// be this one. Process 1 of a container does count if it has given this process a rank.
pub fn find() -> u32 {
    let rank = RANK_VARIABLES
        .into_iter()
        .find_map(|name| Some([name.as_bytes(), b"=", env::var_os(name)?.as_bytes()].concat()));
    let is_in_container =
        fs::metadata("/proc/self/ns/pid").is_ok_and(|file| file.ino() != HOST_PID_NAMESPACE);
    let may_be_first = rank.is_some() && is_in_container;
    let (mut found, mut parent) = (process::id(), std::os::unix::process::parent_id());
    while parent != 0 && (parent != 1 || may_be_first) && !is_service_manager(parent) {
        found = parent;
        if !rank.as_ref().is_some_and(|rank| was_started_with(found, rank)) {
            break;
        }
        parent = parent_of(found).unwrap_or(0);
    }
    found
}

/// Besides being process 1, systemd runs once for each user, above all of that user's services.
fn is_service_manager(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"systemd\n")
}

fn was_started_with(pid: u32, setting: &[u8]) -> bool {
    fs::read(format!("/proc/{pid}/environ"))
        .is_ok_and(|all| all.split(|&byte| byte == 0).any(|it| it == setting))
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
}
