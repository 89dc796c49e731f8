//! The way to one peer. Each operation starts within its call, so the order of calls is the order of messages.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::PyOnceLock;
use ucp::{AtomicOp, EndpointId, Error, Multi, Status, Tag};

use crate::batch::Batch;
use crate::engine::Engine;
use crate::error::{exception, invalid, without_gil};
use crate::guarded::Guarded;
use crate::integers::page_offsets;
use crate::lease::Lease;
use crate::operation::{Operation, Request};
use crate::pending::{Kind, Pending, Value, lazy, nothing, posted, value};
use crate::region::{Buffer, Given, RemoteKey, only_mapped, remote_access, with_buffer};

type Handle = ucp::Endpoint<Multi>;

struct Handles {
    /// For operations. It does not own the endpoint, so it needs no lock against closing.
    user: Handle,
    owner: Mutex<Option<Handle>>,
}

/// The way from a worker to one peer. Dropping it closes it, once its requests have gone too.
#[pyclass(frozen, eq, hash, module = "rucx")]
pub struct Endpoint {
    handles: Guarded<Handles>,
    /// The request of its first `close` or `abort`.
    closing: PyOnceLock<Py<PyAny>>,
    id: EndpointId,
    engine: Arc<Engine>,
}

impl Endpoint {
    pub fn owned(py: Python<'_>, engine: &Arc<Engine>, owner: Handle) -> PyResult<Self> {
        Self::new(py, engine, owner.id(), Some(owner))
    }

    pub fn borrowed(py: Python<'_>, engine: &Arc<Engine>, id: EndpointId) -> PyResult<Self> {
        Self::new(py, engine, id, None)
    }

    fn new(py: Python<'_>, engine: &Arc<Engine>, id: EndpointId, owner: Option<Handle>) -> PyResult<Self> {
        let handles = Handles { user: engine.worker(py)?.reply_endpoint(id), owner: owner.into() };
        Ok(Self { handles: Guarded::new(handles), closing: PyOnceLock::new(), id, engine: engine.clone() })
    }

    fn handle(&self, py: Python<'_>) -> PyResult<&Handle> {
        let Handles { user, .. } = self.handles.get(py)?;
        if self.closing.get(py).is_some() {
            return Err(exception(py, Error::new(Status::NotConnected, "the endpoint has been closed")));
        }
        Ok(user)
    }

    fn post<'py>(
        this: &Bound<'py, Self>,
        post: impl FnOnce(&Handle) -> ucp::Result<Box<dyn Pending>> + Send,
    ) -> PyResult<Request<'py>> {
        let handle = this.get().handle(this.py())?;
        Operation::start(this.py(), &this.get().engine, Some(this), |_| post(handle))
    }

    fn post_on<'py>(
        this: &Bound<'py, Self>,
        given: Given,
        post: impl FnOnce(&Handle, Buffer) -> Box<dyn Pending> + Send,
    ) -> PyResult<Request<'py>> {
        let context = &this.get().engine.context;
        Self::post(this, |handle| Ok(post(handle, given.prepare(context)?)))
    }

    fn fetch<'py>(
        this: &Bound<'py, Self>,
        key: &RemoteKey,
        offset: usize,
        op: AtomicOp<u64>,
    ) -> PyResult<Request<'py>> {
        let key = key.key.get(this.py())?;
        Self::post(this, |it| Ok(posted(Kind::Control, it.fetch_atomic(key, offset, op), value)))
    }

    fn end(&self, py: Python<'_>, end: fn(Handle) -> ucp::Request<(), Multi>) -> PyResult<Py<PyAny>> {
        let Handles { user, owner } = self.handles.get(py)?;
        let start = || {
            Operation::start(py, &self.engine, None, |_| {
                let owner = owner.lock().take();
                Ok(posted(Kind::Control, owner.map_or_else(|| user.flush(), end), nothing))
            })
        };
        Ok(self.closing.get_or_try_init(py, || start().map(Bound::unbind))?.clone_ref(py))
    }
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && Arc::ptr_eq(&self.engine, &other.engine)
    }
}

impl Hash for Endpoint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

