//! `libucc.so.1`: lets an Open MPI that is linked to UCC load where it gets our `libucs.so.0`.
//!
//! The real UCC needs the real libucs. `rucx-run` puts this one on the library path only together with ours, so the
//! loader picks both real ones or neither.
//!
//! Open MPI leaves UCC off unless asked. If it is asked, its first call is refused, and it goes on without.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint};

const UCC_ERR_NOT_SUPPORTED: c_int = -1;

/// Gives version 0.0.0.
///
/// # Safety
/// Each argument can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_get_version(major: *mut c_uint, minor: *mut c_uint, release: *mut c_uint) {
    for part in [major, minor, release] {
        // SAFETY: the client passes three places that can be written.
        unsafe { part.write(0) };
    }
}

/// Says why every call fails.
#[unsafe(no_mangle)]
pub extern "C" fn ucc_status_string(_status: c_int) -> *const c_char {
    c"rucx-run did not find UCC: put its folder and UCX's on LD_LIBRARY_PATH".as_ptr()
}

/// Defines calls that read no argument, which the C calling convention lets them leave undeclared.
macro_rules! refuse {
    ($($name:ident)*) => {$(
        /// Answers `UCC_ERR_NOT_SUPPORTED`.
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> c_int {
            UCC_ERR_NOT_SUPPORTED
        }
    )*};
}

refuse! {
    ucc_collective_finalize ucc_collective_init ucc_collective_post ucc_context_config_modify
    ucc_context_config_read ucc_context_config_release ucc_context_create ucc_context_destroy ucc_context_get_attr
    ucc_context_progress ucc_finalize ucc_init_version ucc_lib_config_modify ucc_lib_config_read
    ucc_lib_config_release ucc_lib_get_attr ucc_team_create_post ucc_team_create_test ucc_team_destroy
}
