//! The names of enumerations' values, which clients index and search.
//!
//! A program may hold a copy of each array, so each is as long as UCX's.

use std::ffi::CStr;
use std::ptr;

use crate::abi::*;

/// A C string that lasts for ever, or null.
#[repr(transparent)]
pub struct Name(*const c_char);

// SAFETY: the string is never written.
unsafe impl Sync for Name {}

impl Name {
    /// Whether this is `text`, in either case.
    pub fn is(&self, text: &str) -> bool {
        // SAFETY: a name that is not null is a literal.
        !self.0.is_null()
            && unsafe { CStr::from_ptr(self.0) }.to_bytes().eq_ignore_ascii_case(text.as_bytes())
    }
}

macro_rules! names {
    (@one null) => { Name(ptr::null()) };
    (@one $name:literal) => { Name($name.as_ptr()) };
    ($($name:tt)*) => { [$(names!(@one $name)),*] };
}

#[unsafe(no_mangle)]
static ucs_thread_mode_names: [Name; 3] = names!(c"single" c"serialized" c"multi");

#[unsafe(no_mangle)]
static ucs_memory_type_names: [Name; UCS_MEMORY_TYPE_LAST as usize + 2] = names!(
    c"host" c"cuda" c"cuda-managed" c"rocm" c"rocm-managed" c"rdma" c"ze-host" c"ze-device" c"ze-managed" c"gaudi"
    c"unknown" null
);

#[unsafe(no_mangle)]
pub static ucs_log_level_names: [Name; UCS_LOG_LEVEL_PRINT as usize + 1] = names!(
    c"FATAL" c"ERROR" c"WARN" c"DIAG" c"INFO" c"DEBUG" c"TRACE" c"REQ" c"DATA" c"ASYNC" c"FUNC" c"POLL" null c"PRINT"
);
