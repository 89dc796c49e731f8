//! The contracts of `uct`, held against every transport through the public API alone.
//!
//! Besides its own claim, each test checks the rules about events, which `Node` enforces on everything it polls.
#![allow(unsafe_code)]

#[macro_use]
mod subject;

mod caps;
mod closing;
mod connecting;
mod memory;
mod messages;
mod peers;
mod rig;
mod rma;
mod rounds;
mod slots;
mod wakeup;
mod zcopy;

#[global_allocator]
static ALLOCATOR: rucx_test::usage::CountingAllocator = rucx_test::usage::CountingAllocator;
