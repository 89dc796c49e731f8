//! Making and querying a context.

use super::*;

c_enums! {
    /// Which fields of `ucp_params_t` count.
    #[repr(u64)]
    enum ucp_params_field {
        UCP_PARAM_FIELD_FEATURES = 1 << 0,
        UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
        UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
        UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,
        UCP_PARAM_FIELD_TAG_SENDER_MASK = 1 << 4,
        UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5,
        UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 1 << 6,
        UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 1 << 7,
        UCP_PARAM_FIELD_NAME = 1 << 8,
        UCP_PARAM_FIELD_NODE_LOCAL_ID = 1 << 9,
    }

    /// What a context will be used for.
    #[repr(u64)]
    enum ucp_feature {
        UCP_FEATURE_TAG = 1 << 0,
        UCP_FEATURE_RMA = 1 << 1,
        UCP_FEATURE_AMO32 = 1 << 2,
        UCP_FEATURE_AMO64 = 1 << 3,
        UCP_FEATURE_WAKEUP = 1 << 4,
        UCP_FEATURE_STREAM = 1 << 5,
        UCP_FEATURE_AM = 1 << 6,
        UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
        UCP_FEATURE_DEVICE = 1 << 8,
    }

    /// Which fields of `ucp_lib_attr_t` count.
    #[repr(u64)]
    enum ucp_lib_attr_field {
        UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1 << 0,
    }

    /// Which fields of `ucp_context_attr_t` count.
    #[repr(u64)]
    enum ucp_context_attr_field {
        UCP_ATTR_FIELD_REQUEST_SIZE = 1 << 0,
        UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
        UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
        UCP_ATTR_FIELD_NAME = 1 << 3,
        UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 1 << 4,
    }
}

/// Prepares the client's part of a request, once, when the pool grows.
pub type ucp_request_init_callback_t = Option<unsafe extern "C-unwind" fn(request: *mut c_void)>;

/// Undoes that, when the worker is destroyed.
pub type ucp_request_cleanup_callback_t = Option<unsafe extern "C-unwind" fn(request: *mut c_void)>;

/// What `ucp_init` takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_params_t {
    pub field_mask: u64,
    /// Bits of `ucp_feature`.
    pub features: u64,
    /// Bytes at the start of each request that are the client's own.
    pub request_size: usize,
    pub request_init: ucp_request_init_callback_t,
    pub request_cleanup: ucp_request_cleanup_callback_t,
    /// A hint that is not needed.
    pub tag_sender_mask: u64,
    /// Whether threads share the context, which they always may.
    pub mt_workers_shared: c_int,
    /// A hint that is not needed.
    pub estimated_num_eps: usize,
    /// A hint that is not needed.
    pub estimated_num_ppn: usize,
    pub name: *const c_char,
    /// A hint that is not needed.
    pub node_local_id: usize,
}

/// What `ucp_lib_query` fills in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_lib_attr_t {
    pub field_mask: u64,
    pub max_thread_level: ucs_thread_mode_t,
}

/// What `ucp_context_query` fills in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_context_attr_t {
    pub field_mask: u64,
    /// Bytes that must lie before a request that the client allocates.
    pub request_size: usize,
    pub thread_mode: ucs_thread_mode_t,
    /// One bit for each `ucs_memory_type_t` that is supported.
    pub memory_types: u64,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    pub device_counter_size: usize,
}
