//! Those of libucp's C types that this library uses.
#![allow(non_camel_case_types, dead_code)]

#[macro_use]
#[path = "../../../src/abi/enums.rs"]
mod enums;

#[path = "../../../src/abi/base.rs"]
mod base;
#[path = "../../../src/abi/log.rs"]
mod log;
#[path = "../../../src/abi/memory_type.rs"]
mod memory_type;
#[path = "../../../src/abi/memtype_cache.rs"]
mod memtype_cache;
#[path = "../../../src/abi/status.rs"]
mod status;
#[path = "../../../src/abi/sys_device.rs"]
mod sys_device;

pub use std::ffi::{c_char, c_int, c_uint, c_void};

pub use libc::{sockaddr, socklen_t};

pub use self::{base::*, log::*, memory_type::*, memtype_cache::*, status::*, sys_device::*};

/// Only C reads or passes one.
pub type va_list = *mut c_void;
