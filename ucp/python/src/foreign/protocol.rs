//! Borrowing by the buffer protocol. A private `memoryview` holds the export, so a `bytearray` cannot be resized.

use std::ffi::CStr;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use ucp::Span;

use super::{Foreign, not_contiguous};
use crate::error::bad_buffer;

pub fn is_offered(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: `object` is alive, and this thread has the GIL.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

pub fn borrow(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Foreign> {
    let py = object.py();
    let view = PyMemoryView::from(object)
        .map_err(|cause| bad_buffer(py, format!("{name} does not give out its bytes: {cause}")))?;
    let mut buffer = ffi::Py_buffer::new();
    // SAFETY: `view` is alive, this thread has the GIL, and `buffer` is read only between its filling and its release.
    let (span, is_writable, is_contiguous, has_objects) = unsafe {
        if ffi::PyObject_GetBuffer(view.as_ptr(), &raw mut buffer, ffi::PyBUF_FULL_RO) != 0 {
            return Err(PyErr::fetch(py));
        }
        let found = (
            Span::new(buffer.buf.cast(), buffer.len.unsigned_abs()),
            buffer.readonly == 0,
            ffi::PyBuffer_IsContiguous(&raw const buffer, b'C' as _) != 0,
            !buffer.format.is_null() && names_objects(CStr::from_ptr(buffer.format).to_bytes()),
        );
        ffi::PyBuffer_Release(&raw mut buffer);
        found
    };
    if !is_contiguous {
        Err(not_contiguous(py, name))
    } else if has_objects {
        Err(bad_buffer(py, format!("{name} holds Python objects, whose addresses mean nothing to a peer")))
    } else {
        Ok(Foreign::new(&view, span, is_writable, false))
    }
}

/// Whether a `struct` format has the code for an object. What stands between colons is a field's name.
fn names_objects(format: &[u8]) -> bool {
    format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
}
