//! Borrowing by DLPack. The capsule is kept and never consumed, so that its own destructor gives the tensor back.

use std::ffi::c_void;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use ucp::Span;

use super::{Foreign, not_contiguous};
use crate::error::bad_buffer;

const MAJOR_VERSION: u32 = 1;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// `DLTensor`, with which a `DLManagedTensor` starts.
#[derive(Clone, Copy)]
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`. Only its version is the same in every major version.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

pub fn borrow(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Foreign> {
    let py = object.py();
    let refuse = |reason: String| bad_buffer(py, format!("{name} {reason}"));
    let capsule = export(object).map_err(|cause| refuse(format!("does not give out its tensor: {cause}")))?;
    let (tensor, flags) = if capsule.is_valid_checked(Some(c"dltensor_versioned")) {
        let managed = capsule.pointer_checked(Some(c"dltensor_versioned"))?.cast::<Versioned>();
        // SAFETY: a capsule of this name holds a structure that starts with its version.
        let [major, minor] = unsafe { managed.cast::<[u32; 2]>().read() };
        if major != MAJOR_VERSION {
            return Err(refuse(format!(
                "has DLPack version {major}.{minor}, and only {MAJOR_VERSION}.x is known"
            )));
        }
        // SAFETY: this major version has that layout, and the capsule keeps the structure alive.
        let managed = unsafe { managed.as_ref() };
        (managed.tensor, managed.flags)
    } else {
        // SAFETY: a capsule of this name holds a `DLManagedTensor`.
        (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().read() }, 0)
    };

    let is_on_gpu = match tensor.device_type {
        CPU | CUDA_HOST => false,
        CUDA | CUDA_MANAGED => true,
        other => {
            return Err(refuse(format!("is on DLPack device type {other}, which is neither a CPU nor CUDA")));
        }
    };
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if flags & IS_COPIED != 0 {
        return Err(refuse("gave a copy of itself, so it cannot be used in place".to_owned()));
    } else if bits % 8 != 0 {
        return Err(refuse(format!("has elements of {bits} bits: view it as bytes")));
    }
    let per_dimension = |values: *const i64| match usize::try_from(tensor.dimensions) {
        // SAFETY: a tensor's shape and strides have an entry for each dimension, and live as long as its capsule.
        Ok(len) if !values.is_null() => unsafe { std::slice::from_raw_parts(values, len) },
        _ => &[],
    };
    let (shape, strides) = (per_dimension(tensor.shape), per_dimension(tensor.strides));
    let len = (shape.iter())
        .try_fold(bits / 8, |len, &extent| len.checked_mul(extent.try_into().ok()?))
        .ok_or_else(|| refuse(format!("has the impossible shape {shape:?}")))?;
    if len > 0 && !is_contiguous(shape, strides) {
        return Err(not_contiguous(py, name));
    }
    let span = Span::new(tensor.data.wrapping_add(tensor.byte_offset as usize), len);
    Ok(Foreign::new(&capsule, span, flags & READ_ONLY == 0, is_on_gpu))
}

fn export<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyCapsule>> {
    let py = object.py();
    let options = PyDict::new(py);
    options.set_item("max_version", (MAJOR_VERSION, 0))?;
    options.set_item("copy", false)?;
    let capsule = match object.call_method("__dlpack__", (), Some(&options)) {
        // A producer from before DLPack 1.0 takes neither option.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => object.call_method0("__dlpack__"),
        result => result,
    };
    Ok(capsule?.cast_into()?)
}

/// Strides count elements, and a tensor with none is contiguous.
fn is_contiguous(shape: &[i64], strides: &[i64]) -> bool {
    let next = |expected: i64, (&extent, &stride): (&i64, &i64)| {
        expected.checked_mul(extent).filter(|_| extent == 1 || stride == expected)
    };
    shape.iter().zip(strides).rev().try_fold(1, next).is_some()
}
