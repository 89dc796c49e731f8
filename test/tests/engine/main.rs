//! Whole engines on every transport: protocols, matching, endpoints and one-sided operations.
#![allow(unsafe_code)]

mod active;
mod cards;
mod endpoints;
mod healing;
mod lazy;
mod matching;
mod moves;
mod one_sided;
mod order;
mod protocols;
mod rails;
mod rig;
mod simulation;
mod stalls;
mod streams;

use rstest_reuse::template;

/// Runs a test on every transport, and on each kind of simulated one.
#[template]
#[rstest]
fn everywhere(
    #[values(
        Fabric::Loopback,
        Fabric::Shm,
        Fabric::Tcp,
        Fabric::Rc,
        Fabric::Ud,
        Fabric::SimStream,
        Fabric::SimShared,
        Fabric::SimVerbs
    )]
    fabric: Fabric,
) {
}

/// Runs a test on every transport that can join two workers.
#[template]
#[rstest]
fn between_workers(
    #[values(
        Fabric::Shm,
        Fabric::Tcp,
        Fabric::Rc,
        Fabric::Ud,
        Fabric::SimStream,
        Fabric::SimShared,
        Fabric::SimVerbs
    )]
    fabric: Fabric,
) {
}
