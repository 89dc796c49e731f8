//! The safe Rust API on every transport. No test here needs `unsafe`.

mod abandoning;
mod absence;
mod active;
mod batches;
mod buffers;
mod cancel_safety;
mod costs;
mod endpoints;
mod examples;
mod leases;
mod one_sided;
mod queues;
mod revoking;
mod rig;
mod runtimes;
mod sleeping;
mod stopping;
mod streams;
mod tags;
mod threads;
mod unwinding;

use rstest_reuse::template;
use rucx_test::usage::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Runs a test on every transport that can join two workers.
#[template]
#[rstest]
fn everywhere(#[values(Transport::Shm, Transport::Tcp, Transport::Rc, Transport::Ud)] transport: Transport) {}

/// The same, and also on `self` and the simulator, which the sanitizers can follow.
#[template]
#[rstest]
fn anywhere(
    #[values(
        Transport::Loopback,
        Transport::Sim,
        Transport::Shm,
        Transport::Tcp,
        Transport::Rc,
        Transport::Ud
    )]
    transport: Transport,
) {
}
