//! A pointer to a verbs object, which is destroyed once, and only by the process that made it.
//!
//! A forked child shares its parent's connection to the kernel, so what it destroyed the parent would lose.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::NonNull;
use std::{any, io, process};

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        Self(process::id())
    }

    /// False in a forked child.
    pub fn is_current(self) -> bool {
        self.0 == process::id()
    }
}

pub(super) struct Handle<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    maker: Process,
}

// SAFETY: every verb may be called from any thread, and at the same time as any other but a destructor.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: verbs may run at the same time on one object, and its destructor runs only once it is no longer shared.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what a verb has just returned: an object, or null with the cause in `errno`.
    ///
    /// # Safety
    /// `destroy` is the object's destructor, and nothing else calls it.
    pub unsafe fn new(raw: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, destroy, maker: Process::current() })
    }

    /// False in a forked child.
    pub fn is_ours(&self) -> bool {
        self.maker.is_current()
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if !self.is_ours() {
            return;
        }
        // SAFETY: `new` was given the object's destructor, which nothing else calls.
        if let Err(cause) = check(unsafe { (self.destroy)(self.raw()) }) {
            ucs::warn!("cannot destroy an {}: {cause}", any::type_name::<T>());
        }
    }
}

/// The result of a verb that returns 0, an error number, or -1 with the number in `errno`.
#[inline]
pub(super) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}
