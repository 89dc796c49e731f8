//! The types and constants of the C API, under their C names and with the layouts of UCX 1.22.
//!
//! The headers under `include/` are generated from these files, doc comments included, and
//! `tests/headers` holds them against UCX's own. A client built for an older UCX passes shorter structs,
//! so a struct with a field mask is only ever reached through a raw pointer, one field at a time.
#![allow(non_camel_case_types, dead_code)]

#[macro_use]
mod enums;

mod am;
mod atomic;
mod base;
mod context;
mod cpu_set;
mod datatype;
mod endpoint;
mod handles;
mod listener;
mod log;
mod memory;
mod memory_type;
mod memtype_cache;
mod request;
mod resources;
mod status;
mod sys_device;
mod thread_mode;
mod ucm;
mod version;
mod worker;

pub use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

pub use libc::{FILE, sockaddr, sockaddr_storage, socklen_t};

/// Only C reads or passes one.
pub type va_list = *mut c_void;

pub use self::{
    am::*, atomic::*, base::*, context::*, cpu_set::*, datatype::*, endpoint::*, handles::*, listener::*,
    log::*, memory::*, memory_type::*, request::*, resources::*, status::*, sys_device::*, thread_mode::*,
    version::*, worker::*,
};
