//! The Ethernet addresses that the kernel has to find for a path on RoCE.

use std::net::{IpAddr, Ipv6Addr};

use super::Fabric;
use super::world::{Outcome, World};
use crate::ib::verbs::abi::{ibv_ah_attr, ibv_context};

/// How the search for an IP address ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Neighbour {
    /// It is found at once, as any address is to begin with.
    Answers,
    /// The caller waits until it is set to something else.
    Late,
    /// It is not found.
    Absent,
}

impl Fabric {
    /// Sets what becomes of a search for `ip`, from any port.
    pub fn set_neighbour(&self, ip: IpAddr, neighbour: Neighbour) {
        self.0.lock().neighbours.insert(ip, neighbour);
    }

    /// How many searches for `ip` have begun, from any port.
    pub fn searches(&self, ip: IpAddr) -> usize {
        self.0.lock().searches.get(&ip).copied().unwrap_or(0)
    }
}

/// Does what the kernel does before it accepts `path`.
///
/// # Safety
/// `context` is an open context of the fake's.
pub(super) unsafe fn resolve(context: *mut ibv_context, path: &ibv_ah_attr) -> Outcome {
    let ip = Ipv6Addr::from(path.grh.dgid.0).to_canonical();
    // SAFETY: the caller's context is open.
    unsafe { World::enter(context, |world, _| *world.searches.entry(ip).or_default() += 1) };
    loop {
        // SAFETY: the caller's context is open.
        match unsafe { World::enter(context, |world, _| world.neighbours.get(&ip).copied()) } {
            None | Some(Neighbour::Answers) => return Ok(()),
            Some(Neighbour::Absent) => return Err(libc::ETIMEDOUT),
            Some(Neighbour::Late) => std::thread::sleep(std::time::Duration::from_millis(1)),
        }
    }
}
