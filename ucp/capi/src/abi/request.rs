//! The parameters and callbacks of operations.

use super::*;

c_enums! {
    /// Which fields of `ucp_request_param_t` count, and how the operation may complete.
    #[repr(u32)]
    enum ucp_op_attr_t {
        UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
        UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
        UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
        UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
        UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
        UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
        UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
        UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
        UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
        UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 1 << 9,
        UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
        UCP_OP_ATTR_FIELD_REMOTE_COUNT = 1 << 11,
        /// Return a request and call back even if the operation ends at once.
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
        /// A hint.
        UCP_OP_ATTR_FLAG_FAST_CMPL = 1 << 17,
        /// Fail with `UCS_ERR_NO_RESOURCE` unless the operation can end at once.
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
        /// A hint.
        UCP_OP_ATTR_FLAG_MULTI_SEND = 1 << 19,
    }

    /// Flags of a stream receive.
    #[repr(u32)]
    enum ucp_stream_recv_flags_t {
        /// Complete only when the buffer is full.
        UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0,
    }

    /// Which fields of `ucp_request_attr_t` count.
    #[repr(u64)]
    enum ucp_req_attr_field {
        UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1 << 0,
        UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1 << 1,
        UCP_REQUEST_ATTR_FIELD_STATUS = 1 << 2,
        UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 1 << 3,
    }
}

/// What a receive matches a message by.
pub type ucp_tag_t = u64;

/// A message's tag, and its whole length even if it was truncated.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_tag_recv_info_t {
    pub sender_tag: ucp_tag_t,
    pub length: usize,
}

/// Hears that a send or other operation of the older API has ended.
pub type ucp_send_callback_t =
    Option<unsafe extern "C-unwind" fn(request: *mut c_void, status: ucs_status_t)>;

/// Hears that a send, one-sided operation, flush or close has ended.
pub type ucp_send_nbx_callback_t =
    Option<unsafe extern "C-unwind" fn(request: *mut c_void, status: ucs_status_t, user_data: *mut c_void)>;

/// Hears that a tag receive of the older API has ended.
pub type ucp_tag_recv_callback_t = Option<
    unsafe extern "C-unwind" fn(request: *mut c_void, status: ucs_status_t, info: *mut ucp_tag_recv_info_t),
>;

/// Hears that a tag receive has ended.
pub type ucp_tag_recv_nbx_callback_t = Option<
    unsafe extern "C-unwind" fn(
        request: *mut c_void,
        status: ucs_status_t,
        tag_info: *const ucp_tag_recv_info_t,
        user_data: *mut c_void,
    ),
>;

/// Hears that a stream receive of the older API has ended.
pub type ucp_stream_recv_callback_t =
    Option<unsafe extern "C-unwind" fn(request: *mut c_void, status: ucs_status_t, length: usize)>;

/// Hears that a stream receive has ended.
pub type ucp_stream_recv_nbx_callback_t = Option<
    unsafe extern "C-unwind" fn(
        request: *mut c_void,
        status: ucs_status_t,
        length: usize,
        user_data: *mut c_void,
    ),
>;

/// Hears that the data of an active message has been fetched.
pub type ucp_am_recv_data_nbx_callback_t = Option<
    unsafe extern "C-unwind" fn(
        request: *mut c_void,
        status: ucs_status_t,
        length: usize,
        user_data: *mut c_void,
    ),
>;

/// The callback of an operation, by its kind.
#[derive(Clone, Copy)]
#[repr(C)]
pub union ucp_request_callback_t {
    pub send: ucp_send_nbx_callback_t,
    pub recv: ucp_tag_recv_nbx_callback_t,
    pub recv_stream: ucp_stream_recv_nbx_callback_t,
    pub recv_am: ucp_am_recv_data_nbx_callback_t,
}

/// Where a receive that ends at once says what it got.
#[derive(Clone, Copy)]
#[repr(C)]
pub union ucp_request_recv_info_t {
    pub length: *mut usize,
    pub tag_info: *mut ucp_tag_recv_info_t,
}

/// What every `_nbx` call takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_request_param_t {
    /// Bits of `ucp_op_attr_t`.
    pub op_attr_mask: u32,
    /// The operation's own flags.
    pub flags: u32,
    /// The client's memory for the request, after the room that `ucp_context_query` asks for.
    pub request: *mut c_void,
    pub cb: ucp_request_callback_t,
    /// Bytes, if left out.
    pub datatype: ucp_datatype_t,
    pub user_data: *mut c_void,
    /// Where an atomic operation puts the old value.
    pub reply_buffer: *mut c_void,
    pub memory_type: ucs_memory_type_t,
    pub recv_info: ucp_request_recv_info_t,
    /// The mapping that holds the buffer, which saves looking it up.
    pub memh: ucp_mem_h,
    pub remote_datatype: ucp_datatype_t,
    /// A `ucp_dt_remote_sgl_t`.
    pub remote: *const c_void,
    pub remote_count: usize,
}

/// What `ucp_request_query` fills in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_request_attr_t {
    pub field_mask: u64,
    /// The caller's room for a description.
    pub debug_string: *mut c_char,
    pub debug_string_size: usize,
    pub status: ucs_status_t,
    pub mem_type: ucs_memory_type_t,
}
