//! The text of each status. Both `libucs.so.0` and `libucp.so.0` export it, so either alone resolves it.

use std::ffi::c_char;

use super::ucs_status_t;

/// A few words for `status`, which stay valid for ever.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_status_string(status: ucs_status_t) -> *const c_char {
    let text = match status {
        0 => c"Success",
        1 => c"In progress",
        -1 => c"No message is waiting",
        -2 => c"Out of resources",
        -3 => c"Input/output error",
        -4 => c"Out of memory",
        -5 => c"Invalid parameter",
        // UCXX's exceptions carry these words, and its users match on this one and on that of -80.
        -6 => c"Destination is unreachable",
        -7 => c"Invalid address",
        -8 => c"Not implemented",
        -9 => c"Message truncated",
        -10 => c"No progress",
        -11 => c"Buffer is too small",
        -12 => c"No such element",
        -13 => c"Some connections failed",
        -14 => c"No such device",
        -15 => c"Resource is busy",
        -16 => c"Operation canceled",
        -17 => c"Shared memory error",
        -18 => c"Already exists",
        -19 => c"Out of range",
        -20 => c"Timed out",
        -21 => c"Limit exceeded",
        -22 => c"Unsupported operation",
        -23 => c"Rejected by the peer",
        -24 => c"Endpoint is not connected",
        -25 => c"Connection reset by the peer",
        -59..=-40 => c"Link failure",
        -80 => c"Endpoint timeout",
        -89..=-60 => c"Endpoint failure",
        _ => c"Unknown status",
    };
    text.as_ptr()
}
