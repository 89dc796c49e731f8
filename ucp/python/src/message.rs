//! What tagged receives give, and the receive that makes its own buffer.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ucp::{EndpointId, Error, Multi, Status, TagPattern};

use crate::endpoint::Endpoint;
use crate::engine::{Engine, Worker};
use crate::pending::{Kind, Outcome, Pending, Value, posted};

/// A message that has been received into a buffer.
#[pyclass(frozen, module = "rucx")]
pub struct Received {
    /// Its length. It lies at the front of the buffer.
    #[pyo3(get)]
    nbytes: usize,
    /// Its sender's tag.
    #[pyo3(get)]
    tag: u64,
    sender: EndpointId,
    engine: Arc<Engine>,
}

impl Received {
    pub fn new<B>(engine: &Arc<Engine>, received: &ucp::Received<B>) -> Self {
        Self { nbytes: received.len, tag: received.tag.0, sender: received.sender, engine: engine.clone() }
    }
}

#[pymethods]
impl Received {
    /// The way back. It does not own the connection, and so cannot be closed or aborted.
    #[getter]
    fn sender(&self, py: Python<'_>) -> PyResult<Endpoint> {
        Endpoint::borrowed(py, &self.engine, self.sender)
    }

    fn __repr__(&self) -> String {
        format!("<rucx.Received: {} bytes with tag {}>", self.nbytes, self.tag)
    }
}

/// A message that has been received as `bytes`.
#[pyclass(frozen, module = "rucx")]
pub struct Message {
    /// Its bytes.
    #[pyo3(get)]
    data: Py<PyBytes>,
    received: Received,
}

#[pymethods]
impl Message {
    /// Its sender's tag.
    #[getter]
    fn tag(&self) -> u64 {
        self.received.tag
    }

    /// The way back. It does not own the connection, and so cannot be closed or aborted.
    #[getter]
    fn sender(&self, py: Python<'_>) -> PyResult<Endpoint> {
        self.received.sender(py)
    }

    fn __repr__(&self) -> String {
        format!("<rucx.Message: {} bytes with tag {}>", self.received.nbytes, self.received.tag)
    }
}

/// Claims a message, and then receives it into a buffer of its length.
pub struct ReceiveBytes {
    stage: Stage,
    engine: Arc<Engine>,
}

enum Stage {
    Claiming(Pin<Box<dyn Future<Output = ucp::Result<ucp::Message<Multi>>> + Send>>),
    Receiving(Box<dyn Pending>),
    Failed(Error),
}

impl ReceiveBytes {
    pub fn new(engine: &Arc<Engine>, worker: &Worker, tags: TagPattern) -> Self {
        let worker = worker.clone();
        Self {
            stage: Stage::Claiming(Box::pin(async move { worker.claim(tags).await })),
            engine: engine.clone(),
        }
    }

    fn receiving(&mut self, cx: &mut Context<'_>) -> Poll<ucp::Result<&mut dyn Pending>> {
        if let Stage::Claiming(claim) = &mut self.stage {
            let receive = ready!(claim.as_mut().poll(cx)).and_then(|message| self.receive(message));
            self.stage = receive.map_or_else(Stage::Failed, Stage::Receiving);
        }
        match &mut self.stage {
            Stage::Claiming(_) => Poll::Pending,
            Stage::Receiving(receive) => Poll::Ready(Ok(&mut **receive)),
            Stage::Failed(error) => Poll::Ready(Err(error.clone())),
        }
    }

    fn receive(&self, message: ucp::Message<Multi>) -> ucp::Result<Box<dyn Pending>> {
        // The length is only a peer's word, and must not abort the process.
        let len = message.info().len;
        let buffer = <u8 as zerocopy::FromZeros>::new_vec_zeroed(len).map_err(|_| {
            Error::new(Status::NoMemory, format!("cannot allocate {len} bytes for a message"))
        })?;
        let engine = self.engine.clone();
        Ok(posted(Kind::Receive, message.receive(buffer), move |filled| -> Value {
            let received = Received::new(&engine, &filled);
            Box::new(move |py| {
                let data = PyBytes::new_with(py, filled.len, |data| {
                    data.copy_from_slice(filled.bytes());
                    Ok(())
                })?;
                Message { data: data.unbind(), received }.into_py_any(py)
            })
        }))
    }
}

impl Pending for ReceiveBytes {
    fn is_finished(&mut self, cx: &mut Context<'_>) -> bool {
        match self.receiving(cx) {
            Poll::Ready(Ok(receive)) => receive.is_finished(cx),
            Poll::Ready(Err(_)) => true,
            Poll::Pending => false,
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Outcome> {
        ready!(self.receiving(cx))?.poll(cx)
    }

    fn is_undoable(&self) -> bool {
        true
    }
}
