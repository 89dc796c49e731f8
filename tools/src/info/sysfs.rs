//! Reads the kernel's files under `/sys` and `/proc`, any of which may be missing.

use std::fs;
use std::path::Path;

pub const RDMA_DEVICES: &str = "/sys/class/infiniband";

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
