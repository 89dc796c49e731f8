//! What crosses between C and Rust: answers, masked fields, text, bytes and socket addresses.
//!
//! No panic leaves [`catching`] or [`calling_back`], and every exported call that could raise one runs inside them.

use std::borrow::Cow;
use std::ffi::CStr;
use std::net::{SocketAddr, SocketAddrV4, SocketAddrV6};
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{mem, ptr, slice};

use ucp::raw::HEADER_LEN;
use ucs::{Error, Result, Status};

use crate::abi::*;
use crate::reserve;

/// A C return type, and how it says that a call failed.
pub trait Answer {
    fn failure(status: Status) -> Self;
}

impl Answer for () {
    fn failure(_: Status) {}
}

impl Answer for c_uint {
    fn failure(_: Status) -> Self {
        0
    }
}

impl Answer for isize {
    fn failure(status: Status) -> Self {
        status.code().into()
    }
}

impl Answer for ucs_status_t {
    fn failure(status: Status) -> Self {
        status.code()
    }
}

impl Answer for ucs_status_ptr_t {
    fn failure(status: Status) -> Self {
        ptr::without_provenance_mut(isize::from(status.code()) as usize)
    }
}

/// Of a short path, which gives `None` if it has done nothing.
impl Answer for Option<ucs_status_ptr_t> {
    fn failure(status: Status) -> Self {
        Some(Answer::failure(status))
    }
}

impl Answer for ucp_tag_message_h {
    fn failure(_: Status) -> Self {
        ptr::null_mut()
    }
}

/// Runs the body of a call, during which the thread cannot be cancelled. A panic prints its message and fails the call.
#[inline(always)]
pub fn guard<T: Answer>(body: impl FnOnce() -> T) -> T {
    let _uncancelled = ucs::sys::cancel::Uncancelled::begin();
    catching(body)
}

/// The same for a body that cannot be cancelled anyway. It costs nothing unless that panics.
#[inline(always)]
pub fn catching<T: Answer>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| T::failure(Status::Io))
}

/// Runs the body of a call that runs the client's code, which may end its thread or throw. To catch that unwinding is fatal,
/// and it cannot be told from a panic until it is caught. So it passes, and a panic ends the process.
#[inline(always)]
pub fn calling_back<T>(body: impl FnOnce() -> T) -> T {
    struct NoPanic;

    impl Drop for NoPanic {
        fn drop(&mut self) {
            if std::thread::panicking() {
                std::process::abort();
            }
        }
    }

    let (unwinding, answer) = (NoPanic, body());
    mem::forget(unwinding);
    answer
}

/// Runs the body of the call `name`, and logs the message of a failure, since C gets only its status.
pub fn explain(name: &str, body: impl FnOnce() -> Result<()>) -> ucs_status_t {
    guard(|| code(body().map_err(|error| report(name, &error))))
}

/// As [`explain`], for a call that makes something which holds memory. It is refused while that is short.
pub fn create(name: &str, body: impl FnOnce() -> Result<()>) -> ucs_status_t {
    explain(name, || {
        reserve::check()?;
        body()
    })
}

/// Logs that `doing` failed, and returns the status.
#[cold]
pub fn report(doing: &str, error: &Error) -> Status {
    ucs::error!("{doing}: {error}");
    error.status()
}

/// An error for a bad argument.
#[cold]
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(Status::InvalidParam, message)
}

/// Logs what is wrong with an operation's arguments, and returns the status for that.
#[cold]
pub fn refuse(message: &str) -> Status {
    report("an operation is refused", &invalid(message))
}

/// The C status for `result`.
pub fn code(result: Result<(), Status>) -> ucs_status_t {
    result.map_or_else(Status::code, |()| UCS_OK)
}

/// `UCS_PTR_STATUS`.
pub fn status_of(answer: ucs_status_ptr_t) -> ucs_status_t {
    match i8::try_from(answer.addr() as isize) {
        Ok(status @ UCS_ERR_LAST..=UCS_OK) => status,
        _ => UCS_INPROGRESS,
    }
}

/// Reads one field of a C struct, if the struct's mask has `$bit`.
macro_rules! field {
    ($params:ident . $field:ident if $bit:expr) => {
        if (*$params).field_mask & u64::from($bit) != 0 { Some((*$params).$field) } else { None }
    };
}

/// Writes one field of a C struct, and works out its value, only if the struct's mask has `$bit`.
macro_rules! fill {
    ($attr:ident . $field:ident if $bit:expr => $value:expr) => {
        if (*$attr).field_mask & u64::from($bit) != 0 {
            (*$attr).$field = $value;
        }
    };
}

pub(crate) use {field, fill};

/// Owns a value whose address C holds too, which a `Box` would not allow.
pub struct Handle<T>(*mut T);

