//! Lists of scattered transfers, made from arrays.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use ucp::{Segment, Tag};

use crate::error::{in_range, invalid, without_gil};
use crate::guarded::Guarded;
use crate::integers::{integers, page_offsets};
use crate::region::{Region, RemoteKey};

/// A list of transfers between a region and a peer's, which `put_batch` or `get_batch` does with one completion.
///
/// Entry `i` is `lengths[i]` bytes at `local[i]` in the region and at `remote[i]` under the key. `lengths` may be one
/// number for all. The list is checked here, once. A batch never changes, and can be used any number of times.
#[pyclass(frozen, module = "rucx")]
pub struct Batch(pub Guarded<ucp::Batch>);

impl Batch {
    fn make(py: Python<'_>, make: impl FnOnce() -> ucp::Result<ucp::Batch> + Send) -> PyResult<Self> {
        without_gil(py, make).map(|batch| Self(Guarded::new(batch)))
    }

    fn of_lists(
        py: Python<'_>,
        region: &Region,
        key: &RemoteKey,
        [local, remote, lengths]: [Vec<usize>; 3],
    ) -> PyResult<Self> {
        for (name, other) in [("remote", &remote), ("lengths", &lengths)] {
            if other.len() != local.len() {
                return Err(invalid(
                    py,
                    format!("local has {} entries, and {name} has {}", local.len(), other.len()),
                ));
            }
        }
        let (region, key) = (region.get(py)?, key.key.get(py)?);
        Self::make(py, move || {
            let entries = local.into_iter().zip(remote).zip(lengths);
            let segments: Vec<_> =
                entries.map(|((local, remote), len)| Segment { local, remote, len }).collect();
            ucp::Batch::new(&region, key, segments)
        })
    }
}

#[pymethods]
impl Batch {
    #[new]
    fn new(
        region: &Region,
        key: &RemoteKey,
        local: &Bound<'_, PyAny>,
        remote: &Bound<'_, PyAny>,
        lengths: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let (py, local, remote) = (local.py(), integers(local, "local")?, integers(remote, "remote")?);
        let lengths = match lengths.len().is_err().then(|| lengths.extract::<i128>()) {
            Some(Ok(one)) => {
                let one = one
                    .try_into()
                    .map_err(|_| invalid(py, format!("lengths is {one}, which is no length")))?;
                vec![one; local.len()]
            }
            _ => integers(lengths, "lengths")?,
        };
        Self::of_lists(py, region, key, [local, remote, lengths])
    }

    /// A batch whose entry `i` is page `local[i]` of the region and page `remote[i]` under the key.
    #[staticmethod]
    fn pages(
        region: &Region,
        key: &RemoteKey,
        local: &Bound<'_, PyAny>,
        remote: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = in_range)] page_size: usize,
    ) -> PyResult<Self> {
        let offsets = page_offsets(local, "local", page_size)?;
        let lengths = vec![page_size; offsets.len()];
        Self::of_lists(
            local.py(),
            region,
            key,
            [offsets, page_offsets(remote, "remote", page_size)?, lengths],
        )
    }

    /// One batch with the entries of all, which may be of different regions and keys.
    #[staticmethod]
    fn join(py: Python<'_>, batches: &Bound<'_, PyAny>) -> PyResult<Self> {
        let part = |batch: PyResult<Bound<'_, PyAny>>| Ok(batch?.cast::<Self>()?.get().0.get(py)?.clone());
        let parts = batches.try_iter()?.map(part).collect::<PyResult<Vec<_>>>()?;
        Self::make(py, || Ok(ucp::Batch::join(parts)))
    }

    /// A batch of the entries at these `indices`.
    fn select(&self, py: Python<'_>, indices: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (batch, indices) = (self.0.get(py)?, integers(indices, "indices")?);
        Self::make(py, || batch.select(indices))
    }

    /// The same batch, with a tagged message that the peer gets only after all the data, and never after a failure.
    #[pyo3(signature = (tag, message = None))]
    fn notifying(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = in_range)] tag: u64,
        message: Option<PyBackedBytes>,
    ) -> PyResult<Self> {
        let message = message.map_or_else(Vec::new, |message| message.to_vec());
        Ok(Self(Guarded::new(self.0.get(py)?.clone().notifying(Tag(tag), message))))
    }

    /// The sum of its lengths.
    #[getter]
    fn nbytes(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.0.get(py)?.byte_len())
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.0.get(py)?.len())
    }
}
