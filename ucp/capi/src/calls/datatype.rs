//! Making and querying datatypes.

use std::ptr;

use crate::abi::*;
use crate::boundary::{code, create, field, fill, guard};
use crate::datatype::{self, Buffer, Direction, Generic};

/// Makes a datatype whose bytes go through `ops`, which is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_dt_create_generic(
    ops: *const ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype_p: *mut ucp_datatype_t,
) -> ucs_status_t {
    create("ucp_dt_create_generic", || {
        *datatype_p = Generic { ops: *ops, context }.into_datatype();
        Ok(())
    })
}

/// Frees a datatype. Operations that use it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_dt_destroy(datatype: ucp_datatype_t) {
    if let Some(generic) = Generic::of(datatype) {
        drop(Box::from_raw(generic.as_ptr()));
    }
}

/// Gives the packed size of a buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_dt_query(
    datatype: ucp_datatype_t,
    attr: *mut ucp_datatype_attr_t,
) -> ucs_status_t {
    guard(|| {
        let start = field!(attr.buffer if UCP_DATATYPE_ATTR_FIELD_BUFFER);
        let count = field!(attr.count if UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        if start.is_none() && datatype & UCP_DATATYPE_CLASS_MASK != UCP_DATATYPE_CONTIG {
            return UCS_ERR_INVALID_PARAM;
        }
        code(Buffer::new(start.unwrap_or(ptr::null()), count, datatype, Direction::Send, None).map(
            |buffer| {
                fill!(attr.packed_size if UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE => buffer.len());
                datatype::finish(buffer.description());
            },
        ))
    })
}
