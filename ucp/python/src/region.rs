//! Mapped memory, peers' keys to theirs, and what an operation takes as its buffer.

use std::sync::Weak;

use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};
use ucp::{Access, Error, Status};

use crate::error::{bad_buffer, exception, in_range, invalid, without_gil};
use crate::foreign::{self, Foreign, Host};
use crate::guarded::Guarded;

/// Memory that is registered once, and open to peers that have its key.
#[pyclass(frozen, module = "rucx")]
pub struct Region {
    region: Guarded<Mutex<Option<ucp::Region>>>,
    /// Its length.
    #[pyo3(get)]
    nbytes: usize,
}

impl Region {
    pub fn new(region: ucp::Region) -> Self {
        Self { nbytes: region.len(), region: Guarded::new(Some(region).into()) }
    }

    pub fn get(&self, py: Python<'_>) -> PyResult<ucp::Region> {
        let region = self.region.get(py)?.lock().clone();
        region.ok_or_else(|| exception(py, Error::new(Status::InvalidAddress, "the region has been closed")))
    }
}

#[pymethods]
impl Region {
    /// What a peer passes to `Endpoint.unpack_key`. Whoever has it has the region's rights.
    fn pack_key<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let region = self.get(py)?;
        Ok(PyBytes::new(py, &without_gil(py, move || region.pack_key())?))
    }

    /// Part of it, to use as a buffer or to grant.
    fn slice(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = in_range)] offset: usize,
        #[pyo3(from_py_with = in_range)] nbytes: usize,
    ) -> PyResult<RegionSlice> {
        let slice = self.get(py)?.slice(offset..offset.saturating_add(nbytes));
        Ok(RegionSlice { slice: Guarded::new(slice.map_err(|error| exception(py, error))?), offset, nbytes })
    }

    /// Its bytes, with no copy, as for `numpy.frombuffer`.
    fn view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        foreign::view_of(py, self.get(py)?)
    }

    /// Unmaps it, as soon as no slice, view, batch, lease or request holds it.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let region = self.region.get(py)?.lock().take();
        py.detach(|| drop(region));
        Ok(())
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_args))]
    fn __exit__(&self, py: Python<'_>, _args: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("<rucx.Region of {} bytes>", self.nbytes)
    }
}

/// Part of a region.
#[pyclass(frozen, module = "rucx")]
pub struct RegionSlice {
    slice: Guarded<ucp::RegionSlice>,
    /// Where it starts in its region.
    #[pyo3(get)]
    offset: usize,
    /// Its length.
    #[pyo3(get)]
    nbytes: usize,
}

/// A peer's region or lease, as one endpoint reaches it.
#[pyclass(frozen, module = "rucx")]
pub struct RemoteKey {
    pub key: Guarded<ucp::RemoteKey>,
    /// How many bytes it reaches.
    #[pyo3(get)]
    nbytes: usize,
}

impl RemoteKey {
    pub fn new(key: ucp::RemoteKey) -> Self {
        Self { nbytes: key.len(), key: Guarded::new(key) }
    }
}

/// The rights that peers get for these `letters`, each of which is one of those `allowed`.
pub fn remote_access(py: Python<'_>, letters: &str, allowed: &str) -> PyResult<Access> {
    let right = |letter| match letter {
        'r' if allowed.contains(letter) => Ok(Access::REMOTE_READ),
        'w' if allowed.contains(letter) => Ok(Access::REMOTE_WRITE),
        'a' if allowed.contains(letter) => Ok(Access::REMOTE_ATOMIC),
        _ => Err(invalid(py, format!("access is {letters:?}, and takes only the letters of {allowed:?}"))),
    };
    letters.chars().map(right).collect()
}

/// The bytes of `object`, if it is a region or a slice of one.
fn mapped(object: &Bound<'_, PyAny>) -> PyResult<Option<ucp::RegionSlice>> {
    let py = object.py();
    if let Ok(region) = object.cast_exact::<Region>() {
        region.get().get(py)?.slice(..).map(Some).map_err(|error| exception(py, error))
    } else if let Ok(slice) = object.cast_exact::<RegionSlice>() {
        Ok(Some(slice.get().slice.get(py)?.clone()))
    } else {
        Ok(None)
    }
}

/// The bytes of `object`, which has to be a region or a slice of one.
pub fn only_mapped(object: &Bound<'_, PyAny>) -> PyResult<ucp::RegionSlice> {
    let Some(slice) = mapped(object)? else {
        let kind = object.get_type().name()?;
        return Err(PyTypeError::new_err(format!("region must be a Region or a RegionSlice, not {kind}")));
    };
    Ok(slice)
}

/// An operation's buffer, as its caller has given it.
pub enum Given {
    Mapped(ucp::RegionSlice),
    Foreign(Foreign),
}

/// An operation's buffer, as ucp takes it.
pub enum Buffer {
    Mapped(ucp::RegionSlice),
    Host(Box<Host>),
}

impl Given {
    pub fn to_read(data: &Bound<'_, PyAny>) -> PyResult<Self> {
        mapped(data)?
            .map_or_else(|| Foreign::borrow(data, "data").map(Self::Foreign), |it| Ok(Self::Mapped(it)))
    }

    pub fn to_write(buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        match mapped(buffer)? {
            Some(slice) if slice.region().access().contains(Access::LOCAL_WRITE) => Ok(Self::Mapped(slice)),
            Some(_) => {
                Err(bad_buffer(buffer.py(), "buffer is a read-only region, and has to be written".to_owned()))
            }
            None => Foreign::borrow_writable(buffer, "buffer").map(Self::Foreign),
        }
    }

    /// Its reference to a Python object, if it has one of its own.
    pub fn owner(&self) -> Weak<Py<PyAny>> {
        match self {
            Self::Mapped(_) => Weak::new(),
            Self::Foreign(foreign) => foreign.owner(),
        }
    }

    /// A GPU's memory is mapped for the one operation.
    pub fn prepare(self, context: &ucp::Context) -> ucp::Result<Buffer> {
        match self {
            Self::Mapped(slice) => Ok(Buffer::Mapped(slice)),
            Self::Foreign(foreign) => match foreign.into_host() {
                Ok(host) => Ok(Buffer::Host(host.into())),
                Err(gpu) => gpu.map(context, Access::empty())?.slice(..).map(Buffer::Mapped),
            },
        }
    }
}

/// Evaluates `$body` with `$buffer` as whichever type of ucp's it holds.
macro_rules! with_buffer {
    ($buffer:ident => $body:expr) => {
        match $buffer {
            $crate::region::Buffer::Mapped($buffer) => $body,
            $crate::region::Buffer::Host($buffer) => $body,
        }
    };
}
pub(crate) use with_buffer;
