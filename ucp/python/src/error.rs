//! From ucp's errors to the exceptions of `rucx._errors`.

use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use ucp::{EndpointId, Error, Failed, Status};

/// An error, and how many bytes the message had or the stream gave.
#[derive(Clone)]
pub struct Failure {
    pub error: Error,
    pub len: usize,
    /// Whose flush is to raise it, once its request has been dropped.
    pub endpoint: Option<EndpointId>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, len: 0, endpoint: None }
    }
}

impl<B> From<Failed<B>> for Failure {
    fn from(failed: Failed<B>) -> Self {
        Self { error: failed.error, len: failed.len, endpoint: None }
    }
}

/// The exception for `failure`.
pub fn exception(py: Python<'_>, failure: impl Into<Failure>) -> PyErr {
    let Failure { error, len, .. } = failure.into();
    make(py, &format!("{:?}", error.status()), (error.to_string(), error.vendor_code(), len))
}

/// The exception for an object that cannot be a buffer.
pub fn bad_buffer(py: Python<'_>, message: String) -> PyErr {
    make(py, "BadBuffer", (message, 0, 0))
}

/// The exception for an argument with a wrong value.
pub fn invalid(py: Python<'_>, message: String) -> PyErr {
    exception(py, Error::new(Status::InvalidParam, message))
}

/// The exception for a stream that has ended after `len` bytes of an exact receive.
pub fn end_of_stream(py: Python<'_>, message: String, len: usize) -> PyErr {
    make(py, "EndOfStream", (message, 0, len))
}

/// Extracts an argument that is or holds an integer, with one of this package's errors if that does not fit.
pub fn in_range<'py, T: FromPyObjectOwned<'py>>(argument: &Bound<'py, PyAny>) -> PyResult<T> {
    let py = argument.py();
    argument.extract().map_err(|error| match Into::<PyErr>::into(error) {
        error if error.is_instance_of::<PyOverflowError>(py) => {
            invalid(py, format!("{argument} is out of range: {}", error.value(py)))
        }
        error => error,
    })
}

fn make(py: Python<'_>, status: &str, (message, vendor_code, len): (String, u32, usize)) -> PyErr {
    py.import("rucx._errors")
        .and_then(|errors| errors.call_method1("from_status", (status, message, vendor_code, len)))
        .map_or_else(|error| error, PyErr::from_value)
}

/// Runs `body` with the GIL released, and raises its error.
pub fn without_gil<T: Send>(py: Python<'_>, body: impl FnOnce() -> ucp::Result<T> + Send) -> PyResult<T> {
    py.detach(body).map_err(|error| exception(py, error))
}
