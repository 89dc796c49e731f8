//! Settings, and mapping memory.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};
use ucp::{Access, Config, Features, MapOptions};

use crate::error::{bad_buffer, in_range, without_gil};
use crate::foreign::Foreign;
use crate::guarded::Guarded;
use crate::region::{Region, remote_access};

/// Finds the transports, and maps memory.
///
/// Each keyword overrides a `UCX_*` variable: `Context(tls="tcp")` is as `UCX_TLS=tcp`.
#[pyclass(frozen, module = "rucx")]
pub struct Context(pub Guarded<ucp::Context>);

/// Borrows `buffer`, and finds the rights for peers: those of `access`, or else all that it allows.
fn borrow(buffer: &Bound<'_, PyAny>, name: &str, access: Option<&str>) -> PyResult<(Foreign, Access)> {
    let (py, foreign) = (buffer.py(), Foreign::borrow(buffer, name)?);
    let allowed = if foreign.is_writable() { Access::REMOTE } else { Access::REMOTE_READ };
    match access.map_or(Ok(allowed), |letters| remote_access(py, letters, "rwa"))? {
        rights if allowed.contains(rights) => Ok((foreign, rights)),
        _ => Err(bad_buffer(py, format!("{name} is read-only, and access lets peers write it"))),
    }
}

#[pymethods]
impl Context {
    #[new]
    #[pyo3(signature = (**settings))]
    fn new(py: Python<'_>, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let mut texts = Vec::new();
        for (name, value) in settings.into_iter().flatten() {
            let value = match value.cast::<PyBool>() {
                Ok(flag) => if flag.is_true() { "y" } else { "n" }.to_owned(),
                Err(_) => value.str()?.to_string(),
            };
            texts.push((name.to_string().to_uppercase(), value));
        }
        let context = without_gil(py, || {
            // Reading the variables logs those that are misspelt. The log is this module's own.
            Config::default().start_log();
            let config = texts
                .iter()
                .try_fold(Config::from_env()?, |config, (name, value)| config.with(name, value))?;
            config.start_log();
            ucp::Context::builder().config(config).features(Features::WAKEUP).build()
        })?;
        Ok(Self(Guarded::new(context)))
    }

    /// A region over `buffer`, which it keeps alive.
    ///
    /// `access` has peers' rights: `r` to get, `w` to put, and `a` for atomic operations. By default they have
    /// all that the buffer allows.
    #[pyo3(signature = (buffer, access = None))]
    fn map(&self, py: Python<'_>, buffer: &Bound<'_, PyAny>, access: Option<&str>) -> PyResult<Region> {
        let (context, (foreign, rights)) = (self.0.get(py)?, borrow(buffer, "buffer", access)?);
        without_gil(py, || foreign.map(context, rights)).map(Region::new)
    }

    /// As `map`, for many buffers in one call. If one fails, none is mapped.
    #[pyo3(signature = (buffers, access = None))]
    fn map_all(
        &self,
        py: Python<'_>,
        buffers: &Bound<'_, PyAny>,
        access: Option<&str>,
    ) -> PyResult<Vec<Region>> {
        let context = self.0.get(py)?;
        let borrowed = (buffers.try_iter()?.enumerate())
            .map(|(at, buffer)| borrow(&buffer?, &format!("buffers[{at}]"), access))
            .collect::<PyResult<Vec<_>>>()?;
        let regions: Vec<_> = without_gil(py, || {
            let map = |(at, (foreign, rights)): (usize, (Foreign, Access))| {
                foreign.map(context, rights).map_err(|error| error.context(format_args!("buffers[{at}]")))
            };
            borrowed.into_iter().enumerate().map(map).collect()
        })?;
        Ok(regions.into_iter().map(Region::new).collect())
    }

    /// A region of `nbytes` zeros, which peers on this host reach with plain loads and stores.
    #[pyo3(signature = (nbytes, access = None))]
    fn allocate(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = in_range)] nbytes: usize,
        access: Option<&str>,
    ) -> PyResult<Region> {
        let (context, rights) = (self.0.get(py)?, remote_access(py, access.unwrap_or("rwa"), "rwa")?);
        let options = MapOptions::new().access(Access::LOCAL_READ | Access::LOCAL_WRITE | rights);
        without_gil(py, || context.allocate(nbytes, options)).map(Region::new)
    }
}
