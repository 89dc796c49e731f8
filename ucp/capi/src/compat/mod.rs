//! The functions of `ucp_compat.h`: each builds the parameters of a newer call, and makes that.

mod lifecycle;
mod messages;
mod rma;

use std::{mem, ptr};

pub use rma::{ucp_ep_flush, ucp_put_nbi};

use crate::abi::*;
use crate::boundary::status_of;
use crate::calls::request::{ucp_request_check_status, ucp_request_free};
use crate::calls::worker::ucp_worker_progress;
use crate::worker::Worker;

/// Builds a `ucp_request_param_t`. An older callback travels as the user data of a newer one that calls it.
#[derive(Clone, Copy)]
struct Param(ucp_request_param_t);

/// Defines a method of [`Param`] that sets an older callback.
macro_rules! older_callback {
    ($method:ident, $member:ident, $older:ty $(, $extra:ident: $type:ty)?) => {
        fn $method(mut self, callback: $older) -> Self {
            unsafe extern "C" fn relay(request: *mut c_void, status: ucs_status_t, $($extra: $type,)? older: *mut c_void) {
                if let Some(older) = mem::transmute::<*mut c_void, $older>(older) {
                    older(request, status $(, $extra as _)?);
                }
            }
            self.0.cb.$member = Some(relay);
            self.0.user_data = callback.map_or(ptr::null_mut(), |callback| callback as *mut c_void);
            self.with(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA)
        }
    };
}

impl Param {
    // SAFETY: zeros are valid for each field.
    const PLAIN: Self = unsafe { mem::zeroed() };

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

/// Gives up what a call returned, and says whether it is over, pending or has failed.
unsafe fn detach(answer: ucs_status_ptr_t) -> ucs_status_t {
    let status = status_of(answer);
    if status == UCS_INPROGRESS {
        ucp_request_free(answer);
    }
    status
}

/// Makes progress until what a call returned is over. Other threads get their turns in the worker.
unsafe fn wait(worker: &Worker, answer: ucs_status_ptr_t) -> ucs_status_t {
    /// After so many idle turns the peer is probably waiting for this core.
    const PATIENCE: usize = 1024;
    let (mut status, mut idle) = (status_of(answer), 0);
    if status == UCS_INPROGRESS {
        while status == UCS_INPROGRESS {
            idle = if ucp_worker_progress(ptr::from_ref(worker).cast_mut()) == 0 { idle + 1 } else { 0 };
            if idle > PATIENCE {
                std::thread::yield_now();
            }
            status = ucp_request_check_status(answer);
        }
        ucp_request_free(answer);
    }
    status
}
