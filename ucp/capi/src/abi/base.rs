//! Log levels, values of options, printing flags and socket addresses.

use super::*;

c_enums! {
    /// How much is logged.
    #[repr(u32)]
    enum ucs_log_level_t {
        UCS_LOG_LEVEL_FATAL = 0,
        UCS_LOG_LEVEL_ERROR = 1,
        UCS_LOG_LEVEL_WARN = 2,
        UCS_LOG_LEVEL_DIAG = 3,
        UCS_LOG_LEVEL_INFO = 4,
        UCS_LOG_LEVEL_DEBUG = 5,
        UCS_LOG_LEVEL_TRACE = 6,
        UCS_LOG_LEVEL_TRACE_REQ = 7,
        UCS_LOG_LEVEL_TRACE_DATA = 8,
        UCS_LOG_LEVEL_TRACE_ASYNC = 9,
        UCS_LOG_LEVEL_TRACE_FUNC = 10,
        UCS_LOG_LEVEL_TRACE_POLL = 11,
        UCS_LOG_LEVEL_LAST = 12,
        UCS_LOG_LEVEL_PRINT = 13,
    }

    /// What `ucp_config_print` writes.
    #[repr(u32)]
    enum ucs_config_print_flags_t {
        /// A `UCX_KEY=VALUE` line for each option.
        UCS_CONFIG_PRINT_CONFIG = 1 << 0,
        /// The title.
        UCS_CONFIG_PRINT_HEADER = 1 << 1,
        /// Each option's help.
        UCS_CONFIG_PRINT_DOC = 1 << 2,
        /// No effect: no option is hidden.
        UCS_CONFIG_PRINT_HIDDEN = 1 << 3,
        /// Options that have their default value as comments.
        UCS_CONFIG_PRINT_COMMENT_DEFAULT = 1 << 4,
    }

    /// How UCX runs its background work. rucx always uses a thread.
    #[repr(u32)]
    enum ucs_async_mode_t {
        UCS_ASYNC_MODE_SIGNAL = 0,
        UCS_ASYNC_MODE_THREAD = 1,
        UCS_ASYNC_MODE_THREAD_SPINLOCK = 1,
        UCS_ASYNC_MODE_THREAD_MUTEX = 2,
        UCS_ASYNC_MODE_POLL = 3,
        UCS_ASYNC_MODE_LAST = 4,
    }

    /// The value of an option that may be left to the library.
    #[repr(u32)]
    enum ucs_ternary_auto_value_t {
        UCS_NO = 0,
        UCS_YES = 1,
        UCS_TRY = 2,
        UCS_AUTO = 3,
        UCS_TERNARY_LAST = 4,
    }

    /// Whether an option's list stands for everything, for what it names, or for all else.
    #[repr(u32)]
    enum ucs_config_allow_list_mode_t {
        UCS_CONFIG_ALLOW_LIST_ALLOW_ALL = 0,
        UCS_CONFIG_ALLOW_LIST_ALLOW = 1,
        UCS_CONFIG_ALLOW_LIST_NEGATE = 2,
    }
}

/// A source of log messages.
#[repr(C)]
pub struct ucs_log_component_config_t {
    /// The most detailed level that it wants logged.
    pub log_level: ucs_log_level_t,
    pub name: [c_char; 16],
    /// A glob of the source files that may log.
    pub file_filter: *const c_char,
}

/// A socket address that the caller owns.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_sock_addr_t {
    pub addr: *const sockaddr,
    pub addrlen: socklen_t,
}
