//! The programs `ucx_info` and `ucx_perftest`. They use only the public APIs of `ucp`, `uct` and `ucs`.
//!
//! This library exists to share code between the two, and is no API of its own.

mod console;
mod control;
mod info;
mod peer;
mod perftest;
mod settings;
mod values;

#[doc(hidden)]
pub use {info::main as ucx_info, perftest::main as ucx_perftest};
