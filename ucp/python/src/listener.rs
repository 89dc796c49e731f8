//! Waiting for clients at a socket address.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use ucp::{ConnectionRequest, Error, Multi, Status};

use crate::endpoint::Endpoint;
use crate::engine::Engine;
use crate::error::without_gil;
use crate::guarded::Guarded;
use crate::operation::{Call, Operation, Request};
use crate::pending::{Value, lazy};
use crate::tracked::Tracked;

struct Open {
    listener: Arc<ucp::Listener<Multi>>,
    /// Each holds the listener, and so has to be cancelled for it to close.
    accepts: Vec<Weak<Tracked>>,
}

/// A client that nobody has been given yet. Dropped, it waits for the next `accept`.
struct Client {
    request: Option<ConnectionRequest>,
    listener: Weak<ucp::Listener<Multi>>,
}

impl Client {
    fn accept(mut self, py: Python<'_>, engine: &Arc<Engine>) -> PyResult<Endpoint> {
        let (worker, request) = (engine.worker(py)?, self.request.take().expect("a client that waits"));
        Endpoint::owned(py, engine, without_gil(py, || request.accept(worker))?)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if let Some(request) = self.request.take()
            && let Some(listener) = self.listener.upgrade()
        {
            listener.put_back(request);
        }
    }
}

/// Waits for clients at a socket address. Their data then takes the best transport, which need not be TCP.
#[pyclass(frozen, module = "rucx")]
pub struct Listener {
    open: Guarded<Mutex<Option<Open>>>,
    address: SocketAddr,
    engine: Arc<Engine>,
}

impl Listener {
    pub fn new(engine: &Arc<Engine>, listener: ucp::Listener<Multi>) -> Self {
        let address = listener.local_address();
        let open = Open { listener: listener.into(), accepts: Vec::new() };
        Self { open: Guarded::new(Some(open).into()), address, engine: engine.clone() }
    }
}

#[pymethods]
impl Listener {
    /// Its host and port, for `Worker.connect_socket`.
    #[getter]
    fn address(&self) -> (String, u16) {
        (self.address.ip().to_string(), self.address.port())
    }

    /// Gives an endpoint to the next client. It takes one only while it is waited for.
    fn accept<'py>(&self, py: Python<'py>) -> PyResult<Request<'py>> {
        let (open, engine) = (self.open.get(py)?, self.engine.clone());
        let tracked = without_gil(py, || {
            let mut open = open.lock();
            let Some(Open { listener, accepts }) = &mut *open else {
                return Err(Error::new(Status::Canceled, "the listener has been closed"));
            };
            let listener = listener.clone();
            let tracked = Tracked::new(lazy(async move {
                let client =
                    Client { request: Some(listener.next().await?), listener: Arc::downgrade(&listener) };
                Ok(Box::new(move |py: Python<'_>| client.accept(py, &engine)?.into_py_any(py)) as Value)
            }));
            accepts.retain(|accept| accept.strong_count() > 0);
            accepts.push(Arc::downgrade(&tracked));
            Ok(tracked)
        })?;
        Operation::request(py, &self.engine, Call::named("accept"), tracked)
    }

    /// Stops listening, rejects the clients that wait, and cancels each `accept`.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let (open, worker) = (self.open.get(py)?, self.engine.worker(py)?);
        py.detach(|| {
            let open = open.lock().take();
            let accepts = open.iter().flat_map(|open| &open.accepts).filter_map(Weak::upgrade);
            accepts.for_each(|accept| accept.cancel(&self.engine, worker, Duration::ZERO));
        });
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
        format!("<rucx.Listener at {}>", self.address)
    }
}
