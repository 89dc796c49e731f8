//! Lending a region's bytes to Python. A view keeps its region mapped.

use std::ffi::c_int;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use ucp::{Access, MemoryType, Region};

use crate::error::bad_buffer;
use crate::guarded::Guarded;

/// A region in the host's memory.
#[pyclass(frozen, module = "rucx._native")]
struct Exporter(Guarded<Region>);

#[pymethods]
impl Exporter {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let region = this.get().0.get(this.py())?;
        let (start, len) = (region.span().as_ptr().cast(), region.len() as ffi::Py_ssize_t);
        let is_read_only = c_int::from(!region.access().contains(Access::LOCAL_WRITE));
        // SAFETY: the interpreter passes a `view` to fill. That takes a reference to `this`, which keeps the bytes mapped.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, is_read_only, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

pub fn view_of(py: Python<'_>, region: Region) -> PyResult<Bound<'_, PyMemoryView>> {
    if region.memory_type() != MemoryType::Host {
        return Err(bad_buffer(py, "the region is in CUDA memory, which has no memoryview".to_owned()));
    }
    PyMemoryView::from(Bound::new(py, Exporter(Guarded::new(region)))?.as_any())
}
