//! A worker: where endpoints begin and tagged messages arrive.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use ucp::{ConnectOptions, Error, Multi, Status, Tag};

use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::engine::Engine;
use crate::error::{in_range, without_gil};
use crate::listener::Listener;
use crate::message::{ReceiveBytes, Received};
use crate::operation::{Call, Operation, Request};
use crate::pending::{Kind, posted, value};
use crate::region::{Given, with_buffer};

/// An open interface on each transport. Any threads and event loops may use it at once.
#[pyclass(frozen, module = "rucx")]
pub struct Worker(Arc<Engine>);

fn resolve((host, port): &(String, u16)) -> ucp::Result<SocketAddr> {
    let unknown = |cause: &dyn std::fmt::Display| {
        Error::new(Status::InvalidParam, format!("cannot find the host {host:?}: {cause}"))
    };
    let mut found = (host.as_str(), *port).to_socket_addrs().map_err(|cause| unknown(&cause))?;
    found.next().ok_or_else(|| unknown(&"it has no address"))
}

fn options(heal: Option<bool>) -> ConnectOptions {
    heal.map_or_else(ConnectOptions::new, |heal| ConnectOptions::new().heal(heal))
}

#[pymethods]
impl Worker {
    #[new]
    fn new(py: Python<'_>, context: &Context) -> PyResult<Self> {
        let context = context.0.get(py)?;
        let worker = without_gil(py, || ucp::Worker::with_mode(context, Multi))?;
        Ok(Self(Engine::new(worker, context.clone()).into()))
    }

    /// What a peer passes to `connect`. Whoever has it can connect, so it is a secret.
    #[getter]
    fn address<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let worker = self.0.worker(py)?;
        Ok(PyBytes::new(py, without_gil(py, || worker.address())?.as_ref()))
    }

    /// An endpoint to the worker with this `address`. It connects when it is first used.
    ///
    /// With `heal`, a network connection that breaks is rebuilt.
    #[pyo3(signature = (address, *, heal = None))]
    fn connect(&self, py: Python<'_>, address: PyBackedBytes, heal: Option<bool>) -> PyResult<Endpoint> {
        let worker = self.0.worker(py)?;
        Endpoint::owned(py, &self.0, without_gil(py, || worker.connect_with(&address, options(heal)))?)
    }

    /// An endpoint to the listener at this host and port. Its operations fail if nobody accepts it.
    #[pyo3(signature = (address, *, heal = None))]
    fn connect_socket(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = in_range)] address: (String, u16),
        heal: Option<bool>,
    ) -> PyResult<Endpoint> {
        let worker = self.0.worker(py)?;
        let endpoint = without_gil(py, || worker.connect_socket_with(resolve(&address)?, options(heal)))?;
        Endpoint::owned(py, &self.0, endpoint)
    }

    /// Listens for clients at this host and port. For any free port, give 0.
    fn listen(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = in_range)] address: (String, u16),
    ) -> PyResult<Listener> {
        let worker = self.0.worker(py)?;
        Ok(Listener::new(&self.0, without_gil(py, || worker.listen(resolve(&address)?))?))
    }

    /// Receives the first message, from any peer, whose tag equals `tag` in the bits of `mask`.
    #[pyo3(signature = (tag, buffer, *, mask = u64::MAX))]
    fn receive<'py>(
        &self,
        #[pyo3(from_py_with = in_range)] tag: u64,
        buffer: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = in_range)] mask: u64,
    ) -> PyResult<Request<'py>> {
        let (py, buffer, engine) = (buffer.py(), Given::to_write(buffer)?, self.0.clone());
        Operation::start(py, &self.0, Call { buffer: buffer.owner(), ..Call::named("receive") }, |worker| {
            let buffer = buffer.prepare(&engine.context)?;
            Ok(with_buffer!(buffer => {
                let request = worker.receive(Tag(tag).masked(mask), buffer);
                posted(Kind::Receive, request, move |received| value(Received::new(&engine, &received)))
            }))
        })
    }

    /// As `receive`, for a message of any length. It takes one only while it is waited for.
    #[pyo3(signature = (tag, *, mask = u64::MAX))]
    fn receive_bytes<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = in_range)] tag: u64,
        #[pyo3(from_py_with = in_range)] mask: u64,
    ) -> PyResult<Request<'py>> {
        Operation::start(py, &self.0, Call::named("receive_bytes"), |worker| {
            Ok(Box::new(ReceiveBytes::new(&self.0, worker, Tag(tag).masked(mask))))
        })
    }

    /// Flushes every endpoint, and raises the oldest failure of a request that was dropped.
    fn flush<'py>(&self, py: Python<'py>) -> PyResult<Request<'py>> {
        Operation::start(py, &self.0, Call::named("flush"), |worker| {
            // Lets go of the buffers of dropped requests that are over.
            worker.progress();
            Ok(self.0.unseen.after(worker.flush(), None))
        })
    }

    /// What it is waiting for, as text from which to tell why a job hangs.
    fn dump(&self, py: Python<'_>) -> PyResult<String> {
        let worker = self.0.worker(py)?;
        Ok(py.detach(|| worker.dump()))
    }

    /// Closes every transport, and fails every request with `CanceledError`. Sends that were over still arrive.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py)
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_args))]
    fn __exit__(&self, py: Python<'_>, _args: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close(py)
    }
}
