//! The functions that libibverbs exports, found when first wanted.
//!
//! Nothing links to the library, so programs start on machines that lack it. Once loaded, it stays.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use ucs::{Error, Result, Status};

use super::abi::*;

macro_rules! functions {
    ($(#[$doc:meta])* $table:ident: $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        $(#[$doc])*
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            fn resolve(file: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is that of the function's declaration in `verbs.h`.
                unsafe { Ok(Self { $($name: *file.get(concat!(stringify!($name), "\0").as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    /// The verbs that are about the whole machine.
    Machine:
    fn ibv_is_fork_initialized() -> u32;
    fn ibv_fork_init() -> c_int;
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
}

functions! {
    /// The verbs that act on an object. Those of the data path are in each context's own table.
    Library:
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
    fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
}

/// This machine's libibverbs.
pub(super) fn system() -> Result<&'static (Machine, Library)> {
    static SYSTEM: OnceLock<Result<(Machine, Library)>> = OnceLock::new();
    SYSTEM.get_or_init(|| load("libibverbs.so.1")).as_ref().map_err(Error::clone)
}

fn load(name: &str) -> Result<(Machine, Library)> {
    let missing = |message| Error::new(Status::NoDevice, message);
    // SAFETY: loading libibverbs runs only its own initialisers.
    let file = unsafe { libloading::Library::new(name) }
        .map_err(|cause| missing(format!("libibverbs is not installed ({cause})")))?;
    let functions = Machine::resolve(&file)
        .and_then(|machine| Ok((machine, Library::resolve(&file)?)))
        .map_err(|cause| missing(format!("libibverbs is older than rdma-core 35 ({cause})")))?;
    std::mem::forget(file);
    Ok(functions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_unfit_library_is_an_error_that_says_which() {
        let message = |name| load(name).err().unwrap().to_string();
        assert!(message("libibverbs.so.absent").starts_with("libibverbs is not installed"));
        assert!(message("libc.so.6").starts_with("libibverbs is older"));
        system().unwrap();
    }
}
