//! `libuct.so.0`: lets clients that link to the UCT C API load, and tells them that it has no components.
//!
//! With no component a client can come by no domain, interface or endpoint, so every other call refuses.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::ptr;

const UCS_OK: i8 = 0;
const UCS_ERR_UNSUPPORTED: i8 = -22;

/// Answers with an empty list.
///
/// # Safety
/// Both arguments can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_query_components(components: *mut *mut c_void, count: *mut c_uint) -> i8 {
    // SAFETY: the client passes two places that can be written.
    unsafe {
        components.write(ptr::null_mut());
        count.write(0);
    }
    UCS_OK
}

/// Defines calls that read no argument, which the C calling convention lets them leave undeclared.
macro_rules! calls {
    (refuse: $($refusing:ident)*; release: $($releasing:ident)*;) => {
        $(
            /// Answers `UCS_ERR_UNSUPPORTED`.
            #[unsafe(no_mangle)]
            pub extern "C" fn $refusing() -> i8 {
                UCS_ERR_UNSUPPORTED
            }
        )*
        $(
            /// Does nothing, as nothing was given out.
            #[unsafe(no_mangle)]
            pub extern "C" fn $releasing() {}
        )*
    };
}

calls! {
    refuse:
        uct_component_query uct_ep_connect_to_ep uct_ep_create uct_ep_get_address uct_iface_get_address
        uct_iface_get_device_address uct_iface_open uct_iface_query uct_iface_set_am_handler
        uct_md_config_read uct_md_iface_config_read uct_md_mem_dereg uct_md_mem_reg uct_md_mkey_pack
        uct_md_open uct_md_query uct_md_query_tl_resources uct_rkey_release uct_rkey_unpack
        uct_worker_create;
    release:
        uct_config_release uct_ep_destroy uct_iface_close uct_md_close uct_release_component_list
        uct_release_tl_resource_list uct_worker_destroy;
}
