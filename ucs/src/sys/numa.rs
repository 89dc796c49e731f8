//! Which NUMA node a thread's new pages come from.
#![allow(unsafe_code)]

use std::ffi::c_ulong;
use std::io;

use crate::{Error, Result, Status};

/// The most nodes that Linux can be built for.
const MAX_NODES: usize = 1024;

/// Takes every page that this thread touches first, and that the threads which it starts later do, from NUMA
/// `node` alone. Pages that exist stay where they are, and a node that is full does not spill over.
///
/// # Errors
/// If the node does not exist or has no memory that this process may use, or the kernel has no memory policies.
#[doc(alias = "set_mempolicy")]
pub fn bind_thread_memory(node: usize) -> Result<()> {
    const BITS: usize = c_ulong::BITS as usize;

    let mut nodes: [c_ulong; MAX_NODES / BITS] = [0; _];
    let missing = || Error::new(Status::InvalidParam, format!("there is no NUMA node {node}"));
    *nodes.get_mut(node / BITS).ok_or_else(missing)? = 1 << (node % BITS);
    // SAFETY: the kernel only reads the mask, and of that one bit less than it is told.
    match unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, nodes.as_ptr(), MAX_NODES + 1) } {
        0 => Ok(()),
        _ => {
            let cause = io::Error::last_os_error();
            Err(Error::os(format_args!("cannot bind memory to NUMA node {node}"), cause))
        }
    }
}
