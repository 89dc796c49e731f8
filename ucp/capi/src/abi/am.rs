//! Active messages.

use super::*;

c_enums! {
    /// Which fields of `ucp_am_handler_param_t` count.
    #[repr(u64)]
    enum ucp_am_handler_param_field {
        UCP_AM_HANDLER_PARAM_FIELD_ID = 1 << 0,
        UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1 << 1,
        UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
        UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3,
    }

    /// Flags of a handler.
    #[repr(u32)]
    enum ucp_am_cb_flags {
        /// Messages come whole, as they always do.
        UCP_AM_FLAG_WHOLE_MSG = 1 << 0,
        /// The handler may always keep the data.
        UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1,
    }

    /// Flags of a send.
    #[repr(u32)]
    enum ucp_send_am_flags {
        /// The handler gets an endpoint to the sender.
        UCP_AM_SEND_FLAG_REPLY = 1 << 0,
        /// Send the data with the header.
        UCP_AM_SEND_FLAG_EAGER = 1 << 1,
        /// Let the receiver fetch the data.
        UCP_AM_SEND_FLAG_RNDV = 1 << 2,
        /// The header may be reused on return, as it always may.
        UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3,
        UCP_AM_SEND_REPLY = UCP_AM_SEND_FLAG_REPLY,
    }

    /// Flags given to a handler of the older API.
    #[repr(u32)]
    enum ucp_cb_param_flags {
        /// It may keep the data by returning `UCS_INPROGRESS`.
        UCP_CB_PARAM_FLAG_DATA = 1 << 0,
    }

    /// What a handler is given.
    #[repr(u32)]
    enum ucp_am_recv_attr_t {
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
        /// It may keep the data by returning `UCS_INPROGRESS`.
        UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
        /// `data` is a descriptor for `ucp_am_recv_data_nbx`.
        UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
    }
}

/// What comes with an active message.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_am_recv_param_t {
    /// Bits of `ucp_am_recv_attr_t`.
    pub recv_attr: u64,
    pub reply_ep: ucp_ep_h,
}

/// A handler of the older API.
pub type ucp_am_callback_t = Option<
    unsafe extern "C-unwind" fn(
        arg: *mut c_void,
        data: *mut c_void,
        length: usize,
        reply_ep: ucp_ep_h,
        flags: c_uint,
    ) -> ucs_status_t,
>;

/// A handler. The header is valid only until it returns.
pub type ucp_am_recv_callback_t = Option<
    unsafe extern "C-unwind" fn(
        arg: *mut c_void,
        header: *const c_void,
        header_length: usize,
        data: *mut c_void,
        length: usize,
        param: *const ucp_am_recv_param_t,
    ) -> ucs_status_t,
>;

/// What `ucp_worker_set_am_recv_handler` takes. A null `cb` removes the handler.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_am_handler_param_t {
    pub field_mask: u64,
    pub id: c_uint,
    pub flags: u32,
    pub cb: ucp_am_recv_callback_t,
    pub arg: *mut c_void,
}
