//! Lists of offsets, lengths and indices. One that offers the buffer protocol is read with no Python work for each entry.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFrozenSet, PyMemoryView, PySet};

use crate::error::invalid;

/// The entries of `list`, which errors call `name`.
pub fn integers(list: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<usize>> {
    if list.is_instance_of::<PySet>()
        || list.is_instance_of::<PyFrozenSet>()
        || list.is_instance_of::<PyDict>()
    {
        return Err(PyTypeError::new_err(format!("{name} must be in an order, and so not a set or a dict")));
    } else if list.hasattr(intern!(list.py(), "recordmask"))? {
        return Err(PyTypeError::new_err(format!(
            "{name} is a masked array: pass its compressed() or filled()"
        )));
    }
    match PyMemoryView::from(list) {
        Ok(view) => from_view(&view, name),
        Err(_) => from_iterable(list, name),
    }
}

/// Where each of `pages` starts, in bytes.
pub fn page_offsets(pages: &Bound<'_, PyAny>, name: &str, page_size: usize) -> PyResult<Vec<usize>> {
    if page_size == 0 {
        return Err(invalid(pages.py(), "page_size is 0".to_owned()));
    }
    let mut offsets = integers(pages, name)?;
    let most = usize::MAX / page_size;
    if let Some(at) = offsets.iter().position(|&page| page >= most) {
        return Err(invalid(
            pages.py(),
            format!("{name}[{at}] is {}, which no region can hold", offsets[at]),
        ));
    }
    offsets.iter_mut().for_each(|page| *page *= page_size);
    Ok(offsets)
}

fn from_view(view: &Bound<'_, PyMemoryView>, name: &str) -> PyResult<Vec<usize>> {
    let py = view.py();
    let dimensions: usize = view.getattr(intern!(py, "ndim"))?.extract()?;
    if dimensions != 1 {
        return Err(invalid(py, format!("{name} must have one dimension, and has {dimensions}")));
    }
    let format: String = view.getattr(intern!(py, "format"))?.extract()?;
    let size: usize = view.getattr(intern!(py, "itemsize"))?.extract()?;
    // A copy, which has no strides, and which no other thread can change once it has been checked.
    let bytes = view.call_method0(intern!(py, "tobytes"))?.cast_into::<PyBytes>()?;
    let (mut bytes, swapped) = (bytes.as_bytes(), &mut Vec::new());
    if format.starts_with(if cfg!(target_endian = "little") { ['>', '!'] } else { ['<'; 2] }) {
        swapped.extend(bytes.chunks(size.max(1)).flat_map(|entry| entry.iter().rev()));
        bytes = swapped;
    }
    let entries = match (format.trim_start_matches(['@', '=', '<', '>', '!']), size) {
        ("b", 1) => widen(bytes, i8::from_ne_bytes),
        ("B", 1) => widen(bytes, u8::from_ne_bytes),
        ("h", 2) => widen(bytes, i16::from_ne_bytes),
        ("H", 2) => widen(bytes, u16::from_ne_bytes),
        ("i" | "l", 4) => widen(bytes, i32::from_ne_bytes),
        ("I" | "L", 4) => widen(bytes, u32::from_ne_bytes),
        ("l" | "q" | "n", 8) => widen(bytes, i64::from_ne_bytes),
        ("L" | "Q" | "N", 8) => widen(bytes, u64::from_ne_bytes),
        // NumPy makes an empty list an array of floats.
        _ if bytes.is_empty() => Ok(Vec::new()),
        _ => {
            return Err(PyTypeError::new_err(format!(
                "{name} must hold integers, and has the format '{format}'"
            )));
        }
    };
    entries.map_err(|(at, value)| out_of_range(py, name, at, value))
}

/// Fails with the position and value of the first entry that is negative.
fn widen<const N: usize, T>(bytes: &[u8], read: impl Fn([u8; N]) -> T) -> Result<Vec<usize>, (usize, i128)>
where
    T: Into<i128>,
{
    let values = bytes.as_chunks().0.iter().map(|&entry| read(entry).into());
    match values.clone().enumerate().find(|&(_, value)| usize::try_from(value).is_err()) {
        Some(bad) => Err(bad),
        None => Ok(values.map(|value| value as usize).collect()),
    }
}

fn from_iterable(list: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<usize>> {
    let Ok(entries) = list.try_iter() else {
        let kind = list.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "{name} must be an array or a list of integers, not {kind}"
        )));
    };
    let convert = |(at, entry): (usize, PyResult<Bound<'_, PyAny>>)| {
        let entry = entry?;
        match entry.extract::<i128>() {
            Ok(value) if !entry.is_instance_of::<PyBool>() => {
                value.try_into().map_err(|_| out_of_range(list.py(), name, at, value))
            }
            _ => {
                Err(PyTypeError::new_err(format!("{name}[{at}] is {entry:?}, and not an integer of 64 bits")))
            }
        }
    };
    entries.enumerate().map(convert).collect()
}

fn out_of_range(py: Python<'_>, name: &str, at: usize, value: i128) -> PyErr {
    invalid(
        py,
        format!("{name}[{at}] is {value}, which is {}", if value < 0 { "negative" } else { "too large" }),
    )
}
