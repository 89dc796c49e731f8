//! Making and querying a worker.

use super::*;

c_enums! {
    /// Which fields of `ucp_worker_params_t` count.
    #[repr(u64)]
    enum ucp_worker_params_field {
        UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
        UCP_WORKER_PARAM_FIELD_CPU_MASK = 1 << 1,
        UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2,
        UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
        UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
        UCP_WORKER_PARAM_FIELD_FLAGS = 1 << 5,
        UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
        UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
        UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8,
    }

    /// Flags of a worker.
    #[repr(u32)]
    enum ucp_worker_flags_t {
        UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 1 << 0,
    }

    /// What should wake a worker. Everything does, whatever is asked; `EDGE` applies to `event_fd`.
    #[repr(u32)]
    enum ucp_wakeup_event_t {
        UCP_WAKEUP_RMA = 1 << 0,
        UCP_WAKEUP_AMO = 1 << 1,
        UCP_WAKEUP_TAG_SEND = 1 << 2,
        UCP_WAKEUP_TAG_RECV = 1 << 3,
        UCP_WAKEUP_TX = 1 << 10,
        UCP_WAKEUP_RX = 1 << 11,
        UCP_WAKEUP_EDGE = 1 << 16,
    }

    /// Which fields of `ucp_worker_attr_t` count.
    #[repr(u64)]
    enum ucp_worker_attr_field {
        UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
        UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
        UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
        UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
        UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
        UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5,
    }

    /// Which address is wanted.
    #[repr(u32)]
    enum ucp_worker_address_flags_t {
        /// One for peers on other hosts only.
        UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0,
    }

    /// Which fields of `ucp_worker_address_attr_t` count.
    #[repr(u64)]
    enum ucp_worker_address_attr_field {
        UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1 << 0,
    }
}

/// What `ucp_worker_create` takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_worker_params_t {
    pub field_mask: u64,
    pub thread_mode: ucs_thread_mode_t,
    /// A hint that is not used.
    pub cpu_mask: ucs_cpu_set_t,
    /// Bits of `ucp_wakeup_event_t`.
    pub events: c_uint,
    /// What `event_fd` reports for this worker.
    pub user_data: *mut c_void,
    /// The client's own epoll descriptor, which the worker joins.
    pub event_fd: c_int,
    pub flags: u64,
    pub name: *const c_char,
    /// A power of two that the data of active messages is aligned to.
    pub am_alignment: usize,
    /// What listeners see with `UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID`.
    pub client_id: u64,
}

/// What `ucp_worker_query` fills in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_worker_attr_t {
    pub field_mask: u64,
    pub thread_mode: ucs_thread_mode_t,
    /// Set by the caller: bits of `ucp_worker_address_flags_t`.
    pub address_flags: u32,
    /// To be given back with `ucp_worker_release_address`.
    pub address: *mut ucp_address_t,
    pub address_length: usize,
    pub max_am_header: usize,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    /// Room enough for the text of `ucp_request_query`.
    pub max_debug_string: usize,
}

/// What `ucp_worker_address_query` fills in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_worker_address_attr_t {
    pub field_mask: u64,
    pub worker_uid: u64,
}
