//! Where a shard runs: lists of cores, and NUMA nodes.

use std::fs;

use rucx_ps::Result;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::invalid;

/// Binds the calling thread, and so all later ones, to the cores and the memory of `node`, which has to have `cores`.
pub fn bind_to_node(node: usize, cores: &[usize]) -> Result<()> {
    let list = fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist"));
    let list = list.map_err(|error| invalid(format!("no NUMA node {node}: {error}")))?;
    if list.trim().is_empty() {
        return Err(invalid(format!("NUMA node {node} has no cores")));
    }
    let mut set = CpuSet::new();
    core_list(&list)?.into_iter().for_each(|core| set.set(core));
    if let Some(core) = cores.iter().find(|&&core| !set.is_set(core)) {
        return Err(invalid(format!("core {core} is not on NUMA node {node}")));
    }
    sched_setaffinity(None, &set).map_err(|error| invalid(format!("cannot run on node {node}: {error}")))?;
    Ok(ucp::bind_thread_memory(node)?)
}

/// Reads a list such as `2,4-6`.
pub fn core_list(text: &str) -> Result<Vec<usize>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
        (first <= last && last < CpuSet::MAX_CPU).then_some(first..=last)
    };
    let ranges: Option<Vec<_>> = text.trim().split(',').map(range).collect();
    let ranges = ranges.ok_or_else(|| invalid(format!("{text:?} is not a list of cores such as 2,4-6")))?;
    Ok(ranges.into_iter().flatten().collect())
}
