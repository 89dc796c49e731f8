//! The client's log handlers, which get both its own messages and rucx's. `libucs.so.0` passes its calls on to here.
//!
//! A message goes to the newest handler first, and is printed only if none stops it. No lock is held during a handler.

use std::ffi::CString;
use std::ptr;

use parking_lot::Mutex;
use ucs::log::{EventLevel as Level, Metadata};

use crate::abi::*;
use crate::boundary::{entity_name, guard};
use crate::jump::jumps;

/// Oldest first.
static HANDLERS: Mutex<Vec<ucs_log_func_t>> = Mutex::new(Vec::new());

unsafe extern "C" {
    fn c_log_dispatch();
    fn c_fatal_error();
    fn c_call_handler(
        handler: ucs_log_func_t,
        file: *const c_char,
        line: c_uint,
        function: *const c_char,
        level: ucs_log_level_t,
        component: *const ucs_log_component_config_t,
        format: *const c_char,
        ...
    ) -> ucs_log_func_rc_t;
}

jumps! {
    /// UCXX imports this, and links to no library of ours but `libucp.so.0`.
    ucs_log_dispatch => c_log_dispatch;
    rucx_log_dispatch => c_log_dispatch;
    rucx_fatal_error => c_fatal_error;
}

#[unsafe(no_mangle)]
extern "C" fn rucx_log_push_handler(handler: ucs_log_func_t) {
    guard(|| {
        ucs::log::divert(offer_event);
        HANDLERS.lock().push(handler);
    })
}

#[unsafe(no_mangle)]
extern "C" fn rucx_log_pop_handler() {
    HANDLERS.lock().pop();
}

/// Gives `message` to the handlers, and says whether one stopped it. A null `component` stands for the library's own.
///
/// # Safety
/// The promises about parameters and callbacks.
#[unsafe(no_mangle)]
unsafe extern "C" fn rucx_log_offer(
    file: *const c_char,
    line: c_uint,
    function: *const c_char,
    level: ucs_log_level_t,
    component: *const ucs_log_component_config_t,
    message: *const c_char,
) -> bool {
    let own =
        ucs_log_component_config_t { log_level: level, name: entity_name("UCX"), file_filter: c"*".as_ptr() };
    let component = if component.is_null() { &raw const own } else { component };
    let count = HANDLERS.lock().len();
    (0..count).rev().any(|index| {
        let handler = HANDLERS.lock().get(index).copied().flatten();
        // SAFETY: the handler is sound by the promise about callbacks, and the format takes the one string.
        handler.is_some()
            && unsafe {
                c_call_handler(handler, file, line, function, level, component, c"%s".as_ptr(), message)
            } == UCS_LOG_FUNC_RC_STOP
    })
}

fn offer_event(event: &Metadata<'_>, text: &str) -> bool {
    let level = match *event.level() {
        Level::ERROR => UCS_LOG_LEVEL_ERROR,
        Level::WARN => UCS_LOG_LEVEL_WARN,
        Level::INFO => UCS_LOG_LEVEL_INFO,
        Level::DEBUG => UCS_LOG_LEVEL_DEBUG,
        Level::TRACE => UCS_LOG_LEVEL_TRACE,
    };
    let [file, module, text] = [event.file().unwrap_or_default(), event.target(), text]
        .map(|text| CString::new(text.replace('\0', " ")).unwrap_or_default());
    let line = event.line().unwrap_or(0);
    // SAFETY: the three strings end in a zero, and outlive the call.
    unsafe { rucx_log_offer(file.as_ptr(), line, module.as_ptr(), level, ptr::null(), text.as_ptr()) }
}
