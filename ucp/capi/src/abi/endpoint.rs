//! Making, querying and closing an endpoint.

use super::*;

c_enums! {
    /// What a client asks for when a peer fails. In every mode its requests fail and its handler is called.
    #[repr(u32)]
    enum ucp_err_handling_mode_t {
        UCP_ERR_HANDLING_MODE_NONE = 0,
        UCP_ERR_HANDLING_MODE_PEER = 1,
        UCP_ERR_HANDLING_MODE_FAILOVER = 2,
    }

    /// Which fields of `ucp_ep_params_t` count.
    #[repr(u64)]
    enum ucp_ep_params_field {
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
        UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
        UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
        UCP_EP_PARAM_FIELD_USER_DATA = 1 << 3,
        UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
        UCP_EP_PARAM_FIELD_FLAGS = 1 << 5,
        UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,
        UCP_EP_PARAM_FIELD_NAME = 1 << 7,
        UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 1 << 8,
    }

    /// Flags of an endpoint.
    #[repr(u32)]
    enum ucp_ep_params_flags_field {
        /// Connect to the listener at `sockaddr`.
        UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0,
        /// No effect.
        UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
        /// Tell the listener the worker's `client_id`.
        UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2,
    }

    /// Flags of `ucp_ep_close_nbx`.
    #[repr(u32)]
    enum ucp_ep_close_flags_t {
        /// Cancel what is outstanding instead of waiting for it.
        UCP_EP_CLOSE_FLAG_FORCE = 1 << 0,
    }

    /// Modes of `ucp_ep_close_nb`.
    #[repr(u32)]
    enum ucp_ep_close_mode {
        UCP_EP_CLOSE_MODE_FORCE = 0,
        UCP_EP_CLOSE_MODE_FLUSH = 1,
    }

    /// Which fields of `ucp_ep_attr_t` count.
    #[repr(u64)]
    enum ucp_ep_attr_field {
        UCP_EP_ATTR_FIELD_NAME = 1 << 0,
        UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1 << 1,
        UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 1 << 2,
        UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
        UCP_EP_ATTR_FIELD_USER_DATA = 1 << 4,
    }

    /// Which fields of `ucp_ep_evaluate_perf_param_t` count.
    #[repr(u32)]
    enum ucp_ep_perf_param_field_t {
        UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 1 << 0,
    }

    /// Which fields of `ucp_ep_evaluate_perf_attr_t` count.
    #[repr(u32)]
    enum ucp_ep_perf_attr_field_t {
        UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 1 << 0,
    }
}

/// Hears, once, that an endpoint has failed. The endpoint must still be closed.
pub type ucp_err_handler_cb_t =
    Option<unsafe extern "C-unwind" fn(arg: *mut c_void, ep: ucp_ep_h, status: ucs_status_t)>;

/// An error callback and its argument.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_err_handler_t {
    pub cb: ucp_err_handler_cb_t,
    pub arg: *mut c_void,
}

/// What `ucp_ep_create` takes. One of `conn_request`, `sockaddr` and `address` names the peer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_ep_params_t {
    pub field_mask: u64,
    pub address: *const ucp_address_t,
    pub err_mode: ucp_err_handling_mode_t,
    pub err_handler: ucp_err_handler_t,
    pub user_data: *mut c_void,
    /// Bits of `ucp_ep_params_flags_field`.
    pub flags: c_uint,
    pub sockaddr: ucs_sock_addr_t,
    pub conn_request: ucp_conn_request_h,
    pub name: *const c_char,
    /// Where the connection to a listener starts from.
    pub local_sockaddr: ucs_sock_addr_t,
}

/// One lane of an endpoint. The names live as long as the context.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_transport_entry_t {
    pub transport_name: *const c_char,
    pub device_name: *const c_char,
}

/// The caller's array for an endpoint's lanes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_transports_t {
    pub entries: *mut ucp_transport_entry_t,
    /// The room in the array; afterwards, how much was filled.
    pub num_entries: c_uint,
    /// The size of an entry as the caller was compiled.
    pub entry_size: usize,
}

/// What `ucp_ep_query` fills in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_ep_attr_t {
    pub field_mask: u64,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    /// Only for an endpoint made through a listener.
    pub local_sockaddr: sockaddr_storage,
    /// Only for an endpoint made through a listener.
    pub remote_sockaddr: sockaddr_storage,
    pub transports: ucp_transports_t,
    pub user_data: *mut c_void,
}

/// What `ucp_ep_evaluate_perf` takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_ep_evaluate_perf_param_t {
    pub field_mask: u64,
    pub message_size: usize,
}

/// What `ucp_ep_evaluate_perf` fills in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_ep_evaluate_perf_attr_t {
    pub field_mask: u64,
    /// In seconds.
    pub estimated_time: f64,
}

/// An endpoint with stream data to read.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_stream_poll_ep_t {
    pub ep: ucp_ep_h,
    pub user_data: *mut c_void,
    pub flags: c_uint,
    pub reserved: [u8; 16],
}
