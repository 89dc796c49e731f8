//! The functions of `ucp_compat.h`: each builds the parameters of a newer call, and makes that.

mod lifecycle;
mod messages;
mod rma;

use std::{mem, ptr};

use crate::abi::*;
use crate::operation::NO_PARAMS;

/// Builds a `ucp_request_param_t`. An older callback travels as the user data of a newer one that calls it.
#[derive(Clone, Copy)]
struct Param(ucp_request_param_t);

/// Defines a method of [`Param`] that sets an older callback.
macro_rules! older_callback {
    ($method:ident, $member:ident, $older:ty $(, $extra:ident: $type:ty)?) => {
        fn $method(mut self, callback: $older) -> Self {
            unsafe extern "C-unwind" fn relay(request: *mut c_void, status: ucs_status_t, $($extra: $type,)? older: *mut c_void) {
                if let Some(older) = mem::transmute::<*mut c_void, $older>(older) {
                    older(request, status $(, $extra as _)?);
                }
            }
            self.0.cb.$member = callback.and(Some(relay));
            self.0.user_data = callback.map_or(ptr::null_mut(), |callback| callback as *mut c_void);
            self.with(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA)
        }
    };
}

impl Param {
    const PLAIN: Self = Self(NO_PARAMS);

    fn of(datatype: ucp_datatype_t) -> Self {
        Self(ucp_request_param_t { datatype, ..Self::PLAIN.0 }).with(UCP_OP_ATTR_FIELD_DATATYPE)
    }

    fn with(self, bits: u32) -> Self {
        Self(ucp_request_param_t { op_attr_mask: self.0.op_attr_mask | bits, ..self.0 })
    }

    fn flags(self, flags: u32) -> Self {
        Self(ucp_request_param_t { flags, ..self.0 }).with(UCP_OP_ATTR_FIELD_FLAGS)
    }

    fn request(self, request: *mut c_void) -> Self {
        Self(ucp_request_param_t { request, ..self.0 }).with(UCP_OP_ATTR_FIELD_REQUEST)
    }

    fn reply(self, reply_buffer: *mut c_void) -> Self {
        Self(ucp_request_param_t { reply_buffer, ..self.0 }).with(UCP_OP_ATTR_FIELD_REPLY_BUFFER)
    }

    older_callback!(on_send, send, ucp_send_callback_t);
    older_callback!(on_tag, recv, ucp_tag_recv_callback_t, info: *const ucp_tag_recv_info_t);
    older_callback!(on_stream, recv_stream, ucp_stream_recv_callback_t, length: usize);
}
