//! CUDA memory. Only the tests in `double` need the double: `contrib/gpu-check` runs the others on a real GPU too.
#![allow(unsafe_code)]

mod api;
mod batches;
mod double;
mod faults;
mod operations;
mod rig;

use rstest_reuse::template;

/// Runs a test on each way between two processes.
#[template]
#[rstest]
fn each_way(#[values(Way::Shm, Way::ShmStaged, Way::Tcp, Way::TcpIpc, Way::Rc, Way::Ud)] way: Way) {}
