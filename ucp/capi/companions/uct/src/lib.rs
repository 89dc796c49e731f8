//! `libuct.so.0`: lets clients of the UCT C API load, and list transports and devices.
//!
//! A client can come by no worker, interface or endpoint, so every other call refuses.
#![allow(unsafe_code)]

mod abi;
mod query;

use abi::*;

/// Defines calls that read no argument, which the C calling convention lets them leave undeclared.
macro_rules! calls {
    (refuse: $($refusing:ident)*; release: $($releasing:ident)*;) => {
        $(
            /// Answers `UCS_ERR_UNSUPPORTED`.
            #[unsafe(no_mangle)]
            pub extern "C" fn $refusing() -> ucs_status_t {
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
        uct_ep_connect_to_ep uct_ep_create uct_ep_get_address uct_iface_get_address uct_iface_get_device_address
        uct_iface_open uct_iface_query uct_iface_set_am_handler uct_md_iface_config_read uct_md_mem_dereg
        uct_md_mem_reg uct_md_mkey_pack uct_md_query uct_rkey_release uct_rkey_unpack uct_worker_create;
    release:
        uct_ep_destroy uct_iface_close uct_worker_destroy;
}
