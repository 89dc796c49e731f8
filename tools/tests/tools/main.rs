//! Runs `ucx_info` and `ucx_perftest` as their users do. All traffic stays on the loopback interface.

mod beside_ucx;
mod cuda;
mod info;
mod perftest;
mod run;
