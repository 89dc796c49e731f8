//! What is particular to TCP and to meeting by socket address. The conformance suite has the rest.
#![allow(unsafe_code)]

mod admission;
mod batching;
mod closing;
mod cm;
mod devices;
mod exiting;
mod flushing;
mod liveness;
mod memory;
mod placement;
mod rig;

#[global_allocator]
static ALLOCATOR: rucx_test::usage::CountingAllocator = rucx_test::usage::CountingAllocator;
