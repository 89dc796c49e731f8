//! Logging, all of which is passed on to libucp.

use crate::abi::*;
use crate::jump::jumps;

unsafe extern "C" {
    fn rucx_log_dispatch();
    fn rucx_fatal_error();
    safe fn rucx_log_push_handler(handler: ucs_log_func_t);
    safe fn rucx_log_pop_handler();
}

jumps! {
    ucs_log_dispatch => rucx_log_dispatch;
    /// What a failed assertion of UCX's macros calls. It logs the message and aborts.
    ucs_fatal_error_format => rucx_fatal_error;
}

/// Gives each log message to `handler` before the handlers that were pushed earlier.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_log_push_handler(handler: ucs_log_func_t) {
    rucx_log_push_handler(handler);
}

/// Removes the handler that was pushed last.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_log_pop_handler() {
    rucx_log_pop_handler();
}
