//! `rucx._native`, the compiled part of the Python package, on ucp's safe API alone.
//!
//! Whatever takes a worker's lock, or may block, runs with the GIL released, and nothing takes the GIL back meanwhile.
//! A Python object that is dropped there is freed by the next thread to enter this module with the GIL.
#![cfg(feature = "extension")]

mod batch;
mod context;
mod endpoint;
mod engine;
mod error;
mod foreign;
mod guarded;
mod integers;
mod lease;
mod listener;
mod message;
mod operation;
mod pending;
mod pump;
mod region;
mod tracked;
mod unseen;
mod worker;

#[pyo3::pymodule(name = "_native", module = "rucx")]
mod native {
    use pyo3::prelude::*;
    use pyo3::types::IntoPyDict;

    #[pymodule_export]
    use crate::{
        batch::Batch,
        context::Context,
        endpoint::Endpoint,
        lease::Lease,
        listener::Listener,
        message::{Message, Received},
        operation::Operation,
        pump::Driver,
        region::{Region, RegionSlice, RemoteKey},
        worker::Worker,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let py = module.py();
        let hook = [("after_in_child", wrap_pyfunction!(crate::guarded::note_fork, module)?)];
        py.import("os")?.call_method("register_at_fork", (), Some(&hook.into_py_dict(py)?))?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
