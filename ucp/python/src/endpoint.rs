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
use crate::error::{Failure, bad_buffer, end_of_stream, exception, in_range, invalid};
use crate::guarded::Guarded;
use crate::integers::page_offsets;
use crate::lease::Lease;
use crate::operation::{Call, Operation, Request};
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
    pub id: EndpointId,
    /// False for the `sender` of a message.
    is_owner: bool,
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
        let is_owner = owner.is_some();
        let handles = Handles { user: engine.worker(py)?.reply_endpoint(id), owner: owner.into() };
        Ok(Self {
            handles: Guarded::new(handles),
            closing: PyOnceLock::new(),
            id,
            is_owner,
            engine: engine.clone(),
        })
    }

    /// The exception for a `failure` of the method `name`, which says what was tried and with whom.
    pub fn explain(&self, py: Python<'_>, name: &str, failure: impl Into<Failure>) -> PyErr {
        let (Failure { mut error, len, endpoint }, user) = match self.handles.get(py) {
            Ok(handles) => (failure.into(), &handles.user),
            Err(inherited) => return inherited,
        };
        let (info, peer) = py.detach(|| (user.info(), user.peer_name()));
        let attempt = peer.map_or_else(|| name.to_owned(), |peer| format!("{name} with {peer}"));
        match (error.status(), info) {
            // The worker forgets a connection that it does not own as soon as that ends.
            (Status::NotConnected, None) if !self.is_owner && !self.engine.is_closed() => {
                let message = "this sender has died or closed its connection, or cancelling has broken that";
                error = Error::new(Status::ConnectionReset, message);
            }
            (Status::ConnectionReset, Some(info)) if name == "stream_receive" && info.error.is_none() => {
                return end_of_stream(py, format!("{attempt}: the stream ended after {len} bytes"), len);
            }
            _ => {}
        }
        // The Rust API's messages that start so name both already.
        if !error.to_string().starts_with("cannot ") {
            error = error.context(attempt);
        }
        exception(py, Failure { error, len, endpoint })
    }

    fn handle(&self, py: Python<'_>, name: &str) -> PyResult<&Handle> {
        let Handles { user, .. } = self.handles.get(py)?;
        if self.closing.get(py).is_some() {
            return Err(self.explain(
                py,
                name,
                Error::new(Status::NotConnected, "the endpoint has been closed"),
            ));
        }
        Ok(user)
    }

    /// Runs a method that makes no request, with the GIL released.
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        name: &str,
        body: impl FnOnce(&Handle) -> ucp::Result<T> + Send,
    ) -> PyResult<T> {
        let handle = self.handle(py, name)?;
        py.detach(|| body(handle)).map_err(|error| self.explain(py, name, error))
    }

    fn post<'py>(
        this: &Bound<'py, Self>,
        name: &'static str,
        post: impl FnOnce(&Handle) -> ucp::Result<Box<dyn Pending>> + Send,
    ) -> PyResult<Request<'py>> {
        let handle = this.get().handle(this.py(), name)?;
        Operation::start(this.py(), &this.get().engine, Call::on(name, this), |_| post(handle))
    }

    fn post_on<'py>(
        this: &Bound<'py, Self>,
        name: &'static str,
        given: Given,
        post: impl FnOnce(&Handle, Buffer) -> Box<dyn Pending> + Send,
    ) -> PyResult<Request<'py>> {
        let (engine, handle) = (&this.get().engine, this.get().handle(this.py(), name)?);
        let call = Call { buffer: given.owner(), ..Call::on(name, this) };
        Operation::start(this.py(), engine, call, |_| Ok(post(handle, given.prepare(&engine.context)?)))
    }

    fn fetch<'py>(
        this: &Bound<'py, Self>,
        key: &RemoteKey,
        offset: usize,
        op: AtomicOp<u64>,
    ) -> PyResult<Request<'py>> {
        let key = key.key.get(this.py())?;
        Self::post(this, "atomic operation", |it| {
            Ok(posted(Kind::Control, it.fetch_atomic(key, offset, op), value))
        })
    }

    fn end(
        &self,
        py: Python<'_>,
        name: &'static str,
        end: impl FnOnce(Handle) -> Box<dyn Pending> + Send,
    ) -> PyResult<Py<PyAny>> {
        let owner = &self.handles.get(py)?.owner;
        if !self.is_owner {
            let message =
                "a message's sender does not own its connection: end the one from connect or accept";
            return Err(self.explain(py, name, Error::new(Status::Unsupported, message)));
        }
        let start = || {
            Operation::start(py, &self.engine, Call::named(name), |_| {
                Ok(end(owner.lock().take().ok_or(Status::NotConnected)?))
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
    fn send<'py>(
        this: &Bound<'py, Self>,
        #[pyo3(from_py_with = in_range)] tag: u64,
        data: &Bound<'py, PyAny>,
    ) -> PyResult<Request<'py>> {
        Self::post_on(
            this,
            "send",
            Given::to_read(data)?,
            |it, data| with_buffer!(data => posted(Kind::Transfer, it.send(Tag(tag), data), nothing)),
        )
    }

    /// Appends `data` to the stream.
    fn stream_send<'py>(this: &Bound<'py, Self>, data: &Bound<'py, PyAny>) -> PyResult<Request<'py>> {
        Self::post_on(
            this,
            "stream_send",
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
        Self::post_on(this, "stream_receive", Given::to_write(buffer)?, |it, buffer| {
            with_buffer!(buffer => {
                let request = if exact { it.stream_receive_exact(buffer) } else { it.stream_receive(buffer) };
                posted(Kind::Receive, request, |received| value(received.len))
            })
        })
    }

    /// Ends the outgoing stream. The incoming one, and all else, goes on.
    fn stream_shutdown<'py>(this: &Bound<'py, Self>) -> PyResult<Request<'py>> {
        Self::post(this, "stream_shutdown", |it| Ok(posted(Kind::Control, it.stream_shutdown(), nothing)))
    }

    /// Reads the peer's `Region.pack_key()` or `Lease.key`.
    fn unpack_key(&self, py: Python<'_>, packed: PyBackedBytes) -> PyResult<RemoteKey> {
        self.call(py, "unpack_key", |it| it.unpack_key(&packed)).map(RemoteKey::new)
    }

    /// Writes `data` at `offset`. The request is over once `data` may be changed; it has landed after a `flush`.
    fn put<'py>(
        this: &Bound<'py, Self>,
        key: &RemoteKey,
        #[pyo3(from_py_with = in_range)] offset: usize,
        data: &Bound<'py, PyAny>,
    ) -> PyResult<Request<'py>> {
        let key = key.key.get(this.py())?;
        Self::post_on(
            this,
            "put",
            Given::to_read(data)?,
            |it, data| with_buffer!(data => posted(Kind::Transfer, it.put(key, offset, data), nothing)),
        )
    }

    /// Fills `buffer` from `offset`.
    fn get<'py>(
        this: &Bound<'py, Self>,
        key: &RemoteKey,
        #[pyo3(from_py_with = in_range)] offset: usize,
        buffer: &Bound<'py, PyAny>,
    ) -> PyResult<Request<'py>> {
        let key = key.key.get(this.py())?;
        Self::post_on(
            this,
            "get",
            Given::to_write(buffer)?,
            |it, buffer| with_buffer!(buffer => posted(Kind::Transfer, it.get(key, offset, buffer), nothing)),
        )
    }

    /// Writes each entry of `batch` to the peer. The request is over once the bytes are in place.
    fn put_batch<'py>(this: &Bound<'py, Self>, batch: &Batch) -> PyResult<Request<'py>> {
        let batch = batch.0.get(this.py())?;
        Self::post(this, "put_batch", |it| Ok(posted(Kind::Transfer, it.put_batch(batch.clone()), nothing)))
    }

    /// Reads each entry of `batch` from the peer.
    fn get_batch<'py>(this: &Bound<'py, Self>, batch: &Batch) -> PyResult<Request<'py>> {
        let batch = batch.0.get(this.py())?;
        if !batch.is_writable() {
            return Err(bad_buffer(
                this.py(),
                "batch has a read-only region, which a get has to write".to_owned(),
            ));
        }
        Self::post(this, "get_batch", |it| Ok(posted(Kind::Transfer, it.get_batch(batch.clone()), nothing)))
    }

    /// Leases a region, or a slice of one, to this peer. `access` has `r` to get and `w` to put.
    fn grant(this: &Bound<'_, Self>, region: &Bound<'_, PyAny>, access: &str) -> PyResult<Lease> {
        let (py, slice) = (this.py(), only_mapped(region)?);
        let access = remote_access(py, access, "rw")?;
        let lease = this.get().call(py, "grant", |it| Ok(it.grant(slice, access)?))?;
        Ok(Lease::new(&this.get().engine, this, lease))
    }

    /// As `grant`, for the pages with these numbers.
    fn grant_pages(
        this: &Bound<'_, Self>,
        region: &Bound<'_, PyAny>,
        pages: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = in_range)] page_size: usize,
        access: &str,
    ) -> PyResult<Lease> {
        let (py, slice) = (this.py(), only_mapped(region)?);
        let access = remote_access(py, access, "rw")?;
        let pages =
            page_offsets(pages, "pages", page_size)?.into_iter().map(|start| start..start + page_size);
        let lease = this.get().call(py, "grant_pages", |it| Ok(it.grant_pages(slice, pages, access)?))?;
        Ok(Lease::new(&this.get().engine, this, lease))
    }

    /// Runs `add`, `and`, `or`, `xor` or `swap` on an aligned word of 64 bits, and gives the value that it had.
    fn fetch_atomic<'py>(
        this: &Bound<'py, Self>,
        key: &RemoteKey,
        #[pyo3(from_py_with = in_range)] offset: usize,
        op: &str,
        #[pyo3(from_py_with = in_range)] operand: u64,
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
        #[pyo3(from_py_with = in_range)] offset: usize,
        #[pyo3(from_py_with = in_range)] expected: u64,
        #[pyo3(from_py_with = in_range)] new: u64,
    ) -> PyResult<Request<'py>> {
        Self::fetch(this, key, offset, AtomicOp::CompareSwap { expected, new })
    }

    /// Makes later operations, messages included, take effect after earlier ones.
    fn fence(&self, py: Python<'_>) -> PyResult<()> {
        let handle = self.handle(py, "fence")?;
        py.detach(|| handle.fence());
        Ok(())
    }

    /// Is over once earlier puts have landed, and earlier messages are on their way.
    ///
    /// It raises the first failure of a request of this endpoint that was dropped, as `close` does.
    fn flush<'py>(this: &Bound<'py, Self>) -> PyResult<Request<'py>> {
        let (Self { engine, id, .. }, handle) = (this.get(), this.get().handle(this.py(), "flush")?);
        Operation::start(this.py(), engine, Call::on("flush", this), |worker| {
            // Lets go of the buffers of dropped requests that are over.
            worker.progress();
            Ok(engine.unseen.after(handle.flush(), Some(*id)))
        })
    }

    /// Is over when the endpoint fails, as it does when its peer dies, and gives the error without raising it.
    fn failed<'py>(this: &Bound<'py, Self>) -> PyResult<Request<'py>> {
        let Self { engine, id, .. } = this.get();
        let endpoint = this.clone().unbind();
        Operation::start(this.py(), engine, Call::on("failed", this), |worker| {
            let handle = worker.reply_endpoint(*id);
            // From now on the peer is watched, whether or not anyone waits.
            let known = handle.error();
            Ok(lazy(async move {
                let error = if let Some(error) = known { error } else { handle.failed().await };
                let explain =
                    move |py: Python<'_>| endpoint.get().explain(py, "connection", error).into_value(py);
                Ok(Box::new(|py: Python<'_>| Ok(explain(py).into_any())) as Value)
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
        self.end(py, "close", |it| self.engine.unseen.after(it.close(), Some(self.id)))
    }

    /// Breaks the connection, which the peer sees as a failure. Its requests fail with `CanceledError`.
    fn abort(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.end(py, "abort", |it| posted(Kind::Control, it.abort(), nothing))
    }
}