#[pymethods]
impl Endpoint {
    /// Sends a message. The request is over once `data` may be changed; a long message waits for its receive.
    fn send<'py>(this: &Bound<'py, Self>, tag: u64, data: &Bound<'py, PyAny>) -> PyResult<Request<'py>> {
        Self::post_on(
            this,
            Given::to_read(data)?,
            |it, data| with_buffer!(data => posted(Kind::Transfer, it.send(Tag(tag), data), nothing)),
        )
    }

    /// Appends `data` to the stream.
    fn stream_send<'py>(this: &Bound<'py, Self>, data: &Bound<'py, PyAny>) -> PyResult<Request<'py>> {
        Self::post_on(
            this,
            Given::to_read(data)?,
            |it, data| with_buffer!(data => posted(Kind::Transfer, it.stream_send(data), nothing)),
        )
    }

    /// Receives as many bytes as have come and fit, or with `exact` a full buffer, and gives their number.
    ///
    /// That is 0 once the peer has ended the stream, and all that it sent has been received.
    #[pyo3(signature = (buffer, *, exact = false))]
    fn stream_receive<'py>(
        this: &Bound<'py, Self>,
        buffer: &Bound<'py, PyAny>,
        exact: bool,
    ) -> PyResult<Request<'py>> {
        Self::post_on(this, Given::to_write(buffer)?, |it, buffer| {
            with_buffer!(buffer => {
                let request = if exact { it.stream_receive_exact(buffer) } else { it.stream_receive(buffer) };
                posted(Kind::Receive, request, |received| value(received.len))
            })
        })
    }

    /// Ends the outgoing stream. The incoming one, and all else, goes on.
    fn stream_shutdown<'py>(this: &Bound<'py, Self>) -> PyResult<Request<'py>> {
        Self::post(this, |it| Ok(posted(Kind::Control, it.stream_shutdown(), nothing)))
    }

    /// Reads the peer's `Region.pack_key()` or `Lease.key`.
    fn unpack_key(&self, py: Python<'_>, packed: PyBackedBytes) -> PyResult<RemoteKey> {
        let handle = self.handle(py)?;
        without_gil(py, || handle.unpack_key(&packed)).map(RemoteKey::new)
    }

    /// Writes `data` at `offset`. The request is over once `data` may be changed; it has landed after a `flush`.
    fn put<'py>(
        this: &Bound<'py, Self>,
        key: &RemoteKey,
        offset: usize,
        data: &Bound<'py, PyAny>,
    ) -> PyResult<Request<'py>> {
        let key = key.key.get(this.py())?;
        Self::post_on(
            this,
            Given::to_read(data)?,
            |it, data| with_buffer!(data => posted(Kind::Transfer, it.put(key, offset, data), nothing)),
        )
    }

    /// Fills `buffer` from `offset`.
    fn get<'py>(
        this: &Bound<'py, Self>,
        key: &RemoteKey,
        offset: usize,
        buffer: &Bound<'py, PyAny>,
    ) -> PyResult<Request<'py>> {
        let key = key.key.get(this.py())?;
        Self::post_on(
            this,
            Given::to_write(buffer)?,
            |it, buffer| with_buffer!(buffer => posted(Kind::Transfer, it.get(key, offset, buffer), nothing)),
        )
    }

    /// Writes each entry of `batch` to the peer. The request is over once the bytes are in place.
    fn put_batch<'py>(this: &Bound<'py, Self>, batch: &Batch) -> PyResult<Request<'py>> {
        let batch = batch.0.get(this.py())?;
        Self::post(this, |it| Ok(posted(Kind::Transfer, it.put_batch(batch.clone()), nothing)))
    }

    /// Reads each entry of `batch` from the peer.
    fn get_batch<'py>(this: &Bound<'py, Self>, batch: &Batch) -> PyResult<Request<'py>> {
        let batch = batch.0.get(this.py())?;
        Self::post(this, |it| Ok(posted(Kind::Transfer, it.get_batch(batch.clone()), nothing)))
    }

    /// Leases a region, or a slice of one, to this peer. `access` has `r` to get and `w` to put.
    fn grant(this: &Bound<'_, Self>, region: &Bound<'_, PyAny>, access: &str) -> PyResult<Lease> {
        let (py, slice) = (this.py(), only_mapped(region)?);
        let (handle, access) = (this.get().handle(py)?, remote_access(py, access, "rw")?);
        let lease = without_gil(py, || Ok(handle.grant(slice, access)?))?;
        Ok(Lease::new(&this.get().engine, this, lease))
    }

    /// As `grant`, for the pages with these numbers.
    fn grant_pages(
        this: &Bound<'_, Self>,
        region: &Bound<'_, PyAny>,
        pages: &Bound<'_, PyAny>,
        page_size: usize,
        access: &str,
    ) -> PyResult<Lease> {
        let (py, slice) = (this.py(), only_mapped(region)?);
        let (handle, access) = (this.get().handle(py)?, remote_access(py, access, "rw")?);
        let pages =
            page_offsets(pages, "pages", page_size)?.into_iter().map(|start| start..start + page_size);
        let lease = without_gil(py, || Ok(handle.grant_pages(slice, pages, access)?))?;
        Ok(Lease::new(&this.get().engine, this, lease))
    }

    /// Runs `add`, `and`, `or`, `xor` or `swap` on an aligned word of 64 bits, and gives the value that it had.
    fn fetch_atomic<'py>(
        this: &Bound<'py, Self>,
        key: &RemoteKey,
        offset: usize,
        op: &str,
        operand: u64,
    ) -> PyResult<Request<'py>> {
        let op = match op {
            "add" => AtomicOp::Add(operand),
            "and" => AtomicOp::And(operand),
            "or" => AtomicOp::Or(operand),
            "xor" => AtomicOp::Xor(operand),
            "swap" => AtomicOp::Swap(operand),
            _ => {
                return Err(invalid(
                    this.py(),
                    format!("op is {op:?}, and must be add, and, or, xor or swap"),
                ));
            }
        };
        Self::fetch(this, key, offset, op)
    }

    /// Stores `new` in an aligned word of 64 bits if that holds `expected`, and gives the value that it had.
    fn compare_swap<'py>(
        this: &Bound<'py, Self>,
        key: &RemoteKey,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> PyResult<Request<'py>> {
        Self::fetch(this, key, offset, AtomicOp::CompareSwap { expected, new })
    }

    /// Makes later operations, messages included, take effect after earlier ones.
    fn fence(&self, py: Python<'_>) -> PyResult<()> {
        let handle = self.handle(py)?;
        py.detach(|| handle.fence());
        Ok(())
    }

    /// Is over once earlier puts have landed, and earlier messages are on their way.
    fn flush<'py>(this: &Bound<'py, Self>) -> PyResult<Request<'py>> {
        let handle = this.get().handle(this.py())?;
        Operation::start(this.py(), &this.get().engine, Some(this), |worker| {
            // Lets go of the buffers of dropped requests that are over.
            worker.progress();
            Ok(posted(Kind::Control, handle.flush(), nothing))
        })
    }

    /// Is over when the endpoint fails, as it does when its peer dies, and gives the error without raising it.
    fn failed<'py>(this: &Bound<'py, Self>) -> PyResult<Request<'py>> {
        let Self { engine, id, .. } = this.get();
        Operation::start(this.py(), engine, Some(this), |worker| {
            let handle = worker.reply_endpoint(*id);
            Ok(lazy(async move {
                let error = handle.failed().await;
                Ok(Box::new(|py: Python<'_>| Ok(exception(py, error).into_value(py).into_any())) as Value)
            }))
        })
    }

    /// The transport that it sends on, such as `shm` or `tcp`, once that is known.
    #[getter]
    fn transport(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let handle = &self.handles.get(py)?.user;
        Ok(py.detach(|| Some(handle.info()?.route?.0.to_string())))
    }

    /// Flushes and closes it. Once the request is over, the peer reaches no region through it.
    ///
    /// A later `close` or `abort` gives the same request.
    fn close(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.end(py, Handle::close)
    }

    /// Breaks the connection, which the peer sees as a failure. Its requests fail with `CanceledError`.
    fn abort(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.end(py, Handle::abort)
    }
}
