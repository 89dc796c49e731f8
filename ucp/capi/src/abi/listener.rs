//! Listening on a socket address.

use super::*;

c_enums! {
    /// Which fields of `ucp_listener_params_t` count.
    #[repr(u64)]
    enum ucp_listener_params_field {
        UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1 << 0,
        UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1 << 1,
        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 1 << 2,
    }

    /// Which fields of `ucp_listener_attr_t` count.
    #[repr(u64)]
    enum ucp_listener_attr_field {
        UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1 << 0,
    }

    /// Which fields of `ucp_conn_request_attr_t` count.
    #[repr(u64)]
    enum ucp_conn_request_attr_field {
        UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 1 << 0,
        UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1 << 1,
    }
}

/// Takes the endpoint of a client that was accepted without asking.
pub type ucp_listener_accept_callback_t = Option<unsafe extern "C-unwind" fn(ep: ucp_ep_h, arg: *mut c_void)>;

/// Takes a client, to pass to `ucp_ep_create` or `ucp_listener_reject`, now or later.
pub type ucp_listener_conn_callback_t =
    Option<unsafe extern "C-unwind" fn(conn_request: ucp_conn_request_h, arg: *mut c_void)>;

/// An accept callback and its argument.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_listener_accept_handler_t {
    pub cb: ucp_listener_accept_callback_t,
    pub arg: *mut c_void,
}

/// A connection callback and its argument.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_listener_conn_handler_t {
    pub cb: ucp_listener_conn_callback_t,
    pub arg: *mut c_void,
}

/// What `ucp_listener_create` takes: an address and exactly one of the handlers.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_listener_params_t {
    pub field_mask: u64,
    pub sockaddr: ucs_sock_addr_t,
    pub accept_handler: ucp_listener_accept_handler_t,
    pub conn_handler: ucp_listener_conn_handler_t,
}

/// What `ucp_listener_query` fills in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_listener_attr_t {
    pub field_mask: u64,
    pub sockaddr: sockaddr_storage,
}

/// What `ucp_conn_request_query` fills in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_conn_request_attr_t {
    pub field_mask: u64,
    pub client_address: sockaddr_storage,
    pub client_id: u64,
}
