//! Sizes from text, and socket addresses as text, in UCX's forms.

use std::ffi::{CStr, CString};
use std::net::{Ipv4Addr, Ipv6Addr};

use libc::{AF_INET, AF_INET6, sockaddr_in, sockaddr_in6};

use crate::abi::*;

const INFINITE: usize = usize::MAX;
const AUTO: usize = usize::MAX - 1;

fn size(text: &str) -> Option<usize> {
    let text = text.trim_start().to_ascii_lowercase();
    match &*text {
        "inf" => return Some(INFINITE),
        "auto" => return Some(AUTO),
        _ => {}
    }
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"].iter().position(|it| *it == unit.trim_end_matches('b'))?;
    // A negative number wraps, as it does in UCX.
    Some((number.parse::<isize>().ok()? as usize).wrapping_mul(1 << (10 * power)))
}

/// Reads a size such as `4096`, `8k`, `2MB`, `inf` or `auto` into the `size_t` at `dest`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_str_to_memunits(text: *const c_char, dest: *mut usize) -> ucs_status_t {
    // SAFETY: the client passes a string that ends in a zero.
    let Some(size) = size(&unsafe { CStr::from_ptr(text) }.to_string_lossy()) else {
        return UCS_ERR_INVALID_PARAM;
    };
    // SAFETY: the client passes a place for the size.
    unsafe { dest.write(size) };
    UCS_OK
}

/// # Safety
/// `address` is as long as its family's addresses are.
unsafe fn address_text(address: *const sockaddr) -> String {
    // SAFETY: each address starts with its family, which says what the rest is.
    unsafe {
        match c_int::from((&raw const (*address).sa_family).read_unaligned()) {
            AF_INET => {
                let it = address.cast::<sockaddr_in>().read_unaligned();
                format!("{}:{}", Ipv4Addr::from(u32::from_be(it.sin_addr.s_addr)), u16::from_be(it.sin_port))
            }
            AF_INET6 => {
                let it = address.cast::<sockaddr_in6>().read_unaligned();
                let ip = Ipv6Addr::from(it.sin6_addr.s6_addr);
                format!("{ip}%{}:{}", it.sin6_scope_id, u16::from_be(it.sin6_port))
            }
            _ => "<invalid address family>".to_owned(),
        }
    }
}

/// Writes as much of `address` and its port as fits in `room` bytes at `text`, and returns `text`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sockaddr_str(
    address: *const sockaddr,
    text: *mut c_char,
    room: usize,
) -> *const c_char {
    if address.is_null() {
        return c"<null>".as_ptr();
    }
    // SAFETY: the client passes a whole address, and `room` bytes that can be written.
    unsafe {
        let whole = CString::new(address_text(address)).unwrap_or_default();
        libc::snprintf(text, room, c"%s".as_ptr(), whole.as_ptr());
    }
    text
}