impl<T> Handle<T> {
    pub fn new(value: T) -> Self {
        Self(Box::into_raw(Box::new(value)))
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: `new` made this box, and C has given its address up.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// The string at `start`, unless that is null.
///
/// # Safety
/// The promise about parameters: the string ends in a zero, and lasts for `'a`.
pub unsafe fn text<'a>(start: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: a string that is not null ends in a zero.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_string_lossy())
}

/// Writes as much of `text` as fits in `room` bytes with a final zero.
///
/// # Safety
/// `room` bytes at `to` can be written.
pub unsafe fn write_text(text: &str, to: *mut c_char, room: usize) {
    let Some(longest) = room.checked_sub(1) else { return };
    let len = text.len().min(longest);
    // SAFETY: `len + 1` bytes fit in the room.
    unsafe {
        ptr::copy_nonoverlapping(text.as_ptr().cast(), to, len);
        to.add(len).write(0);
    }
}

/// `name`, cut to fit a query's answer.
pub fn entity_name<const ROOM: usize>(name: &str) -> [c_char; ROOM] {
    let mut room = [0; ROOM];
    // SAFETY: the room is as long as stated.
    unsafe { write_text(name, room.as_mut_ptr(), room.len()) };
    room
}

/// Writes `text` to the client's stream, whose error flag records a failure.
///
/// # Safety
/// The promise about parameters: `stream` is open.
pub unsafe fn print(stream: *mut FILE, text: &str) {
    // SAFETY: the stream is open, and the length is the text's own.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
}

/// A copy of `bytes` that C holds until it is given to `free`.
pub fn hand_over(bytes: &[u8]) -> Result<*mut c_void> {
    // SAFETY: the copy goes to a new block of the same length, if there is one.
    unsafe {
        let block = ptr::NonNull::new(libc::malloc(bytes.len())).ok_or(Status::NoMemory)?;
        Ok(libc::memcpy(block.as_ptr(), bytes.as_ptr().cast(), bytes.len()))
    }
}

/// The address or key at `start`. C passes no length, so `stated_len` checks the header and reads it there.
///
/// # Safety
/// The promise about parameters: `start` is null, or a whole address or key that lasts for `'a`.
pub unsafe fn sealed<'a>(
    start: *const c_void,
    stated_len: fn(&[u8; HEADER_LEN]) -> Result<usize>,
) -> Result<&'a [u8]> {
    // SAFETY: an address or key is at least a header long, and as long as a sound header says.
    unsafe {
        let header =
            start.cast::<[u8; HEADER_LEN]>().as_ref().ok_or_else(|| invalid("the address or key is null"))?;
        Ok(slice::from_raw_parts(start.cast(), stated_len(header)?))
    }
}

/// Reads an IPv4 or IPv6 socket address.
///
/// # Safety
/// The promise about parameters: the address is null, or as long as it says.
pub unsafe fn socket_address(address: ucs_sock_addr_t) -> Result<SocketAddr> {
    let holds = |size: usize| address.addrlen as usize >= size;
    if address.addr.is_null() || !holds(size_of::<libc::sockaddr_in>()) {
        return Err(invalid("the socket address is null or too short"));
    }
    // SAFETY: each read is of no more than the stated length.
    unsafe {
        match c_int::from(address.addr.cast::<libc::sa_family_t>().read_unaligned()) {
            libc::AF_INET => {
                let v4 = address.addr.cast::<libc::sockaddr_in>().read_unaligned();
                Ok(SocketAddrV4::new(u32::from_be(v4.sin_addr.s_addr).into(), u16::from_be(v4.sin_port))
                    .into())
            }
            libc::AF_INET6 if holds(size_of::<libc::sockaddr_in6>()) => {
                let v6 = address.addr.cast::<libc::sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Ok(SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into())
            }
            family => {
                Err(invalid(format!("the socket address (family {family}) is not a whole IPv4 or IPv6 one")))
            }
        }
    }
}

/// `address` as C holds it.
pub fn socket_storage(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: zeros are a valid storage, which is large and aligned enough for any socket address.
    unsafe {
        let mut storage: sockaddr_storage = mem::zeroed();
        match address {
            SocketAddr::V4(address) => {
                (&raw mut storage).cast::<libc::sockaddr_in>().write(libc::sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: address.port().to_be(),
                    sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
                    sin_zero: [0; 8],
                })
            }
            SocketAddr::V6(address) => {
                (&raw mut storage).cast::<libc::sockaddr_in6>().write(libc::sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: address.port().to_be(),
                    sin6_flowinfo: address.flowinfo(),
                    sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
                    sin6_scope_id: address.scope_id(),
                })
            }
        }
        storage
    }
}

/// A number that no other living thread has: the address of this thread's control block.
pub fn this_thread() -> NonZeroUsize {
    let address: usize;
    // SAFETY: the platform's ABI keeps that address, which is never null, in the place that is read.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => {
                std::arch::asm!("mov {}, fs:0", out(reg) address, options(nostack, preserves_flags, pure, readonly));
            }
            _ => { address = libc::pthread_self() as usize; }
        }
        NonZeroUsize::new_unchecked(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(guard::<ucs_status_t>(|| panic!("on purpose")), UCS_ERR_IO_ERROR);
        assert_eq!(status_of(guard(|| panic!("on purpose"))), UCS_ERR_IO_ERROR);
    }

    #[test]
    fn each_living_thread_has_a_number_of_its_own() {
        let ours = this_thread();
        assert_ne!(std::thread::spawn(this_thread).join().unwrap(), ours);
        assert_eq!(this_thread(), ours);
    }

    #[test]
    fn a_socket_address_reads_back_unless_it_is_cut_short() {
        for (text, len) in [("127.0.0.1:4660", 16), ("[::1%3]:4660", 28)] {
            let address: SocketAddr = text.parse().unwrap();
            let storage = socket_storage(address);
            // SAFETY: the storage is longer than any length given.
            let read = |addrlen| unsafe {
                socket_address(ucs_sock_addr_t { addr: (&raw const storage).cast(), addrlen })
            };
            assert_eq!(read(len).unwrap(), address);
            assert_eq!(read(len - 1).unwrap_err().status(), Status::InvalidParam);
        }
    }
}
