//! Handlers of log messages.

use super::*;

c_enums! {
    /// What a handler answers.
    #[repr(u32)]
    enum ucs_log_func_rc_t {
        /// The message has been dealt with.
        UCS_LOG_FUNC_RC_STOP = 0,
        /// The handler that was pushed before gets it too. After the last, it is printed.
        UCS_LOG_FUNC_RC_CONTINUE = 1,
    }
}

/// Takes a log message as a `printf` format and its arguments. Any thread may call it, and it may not use a worker.
pub type ucs_log_func_t = Option<
    unsafe extern "C" fn(
        file: *const c_char,
        line: c_uint,
        function: *const c_char,
        level: ucs_log_level_t,
        comp_conf: *const ucs_log_component_config_t,
        message: *const c_char,
        ap: va_list,
    ) -> ucs_log_func_rc_t,
>;
