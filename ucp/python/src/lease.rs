//! One peer's revocable rights to some pages.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyBytes;
use ucp::{Multi, Status};

use crate::endpoint::Endpoint;
use crate::engine::Engine;
use crate::guarded::Guarded;
use crate::operation::{Call, Operation};
use crate::pending::{Kind, nothing, posted};

type Granted = ucp::Lease<ucp::RegionSlice, Multi>;

/// One peer's rights to some pages. Dropping it revokes it too, but does not tell when that is over.
#[pyclass(frozen, module = "rucx")]
pub struct Lease {
    lease: Guarded<Mutex<Option<Granted>>>,
    /// What the peer passes to `Endpoint.unpack_key`. It sees the pages one after another, from offset 0.
    #[pyo3(get)]
    key: Py<PyBytes>,
    revocation: PyOnceLock<Py<PyAny>>,
    /// It would be closed if it were dropped.
    endpoint: Py<Endpoint>,
    engine: Arc<Engine>,
}

impl Lease {
    pub fn new(engine: &Arc<Engine>, endpoint: &Bound<'_, Endpoint>, lease: Granted) -> Self {
        Self {
            key: PyBytes::new(endpoint.py(), lease.key()).unbind(),
            lease: Guarded::new(Some(lease).into()),
            revocation: PyOnceLock::new(),
            endpoint: endpoint.clone().unbind(),
            engine: engine.clone(),
        }
    }
}

#[pymethods]
impl Lease {
    /// Once the request is over the peer cannot touch the pages, even if it is stopped or slow.
    ///
    /// A later call gives the same request.
    fn revoke(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let lease = self.lease.get(py)?;
        let start = || {
            Operation::start(py, &self.engine, Call::on("revoke", self.endpoint.bind(py)), |_| {
                let lease = lease.lock().take().ok_or(Status::Canceled)?;
                Ok(posted(Kind::Control, lease.revoke(), nothing))
            })
        };
        Ok(self.revocation.get_or_try_init(py, || start().map(Bound::unbind))?.clone_ref(py))
    }
}
