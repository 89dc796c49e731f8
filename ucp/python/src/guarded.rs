//! How a Python object holds one of ucp's.
//!
//! Dropping that can wait for a peer, so it releases the GIL. A forked child neither uses nor drops what it has
//! inherited, since a thread that the child lacks may have held its lock.

use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;
use ucp::{Error, Status};

use crate::error::exception;

/// How many forks lie between this process and the one that imported the module.
static GENERATION: AtomicU32 = AtomicU32::new(0);

#[pyfunction]
pub fn note_fork() {
    // Relaxed: the child has one thread.
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

pub struct Guarded<T: Send> {
    /// `None` only once it is being dropped.
    value: Option<T>,
    generation: u32,
}

impl<T: Send> Guarded<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), generation: GENERATION.load(Ordering::Relaxed) }
    }

    pub fn get(&self, py: Python<'_>) -> PyResult<&T> {
        self.value.as_ref().filter(|_| !self.is_inherited()).ok_or_else(|| {
            let message = "this object is the parent process's: a forked child has to make its own Context";
            exception(py, Error::new(Status::Unsupported, message))
        })
    }

    fn take(&mut self) -> Option<T> {
        let value = self.value.take();
        if self.is_inherited() {
            std::mem::forget(value);
            return None;
        }
        value
    }

    pub fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(Ordering::Relaxed)
    }
}

impl<T: Send> Drop for Guarded<T> {
    fn drop(&mut self) {
        if let Some(value) = self.take() {
            Python::try_attach(|py| py.detach(|| drop(value)));
        }
    }
}
