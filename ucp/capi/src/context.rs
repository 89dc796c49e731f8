//! What a `ucp_context_h` points to: a context, and what the client said when making it.

use std::ffi::CString;

use hashbrown::HashSet;
use parking_lot::Mutex;

use crate::abi::*;
use crate::request::ClientArea;

/// Shared by the handle and each of its workers.
pub struct Context {
    pub inner: ucp::Context,
    pub name: String,
    /// Bits of [`ucp_feature`].
    pub features: u64,
    pub client_area: ClientArea,
    pub names: Names,
}

impl Context {
    /// # Safety
    /// The promise about handles: the context is not cleaned up during `'a`.
    pub unsafe fn of<'a>(handle: ucp_context_h) -> &'a Self {
        // SAFETY: a live handle is the address of the context that `ucp_init_version` put in an `Arc`.
        unsafe { &*handle.cast() }
    }

    /// Whether remote write implies atomic operations, for which C has no right of its own.
    pub fn has_atomics(&self) -> bool {
        self.features & (UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64) != 0
    }
}

/// Strings that C has been given pointers to.
#[derive(Default)]
pub struct Names(Mutex<HashSet<CString>>);

impl Names {
    /// `name`, at an address that is good for as long as `self`.
    pub fn intern(&self, name: &str) -> *const c_char {
        self.0.lock().get_or_insert(CString::new(name).unwrap_or_default()).as_ptr()
    }
}
