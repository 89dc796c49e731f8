//! What goes wrong for users, and what whole workers do about it: the cases of `docs/failures.md`.
#![allow(unsafe_code)]

mod churn;
mod costs;
mod crowding;
mod drive;
mod floods;
mod forks;
mod hostile;
mod input;
mod intruder;
mod leaving;
mod links;
mod many;
mod memory;
mod on_demand;
mod pages;
mod peers;
mod regions;
mod registrations;
#[allow(dead_code, reason = "the engine's tests use the rest")]
#[path = "../engine/rig.rs"]
mod rig;
mod routes;
mod sleep;
mod stand_in;
mod surroundings;

use rstest_reuse::template;
use rucx_test::usage::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Runs a test on every transport that can join two processes.
#[template]
#[rstest]
fn on_each_transport(
    #[values(Transport::Shm, Transport::Tcp, Transport::Rc, Transport::Ud)] transport: Transport,
) {
}
