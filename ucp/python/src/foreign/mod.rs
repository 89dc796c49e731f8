//! Memory that crosses between Python's objects and ucp with no copy. All of this crate's `unsafe` is here.
//!
//! A [`Foreign`] holds a Python object that keeps its bytes where they are, and whoever uses the bytes holds the
//! `Foreign`. It can be dropped on any thread, and never waits for the GIL.
#![allow(unsafe_code)]

mod dlpack;
mod export;
mod protocol;

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

pub use export::view_of;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ucp::{Access, Context, MapOptions, MemoryType, Region, Span};

use crate::error::bad_buffer;

/// The bytes of a C-contiguous Python object.
pub struct Foreign {
    span: Span,
    is_writable: bool,
    is_on_gpu: bool,
    owner: Arc<Py<PyAny>>,
}

impl Foreign {
    /// Borrows `object`, which errors call `name`.
    pub fn borrow(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        let py = object.py();
        if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            return Ok(Self::new(object, Span::of(bytes.as_bytes()), false, false));
        }
        let has_dlpack = || object.hasattr(intern!(py, "__dlpack__"));
        if protocol::is_offered(object) {
            match protocol::borrow(object, name) {
                // CuPy offers the protocol, and refuses it for a GPU's memory.
                Err(refusal) if has_dlpack()? => dlpack::borrow(object, name).map_err(|_| refusal),
                result => result,
            }
        } else if has_dlpack()? {
            dlpack::borrow(object, name)
        } else {
            let kind = object.get_type().name()?;
            Err(PyTypeError::new_err(format!(
                "{name} must offer the buffer protocol or DLPack, and {kind} does not"
            )))
        }
    }

    /// As [`borrow`](Self::borrow), for an object that is to be written.
    pub fn borrow_writable(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        Some(Self::borrow(object, name)?)
            .filter(|it| it.is_writable)
            .ok_or_else(|| bad_buffer(object.py(), format!("{name} is read-only, and has to be written")))
    }

    fn new(owner: &Bound<'_, PyAny>, span: Span, is_writable: bool, is_on_gpu: bool) -> Self {
        // An empty object's pointer may be null.
        let span = if span.is_empty() { Span::new(NonNull::dangling().as_ptr(), 0) } else { span };
        Self {
            span,
            is_writable,
            is_on_gpu: is_on_gpu && !span.is_empty(),
            owner: owner.clone().unbind().into(),
        }
    }

    /// Its reference to the object, for as long as it lives.
    pub fn owner(&self) -> Weak<Py<PyAny>> {
        Arc::downgrade(&self.owner)
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// The rights that this process has over it.
    pub fn local_access(&self) -> Access {
        if self.is_writable { Access::LOCAL_READ | Access::LOCAL_WRITE } else { Access::LOCAL_READ }
    }

    /// Its bytes as a buffer of ucp's, or itself if it is on a GPU.
    pub fn into_host(self) -> Result<Host, Self> {
        if self.is_on_gpu { Err(self) } else { Ok(Host(self)) }
    }

    /// A region that keeps it, with the rights that it allows this process, and `remote` for peers.
    pub fn map(self, context: &Context, remote: Access) -> ucp::Result<Region> {
        assert!(self.is_writable || !remote.intersects(Access::WRITING), "a right that the object allows");
        let options = MapOptions::new().access(self.local_access() | remote);
        match self.into_host() {
            Ok(host) if host.0.is_writable => context.map(host, options),
            Ok(host) => context.map_read_only(host, options),
            // SAFETY: the region owns `gpu`, which keeps the memory allocated, and has no right that its producer withheld.
            Err(gpu) => unsafe {
                context.map_raw_owned(gpu.span, gpu, options.memory_type(MemoryType::Cuda))
            },
        }
    }
}

/// A [`Foreign`] in the host's memory. ucp takes a slice of it only to learn where it is.
pub struct Host(Foreign);

impl AsRef<[u8]> for Host {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are the host's, and `owner` keeps them in place.
        unsafe { self.0.span.as_slice() }
    }
}

impl AsMut<[u8]> for Host {
    fn as_mut(&mut self) -> &mut [u8] {
        assert!(self.0.is_writable, "an object that was borrowed to be written");
        // SAFETY: the bytes are the host's, `owner` keeps them in place, and their exporter lets them be written.
        unsafe { self.0.span.as_mut_slice() }
    }
}

fn not_contiguous(py: Python<'_>, name: &str) -> PyErr {
    bad_buffer(
        py,
        format!("{name} is not C-contiguous, so it cannot be used in place: make a contiguous copy"),
    )
}
